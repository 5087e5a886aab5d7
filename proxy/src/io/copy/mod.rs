//! Copying a connection's bytes in both directions, and passing on how each direction ends: FIN as FIN, RST as RST.
//!
//! Each direction runs the loop in [`bulk`]. When one of the [`CloseSignals`] asks for the connection to be closed, the
//! replies switch to the loop in [`between_calls`], which uses [`calls`] to find a moment at which that fails no call.

mod between_calls;
mod bulk;
mod calls;
mod direction;
mod signals;
#[cfg(test)]
mod tests;

use std::future::pending;
use std::io;
use std::pin::pin;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{Either, select};
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};

pub(crate) use self::calls::MAX_RETRIED_REQUEST_BYTES;
#[cfg(test)]
pub(crate) use self::calls::client_hello;
use self::direction::{Direction, LoopExit};
pub(crate) use self::direction::{Side, TrafficObserver};
pub(crate) use self::signals::{CloseSignals, Movable, Progress, Urgency};
use super::access_log::{ByteCounter, Traffic};
use super::stream::{Stream, StreamReader, StreamWriter};

/// Copies the bytes of one connection.
pub(crate) struct Copier<'a> {
    pub(crate) traffic: &'a Traffic,
    /// A half-closed connection is reset once it has been idle for this long.
    pub(crate) half_close_timeout: Duration,
    pub(crate) close_signals: CloseSignals<'a>,
    pub(crate) observer: Option<&'a dyn TrafficObserver>,
}

/// What has become of the client's first bytes before the copying starts.
pub(crate) enum FirstBytes {
    Unread,
    /// They have been read from the client, and have yet to be sent.
    Read(Bytes),
    /// They have been read, and have already been sent upstream.
    Sent(Bytes),
}

/// How a connection ended, if it did not break.
#[derive(Debug, PartialEq)]
pub(crate) enum CopyOutcome {
    /// Both peers closed it.
    Closed,
    /// It was closed because one of the [`CloseSignals`] asked for that.
    ClosedBetweenCalls,
}

impl Copier<'_> {
    /// Copies until both directions have ended.
    ///
    /// After an error, dropping the streams resets each one that has not been sent FIN.
    pub(crate) async fn run(
        &self,
        client: &mut impl Stream,
        first: FirstBytes,
        upstream: &mut impl Stream,
    ) -> io::Result<CopyOutcome> {
        let (mut from_client, to_client) = client.split();
        let (mut from_upstream, to_upstream) = upstream.split();
        let calls = Mutex::default();
        let requests = Direction::new(Side::Client, &self.traffic.sent, &calls, self.observer, self.half_close_timeout);
        let replies =
            Direction::new(Side::Upstream, &self.traffic.received, &calls, self.observer, self.half_close_timeout);
        let result = {
            let copying_requests = pin!(copy_requests(&mut from_client, first, to_upstream, &requests));
            let copying_replies = pin!(copy_replies(&mut from_upstream, to_client, &replies, self.close_signals));
            match select(copying_requests, copying_replies).await {
                Either::Left((ended, copying_replies)) => {
                    requests.record_end(ended.as_ref().is_ok_and(|ended| ended.result.is_err()));
                    let idle_timeout = if requests.calls().is_https() {
                        self.half_close_timeout.min(DEPARTED_CLIENT_TIMEOUT)
                    } else {
                        self.half_close_timeout
                    };
                    finish_half_closed(ended?, copying_replies, &replies, idle_timeout).await
                }
                Either::Right((ended, copying_requests)) => {
                    replies.record_end(ended.as_ref().is_ok_and(|ended| ended.result.is_err()));
                    finish_half_closed(ended?, copying_requests, &requests, self.half_close_timeout).await
                }
            }
        };
        if matches!(result, Ok(CopyOutcome::ClosedBetweenCalls)) {
            return result;
        }
        // A peer that has been sent everything may still be writing. Closing a socket with unread data sends RST, and
        // the peer would then lose what it has not received yet.
        match (requests.is_finished.load(Relaxed), replies.is_finished.load(Relaxed)) {
            (false, true) => discard(from_client).await,
            (true, false) => discard(from_upstream).await,
            _ => {}
        }
        result
    }
}

/// A direction that has ended without its reader failing.
struct EndedDirection<'a, R> {
    reader: &'a mut R,
    /// An error here is the writer's.
    result: io::Result<CopyOutcome>,
}

/// Copies from the client to the upstream. An error is the reader's.
async fn copy_requests<'a, R: StreamReader>(
    reader: &'a mut R,
    first: FirstBytes,
    mut writer: impl StreamWriter,
    direction: &Direction<'_>,
) -> io::Result<EndedDirection<'a, R>> {
    let is_sent = matches!(first, FirstBytes::Sent(_));
    let first = match first {
        FirstBytes::Read(first) | FirstBytes::Sent(first) => Some(first),
        FirstBytes::Unread => reader.recv().await?,
    };
    let Some(first) = first else { return end_direction(LoopExit::Eof, reader, writer, direction).await };
    // The first bytes are handled apart from the loop, because they show whether the client speaks HTTPS.
    direction.record_read(&first);
    if direction.calls().is_https() {
        reader.mark_https_client();
    }
    direction.counter.add(first.len());
    let written = match (!is_sent).then_some(first) {
        Some(unsent) => direction.deliver(reader, writer.send(unsent)).await?,
        None => Ok(()),
    };
    let exit = match written {
        Ok(()) => bulk::copy_until_eof(reader, &mut writer, direction, pending()).await?,
        Err(error) => LoopExit::WriteFailed(error),
    };
    end_direction(exit, reader, writer, direction).await
}

/// Copies from the upstream to the client, and heeds the `close_signals`. An error is the reader's.
async fn copy_replies<'a, R: StreamReader>(
    reader: &'a mut R,
    mut writer: impl StreamWriter,
    direction: &Direction<'_>,
    close_signals: CloseSignals<'_>,
) -> io::Result<EndedDirection<'a, R>> {
    let mut urgency = Urgency::None;
    let mut moves = close_signals.movable.map(Movable::subscribe);
    loop {
        let is_moving = moves.as_ref().is_some_and(|moves| *moves.borrow() != Urgency::None);
        let moving = close_signals.movable.filter(|_| is_moving);
        let interrupt = close_signals.wait_above(urgency, moves.as_mut());
        let exit = if direction.calls().can_close(urgency) {
            // The future is boxed so that a connection does not keep its memory for all of its life.
            Box::pin(between_calls::copy_until_pause(reader, &mut writer, direction, urgency, moving, interrupt))
                .await?
        } else {
            bulk::copy_until_eof(reader, &mut writer, direction, Box::pin(interrupt)).await?
        };
        match exit {
            LoopExit::Interrupted(new_urgency) => urgency = new_urgency,
            exit => return end_direction(exit, reader, writer, direction).await,
        }
    }
}

/// Ends a direction whose loop has returned. At EOF it passes the FIN on, unless that EOF hides a reset.
async fn end_direction<'a, R: StreamReader>(
    exit: LoopExit,
    reader: &'a mut R,
    mut writer: impl StreamWriter,
    direction: &Direction<'_>,
) -> io::Result<EndedDirection<'a, R>> {
    let result = match exit {
        LoopExit::WriteFailed(error) => Err(error),
        LoopExit::ClosedBetweenCalls => Ok(CopyOutcome::ClosedBetweenCalls),
        LoopExit::Eof | LoopExit::Interrupted(_) => {
            if direction.sender_was_reset.load(Relaxed) {
                return Err(io::ErrorKind::ConnectionReset.into());
            }
            let finished = writer.finish().await;
            direction.is_finished.store(finished.is_ok(), Relaxed);
            finished.map(|()| CopyOutcome::Closed)
        }
    };
    Ok(EndedDirection { reader, result })
}

/// Runs the `remaining` direction after the other has `ended`.
///
/// That is done even after a failed write, because a peer that accepts no more may have sent an HTTP error first.
async fn finish_half_closed<'a, R: StreamReader + 'a>(
    ended: EndedDirection<'_, impl StreamReader>,
    remaining: impl Future<Output = io::Result<EndedDirection<'a, R>>>,
    remaining_direction: &Direction<'_>,
    idle_timeout: Duration,
) -> io::Result<CopyOutcome> {
    if matches!(ended.result, Ok(CopyOutcome::ClosedBetweenCalls)) {
        return ended.result;
    }
    // EPIPE and ENOTCONN follow the peer's own FIN. Any other error, including a timeout, means that it was cut off.
    let is_reset = |error: &io::Error| !matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::NotConnected);
    remaining_direction.sender_was_reset.store(ended.result.as_ref().is_err_and(is_reset), Relaxed);
    let remaining_result = tokio::select! {
        biased;
        result = remaining => result?.result,
        () = ended.reader.disconnected() => Err(io::ErrorKind::ConnectionReset.into()),
        () = wait_until_idle(remaining_direction.counter, idle_timeout) => {
            Err(io::Error::new(io::ErrorKind::TimedOut, "half-closed and idle"))
        }
    };
    ended.result.and(remaining_result)
}

/// Completes once `counter` has not changed for `idle_timeout`, or up to a quarter longer.
async fn wait_until_idle(counter: &ByteCounter, idle_timeout: Duration) {
    let mut idle_quarters = 0;
    while idle_quarters < 4 {
        let before = counter.bytes();
        sleep(idle_timeout / 4).await;
        idle_quarters = if counter.bytes() == before { idle_quarters + 1 } else { 0 };
    }
}

/// Reads and drops what a peer still sends, until its EOF or for [`LINGER_TIMEOUT`].
async fn discard(mut reader: impl StreamReader) {
    let reading = async {
        let mut discarded = 0;
        while let Ok(Some(data)) = reader.recv().await {
            discarded += data.len();
            if discarded > MAX_DISCARDED_BYTES {
                return pending().await;
            }
            yield_now().await;
        }
    };
    let _ = timeout(LINGER_TIMEOUT, reading).await;
}

/// How long an idle upstream is waited for after an HTTPS client's FIN. A webhook that has hung never sends its own.
const DEPARTED_CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
const LINGER_TIMEOUT: Duration = Duration::from_millis(500);
/// The most that [`discard`] reads. Without this limit, a download whose client has left would use a whole core until
/// [`LINGER_TIMEOUT`].
const MAX_DISCARDED_BYTES: usize = 8 << 20;
