use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use arc_swap::{ArcSwap, Guard};
use hookway_base::{lock, supervisor};
use tokio::sync::{Notify, watch};

use crate::model::Kind;
use crate::snapshot::Snapshot;

/// A handle on the latest [`Snapshot`]. Reading it takes no lock.
#[derive(Clone)]
pub struct Cluster(Arc<Shared>);

impl Cluster {
    /// The latest snapshot, for a decision that does not wait.
    pub fn load(&self) -> Guard<Arc<Snapshot>> {
        self.0.published.load()
    }

    /// The latest snapshot, to keep across an `await`.
    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.0.published.load_full()
    }

    /// Signals each new snapshot.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.0.announce.subscribe()
    }

    /// Waits until `kinds` have been read in full.
    pub async fn wait_for_sync(&self, kinds: &[Kind]) {
        let mut changes = self.changes();
        while !self.load().has_synced(kinds) && changes.changed().await.is_ok() {}
    }

    /// Waits until every source is working.
    pub async fn wait_until_current(&self) {
        while !self.is_current() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// How long the data has gone without a working source. Zero while it is being kept up to date.
    pub fn age(&self) -> Duration {
        lock(&self.0.stale_since).values().min().and_then(|since| since.elapsed().ok()).unwrap_or_default()
    }

    /// Unlike an age of zero, this does not depend on the clock.
    pub(crate) fn is_current(&self) -> bool {
        lock(&self.0.stale_since).is_empty()
    }

    /// Publishes `initial`, and spawns the task that publishes later edits.
    pub(crate) fn new(initial: Snapshot) -> Self {
        let shared = Arc::new(Shared {
            published: ArcSwap::from_pointee(initial.clone()),
            working: Mutex::new(initial),
            edited: Notify::new(),
            announce: watch::Sender::new(()),
            stale_since: Mutex::default(),
        });
        supervisor::spawn_forever("the publishing of snapshots", publish(shared.clone()));
        Self(shared)
    }

    /// Edits the next snapshot. `edit` returns whether it changed anything.
    pub(crate) fn edit(&self, edit: impl FnOnce(&mut Snapshot) -> bool) {
        if edit(&mut lock(&self.0.working)) {
            self.0.edited.notify_one();
        }
    }

    /// Publishes edits without waiting for the batch, for a caller that is about to report them as visible.
    pub(crate) fn flush(&self) {
        self.0.flush();
    }

    pub(crate) fn mark_stale(&self, kind: Kind, since: SystemTime) {
        lock(&self.0.stale_since).entry(kind).or_insert(since);
    }

    pub(crate) fn mark_fresh(&self, kind: Kind) {
        lock(&self.0.stale_since).remove(&kind);
    }
}

struct Shared {
    published: ArcSwap<Snapshot>,
    working: Mutex<Snapshot>,
    edited: Notify,
    announce: watch::Sender<()>,
    stale_since: Mutex<BTreeMap<Kind, SystemTime>>,
}

impl Shared {
    fn flush(&self) {
        // Held across the store, so that an older snapshot cannot replace a newer one.
        let working = lock(&self.working);
        self.published.store(Arc::new(working.clone()));
        self.announce.send_replace(());
    }
}

/// A lone edit is published at once, and a burst in batches.
async fn publish(shared: Arc<Shared>) {
    loop {
        shared.edited.notified().await;
        shared.flush();
        tokio::time::sleep(BATCH).await;
    }
}

const BATCH: Duration = Duration::from_millis(10);
