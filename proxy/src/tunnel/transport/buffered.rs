//! The socket under a tunnel's TLS.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::runtime::Handle;

use crate::io::data_path::MovableSocket;
use crate::io::stream::AdaptiveReader;

/// A TCP socket with a read buffer. rustls reads 4 KiB at a time, and each read would otherwise be a system call.
pub(crate) struct BufferedSocket {
    pub(crate) socket: TcpStream,
    reader: AdaptiveReader,
    unread: Bytes,
}

impl BufferedSocket {
    /// Wraps `socket`. No buffer is allocated until there is data to read.
    pub(crate) fn new(socket: TcpStream) -> Self {
        Self { socket, reader: AdaptiveReader::default(), unread: Bytes::new() }
    }
}

impl MovableSocket for BufferedSocket {
    fn move_to(&mut self, runtime: &Handle) -> io::Result<()> {
        self.socket.move_to(runtime)
    }
}

impl AsyncRead for BufferedSocket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Self { socket, reader, unread } = self.get_mut();
        if unread.is_empty() {
            let (mut read_half, _) = socket.split();
            *unread = ready!(reader.poll_next(&mut read_half, cx))?;
        }
        let length = unread.len().min(buffer.remaining());
        buffer.put_slice(&unread[..length]);
        if length == unread.len() {
            // A `Bytes` that has been advanced to its end would still keep its memory.
            *unread = Bytes::new();
        } else {
            unread.advance(length);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for BufferedSocket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.get_mut().socket).poll_write(cx, data)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match data {
            // `send` takes less time in the kernel than `writev`.
            [only] => self.poll_write(cx, only),
            _ => Pin::new(&mut self.get_mut().socket).poll_write_vectored(cx, data),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.get_mut().socket).poll_shutdown(cx)
    }
}
