use std::collections::{HashMap, VecDeque};
use std::hash::Hash;
use std::sync::Mutex;

use tokio_util::sync::CancellationToken;

use crate::lock;

/// A limit for each key, past which the oldest holder gives way. So no holder can keep a newcomer out.
pub struct PerKeyLimiter<K> {
    limit: usize,
    taken: Mutex<HashMap<K, VecDeque<CancellationToken>>>,
}

pub struct Permit<'a, K: Eq + Hash> {
    limiter: &'a PerKeyLimiter<K>,
    key: K,
    evicted: CancellationToken,
}

impl<K: Clone + Eq + Hash> PerKeyLimiter<K> {
    pub fn new(limit: usize) -> Self {
        Self { limit, taken: Mutex::default() }
    }

    pub fn acquire(&self, key: K) -> Permit<'_, K> {
        let (mut taken, evicted) = (lock(&self.taken), CancellationToken::new());
        let holders = taken.entry(key.clone()).or_default();
        holders.push_back(evicted.clone());
        holders.drain(..holders.len().saturating_sub(self.limit)).for_each(|oldest| oldest.cancel());
        Permit { limiter: self, key, evicted }
    }
}

impl<K: Eq + Hash> Permit<'_, K> {
    pub async fn evicted(&self) {
        self.evicted.cancelled().await;
    }
}

impl<K: Eq + Hash> Drop for Permit<'_, K> {
    fn drop(&mut self) {
        self.evicted.cancel();
        let mut taken = lock(&self.limiter.taken);
        let Some(holders) = taken.get_mut(&self.key) else { return };
        holders.retain(|holder| !holder.is_cancelled());
        if holders.is_empty() {
            taken.remove(&self.key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_of_a_key_gives_way_and_no_other_key_is_touched() {
        let limiter = PerKeyLimiter::new(2);
        drop(limiter.acquire("a"));
        let held = ["b", "a", "a", "a"].map(|key| limiter.acquire(key));
        assert_eq!(held.each_ref().map(|permit| permit.evicted.is_cancelled()), [false, true, false, false]);
        drop(held);
        assert!(lock(&limiter.taken).is_empty());
    }
}
