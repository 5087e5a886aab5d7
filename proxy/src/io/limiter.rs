//! Sharing a limited resource fairly, so that one Service that hangs cannot take all of it from the others.
//!
//! Permits are counted in groups, and a group is a Service, a node or an address. A group may take another permit only
//! while it holds less than a fixed multiple of what is still free. Network switches divide their buffers by this rule,
//! under the name "dynamic thresholds". A group that is alone gets most of the resource, several busy groups get equal
//! parts, and some is left for a group that holds none. Messages and `/status` call a group a "target".

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use hookway_base::lock;
use hookway_cluster::Key;
use hookway_cluster::status::LimitStatus;
use nix::sys::resource::{Resource, getrlimit};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

/// Hands out the permits for one resource.
pub(crate) struct FairLimiter {
    kind: LimitKind,
    capacity: usize,
    state: Mutex<LimiterState>,
}

impl FairLimiter {
    pub(crate) fn new(kind: LimitKind, capacity: usize) -> Arc<Self> {
        Arc::new(Self { kind, capacity, state: Mutex::default() })
    }

    /// Makes the limiter for a process's connections, with as many permits as its file descriptors allow.
    ///
    /// Each connection has two descriptors, and a quarter of the descriptors is left for everything else.
    pub(crate) fn for_connections(at_most: usize) -> Arc<Self> {
        let descriptors = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft);
        let capacity = usize::try_from(descriptors / 8 * 3).unwrap_or(at_most).min(at_most);
        Self::new(LimitKind::Connections, capacity)
    }

    /// Takes a permit, or fails at once if `key` is at its limit.
    pub(crate) fn try_acquire(self: &Arc<Self>, key: LimitKey) -> Result<FairPermit, LimitReached> {
        let mut state = lock(&self.state);
        if !state.admits(&key, self.capacity) {
            return Err(self.limit_reached(&state, &key));
        }
        state.take(&key);
        Ok(FairPermit { limiter: self.clone(), key })
    }

    /// Takes a permit, and waits for one until `deadline`. Waiters with the same key are served in order.
    pub(crate) async fn acquire(
        self: &Arc<Self>,
        key: LimitKey,
        deadline: Instant,
    ) -> Result<FairPermit, LimitReached> {
        let granted = {
            let mut state = lock(&self.state);
            if state.admits(&key, self.capacity) {
                state.take(&key);
                return Ok(FairPermit { limiter: self.clone(), key });
            }
            let (waiter, granted) = oneshot::channel();
            let queue = state.waiters.entry(key.clone()).or_default();
            remove_cancelled(queue);
            queue.push_back(waiter);
            granted
        };
        match timeout_at(deadline, granted).await {
            Ok(Ok(permit)) => Ok(permit),
            Ok(Err(_)) | Err(_) => Err(self.limit_reached(&lock(&self.state), &key)),
        }
    }

    pub(crate) fn in_use(&self) -> usize {
        lock(&self.state).in_use
    }

    /// Lists the keys that would be refused another permit, for `/status`.
    pub(crate) fn status(&self) -> Vec<LimitStatus> {
        let state = lock(&self.state);
        state
            .by_key
            .iter()
            .filter(|(key, _)| !state.admits(key, self.capacity))
            .map(|(key, held)| LimitStatus {
                limit: self.kind.as_str().into(),
                target: key.group.to_string(),
                endpoint: key.endpoint,
                held: *held,
                capacity: self.capacity,
                node: None,
            })
            .collect()
    }

    fn limit_reached(&self, state: &LimiterState, key: &LimitKey) -> LimitReached {
        LimitReached { kind: self.kind, held: state.held_by_group(&key.group), capacity: self.capacity }
    }
}

/// A resource that has a [`FairLimiter`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum LimitKind {
    /// The connections of a process and its dials in progress, which use up its file descriptors.
    Connections,
    /// The HTTP/2 streams of one tunnel.
    Streams,
    /// The threads that resolve names.
    Lookups,
}

impl LimitKind {
    /// Every kind, so that the metric of each can start at zero.
    pub(crate) const ALL: [Self; 3] = [Self::Connections, Self::Streams, Self::Lookups];

    /// The name in `/status` and in the metric's label.
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Connections => "connections",
            Self::Streams => "streams",
            Self::Lookups => "lookups",
        }
    }

    fn description(self) -> &'static str {
        match self {
            Self::Connections => "connections that this process can carry",
            Self::Streams => "streams of that tunnel",
            Self::Lookups => "name look-ups that can run at once",
        }
    }
}

/// What a permit counts against.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(crate) struct LimitKey {
    /// A Service, a node, or an address that belongs to neither.
    pub(crate) group: Key,
    /// One endpoint of the group. Its limit is lower, so that one hung replica leaves permits for the others.
    pub(crate) endpoint: Option<SocketAddr>,
}

/// One unit of a [`FairLimiter`]'s resource, which is released on drop.
pub(crate) struct FairPermit {
    limiter: Arc<FairLimiter>,
    key: LimitKey,
}

impl Drop for FairPermit {
    fn drop(&mut self) {
        let mut state = lock(&self.limiter.state);
        state.release(&self.key);
        let mut grants = Vec::new();
        while let Some(grant) = state.take_for_next_waiter(self.limiter.capacity) {
            grants.push(grant);
        }
        // If a waiter has just been cancelled, `send` drops its permit, and that needs the lock.
        drop(state);
        for (key, waiter) in grants {
            let _ = waiter.send(Self { limiter: self.limiter.clone(), key });
        }
    }
}

/// The error for a key that already holds as many permits as it may.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("it holds {held} of the {capacity} {}, and the rest are kept for other targets", .kind.description())]
pub(crate) struct LimitReached {
    pub(crate) kind: LimitKind,
    held: usize,
    capacity: usize,
}

#[derive(Default)]
struct LimiterState {
    in_use: usize,
    by_group: HashMap<Key, usize>,
    by_key: HashMap<LimitKey, usize>,
    waiters: HashMap<LimitKey, VecDeque<Waiter>>,
}

type Waiter = oneshot::Sender<FairPermit>;

impl LimiterState {
    /// Whether `key` may take another permit.
    fn admits(&self, key: &LimitKey, capacity: usize) -> bool {
        let free = capacity - self.in_use;
        if self.held_by_group(&key.group) >= free * GROUP_MULTIPLE {
            return false;
        }
        key.endpoint.is_none() || self.held_by(key) < free * ENDPOINT_MULTIPLE
    }

    fn held_by_group(&self, group: &Key) -> usize {
        self.by_group.get(group).copied().unwrap_or(0)
    }

    fn held_by(&self, key: &LimitKey) -> usize {
        self.by_key.get(key).copied().unwrap_or(0)
    }

    fn take(&mut self, key: &LimitKey) {
        self.in_use += 1;
        *self.by_group.entry(key.group.clone()).or_default() += 1;
        *self.by_key.entry(key.clone()).or_default() += 1;
    }

    fn release(&mut self, key: &LimitKey) {
        self.in_use -= 1;
        decrement(&mut self.by_group, &key.group);
        decrement(&mut self.by_key, key);
    }

    /// Takes a permit for the waiter whose key holds the fewest, if any waiter may have one.
    fn take_for_next_waiter(&mut self, capacity: usize) -> Option<(LimitKey, Waiter)> {
        self.waiters.retain(|_, queue| {
            remove_cancelled(queue);
            !queue.is_empty()
        });
        let admitted = self.waiters.keys().filter(|key| self.admits(key, capacity));
        let key = admitted.min_by_key(|key| self.held_by(key))?.clone();
        let waiter = self.waiters.get_mut(&key)?.pop_front()?;
        self.take(&key);
        Some((key, waiter))
    }
}

/// Removes the cancelled waiters from the front of `queue`. Waits time out in about the order in which they began.
fn remove_cancelled(queue: &mut VecDeque<Waiter>) {
    while queue.front().is_some_and(Waiter::is_closed) {
        queue.pop_front();
    }
}

/// Lowers a count, and removes it when it reaches zero.
fn decrement<K: Eq + Hash>(counts: &mut HashMap<K, usize>, key: &K) {
    match counts.get_mut(key) {
        Some(count) if *count > 1 => *count -= 1,
        _ => {
            counts.remove(key);
        }
    }
}

/// A group may hold this multiple of what is free, so a group that is alone gets seven eighths.
const GROUP_MULTIPLE: usize = 7;
/// An endpoint may hold this multiple of what is free, so an endpoint that is alone gets three quarters.
const ENDPOINT_MULTIPLE: usize = 3;

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::poll;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    fn key(group: &str, port: u16) -> LimitKey {
        LimitKey { group: Key::new(group), endpoint: Some(([10, 244, 1, 7], port).into()) }
    }

    fn fill(limiter: &Arc<FairLimiter>, key: &LimitKey) -> Vec<FairPermit> {
        std::iter::from_fn(|| limiter.try_acquire(key.clone()).ok()).collect()
    }

    #[test]
    fn an_endpoint_leaves_permits_for_its_sibling_and_both_leave_permits_for_other_groups() {
        let limiter = FairLimiter::new(LimitKind::Streams, 1024);
        let held = [("hung", 1), ("hung", 2), ("hung", 3), ("healthy", 1)]
            .map(|(group, port)| fill(&limiter, &key(group, port)));
        assert_eq!(held.each_ref().map(Vec::len), [768, 128, 0, 96]);
    }

    #[test]
    fn a_refusal_and_the_status_name_the_limit_and_what_is_held() {
        let limiter = FairLimiter::new(LimitKind::Streams, 100);
        let _hung = fill(&limiter, &key("hung", 1));
        let _healthy = limiter.try_acquire(key("healthy", 1));
        assert_eq!(
            limiter.try_acquire(key("hung", 1)).err().unwrap().to_string(),
            "it holds 75 of the 100 streams of that tunnel, and the rest are kept for other targets"
        );
        let expected =
            json!({"limit": "streams", "target": "hung", "endpoint": "10.244.1.7:1", "held": 75, "capacity": 100});
        assert_eq!(json!(limiter.status()), json!([expected]));
    }

    #[tokio::test(start_paused = true)]
    async fn a_freed_permit_goes_to_the_waiter_that_holds_the_fewest() {
        let limiter = FairLimiter::new(LimitKind::Streams, 2);
        let mut held = fill(&limiter, &key("hung", 1));
        let deadline = Instant::now() + Duration::from_secs(4);
        let mut hung = Box::pin(limiter.acquire(key("hung", 1), deadline));
        let mut healthy = Box::pin(limiter.acquire(key("healthy", 1), deadline));
        assert!(poll!(&mut hung).is_pending() && poll!(&mut healthy).is_pending());
        held.pop();
        let _granted = healthy.await.unwrap();
        assert_eq!(hung.await.err().unwrap().kind, LimitKind::Streams);
        assert_eq!(Instant::now(), deadline);
    }

    #[tokio::test(start_paused = true)]
    async fn a_waiter_that_has_left_keeps_nothing() {
        let limiter = FairLimiter::new(LimitKind::Streams, 1);
        let held = fill(&limiter, &key("a", 1));
        let mut granted_late = Box::pin(limiter.acquire(key("b", 1), Instant::now() + Duration::from_secs(4)));
        assert!(poll!(&mut granted_late).is_pending());
        assert!(limiter.acquire(key("c", 1), Instant::now()).await.is_err());
        drop(held);
        drop(granted_late);
        assert_eq!(limiter.in_use(), 0);
        assert_eq!(lock(&limiter.state).waiters.len(), 0);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn two_hung_groups_never_shut_out_a_third(
            steps in prop::collection::vec((0..2u8, 1..9u16, 0..400usize), 0..12),
        ) {
            let limiter = FairLimiter::new(LimitKind::Streams, 1024);
            let mut held = Vec::new();
            for (group, port, freed) in steps {
                held.extend(fill(&limiter, &key(&group.to_string(), port)));
                prop_assert!(limiter.try_acquire(key("healthy", 1)).is_ok());
                held.drain(..freed.min(held.len()));
                prop_assert_eq!(limiter.in_use(), held.len());
            }
        }
    }
}
