//! The age of the cluster's data: how long ago it was last known to have every change.

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use hookway_base::lock;

use crate::snapshot::store::Cluster;

/// The age of the oldest data that this process serves, from `cluster` or from any mirror. Zero while all is current.
pub fn data_age(cluster: Option<&Cluster>) -> Duration {
    cluster.map(Cluster::age).unwrap_or_default().max(reflectors_age())
}

/// The longest that any mirror in this process has been giving objects that it can no longer follow.
fn reflectors_age() -> Duration {
    lock(&STALE).iter().filter_map(Weak::upgrade).map(|since| since.elapsed()).max().unwrap_or_default()
}

/// A mirror's staleness, which counts in [`reflectors_age`] until this is dropped.
pub(crate) struct Stale {
    _since: Arc<Instant>,
}

impl Stale {
    pub(crate) fn aged(age: Duration) -> Self {
        let since = Arc::new(Instant::now().checked_sub(age).unwrap_or_else(Instant::now));
        let mut stale = lock(&STALE);
        stale.retain(|other| other.strong_count() > 0);
        stale.push(Arc::downgrade(&since));
        Self { _since: since }
    }
}

static STALE: Mutex<Vec<Weak<Instant>>> = Mutex::new(Vec::new());
