//! Moving bytes from one TCP socket to another inside the kernel, with `splice`.

use std::io::{self, PipeReader, PipeWriter};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::sync::Mutex;

use hookway_base::lock;
use nix::fcntl::{self, FcntlArg, SpliceFFlags, fcntl};
use nix::libc::POLLRDHUP;
use nix::poll::PollFlags;
use socket2::SockRef;
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::socket::has_event;

/// A kernel pipe that holds bytes on their way from one socket to another.
///
/// A connection borrows a pipe from a pool for only one chunk, so a few pipes serve all connections.
pub(crate) struct Pipe {
    /// The pipe's two ends. This is `None` only after `drop` has returned them to the pool.
    ends: Option<PipeEnds>,
    length: usize,
    _permit: SemaphorePermit<'static>,
}

impl Pipe {
    /// Waits for the next bytes of `socket`, and splices them into a pipe.
    ///
    /// `None` means that an ordinary read must get them, or the EOF.
    pub(crate) async fn fill(socket: &TcpStream) -> io::Result<Option<Self>> {
        socket.async_io(Interest::READABLE, || Self::try_fill(socket)).await
    }

    pub(crate) fn len(&self) -> usize {
        self.length
    }

    /// Splices all of the pipe's bytes to `socket`.
    pub(crate) async fn drain(mut self, socket: &TcpStream) -> io::Result<()> {
        socket.async_io(Interest::WRITABLE, || self.try_drain(socket)).await
    }

    fn try_fill(socket: &TcpStream) -> io::Result<Option<Self>> {
        let Some(mut pipe) = Self::from_pool() else { return Ok(None) };
        let Some(ends) = &pipe.ends else { return Ok(None) };
        match splice(socket, &ends.writer, PIPE_CAPACITY_BYTES) {
            Ok(0) => Ok(None),
            Ok(length) => {
                pipe.length = length;
                Ok(Some(pipe))
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                // `splice` also stops at TCP urgent data, and no readiness event would follow that. So wait only if a
                // peek would block too.
                SockRef::from(socket).peek(&mut [MaybeUninit::uninit()])?;
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    fn try_drain(&mut self, socket: &TcpStream) -> io::Result<()> {
        let Some(ends) = &self.ends else { return Ok(()) };
        let initial_length = self.length;
        let peer_had_sent_fin = has_event(socket, PollFlags::from_bits_retain(POLLRDHUP));
        while self.length > 0 {
            match splice(&ends.reader, socket, self.length) {
                Ok(moved) => self.length -= moved,
                Err(error) => {
                    // A partial splice returns its count and drops the error that stopped it, and a socket reports
                    // ECONNRESET only once. So the EPIPE that comes next must be reported as the reset, before a read
                    // of that socket sees what looks like EOF. After the peer's FIN, EPIPE is genuine.
                    let may_have_lost_reset = self.length < initial_length && !peer_had_sent_fin;
                    if error.kind() == io::ErrorKind::BrokenPipe && may_have_lost_reset {
                        return Err(io::ErrorKind::ConnectionReset.into());
                    }
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    fn from_pool() -> Option<Self> {
        let permit = PIPE_PERMITS.try_acquire().ok()?;
        let ends = lock(&IDLE_PIPES).pop().or_else(PipeEnds::open)?;
        Some(Self { ends: Some(ends), length: 0, _permit: permit })
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        // A pipe that still holds bytes is closed instead, so that they can never reach another connection.
        if self.length == 0
            && let Some(ends) = self.ends.take()
        {
            lock(&IDLE_PIPES).push(ends);
        }
    }
}

struct PipeEnds {
    reader: PipeReader,
    writer: PipeWriter,
}

impl PipeEnds {
    fn open() -> Option<Self> {
        let (reader, writer) = io::pipe().ok()?;
        // This fails past the user's limit on pipe memory, and the pipe would then be too small to be of use.
        fcntl(&reader, FcntlArg::F_SETPIPE_SZ(PIPE_CAPACITY_BYTES as i32)).ok()?;
        Some(Self { reader, writer })
    }
}

fn splice(from: impl AsFd, to: impl AsFd, max_bytes: usize) -> io::Result<usize> {
    Ok(fcntl::splice(from, None, to, None, max_bytes, SpliceFFlags::SPLICE_F_NONBLOCK)?)
}

const PIPE_CAPACITY_BYTES: usize = 1 << 20;
/// Limits the pipes in use. When none is free, as when their receivers have stalled, bytes are copied instead.
static PIPE_PERMITS: Semaphore = Semaphore::const_new(16);
static IDLE_PIPES: Mutex<Vec<PipeEnds>> = Mutex::new(Vec::new());

#[cfg(test)]
mod tests {
    use std::io::Write;

    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn writing_to_a_peer_that_has_sent_fin_is_not_reported_as_a_reset() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let socket = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        drop(listener.accept().await.unwrap());
        socket.readable().await.unwrap();

        // The test has a permit of its own, because other tests may hold all of the shared ones.
        static PERMITS: Semaphore = Semaphore::const_new(1);
        let (reader, mut writer) = io::pipe().unwrap();
        let length = 256 << 10;
        fcntl(&reader, FcntlArg::F_SETPIPE_SZ(length as i32)).unwrap();
        writer.write_all(&vec![0; length]).unwrap();
        let pipe = Pipe { ends: Some(PipeEnds { reader, writer }), length, _permit: PERMITS.try_acquire().unwrap() };
        assert_ne!(pipe.drain(&socket).await.map_err(|error| error.kind()), Err(io::ErrorKind::ConnectionReset));
    }
}
