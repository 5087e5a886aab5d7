//! The file `agent.json`, in which an agent keeps what it needs to reconnect after a restart while the API server is
//! down.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hookway_base::files::{FileError, create_private_dir, write_atomically};
use hookway_base::limits::LogThrottle;
use hookway_certs::TrustBundle;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tracing::warn;

use super::gateways::MAX_GATEWAYS;

/// Adds gateways and their roots to the state of a stopped agent, so that it can connect before it has read the
/// cluster. What the agent later reads from the cluster replaces them.
pub fn introduce_gateways(state_dir: &Path, gateways: Vec<String>, roots: TrustBundle) -> io::Result<()> {
    let mut state = PersistedState::load(state_dir);
    state.gateways.extend(gateways);
    state.update_trust(TrustSource::Cluster, state.from_cluster.merged(&roots));
    state.store(state_dir)
}

/// The contents of `agent.json`. The names of the fields are its keys.
#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
pub(super) struct PersistedState {
    /// The certificate from the latest enrolment, and its key, both as PEM.
    pub(super) identity: Option<(String, String)>,
    /// The addresses of the gateways, as last read from their Leases.
    pub(super) gateways: BTreeSet<String>,
    /// The roots in `--ca-file`.
    from_file: TrustBundle,
    /// The roots in the ConfigMap that gateways publish.
    from_cluster: TrustBundle,
    /// The roots that each gateway last sent through its tunnel, by the gateway's address.
    from_gateways: BTreeMap<String, TrustBundle>,
}

/// Where an agent got some roots from.
pub(super) enum TrustSource<'a> {
    File,
    Cluster,
    /// The tunnel to the gateway at this address.
    Gateway(&'a str),
}

impl PersistedState {
    /// Reads the state, or returns an empty one if the file is missing or unreadable. Nothing in it is irreplaceable.
    pub(super) fn load(state_dir: &Path) -> Self {
        let path = state_dir.join(FILE_NAME);
        let Ok(bytes) = std::fs::read(&path) else { return Self::default() };
        match serde_json::from_slice(&bytes) {
            Ok(VersionedState { version: VERSION, state }) => state,
            _ => {
                warn!("starting without {}, which cannot be read", path.display());
                Self::default()
            }
        }
    }

    /// Writes each change of `latest` to the file, and retries a write until it works. The writes run on a blocking
    /// thread, so that a slow disk stalls no tunnel.
    pub(super) async fn store_changes(mut latest: watch::Receiver<Self>, state_dir: PathBuf) {
        let warning_throttle = LogThrottle::once_in(Duration::from_secs(60));
        while latest.changed().await.is_ok() {
            let state = latest.borrow_and_update().clone();
            let dir = state_dir.clone();
            if let Ok(Err(error)) = spawn_blocking(move || state.store(&dir)).await {
                let error = FileError::io(&state_dir, &error);
                if warning_throttle.allows(&error.problem) {
                    warn!("after a restart this agent will need the API server, since it cannot write to {error}");
                }
                tokio::time::sleep(WRITE_RETRY_INTERVAL).await;
                latest.mark_changed();
            }
        }
    }

    /// Returns the roots from all sources together.
    pub(super) fn trust_bundle(&self) -> TrustBundle {
        let mut bundle = self.from_cluster.merged(&self.from_file);
        for roots in self.from_gateways.values() {
            bundle = bundle.merged(roots);
        }
        bundle
    }

    /// Replaces the roots last received from `source`. A root that the source has withdrawn is therefore dropped.
    pub(super) fn update_trust(&mut self, source: TrustSource<'_>, roots: TrustBundle) {
        let previous = match source {
            TrustSource::File => &mut self.from_file,
            TrustSource::Cluster => &mut self.from_cluster,
            TrustSource::Gateway(address) => {
                if self.from_gateways.len() >= MAX_GATEWAYS {
                    self.from_gateways.pop_first();
                }
                self.from_gateways.insert(address.into(), roots);
                return;
            }
        };
        // When the file or the ConfigMap changes, drop the roots learned from gateways, which may be long gone.
        // Connected gateways send theirs again.
        if *previous != roots {
            self.from_gateways.clear();
        }
        *previous = roots;
    }

    fn store(&self, state_dir: &Path) -> io::Result<()> {
        create_private_dir(state_dir)?;
        let json = serde_json::to_vec(&VersionedState { version: VERSION, state: self.clone() })?;
        write_atomically(&state_dir.join(FILE_NAME), &json, 0o600)
    }
}

/// The file's top-level object: the state's own keys, and the version of the format.
#[derive(Deserialize, Serialize)]
struct VersionedState {
    version: u32,
    #[serde(flatten)]
    state: PersistedState,
}

const FILE_NAME: &str = "agent.json";
const VERSION: u32 = 1;
const WRITE_RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[cfg(test)]
mod tests {
    use serde_json::Value;
    use tokio::time::timeout;

    use super::*;

    #[tokio::test]
    async fn a_write_that_failed_is_retried_once_the_directory_works() {
        let parent = tempfile::tempdir().unwrap();
        let dir = parent.path().join("state");
        std::fs::write(&dir, "in the way").unwrap();
        let latest = watch::Sender::new(PersistedState::default());
        let mut storing = std::pin::pin!(PersistedState::store_changes(latest.subscribe(), dir.clone()));
        latest.send_modify(|state| _ = state.gateways.insert("a:1".into()));
        let _ = timeout(Duration::from_millis(100), &mut storing).await;
        std::fs::remove_file(&dir).unwrap();
        drop(latest);
        timeout(Duration::from_secs(30), storing).await.unwrap();
        assert_eq!(PersistedState::load(&dir).gateways, ["a:1".into()].into());
    }

    #[test]
    fn the_file_keeps_its_released_keys() {
        let dir = tempfile::tempdir().unwrap();
        introduce_gateways(dir.path(), vec!["a:1".into()], TrustBundle::default()).unwrap();
        let file: BTreeMap<String, Value> =
            serde_json::from_slice(&std::fs::read(dir.path().join("agent.json")).unwrap()).unwrap();
        let keys: Vec<_> = file.keys().collect();
        assert_eq!(keys, ["from_cluster", "from_file", "from_gateways", "gateways", "identity", "version"]);
        assert_eq!(file["version"], 1);
    }
}
