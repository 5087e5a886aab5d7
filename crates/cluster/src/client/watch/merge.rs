//! Deciding between a list and a watch that run at the same time.

use std::collections::HashMap;
use std::hash::Hash;

use super::object::ResourceVersion;

/// Says which listed objects and which events are news, so that no object ever goes back in time.
///
/// Every page of a list shows the collection as it was at one version. The watch can be ahead of that, or behind it.
/// This holds a version for each key while a list runs, and never an object.
pub(super) struct Merge<K> {
    /// The version of the last whole list. Everything that is stored is at least this new.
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
    /// Notes that a list is about to be asked for. What an unfinished list has shown stays known.
    pub(super) fn begin_list(&mut self) {
        self.known_at.get_or_insert_default();
    }

    /// Whether to store an object from the list at `version`.
    pub(super) fn accepts_listed(&mut self, key: &K, version: ResourceVersion) -> bool {
        self.advance(key, version)
    }

    /// Whether to apply the watch's event at `version`, which may be a deletion.
    pub(super) fn accepts_event(&mut self, key: &K, version: ResourceVersion) -> bool {
        version > self.synced_at && self.advance(key, version)
    }

    /// Ends the list at `version`. Returns whether a key may stay: it was listed, or the watch has seen it since.
    pub(super) fn finish_list(&mut self, version: ResourceVersion) -> impl Fn(&K) -> bool + use<K> {
        self.synced_at = version;
        let known_at = self.known_at.take().unwrap_or_default();
        move |key| known_at.get(key).is_some_and(|known| *known >= version)
    }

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

    /// Each object is the version at which it was written.
    type Objects = BTreeMap<u8, ResourceVersion>;

    /// A cluster, and a client whose watch and list each proceed at their own pace.
    #[derive(Default)]
    struct World {
        /// The key that each version changed, and all objects after it. The first is version 1.
        history: Vec<(u8, Objects)>,
        watched_to: ResourceVersion,
        list: Option<List>,
        merge: Merge<u8>,
        stored: Objects,
    }

    #[derive(Clone, Copy)]
    enum List {
        Asked,
        Paging { version: ResourceVersion, next_key: u8 },
    }

    impl World {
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
            if !(prefers_deleting && objects.remove(&key).is_some()) {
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

        /// Abandons a list that is running.
        fn begin_list(&mut self) {
            self.merge.begin_list();
            self.list = Some(List::Asked);
        }

        fn page(&mut self) {
            self.list = match self.list {
                None => None,
                Some(List::Asked) => Some(List::Paging { version: self.latest(), next_key: 0 }),
                Some(List::Paging { version, next_key: KEYS }) => {
                    let may_stay = self.merge.finish_list(version);
                    self.stored.retain(|key, _| may_stay(key));
                    None
                }
                Some(List::Paging { version, next_key: key }) => {
                    if let Some(object) = self.object_at(key, version)
                        && self.merge.accepts_listed(&key, version)
                    {
                        self.stored.insert(key, object);
                    }
                    Some(List::Paging { version, next_key: key + 1 })
                }
            };
        }

        fn assert_current(&self, seed: u64) {
            assert_eq!(self.stored, self.history.last().unwrap().1, "seed {seed}");
        }
    }

    fn random_world(seed: u64, mut after_each_step: impl FnMut(&World)) -> World {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut world = World::default();
        world.write(0, false);
        for _ in 0..random.usize(..200) {
            world.step(&mut random);
            after_each_step(&world);
        }
        world
    }

    #[test]
    fn no_object_goes_back_in_time_or_falls_behind_the_watch() {
        for seed in 0..SEEDS {
            let mut shown_at = [0; KEYS as usize];
            random_world(seed, |world| {
                for (key, shown_at) in (0..KEYS).zip(&mut shown_at) {
                    let stored = world.stored.get(&key).copied();
                    let mut allowed = world.watched_to.max(*shown_at)..=world.latest();
                    let found = allowed.find(|version| world.object_at(key, *version) == stored);
                    *shown_at = found.unwrap_or_else(|| panic!("seed {seed}: {key} went back to {stored:?}"));
                }
            });
        }
    }

    #[test]
    fn a_watch_that_has_caught_up_is_current_wherever_the_list_is() {
        for seed in 0..SEEDS {
            let mut world = random_world(seed, |_| {});
            while world.watched_to < world.latest() {
                world.watch();
            }
            while world.list.is_some() {
                world.assert_current(seed);
                world.page();
            }
            world.assert_current(seed);
        }
    }

    #[test]
    fn a_whole_list_repairs_what_the_watch_missed() {
        for seed in 0..SEEDS {
            let mut world = random_world(seed, |_| {});
            for key in 0..KEYS {
                world.write(key, key % 2 == 0);
            }
            world.begin_list();
            while world.list.is_some() {
                world.page();
            }
            world.assert_current(seed);
        }
    }
}
