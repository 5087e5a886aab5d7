use std::collections::{BTreeMap, HashMap};
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use kube::Client;
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tracing::warn;

use crate::age::Stale;
use crate::api::ApiError;
use crate::client::watch::{RawObject, Store, WatchSpec};
use crate::model::Key;

/// A live copy of a few whole objects, by name, or by `namespace/name` if they are from every namespace.
/// The watch ends when the last clone is dropped.
pub struct Reflector<K>(watch::Receiver<State<K>>);

impl<K: Clone + DeserializeOwned + Send + Sync + 'static> Reflector<K> {
    pub fn start(client: &Client, spec: WatchSpec) -> Self {
        Self::follow(client, spec, false)
    }

    /// One that forgets its objects once it may no longer read them.
    pub fn start_revocable(client: &Client, spec: WatchSpec) -> Self {
        Self::follow(client, spec.with_short_watches(), true)
    }

    fn follow(client: &Client, spec: WatchSpec, is_revocable: bool) -> Self {
        let (sender, receiver) = watch::channel(State { objects: None, error: None });
        let writer = Writer {
            sender: sender.clone(),
            spans_namespaces: !spec.is_in_one_namespace(),
            is_revocable,
            withheld: BTreeMap::new(),
            digests: HashMap::new(),
            stale: None,
        };
        spawn_watch(spec.follow(client.clone(), Box::new(writer)), Box::pin(async move { sender.closed().await }));
        Self(receiver)
    }

    /// The objects as last seen, or why they have never been read. Waits for the first attempt only.
    pub async fn objects(&mut self) -> Result<Arc<BTreeMap<String, K>>, ApiError> {
        loop {
            match &*self.0.borrow_and_update() {
                State { objects: Some(objects), .. } => return Ok(objects.clone()),
                State { error: Some(error), .. } => return Err(error.clone()),
                State { .. } => {}
            }
            self.changed().await;
        }
    }

    /// The objects as last seen, if they ever were.
    pub fn latest(&self) -> Option<Arc<BTreeMap<String, K>>> {
        self.0.borrow().objects.clone()
    }

    /// The object of a [`WatchSpec::named`], if it exists.
    pub async fn object(&mut self) -> Result<Option<K>, ApiError> {
        Ok(self.objects().await?.values().next().cloned())
    }

    /// Completes when there is something that [`Self::objects`] has not yet returned.
    pub async fn changed(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

impl<K> Clone for Reflector<K> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// Runs `watch` until `readers_gone` completes. It takes boxed futures so that it is compiled once for all types.
fn spawn_watch(watch: BoxFuture<'static, ()>, readers_gone: BoxFuture<'static, ()>) {
    hookway_base::supervisor::spawn("a watch of Hookway's own objects", async move {
        tokio::select! {
            () = watch => {}
            () = readers_gone => {}
        }
    });
}

struct State<K> {
    objects: Option<Arc<BTreeMap<String, K>>>,
    error: Option<ApiError>,
}

/// The end of a mirror that its reflector writes to.
struct Writer<K> {
    sender: watch::Sender<State<K>>,
    spans_namespaces: bool,
    is_revocable: bool,
    /// The objects while readers may not have them: before the first whole list, and after a revocation.
    withheld: BTreeMap<String, K>,
    /// A hash of each object's JSON, so that a relist wakes no reader and copies no map for what has not changed.
    digests: HashMap<Key, u64>,
    stale: Option<Stale>,
}

impl<K: Clone> Writer<K> {
    fn set(&mut self, key: Key, object: Option<K>) {
        self.sender.send_if_modified(|state| {
            let objects = state.objects.as_mut().map_or(&mut self.withheld, Arc::make_mut);
            match object {
                Some(object) => objects.insert(key.as_str().into(), object),
                None => objects.remove(key.as_str()),
            };
            state.objects.is_some()
        });
    }
}

impl<K: Clone + DeserializeOwned + Send + Sync> Store for Writer<K> {
    fn key(&self, object: &RawObject) -> Key {
        match object.namespace().filter(|_| self.spans_namespaces) {
            Some(namespace) => Key::namespaced(namespace, object.name()),
            None => Key::new(object.name()),
        }
    }

    fn apply(&mut self, key: Key, object: &RawObject) {
        let digest = self.digests.hasher().hash_one(object.json());
        if self.digests.insert(key.clone(), digest) != Some(digest) {
            let read = serde_json::from_str(object.json());
            self.set(key, read.inspect_err(|error| warn!("ignoring {}: {error}", object.name())).ok());
        }
    }

    fn delete(&mut self, key: Key) {
        self.digests.remove(&key);
        self.set(key, None);
    }

    fn finish_list(&mut self, may_stay: &dyn Fn(&Key) -> bool) {
        let gone: Vec<Key> = self.digests.keys().filter(|key| !may_stay(key)).cloned().collect();
        for key in gone {
            self.delete(key);
        }
        self.sender.send_modify(|state| {
            state.objects.get_or_insert_with(|| Arc::new(std::mem::take(&mut self.withheld)));
            state.error = None;
        });
    }

    fn mark_current(&mut self) {
        self.stale = None;
        self.sender.send_if_modified(|state| state.objects.is_some() && state.error.take().is_some());
    }

    fn mark_stale(&mut self, age: Duration) {
        if self.sender.borrow().objects.is_some() {
            self.stale.get_or_insert_with(|| Stale::aged(age));
        }
    }

    fn report(&mut self, error: ApiError) {
        self.sender.send_if_modified(|state| {
            let is_new = state.error.as_ref() != Some(&error);
            // Twice in a row, since an API server that is starting can refuse anyone.
            let was_forbidden = state.error.as_ref().is_some_and(ApiError::is_forbidden);
            let revoked = state.objects.take_if(|_| self.is_revocable && was_forbidden && error.is_forbidden());
            // Without objects, the reader gets the error and reports it.
            if is_new && state.objects.is_some() {
                warn!("{error}; retrying");
            }
            state.error = Some(error);
            let Some(objects) = revoked else { return is_new };
            self.withheld = Arc::unwrap_or_clone(objects);
            self.stale = None;
            true
        });
    }
}
