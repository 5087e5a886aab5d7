//! Staggered connection attempts, as in RFC 8305 (Happy Eyeballs).

use std::time::Duration;
use std::{fmt, io};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep, sleep_until};

use crate::text::describe_io_error;

/// Calls `attempt` with the index of each of `peers` in turn, and returns the index and result of the first success.
///
/// The next attempt starts as soon as one fails, or after 250 ms without an answer. Slow attempts keep running, so one
/// of them can still win. `peers` is used only to name the attempts in the error.
pub async fn race<P: fmt::Display, T, F: Future<Output = io::Result<T>>>(
    peers: &[P],
    deadline: Instant,
    attempt: impl Fn(usize) -> F,
) -> Result<(usize, T), RaceError> {
    let time_allowed = deadline - Instant::now();
    // One entry for each attempt that has started. An attempt counts as timed out until it reports an error.
    let mut failures = Vec::new();
    let mut running = FuturesUnordered::new();
    loop {
        let next = failures.len();
        if next < peers.len() {
            let connecting = attempt(next);
            running.push(async move { (next, connecting.await) });
            failures.push(AttemptFailure::TimedOut);
        }
        tokio::select! {
            biased;
            finished = running.next() => match finished {
                Some((index, Ok(stream))) => return Ok((index, stream)),
                Some((index, Err(error))) => failures[index] = AttemptFailure::Error(error),
                None => break,
            },
            () = sleep_until(deadline) => break,
            () = sleep(ATTEMPT_DELAY), if failures.len() < peers.len() => {}
        }
    }
    Err(RaceError { message: describe_failures(peers, &failures, time_allowed), failures })
}

/// No attempt of a [`race`] succeeded. The message names the first few attempts, and says how each failed.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct RaceError {
    message: String,
    failures: Vec<AttemptFailure>,
}

impl RaceError {
    /// How each attempt failed, in the order of the peers. Peers that were not tried by the deadline are left out.
    pub fn failures(&self) -> &[AttemptFailure] {
        &self.failures
    }
}

/// How one attempt of a [`race`] failed.
#[derive(Debug)]
pub enum AttemptFailure {
    Error(io::Error),
    /// The attempt was still running at the deadline.
    TimedOut,
}

fn describe_failures(peers: &[impl fmt::Display], failures: &[AttemptFailure], time_allowed: Duration) -> String {
    let mut parts = Vec::new();
    for (peer, failure) in peers.iter().zip(failures).take(MAX_DESCRIBED_FAILURES) {
        parts.push(match failure {
            AttemptFailure::Error(error) => format!("{peer}: {}", describe_io_error(error)),
            AttemptFailure::TimedOut => format!("{peer}: no answer in {:.0} s", time_allowed.as_secs_f32()),
        });
    }
    if failures.len() > MAX_DESCRIBED_FAILURES {
        parts.push(format!("{} more", failures.len() - MAX_DESCRIBED_FAILURES));
    }
    parts.join("; ")
}

/// The Connection Attempt Delay that RFC 8305 recommends.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);
const MAX_DESCRIBED_FAILURES: usize = 3;

#[cfg(test)]
mod tests {
    use super::*;

    async fn run(peers: &[&str]) -> (Result<usize, String>, u128) {
        let start = Instant::now();
        let attempt = |index: usize| async move {
            match peers[index] {
                "up" => Ok(()),
                "slow" => {
                    sleep(Duration::from_millis(600)).await;
                    Ok(())
                }
                "down" => Err(io::Error::from_raw_os_error(nix::libc::ECONNREFUSED)),
                _ => std::future::pending().await,
            }
        };
        let result = race(peers, start + Duration::from_secs(4), attempt).await;
        let winner = result.map(|(index, ())| index).map_err(|error| error.to_string());
        (winner, start.elapsed().as_millis())
    }

    #[tokio::test(start_paused = true)]
    async fn a_failed_or_slow_dial_starts_the_next() {
        assert_eq!(run(&["down", "down", "up"]).await, (Ok(2), 0));
        assert_eq!(run(&["silent", "up"]).await, (Ok(1), 250));
        assert_eq!(run(&["slow", "silent", "down"]).await, (Ok(0), 600));
    }

    #[tokio::test(start_paused = true)]
    async fn failure_is_reported_by_the_deadline() {
        assert_eq!(run(&["down"]).await, (Err("down: connection refused".into()), 0));
        let message = "silent: no answer in 4 s; down: connection refused; down: connection refused; 2 more";
        assert_eq!(run(&["silent", "down", "down", "down", "silent"]).await, (Err(message.into()), 4000));
    }

    #[tokio::test(start_paused = true)]
    async fn the_error_has_the_failure_of_each_attempt() {
        let attempt = |index| async move {
            if index == 0 {
                std::future::pending::<()>().await;
            }
            Err::<(), _>(io::ErrorKind::ConnectionRefused.into())
        };
        let error = race(&["silent", "down"], Instant::now() + Duration::from_secs(1), attempt).await.unwrap_err();
        let [AttemptFailure::TimedOut, AttemptFailure::Error(refused)] = error.failures() else { panic!("{error:?}") };
        assert_eq!(refused.kind(), io::ErrorKind::ConnectionRefused);
    }
}
