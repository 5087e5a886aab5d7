//! The connection under a tunnel: its TCP, TLS and HTTP/2 settings, which both ends share.

mod buffered;
mod read_timeout;

use std::io;
use std::ops::DerefMut;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use h2::client::SendRequest;
use rustls::ConnectionCommon;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio::sync::Notify;

pub(crate) use self::buffered::BufferedSocket;
pub(crate) use self::read_timeout::{READ_TIMEOUT, ReadTimeout};
use super::MAX_STREAMS;
use crate::io::data_path::MovableSocket;

/// How often a gateway sends a probe.
pub(crate) const PROBE_INTERVAL: Duration = Duration::from_secs(2);
/// The timeout for the TLS handshake and the verdict, and again for the first probe and its echo.
pub(crate) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(8);

/// Applies the HTTP/2 settings of both ends. It is a macro because h2's two builders share no trait.
macro_rules! with_common_settings {
    ($builder:expr) => {
        $builder
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(MAX_FRAME_BYTES)
            .max_send_buffer_size(MAX_FRAME_BYTES as usize)
            .max_header_list_size(MAX_HEADER_BYTES)
            .max_concurrent_reset_streams(MAX_RESET_STREAMS)
            .max_local_error_reset_streams(None)
    };
}

/// A byte stream that a tunnel can run over. It is TLS, except in tests.
pub(crate) trait TunnelTransport: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin + 'static> TunnelTransport for S {}

/// Prepares the two layers of a connection whose TLS handshake is done to run on a `runtime` of the data path.
pub(crate) fn move_to_data_path<Side>(
    (socket, tls): (&mut impl MovableSocket, &mut impl DerefMut<Target = ConnectionCommon<Side>>),
    runtime: &Handle,
) -> io::Result<()> {
    tls.set_buffer_limit(Some(TLS_BUFFER_BYTES));
    socket.move_to(runtime)
}

/// Starts HTTP/2 at the gateway's end, which is the client.
pub(crate) async fn client_handshake<S: TunnelTransport>(
    stream: S,
) -> io::Result<(SendRequest<Bytes>, h2::client::Connection<ReadTimeout<S>>)> {
    with_common_settings!(h2::client::Builder::new())
        .enable_push(false)
        .handshake(ReadTimeout::new(stream, None))
        .await
        .map_err(io::Error::other)
}

/// Starts HTTP/2 at the agent's end, which is the server, for up to `max_streams` proxied connections.
///
/// The waiters of `on_read` are notified whenever bytes arrive.
pub(crate) async fn server_handshake<S: TunnelTransport>(
    stream: S,
    max_streams: u32,
    on_read: Arc<Notify>,
) -> io::Result<h2::server::Connection<ReadTimeout<S>, Bytes>> {
    with_common_settings!(h2::server::Builder::new())
        // The gateway keeps to the limit. The slack is for streams that it has closed and the agent has not yet.
        .max_concurrent_streams(max_streams * 2 + 1)
        .max_pending_accept_reset_streams(MAX_RESET_STREAMS)
        .handshake(ReadTimeout::new(stream, Some(on_read)))
        .await
        .map_err(io::Error::other)
}

/// Limits the unsent bytes in the kernel to two frames, with `TCP_NOTSENT_LOWAT`.
///
/// The rest of the backlog then waits in h2, which alternates between streams. The kernel's queue does not.
pub(crate) fn limit_unsent_bytes(stream: &TcpStream) -> io::Result<()> {
    SockRef::from(stream).set_tcp_notsent_lowat(MAX_FRAME_BYTES * 2)
}

/// Returns enough padding for a message to need a packet of full size, going by the connection's MSS.
pub(crate) fn padding(stream: &TcpStream) -> String {
    let mss = SockRef::from(stream).tcp_mss().unwrap_or(0);
    " ".repeat(mss.clamp(1500, 9000) as usize)
}

/// The largest HTTP/2 frame. Each frame costs a system call at both ends, but its size is also how long one stream can
/// keep the others waiting.
const MAX_FRAME_BYTES: u32 = 256 << 10;
const STREAM_WINDOW: u32 = MAX_FRAME_BYTES * 2;
/// The HTTP/2 flow-control window of a whole tunnel. It is more than all the streams together can fill, so that stalled
/// streams never hold up another.
const CONNECTION_WINDOW: u32 = STREAM_WINDOW * MAX_STREAMS * 3;
/// The size of rustls's send buffer, which is enough for a whole frame to leave in one write.
const TLS_BUFFER_BYTES: usize = MAX_FRAME_BYTES as usize + (16 << 10);
const MAX_HEADER_BYTES: u32 = 4 << 10;
/// By default h2 takes a burst of RST_STREAM frames for an attack. Here it only means that many clients gave up.
const MAX_RESET_STREAMS: usize = MAX_STREAMS as usize * 16;
