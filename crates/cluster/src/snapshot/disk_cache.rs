//! The snapshot on disk, so that a restart while the API server is down still serves.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use hookway_base::files::{create_private_dir, write_atomically_with};
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::store::Cluster;
use crate::model::{Key, Kind, Object};
use crate::snapshot::Snapshot;

#[derive(Clone)]
pub(crate) struct Cache {
    folder: PathBuf,
    server: String,
}

impl Cache {
    pub(crate) fn new(state_dir: &Path, server: String) -> Self {
        Self { folder: state_dir.into(), server }
    }

    /// The stored objects of `kinds`, and when they were last known to be current.
    pub(crate) fn load(&self, kinds: &[Kind]) -> Option<(Snapshot, SystemTime)> {
        let path = self.folder.join(FILE);
        let stored = serde_json::from_reader::<_, Stored>(BufReader::new(File::open(&path).ok()?))
            .inspect_err(|error| warn!("starting without {}, which cannot be read: {error}", path.display()))
            .ok()
            .filter(|stored| stored.version == VERSION && stored.server == self.server)?;
        let mut snapshot = Snapshot::default();
        for (kind, objects) in stored.kinds.into_iter().filter(|(kind, _)| kinds.contains(kind)) {
            for (key, object) in objects {
                snapshot.set(kind, key, Some(object));
            }
            snapshot.complete(kind, |_| true);
        }
        info!("serving from {} until the API server answers", path.display());
        Some((snapshot, stored.current_at))
    }

    /// Stores the snapshot after it changes, and now and then to record that it is still current.
    pub(crate) async fn keep(self, cluster: Cluster, kinds: Vec<Kind>) {
        let (mut changes, mut warned) = (cluster.changes(), false);
        loop {
            let _ = tokio::time::timeout(LONGEST_GAP, changes.changed()).await;
            if !cluster.is_current() {
                // A list that ends marks the data fresh just after its last change is announced.
                tokio::time::sleep(Duration::from_millis(200)).await;
                changes.mark_changed();
                continue;
            }
            let (cache, snapshot, kinds) = (self.clone(), cluster.snapshot(), kinds.clone());
            let stored = tokio::task::spawn_blocking(move || cache.store(&snapshot, &kinds)).await;
            if let Ok(Err(error)) = stored
                && !std::mem::replace(&mut warned, true)
            {
                warn!(
                    "cannot write {}: {error}; a restart while the API server is down will have nothing to serve \
                     (see --state-dir)",
                    self.folder.join(FILE).display()
                );
            }
            tokio::time::sleep(SHORTEST_GAP).await;
        }
    }

    fn store(&self, snapshot: &Snapshot, kinds: &[Kind]) -> io::Result<()> {
        let objects = |kind| snapshot.objects(kind).map(|(key, object)| (key.clone(), object.clone())).collect();
        let stored = Stored {
            version: VERSION,
            server: self.server.clone(),
            current_at: SystemTime::now(),
            kinds: kinds.iter().map(|&kind| (kind, objects(kind))).collect(),
        };
        create_private_dir(&self.folder)?;
        write_atomically_with(&self.folder.join(FILE), 0o600, |file| {
            let mut file = BufWriter::with_capacity(64 << 10, file);
            serde_json::to_writer(&mut file, &stored)?;
            file.flush()
        })
    }
}

#[derive(Deserialize, Serialize)]
struct Stored {
    version: u32,
    /// Keeps one cluster's data from being served as another's.
    server: String,
    current_at: SystemTime,
    kinds: Vec<(Kind, Vec<(Key, Object)>)>,
}

const FILE: &str = "snapshot.json";
const VERSION: u32 = 1;
const SHORTEST_GAP: Duration = Duration::from_secs(30);
const LONGEST_GAP: Duration = Duration::from_secs(600);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::snapshot_from_text;

    #[test]
    fn a_stored_snapshot_opens_only_for_its_own_cluster() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::new(folder.path(), "https://a".into());
        let text = "{apiVersion: v1, kind: Service, metadata: {name: s}, spec: {clusterIP: 10.96.0.5}}";
        cache.store(&snapshot_from_text(text).unwrap(), &Kind::SERVICES).unwrap();

        let (snapshot, _) = cache.load(&Kind::ALL).unwrap();
        assert_eq!(snapshot.service_at([10, 96, 0, 5].into()).unwrap().key.as_str(), "default/s");
        assert!(snapshot.has_synced(&Kind::SERVICES) && !snapshot.has_synced(&[Kind::Node]));
        assert!(Cache::new(folder.path(), "https://b".into()).load(&Kind::ALL).is_none());

        std::fs::write(folder.path().join(FILE), "{\"version\": 1, \"ser").unwrap();
        assert!(cache.load(&Kind::ALL).is_none());
    }
}
