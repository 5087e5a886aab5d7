use std::borrow::Borrow;
use std::hash::Hash;
use std::sync::Arc;

use smallvec::SmallVec;

/// A persistent map from a key to every object that has it.
///
/// Keys that ought to be unique are kept this way too: when a ClusterIP passes from one Service to another, the two
/// changes can be seen in either order.
pub(crate) struct Index<K, V>(imbl::HashMap<K, SmallVec<[Arc<V>; 1]>>);

#[derive(Clone, Copy)]
pub(crate) enum Edit {
    Add,
    Remove,
}

impl<K: Clone + Eq + Hash, V> Index<K, V> {
    /// The objects under `key`, the latest last.
    pub(crate) fn get<Q: Eq + Hash + ?Sized>(&self, key: &Q) -> &[Arc<V>]
    where
        K: Borrow<Q>,
    {
        self.0.get(key).map_or(&[], SmallVec::as_slice)
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &K> {
        self.0.keys()
    }

    pub(crate) fn edit(&mut self, edit: Edit, key: K, object: &Arc<V>) {
        let objects = self.0.entry(key.clone()).or_default();
        objects.retain(|other| !Arc::ptr_eq(other, object));
        match edit {
            Edit::Add => objects.push(object.clone()),
            Edit::Remove if objects.is_empty() => drop(self.0.remove(&key)),
            Edit::Remove => {}
        }
    }
}

impl<K: Clone, V> Clone for Index<K, V> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K, V> Default for Index<K, V> {
    fn default() -> Self {
        Self(imbl::HashMap::default())
    }
}
