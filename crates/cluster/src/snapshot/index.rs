//! A compact persistent multimap, which the snapshot uses for its secondary indexes.

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash, RandomState};
use std::ops::Range;
use std::sync::Arc;

/// A persistent map from a key to every object that has the key. Clones share whatever neither has since edited.
///
/// Keys that ought to be unique are kept in a multimap too. When a ClusterIP passes from one Service to another, the
/// two changes can arrive in either order, so for a moment both Services have the address.
///
/// The structure is a hash trie of two levels, with 4,096 densely packed leaves. The largest cluster has 150,000
/// addresses, or about 40 to a leaf, and a general persistent map would take several times the memory for them.
pub(super) struct Index<K, V> {
    root: Level<Branch<K, V>>,
    hasher: RandomState,
}

/// Whether an object is being added to an [`Index`] or removed from it.
#[derive(Clone, Copy)]
pub(super) enum Edit {
    Add,
    Remove,
}

impl<K: Clone + Eq + Hash, V> Index<K, V> {
    /// The objects that have `key`, in the order in which they were added.
    pub(super) fn get<Q: Eq + Hash + ?Sized>(&self, key: &Q) -> &[Arc<V>]
    where
        K: Borrow<Q>,
    {
        let (branch, slot) = self.position(key);
        self.leaf(branch, slot).map_or(&[], |leaf| &leaf.objects[leaf.range_of(key)])
    }

    /// Every key, once, in no particular order.
    pub(super) fn keys(&self) -> impl Iterator<Item = &K> {
        let leaves = children(&self.root).flat_map(children).flatten();
        leaves.flat_map(|leaf| leaf.keys.chunk_by(K::eq).map(|equal_keys| &equal_keys[0]))
    }

    /// Every key whose objects may differ from those in `earlier`. A key can appear more than once.
    ///
    /// Leaves that the two indexes share are skipped. So if this index was cloned from `earlier`, the cost is in
    /// proportion to the edits since then.
    pub(super) fn keys_changed_since(&self, earlier: &Self) -> Vec<K> {
        let mut keys = Vec::new();
        for branch in 0..WIDTH {
            for slot in 0..WIDTH {
                let new = self.leaf(branch, slot);
                let old = earlier.leaf(branch, slot);
                if new.map(Arc::as_ptr) != old.map(Arc::as_ptr) {
                    keys.extend(new.into_iter().chain(old).flat_map(|leaf| leaf.keys.iter().cloned()));
                }
            }
        }
        keys
    }

    /// Adds `object` under `key`, or removes it. Objects are compared by pointer, and appear once under a key.
    pub(super) fn edit(&mut self, edit: Edit, key: K, object: &Arc<V>) {
        let (branch, slot) = self.position(&key);
        let branch = &mut make_mut(&mut self.root)[branch];
        let slot = &mut make_mut(branch)[slot];
        let leaf = Arc::make_mut(slot.get_or_insert_with(|| Leaf { keys: Vec::new(), objects: Vec::new() }.into()));
        let mut range = leaf.range_of(&key);
        if let Some(at) = range.clone().find(|at| Arc::ptr_eq(&leaf.objects[*at], object)) {
            leaf.keys.remove(at);
            leaf.objects.remove(at);
            range.end -= 1;
        }
        match edit {
            Edit::Add => {
                insert_compactly(&mut leaf.keys, range.end, key);
                insert_compactly(&mut leaf.objects, range.end, object.clone());
            }
            Edit::Remove if leaf.keys.is_empty() => *slot = None,
            Edit::Remove => {}
        }
    }

    fn leaf(&self, branch: usize, slot: usize) -> Option<&Arc<Leaf<K, V>>> {
        self.root.as_ref()?[branch].as_ref()?[slot].as_ref()
    }

    /// The branch of the root, and the slot in that branch, whose leaf holds `key`.
    fn position(&self, key: &(impl Hash + ?Sized)) -> (usize, usize) {
        let hash = self.hasher.hash_one(key) as usize;
        (hash / WIDTH % WIDTH, hash % WIDTH)
    }
}

// `Clone` and `Default` are written out here, because deriving them would require them of `V` as well.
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

/// The children of one node of the trie. They are not allocated until the first is added.
type Level<T> = Option<Arc<[T; WIDTH]>>;
type Branch<K, V> = Level<Option<Arc<Leaf<K, V>>>>;

/// Two parallel lists, in which `objects[i]` has the key `keys[i]`. Equal keys are adjacent.
struct Leaf<K, V> {
    keys: Vec<K>,
    objects: Vec<Arc<V>>,
}

impl<K, V> Leaf<K, V> {
    /// The positions that have `key`. If there are none, the range is empty and lies at the end of the leaf.
    fn range_of<Q: Eq + ?Sized>(&self, key: &Q) -> Range<usize>
    where
        K: Borrow<Q>,
    {
        let start = self.keys.iter().take_while(|other| (*other).borrow() != key).count();
        let count = self.keys[start..].iter().take_while(|other| (*other).borrow() == key).count();
        start..start + count
    }
}

impl<K: Clone, V> Clone for Leaf<K, V> {
    fn clone(&self) -> Self {
        Self { keys: self.keys.clone(), objects: self.objects.clone() }
    }
}

fn children<T>(level: &Level<T>) -> impl Iterator<Item = &T> {
    level.iter().flat_map(|children| children.iter())
}

/// Gives mutable access to a level. It first allocates the level if it is missing, or copies it if it is shared.
fn make_mut<T: Clone + Default>(level: &mut Level<T>) -> &mut [T; WIDTH] {
    Arc::make_mut(level.get_or_insert_with(|| std::array::from_fn(|_| T::default()).into()))
}

/// Inserts an item. To save memory, a full vector grows by an eighth, where `Vec::insert` alone would double it.
fn insert_compactly<T>(items: &mut Vec<T>, at: usize, item: T) {
    if items.len() == items.capacity() {
        items.reserve_exact(1 + items.len() / 8);
    }
    items.insert(at, item);
}

/// The number of children at each of the two levels.
const WIDTH: usize = 64;

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// A key with only two hash values, so that keys share leaves, as they do in a large cluster.
    #[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
    struct CollidingKey(u8);

    impl Hash for CollidingKey {
        fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
            (self.0 % 2).hash(state);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn each_version_stays_what_a_plain_map_would_be(
            edits in prop::collection::vec((0..6u8, 0..4usize, any::<bool>()), 0..60),
        ) {
            let objects = [0, 1, 2, 3].map(Arc::new);
            let mut index = Index::default();
            let mut plain = BTreeMap::<_, Vec<_>>::new();
            let mut versions = Vec::new();
            for (key, object, adds) in edits {
                index.edit(if adds { Edit::Add } else { Edit::Remove }, CollidingKey(key), &objects[object]);
                let listed = plain.entry(CollidingKey(key)).or_default();
                listed.retain(|other| *other != objects[object]);
                if adds {
                    listed.push(objects[object].clone());
                }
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
                prop_assert_eq!(index.keys().collect::<BTreeSet<_>>(), plain.keys().collect::<BTreeSet<_>>());
            }
        }
    }
}
