//! One interface for every kind of byte stream, so that one copy loop serves them all.
//!
//! `AsyncRead` and `AsyncWrite` are not enough for a proxy. These traits also pass on the difference between FIN and
//! RST, hold no buffer while a connection is idle, and hand over `Bytes` that HTTP/2 can send without a copy.

mod budget;
mod dedicated;
#[cfg(test)]
mod memory;
mod pipe;
mod read_size;
mod socket;
mod tcp;
mod tls;
mod tunnel;
mod unix;

use std::io;
use std::time::Duration;

use bytes::Bytes;
use tokio::net::TcpStream;

pub(crate) use self::budget::BudgetAccount;
pub use self::budget::TunnelBudget;
pub(crate) use self::dedicated::{DedicatedConnection, DedicatedTransport};
#[cfg(test)]
pub(crate) use self::memory::in_memory;
pub(crate) use self::pipe::Pipe;
pub(crate) use self::read_size::AdaptiveReader;
pub(crate) use self::tcp::TcpConnection;
pub(crate) use self::tls::TlsConnection;
pub(crate) use self::tunnel::TunnelStream;
pub(crate) use self::unix::UnixConnection;

/// A bidirectional byte stream.
///
/// Dropping a stream whose writer has not finished resets it. So whatever interrupts a transfer, even the death of this
/// process, the peer does not take the transfer for complete.
pub(crate) trait Stream: Send {
    fn split(&mut self) -> (impl StreamReader, impl StreamWriter);
}

/// The receiving half of a [`Stream`].
pub(crate) trait StreamReader: Send {
    /// Receives the next bytes, or `None` at EOF. It is cancel safe, and holds no buffer while it waits.
    fn recv(&mut self) -> impl Future<Output = io::Result<Option<Bytes>>> + Send;

    /// Watches this stream while the bytes last received are still being written to the other one.
    ///
    /// It completes only if the connection must be given up, as after an RST. What a peer sent before it closed may be
    /// a complete transfer, so the other stream then gets `stall_timeout` to accept it.
    fn monitor_while_blocked(&mut self, stall_timeout: Duration) -> impl Future<Output = io::Error> + Send;

    /// Completes if the peer, after its half-close, resets the connection or is found to be dead.
    fn disconnected(&mut self) -> impl Future<Output = ()> + Send;

    /// Tells the stream that its peer is an HTTPS client, for which a reset must stay possible however long it is idle.
    fn mark_https_client(&mut self) {}

    /// The socket to splice from, if this stream is plain TCP.
    fn socket(&self) -> Option<&TcpStream> {
        None
    }
}

/// The sending half of a [`Stream`].
pub(crate) trait StreamWriter: Send {
    /// Sends all of `data`.
    fn send(&mut self, data: Bytes) -> impl Future<Output = io::Result<()>> + Send;

    /// Sends `data` and then makes the peer's next write fail, unless the peer has already begun to write again.
    ///
    /// `is_idle` must return false once this stream's reader has received such a write.
    fn send_and_reset(
        &mut self,
        data: Bytes,
        is_idle: impl Fn() -> bool + Send + Sync,
    ) -> impl Future<Output = io::Result<ResetOutcome>> + Send;

    /// Half-closes the stream, with FIN or its equivalent.
    fn finish(&mut self) -> impl Future<Output = io::Result<()>> + Send;

    /// The socket to splice to, if this stream is plain TCP.
    fn socket(&self) -> Option<&TcpStream> {
        None
    }
}

/// The result of [`StreamWriter::send_and_reset`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ResetOutcome {
    /// The peer can write no more. The caller must drop the stream.
    Reset,
    /// The peer is still using the connection. The data was sent, and the stream is as usable as before.
    StillInUse,
}

/// How long a slow receiver gets to accept the bytes that came before a reset, such as an HTTP error.
const RESET_GRACE: Duration = Duration::from_secs(1);
