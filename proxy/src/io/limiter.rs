//! Sharing a limited resource between targets, so that one that hangs cannot take it from the others.
//!
//! A target may take another unit only while it holds less than a fixed multiple of what is still free. Network
//! switches share their buffers by this rule, as "dynamic thresholds". A target that is alone gets most of the
//! resource, several busy ones get equal parts, and some is left for a target that holds none.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::{fmt, io};

use hookway_base::lock;
use hookway_cluster::Key;
use nix::sys::resource::{Resource, getrlimit};
use serde_json::{Value, json};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

/// Hands out the units of one resource.
pub(crate) struct FairLimiter {
    limit: LimitKind,
    capacity: usize,
    state: Mutex<State>,
}

/// The resources that are shared between targets.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum LimitKind {
    /// The connections of a process and its dials in progress, which is what uses its file descriptors.
    Connections,
    /// The HTTP/2 streams of one tunnel.
    Streams,
    /// The threads that resolve names.
    Lookups,
}

/// Whom a unit counts against.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(crate) struct LimitKey {
    /// A Service, a node, or an address that belongs to neither.
    pub(crate) target: Key,
    /// One endpoint of the target. It gets less than the target, so that one hung replica leaves room for the others.
    pub(crate) endpoint: Option<SocketAddr>,
}

/// One unit, which is given back on drop.
pub(crate) struct FairPermit {
    limiter: Arc<FairLimiter>,
    holder: LimitKey,
}

/// A unit was refused because its holder has its share.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("it holds {held} of the {capacity} {}, and the rest are kept for other targets", .limit.units())]
pub(crate) struct LimitReached {
    pub(crate) limit: LimitKind,
    held: usize,
    capacity: usize,
}

impl FairLimiter {
    pub(crate) fn new(limit: LimitKind, capacity: usize) -> Arc<Self> {
        Arc::new(Self { limit, capacity, state: Mutex::default() })
    }

    /// The limiter for a process's connections. Each has two descriptors, and a quarter is left for everything else.
    pub(crate) fn for_connections(at_most: usize) -> Arc<Self> {
        let descriptors = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft);
        Self::new(LimitKind::Connections, usize::try_from(descriptors / 8 * 3).unwrap_or(at_most).min(at_most))
    }

    pub(crate) fn try_acquire(self: &Arc<Self>, holder: LimitKey) -> Result<FairPermit, LimitReached> {
        let mut state = lock(&self.state);
        if !state.admits(&holder, self.capacity) {
            return Err(self.reached(&state, &holder));
        }
        state.take(&holder);
        Ok(FairPermit { limiter: self.clone(), holder })
    }

    /// Waits for a unit until `deadline`. The waits of one holder are served in order.
    pub(crate) async fn acquire(
        self: &Arc<Self>,
        holder: LimitKey,
        deadline: Instant,
    ) -> Result<FairPermit, LimitReached> {
        let granted = {
            let mut state = lock(&self.state);
            if state.admits(&holder, self.capacity) {
                state.take(&holder);
                return Ok(FairPermit { limiter: self.clone(), holder });
            }
            let (grant, granted) = oneshot::channel();
            let queue = state.waiting.entry(holder.clone()).or_default();
            forget_abandoned(queue);
            queue.push_back(grant);
            granted
        };
        match timeout_at(deadline, granted).await {
            Ok(Ok(permit)) => Ok(permit),
            Ok(Err(_)) | Err(_) => Err(self.reached(&lock(&self.state), &holder)),
        }
    }

    pub(crate) fn in_use(&self) -> usize {
        lock(&self.state).in_use
    }

    /// For `/status`: the holders that would be refused another unit.
    pub(crate) fn status(&self) -> Vec<Value> {
        let state = lock(&self.state);
        let full = state.by_holder.iter().filter(|(holder, _)| !state.admits(holder, self.capacity));
        let describe = |(holder, held): (&LimitKey, &usize)| {
            json!({
                "limit": self.limit.to_string(),
                "target": holder.target,
                "endpoint": holder.endpoint,
                "held": held,
                "capacity": self.capacity,
            })
        };
        full.map(describe).collect()
    }

    fn reached(&self, state: &State, holder: &LimitKey) -> LimitReached {
        let held = state.by_target.get(&holder.target).copied().unwrap_or(0);
        LimitReached { limit: self.limit, held, capacity: self.capacity }
    }
}

impl Drop for FairPermit {
    fn drop(&mut self) {
        let mut state = lock(&self.limiter.state);
        state.give_back(&self.holder);
        let grants: Vec<_> = std::iter::from_fn(|| state.next_grant(self.limiter.capacity)).collect();
        // A permit whose waiter has just left is dropped by `send`, which needs the lock.
        drop(state);
        for (holder, grant) in grants {
            let _ = grant.send(Self { limiter: self.limiter.clone(), holder });
        }
    }
}

impl LimitKind {
    pub(crate) const ALL: [Self; 3] = [Self::Connections, Self::Streams, Self::Lookups];

    /// The limit that caused `error`, if one did.
    pub(crate) fn behind(error: &io::Error) -> Option<Self> {
        let cause = error.get_ref()?;
        if cause.is::<AgentAtLimit>() {
            return Some(Self::Connections);
        }
        cause.downcast_ref::<LimitReached>().map(|reached| reached.limit)
    }

    fn units(self) -> &'static str {
        match self {
            Self::Connections => "connections that this process can carry",
            Self::Streams => "streams of that tunnel",
            Self::Lookups => "name look-ups that can run at once",
        }
    }
}

/// The name in `/status` and in the metric's label.
impl fmt::Display for LimitKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Connections => "connections",
            Self::Streams => "streams",
            Self::Lookups => "lookups",
        })
    }
}

/// An agent's own [`LimitReached`], in the words that it sent.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct AgentAtLimit(pub(crate) String);

#[derive(Default)]
struct State {
    in_use: usize,
    by_target: HashMap<Key, usize>,
    by_holder: HashMap<LimitKey, usize>,
    waiting: HashMap<LimitKey, VecDeque<oneshot::Sender<FairPermit>>>,
}

impl State {
    fn admits(&self, holder: &LimitKey, capacity: usize) -> bool {
        let free = capacity - self.in_use;
        let target_has_room = self.by_target.get(&holder.target).copied().unwrap_or(0) < free * TARGET_MULTIPLE;
        target_has_room && (holder.endpoint.is_none() || self.held_by(holder) < free * ENDPOINT_MULTIPLE)
    }

    fn held_by(&self, holder: &LimitKey) -> usize {
        self.by_holder.get(holder).copied().unwrap_or(0)
    }

    fn take(&mut self, holder: &LimitKey) {
        self.in_use += 1;
        *self.by_target.entry(holder.target.clone()).or_default() += 1;
        *self.by_holder.entry(holder.clone()).or_default() += 1;
    }

    fn give_back(&mut self, holder: &LimitKey) {
        self.in_use -= 1;
        decrement(&mut self.by_target, &holder.target);
        decrement(&mut self.by_holder, holder);
    }

    /// Takes a unit for the waiting holder that has the fewest, if any may have one.
    fn next_grant(&mut self, capacity: usize) -> Option<(LimitKey, oneshot::Sender<FairPermit>)> {
        self.waiting.retain(|_, queue| {
            forget_abandoned(queue);
            !queue.is_empty()
        });
        let admitted = self.waiting.keys().filter(|holder| self.admits(holder, capacity));
        let holder = admitted.min_by_key(|holder| self.held_by(holder))?.clone();
        let grant = self.waiting.get_mut(&holder)?.pop_front()?;
        self.take(&holder);
        Some((holder, grant))
    }
}

/// Waits end in about the order that they began, so those that have given up are at the front.
fn forget_abandoned(queue: &mut VecDeque<oneshot::Sender<FairPermit>>) {
    while queue.pop_front_if(|grant| grant.is_closed()).is_some() {}
}

fn decrement<K: Eq + Hash>(counts: &mut HashMap<K, usize>, key: &K) {
    match counts.get_mut(key) {
        Some(count @ 2..) => *count -= 1,
        _ => drop(counts.remove(key)),
    }
}

/// A target that is alone gets seven eighths.
const TARGET_MULTIPLE: usize = 7;
/// An endpoint that is alone gets three quarters.
const ENDPOINT_MULTIPLE: usize = 3;

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::poll;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn holder(target: &str, port: u16) -> LimitKey {
        LimitKey { target: Key::global(target), endpoint: Some(([10, 244, 1, 7], port).into()) }
    }

    fn fill(limiter: &Arc<FairLimiter>, holder: &LimitKey) -> Vec<FairPermit> {
        std::iter::from_fn(|| limiter.try_acquire(holder.clone()).ok()).collect()
    }

    #[test]
    fn an_endpoint_leaves_room_for_its_sibling_and_both_leave_room_for_other_targets() {
        let limiter = FairLimiter::new(LimitKind::Streams, 1024);
        let held = [("hung", 1), ("hung", 2), ("hung", 3), ("healthy", 1)]
            .map(|(target, port)| fill(&limiter, &holder(target, port)));
        assert_eq!(held.each_ref().map(Vec::len), [768, 128, 0, 96]);
    }

    #[test]
    fn a_refusal_and_the_status_name_the_limit_and_what_is_held() {
        let limiter = FairLimiter::new(LimitKind::Streams, 100);
        let _held = (fill(&limiter, &holder("hung", 1)), limiter.try_acquire(holder("healthy", 1)));
        assert_eq!(
            limiter.try_acquire(holder("hung", 1)).err().unwrap().to_string(),
            "it holds 75 of the 100 streams of that tunnel, and the rest are kept for other targets"
        );
        let expected =
            json!({"limit": "streams", "target": "hung", "endpoint": "10.244.1.7:1", "held": 75, "capacity": 100});
        assert_eq!(limiter.status(), [expected]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_freed_unit_goes_to_the_waiter_that_holds_the_fewest() {
        let limiter = FairLimiter::new(LimitKind::Streams, 2);
        let mut held = fill(&limiter, &holder("hung", 1));
        let deadline = Instant::now() + Duration::from_secs(4);
        let mut hung = Box::pin(limiter.acquire(holder("hung", 1), deadline));
        let mut healthy = Box::pin(limiter.acquire(holder("healthy", 1), deadline));
        assert!(poll!(&mut hung).is_pending() && poll!(&mut healthy).is_pending());
        held.pop();
        let _granted = healthy.await.unwrap();
        assert_eq!(hung.await.err().unwrap().limit, LimitKind::Streams);
        assert_eq!(Instant::now(), deadline);
    }

    #[tokio::test(start_paused = true)]
    async fn a_waiter_that_has_left_keeps_nothing() {
        let limiter = FairLimiter::new(LimitKind::Streams, 1);
        let held = fill(&limiter, &holder("a", 1));
        let mut granted_late = Box::pin(limiter.acquire(holder("b", 1), Instant::now() + Duration::from_secs(4)));
        assert!(poll!(&mut granted_late).is_pending());
        assert!(limiter.acquire(holder("c", 1), Instant::now()).await.is_err());
        drop(held);
        drop(granted_late);
        assert_eq!((limiter.in_use(), lock(&limiter.state).waiting.len()), (0, 0));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn two_hung_targets_never_shut_out_a_third(
            steps in prop::collection::vec((0..2u8, 1..9u16, 0..400usize), 0..12),
        ) {
            let limiter = FairLimiter::new(LimitKind::Streams, 1024);
            let mut held = Vec::new();
            for (target, port, freed) in steps {
                held.extend(fill(&limiter, &holder(&target.to_string(), port)));
                prop_assert!(limiter.try_acquire(holder("healthy", 1)).is_ok());
                held.drain(..freed.min(held.len()));
                prop_assert_eq!(limiter.in_use(), held.len());
            }
        }
    }
}
