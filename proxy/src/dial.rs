//! Reaching one of several addresses quickly.

use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::str::FromStr;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use socket2::SockRef;
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, sleep_until};

/// The packet mark on Hookway's own dials, by which capture leaves them alone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mark(NonZeroU32);

impl Mark {
    pub(crate) fn bits(self) -> u32 {
        self.0.get()
    }
}

impl FromStr for Mark {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bits = text.strip_prefix("0x").map_or_else(|| text.parse(), |hex| u32::from_str_radix(hex, 16));
        bits.ok().and_then(NonZeroU32::new).map(Self).ok_or("expected a number above zero, such as 0x40")
    }
}

impl fmt::Display for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// The limit on everything between a request and its answer. The API server gives an APIService's probe 5 s.
pub(crate) const DEADLINE: Duration = Duration::from_secs(4);

pub(crate) async fn connect(address: SocketAddr, mark: Mark) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // Marking needs the privilege that capture needs, so a process that cannot mark is not capturing.
    let _ = SockRef::from(&socket).set_mark(mark.bits());
    socket.set_nodelay(true)?;
    socket.connect(address).await
}

/// The addresses of `host:port`, by the system's resolver.
pub(crate) async fn resolve(name: &str) -> io::Result<Vec<SocketAddr>> {
    // A look-up cannot be cancelled, so its place is held until its thread is done.
    static LOOKUPS: Semaphore = Semaphore::const_new(16);
    let place = LOOKUPS.acquire().await.map_err(io::Error::other)?;
    let name = name.to_owned();
    let lookup = move || {
        let _place = place;
        std::net::ToSocketAddrs::to_socket_addrs(&name).map(Iterator::collect)
    };
    tokio::task::spawn_blocking(lookup).await?
}

/// Tries `ways` in order, starting the next as soon as one fails or is slow. The first to connect wins.
///
/// An error tells what became of the attempts.
pub(crate) async fn race<Way: fmt::Display, T, F: Future<Output = io::Result<T>>>(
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
pub(crate) fn plain_words(error: &io::Error) -> String {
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
        (race(ways, start + DEADLINE, attempt).await.map(|(index, ())| index), start.elapsed().as_millis())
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
