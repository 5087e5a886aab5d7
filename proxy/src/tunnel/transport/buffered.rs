//! The socket under a tunnel's TLS. rustls asks for 4 KiB at a time, which would be a system call for each.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use crate::io::stream::AdaptiveReader;

pub(crate) struct BufferedSocket {
    pub(crate) socket: TcpStream,
    reader: AdaptiveReader,
    unread: Bytes,
}

impl BufferedSocket {
    pub(crate) fn new(socket: TcpStream) -> Self {
        Self { socket, reader: AdaptiveReader::default(), unread: Bytes::new() }
    }
}

impl AsyncRead for BufferedSocket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Self { socket, reader, unread } = self.get_mut();
        if unread.is_empty() {
            *unread = ready!(reader.poll_next(&mut socket.split().0, cx))?;
        }
        let length = unread.len().min(buffer.remaining());
        buffer.put_slice(&unread[..length]);
        // Even when empty, it would keep its memory.
        if length == unread.len() {
            *unread = Bytes::new()
        } else {
            unread.advance(length)
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for BufferedSocket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.get_mut().socket).poll_write(cx, data)
    }

    /// `send` is a shorter way through the kernel than `writev`.
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match data {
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
