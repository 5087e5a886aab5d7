//! One HTTP/2 stream of a tunnel as a [`Stream`]. END_STREAM stands for FIN, and RST_STREAM stands for RST.

use std::future::poll_fn;
use std::io;
use std::mem::take;
use std::sync::Mutex;
use std::task::{Poll, ready};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use h2::{RecvStream, SendStream};
use hookway_base::lock;
use tokio::time::sleep;

use super::budget::{BudgetAccount, StallReservation};
use super::{RESET_GRACE, ResetOutcome, Stream, StreamReader, StreamWriter};

/// One HTTP/2 stream of a tunnel.
pub(crate) struct TunnelStream {
    /// The sending half of the HTTP/2 stream. The reader and the writer both use it, always from one task, so the lock
    /// is never contended.
    send: Mutex<SendStream<Bytes>>,
    incoming: IncomingData,
    /// This stream's reservation in the budget for stalled readers. It is `Some` while the bytes last received are
    /// waiting to be written to the other stream.
    reservation: Option<StallReservation>,
}

impl TunnelStream {
    /// Joins the two halves of an HTTP/2 stream. The data that it holds while it is stalled is charged to `account`.
    pub(crate) fn new(send: SendStream<Bytes>, frames: RecvStream, account: BudgetAccount) -> Self {
        let incoming = IncomingData { frames, backlog: BytesMut::new(), unreleased: 0, end: None, account };
        Self { send: Mutex::new(send), incoming, reservation: None }
    }
}

impl Stream for TunnelStream {
    fn split(&mut self) -> (impl StreamReader, impl StreamWriter) {
        let reader =
            TunnelReader { incoming: &mut self.incoming, reservation: &mut self.reservation, send: &self.send };
        (reader, TunnelWriter { send: &self.send })
    }
}

struct IncomingData {
    frames: RecvStream,
    /// The data that arrived while the other stream was blocked.
    backlog: BytesMut,
    /// The bytes that `recv` last returned. The peer gets flow-control credit for them at the next `recv`.
    unreleased: usize,
    end: Option<StreamEnd>,
    account: BudgetAccount,
}

#[derive(Clone, Copy, PartialEq)]
enum StreamEnd {
    Finished,
    Reset,
}

impl IncomingData {
    /// Returns the next DATA frame that is not empty, or `None` once the stream has finished or has been reset.
    async fn next_frame(&mut self) -> Option<Bytes> {
        while self.end.is_none() {
            match self.frames.data().await {
                Some(Ok(data)) if data.is_empty() => {}
                Some(Ok(data)) => return Some(data),
                Some(Err(_)) => self.end = Some(StreamEnd::Reset),
                None => self.end = Some(StreamEnd::Finished),
            }
        }
        None
    }
}

struct TunnelReader<'a> {
    incoming: &'a mut IncomingData,
    reservation: &'a mut Option<StallReservation>,
    /// After END_STREAM, h2 reports a reset only through the sending half.
    send: &'a Mutex<SendStream<Bytes>>,
}

impl StreamReader for TunnelReader<'_> {
    async fn recv(&mut self) -> io::Result<Option<Bytes>> {
        let incoming = &mut *self.incoming;
        *self.reservation = None;
        // This fails only on a stream that has ended, which the read below reports.
        let _ = incoming.frames.flow_control().release_capacity(take(&mut incoming.unreleased));
        let data = if incoming.backlog.is_empty() {
            incoming.next_frame().await
        } else {
            Some(take(&mut incoming.backlog).freeze())
        };
        incoming.unreleased = data.as_ref().map_or(0, Bytes::len);
        if data.is_none() && incoming.end == Some(StreamEnd::Reset) {
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        Ok(data)
    }

    /// Also moves frames out of h2 as they arrive, because h2 closes the whole tunnel if too many small frames wait in
    /// it. The stream's flow-control window bounds the backlog.
    async fn monitor_while_blocked(&mut self, stall_timeout: Duration) -> io::Error {
        let incoming = &mut *self.incoming;
        let send = self.send;
        let reservation = self.reservation.get_or_insert_with(|| incoming.account.reserve());
        let buffering = async {
            loop {
                reservation.resize(incoming.unreleased + incoming.backlog.len());
                let Some(data) = incoming.next_frame().await else { break };
                incoming.backlog.extend_from_slice(&data);
            }
            if incoming.end == Some(StreamEnd::Reset) {
                sleep(RESET_GRACE).await;
            } else {
                let _ = poll_fn(|cx| lock(send).poll_reset(cx)).await;
                sleep(stall_timeout).await;
            }
        };
        tokio::select! {
            () = buffering => io::ErrorKind::ConnectionReset.into(),
            error = reservation.evicted() => error,
        }
    }

    async fn disconnected(&mut self) {
        let _ = poll_fn(|cx| lock(self.send).poll_reset(cx)).await;
    }
}

struct TunnelWriter<'a> {
    send: &'a Mutex<SendStream<Bytes>>,
}

impl StreamWriter for TunnelWriter<'_> {
    async fn send(&mut self, mut data: Bytes) -> io::Result<()> {
        if data.len() < COPY_BELOW_BYTES {
            data = Bytes::copy_from_slice(&data);
        }
        // h2 would buffer without limit, so each part waits for flow-control credit.
        poll_fn(|cx| {
            let mut stream = lock(self.send);
            while !data.is_empty() {
                stream.reserve_capacity(data.len());
                let credit = match stream.capacity() {
                    0 => ready!(stream.poll_capacity(cx)).and_then(Result::ok).ok_or_else(broken_pipe)?,
                    credit => credit,
                };
                let part = data.split_to(credit.min(data.len()));
                stream.send_data(part, false).map_err(|_| broken_pipe())?;
            }
            Poll::Ready(io::Result::Ok(()))
        })
        .await?;
        tokio::task::coop::consume_budget().await;
        Ok(())
    }

    /// Never finds the client busy, because the client's socket is at the gateway. Only an agent whose gateway is of an
    /// older release calls this.
    async fn send_and_reset(&mut self, data: Bytes, _: impl Fn() -> bool + Send + Sync) -> io::Result<ResetOutcome> {
        self.send(data).await?;
        // The caller's drop sends RST_STREAM, which would discard what h2 has not written yet.
        sleep(Duration::from_millis(1)).await;
        Ok(ResetOutcome::Reset)
    }

    async fn finish(&mut self) -> io::Result<()> {
        lock(self.send).send_data(Bytes::new(), true).map_err(|_| broken_pipe())
    }
}

/// The error for a write to a closed stream. It is not a reset, because only the reader knows if END_STREAM came first.
fn broken_pipe() -> io::Error {
    io::ErrorKind::BrokenPipe.into()
}

/// Less data than this is copied before it is queued, so that a few bytes do not keep a whole read buffer alive.
const COPY_BELOW_BYTES: usize = 1024;
