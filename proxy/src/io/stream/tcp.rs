use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use nix::poll::PollFlags;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::time::{Instant, sleep};

use super::{LAST_WORDS, ReadSize, Stream, StreamReader, StreamWriter, abandoned, shows};

pub(crate) struct TcpConnection(TcpStream);

impl TcpConnection {
    pub(crate) fn new(stream: TcpStream) -> io::Result<Self> {
        prepare(&stream).map(|()| Self(stream))
    }
}

/// Makes a close reset the connection, and a silent peer end it.
pub(super) fn prepare(stream: &TcpStream) -> io::Result<()> {
    let socket = SockRef::from(stream);
    socket.set_linger(Some(Duration::ZERO))?;
    socket.set_tcp_keepalive(&KEEPALIVE)
}

impl Stream for TcpConnection {
    fn split(&mut self) -> (impl StreamReader, impl StreamWriter) {
        let (half, sink) = self.0.split();
        (TcpSource { half, reader: AdaptiveReader::default(), failure: None }, sink)
    }
}

/// Reads into buffers that fit the flow, and holds none while it waits.
pub(crate) struct AdaptiveReader(ReadSize);

impl Default for AdaptiveReader {
    fn default() -> Self {
        Self(ReadSize::SMALLEST)
    }
}

impl AdaptiveReader {
    /// Empty at the end. Unlike `try_read`, this takes a short read to mean that the socket is empty, and so saves one.
    pub(crate) fn poll_next(&mut self, half: &mut ReadHalf<'_>, cx: &mut Context<'_>) -> Poll<io::Result<Bytes>> {
        ready!(half.as_ref().poll_read_ready(cx))?;
        let mut buffer = BytesMut::with_capacity(self.0.0);
        self.0 = self.0.after_reading(ready!(pin!(half.read_buf(&mut buffer)).poll(cx))?);
        Poll::Ready(Ok(buffer.freeze()))
    }
}

struct TcpSource<'a> {
    half: ReadHalf<'a>,
    reader: AdaptiveReader,
    /// A failure that was taken from the socket while it still held data.
    failure: Option<io::ErrorKind>,
}

impl StreamReader for TcpSource<'_> {
    async fn recv(&mut self) -> io::Result<Option<Bytes>> {
        match poll_fn(|cx| self.reader.poll_next(&mut self.half, cx)).await? {
            data if data.is_empty() => self.failure.map_or(Ok(None), |kind| Err(kind.into())),
            data => Ok(Some(data)),
        }
    }

    fn socket(&self) -> Option<&TcpStream> {
        Some(self.half.as_ref())
    }

    async fn absorb(&mut self, patience: Duration) -> io::Error {
        self.gone().await;
        // A broken pipe comes after a clean end, and all that came before it is still to be delivered.
        let taken = self.half.as_ref().take_error().ok().flatten().map(|error| error.kind());
        self.failure = self.failure.or(taken.filter(|kind| *kind != io::ErrorKind::BrokenPipe));
        let Some(kind) = self.failure else { return abandoned(patience, || true).await };
        sleep(LAST_WORDS).await;
        kind.into()
    }

    async fn gone(&mut self) {
        let _ = self.half.ready(Interest::ERROR).await;
    }
}

impl StreamWriter for WriteHalf<'_> {
    async fn send(&mut self, data: Bytes) -> io::Result<()> {
        self.write_all(&data).await
    }

    async fn send_last(&mut self, data: Bytes, is_idle: impl Fn() -> bool + Send + Sync) -> io::Result<bool> {
        self.write_all(&data).await?;
        reset_once_sent(is_idle, || try_reset(self.as_ref())).await
    }

    fn socket(&self) -> Option<&TcpStream> {
        Some(self.as_ref())
    }

    async fn finish(&mut self) -> io::Result<()> {
        SockRef::from(self.as_ref()).set_linger(None)?;
        self.shutdown().await
    }
}

/// Repeats a [`try_reset`] until it has an answer. A peer that does not read its reply keeps its connection.
pub(super) async fn reset_once_sent(
    is_idle: impl Fn() -> bool,
    try_reset: impl Fn() -> Poll<io::Result<bool>>,
) -> io::Result<bool> {
    let deadline = Instant::now() + LAST_WORDS;
    while is_idle() && Instant::now() < deadline {
        if let Poll::Ready(result) = try_reset() {
            return result;
        }
        sleep(Duration::from_millis(1)).await;
    }
    Ok(false)
}

/// Sends RST, unless the peer has written bytes that are still unread. It is pending while the RST would discard bytes
/// of ours that have not been sent.
///
/// Go's client retries a request only after RST. After FIN it can fail one with "server closed idle connection".
pub(super) fn try_reset(stream: &TcpStream) -> Poll<io::Result<bool>> {
    let socket = SockRef::from(stream);
    // With this mark, a socket is writable only when nothing waits to be sent.
    socket.set_tcp_notsent_lowat(1)?;
    if !shows(stream, PollFlags::POLLOUT) {
        return Poll::Pending;
    }
    if shows(stream, PollFlags::POLLIN) {
        return Poll::Ready(Ok(false));
    }
    // Unlike a close, this needs no ownership of the socket, so nothing comes between the check and the RST.
    rustix::net::connect_unspec(stream).map_err(io::Error::from)?;
    Poll::Ready(Ok(true))
}

/// Finds a silent peer within a minute. The probes also keep conntrack from forgetting a half-closed flow, which it
/// does after 60 s, and a captured flow cannot outlive its entry.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(10)).with_interval(Duration::from_secs(10)).with_retries(5);

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    async fn pair() -> (TcpConnection, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let peer = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        (TcpConnection::new(listener.accept().await.unwrap().0).unwrap(), peer)
    }

    #[tokio::test]
    async fn the_last_reply_can_be_read_although_the_next_write_fails() {
        let (mut ours, mut peer) = pair().await;
        assert!(ours.split().1.send_last(Bytes::from_static(b"reply"), || true).await.unwrap());
        peer.ready(Interest::ERROR).await.unwrap();
        let mut reply = [0; 5];
        peer.read_exact(&mut reply).await.unwrap();
        assert_eq!(&reply, b"reply");
        assert_eq!(peer.write(b"request").await.unwrap_err().kind(), io::ErrorKind::ConnectionReset);
    }

    #[tokio::test]
    async fn a_connection_whose_next_request_is_unread_is_not_reset() {
        let (mut ours, mut peer) = pair().await;
        peer.write_all(b"request").await.unwrap();
        ours.0.readable().await.unwrap();
        let (mut source, mut sink) = ours.split();
        assert!(!sink.send_last(Bytes::new(), || true).await.unwrap());
        assert_eq!(source.recv().await.unwrap().unwrap(), "request");
    }

    #[tokio::test]
    async fn a_connection_whose_next_request_has_been_passed_on_is_not_reset() {
        let (mut ours, mut peer) = pair().await;
        assert!(!ours.split().1.send_last(Bytes::new(), || false).await.unwrap());
        peer.write_all(b"request").await.unwrap();
    }
}
