//! A Unix socket as a [`Stream`], with an imitation of RST.
//!
//! A Unix socket has no RST, but Linux reports ECONNRESET to the peer if the socket is closed with data unread. So the
//! reader peeks at what arrives, and leaves the last byte in the socket until the stream has been finished.

use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::{Buf, Bytes};
use nix::sys::socket::{MsgFlags, recv};
use socket2::SockRef;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::net::unix::{ReadHalf, WriteHalf};
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::read_size::ReadSize;
use super::{ResetOutcome, Stream, StreamReader, StreamWriter, socket};
use crate::io::data_path::MovableSocket;

/// A connection on a Unix socket. Dropping it before it has finished gives the peer ECONNRESET.
pub(crate) struct UnixConnection {
    stream: UnixStream,
    read_state: ReadState,
    is_finished: AtomicBool,
}

impl UnixConnection {
    pub(crate) fn new(stream: UnixStream) -> Self {
        let read_state = ReadState {
            size: ReadSize::default(),
            kept_byte: None,
            last_read_was_full: false,
            keeps_large_writes: true,
            is_https: false,
        };
        Self { stream, read_state, is_finished: AtomicBool::new(false) }
    }
}

impl MovableSocket for UnixConnection {
    fn move_to(&mut self, runtime: &Handle) -> io::Result<()> {
        self.stream.move_to(runtime)
    }
}

impl Stream for UnixConnection {
    fn split(&mut self) -> (impl StreamReader, impl StreamWriter) {
        let (read_half, write_half) = self.stream.split();
        let reader = UnixReader { half: read_half, state: &mut self.read_state };
        (reader, UnixWriter { half: write_half, is_finished: &self.is_finished })
    }
}

impl Drop for UnixConnection {
    fn drop(&mut self) {
        if *self.is_finished.get_mut() {
            let _ = self.read_state.consume_kept_byte(&self.stream);
        }
    }
}

struct ReadState {
    size: ReadSize,
    /// The size of the peer's write whose last byte is still in the socket, if there is such a byte.
    kept_byte: Option<WriteSize>,
    /// Whether the last read filled its buffer, so that the next may be the tail of a large write.
    last_read_was_full: bool,
    /// Whether a byte is kept of large writes too. It is turned off after [`LARGE_WRITE_TIMEOUT`].
    keeps_large_writes: bool,
    /// Whether the peer writes TLS records. They are too small to block it, so their last byte is always kept.
    is_https: bool,
}

/// Whether a write is large enough to block its sender.
///
/// While one byte of a write is unread, the kernel counts the whole write against the sender's buffer.
#[derive(Clone, Copy, PartialEq)]
enum WriteSize {
    Small,
    Large,
}

impl ReadState {
    /// Returns the bytes that have not been returned before, which may be none. It usually keeps the last one unread.
    fn read_new(&mut self, stream: &UnixStream) -> io::Result<Bytes> {
        let mut buffer = vec![0; self.size.bytes()];
        let length = recv(stream.as_raw_fd(), &mut buffer, MsgFlags::MSG_PEEK)?;
        let already_returned = self.kept_length();
        if length <= already_returned {
            return Ok(Bytes::new());
        }
        let is_small = length <= SMALL_WRITE_BYTES && !self.last_read_was_full;
        self.kept_byte = if is_small {
            Some(WriteSize::Small)
        } else if self.keeps_large_writes {
            Some(WriteSize::Large)
        } else {
            None
        };
        self.last_read_was_full = length == buffer.len();
        self.size.adapt_to(length);

        (&*SockRef::from(stream)).read_exact(&mut buffer[..length - self.kept_length()])?;
        buffer.truncate(length);
        let mut data = Bytes::from(buffer);
        data.advance(already_returned);
        Ok(data)
    }

    fn kept_length(&self) -> usize {
        usize::from(self.kept_byte.is_some())
    }

    fn may_block_sender(&self) -> bool {
        self.kept_byte == Some(WriteSize::Large) && !self.is_https
    }

    fn consume_kept_byte(&mut self, stream: &UnixStream) -> io::Result<()> {
        if self.kept_byte.take().is_some() {
            (&*SockRef::from(stream)).read_exact(&mut [0])?;
        }
        Ok(())
    }
}

struct UnixReader<'a> {
    half: ReadHalf<'a>,
    state: &'a mut ReadState,
}

impl StreamReader for UnixReader<'_> {
    async fn recv(&mut self) -> io::Result<Option<Bytes>> {
        let stream = self.half.as_ref();
        loop {
            let readable = stream.ready(Interest::READABLE);
            let ready = if !self.state.may_block_sender() {
                readable.await?
            } else if let Ok(ready) = timeout(LARGE_WRITE_TIMEOUT, readable).await {
                ready?
            } else {
                self.state.keeps_large_writes = false;
                self.state.consume_kept_byte(stream)?;
                continue;
            };
            let result = stream.try_io(Interest::READABLE, || {
                let data = self.state.read_new(stream)?;
                if !data.is_empty() {
                    return Ok(Some(data));
                }
                if !ready.is_read_closed() {
                    return Err(io::ErrorKind::WouldBlock.into());
                }
                // A client that left without reading its reply causes ECONNRESET, which the kept byte hides from reads.
                match stream.take_error()? {
                    Some(error) => Err(error),
                    None => Ok(None),
                }
            });
            match result {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return result,
            }
        }
    }

    async fn monitor_while_blocked(&mut self, stall_timeout: Duration) -> io::Error {
        socket::wait_until_abandoned(stall_timeout, || socket::has_hung_up(self.half.as_ref())).await
    }

    async fn disconnected(&mut self) {
        let _ = self.half.ready(Interest::ERROR).await;
    }

    fn mark_https_client(&mut self) {
        self.state.is_https = true;
    }
}

struct UnixWriter<'a> {
    half: WriteHalf<'a>,
    is_finished: &'a AtomicBool,
}

impl StreamWriter for UnixWriter<'_> {
    async fn send(&mut self, data: Bytes) -> io::Result<()> {
        self.half.write_all(&data).await
    }

    async fn send_and_reset(&mut self, data: Bytes, _: impl Fn() -> bool + Send + Sync) -> io::Result<ResetOutcome> {
        let stream = self.half.as_ref();
        // A single unread byte is the kept one, because no TLS record is that short.
        let has_unread_request = recv(stream.as_raw_fd(), &mut [0; 2], MsgFlags::MSG_PEEK) == Ok(2);
        let outcome = if has_unread_request {
            ResetOutcome::StillInUse
        } else {
            // `SHUT_RD` makes the peer's writes fail and still lets ours through, so it can come before the reply.
            SockRef::from(stream).shutdown(std::net::Shutdown::Read)?;
            ResetOutcome::Reset
        };
        self.send(data).await?;
        Ok(outcome)
    }

    async fn finish(&mut self) -> io::Result<()> {
        self.is_finished.store(true, Ordering::Relaxed);
        self.half.shutdown().await
    }
}

/// A write of up to this size blocks no sender, however small the sender's buffer is.
const SMALL_WRITE_BYTES: usize = 512;
/// The kept byte of a large write can block a sender that has shrunk its buffer. After this much silence the byte is
/// consumed, and none is kept of later large writes.
const LARGE_WRITE_TIMEOUT: Duration = Duration::from_secs(2);

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::*;

    async fn receive_all(ours: &mut UnixConnection) -> Vec<u8> {
        let (mut reader, _) = ours.split();
        let mut received = Vec::new();
        while let Some(data) = reader.recv().await.unwrap() {
            received.extend(data);
        }
        received
    }

    #[tokio::test]
    async fn the_peer_can_tell_a_reset_from_eof() {
        for (finish, expected) in [(true, Ok(5)), (false, Err(io::ErrorKind::ConnectionReset))] {
            let (ours, mut peer) = UnixStream::pair().unwrap();
            let mut ours = UnixConnection::new(ours);
            peer.write_all(b"request").await.unwrap();
            peer.shutdown().await.unwrap();
            assert_eq!(receive_all(&mut ours).await, b"request");
            {
                let (_, mut writer) = ours.split();
                writer.send(Bytes::from_static(b"reply")).await.unwrap();
                if finish {
                    writer.finish().await.unwrap();
                }
            }
            drop(ours);
            assert_eq!(peer.read_to_end(&mut Vec::new()).await.map_err(|error| error.kind()), expected);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn every_byte_arrives_whatever_the_senders_buffer() {
        let sent: Vec<u8> = (0..1_000_000).map(|n| (n % 251) as u8).collect();
        for send_buffer in [1, 16 << 10, 200 << 10] {
            let (ours, mut peer) = UnixStream::pair().unwrap();
            SockRef::from(&peer).set_send_buffer_size(send_buffer).unwrap();
            let sending = async {
                peer.write_all(&sent).await.unwrap();
                peer.shutdown().await.unwrap();
            };
            let mut ours = UnixConnection::new(ours);
            let both = async { tokio::join!(sending, receive_all(&mut ours)) };
            let ((), received) = timeout(LARGE_WRITE_TIMEOUT * 100, both).await.unwrap();
            assert!(received == sent);
        }
    }
}
