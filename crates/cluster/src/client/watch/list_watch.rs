//! Keeping a store current by a watch, and repairing it by periodic lists, like client-go's `ListAndWatch`.

use std::future::pending;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::{BoxStream, StreamExt};
use hookway_base::limits::{Backoff, LogThrottle};
use kube::Client;
use tokio::time::{Instant, sleep_until};
use tracing::{debug, warn};

use super::merge::Merge;
use super::object::{RawObject, ResourceVersion};
use super::pager::{self, Page};
use super::request::MAX_BACKOFF;
use super::spec::WatchSpec;
use super::watcher::{self, WatchEvent};
use crate::client::error::{ApiError, ApiErrorKind};
use crate::model::Key;

/// The local copy of a set of objects that [`list_and_watch`] writes to.
///
/// A list is applied page by page as it arrives, and only its deletions wait for its end. So an object that still
/// exists is never missing from the store, and no second copy of all the objects is ever held.
pub(crate) trait Store: Send {
    /// The key under which this store keeps `object`.
    fn key(&self, object: &RawObject) -> Key;

    /// Adds an object, or replaces the one at `key`.
    fn apply(&mut self, key: Key, object: &RawObject);

    /// Removes the object at `key`, if there is one.
    fn delete(&mut self, key: Key);

    /// Ends a full list, by removing every object for whose key `keep` is false.
    fn finish_list(&mut self, keep: &dyn Fn(&Key) -> bool);

    /// Records that the store has every change so far, and that a working watch will deliver the next.
    fn mark_current(&mut self);

    /// Records that the store may lack the changes of the last `age`. If it is stale already, nothing changes.
    fn mark_stale(&mut self, age: Duration);

    /// Receives a failure that keeps the store from being current. The failed request is retried.
    fn report_error(&mut self, error: ApiError);
}

/// Keeps `store` equal to the objects that `spec` selects. The future never completes.
///
/// The store and the future are boxed so that this code is compiled once, and not again for each type of object.
pub(crate) fn list_and_watch(spec: WatchSpec, client: Client, store: Box<dyn Store>) -> BoxFuture<'static, ()> {
    let list_watch = ListWatch {
        spec,
        client,
        store,
        merge: Merge::default(),
        list: None,
        watch: None,
        relist_at: Some(Instant::now()),
        newest_version: 0,
        newest_version_before_list: 0,
        is_synced: false,
        watch_state: WatchState::Working,
        restart_backoff: Backoff::up_to(MAX_BACKOFF),
        restarted_at: Instant::now(),
        relist_warnings: LogThrottle::once_in(Duration::from_secs(60)),
    };
    Box::pin(list_watch.run())
}

struct ListWatch {
    spec: WatchSpec,
    client: Client,
    store: Box<dyn Store>,
    merge: Merge<Key>,
    /// The list that is running, if any.
    list: Option<BoxStream<'static, Result<Page, ApiError>>>,
    /// The watch. There is none until the first page of a list has given a version to start from.
    watch: Option<BoxStream<'static, WatchEvent>>,
    /// When the next list is due. If a list is running at that time, the next one starts when it ends.
    relist_at: Option<Instant>,
    /// The latest resource version that any page or event has had.
    newest_version: ResourceVersion,
    /// What `newest_version` was before the running list requested its first page. A list with a lower version than
    /// this shows that the cluster's history has been rolled back.
    newest_version_before_list: ResourceVersion,
    /// Whether a full list has finished since the watch was started.
    is_synced: bool,
    watch_state: WatchState,
    /// The delay after a lost watch, so that watches that are lost at once do not cause one list after another.
    restart_backoff: Backoff,
    restarted_at: Instant,
    relist_warnings: LogThrottle,
}

#[derive(Clone, Copy, PartialEq)]
enum WatchState {
    Working,
    /// The watch is slow to open, or the API server has told it to retry later.
    Delayed,
    /// The watch has failed. The API server that resumes it may have a different history, as after a restore of etcd,
    /// so a list must follow.
    Broken,
}

impl ListWatch {
    async fn run(mut self) {
        loop {
            let relist_at = if self.list.is_none() { self.relist_at } else { None };
            tokio::select! {
                event = next_or_pending(&mut self.watch) => self.handle_event(event).await,
                page = next_or_pending(&mut self.list) => match page {
                    Ok(page) => self.handle_page(page),
                    Err(error) => self.handle_list_error(error),
                },
                () = sleep_until_or_pending(relist_at) => self.begin_list(),
            }
        }
    }

    fn begin_list(&mut self) {
        self.relist_at = None;
        self.newest_version_before_list = self.newest_version;
        self.merge.begin_list();
        self.list = Some(pager::pages(self.spec.clone(), self.client.clone()));
    }

    fn handle_page(&mut self, page: Page) {
        if page.is_first && page.version < self.newest_version_before_list {
            warn!("the resource version of {} went back, as after a restore of etcd", self.spec.rbac_name());
            self.discard_watch(Duration::ZERO);
            self.merge.begin_list();
        }
        self.newest_version = self.newest_version.max(page.version);
        // The watch starts at the first page, so that the objects listed so far stay current during the other pages.
        if self.watch.is_none() {
            self.watch = Some(watcher::events(self.spec.clone(), self.client.clone(), page.version));
            self.watch_state = WatchState::Working;
        }
        for object in page.objects {
            let key = self.store.key(&object);
            if self.merge.accepts_listed(&key, page.version) {
                self.store.apply(key, &object);
            }
        }
        if page.is_last {
            self.finish_list(page.version);
        }
    }

    fn finish_list(&mut self, version: ResourceVersion) {
        self.list = None;
        let keep = self.merge.finish_list(version);
        self.store.finish_list(&keep);
        self.is_synced = true;
        self.update_staleness();
        if self.relist_at.is_none() {
            // Up to a quarter is taken off at random, so that the kinds and the hosts do not all list at once.
            let interval = self.spec.relist_interval.mul_f64(1.0 - fastrand::f64() / 4.0);
            self.relist_at = Instant::now().checked_add(interval);
        }
    }

    fn handle_list_error(&mut self, error: ApiError) {
        // After an error, the pager may start over with a new first page.
        self.newest_version_before_list = self.newest_version;
        if error.kind() == ApiErrorKind::Expired {
            debug!("{error}; listing again");
        } else if !self.is_current() {
            self.store.report_error(error);
        } else if self.relist_warnings.allows("list") {
            warn!("{error}; the watch keeps the data current, and the list is being retried");
        }
    }

    async fn handle_event(&mut self, event: WatchEvent) {
        match event {
            WatchEvent::Apply(version, object) => {
                let key = self.store.key(&object);
                if self.accept_event(&key, version) {
                    self.store.apply(key, &object);
                }
            }
            WatchEvent::Delete(version, object) => {
                let key = self.store.key(&object);
                if self.accept_event(&key, version) {
                    self.store.delete(key);
                }
            }
            WatchEvent::Bookmark(version) => self.newest_version = self.newest_version.max(version),
            WatchEvent::Interrupted { since, error } => self.handle_interruption(since, error),
            WatchEvent::Resumed => {
                if self.watch_state == WatchState::Broken {
                    self.relist_at = Some(Instant::now());
                }
                self.watch_state = WatchState::Working;
                self.update_staleness();
            }
            WatchEvent::Lost { since, error } => self.restart(since, error).await,
        }
    }

    /// Records an event's version. Returns false if a list has already given the store a later state of the object.
    fn accept_event(&mut self, key: &Key, version: ResourceVersion) -> bool {
        self.newest_version = self.newest_version.max(version);
        self.merge.accepts_event(key, version)
    }

    fn handle_interruption(&mut self, since: Instant, error: Option<ApiError>) {
        self.store.mark_stale(since.elapsed());
        if self.watch_state == WatchState::Working {
            self.watch_state = WatchState::Delayed;
        }
        let Some(error) = error else { return };
        if error.kind() != ApiErrorKind::TooManyRequests {
            self.watch_state = WatchState::Broken;
        }
        // While the watch is refused outright, as when RBAC forbids it, only lists can bring changes.
        if !error.is_transient() {
            self.relist_at = Some(Instant::now());
        }
        self.store.report_error(error);
    }

    /// Starts over with a new list, after a backoff, because the watch cannot be resumed.
    async fn restart(&mut self, stale_since: Instant, error: ApiError) {
        self.discard_watch(stale_since.elapsed());
        self.list = None;
        if error.kind() == ApiErrorKind::Expired {
            debug!("{error}; listing again");
        } else {
            self.store.report_error(error);
        }
        if self.restarted_at.elapsed() > MAX_BACKOFF * 2 {
            self.restart_backoff.reset();
        }
        self.restart_backoff.wait().await;
        self.restarted_at = Instant::now();
        self.begin_list();
    }

    /// Drops the watch and forgets every version seen so far. The next page of a list starts a new watch.
    fn discard_watch(&mut self, age: Duration) {
        self.watch = None;
        self.merge = Merge::default();
        self.newest_version = 0;
        self.is_synced = false;
        self.store.mark_stale(age);
    }

    fn is_current(&self) -> bool {
        self.is_synced && self.watch_state == WatchState::Working
    }

    /// Tells the store whether it is current, after a list has finished or the watch has resumed.
    fn update_staleness(&mut self) {
        if self.is_current() {
            self.store.mark_current();
        } else {
            self.store.mark_stale(Duration::ZERO);
        }
    }
}

/// Waits for the stream's next item. It never completes if there is no stream, or if the stream has ended.
async fn next_or_pending<T>(stream: &mut Option<BoxStream<'static, T>>) -> T {
    if let Some(stream) = stream
        && let Some(item) = stream.next().await
    {
        return item;
    }
    pending().await
}

async fn sleep_until_or_pending(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => pending().await,
    }
}

#[cfg(test)]
mod tests;
