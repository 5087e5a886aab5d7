//! Whose step goes next, when more Services have one than may be under way.

use std::collections::{BTreeMap, BTreeSet};

use hookway_cluster::Key;

#[derive(Default)]
pub(crate) struct WorkQueue {
    busy: BTreeSet<Key>,
    /// The number of each Service's last turn, for as long as it has steps to take.
    last: BTreeMap<Key, u64>,
    taken: u64,
}

impl WorkQueue {
    /// Those of `steps` that begin now. The longest wait goes first, so steps that keep failing do not take every turn.
    pub(crate) fn begin<T>(&mut self, mut steps: Vec<(Key, T)>) -> Vec<T> {
        steps.retain(|(key, _)| !self.busy.contains(key));
        let waiting = BTreeSet::from_iter(steps.iter().map(|(key, _)| key));
        self.last.retain(|key, _| waiting.contains(key) || self.busy.contains(key));
        steps.sort_by_key(|(key, _)| self.last.get(key).copied());
        steps.truncate(MAX_STEPS.saturating_sub(self.busy.len()));
        for (key, _) in &steps {
            self.taken += 1;
            self.last.insert(key.clone(), self.taken);
            self.busy.insert(key.clone());
        }
        steps.into_iter().map(|(_, step)| step).collect()
    }

    pub(crate) fn end(&mut self, key: &Key) {
        self.busy.remove(key);
    }
}

const MAX_STEPS: usize = 32;

#[cfg(test)]
mod tests {
    use super::*;

    fn key(number: usize) -> Key {
        Key::namespaced("a", &number.to_string())
    }

    fn steps(count: usize) -> Vec<(Key, usize)> {
        (0..count).map(|number| (key(number), number)).collect()
    }

    #[test]
    fn services_that_keep_failing_take_their_turns_in_a_ring() {
        let (mut turns, count) = (WorkQueue::default(), MAX_STEPS + 5);
        let mut begun = turns.begin(steps(count));
        for ended in 0..count * 2 {
            turns.end(&key(begun[ended]));
            begun.extend(turns.begin(steps(count)));
        }
        assert_eq!(begun, Vec::from_iter((0..count).cycle().take(MAX_STEPS + count * 2)));
    }

    #[test]
    fn a_step_that_hangs_is_not_repeated_and_holds_up_no_other() {
        let mut turns = WorkQueue::default();
        assert_eq!(turns.begin(steps(2)), [0, 1]);
        turns.end(&key(1));
        assert_eq!(turns.begin(steps(3)), [2, 1]);
    }
}
