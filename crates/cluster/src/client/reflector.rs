//! A local copy of a small set of whole objects, such as Hookway's own Leases, Secrets and ConfigMaps.

use std::collections::{BTreeMap, HashMap};
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use hookway_base::supervisor;
use kube::Client;
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tracing::warn;

use super::error::ApiError;
use super::watch::{RawObject, Store, WatchSpec, list_and_watch};
use crate::age::StaleGuard;
use crate::model::Key;

/// A local copy of the objects that a [`WatchSpec`] selects, which a background watch keeps up to date.
///
/// Objects are keyed by name, or by `namespace/name` if the watch spans all namespaces. Unlike the reflector of
/// kube-rs, this one also tells its readers why the objects could not be listed. The watch ends when the last clone is
/// dropped.
pub struct Reflector<K>(watch::Receiver<ReflectorState<K>>);

impl<K: Clone + DeserializeOwned + Send + Sync + 'static> Reflector<K> {
    /// Starts the watch. If it fails later, readers keep the objects as they were last seen.
    pub fn start(client: &Client, spec: WatchSpec) -> Self {
        Self::start_with(client, spec, OnForbidden::KeepObjects)
    }

    /// Starts a watch whose objects are withdrawn from readers if RBAC stops allowing Hookway to read them.
    pub fn start_revocable(client: &Client, spec: WatchSpec) -> Self {
        Self::start_with(client, spec.with_short_watches(), OnForbidden::WithdrawObjects)
    }

    /// The objects as they were last seen or, if there are none to give, the error that prevents listing them.
    ///
    /// It waits only until the first list has either finished or failed.
    pub async fn objects(&mut self) -> Result<Arc<BTreeMap<String, K>>, ApiError> {
        loop {
            match &*self.0.borrow_and_update() {
                ReflectorState { objects: Some(objects), .. } => return Ok(objects.clone()),
                ReflectorState { error: Some(error), .. } => return Err(error.clone()),
                ReflectorState { .. } => {}
            }
            self.changed().await;
        }
    }

    /// The objects as they were last seen, without waiting. It is `None` before the first list and after a revocation.
    pub fn latest(&self) -> Option<Arc<BTreeMap<String, K>>> {
        self.0.borrow().objects.clone()
    }

    /// The one object that a [`WatchSpec::named`] selects, if it exists. It waits as [`Self::objects`] does.
    pub async fn object(&mut self) -> Result<Option<K>, ApiError> {
        Ok(self.objects().await?.values().next().cloned())
    }

    /// Waits until the objects or the error may differ from what [`Self::objects`] last returned.
    pub async fn changed(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending().await
        }
    }

    fn start_with(client: &Client, spec: WatchSpec, on_forbidden: OnForbidden) -> Self {
        let (sender, receiver) = watch::channel(ReflectorState { objects: None, error: None });
        let store = ReflectorStore {
            sender: sender.clone(),
            spans_namespaces: spec.spans_namespaces(),
            on_forbidden,
            unpublished: BTreeMap::new(),
            json_hashes: HashMap::new(),
            stale: None,
        };
        let readers_gone = Box::pin(async move { sender.closed().await });
        spawn_watch(list_and_watch(spec, client.clone(), Box::new(store)), readers_gone);
        Self(receiver)
    }
}

impl<K> Clone for Reflector<K> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// Runs `watch` until `readers_gone` completes. It takes boxed futures so that it is compiled once for all types.
fn spawn_watch(watch: BoxFuture<'static, ()>, readers_gone: BoxFuture<'static, ()>) {
    supervisor::spawn("a watch of Hookway's own objects", async move {
        tokio::select! {
            () = watch => {}
            () = readers_gone => {}
        }
    });
}

/// What the readers of a [`Reflector`] see.
struct ReflectorState<K> {
    /// `None` before the first full list, and after a revocation.
    objects: Option<Arc<BTreeMap<String, K>>>,
    /// The latest failure, until the watch works again.
    error: Option<ApiError>,
}

/// What happens to objects that have already been read when RBAC starts to refuse the watch.
#[derive(Clone, Copy, PartialEq)]
enum OnForbidden {
    KeepObjects,
    WithdrawObjects,
}

/// The [`Store`] that decodes objects and publishes them to the readers of a [`Reflector`].
struct ReflectorStore<K> {
    sender: watch::Sender<ReflectorState<K>>,
    spans_namespaces: bool,
    on_forbidden: OnForbidden,
    /// The objects, for as long as readers may not see them: before the first full list, and after a revocation.
    unpublished: BTreeMap<String, K>,
    /// A hash of each object's JSON, so that an unchanged object in a relist is not decoded and causes no copy.
    json_hashes: HashMap<Key, u64>,
    stale: Option<StaleGuard>,
}

impl<K: Clone> ReflectorStore<K> {
    /// Stores the object at `key`, or removes it if `object` is `None`. Readers are woken if they can see the change.
    fn set(&mut self, key: &Key, object: Option<K>) {
        self.sender.send_if_modified(|state| {
            let objects = match &mut state.objects {
                Some(published) => Arc::make_mut(published),
                None => &mut self.unpublished,
            };
            match object {
                Some(object) => objects.insert(key.as_str().into(), object),
                None => objects.remove(key.as_str()),
            };
            state.objects.is_some()
        });
    }
}

impl<K: Clone + DeserializeOwned + Send + Sync> Store for ReflectorStore<K> {
    fn key(&self, object: &RawObject) -> Key {
        match object.namespace() {
            Some(namespace) if self.spans_namespaces => Key::namespaced(namespace, object.name()),
            _ => Key::new(object.name()),
        }
    }

    fn apply(&mut self, key: Key, object: &RawObject) {
        let hash = self.json_hashes.hasher().hash_one(object.json());
        let previous_hash = self.json_hashes.insert(key.clone(), hash);
        if previous_hash == Some(hash) {
            return;
        }
        let decoded = serde_json::from_str(object.json());
        if let Err(error) = &decoded {
            warn_undecodable(object, error);
        }
        self.set(&key, decoded.ok());
    }

    fn delete(&mut self, key: Key) {
        self.json_hashes.remove(&key);
        self.set(&key, None);
    }

    fn finish_list(&mut self, keep: &dyn Fn(&Key) -> bool) {
        let deleted: Vec<Key> = self.json_hashes.keys().filter(|key| !keep(key)).cloned().collect();
        for key in deleted {
            self.delete(key);
        }
        self.sender.send_modify(|state| {
            if state.objects.is_none() {
                state.objects = Some(Arc::new(std::mem::take(&mut self.unpublished)));
            }
            state.error = None;
        });
    }

    fn mark_current(&mut self) {
        self.stale = None;
        self.sender.send_if_modified(|state| {
            // After a revocation, the error is all that readers have until the next list, so it must stay.
            if state.objects.is_none() {
                return false;
            }
            state.error.take().is_some()
        });
    }

    fn mark_stale(&mut self, age: Duration) {
        // Objects that no reader can see do not count in the age of the data.
        if self.stale.is_none() && self.sender.borrow().objects.is_some() {
            self.stale = Some(StaleGuard::new(age));
        }
    }

    fn report_error(&mut self, error: ApiError) {
        self.sender.send_if_modified(|state| {
            let is_new = state.error.as_ref() != Some(&error);
            // It takes two refusals in a row, because an API server that is still starting can refuse anyone.
            let is_revoked = self.on_forbidden == OnForbidden::WithdrawObjects
                && error.is_forbidden()
                && state.error.as_ref().is_some_and(ApiError::is_forbidden);
            let withdrawn = if is_revoked { state.objects.take() } else { None };
            // If there are no objects, readers get the error in their place and report it themselves.
            if is_new && state.objects.is_some() {
                warn_retrying(&error);
            }
            state.error = Some(error);
            let Some(objects) = withdrawn else { return is_new };
            self.unpublished = Arc::unwrap_or_clone(objects);
            self.stale = None;
            true
        });
    }
}

// These two are outside the generic code above, so that `warn!` is not expanded again for each type of object.

fn warn_undecodable(object: &RawObject, error: &serde_json::Error) {
    warn!("ignoring {}: {error}", object.name());
}

fn warn_retrying(error: &ApiError) {
    warn!("{error}; retrying");
}
