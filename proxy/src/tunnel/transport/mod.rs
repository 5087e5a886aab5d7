//! The connection under a tunnel: its settings, and noticing that it has died.

mod buffered;

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use h2::client::SendRequest;
use rustls::ConnectionCommon;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::{Instant, Sleep, sleep};

pub(crate) use self::buffered::BufferedSocket;
use super::MAX_STREAMS;
use crate::io::data_path::move_stream;

pub(crate) const PROBE_INTERVAL: Duration = Duration::from_secs(2);
pub(crate) const READ_TIMEOUT: Duration = Duration::from_secs(7);
/// For all that comes before the first probe.
pub(crate) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(8);

/// Sets what both ends agree on. h2's two builders have the same methods, and no trait for them.
macro_rules! tuned {
    ($builder:expr) => {
        $builder
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(FRAME)
            .max_send_buffer_size(FRAME as usize)
            .max_header_list_size(MAX_HEADER_BYTES)
            .max_concurrent_reset_streams(MAX_RESETS)
            .max_local_error_reset_streams(None)
    };
}

/// What a tunnel runs over: TLS, or memory in tests.
pub(crate) trait TunnelTransport: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin + 'static> TunnelTransport for S {}

/// Readies a connection whose handshake is over for carrying a tunnel on `data_path`.
pub(crate) fn move_to_data_path<Side>(
    buffered: &mut BufferedSocket,
    tls: &mut ConnectionCommon<Side>,
    data_path: &Handle,
) -> io::Result<()> {
    tls.set_buffer_limit(Some(TLS_BUFFER));
    move_stream(&mut buffered.socket, data_path)
}

/// Starts HTTP/2 at the gateway's end.
pub(crate) async fn client_handshake<S: TunnelTransport>(
    stream: S,
) -> io::Result<(SendRequest<Bytes>, h2::client::Connection<ReadTimeout<S>>)> {
    tuned!(h2::client::Builder::new())
        .enable_push(false)
        .handshake(ReadTimeout::new(stream))
        .await
        .map_err(io::Error::other)
}

/// The same at the agent's, for up to `streams` connections. `arrivals` is told of each read.
pub(crate) async fn server_handshake<S: TunnelTransport>(
    stream: S,
    streams: u32,
    arrivals: Arc<Notify>,
) -> io::Result<h2::server::Connection<ReadTimeout<S>, Bytes>> {
    tuned!(h2::server::Builder::new())
        // The gateway keeps to the limit. The slack is for streams that it has closed and we have not yet.
        .max_concurrent_streams(streams * 2 + 1)
        .max_pending_accept_reset_streams(MAX_RESETS)
        .handshake(ReadTimeout { arrivals: Some(arrivals), ..ReadTimeout::new(stream) })
        .await
        .map_err(io::Error::other)
}

/// Keeps all but two frames of the backlog in h2, which takes turns between streams, and not in the kernel, which does
/// not.
pub(crate) fn limit_unsent_bytes(stream: &TcpStream) -> io::Result<()> {
    SockRef::from(stream).set_tcp_notsent_lowat(FRAME * 2)
}

/// Padding that makes a message need a packet of full size.
pub(crate) fn padding(stream: &TcpStream) -> String {
    " ".repeat(SockRef::from(stream).tcp_mss().unwrap_or(0).clamp(1500, 9000) as usize)
}

/// Fails a read after [`READ_TIMEOUT`] without a byte.
///
/// TCP delivers in order, so one lost probe silences all that follows it. And any byte counts, so a tunnel that is only
/// busy is never taken for dead.
pub(crate) struct ReadTimeout<S> {
    stream: S,
    last_read: Instant,
    alarm: Pin<Box<Sleep>>,
    arrivals: Option<Arc<Notify>>,
}

impl<S> ReadTimeout<S> {
    pub(crate) fn new(stream: S) -> Self {
        Self { stream, last_read: Instant::now(), alarm: Box::pin(sleep(READ_TIMEOUT)), arrivals: None }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for ReadTimeout<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if let Poll::Ready(result) = Pin::new(&mut self.stream).poll_read(cx, buffer) {
            self.last_read = Instant::now();
            self.arrivals.iter().for_each(|arrivals| arrivals.notify_waiters());
            return Poll::Ready(result);
        }
        // The timer is moved only when it fires, not on every read.
        loop {
            ready!(self.alarm.as_mut().poll(cx));
            let deadline = self.last_read + READ_TIMEOUT;
            if deadline <= Instant::now() {
                let problem = format!("silent for {READ_TIMEOUT:?}; if the host is up, suspect a firewall or the MTU");
                return Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, problem)));
            }
            self.alarm.as_mut().reset(deadline);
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

const STREAM_WINDOW: u32 = FRAME * 2;
/// More than all the streams can fill, so that stalled ones never hold up another.
const CONNECTION_WINDOW: u32 = STREAM_WINDOW * MAX_STREAMS * 3;
/// Each frame is a system call at both ends, but also the longest that one stream keeps the others waiting.
const FRAME: u32 = 256 << 10;
/// Enough for a frame to leave in one write.
const TLS_BUFFER: usize = FRAME as usize + (16 << 10);
const MAX_HEADER_BYTES: u32 = 4 << 10;
/// h2 takes a burst of resets for an attack. Here it is many callers giving up at once.
const MAX_RESETS: usize = MAX_STREAMS as usize * 16;

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn silence_is_counted_from_the_last_byte() {
        let ((ours, mut peer), start) = (tokio::io::duplex(8), Instant::now());
        let mut ours = ReadTimeout::new(ours);
        let trickling = async {
            for _ in 0..3 {
                sleep(Duration::from_secs(6)).await;
                peer.write_all(b"x").await.unwrap();
            }
        };
        let mut received = Vec::new();
        assert!(tokio::join!(trickling, ours.read_to_end(&mut received)).1.is_err());
        assert_eq!((received.len(), start.elapsed().as_secs()), (3, 25));
    }
}
