//! One shape for every kind of byte stream, so that one relay serves them all.

mod budget;
#[cfg(test)]
mod memory;
mod pipe;
mod tcp;
mod tls;
mod tunnel;
mod unix;

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use bytes::Bytes;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::net::TcpStream;

pub use self::budget::TunnelBudget;
#[cfg(test)]
pub(crate) use self::memory::in_memory;
pub(crate) use self::pipe::Pipe;
pub(crate) use self::tcp::{AdaptiveReader, TcpConnection};
pub(crate) use self::tls::TlsConnection;
pub(crate) use self::tunnel::TunnelStream;
pub(crate) use self::unix::UnixConnection;

/// Dropping a stream whose sink has not finished resets it. So whatever cuts a transfer, even the death of the
/// process, the peer does not take it for a whole one.
pub(crate) trait Stream: Send {
    fn split(&mut self) -> (impl StreamReader, impl StreamWriter);
}

pub(crate) trait StreamReader: Send {
    /// The next bytes, or `None` at a clean end. Cancelling it loses nothing, and waiting holds no buffer.
    fn recv(&mut self) -> impl Future<Output = io::Result<Option<Bytes>>> + Send;

    /// Runs while the last bytes are still being delivered. Completes only if the stream must be given up.
    ///
    /// What a peer sent before it left may be whole, so its reader gets `patience`.
    fn absorb(&mut self, patience: Duration) -> impl Future<Output = io::Error> + Send;

    /// Completes if the peer, having ended its half cleanly, then goes away altogether.
    fn gone(&mut self) -> impl Future<Output = ()> + Send;

    /// Says that the peer is an HTTPS client, for which a reset must stay possible however long it is idle.
    fn stay_resettable(&mut self) {}

    /// Its socket, if the stream's bytes are just those of that.
    fn socket(&self) -> Option<&TcpStream> {
        None
    }
}

pub(crate) trait StreamWriter: Send {
    fn send(&mut self, data: Bytes) -> impl Future<Output = io::Result<()>> + Send;

    /// Delivers `data`, and makes the peer's next write fail. Drop the stream after that.
    ///
    /// Returns false, with the stream as usable as before, if the peer has begun to write again. `is_idle` says whether
    /// it has not, as far as the bytes that the source has read show.
    fn send_last(
        &mut self,
        data: Bytes,
        is_idle: impl Fn() -> bool + Send + Sync,
    ) -> impl Future<Output = io::Result<bool>> + Send;

    /// As for a [`StreamReader`].
    fn socket(&self) -> Option<&TcpStream> {
        None
    }

    /// Ends this half cleanly.
    fn finish(&mut self) -> impl Future<Output = io::Result<()>> + Send;
}

/// How much to read at once: little for a chatty stream, much for a bulk one.
#[derive(Clone, Copy)]
struct ReadSize(usize);

impl ReadSize {
    const SMALLEST: Self = Self(4 << 10);
    const LARGEST: Self = Self(256 << 10);

    fn after_reading(self, length: usize) -> Self {
        // One short read, such as the tail of a burst, must not undo what a bulk stream has earned.
        let wanted =
            if length >= self.0 { self.0 * 4 } else { (length * 2).next_power_of_two().clamp(self.0 / 2, self.0) };
        Self(wanted.clamp(Self::SMALLEST.0, Self::LARGEST.0))
    }
}

/// Completes once `has_left` holds, which is asked after each `patience`.
async fn abandoned(patience: Duration, has_left: impl Fn() -> bool) -> io::Error {
    loop {
        tokio::time::sleep(patience).await;
        if has_left() {
            return io::Error::new(io::ErrorKind::TimedOut, "its sender has left, and its reader has stalled");
        }
    }
}

fn has_hung_up(socket: impl AsFd) -> bool {
    shows(socket, PollFlags::POLLHUP)
}

/// Whether `socket` has that event or an error. Unlike a read, this sees past the bytes that are waiting.
fn shows(socket: impl AsFd, event: PollFlags) -> bool {
    poll(&mut [PollFd::new(socket.as_fd(), event)], PollTimeout::ZERO) == Ok(1)
}

/// How long a slow reader gets for what arrived before a reset.
const LAST_WORDS: Duration = Duration::from_secs(1);
