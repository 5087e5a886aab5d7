use std::time::Duration;

use futures_util::FutureExt;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::supervisor::supervised;

/// The stages of a stop, and the tasks that each stage waits for.
///
/// 1. *Stopping*: the signal has come, but the process may go on serving while nothing else can.
/// 2. *Draining*: it takes no new work, and finishes the old.
/// 3. *Closing*: time is up, and what is left ends at its next pause.
/// 4. *Cut*: what is still left is dropped.
#[derive(Clone, Default)]
pub struct Shutdown {
    stopping: CancellationToken,
    draining: CancellationToken,
    closing: CancellationToken,
    cut: CancellationToken,
    work: TaskTracker,
    support: TaskTracker,
    cleanup: TaskTracker,
}

impl Shutdown {
    /// Spawns one connection's work, which the drain waits for, and then cuts and counts.
    pub fn spawn_connection(&self, work: impl Future<Output = ()> + Send + 'static) {
        // Each layer around the work would hold a further copy of it.
        let (cut, work) = (self.cut.clone(), Box::pin(work));
        self.work.spawn(async move { cut.run_until_cancelled(work).await });
    }

    /// Spawns a listener or a tunnel, which may yet bring work. The drain waits for it, but does not count it.
    pub fn spawn_support(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.support.spawn(supervised("a listener or a tunnel", task));
    }

    /// Spawns a task that has something to undo at the end. It does not prolong the drain, but exit waits for it.
    pub fn spawn_with_cleanup(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.cleanup.spawn(supervised("a task that cleans up at the stop", task));
    }

    /// Begins the stop. By itself this ends no work.
    pub fn begin(&self) {
        self.stopping.cancel();
    }

    /// Completes when the stop has begun.
    pub async fn stopping(&self) {
        self.stopping.cancelled().await;
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.is_cancelled()
    }

    /// Completes when the process should take no new work.
    pub async fn draining(&self) {
        self.draining.cancelled().await;
    }

    pub fn is_draining(&self) -> bool {
        self.draining.is_cancelled()
    }

    /// Completes when the drain's time is up, and work should end as soon as that does least harm.
    pub async fn closing(&self) {
        self.closing.cancelled().await;
    }

    /// Completes when the drain is over.
    pub async fn aborted(&self) {
        self.cut.cancelled().await;
    }

    /// Goes on as usual, new work included, until there is none or `deadline` completes.
    pub async fn linger(&self, deadline: impl Future<Output = ()>) {
        self.begin();
        self.work.close();
        tokio::select! {
            () = self.work.wait() => {}
            () = deadline => {}
        }
    }

    /// Drains until the work is done or `deadline` completes. Returns how many tasks were cut.
    pub async fn drain(&self, deadline: impl Future<Output = ()>) -> usize {
        self.begin();
        self.draining.cancel();
        self.work.close();
        self.support.close();
        let done = || self.support.wait().then(|()| self.work.wait());
        tokio::select! {
            () = done() => {}
            () = deadline => {}
        }
        let unfinished = self.work.len();
        self.closing.cancel();
        let _ = tokio::time::timeout(LAST_CALL, done()).await;
        self.cut.cancel();
        unfinished
    }

    /// Completes when, after a drain, everything has been closed and undone.
    pub async fn finished(&self) {
        self.cleanup.close();
        tokio::join!(self.work.wait(), self.cleanup.wait());
    }
}

const LAST_CALL: Duration = Duration::from_millis(1500);

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_drain_ends_with_its_work() {
        let (shutdown, start) = (Shutdown::default(), Instant::now());
        shutdown.spawn_connection(sleep(Duration::from_secs(2)));
        assert_eq!(shutdown.drain(sleep(Duration::from_secs(5))).await, 0);
        assert_eq!(start.elapsed().as_secs(), 2);
    }

    #[tokio::test(start_paused = true)]
    async fn longer_work_is_cut_and_counted() {
        let shutdown = Shutdown::default();
        shutdown.spawn_connection(std::future::pending());
        shutdown.spawn_support(std::future::pending());
        assert_eq!(shutdown.drain(sleep(Duration::from_secs(5))).await, 1);
        shutdown.finished().await;
    }
}
