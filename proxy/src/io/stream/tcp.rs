//! A TCP connection as a [`Stream`].

use std::future::poll_fn;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::runtime::Handle;
use tokio::time::sleep;

use super::read_size::AdaptiveReader;
use super::{RESET_GRACE, ResetOutcome, Stream, StreamReader, StreamWriter, socket};
use crate::io::data_path::MovableSocket;

/// A plain TCP connection.
pub(crate) struct TcpConnection {
    stream: TcpStream,
}

impl TcpConnection {
    /// Takes over a connected socket. From now on, dropping it before it has finished sends RST.
    pub(crate) fn new(stream: TcpStream) -> io::Result<Self> {
        socket::configure(&stream)?;
        Ok(Self { stream })
    }
}

impl MovableSocket for TcpConnection {
    fn move_to(&mut self, runtime: &Handle) -> io::Result<()> {
        self.stream.move_to(runtime)
    }
}

impl Stream for TcpConnection {
    fn split(&mut self) -> (impl StreamReader, impl StreamWriter) {
        let (half, writer) = self.stream.split();
        (TcpReader { half, reader: AdaptiveReader::default(), deferred_error: None }, writer)
    }
}

struct TcpReader<'a> {
    half: ReadHalf<'a>,
    reader: AdaptiveReader,
    /// An error that was taken from the socket while it still held data. It is returned in place of EOF.
    deferred_error: Option<io::ErrorKind>,
}

impl StreamReader for TcpReader<'_> {
    async fn recv(&mut self) -> io::Result<Option<Bytes>> {
        let data = poll_fn(|cx| self.reader.poll_next(&mut self.half, cx)).await?;
        if !data.is_empty() {
            return Ok(Some(data));
        }
        match self.deferred_error {
            Some(kind) => Err(kind.into()),
            None => Ok(None),
        }
    }

    async fn monitor_while_blocked(&mut self, stall_timeout: Duration) -> io::Error {
        self.disconnected().await;
        // EPIPE means that the peer's FIN came before its RST, so all that it sent must still be delivered.
        if let Ok(Some(error)) = self.half.as_ref().take_error()
            && error.kind() != io::ErrorKind::BrokenPipe
        {
            self.deferred_error.get_or_insert(error.kind());
        }
        match self.deferred_error {
            Some(kind) => {
                sleep(RESET_GRACE).await;
                kind.into()
            }
            None => socket::wait_until_abandoned(stall_timeout, || true).await,
        }
    }

    async fn disconnected(&mut self) {
        let _ = self.half.ready(Interest::ERROR).await;
    }

    fn socket(&self) -> Option<&TcpStream> {
        Some(self.half.as_ref())
    }
}

impl StreamWriter for WriteHalf<'_> {
    async fn send(&mut self, data: Bytes) -> io::Result<()> {
        self.write_all(&data).await
    }

    async fn send_and_reset(
        &mut self,
        data: Bytes,
        is_idle: impl Fn() -> bool + Send + Sync,
    ) -> io::Result<ResetOutcome> {
        self.write_all(&data).await?;
        socket::reset_once_sent(is_idle, || socket::try_reset(self.as_ref())).await
    }

    async fn finish(&mut self) -> io::Result<()> {
        socket::close_with_fin(self.as_ref())?;
        self.shutdown().await
    }

    fn socket(&self) -> Option<&TcpStream> {
        Some(self.as_ref())
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;
    use tokio::net::TcpListener;

    use super::*;

    async fn pair() -> (TcpConnection, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let peer = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (ours, _) = listener.accept().await.unwrap();
        (TcpConnection::new(ours).unwrap(), peer)
    }

    #[tokio::test]
    async fn the_last_reply_can_be_read_although_the_next_write_fails() {
        let (mut ours, mut peer) = pair().await;
        let (_, mut writer) = ours.split();
        assert_eq!(writer.send_and_reset(Bytes::from_static(b"reply"), || true).await.unwrap(), ResetOutcome::Reset);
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
        ours.stream.readable().await.unwrap();
        let (mut reader, mut writer) = ours.split();
        assert_eq!(writer.send_and_reset(Bytes::new(), || true).await.unwrap(), ResetOutcome::StillInUse);
        assert_eq!(reader.recv().await.unwrap().unwrap(), "request");
    }

    #[tokio::test]
    async fn a_connection_whose_next_request_has_been_passed_on_is_not_reset() {
        let (mut ours, mut peer) = pair().await;
        let (_, mut writer) = ours.split();
        assert_eq!(writer.send_and_reset(Bytes::new(), || false).await.unwrap(), ResetOutcome::StillInUse);
        peer.write_all(b"request").await.unwrap();
    }
}
