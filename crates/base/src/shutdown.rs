//! Graceful shutdown.

use std::time::Duration;

use futures_util::FutureExt;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::supervisor::supervised;

/// Coordinates a graceful shutdown: it signals each stage, and tracks the tasks that the stages wait for.
///
/// 1. *Stopping*: the signal has arrived. The process may still accept connections, if nothing else can serve them.
/// 2. *Draining*: the process accepts no new connections, and lets the open ones finish.
/// 3. *Closing*: the drain's deadline has passed. Each remaining connection should end at its next pause.
/// 4. *Aborted*: at most 1.5 seconds later, the tasks of the connections that are still open are dropped.
///
/// Clones refer to the same shutdown.
#[derive(Clone, Default)]
pub struct Shutdown {
    stopping: CancellationToken,
    draining: CancellationToken,
    closing: CancellationToken,
    aborted: CancellationToken,
    connections: TaskTracker,
    support: TaskTracker,
    cleanup: TaskTracker,
}

impl Shutdown {
    /// Spawns the task of one connection. The drain waits for it, and aborts it if it outlasts the closing stage.
    pub fn spawn_connection(&self, task: impl Future<Output = ()> + Send + 'static) {
        // Without the box, each future that wraps the task would reserve space for another copy of it.
        let task = Box::pin(task);
        let aborted = self.aborted.clone();
        self.connections.spawn(async move { aborted.run_until_cancelled(task).await });
    }

    /// Spawns a supervised task that can bring new connections, such as a listener or a tunnel.
    ///
    /// The drain waits for it, but does not count it as a connection.
    pub fn spawn_support(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.support.spawn(supervised("a listener or a tunnel", task));
    }

    /// Spawns a supervised task that has something to undo before the process exits.
    ///
    /// The drain does not wait for it, but [`Self::finished`] does.
    pub fn spawn_with_cleanup(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.cleanup.spawn(supervised("a task that cleans up at the stop", task));
    }

    /// Enters the stopping stage. By itself this ends no connection.
    pub fn begin(&self) {
        self.stopping.cancel();
    }

    /// Completes when the shutdown has begun.
    pub async fn stopping(&self) {
        self.stopping.cancelled().await;
    }

    /// Whether the shutdown has begun.
    pub fn is_stopping(&self) -> bool {
        self.stopping.is_cancelled()
    }

    /// Completes when the process should accept no new connections.
    pub async fn draining(&self) {
        self.draining.cancelled().await;
    }

    /// Whether the process should accept no new connections.
    pub fn is_draining(&self) -> bool {
        self.draining.is_cancelled()
    }

    /// Completes when the drain has stopped waiting. A connection should then end as soon as it can do so cleanly.
    pub async fn closing(&self) {
        self.closing.cancelled().await;
    }

    /// Completes when the drain is over, and the remaining connections are being dropped.
    pub async fn aborted(&self) {
        self.aborted.cancelled().await;
    }

    /// Enters the stopping stage, and waits until no connection is open or `deadline` completes.
    ///
    /// New connections are still accepted in the meantime.
    pub async fn linger(&self, deadline: impl Future<Output = ()>) {
        self.begin();
        self.connections.close();
        tokio::select! {
            () = self.connections.wait() => {}
            () = deadline => {}
        }
    }

    /// Runs the draining, closing and aborted stages. Draining lasts until every connection has ended or `deadline`
    /// completes.
    ///
    /// Returns how many connections were still open when draining ended.
    pub async fn drain(&self, deadline: impl Future<Output = ()>) -> usize {
        self.begin();
        self.draining.cancel();
        self.connections.close();
        self.support.close();
        // Support tasks are awaited first, because they can still spawn connections.
        let all_ended = || self.support.wait().then(|()| self.connections.wait());
        tokio::select! {
            () = all_ended() => {}
            () = deadline => {}
        }
        let unfinished = self.connections.len();
        self.closing.cancel();
        let _ = tokio::time::timeout(CLOSING_TIMEOUT, all_ended()).await;
        self.aborted.cancel();
        unfinished
    }

    /// Completes when every connection and every cleanup task has ended. Call it after [`Self::drain`].
    pub async fn finished(&self) {
        self.cleanup.close();
        tokio::join!(self.connections.wait(), self.cleanup.wait());
    }
}

const CLOSING_TIMEOUT: Duration = Duration::from_millis(1500);

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_drain_ends_with_its_last_connection() {
        let shutdown = Shutdown::default();
        let start = Instant::now();
        shutdown.spawn_connection(sleep(Duration::from_secs(2)));
        assert_eq!(shutdown.drain(sleep(Duration::from_secs(5))).await, 0);
        assert_eq!(start.elapsed().as_secs(), 2);
    }

    #[tokio::test(start_paused = true)]
    async fn a_connection_that_outlasts_the_drain_is_aborted_and_counted() {
        let shutdown = Shutdown::default();
        shutdown.spawn_connection(std::future::pending());
        shutdown.spawn_support(std::future::pending());
        assert_eq!(shutdown.drain(sleep(Duration::from_secs(5))).await, 1);
        shutdown.finished().await;
    }
}
