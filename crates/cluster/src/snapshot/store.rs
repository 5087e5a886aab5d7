//! Publishing snapshots: sources edit a working copy, and readers load the latest published clone of it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use arc_swap::{ArcSwap, Guard};
use hookway_base::{lock, supervisor};
use tokio::sync::{Notify, watch};

use super::Snapshot;
use crate::model::Kind;

/// A shared handle that gives the latest [`Snapshot`] of the cluster. Reading the snapshot takes no lock.
#[derive(Clone)]
pub struct Cluster(Arc<Shared>);

impl Cluster {
    /// Borrows the latest snapshot. This is cheaper than [`Self::snapshot`], but is not for use across an `await`.
    pub fn load(&self) -> Guard<Arc<Snapshot>> {
        self.0.published.load()
    }

    /// The latest snapshot, which may be kept across an `await`.
    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.0.published.load_full()
    }

    /// A receiver that is notified each time a snapshot is published.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.0.on_publish.subscribe()
    }

    /// Waits until `kinds` have been listed in full. A snapshot from the disk cache counts as a full list.
    pub async fn wait_for_sync(&self, kinds: &[Kind]) {
        let mut changes = self.changes();
        while !self.load().has_synced(kinds) {
            if changes.changed().await.is_err() {
                return;
            }
        }
    }

    /// Waits until no kind is stale, which means that every source is following its changes.
    pub async fn wait_until_current(&self) {
        while !self.is_current() {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// How long the stalest kind has gone without a working source. It is zero while all are kept up to date.
    pub fn age(&self) -> Duration {
        lock(&self.0.stale_since).values().min().and_then(|since| since.elapsed().ok()).unwrap_or_default()
    }

    /// Publishes `initial`, and spawns the task that publishes later edits.
    pub(super) fn new(initial: Snapshot) -> Self {
        let shared = Arc::new(Shared {
            published: ArcSwap::from_pointee(initial.clone()),
            working: Mutex::new(initial),
            on_edit: Notify::new(),
            on_publish: watch::Sender::new(()),
            stale_since: Mutex::default(),
        });
        supervisor::spawn_forever("the publishing of snapshots", publish_edits(shared.clone()));
        Self(shared)
    }

    /// Whether no kind is stale. Unlike a test for an age of zero, this cannot be misled by a change of the clock.
    pub(super) fn is_current(&self) -> bool {
        lock(&self.0.stale_since).is_empty()
    }

    /// Edits the working copy. `edit` returns whether it changed anything, and if so a new snapshot follows shortly.
    pub(super) fn edit(&self, edit: impl FnOnce(&mut Snapshot) -> bool) {
        if edit(&mut lock(&self.0.working)) {
            self.0.on_edit.notify_one();
        }
    }

    /// Publishes the edits so far at once, for a caller that is about to report that they are visible.
    pub(super) fn publish_now(&self) {
        self.0.publish();
    }

    /// Records that changes to `kind` may have been missed from `since` on. If it is stale already, nothing changes.
    pub(super) fn mark_stale(&self, kind: Kind, since: SystemTime) {
        lock(&self.0.stale_since).entry(kind).or_insert(since);
    }

    /// Records that the source of `kind` has every change and is following new ones.
    pub(super) fn mark_current(&self, kind: Kind) {
        lock(&self.0.stale_since).remove(&kind);
    }
}

struct Shared {
    published: ArcSwap<Snapshot>,
    working: Mutex<Snapshot>,
    on_edit: Notify,
    on_publish: watch::Sender<()>,
    /// When each stale kind was last current. This is wall-clock time, because it can come from the disk cache.
    stale_since: Mutex<BTreeMap<Kind, SystemTime>>,
}

impl Shared {
    fn publish(&self) {
        // The lock is held until the clone is stored, so that an older snapshot cannot replace a newer one.
        let working = lock(&self.working);
        self.published.store(Arc::new(working.clone()));
        self.on_publish.send_replace(());
    }
}

/// Publishes a lone edit at once, and a burst of edits in batches.
async fn publish_edits(shared: Arc<Shared>) {
    loop {
        shared.on_edit.notified().await;
        shared.publish();
        tokio::time::sleep(BATCH_INTERVAL).await;
    }
}

const BATCH_INTERVAL: Duration = Duration::from_millis(10);
const POLL_INTERVAL: Duration = Duration::from_millis(10);
