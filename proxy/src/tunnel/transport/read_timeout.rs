//! Noticing that the connection under a tunnel has died.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::Notify;
use tokio::time::{Instant, Sleep, sleep};

/// How long a tunnel may receive nothing before it counts as dead.
pub(crate) const READ_TIMEOUT: Duration = Duration::from_secs(7);

/// Wraps a stream so that a read fails after [`READ_TIMEOUT`] without a byte.
///
/// TCP delivers in order, so one lost probe holds up everything behind it, and the timeout is reached. Any byte resets
/// the timeout, so a tunnel that is only busy is never taken for dead.
pub(crate) struct ReadTimeout<S> {
    stream: S,
    last_read: Instant,
    timer: Pin<Box<Sleep>>,
    /// Its waiters are notified at each read.
    on_read: Option<Arc<Notify>>,
}

impl<S> ReadTimeout<S> {
    pub(super) fn new(stream: S, on_read: Option<Arc<Notify>>) -> Self {
        Self { stream, last_read: Instant::now(), timer: Box::pin(sleep(READ_TIMEOUT)), on_read }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for ReadTimeout<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if let Poll::Ready(result) = Pin::new(&mut self.stream).poll_read(cx, buffer) {
            self.last_read = Instant::now();
            if let Some(on_read) = &self.on_read {
                on_read.notify_waiters();
            }
            return Poll::Ready(result);
        }
        // The timer is reset only when it fires, because resetting it at every read would cost more.
        loop {
            ready!(self.timer.as_mut().poll(cx));
            let deadline = self.last_read + READ_TIMEOUT;
            if deadline <= Instant::now() {
                let problem = format!("silent for {READ_TIMEOUT:?}; if the host is up, suspect a firewall or the MTU");
                return Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, problem)));
            }
            self.timer.as_mut().reset(deadline);
        }
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for ReadTimeout<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, data)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_timeout_is_counted_from_the_last_byte() {
        let start = Instant::now();
        let (ours, mut peer) = tokio::io::duplex(8);
        let mut ours = ReadTimeout::new(ours, None);
        let trickling = async {
            for _ in 0..3 {
                sleep(Duration::from_secs(6)).await;
                peer.write_all(b"x").await.unwrap();
            }
        };
        let mut received = Vec::new();
        let ((), read) = tokio::join!(trickling, ours.read_to_end(&mut received));
        assert!(read.is_err());
        assert_eq!(received.len(), 3);
        assert_eq!(start.elapsed().as_secs(), 25);
    }
}
