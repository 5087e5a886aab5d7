//! What an agent keeps between runs, so that it can rejoin while the API server is down.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hookway_base::Throttle;
use hookway_base::files::{FileError, create_private_folder, write_atomically};
use hookway_certs::Trust;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tracing::warn;

/// Tells a stopped agent of gateways and their roots. What it later learns from the cluster takes their place.
pub fn introduce_gateways(state_dir: &Path, gateways: Vec<String>, roots: Trust) -> io::Result<()> {
    let mut memory = Memory::load(state_dir);
    memory.gateways.extend(gateways);
    memory.learn(Teller::Cluster, memory.from_cluster.merged(&roots));
    memory.store(state_dir)
}

#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
pub(super) struct Memory {
    /// A certificate and its key, as PEM.
    pub(super) identity: Option<(String, String)>,
    pub(super) gateways: BTreeSet<String>,
    from_file: Trust,
    from_cluster: Trust,
    /// The latest from each, by its address.
    from_gateways: BTreeMap<String, Trust>,
}

/// Who told the agent of some roots.
pub(super) enum Teller<'a> {
    File,
    Cluster,
    Gateway(&'a str),
}

impl Memory {
    /// All of it can be had again, so what cannot be read is dropped.
    pub(super) fn load(state_dir: &Path) -> Self {
        let Ok(bytes) = std::fs::read(state_dir.join(FILE)) else { return Self::default() };
        let stored = serde_json::from_slice::<Stored>(&bytes).ok().filter(|stored| stored.version == VERSION);
        stored.map(|stored| stored.memory).unwrap_or_else(|| {
            warn!("starting without {}, which cannot be read", state_dir.join(FILE).display());
            Self::default()
        })
    }

    /// Stores each change on another thread, so that a slow disk stalls no tunnel, and again until that works.
    pub(super) async fn keep_stored(mut latest: watch::Receiver<Self>, state_dir: PathBuf) {
        let complaints = Throttle::once_in(Duration::from_secs(60));
        while latest.changed().await.is_ok() {
            let (memory, folder) = (latest.borrow_and_update().clone(), state_dir.clone());
            if let Ok(Err(error)) = tokio::task::spawn_blocking(move || memory.store(&folder)).await {
                let error = FileError::io(&state_dir, &error);
                if complaints.allows(&error.problem) {
                    warn!("after a restart this agent will need the API server, since it cannot write to {error}");
                }
                tokio::time::sleep(Duration::from_secs(1)).await;
                latest.mark_changed();
            }
        }
    }

    fn store(&self, state_dir: &Path) -> io::Result<()> {
        create_private_folder(state_dir)?;
        write_atomically(
            &state_dir.join(FILE),
            &serde_json::to_vec(&Stored { version: VERSION, memory: self.clone() })?,
            0o600,
        )
    }

    pub(super) fn trust(&self) -> Trust {
        self.from_gateways.values().fold(self.from_cluster.merged(&self.from_file), |all, one| all.merged(one))
    }

    /// Each teller's word replaces its last, so a change that is undone leaves no trace.
    pub(super) fn learn(&mut self, teller: Teller<'_>, told: Trust) {
        let is_news = match teller {
            Teller::File => std::mem::replace(&mut self.from_file, told) != self.from_file,
            Teller::Cluster => std::mem::replace(&mut self.from_cluster, told) != self.from_cluster,
            Teller::Gateway(address) => {
                if self.from_gateways.len() >= super::discovery::MAX_GATEWAYS {
                    self.from_gateways.pop_first();
                }
                self.from_gateways.insert(address.into(), told);
                false
            }
        };
        // The operator's word outranks that of gateways which may be long gone. Live ones repeat theirs.
        if is_news {
            self.from_gateways.clear();
        }
    }
}

#[derive(Deserialize, Serialize)]
struct Stored {
    version: u32,
    #[serde(flatten)]
    memory: Memory,
}

const FILE: &str = "agent.json";
const VERSION: u32 = 1;

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_write_that_failed_is_made_once_the_folder_works() {
        let parent = tempfile::tempdir().unwrap();
        let (folder, latest) = (parent.path().join("state"), watch::Sender::new(Memory::default()));
        std::fs::write(&folder, "in the way").unwrap();
        let mut keeping = std::pin::pin!(Memory::keep_stored(latest.subscribe(), folder.clone()));
        latest.send_modify(|memory| _ = memory.gateways.insert("a:1".into()));
        let _ = tokio::time::timeout(Duration::from_millis(100), &mut keeping).await;
        std::fs::remove_file(&folder).unwrap();
        drop(latest);
        tokio::time::timeout(Duration::from_secs(30), keeping).await.unwrap();
        assert_eq!(Memory::load(&folder).gateways, ["a:1".into()].into());
    }
}
