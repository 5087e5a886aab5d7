//! A TLS connection as a [`Stream`].

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Mutex;
use std::task::{Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use hookway_base::lock;
use tokio::io::{AsyncBufRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio_rustls::server::TlsStream;

use super::{ResetOutcome, Stream, StreamReader, StreamWriter, socket};
use crate::io::data_path::MovableSocket;

/// A TLS connection from a client. Only a `close_notify` counts as EOF, and a FIN without one is an error.
pub(crate) struct TlsConnection {
    /// The TLS stream. The reader and the writer both use it, always from one task, so the lock is never contended.
    stream: Box<Mutex<TlsStream<TcpStream>>>,
}

impl TlsConnection {
    /// Takes over a connection whose handshake is done. From now on, dropping it before it has finished sends RST.
    pub(crate) fn new(stream: TlsStream<TcpStream>) -> io::Result<Self> {
        socket::configure(stream.get_ref().0)?;
        Ok(Self { stream: Box::new(Mutex::new(stream)) })
    }

    fn with_socket<T>(&self, action: impl FnOnce(&TcpStream) -> T) -> T {
        action(lock(&self.stream).get_ref().0)
    }
}

impl MovableSocket for TlsConnection {
    fn move_to(&mut self, runtime: &Handle) -> io::Result<()> {
        lock(&self.stream).get_mut().0.move_to(runtime)
    }
}

impl Stream for TlsConnection {
    fn split(&mut self) -> (impl StreamReader, impl StreamWriter) {
        (&*self, &*self)
    }
}

impl StreamReader for &TlsConnection {
    async fn recv(&mut self) -> io::Result<Option<Bytes>> {
        poll_fn(|cx| {
            let mut stream = lock(&self.stream);
            let data = Bytes::copy_from_slice(ready!(Pin::new(&mut *stream).poll_fill_buf(cx))?);
            Pin::new(&mut *stream).consume(data.len());
            Poll::Ready(Ok(if data.is_empty() { None } else { Some(data) }))
        })
        .await
    }

    async fn monitor_while_blocked(&mut self, stall_timeout: Duration) -> io::Error {
        socket::wait_until_abandoned(stall_timeout, || self.with_socket(|tcp| socket::has_hung_up(tcp))).await
    }

    /// Never completes, because the socket cannot be awaited while it is behind the lock. The next write, or the
    /// half-close timeout, notices a disconnection instead.
    async fn disconnected(&mut self) {
        std::future::pending().await
    }
}

impl StreamWriter for &TlsConnection {
    async fn send(&mut self, mut data: Bytes) -> io::Result<()> {
        poll_fn(|cx| {
            let mut stream = lock(&self.stream);
            while !data.is_empty() {
                let written = ready!(Pin::new(&mut *stream).poll_write(cx, &data))?;
                data.advance(written);
            }
            Pin::new(&mut *stream).poll_flush(cx)
        })
        .await
    }

    async fn send_and_reset(
        &mut self,
        data: Bytes,
        is_idle: impl Fn() -> bool + Send + Sync,
    ) -> io::Result<ResetOutcome> {
        self.send(data).await?;
        socket::reset_once_sent(is_idle, || self.with_socket(socket::try_reset)).await
    }

    async fn finish(&mut self) -> io::Result<()> {
        self.with_socket(socket::close_with_fin)?;
        poll_fn(|cx| Pin::new(&mut *lock(&self.stream)).poll_shutdown(cx)).await
    }
}
