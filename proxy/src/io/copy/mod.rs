//! Passing bytes both ways, and with them how each half ended.

mod between_calls;
mod calls;
#[cfg(test)]
mod tests;

use std::io;
use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{Either, select};
use hookway_base::lock;
use tokio::net::TcpStream;
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};

pub(crate) use self::between_calls::CloseSignals;
use self::calls::CallTracker;
pub(crate) use self::calls::Urgency;
#[cfg(test)]
pub(crate) use self::calls::client_hello;
use crate::io::access_log::{ByteCounter, Traffic};
use crate::io::stream::{Pipe, Stream, StreamReader, StreamWriter};

/// How one connection is carried.
pub(crate) struct Copier<'a> {
    pub(crate) traffic: &'a Traffic,
    /// A half-closed connection is ended once nothing has moved for this long.
    pub(crate) half_close_timeout: Duration,
    pub(crate) close_signals: CloseSignals<'a>,
}

/// How a connection ended, if it did not break.
#[derive(Debug, PartialEq)]
pub(crate) enum CopyOutcome {
    /// Both peers closed it.
    Closed,
    /// One of the [`CloseSignals`] asked for its end.
    ClosedBetweenCalls,
}

impl Copier<'_> {
    /// Runs until both halves have ended. After an error, dropping the streams resets whichever was cut short.
    ///
    /// `first` is what has already been read from the client.
    pub(crate) async fn run(
        &self,
        client: &mut impl Stream,
        first: Option<Bytes>,
        backend: &mut impl Stream,
    ) -> io::Result<CopyOutcome> {
        let ((mut from_client, to_client), (mut from_backend, to_backend)) = (client.split(), backend.split());
        let calls = Mutex::default();
        let up = Half::new(Sender::Client, self, &calls);
        let down = Half::new(Sender::Backend, self, &calls);
        let result = {
            let upward = pin!(forward_requests(&mut from_client, first, to_backend, &up));
            let downward = pin!(forward_replies(&mut from_backend, to_client, &down, self.close_signals));
            match select(upward, downward).await {
                Either::Left((first, rest)) => {
                    let limit = if up.calls().is_https() { DEPARTED_CLIENT_TIMEOUT } else { self.half_close_timeout };
                    wind_down(first?, rest, &down, limit.min(self.half_close_timeout)).await
                }
                Either::Right((first, rest)) => wind_down(first?, rest, &up, self.half_close_timeout).await,
            }
        };
        // A peer that was sent everything may still be writing. Closing on unread data would reset it, and lose
        // the rest.
        match (up.finished.load(Relaxed), down.finished.load(Relaxed)) {
            _ if matches!(result, Ok(CopyOutcome::ClosedBetweenCalls)) => {}
            (false, true) => discard(from_client).await,
            (true, false) => discard(from_backend).await,
            _ => {}
        }
        result
    }
}

/// One direction of a connection.
struct Half<'a> {
    sender: Sender,
    traffic: &'a Traffic,
    calls: &'a Mutex<CallTracker>,
    /// How long a stalled reader is waited for once the sender has left.
    patience: Duration,
    finished: AtomicBool,
    /// A socket reports its failure once. If a write was told, the reader sees what looks like a clean end.
    source_was_reset: AtomicBool,
}

#[derive(Clone, Copy)]
enum Sender {
    Client,
    Backend,
}

impl<'a> Half<'a> {
    fn new(sender: Sender, relay: &Copier<'a>, calls: &'a Mutex<CallTracker>) -> Self {
        Self {
            sender,
            traffic: relay.traffic,
            calls,
            patience: relay.half_close_timeout,
            finished: false.into(),
            source_was_reset: false.into(),
        }
    }

    fn meter(&self) -> &ByteCounter {
        match self.sender {
            Sender::Client => &self.traffic.sent,
            Sender::Backend => &self.traffic.received,
        }
    }

    fn calls(&self) -> MutexGuard<'_, CallTracker> {
        lock(self.calls)
    }

    /// Records that bytes have been read. `data` is empty for bytes that were spliced.
    fn note(&self, data: &[u8]) {
        match self.sender {
            Sender::Client => self.calls().client_sent(data),
            Sender::Backend => self.calls().backend_sent(),
        }
    }
}

/// Why copying stopped, if its source did not fail.
enum Copied {
    SourceEnded,
    SinkFailed(io::Error),
    Interrupted(Urgency),
    ClosedBetweenCalls,
}

/// A half that has stopped without its source failing.
struct Stopped<'a, S> {
    source: &'a mut S,
    /// An error is the sink's.
    result: io::Result<CopyOutcome>,
}

async fn forward_requests<'a, S: StreamReader>(
    source: &'a mut S,
    first: Option<Bytes>,
    mut sink: impl StreamWriter,
    half: &Half<'_>,
) -> io::Result<Stopped<'a, S>> {
    let first = match first {
        Some(first) => Some(first),
        None => source.recv().await?,
    };
    let Some(first) = first else { return conclude(Copied::SourceEnded, source, sink, half).await };
    half.note(&first);
    if half.calls().is_https() {
        source.stay_resettable();
    }
    half.meter().add(first.len());
    let copied = match deliver(source, sink.send(first), half.patience).await? {
        Ok(()) => copy(source, &mut sink, half, std::future::pending()).await?,
        Err(error) => Copied::SinkFailed(error),
    };
    conclude(copied, source, sink, half).await
}

async fn forward_replies<'a, S: StreamReader>(
    source: &'a mut S,
    mut sink: impl StreamWriter,
    half: &Half<'_>,
    close_signals: CloseSignals<'_>,
) -> io::Result<Stopped<'a, S>> {
    let mut urgency = Urgency::None;
    loop {
        let interrupt = close_signals.above(urgency);
        let copied = if half.calls().can_end(urgency) {
            // Boxed, so that a connection does not carry this memory all its life.
            Box::pin(between_calls::copy_until_pause(source, &mut sink, half, urgency, interrupt)).await?
        } else {
            copy(source, &mut sink, half, Box::pin(interrupt)).await?
        };
        match copied {
            Copied::Interrupted(asked) => urgency = asked,
            copied => return conclude(copied, source, sink, half).await,
        }
    }
}

/// Copies until the source ends or the sink fails. `interrupt` is heeded only where no byte would be lost.
async fn copy(
    source: &mut impl StreamReader,
    sink: &mut impl StreamWriter,
    half: &Half<'_>,
    mut interrupt: impl Future<Output = Urgency> + Unpin,
) -> io::Result<Copied> {
    let mut length = 0;
    let mut turn = 0;
    loop {
        let splice_to = sink.socket().filter(|_| length >= BULK);
        let chunk = tokio::select! {
            biased;
            chunk = read(source, splice_to) => chunk?,
            urgency = &mut interrupt => return Ok(Copied::Interrupted(urgency)),
        };
        let sent = match chunk {
            None => return Ok(Copied::SourceEnded),
            Some(Chunk::Spliced(pipe)) => {
                length = pipe.len();
                half.note(&[]);
                let Some(to) = splice_to else { unreachable!("bytes are spliced only towards a socket") };
                deliver(source, pipe.drain(to), half.patience).await?
            }
            Some(Chunk::Copied(data)) => {
                length = data.len();
                half.note(&data);
                deliver(source, sink.send(data), half.patience).await?
            }
        };
        if let Err(error) = sent {
            return Ok(Copied::SinkFailed(error));
        }
        half.meter().add(length);
        turn += length;
        if turn >= TURN {
            turn = 0;
            yield_now().await;
        }
    }
}

enum Chunk {
    Spliced(Pipe),
    Copied(Bytes),
}

/// The next bytes, in a pipe if they are on their way to `splice_to` and can be spliced. Cancelling it loses nothing.
async fn read(source: &mut impl StreamReader, splice_to: Option<&TcpStream>) -> io::Result<Option<Chunk>> {
    if let (Some(from), Some(_)) = (source.socket(), splice_to)
        && let Some(pipe) = Pipe::fill(from).await?
    {
        return Ok(Some(Chunk::Spliced(pipe)));
    }
    Ok(source.recv().await?.map(Chunk::Copied))
}

/// Passes the source's end on to the sink.
async fn conclude<'a, S: StreamReader>(
    copied: Copied,
    source: &'a mut S,
    mut sink: impl StreamWriter,
    half: &Half<'_>,
) -> io::Result<Stopped<'a, S>> {
    let result = match copied {
        Copied::SinkFailed(error) => Err(error),
        Copied::ClosedBetweenCalls => Ok(CopyOutcome::ClosedBetweenCalls),
        _ if half.source_was_reset.load(Relaxed) => return Err(io::ErrorKind::ConnectionReset.into()),
        Copied::SourceEnded | Copied::Interrupted(_) => {
            let finished = sink.finish().await;
            half.finished.store(finished.is_ok(), Relaxed);
            finished.map(|()| CopyOutcome::Closed)
        }
    };
    Ok(Stopped { source, result })
}

/// The outer error is the source's.
async fn deliver<T>(
    source: &mut impl StreamReader,
    sending: impl Future<Output = io::Result<T>>,
    patience: Duration,
) -> io::Result<io::Result<T>> {
    tokio::select! {
        biased;
        sent = sending => Ok(sent),
        error = source.absorb(patience) => Err(error),
    }
}

/// Lets the `rest` run on: even a peer that takes no more may have last words, such as an HTTP error.
async fn wind_down<'a, S: StreamReader + 'a>(
    first: Stopped<'_, impl StreamReader>,
    rest: impl Future<Output = io::Result<Stopped<'a, S>>>,
    rest_half: &Half<'_>,
    half_close_timeout: Duration,
) -> io::Result<CopyOutcome> {
    if matches!(first.result, Ok(CopyOutcome::ClosedBetweenCalls)) {
        return first.result;
    }
    // A broken pipe follows the peer's own clean close. Anything else, a time-out too, cut it short.
    let is_reset = |error: &io::Error| !matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::NotConnected);
    rest_half.source_was_reset.store(first.result.as_ref().is_err_and(is_reset), Relaxed);
    let last = tokio::select! {
        biased;
        last = rest => last?.result,
        () = first.source.gone() => Err(io::ErrorKind::ConnectionReset.into()),
        () = idle(rest_half, half_close_timeout) => {
            Err(io::Error::new(io::ErrorKind::TimedOut, "half-closed and idle"))
        }
    };
    first.result.and(last)
}

/// Completes once `half` has been still for `limit`, or up to a quarter longer.
async fn idle(half: &Half<'_>, limit: Duration) {
    let mut still_quarters = 0;
    while still_quarters < 4 {
        let before = half.meter().bytes();
        sleep(limit / 4).await;
        still_quarters = if half.meter().bytes() == before { still_quarters + 1 } else { 0 };
    }
}

async fn discard(mut source: impl StreamReader) {
    let reading = async {
        let mut discarded = 0;
        while let Ok(Some(data)) = source.recv().await {
            discarded += data.len();
            if discarded > MOST_DISCARDED {
                return std::future::pending().await;
            }
            yield_now().await;
        }
    };
    let _ = timeout(LINGER, reading).await;
}

/// How long a silent backend is waited for after an HTTPS client's FIN. A webhook that has hung never closes its half.
const DEPARTED_CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
/// After this much in one read, the next bytes are spliced. Fewer are quicker to copy.
const BULK: usize = 16 << 10;
/// After this much, other connections have their turn. Tokio's own budget counts reads, and so allows megabytes.
const TURN: usize = 256 << 10;
/// A download that its client has left would otherwise cost a core for all of the linger.
const MOST_DISCARDED: usize = 8 << 20;
const LINGER: Duration = Duration::from_millis(500);
