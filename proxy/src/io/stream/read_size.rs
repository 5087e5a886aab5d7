//! Sizing read buffers to fit a connection's traffic.

use std::io;
use std::pin::pin;
use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};
use tokio::io::AsyncReadExt;
use tokio::net::tcp::ReadHalf;

/// Reads from a TCP socket into buffers that fit the traffic, and holds no buffer while it waits.
#[derive(Default)]
pub(crate) struct AdaptiveReader {
    size: ReadSize,
}

impl AdaptiveReader {
    /// Polls for the next bytes, which are empty at EOF.
    ///
    /// Unlike `try_read`, this takes a short read to mean that the socket is empty, which saves a system call.
    pub(crate) fn poll_next(&mut self, half: &mut ReadHalf<'_>, cx: &mut Context<'_>) -> Poll<io::Result<Bytes>> {
        ready!(half.as_ref().poll_read_ready(cx))?;
        let mut buffer = BytesMut::with_capacity(self.size.bytes());
        let length = ready!(pin!(half.read_buf(&mut buffer)).poll(cx))?;
        self.size.adapt_to(length);
        Poll::Ready(Ok(buffer.freeze()))
    }
}

/// The size of the next read. It is small for a connection with short messages, and large for a bulk transfer.
pub(super) struct ReadSize(usize);

impl Default for ReadSize {
    fn default() -> Self {
        Self(MIN_READ_BYTES)
    }
}

impl ReadSize {
    pub(super) fn bytes(&self) -> usize {
        self.0
    }

    /// Adjusts the size after a read that returned `length` bytes.
    pub(super) fn adapt_to(&mut self, length: usize) {
        let current = self.0;
        let wanted = if length >= current {
            current * 4
        } else {
            // The size at most halves, so that one short read, such as the tail of a burst, does not slow a transfer.
            (length * 2).next_power_of_two().clamp(current / 2, current)
        };
        self.0 = wanted.clamp(MIN_READ_BYTES, MAX_READ_BYTES);
    }
}

const MIN_READ_BYTES: usize = 4 << 10;
const MAX_READ_BYTES: usize = 256 << 10;
