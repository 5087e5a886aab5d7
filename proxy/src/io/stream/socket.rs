//! Socket operations that the TCP, TLS and Unix streams share.

use std::io;
use std::os::fd::AsFd;
use std::task::Poll;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep};

use super::{RESET_GRACE, ResetOutcome};

/// Makes closing the socket send RST, and turns on keepalives so that a dead peer is noticed.
pub(super) fn configure(stream: &TcpStream) -> io::Result<()> {
    let socket = SockRef::from(stream);
    socket.set_linger(Some(Duration::ZERO))?;
    socket.set_tcp_keepalive(&KEEPALIVE)
}

/// Undoes the reset on close of [`configure`], so that the bytes that are still queued are delivered, and then FIN.
pub(super) fn close_with_fin(stream: &TcpStream) -> io::Result<()> {
    SockRef::from(stream).set_linger(None)
}

/// Repeats `try_reset` while it is pending and the peer is idle, for up to [`RESET_GRACE`].
///
/// So a peer that does not read its reply keeps its connection.
pub(super) async fn reset_once_sent(
    is_idle: impl Fn() -> bool,
    try_reset: impl Fn() -> Poll<io::Result<ResetOutcome>>,
) -> io::Result<ResetOutcome> {
    let deadline = Instant::now() + RESET_GRACE;
    while is_idle() && Instant::now() < deadline {
        if let Poll::Ready(result) = try_reset() {
            return result;
        }
        sleep(Duration::from_millis(1)).await;
    }
    Ok(ResetOutcome::StillInUse)
}

/// Sends RST, unless the peer has written bytes that are still unread.
///
/// It is pending while the RST would discard bytes that have not been sent yet. It registers no waker.
///
/// Go's HTTP client retries a request only after RST. After FIN it can fail one with "server closed idle connection".
pub(super) fn try_reset(stream: &TcpStream) -> Poll<io::Result<ResetOutcome>> {
    // With `TCP_NOTSENT_LOWAT` at 1, a socket is writable only when nothing is waiting to be sent.
    SockRef::from(stream).set_tcp_notsent_lowat(1)?;
    if !has_event(stream, PollFlags::POLLOUT) {
        return Poll::Pending;
    }
    if has_event(stream, PollFlags::POLLIN) {
        return Poll::Ready(Ok(ResetOutcome::StillInUse));
    }
    // Connecting to `AF_UNSPEC` sends RST. Unlike a close, it needs no ownership of the socket, so it can follow the
    // check immediately.
    rustix::net::connect_unspec(stream).map_err(io::Error::from)?;
    Poll::Ready(Ok(ResetOutcome::Reset))
}

/// Asks `has_left` after every `interval`, and returns the error for a stalled connection once it is true.
pub(super) async fn wait_until_abandoned(interval: Duration, has_left: impl Fn() -> bool) -> io::Error {
    loop {
        sleep(interval).await;
        if has_left() {
            return io::Error::new(io::ErrorKind::TimedOut, "its sender has left, and its reader has stalled");
        }
    }
}

/// Whether the connection has been closed in both directions, or has failed.
pub(super) fn has_hung_up(socket: impl AsFd) -> bool {
    has_event(socket, PollFlags::POLLHUP)
}

/// Whether `poll` reports `event` or an error right now. Unlike a read, this sees past the bytes that are still unread.
pub(super) fn has_event(socket: impl AsFd, event: PollFlags) -> bool {
    poll(&mut [PollFd::new(socket.as_fd(), event)], PollTimeout::ZERO) == Ok(1)
}

/// Finds a dead peer within a minute.
///
/// The probes also keep conntrack from forgetting a half-closed flow, which it would do after 60 s. A captured flow
/// cannot outlive its conntrack entry.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(10)).with_interval(Duration::from_secs(10)).with_retries(5);
