//! A concurrency limit for each key, such as a client's address or a node's name.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;
use std::sync::Mutex;

use tokio_util::sync::CancellationToken;

use crate::lock;

/// Limits how many permits each key has at once, by evicting the key's oldest permit.
///
/// Acquiring never waits or fails, so stale connections cannot lock out a new one.
pub struct PerKeyLimiter<K> {
    limit: usize,
    /// The eviction signals of each key's permits, oldest first.
    permits: Mutex<HashMap<K, VecDeque<CancellationToken>>>,
}

/// One of a key's permits from a [`PerKeyLimiter`]. Dropping it releases it.
pub struct Permit<'a, K: Eq + Hash> {
    limiter: &'a PerKeyLimiter<K>,
    key: K,
    evicted: CancellationToken,
}

impl<K: Clone + Eq + Hash> PerKeyLimiter<K> {
    /// Creates a limiter that allows each key `limit` permits.
    pub fn new(limit: usize) -> Self {
        Self { limit, permits: Mutex::default() }
    }

    /// Takes a permit for `key`. If that puts the key over the limit, its oldest permit is evicted.
    pub fn acquire(&self, key: K) -> Permit<'_, K> {
        let evicted = CancellationToken::new();
        let mut permits = lock(&self.permits);
        let of_key = permits.entry(key.clone()).or_default();
        of_key.push_back(evicted.clone());
        let excess = of_key.len().saturating_sub(self.limit);
        for oldest in of_key.drain(..excess) {
            oldest.cancel();
        }
        Permit { limiter: self, key, evicted }
    }
}

impl<K: Eq + Hash> Permit<'_, K> {
    /// Completes when a newer permit has evicted this one. Its owner must then end the work that it covers.
    pub async fn evicted(&self) {
        self.evicted.cancelled().await;
    }
}

impl<K: Eq + Hash> Drop for Permit<'_, K> {
    fn drop(&mut self) {
        // Cancelling marks this permit's entry, so that `retain` can find it.
        self.evicted.cancel();
        let mut permits = lock(&self.limiter.permits);
        let Some(of_key) = permits.get_mut(&self.key) else { return };
        of_key.retain(|evicted| !evicted.is_cancelled());
        if of_key.is_empty() {
            permits.remove(&self.key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_permit_of_a_key_is_evicted_and_no_other_key_is_touched() {
        let limiter = PerKeyLimiter::new(2);
        drop(limiter.acquire("a"));
        let permits = ["b", "a", "a", "a"].map(|key| limiter.acquire(key));
        assert_eq!(permits.each_ref().map(|permit| permit.evicted.is_cancelled()), [false, true, false, false]);
        drop(permits);
        assert!(lock(&limiter.permits).is_empty());
    }
}
