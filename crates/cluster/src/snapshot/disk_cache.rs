//! A copy of the snapshot on disk, so that Hookway can serve after a restart even if the API server is down.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use hookway_base::files::{create_private_dir, write_atomically_with};
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::Snapshot;
use super::store::Cluster;
use crate::model::{Key, Kind, Object};

/// The file in the state directory that holds the last snapshot of one API server's cluster.
#[derive(Clone)]
pub(super) struct DiskCache {
    dir: PathBuf,
    server: String,
}

impl DiskCache {
    /// The cache in `state_dir` for the API server whose URL is `server`.
    pub(super) fn new(state_dir: &Path, server: String) -> Self {
        Self { dir: state_dir.into(), server }
    }

    /// Reads the cached objects of `kinds`, and the time at which they were last known to be current.
    ///
    /// Returns `None` if the file is missing or unreadable, or is for another server or in another format.
    pub(super) fn load(&self, kinds: &[Kind]) -> Option<(Snapshot, SystemTime)> {
        let path = self.dir.join(FILE_NAME);
        let file = File::open(&path).ok()?;
        let cached: CacheFile = match serde_json::from_reader(BufReader::new(file)) {
            Ok(cached) => cached,
            Err(error) => {
                warn!("starting without {}, which cannot be read: {error}", path.display());
                return None;
            }
        };
        if cached.version != FORMAT_VERSION || cached.server != self.server {
            return None;
        }
        let mut snapshot = Snapshot::default();
        for (kind, objects) in cached.kinds.into_iter().filter(|(kind, _)| kinds.contains(kind)) {
            for (key, object) in objects {
                snapshot.set(kind, key, Some(object));
            }
            snapshot.finish_list(kind, |_| true);
        }
        info!("serving from {} until the API server answers", path.display());
        Some((snapshot, cached.current_at))
    }

    /// Saves the snapshot after it changes, and also periodically to record that it is still current. Never returns.
    pub(super) async fn keep_saved(self, cluster: Cluster, kinds: Vec<Kind>) {
        let mut changes = cluster.changes();
        let mut has_warned = false;
        loop {
            let _ = tokio::time::timeout(MAX_SAVE_INTERVAL, changes.changed()).await;
            if !cluster.is_current() {
                // Stale data must not be saved as current. Poll, because no notification says when it is current
                // again: a list marks it so only after publishing its last change.
                tokio::time::sleep(STALE_POLL_INTERVAL).await;
                changes.mark_changed();
                continue;
            }
            let cache = self.clone();
            let snapshot = cluster.snapshot();
            let kinds = kinds.clone();
            let saved = tokio::task::spawn_blocking(move || cache.save(&snapshot, &kinds)).await;
            if let Ok(Err(error)) = saved
                && !has_warned
            {
                has_warned = true;
                warn!(
                    "cannot write {}: {error}; a restart while the API server is down will have nothing to serve \
                     (see --state-dir)",
                    self.dir.join(FILE_NAME).display()
                );
            }
            tokio::time::sleep(MIN_SAVE_INTERVAL).await;
        }
    }

    fn save(&self, snapshot: &Snapshot, kinds: &[Kind]) -> io::Result<()> {
        let objects = |kind| snapshot.objects(kind).map(|(key, object)| (key.clone(), object.clone())).collect();
        let cached = CacheFile {
            version: FORMAT_VERSION,
            server: self.server.clone(),
            current_at: SystemTime::now(),
            kinds: kinds.iter().map(|&kind| (kind, objects(kind))).collect(),
        };
        create_private_dir(&self.dir)?;
        write_atomically_with(&self.dir.join(FILE_NAME), 0o600, |file| {
            let mut file = BufWriter::with_capacity(64 << 10, file);
            serde_json::to_writer(&mut file, &cached)?;
            file.flush()
        })
    }
}

#[derive(Deserialize, Serialize)]
struct CacheFile {
    version: u32,
    /// The API server's URL, which keeps one cluster's data from being served as another's.
    server: String,
    current_at: SystemTime,
    kinds: Vec<(Kind, Vec<(Key, Object)>)>,
}

const FILE_NAME: &str = "snapshot.json";
const FORMAT_VERSION: u32 = 1;
const MIN_SAVE_INTERVAL: Duration = Duration::from_secs(30);
const MAX_SAVE_INTERVAL: Duration = Duration::from_secs(600);
const STALE_POLL_INTERVAL: Duration = Duration::from_millis(200);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::snapshot_from_text;

    #[test]
    fn a_stored_snapshot_opens_only_for_its_own_cluster() {
        let dir = tempfile::tempdir().unwrap();
        let cache = DiskCache::new(dir.path(), "https://a".into());
        let text = "{apiVersion: v1, kind: Service, metadata: {name: s}, spec: {clusterIP: 10.96.0.5}}";
        cache.save(&snapshot_from_text(text).unwrap(), &Kind::SERVICES).unwrap();

        let (snapshot, _) = cache.load(&Kind::ALL).unwrap();
        assert_eq!(snapshot.service_at([10, 96, 0, 5].into()).unwrap().key.as_str(), "default/s");
        assert!(snapshot.has_synced(&Kind::SERVICES) && !snapshot.has_synced(&[Kind::Node]));
        assert!(DiskCache::new(dir.path(), "https://b".into()).load(&Kind::ALL).is_none());

        std::fs::write(dir.path().join(FILE_NAME), "{\"version\": 1, \"ser").unwrap();
        assert!(cache.load(&Kind::ALL).is_none());
    }
}
