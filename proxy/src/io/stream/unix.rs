//! A Unix socket that can be reset.
//!
//! Such a socket has no reset of its own, but Linux reports one to the peer if we close it with data unread. So we
//! peek at what arrives, and leave its last byte in the socket until the stream has ended cleanly.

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
use tokio::time::timeout;

use super::{ReadSize, Stream, StreamReader, StreamWriter, abandoned, has_hung_up};

pub(crate) struct UnixConnection {
    stream: UnixStream,
    reading: Reading,
    finished: AtomicBool,
}

struct Reading {
    size: ReadSize,
    /// The write whose last byte is still in the socket.
    kept_from: Option<Write>,
    /// The last read filled its buffer, so the next may be the tail of a large write.
    was_full: bool,
    keep_large: bool,
    /// The peer writes TLS records, which are too small to block it, so their last byte is never let go.
    is_https: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Write {
    Small,
    Large,
}

impl UnixConnection {
    pub(crate) fn new(stream: UnixStream) -> Self {
        let reading =
            Reading { size: ReadSize::SMALLEST, kept_from: None, was_full: false, keep_large: true, is_https: false };
        Self { stream, reading, finished: AtomicBool::new(false) }
    }
}

impl Stream for UnixConnection {
    fn split(&mut self) -> (impl StreamReader, impl StreamWriter) {
        let (read, write) = self.stream.split();
        (UnixSource { half: read, state: &mut self.reading }, UnixSink { half: write, finished: &self.finished })
    }
}

impl Drop for UnixConnection {
    fn drop(&mut self) {
        if *self.finished.get_mut() {
            let _ = self.reading.release(&self.stream);
        }
    }
}

impl Reading {
    /// Takes what is new. Empty means that nothing is.
    fn take(&mut self, stream: &UnixStream) -> io::Result<Bytes> {
        let mut buffer = vec![0; self.size.0];
        let length = recv(stream.as_raw_fd(), &mut buffer, MsgFlags::MSG_PEEK)?;
        let seen = usize::from(self.kept_from.is_some());
        if length <= seen {
            return Ok(Bytes::new());
        }
        self.size = self.size.after_reading(length);
        let follows_full = std::mem::replace(&mut self.was_full, length == buffer.len());
        let write = if length <= SMALL && !follows_full { Write::Small } else { Write::Large };
        self.kept_from = (self.keep_large || write == Write::Small).then_some(write);
        (&*SockRef::from(stream)).read_exact(&mut buffer[..length - usize::from(self.kept_from.is_some())])?;
        buffer.truncate(length);
        let mut data = Bytes::from(buffer);
        data.advance(seen);
        Ok(data)
    }

    fn release(&mut self, stream: &UnixStream) -> io::Result<()> {
        self.kept_from.take().map_or(Ok(()), |_| (&*SockRef::from(stream)).read_exact(&mut [0]))
    }
}

struct UnixSource<'a> {
    half: ReadHalf<'a>,
    state: &'a mut Reading,
}

impl StreamReader for UnixSource<'_> {
    async fn recv(&mut self) -> io::Result<Option<Bytes>> {
        let stream = self.half.as_ref();
        loop {
            let waiting = stream.ready(Interest::READABLE);
            let ready = if self.state.kept_from != Some(Write::Large) || self.state.is_https {
                waiting.await?
            } else if let Ok(ready) = timeout(LARGE_PATIENCE, waiting).await {
                ready?
            } else {
                self.state.keep_large = false;
                self.state.release(stream)?;
                continue;
            };
            let taken = stream.try_io(Interest::READABLE, || match self.state.take(stream)? {
                data if !data.is_empty() => Ok(Some(data)),
                // The kept byte hides from `recv` the reset of a client that left without reading its reply.
                _ if ready.is_read_closed() => stream.take_error()?.map_or(Ok(None), Err),
                _ => Err(io::ErrorKind::WouldBlock.into()),
            });
            match taken {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                taken => return taken,
            }
        }
    }

    fn stay_resettable(&mut self) {
        self.state.is_https = true;
    }

    async fn absorb(&mut self, patience: Duration) -> io::Error {
        abandoned(patience, || has_hung_up(self.half.as_ref())).await
    }

    async fn gone(&mut self) {
        let _ = self.half.ready(Interest::ERROR).await;
    }
}

struct UnixSink<'a> {
    half: WriteHalf<'a>,
    finished: &'a AtomicBool,
}

impl StreamWriter for UnixSink<'_> {
    async fn send(&mut self, data: Bytes) -> io::Result<()> {
        self.half.write_all(&data).await
    }

    /// Shutting down our reading makes the peer's writes fail, so that can be done before it has its reply.
    async fn send_last(&mut self, data: Bytes, _: impl Fn() -> bool + Send + Sync) -> io::Result<bool> {
        let stream = self.half.as_ref();
        // One byte is the kept one, and no TLS record is that short.
        if recv(stream.as_raw_fd(), &mut [0; 2], MsgFlags::MSG_PEEK) == Ok(2) {
            return self.send(data).await.map(|()| false);
        }
        SockRef::from(stream).shutdown(std::net::Shutdown::Read)?;
        self.send(data).await.map(|()| true)
    }

    async fn finish(&mut self) -> io::Result<()> {
        self.finished.store(true, Ordering::Relaxed);
        self.half.shutdown().await
    }
}

/// A kept byte keeps its whole write counted against the sender's buffer. A write of this size blocks no sender.
const SMALL: usize = 512;
/// A larger one can block a sender that has shrunk its buffer, so after this much silence we stop keeping those.
const LARGE_PATIENCE: Duration = Duration::from_secs(2);

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::*;

    async fn receive_all(ours: &mut UnixConnection) -> Vec<u8> {
        let (mut received, (mut source, _)) = (Vec::new(), ours.split());
        while let Some(data) = source.recv().await.unwrap() {
            received.extend(data);
        }
        received
    }

    #[tokio::test]
    async fn the_peer_can_tell_a_cut_from_a_clean_end() {
        for (finish, expected) in [(true, Ok(5)), (false, Err(io::ErrorKind::ConnectionReset))] {
            let (ours, mut peer) = UnixStream::pair().unwrap();
            let mut ours = UnixConnection::new(ours);
            peer.write_all(b"request").await.unwrap();
            peer.shutdown().await.unwrap();
            assert_eq!(receive_all(&mut ours).await, b"request");
            ours.split().1.send(Bytes::from_static(b"reply")).await.unwrap();
            if finish {
                ours.split().1.finish().await.unwrap();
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
            let both = async { tokio::join!(sending, receive_all(&mut ours)).1 };
            assert!(timeout(LARGE_PATIENCE * 100, both).await.unwrap() == sent);
        }
    }
}
