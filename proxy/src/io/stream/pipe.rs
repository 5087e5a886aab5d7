//! Moving bytes from one TCP socket to another inside the kernel, with `splice`.

use std::io::{self, PipeReader, PipeWriter};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::sync::Mutex;

use hookway_base::lock;
use nix::fcntl::{FcntlArg, SpliceFFlags, fcntl, splice};
use nix::libc::POLLRDHUP;
use nix::poll::PollFlags;
use socket2::SockRef;
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::shows;

/// Bytes on their way. A connection has a pipe only for that long, so a few serve them all.
pub(crate) struct Pipe {
    ends: Option<(PipeReader, PipeWriter)>,
    length: usize,
    _place: SemaphorePermit<'static>,
}

impl Pipe {
    /// Waits for the next bytes. `None` leaves them, or the stream's end, to an ordinary read.
    pub(crate) async fn fill(source: &TcpStream) -> io::Result<Option<Self>> {
        let take = || {
            let Some(mut pipe) = Self::borrow() else { return Ok(None) };
            let Some((_, entrance)) = &pipe.ends else { return Ok(None) };
            pipe.length = match pass(source, entrance, CAPACITY) {
                // splice also stops at urgent data, and no event would follow that.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    return SockRef::from(source).peek(&mut [MaybeUninit::uninit()]).map(|_| None);
                }
                passed => passed?,
            };
            Ok((pipe.length > 0).then_some(pipe))
        };
        source.async_io(Interest::READABLE, take).await
    }

    pub(crate) fn len(&self) -> usize {
        self.length
    }

    pub(crate) async fn drain(mut self, sink: &TcpStream) -> io::Result<()> {
        sink.async_io(Interest::WRITABLE, || self.pour(sink)).await
    }

    /// A splice that has moved some bytes returns their count, and drops the error that stopped it. A socket reports a
    /// reset only once, so the broken pipe that comes next must stand for it, before a reader can see a clean end.
    /// That is not so if the peer had already ended its half.
    fn pour(&mut self, sink: &TcpStream) -> io::Result<()> {
        let (at_first, had_ended) = (self.length, shows(sink, PollFlags::from_bits_retain(POLLRDHUP)));
        while let (Some((exit, _)), 1..) = (&self.ends, self.length) {
            self.length -= pass(exit, sink, self.length).map_err(|error| match error.kind() {
                io::ErrorKind::BrokenPipe if self.length < at_first && !had_ended => {
                    io::ErrorKind::ConnectionReset.into()
                }
                _ => error,
            })?;
        }
        Ok(())
    }

    fn borrow() -> Option<Self> {
        let place = PLACES.try_acquire().ok()?;
        let ends = lock(&SPARE).pop().or_else(|| {
            // Past a user's limit on pipes, this one would be too small to be of use.
            io::pipe().ok().filter(|(exit, _)| fcntl(exit, FcntlArg::F_SETPIPE_SZ(CAPACITY as i32)).is_ok())
        });
        ends.is_some().then_some(Self { ends, length: 0, _place: place })
    }
}

impl Drop for Pipe {
    /// One that still holds a connection's bytes is closed, so that they can never reach another.
    fn drop(&mut self) {
        if self.length == 0 {
            lock(&SPARE).extend(self.ends.take());
        }
    }
}

fn pass(from: impl AsFd, to: impl AsFd, most: usize) -> io::Result<usize> {
    Ok(splice(from, None, to, None, most, SpliceFFlags::SPLICE_F_NONBLOCK)?)
}

const CAPACITY: usize = 1 << 20;
/// Past this many, as when their readers have stalled, bytes are copied.
static PLACES: Semaphore = Semaphore::const_new(16);
static SPARE: Mutex<Vec<(PipeReader, PipeWriter)>> = Mutex::new(Vec::new());

#[cfg(test)]
mod tests {
    use std::io::Write;

    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn writing_to_a_peer_that_has_closed_cleanly_is_no_reset() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let sink = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        drop(listener.accept().await.unwrap());
        sink.readable().await.unwrap();

        // A place of its own, since other tests may hold all of the shared ones.
        static PLACE: Semaphore = Semaphore::const_new(1);
        let ((exit, mut entrance), length) = (io::pipe().unwrap(), 256 << 10);
        fcntl(&exit, FcntlArg::F_SETPIPE_SZ(length as i32)).unwrap();
        entrance.write_all(&vec![0; length]).unwrap();
        let pipe = Pipe { ends: Some((exit, entrance)), length, _place: PLACE.try_acquire().unwrap() };
        assert_ne!(pipe.drain(&sink).await.map_err(|error| error.kind()), Err(io::ErrorKind::ConnectionReset));
    }
}
