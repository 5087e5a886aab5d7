//! Feeding the snapshot from watches.

use std::path::Path;
use std::time::{Duration, SystemTime};

use hookway_base::{Check, Health, supervisor};
use tracing::{info, warn};

use super::decode::Decoder;
use super::disk_cache::Cache;
use super::store::Cluster;
use crate::api::{ApiError, Connection};
use crate::client::watch::{RawObject, Store, WatchSpec};
use crate::model::{Key, Kind};
use crate::names::ClusterDomain;

pub struct WatchOptions<'a> {
    /// Only these are watched, so a role needs no permission that it does not use.
    pub kinds: &'a [Kind],
    pub relist_interval: Duration,
    /// Where the snapshot is kept between runs.
    pub state_dir: &'a Path,
}

impl Cluster {
    /// Starts watching, and returns at once: with the last run's snapshot if there is one, else with an empty one.
    pub fn from_api(
        connection: &Connection,
        options: &WatchOptions<'_>,
        domain: &ClusterDomain,
        health: &Health,
    ) -> Self {
        let cache = Cache::new(options.state_dir, connection.config.cluster_url.to_string());
        let (snapshot, current_at) =
            cache.load(options.kinds).unwrap_or_else(|| (Default::default(), SystemTime::now()));
        let cluster = Self::new(snapshot);
        for &kind in options.kinds {
            let spec = WatchSpec::of_kind(kind, options.relist_interval);
            let check = health.check(&spec.rbac_name(), "the first list from the API server");
            let decoder = Decoder::new(domain);
            let feed = Feed { kind, decoder, cluster: cluster.clone(), first_list: Some(check), last_error: None };
            cluster.mark_stale(kind, current_at);
            supervisor::spawn_forever("a watch of the cluster", spec.follow(connection.client.clone(), Box::new(feed)));
        }
        supervisor::spawn_forever("the storing of the snapshot", cache.keep(cluster.clone(), options.kinds.to_vec()));
        cluster
    }
}

/// One kind's part of the snapshot.
struct Feed {
    kind: Kind,
    decoder: Decoder,
    cluster: Cluster,
    /// Only this keeps the process from being ready: after it, old data serves better than none.
    first_list: Option<Check>,
    /// What was last logged, until the data is current again.
    last_error: Option<ApiError>,
}

impl Store for Feed {
    fn key(&self, object: &RawObject) -> Key {
        self.kind.key(object.namespace(), object.name())
    }

    fn apply(&mut self, key: Key, object: &RawObject) {
        // Its earlier version is dropped too: that could point at addresses that are now someone else's.
        let object = self.decoder.decode(self.kind, &key, object.json()).unwrap_or_else(|problem| {
            warn!("ignoring {} {key}: {problem}", self.kind);
            None
        });
        self.cluster.edit(|snapshot| snapshot.set(self.kind, key, object));
    }

    fn delete(&mut self, key: Key) {
        self.cluster.edit(|snapshot| snapshot.set(self.kind, key, None));
    }

    fn finish_list(&mut self, may_stay: &dyn Fn(&Key) -> bool) {
        self.cluster.edit(|snapshot| snapshot.complete(self.kind, may_stay));
        self.cluster.flush();
        if let Some(check) = self.first_list.take() {
            check.pass();
        }
    }

    fn mark_current(&mut self) {
        self.cluster.mark_fresh(self.kind);
        if self.last_error.take().is_some() {
            info!("{} data is current again", self.kind);
        }
    }

    fn mark_stale(&mut self, age: Duration) {
        self.cluster.mark_stale(self.kind, SystemTime::now().checked_sub(age).unwrap_or(SystemTime::UNIX_EPOCH));
    }

    fn report(&mut self, error: ApiError) {
        if let Some(check) = &self.first_list {
            check.fail(error);
        } else if self.last_error.as_ref() != Some(&error) {
            warn!("{error}; serving the last known data and retrying");
            self.last_error = Some(error);
        }
    }
}
