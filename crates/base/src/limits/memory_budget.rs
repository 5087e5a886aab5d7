use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use tokio_util::sync::CancellationToken;

use crate::lock;

/// A memory budget that many holders share.
///
/// When it is exceeded, the group that holds the most loses its oldest reservation. So no holder can keep a newcomer out, and
/// no group can push out one that holds less.
#[derive(Clone)]
pub struct MemoryBudget {
    limit: usize,
    accounts: Arc<Mutex<Accounts>>,
}

/// One holder's bytes, which are given back on drop.
pub struct Reservation {
    budget: MemoryBudget,
    group: u64,
    id: u64,
    evicted: CancellationToken,
}

#[derive(Default)]
struct Accounts {
    total: usize,
    next_id: u64,
    groups: HashMap<u64, Group>,
}

#[derive(Default)]
struct Group {
    total: usize,
    /// The oldest first.
    reservations: BTreeMap<u64, (usize, CancellationToken)>,
}

impl Accounts {
    /// Returns the token that tells the reservation's holder of a loss.
    fn remove(&mut self, group_id: u64, id: u64) -> Option<CancellationToken> {
        let group = self.groups.get_mut(&group_id)?;
        let (held, evicted) = group.reservations.remove(&id)?;
        group.total -= held;
        self.total -= held;
        if group.reservations.is_empty() {
            self.groups.remove(&group_id);
        }
        Some(evicted)
    }

    fn remove_oldest_of_largest_group(&mut self) -> Option<CancellationToken> {
        let (group_id, group) = self.groups.iter().max_by_key(|(_, group)| group.total)?;
        self.remove(*group_id, *group.reservations.keys().next()?)
    }
}

impl MemoryBudget {
    pub fn new(limit: usize) -> Self {
        Self { limit, accounts: Arc::default() }
    }

    /// Opens a reservation in the default group.
    pub fn reserve(&self) -> Reservation {
        self.reserve_in(0)
    }

    /// Opens a reservation that counts together with the others of `group`.
    pub fn reserve_in(&self, group: u64) -> Reservation {
        let mut accounts = lock(&self.accounts);
        let evicted = CancellationToken::new();
        let id = accounts.next_id;
        accounts.next_id += 1;
        accounts.groups.entry(group).or_default().reservations.insert(id, (0, evicted.clone()));
        Reservation { budget: self.clone(), group, id, evicted }
    }

    pub fn total(&self) -> usize {
        lock(&self.accounts).total
    }
}

impl Reservation {
    /// Records how much it now holds. Returns how many reservations were evicted to make room, which can include this one.
    pub fn resize(&self, bytes: usize) -> u64 {
        let (mut accounts, mut count) = (lock(&self.budget.accounts), 0);
        let Some(group) = accounts.groups.get_mut(&self.group) else { return 0 };
        let Some((held, _)) = group.reservations.get_mut(&self.id) else { return 0 };
        let before = std::mem::replace(held, bytes);
        group.total = group.total - before + bytes;
        accounts.total = accounts.total - before + bytes;
        while accounts.total > self.budget.limit
            && let Some(evicted) = accounts.remove_oldest_of_largest_group()
        {
            evicted.cancel();
            count += 1;
        }
        count
    }

    /// Completes when its holder must let go of the bytes.
    pub async fn evicted(&self) {
        self.evicted.cancelled().await;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        lock(&self.budget.accounts).remove(self.group, self.id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_group_that_holds_the_most_pays_for_an_excess() {
        let budget = MemoryBudget::new(100);
        let reservations = [1, 2, 2, 2].map(|group| budget.reserve_in(group));
        assert_eq!(reservations.each_ref().map(|reservation| reservation.resize(30)), [0, 0, 0, 1]);
        assert_eq!(
            reservations.each_ref().map(|reservation| reservation.evicted.is_cancelled()),
            [false, true, false, false]
        );
    }

    #[test]
    fn the_oldest_go_first_and_a_finished_holder_frees_its_share() {
        let budget = MemoryBudget::new(100);
        budget.reserve().resize(100);
        let reservations = [(); 3].map(|()| budget.reserve());
        assert_eq!(reservations.each_ref().map(|reservation| reservation.resize(30)), [0; 3]);
        assert_eq!(reservations[2].resize(50), 1);
        assert_eq!(reservations.each_ref().map(|reservation| reservation.evicted.is_cancelled()), [true, false, false]);
        drop(reservations);
        assert_eq!(budget.total(), 0);
    }
}
