use std::collections::{HashMap, VecDeque};
use std::hash::Hash;
use std::sync::Mutex;

use tokio_util::sync::CancellationToken;

use crate::lock;

/// A limit for each key, past which the oldest holder gives way. So no holder can keep a newcomer out.
pub struct Seats<K> {
    limit: usize,
    taken: Mutex<HashMap<K, VecDeque<CancellationToken>>>,
}

pub struct Seat<'a, K: Eq + Hash> {
    seats: &'a Seats<K>,
    key: K,
    lost: CancellationToken,
}

impl<K: Clone + Eq + Hash> Seats<K> {
    pub fn per_key(limit: usize) -> Self {
        Self { limit, taken: Mutex::default() }
    }

    pub fn take(&self, key: K) -> Seat<'_, K> {
        let (mut taken, lost) = (lock(&self.taken), CancellationToken::new());
        let holders = taken.entry(key.clone()).or_default();
        holders.push_back(lost.clone());
        holders.drain(..holders.len().saturating_sub(self.limit)).for_each(|oldest| oldest.cancel());
        Seat { seats: self, key, lost }
    }
}

impl<K: Eq + Hash> Seat<'_, K> {
    pub async fn lost(&self) {
        self.lost.cancelled().await;
    }
}

impl<K: Eq + Hash> Drop for Seat<'_, K> {
    fn drop(&mut self) {
        self.lost.cancel();
        let mut taken = lock(&self.seats.taken);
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
        let seats = Seats::per_key(2);
        drop(seats.take("a"));
        let held = ["b", "a", "a", "a"].map(|key| seats.take(key));
        assert_eq!(held.each_ref().map(|seat| seat.lost.is_cancelled()), [false, true, false, false]);
        drop(held);
        assert!(lock(&seats.taken).is_empty());
    }
}
