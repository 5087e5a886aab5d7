//! Making a connection that capture leaves alone.

use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::str::FromStr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use hookway_cluster::Key;
use socket2::SockRef;
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::{Instant, timeout_at};

use crate::io::limiter::{FairLimiter, LimitKey, LimitKind};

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

/// A wait for a limit ends this long before the deadline, so that the refusal names the limit and not a silence.
pub(crate) const LIMIT_MARGIN: Duration = Duration::from_millis(100);

pub(crate) async fn connect(address: SocketAddr, mark: Mark) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // Marking needs the privilege that capture needs, so a process that cannot mark is not capturing.
    let _ = SockRef::from(&socket).set_mark(mark.bits());
    socket.set_nodelay(true)?;
    socket.connect(address).await
}

/// The addresses of `host:port`, by the system's resolver.
pub(crate) async fn resolve(name: &str, deadline: Instant) -> io::Result<Vec<SocketAddr>> {
    if let Ok(address) = name.parse() {
        return Ok(vec![address]);
    }
    let holder = LimitKey { target: Key::global(name), endpoint: None };
    let permit = LOOKUPS.acquire(holder, deadline - LIMIT_MARGIN).await.map_err(io::Error::other)?;
    let name = name.to_owned();
    // A look-up cannot be cancelled, so its permit is held until its thread is done.
    let lookup = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        std::net::ToSocketAddrs::to_socket_addrs(&name).map(Iterator::collect)
    });
    timeout_at(deadline, lookup).await.map_err(|_| io::Error::other("the resolver did not answer in time"))??
}

/// The threads that the process may have in the system's resolver.
pub(crate) static LOOKUPS: LazyLock<Arc<FairLimiter>> = LazyLock::new(|| FairLimiter::new(LimitKind::Lookups, 64));
