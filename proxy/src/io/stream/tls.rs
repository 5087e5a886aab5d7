use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Mutex;
use std::task::{Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use hookway_base::lock;
use socket2::SockRef;
use tokio::io::{AsyncBufRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::server::TlsStream;

use super::{Stream, StreamReader, StreamWriter, abandoned, has_hung_up, tcp};

/// A TLS connection from a client. Only a `close_notify` is a clean end.
pub(crate) struct TlsConnection(Box<Mutex<TlsStream<TcpStream>>>);

impl TlsConnection {
    pub(crate) fn new(stream: TlsStream<TcpStream>) -> io::Result<Self> {
        tcp::prepare(stream.get_ref().0)?;
        Ok(Self(Box::new(Mutex::new(stream))))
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
            let mut stream = lock(&self.0);
            let data = Bytes::copy_from_slice(ready!(Pin::new(&mut *stream).poll_fill_buf(cx))?);
            Pin::new(&mut *stream).consume(data.len());
            Poll::Ready(Ok(Some(data).filter(|data| !data.is_empty())))
        })
        .await
    }

    async fn absorb(&mut self, patience: Duration) -> io::Error {
        abandoned(patience, || has_hung_up(lock(&self.0).get_ref().0)).await
    }

    /// The socket is out of reach inside the TLS stream. The next write, or the half-close limit, notices instead.
    async fn gone(&mut self) {
        std::future::pending().await
    }
}

impl StreamWriter for &TlsConnection {
    async fn send(&mut self, mut data: Bytes) -> io::Result<()> {
        poll_fn(|cx| {
            let mut stream = lock(&self.0);
            while !data.is_empty() {
                data.advance(ready!(Pin::new(&mut *stream).poll_write(cx, &data))?);
            }
            Pin::new(&mut *stream).poll_flush(cx)
        })
        .await
    }

    async fn send_last(&mut self, data: Bytes, is_idle: impl Fn() -> bool + Send + Sync) -> io::Result<bool> {
        self.send(data).await?;
        tcp::reset_once_sent(is_idle, || tcp::try_reset(lock(&self.0).get_ref().0)).await
    }

    async fn finish(&mut self) -> io::Result<()> {
        SockRef::from(lock(&self.0).get_ref().0).set_linger(None)?;
        poll_fn(|cx| Pin::new(&mut *lock(&self.0)).poll_shutdown(cx)).await
    }
}
