//! Resolving a name and making a TCP connection that capture does not redirect.

use std::fmt;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::num::NonZeroU32;
use std::str::FromStr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use hookway_cluster::Key;
use hookway_cluster::status::DialFailure;
use socket2::SockRef;
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::{Instant, timeout_at};

use super::limiter::{FairLimiter, LimitKey, LimitKind, LimitReached};

/// The packet mark (`SO_MARK`) on Hookway's own connections. The capture rules skip packets that have it.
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
        let bits = match text.strip_prefix("0x") {
            Some(hex) => u32::from_str_radix(hex, 16),
            None => text.parse(),
        };
        bits.ok().and_then(NonZeroU32::new).map(Self).ok_or("expected a number above zero, such as 0x40")
    }
}

impl fmt::Display for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// The longest time from a client's request to an upstream connection or a refusal.
///
/// It is below the 5 s that the API server allows for its availability check of an APIService.
pub(crate) const DIAL_TIMEOUT: Duration = Duration::from_secs(4);

/// How long before a dial's deadline a wait for a permit ends, so that the refusal names the limit and not a timeout.
pub(crate) const PERMIT_WAIT_MARGIN: Duration = Duration::from_millis(100);

/// Limits the threads that this process has in the system's resolver.
pub(crate) static LOOKUP_LIMITER: LazyLock<Arc<FairLimiter>> =
    LazyLock::new(|| FairLimiter::new(LimitKind::Lookups, 64));

/// Connects to `address` from a socket that has the packet mark.
pub(crate) async fn connect(address: SocketAddr, mark: Mark) -> io::Result<TcpStream> {
    marked_socket(address, mark)?.connect(address).await
}

/// Returns a socket that has the packet mark, for a connection to `address`.
pub(crate) fn marked_socket(address: SocketAddr, mark: Mark) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // Marking needs the same privilege as capture, so a process that cannot mark is not capturing.
    let _ = SockRef::from(&socket).set_mark(mark.bits());
    socket.set_nodelay(true)?;
    Ok(socket)
}

/// Looks up the addresses of `host:port` with the system's resolver.
pub(crate) async fn resolve(name: &str, deadline: Instant) -> io::Result<Vec<SocketAddr>> {
    if let Ok(address) = name.parse() {
        return Ok(vec![address]);
    }
    let key = LimitKey { group: Key::new(name), endpoint: None };
    let permit = LOOKUP_LIMITER.acquire(key, deadline - PERMIT_WAIT_MARGIN).await.map_err(io::Error::other)?;
    let name = name.to_owned();
    // A look-up cannot be cancelled, so its thread keeps the permit until it is done.
    let lookup = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        name.to_socket_addrs().map(Iterator::collect)
    });
    match timeout_at(deadline, lookup).await {
        Ok(joined) => joined?,
        Err(_) => Err(io::Error::other("the resolver did not answer in time")),
    }
}

/// An agent's refusal to make a connection. It travels inside an [`io::Error`], like the failure of a direct dial.
#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
pub(crate) struct AgentDialError {
    /// The reason, in the words that the agent sent.
    pub(crate) reason: String,
    pub(crate) cause: FailureCause,
}

/// Why an attempt to connect failed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum FailureCause {
    /// A limit of the gateway or of the agent stopped the attempt, so the endpoint is not at fault.
    Limit(LimitKind),
    /// The endpoint could not be reached.
    Dial(DialFailure),
}

impl FailureCause {
    /// Finds the cause of an error from a dial, a look-up, a limiter or a tunnel.
    pub(crate) fn of(error: &io::Error) -> Self {
        if let Some(inner) = error.get_ref() {
            if let Some(from_agent) = inner.downcast_ref::<AgentDialError>() {
                return from_agent.cause;
            }
            if let Some(reached) = inner.downcast_ref::<LimitReached>() {
                return Self::Limit(reached.kind);
            }
        }
        Self::Dial(error.kind().into())
    }
}
