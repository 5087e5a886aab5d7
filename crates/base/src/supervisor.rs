//! Supervision of long-lived tasks and threads.
//!
//! A process that has lost one of them can look healthy while it serves data that no longer changes. So each is
//! started here, and the binary exits when [`failure`] reports one.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

use futures_util::FutureExt;
use tokio::sync::watch;

/// A long-lived task or thread that is no longer running.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    #[error("{0} panicked; this is a bug in Hookway, so please report it with the log")]
    Panicked(&'static str),
    #[error("{0} ended; the log above says why")]
    Ended(&'static str),
}

/// Spawns a task that must run for as long as the process does. Both a panic and a return are failures.
pub fn spawn_forever(name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
    spawn(name, async move {
        task.await;
        report(Failure::Ended(name));
    });
}

/// Spawns a long-lived task that returns once it is no longer needed. Only a panic is a failure.
pub fn spawn(name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
    tokio::spawn(supervised(name, task));
}

/// Wraps a long-lived task for a caller that spawns it in a way of its own. A panic is a failure.
pub fn supervised(name: &'static str, task: impl Future<Output = ()>) -> impl Future<Output = ()> {
    AssertUnwindSafe(task).catch_unwind().map(move |result| {
        if result.is_err() {
            report(Failure::Panicked(name));
        }
    })
}

/// Spawns a long-lived thread. A panic is a failure, and so is an error, which is logged.
pub fn spawn_thread(name: &'static str, work: impl FnOnce() -> io::Result<()> + Send + 'static) -> io::Result<()> {
    let run = move || match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(())) => {}
        Ok(Err(error)) => {
            tracing::error!("{name}: {error}");
            report(Failure::Ended(name));
        }
        Err(_) => report(Failure::Panicked(name)),
    };
    std::thread::Builder::new().name(name.into()).spawn(run).map(drop)
}

/// Completes with the first failure in this process.
pub async fn failure() -> Failure {
    let mut failures = FAILURES.subscribe();
    loop {
        if let Some(first) = failures.borrow_and_update().first() {
            return first.clone();
        }
        let _ = failures.changed().await;
    }
}

fn report(failure: Failure) {
    FAILURES.send_if_modified(|failures| {
        let is_new = !failures.contains(&failure);
        if is_new {
            failures.push(failure);
        }
        is_new
    });
}

static FAILURES: LazyLock<watch::Sender<Vec<Failure>>> = LazyLock::new(watch::Sender::default);

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::Shutdown;

    async fn wait_for(expected: Failure) {
        let mut failures = FAILURES.subscribe();
        let reported = failures.wait_for(|failures| failures.contains(&expected));
        tokio::time::timeout(Duration::from_secs(60), reported).await.unwrap().unwrap();
        failure().await;
    }

    #[tokio::test]
    async fn a_task_that_panics_is_a_failure() {
        spawn("a panicking task", async { panic!("on purpose") });
        wait_for(Failure::Panicked("a panicking task")).await;
    }

    #[tokio::test]
    async fn a_task_that_should_run_for_ever_and_returns_is_a_failure() {
        spawn_forever("a returning task", async {});
        wait_for(Failure::Ended("a returning task")).await;
    }

    #[tokio::test]
    async fn a_task_that_may_return_is_no_failure() {
        supervised("a finished task", async {}).await;
        assert!(!format!("{:?}", *FAILURES.borrow()).contains("a finished task"));
    }

    #[tokio::test]
    async fn a_listener_that_panics_is_a_failure() {
        Shutdown::default().spawn_support(async { panic!("on purpose") });
        wait_for(Failure::Panicked("a listener or a tunnel")).await;
    }

    #[tokio::test]
    async fn a_thread_that_panics_or_gives_up_is_a_failure() {
        spawn_thread("panicking", || panic!("on purpose")).unwrap();
        spawn_thread("failing", || Err(io::ErrorKind::Other.into())).unwrap();
        wait_for(Failure::Panicked("panicking")).await;
        wait_for(Failure::Ended("failing")).await;
    }
}
