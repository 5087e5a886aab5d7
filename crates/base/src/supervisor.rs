//! Supervision of long-lived tasks and threads.
//!
//! A process that has lost such a task can look healthy while it serves stale data. So every long-lived task and thread
//! is started through this module, and the binary exits when [`failure`] reports that one has died.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

use futures_util::FutureExt;
use tokio::sync::watch;

/// The death of a long-lived task or thread. Each variant carries the task's name.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum TaskFailure {
    #[error("{0} panicked; this is a bug in Hookway, so please report it with the log")]
    Panicked(&'static str),
    /// A task that must run for ever returned, or a thread returned an error.
    #[error("{0} ended; the log above says why")]
    Ended(&'static str),
}

/// Spawns a task that must run for as long as the process does. Both a panic and a return are failures.
pub fn spawn_forever(name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
    spawn(name, async move {
        task.await;
        report(TaskFailure::Ended(name));
    });
}

/// Spawns a long-lived task that returns once it is no longer needed. Only a panic is a failure.
pub fn spawn(name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
    tokio::spawn(supervised(name, task));
}

/// Wraps a long-lived task so that a panic in it is a failure. This is for callers that spawn the task themselves.
pub fn supervised(name: &'static str, task: impl Future<Output = ()>) -> impl Future<Output = ()> {
    AssertUnwindSafe(task).catch_unwind().map(move |result| {
        if result.is_err() {
            report(TaskFailure::Panicked(name));
        }
    })
}

/// Spawns a long-lived thread. A panic is a failure, and so is an error, which is logged.
pub fn spawn_thread(name: &'static str, work: impl FnOnce() -> io::Result<()> + Send + 'static) -> io::Result<()> {
    let run = move || match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(())) => {}
        Ok(Err(error)) => {
            tracing::error!("{name}: {error}");
            report(TaskFailure::Ended(name));
        }
        Err(_) => report(TaskFailure::Panicked(name)),
    };
    std::thread::Builder::new().name(name.into()).spawn(run).map(drop)
}

/// Completes with the first failure in this process.
pub async fn failure() -> TaskFailure {
    let mut failures = FAILURES.subscribe();
    loop {
        if let Some(first) = failures.borrow_and_update().first() {
            return first.clone();
        }
        // The sender is static, so the channel cannot close.
        let _ = failures.changed().await;
    }
}

fn report(failure: TaskFailure) {
    FAILURES.send_if_modified(|failures| {
        let is_new = !failures.contains(&failure);
        if is_new {
            failures.push(failure);
        }
        is_new
    });
}

/// The distinct failures so far, in order. Only the first is acted on, but tests share the process and need them all.
static FAILURES: LazyLock<watch::Sender<Vec<TaskFailure>>> = LazyLock::new(watch::Sender::default);

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::Shutdown;

    async fn wait_for(expected: TaskFailure) {
        let mut failures = FAILURES.subscribe();
        let reported = failures.wait_for(|failures| failures.contains(&expected));
        tokio::time::timeout(Duration::from_secs(60), reported).await.unwrap().unwrap();
        failure().await;
    }

    #[tokio::test]
    async fn a_task_that_panics_is_a_failure() {
        spawn("a panicking task", async { panic!("on purpose") });
        wait_for(TaskFailure::Panicked("a panicking task")).await;
    }

    #[tokio::test]
    async fn a_task_that_should_run_for_ever_and_returns_is_a_failure() {
        spawn_forever("a returning task", async {});
        wait_for(TaskFailure::Ended("a returning task")).await;
    }

    #[tokio::test]
    async fn a_task_that_may_return_is_no_failure() {
        supervised("a finished task", async {}).await;
        assert!(!format!("{:?}", *FAILURES.borrow()).contains("a finished task"));
    }

    #[tokio::test]
    async fn a_listener_that_panics_is_a_failure() {
        Shutdown::default().spawn_support(async { panic!("on purpose") });
        wait_for(TaskFailure::Panicked("a listener or a tunnel")).await;
    }

    #[tokio::test]
    async fn a_thread_that_panics_or_gives_up_is_a_failure() {
        spawn_thread("panicking", || panic!("on purpose")).unwrap();
        spawn_thread("failing", || Err(io::ErrorKind::Other.into())).unwrap();
        wait_for(TaskFailure::Panicked("panicking")).await;
        wait_for(TaskFailure::Ended("failing")).await;
    }
}
