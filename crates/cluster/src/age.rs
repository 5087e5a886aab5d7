//! The age of the data that this process serves, which is how long it may have been missing changes.

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use hookway_base::lock;

use crate::snapshot::store::Cluster;

/// The age of the oldest data in `cluster` or in any [`Reflector`](crate::Reflector) of this process.
///
/// It is zero while every watch is working.
pub fn data_age(cluster: Option<&Cluster>) -> Duration {
    let oldest_reflector = lock(&STALE_SINCE).iter().filter_map(Weak::upgrade).map(|since| since.elapsed()).max();
    cluster.map(Cluster::age).max(oldest_reflector).unwrap_or_default()
}

/// Marks one reflector as stale. Until the guard is dropped, the reflector's age counts in [`data_age`].
pub(crate) struct StaleGuard {
    _since: Arc<Instant>,
}

impl StaleGuard {
    /// Registers a reflector that has already been stale for `age`.
    pub(crate) fn new(age: Duration) -> Self {
        let now = Instant::now();
        let since = Arc::new(now.checked_sub(age).unwrap_or(now));
        let mut stale = lock(&STALE_SINCE);
        stale.retain(|other| other.strong_count() > 0);
        stale.push(Arc::downgrade(&since));
        Self { _since: since }
    }
}

/// When each stale reflector was last current. It is global because every role starts reflectors of its own.
static STALE_SINCE: Mutex<Vec<Weak<Instant>>> = Mutex::new(Vec::new());
