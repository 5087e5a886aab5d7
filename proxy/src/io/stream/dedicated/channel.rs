//! Sending and receiving the frames of a dedicated connection. Every method is cancel safe.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::buf::Chain;
use bytes::{Buf, Bytes};
use tokio::io::{AsyncBufRead, AsyncWrite};

use super::frames::{FrameDecoder, FrameType};

/// A byte stream that a dedicated connection can run over. It is TLS, except in tests.
pub(crate) trait DedicatedTransport: AsyncBufRead + AsyncWrite + Send + Unpin + 'static {}

impl<S: AsyncBufRead + AsyncWrite + Send + Unpin + 'static> DedicatedTransport for S {}

/// A transport, with the frames that are on their way in and out.
pub(super) struct FrameChannel {
    transport: Box<dyn DedicatedTransport>,
    pub(super) received: FrameDecoder,
    /// Whether a read has failed, or the peer has broken the protocol. What came before that is still in `received`.
    pub(super) is_broken: bool,
    /// The rest of the frame that is being sent.
    unsent: Option<Chain<io::Cursor<[u8; 4]>, Bytes>>,
}

impl FrameChannel {
    pub(super) fn new(transport: impl DedicatedTransport) -> Self {
        Self { transport: Box::new(transport), received: FrameDecoder::default(), is_broken: false, unsent: None }
    }

    /// Whether the peer will send nothing more for the current proxied connection.
    pub(super) fn has_ended(&self) -> bool {
        self.received.is_closed || self.is_broken
    }

    /// Decodes what has arrived. It registers the waker, unless the peer has ended or `received` is full.
    pub(super) fn receive(&mut self, cx: &mut Context<'_>) {
        while !self.has_ended() && !self.received.is_full() {
            let Poll::Ready(filled) = Pin::new(&mut self.transport).poll_fill_buf(cx) else { return };
            match filled.and_then(|bytes| self.received.feed(bytes)) {
                Ok(0) | Err(_) => self.is_broken = true,
                Ok(length) => Pin::new(&mut self.transport).consume(length),
            }
        }
    }

    /// Takes `frame` once the one before it is out, and completes when the socket has all of it.
    pub(super) fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        frame: &mut Option<(FrameType, Bytes)>,
    ) -> Poll<io::Result<()>> {
        ready!(self.poll_flush(cx))?;
        let Some((frame_type, payload)) = frame.take() else { return Poll::Ready(Ok(())) };
        self.unsent = Some(io::Cursor::new(frame_type.header(payload.len())).chain(payload));
        self.poll_flush(cx)
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Some(unsent) = &mut self.unsent else { return Poll::Ready(Ok(())) };
        while unsent.has_remaining() {
            let parts = [IoSlice::new(unsent.first_ref().chunk()), IoSlice::new(unsent.last_ref())];
            match ready!(Pin::new(&mut self.transport).poll_write_vectored(cx, &parts))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                length => unsent.advance(length),
            }
        }
        // TLS now has its own copy, and may be unable to send it for a long time.
        *unsent.last_mut() = Bytes::new();
        ready!(Pin::new(&mut self.transport).poll_flush(cx))?;
        self.unsent = None;
        Poll::Ready(Ok(()))
    }
}
