use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use tokio_util::sync::CancellationToken;

use crate::lock;

/// A memory budget that many holders share.
///
/// When it is exceeded, the group that holds the most loses its oldest share. So no holder can keep a newcomer out, and
/// no group can push out one that holds less.
#[derive(Clone)]
pub struct Ledger {
    limit: usize,
    books: Arc<Mutex<Books>>,
}

/// One holder's bytes, which are given back on drop.
pub struct Share {
    ledger: Ledger,
    group: u64,
    id: u64,
    lost: CancellationToken,
}

#[derive(Default)]
struct Books {
    total: usize,
    next_id: u64,
    groups: HashMap<u64, Group>,
}

#[derive(Default)]
struct Group {
    total: usize,
    /// The oldest first.
    shares: BTreeMap<u64, (usize, CancellationToken)>,
}

impl Books {
    /// Returns the token that tells the share's holder of a loss.
    fn remove(&mut self, group_id: u64, id: u64) -> Option<CancellationToken> {
        let group = self.groups.get_mut(&group_id)?;
        let (held, lost) = group.shares.remove(&id)?;
        group.total -= held;
        self.total -= held;
        if group.shares.is_empty() {
            self.groups.remove(&group_id);
        }
        Some(lost)
    }

    fn remove_oldest_of_largest_group(&mut self) -> Option<CancellationToken> {
        let (group_id, group) = self.groups.iter().max_by_key(|(_, group)| group.total)?;
        self.remove(*group_id, *group.shares.keys().next()?)
    }
}

impl Ledger {
    pub fn of_bytes(limit: usize) -> Self {
        Self { limit, books: Arc::default() }
    }

    /// Opens a share in the default group.
    pub fn open(&self) -> Share {
        self.open_in(0)
    }

    /// Opens a share that counts together with the others of `group`.
    pub fn open_in(&self, group: u64) -> Share {
        let mut books = lock(&self.books);
        let lost = CancellationToken::new();
        let id = books.next_id;
        books.next_id += 1;
        books.groups.entry(group).or_default().shares.insert(id, (0, lost.clone()));
        Share { ledger: self.clone(), group, id, lost }
    }

    pub fn total(&self) -> usize {
        lock(&self.books).total
    }
}

impl Share {
    /// Records how much it now holds. Returns how many shares were lost to make room, which can include this one.
    pub fn holds(&self, bytes: usize) -> u64 {
        let (mut books, mut count) = (lock(&self.ledger.books), 0);
        let Some(group) = books.groups.get_mut(&self.group) else { return 0 };
        let Some((held, _)) = group.shares.get_mut(&self.id) else { return 0 };
        let before = std::mem::replace(held, bytes);
        group.total = group.total - before + bytes;
        books.total = books.total - before + bytes;
        while books.total > self.ledger.limit
            && let Some(lost) = books.remove_oldest_of_largest_group()
        {
            lost.cancel();
            count += 1;
        }
        count
    }

    /// Completes when its holder must let go of the bytes.
    pub async fn lost(&self) {
        self.lost.cancelled().await;
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        lock(&self.ledger.books).remove(self.group, self.id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_group_that_holds_the_most_pays_for_an_excess() {
        let ledger = Ledger::of_bytes(100);
        let shares = [1, 2, 2, 2].map(|group| ledger.open_in(group));
        assert_eq!(shares.each_ref().map(|share| share.holds(30)), [0, 0, 0, 1]);
        assert_eq!(shares.each_ref().map(|share| share.lost.is_cancelled()), [false, true, false, false]);
    }

    #[test]
    fn the_oldest_go_first_and_a_finished_holder_frees_its_share() {
        let ledger = Ledger::of_bytes(100);
        ledger.open().holds(100);
        let shares = [(); 3].map(|()| ledger.open());
        assert_eq!(shares.each_ref().map(|share| share.holds(30)), [0; 3]);
        assert_eq!(shares[2].holds(50), 1);
        assert_eq!(shares.each_ref().map(|share| share.lost.is_cancelled()), [true, false, false]);
        drop(shares);
        assert_eq!(ledger.total(), 0);
    }
}
