//! A dedicated connection: a TLS connection from an agent that has one proxied connection at a time to itself.
//!
//! Its bytes share no queue with the calls in the tunnel, and have no flow control but TCP's, whose windows the kernel
//! fits to the link. Each proxied connection goes through these steps:
//!
//! 1. The gateway sends a request as a message, and the agent replies with one.
//! 2. Both send data, and perhaps a half-close.
//! 3. Both send a close, also after a refusal. Once an end has sent and received that, the next request may follow.

mod channel;
mod frames;
#[cfg(test)]
mod tests;

use std::future::poll_fn;
use std::io;
use std::mem::take;
use std::pin::pin;
use std::sync::Mutex;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use hookway_base::lock;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

pub(crate) use self::channel::DedicatedTransport;
use self::channel::FrameChannel;
use self::frames::{FrameType, MAX_PAYLOAD_BYTES};
use super::budget::{BudgetAccount, StallReservation};
use super::{RESET_GRACE, ResetOutcome, Stream, StreamReader, StreamWriter};

/// One end of a dedicated connection.
pub(crate) struct DedicatedConnection {
    /// The reader, the writer and the keep-alives all use it, always from one task, so the lock is never contended.
    state: Mutex<State>,
    /// Cancelled when the tunnel that this connection belongs to has ended, which ends the connection too.
    tunnel_ended: CancellationToken,
}

struct State {
    channel: FrameChannel,
    has_sent_finish: bool,
}

impl DedicatedConnection {
    pub(crate) fn new(transport: impl DedicatedTransport, tunnel_ended: CancellationToken) -> Self {
        Self {
            state: Mutex::new(State { channel: FrameChannel::new(transport), has_sent_finish: false }),
            tunnel_ended,
        }
    }

    /// Sends the request for a proxied connection, or the reply to one.
    pub(crate) async fn send_message(&self, message: &impl Serialize) -> io::Result<()> {
        self.send_frame(FrameType::Message, serde_json::to_vec(message)?.into()).await
    }

    /// Receives the request for a proxied connection, or the reply to one. It is cancel safe.
    pub(crate) async fn recv_message<T: DeserializeOwned>(&self) -> io::Result<T> {
        let receiving = self.receive_until(|channel| match channel.received.message.take() {
            Some(message) => Some(Some(message)),
            None => channel.has_ended().then_some(None),
        });
        let message = self.tunnel_ended.run_until_cancelled(receiving).await.flatten();
        serde_json::from_slice(&message.ok_or_else(|| io::Error::other("the tunnel broke"))?).map_err(io::Error::other)
    }

    /// Sends bytes of the proxied connection.
    pub(crate) async fn send_data(&self, mut data: Bytes) -> io::Result<()> {
        while !data.is_empty() {
            // Unlike a split, taking it all lets the buffer be freed as soon as it has been encrypted.
            let part = if data.len() > MAX_PAYLOAD_BYTES { data.split_to(MAX_PAYLOAD_BYTES) } else { take(&mut data) };
            self.send_frame(FrameType::Data, part).await?;
        }
        Ok(())
    }

    /// Completes when the peer has given the proxied connection up, unless that is behind much unread data.
    pub(crate) async fn closed_by_peer(&self) {
        self.receive_until(|channel| channel.has_ended().then_some(())).await;
    }

    /// The proxied connection as a [`Stream`]. The data that it holds while it is stalled is charged to `account`.
    pub(crate) fn stream(&self, account: BudgetAccount) -> impl Stream {
        DedicatedStream { connection: self, account }
    }

    /// Runs `copying` while sending keep-alives. It fails if the connection breaks or its tunnel ends.
    pub(crate) async fn keep_alive_during<T>(&self, copying: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        // A stalled reader does not look at the socket, so a failed keep-alive is how it learns of a reset.
        let keeping_alive = async {
            loop {
                sleep(KEEP_ALIVE_INTERVAL).await;
                if self.send_frame(FrameType::KeepAlive, Bytes::new()).await.is_err() {
                    return sleep(RESET_GRACE).await;
                }
            }
        };
        tokio::select! {
            biased;
            result = copying => result,
            _ = self.tunnel_ended.run_until_cancelled(keeping_alive) => Err(io::ErrorKind::ConnectionReset.into()),
        }
    }

    /// Ends the proxied connection. Returns whether the peer has ended it too, so that another can follow.
    ///
    /// After a half-close the peer may still have much to read, and gets `delivery_timeout` for that. Dropping the
    /// socket any sooner would make the peer's next keep-alive cause an RST.
    pub(crate) async fn close(&self, delivery_timeout: Duration) -> bool {
        let limit = if lock(&self.state).has_sent_finish { delivery_timeout } else { RESET_TIMEOUT };
        let sending = self.send_frame(FrameType::Close, Bytes::new());
        let exchange = async { tokio::try_join!(sending, self.discard_until_close()) };
        let exchanged = self.tunnel_ended.run_until_cancelled(timeout(limit, exchange)).await;
        let mut state = lock(&self.state);
        state.has_sent_finish = false;
        state.channel.received = Default::default();
        matches!(exchanged, Some(Ok(Ok(_))))
    }

    /// Whether an unused connection is still open, as far as the kernel has been told.
    pub(crate) fn is_usable(&self) -> bool {
        pin!(self.closed_by_peer()).poll(&mut Context::from_waker(Waker::noop())).is_pending()
    }

    async fn discard_until_close(&self) -> io::Result<()> {
        let mut discarded = 0;
        while discarded <= MAX_DISCARDED_BYTES {
            let next = self.receive_until(|channel| match take(&mut channel.received.data).len() {
                _ if channel.has_ended() => Some(Err(channel.is_broken)),
                0 => None,
                length => Some(Ok(length)),
            });
            match next.await {
                Ok(length) => discarded += length,
                Err(false) => return Ok(()),
                Err(true) => break,
            }
        }
        Err(io::ErrorKind::ConnectionReset.into())
    }

    /// Receives frames until `found` returns something. It is cancel safe.
    async fn receive_until<T>(&self, mut found: impl FnMut(&mut FrameChannel) -> Option<T>) -> T {
        poll_fn(|cx| {
            let channel = &mut lock(&self.state).channel;
            channel.receive(cx);
            found(channel).map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    async fn send_frame(&self, frame_type: FrameType, payload: Bytes) -> io::Result<()> {
        let mut frame = Some((frame_type, payload));
        // The error is not a reset, because only the reader knows whether a half-close came first.
        let sent = poll_fn(|cx| lock(&self.state).channel.poll_send(cx, &mut frame)).await;
        sent.map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

struct DedicatedStream<'a> {
    connection: &'a DedicatedConnection,
    account: BudgetAccount,
}

impl Stream for DedicatedStream<'_> {
    fn split(&mut self) -> (impl StreamReader, impl StreamWriter) {
        let connection = self.connection;
        (DedicatedReader { connection, account: &self.account, reservation: None }, connection)
    }
}

struct DedicatedReader<'a> {
    connection: &'a DedicatedConnection,
    account: &'a BudgetAccount,
    /// It is `Some` while the bytes last received are waiting to be written to the other stream.
    reservation: Option<StallReservation>,
}

impl StreamReader for DedicatedReader<'_> {
    async fn recv(&mut self) -> io::Result<Option<Bytes>> {
        self.reservation = None;
        let receiving = self.connection.receive_until(|channel| {
            if !channel.received.data.is_empty() {
                Some(Ok(Some(take(&mut channel.received.data).freeze())))
            } else if channel.received.is_finished {
                Some(Ok(None))
            } else {
                channel.has_ended().then(|| Err(io::Error::from(io::ErrorKind::ConnectionReset)))
            }
        });
        receiving.await
    }

    async fn monitor_while_blocked(&mut self, _: Duration) -> io::Error {
        let reservation = self.reservation.get_or_insert_with(|| self.account.reserve());
        reservation.resize(STALLED_BYTES);
        reservation.evicted().await
    }

    async fn disconnected(&mut self) {
        self.connection.closed_by_peer().await;
    }
}

impl StreamWriter for &DedicatedConnection {
    async fn send(&mut self, data: Bytes) -> io::Result<()> {
        self.send_data(data).await
    }

    /// Never finds the client busy, because the client's socket is at the gateway.
    async fn send_and_reset(&mut self, data: Bytes, _: impl Fn() -> bool + Send + Sync) -> io::Result<ResetOutcome> {
        self.send_data(data).await.map(|()| ResetOutcome::Reset)
    }

    async fn finish(&mut self) -> io::Result<()> {
        lock(&self.state).has_sent_finish = true;
        self.send_frame(FrameType::Finish, Bytes::new()).await
    }
}

/// What a stalled connection can hold: one frame that is being written, and one in the socket's read buffer.
const STALLED_BYTES: usize = 2 * MAX_PAYLOAD_BYTES;
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(2);
/// How long the peer has to answer a reset. After that, the socket's own RST tells it.
const RESET_TIMEOUT: Duration = Duration::from_secs(1);
/// The most data that is read to get to the peer's close. A new connection costs less than reading more.
const MAX_DISCARDED_BYTES: usize = 1 << 20;
