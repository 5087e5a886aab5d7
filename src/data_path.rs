//! The thread on which every proxied connection runs.
//!
//! With one thread, no byte waits for another thread to wake. Everything else runs on the default, multi-threaded
//! runtime, so only code that is given this thread's handle can delay a connection.

use std::io;
use std::time::Duration;

use hookway_base::supervisor;
use tokio::runtime::{Builder, Handle};
use tokio::time::timeout;

/// Starts the thread, which lasts as long as the process. Returns the handle by which tasks are spawned on it.
pub(crate) fn start() -> io::Result<Handle> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    supervisor::spawn_thread("data-path", move || runtime.block_on(std::future::pending()))?;
    Ok(handle)
}

/// Whether the thread runs a new task in time. It would not if something had blocked it.
pub(crate) async fn is_responsive(data_path: &Handle) -> bool {
    matches!(timeout(RESPONSE_TIMEOUT, data_path.spawn(async {})).await, Ok(Ok(())))
}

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
        data_path.spawn(async move { blocked.recv() });
        assert!(!is_responsive(&data_path).await);
    }
}
