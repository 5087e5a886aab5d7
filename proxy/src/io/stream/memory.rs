//! A stream in memory, for tests that run on a paused clock.

use std::io;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf};
use tokio::runtime::Handle;

use super::{ResetOutcome, Stream, StreamReader, StreamWriter};
use crate::io::data_path::MovableSocket;

/// Makes a connection, and returns the proxy's end of it and the peer's end.
pub(crate) fn in_memory() -> (MemoryStream, DuplexStream) {
    let (ours, peer) = tokio::io::duplex(64 << 10);
    let (reader, writer) = tokio::io::split(ours);
    (MemoryStream { reader, writer }, peer)
}

/// The proxy's end of a connection from [`in_memory`].
pub(crate) struct MemoryStream {
    reader: ReadHalf<DuplexStream>,
    writer: WriteHalf<DuplexStream>,
}

impl MovableSocket for MemoryStream {
    fn move_to(&mut self, _: &Handle) -> io::Result<()> {
        Ok(())
    }
}

impl Stream for MemoryStream {
    fn split(&mut self) -> (impl StreamReader, impl StreamWriter) {
        (&mut self.reader, &mut self.writer)
    }
}

impl StreamReader for &mut ReadHalf<DuplexStream> {
    async fn recv(&mut self) -> io::Result<Option<Bytes>> {
        let mut buffer = BytesMut::with_capacity(16 << 10);
        match self.read_buf(&mut buffer).await? {
            0 => Ok(None),
            _ => Ok(Some(buffer.freeze())),
        }
    }

    async fn monitor_while_blocked(&mut self, _: Duration) -> io::Error {
        std::future::pending().await
    }

    async fn disconnected(&mut self) {
        std::future::pending().await
    }
}

impl StreamWriter for &mut WriteHalf<DuplexStream> {
    async fn send(&mut self, data: Bytes) -> io::Result<()> {
        self.write_all(&data).await
    }

    async fn send_and_reset(&mut self, data: Bytes, _: impl Fn() -> bool + Send + Sync) -> io::Result<ResetOutcome> {
        self.write_all(&data).await?;
        Ok(ResetOutcome::Reset)
    }

    async fn finish(&mut self) -> io::Result<()> {
        self.shutdown().await
    }
}
