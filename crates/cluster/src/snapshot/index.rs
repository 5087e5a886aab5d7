use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash, RandomState};
use std::ops::Range;
use std::sync::Arc;

/// A persistent map from a key to every object that has it.
///
/// Keys that ought to be unique are kept this way too: when a ClusterIP passes from one Service to another, the two
/// changes can be seen in either order.
///
/// It is a tree of two levels with packed leaves. A general persistent map takes several times the memory for the
/// 150,000 addresses of the largest cluster, where a leaf here holds about 40.
pub(crate) struct Index<K, V> {
    root: Level<Branch<K, V>>,
    hasher: RandomState,
}

#[derive(Clone, Copy)]
pub(crate) enum Edit {
    Add,
    Remove,
}

type Level<T> = Option<Arc<[T; WIDTH]>>;
type Branch<K, V> = Level<Option<Arc<Leaf<K, V>>>>;

/// Each object is at the place of its key, and equal keys are together.
struct Leaf<K, V> {
    keys: Vec<K>,
    objects: Vec<Arc<V>>,
}

impl<K: Clone + Eq + Hash, V> Index<K, V> {
    /// The objects under `key`, the latest last.
    pub(crate) fn get<Q: Eq + Hash + ?Sized>(&self, key: &Q) -> &[Arc<V>]
    where
        K: Borrow<Q>,
    {
        let (upper, lower) = self.path(key);
        self.leaf(upper, lower).map_or(&[], |leaf| &leaf.objects[leaf.places(key)])
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &K> {
        let leaves = children(&self.root).flat_map(children).flatten();
        leaves.flat_map(|leaf| leaf.keys.chunk_by(K::eq).map(|same| &same[0]))
    }

    /// Every key whose objects may differ from those in `earlier`, some more than once. If this index was made from
    /// that one, the cost is in proportion to the edits between them, since what they share is passed over.
    pub(crate) fn keys_changed_since(&self, earlier: &Self) -> Vec<K> {
        let mut keys = Vec::new();
        for upper in 0..WIDTH {
            for lower in 0..WIDTH {
                let leaves = [self, earlier].map(|index| index.leaf(upper, lower));
                if leaves[0].map(Arc::as_ptr) != leaves[1].map(Arc::as_ptr) {
                    keys.extend(leaves.into_iter().flatten().flat_map(|leaf| leaf.keys.iter().cloned()));
                }
            }
        }
        keys
    }

    pub(crate) fn edit(&mut self, edit: Edit, key: K, object: &Arc<V>) {
        let (upper, lower) = self.path(&key);
        let slot = &mut own(&mut own(&mut self.root)[upper])[lower];
        let leaf = Arc::make_mut(slot.get_or_insert_with(|| Leaf { keys: Vec::new(), objects: Vec::new() }.into()));
        let mut places = leaf.places(&key);
        if let Some(at) = places.clone().find(|at| Arc::ptr_eq(&leaf.objects[*at], object)) {
            leaf.keys.remove(at);
            leaf.objects.remove(at);
            places.end -= 1;
        }
        match edit {
            Edit::Add => {
                insert(&mut leaf.keys, places.end, key);
                insert(&mut leaf.objects, places.end, object.clone());
            }
            Edit::Remove if leaf.keys.is_empty() => *slot = None,
            Edit::Remove => {}
        }
    }

    fn leaf(&self, upper: usize, lower: usize) -> Option<&Arc<Leaf<K, V>>> {
        self.root.as_ref()?[upper].as_ref()?[lower].as_ref()
    }

    fn path(&self, key: &(impl Hash + ?Sized)) -> (usize, usize) {
        let hash = self.hasher.hash_one(key) as usize;
        (hash / WIDTH % WIDTH, hash % WIDTH)
    }
}

impl<K, V> Leaf<K, V> {
    fn places<Q: Eq + ?Sized>(&self, key: &Q) -> Range<usize>
    where
        K: Borrow<Q>,
    {
        let start = self.keys.iter().take_while(|other| (*other).borrow() != key).count();
        start..start + self.keys[start..].iter().take_while(|other| (*other).borrow() == key).count()
    }
}

fn children<T>(level: &Level<T>) -> impl Iterator<Item = &T> {
    level.iter().flat_map(|children| children.iter())
}

/// Copies the level if a snapshot shares it.
fn own<T: Clone + Default>(level: &mut Level<T>) -> &mut [T; WIDTH] {
    Arc::make_mut(level.get_or_insert_with(|| std::array::from_fn(|_| T::default()).into()))
}

/// Grows by an eighth, where `Vec` would double.
fn insert<T>(items: &mut Vec<T>, at: usize, item: T) {
    if items.len() == items.capacity() {
        items.reserve_exact(1 + items.len() / 8);
    }
    items.insert(at, item);
}

impl<K: Clone, V> Clone for Leaf<K, V> {
    fn clone(&self) -> Self {
        Self { keys: self.keys.clone(), objects: self.objects.clone() }
    }
}

impl<K, V> Clone for Index<K, V> {
    fn clone(&self) -> Self {
        Self { root: self.root.clone(), hasher: self.hasher.clone() }
    }
}

impl<K, V> Default for Index<K, V> {
    fn default() -> Self {
        Self { root: None, hasher: RandomState::new() }
    }
}

const WIDTH: usize = 64;

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Hashes so badly that keys share leaves, as they do in a large cluster.
    #[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
    struct Crowded(u8);

    impl Hash for Crowded {
        fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
            (self.0 % 2).hash(state);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn each_version_stays_what_a_plain_map_would_be(edits in prop::collection::vec((0..6u8, 0..4usize, any::<bool>()), 0..60)) {
            let objects = [0, 1, 2, 3].map(Arc::new);
            let (mut index, mut plain, mut versions) = (Index::default(), BTreeMap::<_, Vec<_>>::new(), Vec::new());
            for (key, object, adds) in edits {
                index.edit(if adds { Edit::Add } else { Edit::Remove }, Crowded(key), &objects[object]);
                let listed = plain.entry(Crowded(key)).or_default();
                listed.retain(|other| *other != objects[object]);
                listed.extend(adds.then(|| objects[object].clone()));
                versions.push((index.clone(), plain.clone()));
            }
            for [(earlier, before), (index, after)] in versions.array_windows() {
                let changed = index.keys_changed_since(earlier);
                prop_assert!(after.iter().all(|(key, now)| changed.contains(key) || earlier.get(key) == now));
                prop_assert!(changed.iter().all(|key| before.contains_key(key) || after.contains_key(key)));
                prop_assert!(changed.iter().all(|key| key.0 % 2 == changed[0].0 % 2), "only one leaf was edited");
            }
            for (index, mut plain) in versions {
                prop_assert!(plain.iter().all(|(key, objects)| index.get(key) == objects));
                plain.retain(|_, objects| !objects.is_empty());
                prop_assert_eq!(index.keys().count(), plain.len());
                prop_assert_eq!(BTreeSet::from_iter(index.keys()), BTreeSet::from_iter(plain.keys()));
            }
        }
    }
}
