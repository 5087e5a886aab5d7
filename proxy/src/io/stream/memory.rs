//! A stream in memory, for tests that run on a paused clock.

use std::io;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf};

use super::{Stream, StreamReader, StreamWriter};

pub(crate) struct InMemory(ReadHalf<DuplexStream>, WriteHalf<DuplexStream>);

/// Our end of a connection, and the peer's.
pub(crate) fn in_memory() -> (InMemory, DuplexStream) {
    let (ours, peer) = tokio::io::duplex(64 << 10);
    let (reading, writing) = tokio::io::split(ours);
    (InMemory(reading, writing), peer)
}

impl Stream for InMemory {
    fn split(&mut self) -> (impl StreamReader, impl StreamWriter) {
        (&mut self.0, &mut self.1)
    }
}

impl StreamReader for &mut ReadHalf<DuplexStream> {
    async fn recv(&mut self) -> io::Result<Option<Bytes>> {
        let mut buffer = BytesMut::with_capacity(16 << 10);
        let length = self.read_buf(&mut buffer).await?;
        Ok((length > 0).then(|| buffer.freeze()))
    }

    async fn absorb(&mut self, _: Duration) -> io::Error {
        std::future::pending().await
    }

    async fn gone(&mut self) {
        std::future::pending().await
    }
}

impl StreamWriter for &mut WriteHalf<DuplexStream> {
    async fn send(&mut self, data: Bytes) -> io::Result<()> {
        self.write_all(&data).await
    }

    async fn send_last(&mut self, data: Bytes, _: impl Fn() -> bool + Send + Sync) -> io::Result<bool> {
        self.write_all(&data).await.map(|()| true)
    }

    async fn finish(&mut self) -> io::Result<()> {
        self.shutdown().await
    }
}
