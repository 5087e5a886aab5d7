//! Merging the results of a list and a watch that run at the same time.

use std::collections::HashMap;
use std::hash::Hash;

use super::object::ResourceVersion;

/// Decides which listed objects and which watch events to apply, so that no object is replaced by an older version.
///
/// Every page of a list shows the objects as they were at one version, and the watch can be ahead of that version or
/// behind it. While a list runs, this holds one version for each key. It never holds an object.
pub(super) struct Merge<K> {
    /// The version of the last full list. Everything that is stored is at least this new.
    synced_at: ResourceVersion,
    /// While a list runs, the version up to which each key is known.
    known_at: Option<HashMap<K, ResourceVersion>>,
}

impl<K> Default for Merge<K> {
    fn default() -> Self {
        Self { synced_at: 0, known_at: None }
    }
}

impl<K: Clone + Eq + Hash> Merge<K> {
    /// Starts to track versions for a new list. Those from an earlier list that did not finish are kept.
    pub(super) fn begin_list(&mut self) {
        self.known_at.get_or_insert_default();
    }

    /// Records an object from the list at `version`, and returns whether to store it.
    pub(super) fn accepts_listed(&mut self, key: &K, version: ResourceVersion) -> bool {
        self.advance(key, version)
    }

    /// Records a watch event at `version`, which may be a deletion, and returns whether to apply it.
    pub(super) fn accepts_event(&mut self, key: &K, version: ResourceVersion) -> bool {
        version > self.synced_at && self.advance(key, version)
    }

    /// Ends the list at `version`. Returns a test for the keys to keep, which are those that were listed and those that
    /// the watch has seen at a later version.
    pub(super) fn finish_list(&mut self, version: ResourceVersion) -> impl Fn(&K) -> bool + use<K> {
        self.synced_at = version;
        let known_at = self.known_at.take().unwrap_or_default();
        move |key| known_at.get(key).is_some_and(|known| *known >= version)
    }

    /// Raises the known version of `key` to `version`. Returns false if a later version is known already.
    fn advance(&mut self, key: &K, version: ResourceVersion) -> bool {
        let Some(known_at) = &mut self.known_at else { return true };
        let known = known_at.entry(key.clone()).or_insert(version);
        *known = version.max(*known);
        *known == version
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    const KEYS: u8 = 6;
    const SEEDS: u64 = 2000;

    /// The objects by key. An object's value is the version at which it was written.
    type Objects = BTreeMap<u8, ResourceVersion>;

    /// A cluster, and a client whose watch and list each proceed at their own pace.
    #[derive(Default)]
    struct Simulation {
        /// The key that each version changed, and all objects after it. The first is version 1.
        history: Vec<(u8, Objects)>,
        watched_to: ResourceVersion,
        list: Option<ListState>,
        merge: Merge<u8>,
        stored: Objects,
    }

    #[derive(Clone, Copy)]
    enum ListState {
        Requested,
        Paging { version: ResourceVersion, next_key: u8 },
    }

    impl Simulation {
        fn latest(&self) -> ResourceVersion {
            self.history.len() as ResourceVersion
        }

        fn object_at(&self, key: u8, version: ResourceVersion) -> Option<ResourceVersion> {
            self.history.get((version as usize).checked_sub(1)?)?.1.get(&key).copied()
        }

        fn step(&mut self, random: &mut fastrand::Rng) {
            match random.u8(..20) {
                0..5 => self.write(random.u8(..KEYS), random.bool()),
                5..10 => self.watch(),
                10 => self.begin_list(),
                _ => self.page(),
            }
        }

        fn write(&mut self, key: u8, prefers_deleting: bool) {
            let mut objects = self.history.last().map(|(_, objects)| objects.clone()).unwrap_or_default();
            if prefers_deleting && objects.contains_key(&key) {
                objects.remove(&key);
            } else {
                objects.insert(key, self.latest() + 1);
            }
            self.history.push((key, objects));
        }

        fn watch(&mut self) {
            let Some(&(key, _)) = self.history.get(self.watched_to as usize) else { return };
            self.watched_to += 1;
            if self.merge.accepts_event(&key, self.watched_to) {
                match self.object_at(key, self.watched_to) {
                    Some(object) => self.stored.insert(key, object),
                    None => self.stored.remove(&key),
                };
            }
        }

        /// Starts a list, and abandons any that is running.
        fn begin_list(&mut self) {
            self.merge.begin_list();
            self.list = Some(ListState::Requested);
        }

        fn page(&mut self) {
            self.list = match self.list {
                None => None,
                Some(ListState::Requested) => Some(ListState::Paging { version: self.latest(), next_key: 0 }),
                Some(ListState::Paging { version, next_key: KEYS }) => {
                    let keep = self.merge.finish_list(version);
                    self.stored.retain(|key, _| keep(key));
                    None
                }
                Some(ListState::Paging { version, next_key: key }) => {
                    if let Some(object) = self.object_at(key, version)
                        && self.merge.accepts_listed(&key, version)
                    {
                        self.stored.insert(key, object);
                    }
                    Some(ListState::Paging { version, next_key: key + 1 })
                }
            };
        }

        fn assert_current(&self, seed: u64) {
            assert_eq!(self.stored, self.history.last().unwrap().1, "seed {seed}");
        }
    }

    fn random_simulation(seed: u64, mut after_each_step: impl FnMut(&Simulation)) -> Simulation {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut simulation = Simulation::default();
        simulation.write(0, false);
        for _ in 0..random.usize(..200) {
            simulation.step(&mut random);
            after_each_step(&simulation);
        }
        simulation
    }

    #[test]
    fn no_object_goes_back_in_time_or_falls_behind_the_watch() {
        for seed in 0..SEEDS {
            let mut shown_at = [0; KEYS as usize];
            random_simulation(seed, |simulation| {
                for (key, shown_at) in (0..KEYS).zip(&mut shown_at) {
                    let stored = simulation.stored.get(&key).copied();
                    let mut allowed = simulation.watched_to.max(*shown_at)..=simulation.latest();
                    let found = allowed.find(|version| simulation.object_at(key, *version) == stored);
                    *shown_at = found.unwrap_or_else(|| panic!("seed {seed}: {key} went back to {stored:?}"));
                }
            });
        }
    }

    #[test]
    fn a_watch_that_has_caught_up_is_current_wherever_the_list_is() {
        for seed in 0..SEEDS {
            let mut simulation = random_simulation(seed, |_| {});
            while simulation.watched_to < simulation.latest() {
                simulation.watch();
            }
            while simulation.list.is_some() {
                simulation.assert_current(seed);
                simulation.page();
            }
            simulation.assert_current(seed);
        }
    }

    #[test]
    fn a_whole_list_repairs_what_the_watch_missed() {
        for seed in 0..SEEDS {
            let mut simulation = random_simulation(seed, |_| {});
            for key in 0..KEYS {
                simulation.write(key, key % 2 == 0);
            }
            simulation.begin_list();
            while simulation.list.is_some() {
                simulation.page();
            }
            simulation.assert_current(seed);
        }
    }
}
