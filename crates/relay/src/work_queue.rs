//! The controller's work queue, which chooses the Services whose steps run next.

use std::collections::{BTreeMap, BTreeSet};

use hookway_cluster::Key;

/// Limits how many steps run at once, allows only one for each Service, and shares the capacity fairly.
///
/// The queue does not store steps. The controller plans them afresh on each pass.
#[derive(Default)]
pub(crate) struct WorkQueue {
    running: BTreeSet<Key>,
    /// The sequence number of each Service's latest step, for as long as the Service has steps to take.
    last_started: BTreeMap<Key, u64>,
    started_count: u64,
}

impl WorkQueue {
    /// Returns those of `steps` that may start now, and marks their Services as running.
    ///
    /// The Service that has waited longest goes first, so steps that keep failing cannot starve the others.
    pub(crate) fn start<T>(&mut self, mut steps: Vec<(Key, T)>) -> Vec<T> {
        steps.retain(|(key, _)| !self.running.contains(key));
        let waiting: BTreeSet<_> = steps.iter().map(|(key, _)| key).collect();
        self.last_started.retain(|key, _| waiting.contains(key) || self.running.contains(key));
        steps.sort_by_key(|(key, _)| self.last_started.get(key).copied());
        steps.truncate(MAX_CONCURRENT_STEPS.saturating_sub(self.running.len()));

        let mut started = Vec::new();
        for (key, step) in steps {
            self.started_count += 1;
            self.last_started.insert(key.clone(), self.started_count);
            self.running.insert(key);
            started.push(step);
        }
        started
    }

    /// Records that the step of the Service `key` has finished, whether or not it succeeded.
    pub(crate) fn done(&mut self, key: &Key) {
        self.running.remove(key);
    }
}

const MAX_CONCURRENT_STEPS: usize = 32;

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
    fn services_that_keep_failing_are_retried_round_robin() {
        let mut queue = WorkQueue::default();
        let count = MAX_CONCURRENT_STEPS + 5;
        let mut started = queue.start(steps(count));
        for finished in 0..count * 2 {
            queue.done(&key(started[finished]));
            started.extend(queue.start(steps(count)));
        }
        assert_eq!(started, (0..count).cycle().take(MAX_CONCURRENT_STEPS + count * 2).collect::<Vec<_>>());
    }

    #[test]
    fn a_step_that_hangs_is_not_repeated_and_holds_up_no_other() {
        let mut queue = WorkQueue::default();
        assert_eq!(queue.start(steps(2)), [0, 1]);
        queue.done(&key(1));
        assert_eq!(queue.start(steps(3)), [2, 1]);
    }
}
