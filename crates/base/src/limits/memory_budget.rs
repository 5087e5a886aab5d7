//! A limit on the memory that many connections or requests use together.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use tokio_util::sync::CancellationToken;

use crate::lock;

/// A shared memory budget. Clones refer to the same budget.
///
/// Each reservation belongs to a group. When the budget is exceeded, the oldest reservation of the largest group is
/// evicted. So existing reservations cannot lock out a new one, and no group can push out a smaller group.
#[derive(Clone)]
pub struct MemoryBudget {
    limit: usize,
    usage: Arc<Mutex<BudgetUsage>>,
}

/// The bytes that one connection or request has charged to a [`MemoryBudget`]. Dropping it releases them.
pub struct Reservation {
    budget: MemoryBudget,
    group: u64,
    id: u64,
    evicted: CancellationToken,
}

impl MemoryBudget {
    /// Creates a budget of `limit` bytes.
    pub fn new(limit: usize) -> Self {
        Self { limit, usage: Arc::default() }
    }

    /// Creates an empty reservation in group 0, for a caller that has no use for groups.
    pub fn reserve(&self) -> Reservation {
        self.reserve_in(0)
    }

    /// Creates an empty reservation in `group`, which is any number that the caller chooses.
    pub fn reserve_in(&self, group: u64) -> Reservation {
        let mut usage = lock(&self.usage);
        let id = usage.next_id;
        usage.next_id += 1;
        let evicted = CancellationToken::new();
        let charge = Charge { bytes: 0, evicted: evicted.clone() };
        usage.groups.entry(group).or_default().charges.insert(id, charge);
        Reservation { budget: self.clone(), group, id, evicted }
    }

    /// The bytes of all reservations that have not been evicted.
    pub fn total(&self) -> usize {
        lock(&self.usage).total
    }
}

impl Reservation {
    /// Sets the size of this reservation, and evicts reservations until the budget is met.
    ///
    /// Returns how many were evicted, which can include this one. Resizing an evicted reservation does nothing.
    pub fn resize(&self, bytes: usize) -> u64 {
        let mut usage = lock(&self.budget.usage);
        let Some(group) = usage.groups.get_mut(&self.group) else { return 0 };
        let Some(charge) = group.charges.get_mut(&self.id) else { return 0 };
        let before = std::mem::replace(&mut charge.bytes, bytes);
        group.total = group.total - before + bytes;
        usage.total = usage.total - before + bytes;

        let mut evictions = 0;
        while usage.total > self.budget.limit
            && let Some(oldest) = usage.remove_oldest_of_largest_group()
        {
            oldest.evicted.cancel();
            evictions += 1;
        }
        evictions
    }

    /// Completes when this reservation has been evicted. Its owner must then free the memory.
    pub async fn evicted(&self) {
        self.evicted.cancelled().await;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        lock(&self.budget.usage).remove(self.group, self.id);
    }
}

#[derive(Default)]
struct BudgetUsage {
    total: usize,
    next_id: u64,
    groups: HashMap<u64, GroupUsage>,
}

#[derive(Default)]
struct GroupUsage {
    total: usize,
    /// The group's reservations by ID. IDs only grow, so the oldest is first.
    charges: BTreeMap<u64, Charge>,
}

/// The budget's record of one [`Reservation`].
struct Charge {
    bytes: usize,
    evicted: CancellationToken,
}

impl BudgetUsage {
    fn remove(&mut self, group_id: u64, id: u64) -> Option<Charge> {
        let group = self.groups.get_mut(&group_id)?;
        let charge = group.charges.remove(&id)?;
        group.total -= charge.bytes;
        self.total -= charge.bytes;
        if group.charges.is_empty() {
            self.groups.remove(&group_id);
        }
        Some(charge)
    }

    fn remove_oldest_of_largest_group(&mut self) -> Option<Charge> {
        let (group_id, group) = self.groups.iter().max_by_key(|(_, group)| group.total)?;
        let oldest = *group.charges.keys().next()?;
        self.remove(*group_id, oldest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_excess_evicts_from_the_largest_group() {
        let budget = MemoryBudget::new(100);
        let reservations = [1, 2, 2, 2].map(|group| budget.reserve_in(group));
        assert_eq!(reservations.each_ref().map(|reservation| reservation.resize(30)), [0, 0, 0, 1]);
        assert_eq!(
            reservations.each_ref().map(|reservation| reservation.evicted.is_cancelled()),
            [false, true, false, false]
        );
    }

    #[test]
    fn the_oldest_is_evicted_first_and_dropping_releases_the_bytes() {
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
