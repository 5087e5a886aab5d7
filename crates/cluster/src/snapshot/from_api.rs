//! Keeping the snapshot current by watching the API server.

use std::path::Path;
use std::time::{Duration, SystemTime};

use hookway_base::{Check, Health, supervisor};
use tracing::{info, warn};

use super::Snapshot;
use super::decode::Decoder;
use super::disk_cache::DiskCache;
use super::store::Cluster;
use crate::api::{ApiError, Connection};
use crate::client::watch::{RawObject, Store, WatchSpec, list_and_watch};
use crate::model::{Key, Kind};
use crate::names::ClusterDomain;

/// The settings of [`Cluster::from_api`].
pub struct WatchOptions<'a> {
    /// The kinds to watch. No others are read, so a role needs no permission that it does not use.
    pub kinds: &'a [Kind],
    /// The longest time between two full lists of a kind. They repair anything that a watch has missed.
    pub relist_interval: Duration,
    /// The directory in which the snapshot is cached between runs.
    pub state_dir: &'a Path,
}

impl Cluster {
    /// Starts to watch the API server, and returns without waiting for it.
    ///
    /// The first snapshot is that of the last run if one was cached, and is otherwise empty. Each kind adds a check to
    /// `health`, which passes after the kind's first list. A webhook's URL names a Service only within `domain`.
    pub fn from_api(
        connection: &Connection,
        options: &WatchOptions<'_>,
        domain: &ClusterDomain,
        health: &Health,
    ) -> Self {
        let cache = DiskCache::new(options.state_dir, connection.config.cluster_url.to_string());
        let (snapshot, current_at) =
            cache.load(options.kinds).unwrap_or_else(|| (Snapshot::default(), SystemTime::now()));
        let cluster = Self::new(snapshot);
        for &kind in options.kinds {
            let spec = WatchSpec::of_kind(kind, options.relist_interval);
            let store = SnapshotStore {
                kind,
                decoder: Decoder::new(domain),
                cluster: cluster.clone(),
                first_list: Some(health.check(&spec.rbac_name(), "the first list from the API server")),
                last_logged_error: None,
            };
            cluster.mark_stale(kind, current_at);
            let watch = list_and_watch(spec, connection.client.clone(), Box::new(store));
            supervisor::spawn_forever("a watch of the cluster", watch);
        }
        let saving = cache.keep_saved(cluster.clone(), options.kinds.to_vec());
        supervisor::spawn_forever("the storing of the snapshot", saving);
        cluster
    }
}

/// The [`Store`] that writes the objects of one kind into the snapshot.
struct SnapshotStore {
    kind: Kind,
    decoder: Decoder,
    cluster: Cluster,
    /// The readiness check, until the first list has finished. Later failures leave the process ready, because stale
    /// data serves better than none.
    first_list: Option<Check>,
    /// The last error that was logged, so that repeats are not. It is cleared when the data is current again.
    last_logged_error: Option<ApiError>,
}

impl Store for SnapshotStore {
    fn key(&self, object: &RawObject) -> Key {
        self.kind.key(object.namespace(), object.name())
    }

    fn apply(&mut self, key: Key, object: &RawObject) {
        let object = match self.decoder.decode(self.kind, &key, object.json()) {
            Ok(object) => object,
            Err(problem) => {
                warn!("ignoring {} {key}: {problem}", self.kind);
                // Remove the object's earlier version too, because its addresses may now belong to someone else.
                None
            }
        };
        self.cluster.edit(|snapshot| snapshot.set(self.kind, key, object));
    }

    fn delete(&mut self, key: Key) {
        self.cluster.edit(|snapshot| snapshot.set(self.kind, key, None));
    }

    fn finish_list(&mut self, keep: &dyn Fn(&Key) -> bool) {
        self.cluster.edit(|snapshot| snapshot.finish_list(self.kind, keep));
        self.cluster.publish_now();
        if let Some(check) = self.first_list.take() {
            check.pass();
        }
    }

    fn mark_current(&mut self) {
        self.cluster.mark_current(self.kind);
        if self.last_logged_error.take().is_some() {
            info!("{} data is current again", self.kind);
        }
    }

    fn mark_stale(&mut self, age: Duration) {
        let since = SystemTime::now().checked_sub(age).unwrap_or(SystemTime::UNIX_EPOCH);
        self.cluster.mark_stale(self.kind, since);
    }

    fn report_error(&mut self, error: ApiError) {
        if let Some(check) = &self.first_list {
            check.fail(error);
        } else if self.last_logged_error.as_ref() != Some(&error) {
            warn!("{error}; serving the last known data and retrying");
            self.last_logged_error = Some(error);
        }
    }
}
