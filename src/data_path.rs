//! The threads on which every proxied connection runs.
//!
//! Each has a single-threaded runtime, and a connection stays on one of them, so no byte waits for another thread to
//! wake. Everything else runs on the default runtime, so only code that is given the data path can delay a connection.

use std::num::NonZero;
use std::time::Duration;
use std::{io, thread};

use futures_util::future::try_join_all;
use hookway_base::supervisor;
use hookway_proxy::DataPath;
use tokio::runtime::{Builder, Handle};
use tokio::time::{sleep, timeout};

/// Starts a thread for each core that the process may use. They last as long as the process.
pub(crate) fn start() -> io::Result<DataPath> {
    let count = thread::available_parallelism().map_or(1, NonZero::get).min(MAX_THREADS);
    let first = start_thread()?;
    let others: io::Result<Vec<_>> = (1..count).map(|_| start_thread()).collect();
    Ok(DataPath::new(first, others?))
}

/// Whether every thread runs a new task in time. One would not if something had blocked it.
pub(crate) async fn is_responsive(data_path: &DataPath) -> bool {
    timeout(RESPONSE_TIMEOUT, sleep_on_each(data_path, Duration::ZERO)).await == Ok(true)
}

/// Sleeps for `duration` on all threads at once, and returns whether all of them woke.
pub(crate) async fn sleep_on_each(data_path: &DataPath, duration: Duration) -> bool {
    let sleeping = data_path.runtimes().iter().map(|runtime| runtime.spawn(async move { sleep(duration).await }));
    try_join_all(sleeping).await.is_ok()
}

fn start_thread() -> io::Result<Handle> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    supervisor::spawn_thread("data-path", move || runtime.block_on(std::future::pending()))?;
    Ok(handle)
}

/// Each thread has descriptors and a heap of its own, and an API server cannot keep more than these busy.
const MAX_THREADS: usize = 8;
/// How long the data path has to respond. This is shorter than the 5 s timeout of the chart's liveness probe, so that
/// the probe gets a reply with the reason.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(4);

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_blocked_thread_is_noticed() {
        let data_path = start().unwrap();
        assert!(is_responsive(&data_path).await);
        let (_unblock, blocked) = std::sync::mpsc::channel::<()>();
        data_path.runtimes().last().unwrap().spawn(async move { blocked.recv() });
        assert!(!is_responsive(&data_path).await);
    }
}
