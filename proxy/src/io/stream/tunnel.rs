//! One HTTP/2 stream of a tunnel. END_STREAM is a half-close, and a reset is a reset.

use std::future::poll_fn;
use std::io;
use std::sync::Mutex;
use std::task::{Poll, ready};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use h2::{RecvStream, SendStream};
use hookway_base::lock;

use super::budget::{BudgetAccount, Stall};
use super::{LAST_WORDS, Stream, StreamReader, StreamWriter};

pub(crate) struct TunnelStream {
    /// Both halves use it, always from one task.
    send: Mutex<SendStream<Bytes>>,
    inbox: Inbox,
    stall: Option<Stall>,
}

struct Inbox {
    frames: RecvStream,
    /// What arrived while the reader was busy.
    backlog: BytesMut,
    /// Bytes handed to the reader. The peer gets credit for them when the reader comes back for more.
    handed_over: usize,
    end: Option<Result<(), io::ErrorKind>>,
    budget: BudgetAccount,
}

impl TunnelStream {
    pub(crate) fn new(send: SendStream<Bytes>, frames: RecvStream, budget: BudgetAccount) -> Self {
        let inbox = Inbox { frames, backlog: BytesMut::new(), handed_over: 0, end: None, budget };
        Self { send: Mutex::new(send), inbox, stall: None }
    }
}

impl Stream for TunnelStream {
    fn split(&mut self) -> (impl StreamReader, impl StreamWriter) {
        (TunnelSource { inbox: &mut self.inbox, stall: &mut self.stall, send: &self.send }, TunnelSink(&self.send))
    }
}

impl Inbox {
    /// `None` once the stream has ended, either way.
    async fn next_frame(&mut self) -> Option<Bytes> {
        while self.end.is_none() {
            match self.frames.data().await {
                Some(Ok(data)) if data.is_empty() => {}
                Some(Ok(data)) => return Some(data),
                Some(Err(_)) => self.end = Some(Err(io::ErrorKind::ConnectionReset)),
                None => self.end = Some(Ok(())),
            }
        }
        None
    }
}

struct TunnelSource<'a> {
    inbox: &'a mut Inbox,
    stall: &'a mut Option<Stall>,
    send: &'a Mutex<SendStream<Bytes>>,
}

impl StreamReader for TunnelSource<'_> {
    async fn recv(&mut self) -> io::Result<Option<Bytes>> {
        let inbox = &mut *self.inbox;
        *self.stall = None;
        // This fails only on a stream that has ended, which the read below reports.
        let _ = inbox.frames.flow_control().release_capacity(std::mem::take(&mut inbox.handed_over));
        let data = if inbox.backlog.is_empty() {
            inbox.next_frame().await
        } else {
            Some(std::mem::take(&mut inbox.backlog).freeze())
        };
        inbox.handed_over = data.as_ref().map_or(0, Bytes::len);
        match inbox.end {
            Some(Err(kind)) if data.is_none() => Err(kind.into()),
            _ => Ok(data),
        }
    }

    /// h2 closes the whole tunnel if too many small frames wait in it, so they are moved out as they come. The
    /// stream's window bounds the backlog.
    async fn absorb(&mut self, patience: Duration) -> io::Error {
        let (inbox, send) = (&mut *self.inbox, self.send);
        let stall = self.stall.get_or_insert_with(|| inbox.budget.stall());
        let absorbing = async {
            loop {
                stall.holds(inbox.handed_over + inbox.backlog.len());
                let Some(data) = inbox.next_frame().await else { break };
                inbox.backlog.extend_from_slice(&data);
            }
            if let Some(Err(_)) = inbox.end {
                return tokio::time::sleep(LAST_WORDS).await;
            }
            let _ = poll_fn(|cx| lock(send).poll_reset(cx)).await;
            tokio::time::sleep(patience).await;
        };
        tokio::select! {
            () = absorbing => io::ErrorKind::ConnectionReset.into(),
            () = stall.evicted() => io::Error::other("it had stalled the longest when --tunnel-buffer ran out"),
        }
    }

    async fn gone(&mut self) {
        let _ = poll_fn(|cx| lock(self.send).poll_reset(cx)).await;
    }
}

struct TunnelSink<'a>(&'a Mutex<SendStream<Bytes>>);

impl StreamWriter for TunnelSink<'_> {
    async fn send(&mut self, mut data: Bytes) -> io::Result<()> {
        // A few bytes must not keep a whole read buffer alive while they queue.
        if data.len() < SMALL {
            data = Bytes::copy_from_slice(&data);
        }
        // h2 would buffer without limit, so each part waits for credit.
        poll_fn(|cx| {
            let mut stream = lock(self.0);
            while !data.is_empty() {
                stream.reserve_capacity(data.len());
                let credit = match stream.capacity() {
                    0 => ready!(stream.poll_capacity(cx)).and_then(Result::ok).ok_or_else(closed)?,
                    credit => credit,
                };
                stream.send_data(data.split_to(credit.min(data.len())), false).map_err(|_| closed())?;
            }
            Poll::Ready(io::Result::Ok(()))
        })
        .await?;
        tokio::task::coop::consume_budget().await;
        Ok(())
    }

    /// Only an agent whose gateway is of an older release ends a connection itself, and it cannot see the client.
    async fn send_last(&mut self, data: Bytes, _: impl Fn() -> bool + Send + Sync) -> io::Result<bool> {
        self.send(data).await?;
        // The reset would discard what h2 has not yet written.
        tokio::time::sleep(Duration::from_millis(1)).await;
        Ok(true)
    }

    async fn finish(&mut self) -> io::Result<()> {
        lock(self.0).send_data(Bytes::new(), true).map_err(|_| closed())
    }
}

/// Not a reset: the source tells whether the peer's own half ended cleanly.
fn closed() -> io::Error {
    io::ErrorKind::BrokenPipe.into()
}

const SMALL: usize = 1024;
