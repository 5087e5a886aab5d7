//! Trying several ways at once, but no more of them than it takes.

use std::time::Duration;
use std::{fmt, io};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep, sleep_until};

/// Tries `ways` in order, starting the next as soon as one fails or is slow. The first to succeed wins.
///
/// An error tells what became of the attempts.
pub async fn race<Way: fmt::Display, T, F: Future<Output = io::Result<T>>>(
    ways: &[Way],
    deadline: Instant,
    attempt: impl Fn(usize) -> F,
) -> Result<(usize, T), String> {
    let (mut failures, allowed) = (Vec::<Option<io::Error>>::new(), deadline - Instant::now());
    let mut running = FuturesUnordered::new();
    loop {
        let next = failures.len();
        if next < ways.len() {
            let connecting = attempt(next);
            running.push(async move { (next, connecting.await) });
            failures.push(None);
        }
        tokio::select! {
            biased;
            finished = running.next() => match finished {
                Some((index, Ok(stream))) => return Ok((index, stream)),
                Some((index, Err(error))) => failures[index] = Some(error),
                None => break,
            },
            () = sleep_until(deadline) => break,
            () = sleep(STAGGER), if failures.len() < ways.len() => {}
        }
    }
    let told = ways.iter().zip(&failures).take(TOLD).map(|(way, failure)| match failure {
        Some(error) => format!("{way}: {}", plain_words(error)),
        None => format!("{way}: no answer in {:.0} s", allowed.as_secs_f32()),
    });
    let more = (failures.len() > TOLD).then(|| format!("{} more", failures.len() - TOLD));
    Err(told.chain(more).collect::<Vec<_>>().join("; "))
}

/// An error without its `(os error N)`.
pub fn plain_words(error: &io::Error) -> String {
    if error.raw_os_error().is_none() {
        return error.to_string();
    }
    error.to_string().split(" (os error").next().unwrap_or_default().to_lowercase()
}

const STAGGER: Duration = Duration::from_millis(250);
/// How many failed attempts an error spells out.
const TOLD: usize = 3;

#[cfg(test)]
mod tests {
    use super::*;

    async fn run(ways: &[&str]) -> (Result<usize, String>, u128) {
        let start = Instant::now();
        let attempt = |index: usize| async move {
            match ways[index] {
                "up" => Ok(()),
                "slow" => {
                    sleep(Duration::from_millis(600)).await;
                    Ok(())
                }
                "down" => Err(io::Error::from_raw_os_error(nix::libc::ECONNREFUSED)),
                _ => std::future::pending().await,
            }
        };
        (
            race(ways, start + Duration::from_secs(4), attempt).await.map(|(index, ())| index),
            start.elapsed().as_millis(),
        )
    }

    #[tokio::test(start_paused = true)]
    async fn a_failed_or_slow_dial_starts_the_next() {
        assert_eq!(run(&["down", "down", "up"]).await, (Ok(2), 0));
        assert_eq!(run(&["silent", "up"]).await, (Ok(1), 250));
        assert_eq!(run(&["slow", "silent", "down"]).await, (Ok(0), 600));
    }

    #[tokio::test(start_paused = true)]
    async fn failure_is_told_by_the_deadline() {
        assert_eq!(run(&["down"]).await, (Err("down: connection refused".into()), 0));
        let told = "silent: no answer in 4 s; down: connection refused; down: connection refused; 2 more";
        assert_eq!(run(&["silent", "down", "down", "down", "silent"]).await, (Err(told.into()), 4000));
    }
}
