//! Keeping a store current from a watch, and repairing it with lists.

use std::future::pending;
use std::time::Duration;

use futures_util::stream::{BoxStream, StreamExt};
use hookway_base::limits::{Backoff, LogThrottle};
use kube::Client;
use tokio::time::{Instant, sleep_until};
use tracing::{debug, warn};

use super::merge::Merge;
use super::object::{RawObject, ResourceVersion};
use super::pager::{self, Page};
use super::watcher::{self, Event};
use super::{LONGEST_BACKOFF, WatchSpec};
use crate::api::{ApiError, ApiErrorKind};
use crate::model::Key;

/// Where a reflector keeps a spec.
///
/// A list is applied as it arrives, and only its deletions wait for its end. So nothing that still exists is ever
/// missing, and a second copy of the collection is never held.
pub(crate) trait Store: Send {
    fn key(&self, object: &RawObject) -> Key;

    fn apply(&mut self, key: Key, object: &RawObject);

    fn delete(&mut self, key: Key);

    /// Ends a whole list by deleting every key that may not stay.
    fn finish_list(&mut self, may_stay: &dyn Fn(&Key) -> bool);

    /// Notes that the store has every change, and will get the next.
    fn mark_current(&mut self);

    /// Notes that the store may lack the changes of the last `age`. Until it is current, the first such note holds.
    fn mark_stale(&mut self, age: Duration);

    /// Takes a failure that keeps the store from being current.
    fn report(&mut self, error: ApiError);
}

pub(super) struct ListWatch {
    spec: WatchSpec,
    client: Client,
    store: Box<dyn Store>,
    merge: Merge<Key>,
    list: Option<BoxStream<'static, Result<Page, ApiError>>>,
    watch: Option<BoxStream<'static, Event>>,
    /// When the next list is due. It waits for one that is running.
    relist_at: Option<Instant>,
    /// The latest version that anything has shown.
    newest: ResourceVersion,
    /// The same, as of the last moment before the running list could have been asked for its first page.
    newest_before_list: ResourceVersion,
    /// Whether the watch goes on from a whole list.
    is_synced: bool,
    watch_state: WatchState,
    /// Keeps watches that are lost at once from causing list after list.
    backoff: Backoff,
    started_over_at: Instant,
    relist_warnings: LogThrottle,
}

#[derive(Clone, Copy, PartialEq)]
enum WatchState {
    Following,
    /// It is slow to open, or was told to come back later.
    Delayed,
    /// It failed, and the API server that resumes it may have another history, as after a restore of etcd.
    Broken,
}

impl ListWatch {
    pub(super) fn new(spec: WatchSpec, client: Client, store: Box<dyn Store>) -> Self {
        Self {
            spec,
            client,
            store,
            merge: Merge::default(),
            list: None,
            watch: None,
            relist_at: Some(Instant::now()),
            newest: 0,
            newest_before_list: 0,
            is_synced: false,
            watch_state: WatchState::Following,
            backoff: Backoff::up_to(LONGEST_BACKOFF),
            started_over_at: Instant::now(),
            relist_warnings: LogThrottle::once_in(Duration::from_secs(60)),
        }
    }

    pub(super) async fn run(mut self) {
        loop {
            let relist_at = self.relist_at.filter(|_| self.list.is_none());
            tokio::select! {
                event = next(&mut self.watch) => self.take_event(event).await,
                page = next(&mut self.list) => match page {
                    Ok(page) => self.take_page(page),
                    Err(error) => self.take_list_error(error),
                },
                () = until(relist_at) => self.begin_list(),
            }
        }
    }

    fn begin_list(&mut self) {
        self.relist_at = None;
        self.newest_before_list = self.newest;
        self.merge.begin_list();
        self.list = Some(pager::pages(self.spec.clone(), self.client.clone()));
    }

    fn take_page(&mut self, page: Page) {
        if page.is_first && page.version < self.newest_before_list {
            warn!("the resource version of {} went back, as after a restore of etcd", self.spec.rbac_name());
            self.lose_watch(Duration::ZERO);
            self.merge.begin_list();
        }
        self.newest = self.newest.max(page.version);
        // From the first page, so that what has been listed stays current during the rest.
        if self.watch.is_none() {
            self.watch = Some(watcher::events(self.spec.clone(), self.client.clone(), page.version));
            self.watch_state = WatchState::Following;
        }
        for object in page.objects {
            let key = self.store.key(&object);
            if self.merge.accepts_listed(&key, page.version) {
                self.store.apply(key, &object);
            }
        }
        if page.is_last {
            self.list = None;
            self.store.finish_list(&self.merge.finish_list(page.version));
            self.is_synced = true;
            self.announce();
            // Spread out, so that the kinds and the hosts do not all list at once.
            let interval = self.spec.relist_interval.mul_f64(1.0 - fastrand::f64() / 4.0);
            self.relist_at = self.relist_at.or(Instant::now().checked_add(interval));
        }
    }

    fn take_list_error(&mut self, error: ApiError) {
        // The list may start over.
        self.newest_before_list = self.newest;
        if error.kind() == ApiErrorKind::Expired {
            debug!("{error}; listing again");
        } else if !self.is_current() {
            self.store.report(error);
        } else if self.relist_warnings.allows("list") {
            warn!("{error}; the watch keeps the data current, and the list is being retried");
        }
    }

    async fn take_event(&mut self, event: Event) {
        match event {
            Event::Apply(version, object) => {
                if let Some(key) = self.key_if_news(version, &object) {
                    self.store.apply(key, &object);
                }
            }
            Event::Delete(version, object) => {
                if let Some(key) = self.key_if_news(version, &object) {
                    self.store.delete(key);
                }
            }
            Event::Bookmark(version) => self.newest = self.newest.max(version),
            Event::Interrupted(since, error) => self.interrupt(since, error),
            Event::Resumed => {
                if self.watch_state == WatchState::Broken {
                    self.relist_at = Some(Instant::now());
                }
                self.watch_state = WatchState::Following;
                self.announce();
            }
            Event::Lost(since, error) => self.start_over(since, error).await,
        }
    }

    async fn start_over(&mut self, since: Instant, error: ApiError) {
        self.lose_watch(since.elapsed());
        self.list = None;
        if error.kind() == ApiErrorKind::Expired {
            debug!("{error}; listing again");
        } else {
            self.store.report(error);
        }
        if self.started_over_at.elapsed() > LONGEST_BACKOFF * 2 {
            self.backoff.reset();
        }
        self.backoff.wait().await;
        self.started_over_at = Instant::now();
        self.begin_list();
    }

    fn key_if_news(&mut self, version: ResourceVersion, object: &RawObject) -> Option<Key> {
        self.newest = self.newest.max(version);
        let key = self.store.key(object);
        self.merge.accepts_event(&key, version).then_some(key)
    }

    fn interrupt(&mut self, since: Instant, error: Option<ApiError>) {
        self.store.mark_stale(since.elapsed());
        if self.watch_state == WatchState::Following {
            self.watch_state = WatchState::Delayed;
        }
        let Some(error) = error else { return };
        if error.kind() != ApiErrorKind::TooManyRequests {
            self.watch_state = WatchState::Broken;
        }
        // Lists are all that is left while the watch is forbidden.
        if !error.is_transient() {
            self.relist_at = Some(Instant::now());
        }
        self.store.report(error);
    }

    /// Gives up the watch and every version seen so far. The next page starts a new one.
    fn lose_watch(&mut self, age: Duration) {
        self.watch = None;
        self.merge = Merge::default();
        self.newest = 0;
        self.is_synced = false;
        self.store.mark_stale(age);
    }

    fn is_current(&self) -> bool {
        self.is_synced && self.watch_state == WatchState::Following
    }

    /// Tells the store where it stands after a list or a resumption.
    fn announce(&mut self) {
        if self.is_current() {
            self.store.mark_current();
        } else {
            self.store.mark_stale(Duration::ZERO);
        }
    }
}

/// The next item of a stream, if there is a stream and an item. Otherwise it never completes.
async fn next<T>(stream: &mut Option<BoxStream<'static, T>>) -> T {
    if let Some(stream) = stream
        && let Some(item) = stream.next().await
    {
        return item;
    }
    pending().await
}

async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => pending().await,
    }
}

#[cfg(test)]
mod tests;
