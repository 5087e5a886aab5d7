//! The copy loop that closes a connection between two calls.
//!
//! This is how Hookway closes a connection of its own accord, whether because this process is stopping, the agent is
//! stopping, the pod has left its Service, or the connection is being moved to another replica.

use std::io;
use std::mem::take;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep, sleep_until};

use super::calls::MIN_QUIET_TIME;
use super::direction::{Direction, LoopExit};
use super::signals::{Movable, Progress, Urgency};
use crate::io::stream::{ResetOutcome, StreamReader, StreamWriter};

/// Copies the upstream's replies until the connection may be closed, and then resets it at the client.
///
/// The newest piece of a reply is held back until the upstream has gone quiet, and is then delivered together with the
/// RST. So the client finds the connection closed before it can write another request, and dials a new one.
///
/// `moving` is set if the connection is being moved to another replica.
pub(super) async fn copy_until_pause(
    reader: &mut impl StreamReader,
    writer: &mut impl StreamWriter,
    direction: &Direction<'_>,
    urgency: Urgency,
    moving: Option<&dyn Movable>,
    interrupt: impl Future<Output = Urgency>,
) -> io::Result<LoopExit> {
    let mut interrupt = pin!(interrupt);
    let calls = || {
        let mut calls = direction.calls();
        calls.progress = moving.map_or(Progress::Unknown, Movable::progress);
        calls
    };
    let may_close_at = || calls().may_close_at(urgency);
    let hold_deadline = if urgency == Urgency::AtNextPause { Some(Instant::now() + HOLD_TIMEOUT) } else { None };
    let mut held = Bytes::new();
    loop {
        let wake_at = may_close_at().unwrap_or_else(|| Instant::now() + MIN_QUIET_TIME);
        let timer = async {
            sleep_until(wake_at).await;
            sleep(SCHEDULING_MARGIN).await;
        };
        // This is `None` if the timer fired first.
        let received = tokio::select! {
            biased;
            received = reader.recv() => Some(received),
            higher = &mut interrupt, if held.is_empty() => return Ok(LoopExit::Interrupted(higher)),
            () = timer => None,
        };

        let is_pause = received.is_none() && may_close_at().is_some_and(|at| at <= Instant::now());
        // Go's client gives a connection whose reply it has read straight to any request that is waiting for a dial.
        let should_wait_for_dial = is_pause
            && urgency != Urgency::AtNextPause
            && moving.is_some_and(Movable::is_client_dialling)
            && may_close_at().is_some_and(|at| at.elapsed() < MAX_WAIT_FOR_DIAL)
            && (held.is_empty() || calls().can_delay_reply(SCHEDULING_MARGIN));
        if should_wait_for_dial {
            continue;
        }
        if is_pause {
            direction.counter.add(held.len());
            let resetting = writer.send_and_reset(take(&mut held), || may_close_at().is_some());
            match direction.deliver(reader, resetting).await? {
                Ok(ResetOutcome::Reset) => return Ok(LoopExit::ClosedBetweenCalls),
                Ok(ResetOutcome::StillInUse) => continue,
                Err(error) => return Ok(LoopExit::WriteFailed(error)),
            }
        }

        // The connection stays open for now, so the piece that was held is sent. A new piece may take its place.
        let released = take(&mut held);
        let mut not_held = Bytes::new();
        if let Some(Ok(Some(data))) = &received {
            direction.record_read(data);
            let is_too_late = hold_deadline.is_some_and(|deadline| may_close_at().is_some_and(|at| at > deadline));
            if calls().should_hold_reply(urgency) && !is_too_late {
                held = data.clone();
            } else {
                not_held = data.clone();
            }
        }
        for data in [released, not_held] {
            if data.is_empty() {
                continue;
            }
            direction.counter.add(data.len());
            if let Err(error) = direction.deliver(reader, writer.send(data)).await? {
                return Ok(LoopExit::WriteFailed(error));
            }
        }

        match received {
            Some(Err(error)) => return Err(error),
            Some(Ok(None)) => return Ok(LoopExit::Eof),
            Some(Ok(Some(_))) | None => {}
        }
        // The client's first bytes may have arrived since, and shown a protocol whose calls cannot be told apart.
        if !direction.calls().can_close(urgency) {
            return Ok(LoopExit::Interrupted(urgency));
        }
    }
}

/// How long after the start of [`Urgency::AtNextPause`] a reply may still be held. It is less than the 1.5 s after
/// which a shutdown resets all connections that are left.
const HOLD_TIMEOUT: Duration = Duration::from_millis(1300);
/// How long a move is put off while its client is making another connection.
const MAX_WAIT_FOR_DIAL: Duration = Duration::from_millis(200);
/// An extra wait after the timer. A process that has not been scheduled for a while sees its timers fire before it has
/// read what arrived in the meantime.
const SCHEDULING_MARGIN: Duration = Duration::from_millis(5);

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
    use tokio::sync::watch;
    use tokio::task::JoinHandle;
    use tokio::time::timeout;

    use super::*;
    use crate::io::access_log::Traffic;
    use crate::io::copy::{CloseSignals, Copier, CopyOutcome, FirstBytes, client_hello};
    use crate::io::stream::in_memory;

    /// A connection that has had its handshake and a few calls.
    struct PooledConnection {
        client: DuplexStream,
        upstream: DuplexStream,
        urgency: watch::Sender<Urgency>,
        mover: Arc<Mover>,
        copying: JoinHandle<io::Result<CopyOutcome>>,
    }

    struct Mover {
        urgency: watch::Sender<Urgency>,
        progress: Mutex<Progress>,
        dialling_until: Mutex<Instant>,
    }

    impl Movable for Mover {
        fn subscribe(&self) -> watch::Receiver<Urgency> {
            self.urgency.subscribe()
        }

        fn progress(&self) -> Progress {
            *self.progress.lock().unwrap()
        }

        fn is_client_dialling(&self) -> bool {
            Instant::now() < *self.dialling_until.lock().unwrap()
        }
    }

    impl PooledConnection {
        async fn offering(protocols: &[&str]) -> Self {
            Self::after_flights(4, protocols).await
        }

        async fn after_flights(flights: usize, protocols: &[&str]) -> Self {
            let mover = Arc::new(Mover {
                urgency: watch::Sender::default(),
                progress: Progress::Unknown.into(),
                dialling_until: Instant::now().into(),
            });
            let movable = mover.clone();
            let (mut client_side, client) = in_memory();
            let (mut upstream_side, upstream) = in_memory();
            let (urgency, endpoint) = watch::channel(Urgency::None);
            let copying = tokio::spawn(async move {
                let copier = Copier {
                    traffic: &Traffic::default(),
                    half_close_timeout: Duration::from_secs(300),
                    close_signals: CloseSignals {
                        endpoint: Some(&endpoint),
                        movable: Some(&*movable),
                        is_to_webhook: true,
                        ..CloseSignals::default()
                    },
                    observer: None,
                };
                copier.run(&mut client_side, FirstBytes::Unread, &mut upstream_side).await
            });
            let mut pooled = Self { client, upstream, urgency, mover, copying };
            for _ in 0..flights {
                pooled.request(&client_hello(protocols)).await;
                pooled.upstream.write_all(b"!").await.unwrap();
                pooled.client.read_u8().await.unwrap();
            }
            pooled
        }

        async fn request(&mut self, bytes: &[u8]) {
            self.client.write_all(bytes).await.unwrap();
            self.upstream.read_exact(&mut vec![0; bytes.len()]).await.unwrap();
        }

        async fn rest_of_reply(&mut self) -> String {
            let mut reply = String::new();
            self.client.read_to_string(&mut reply).await.unwrap();
            reply
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_reply_that_is_written_in_two_parts_arrives_whole_before_the_reset() {
        let mut pooled = PooledConnection::offering(&["http/1.1"]).await;
        pooled.request(b"request").await;
        pooled.urgency.send_replace(Urgency::BetweenCalls);
        sleep(Duration::from_secs(20)).await;
        pooled.upstream.write_all(b"header ").await.unwrap();
        sleep(Duration::from_millis(50)).await;
        pooled.upstream.write_all(b"body").await.unwrap();
        assert_eq!(pooled.rest_of_reply().await, "header body");
        assert_eq!(pooled.copying.await.unwrap().unwrap(), CopyOutcome::ClosedBetweenCalls);
    }

    #[tokio::test(start_paused = true)]
    async fn a_client_that_has_its_reply_cannot_write_another_request() {
        let mut pooled = PooledConnection::offering(&["http/1.1"]).await;
        pooled.urgency.send_replace(Urgency::BetweenCalls);
        pooled.request(b"request").await;
        pooled.upstream.write_all(b"!").await.unwrap();
        pooled.client.read_u8().await.unwrap();
        assert!(pooled.client.write_all(b"next request").await.is_err());
    }

    #[tokio::test(start_paused = true)]
    async fn a_held_reply_is_delivered_at_once_if_the_upstream_closes() {
        let mut pooled = PooledConnection::offering(&["http/1.1"]).await;
        pooled.urgency.send_replace(Urgency::BetweenCalls);
        pooled.request(b"request").await;
        pooled.upstream.write_all(b"reply").await.unwrap();
        pooled.upstream.shutdown().await.unwrap();
        assert_eq!(timeout(MIN_QUIET_TIME / 2, pooled.rest_of_reply()).await.unwrap(), "reply");
    }

    #[tokio::test(start_paused = true)]
    async fn a_reply_that_comes_just_before_the_shutdown_aborts_is_not_held() {
        let mut pooled = PooledConnection::offering(&["http/1.1"]).await;
        pooled.request(b"request").await;
        pooled.urgency.send_replace(Urgency::AtNextPause);
        sleep(Duration::from_millis(1400)).await;
        pooled.upstream.write_all(b"!").await.unwrap();
        timeout(Duration::from_millis(1), pooled.client.read_u8()).await.unwrap().unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn an_idle_connection_is_closed_without_waiting_for_a_call() {
        let pooled = PooledConnection::offering(&["http/1.1"]).await;
        pooled.urgency.send_replace(Urgency::BetweenCalls);
        assert_eq!(
            timeout(MIN_QUIET_TIME * 2, pooled.copying).await.unwrap().unwrap().unwrap(),
            CopyOutcome::ClosedBetweenCalls
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_move_that_is_called_off_leaves_the_connection_open() {
        let mut pooled = PooledConnection::offering(&["http/1.1"]).await;
        pooled.mover.urgency.send_replace(Urgency::WhenUnused);
        sleep(Duration::from_secs(9)).await;
        pooled.mover.urgency.send_replace(Urgency::None);
        timeout(Duration::from_secs(3600), &mut pooled.copying).await.unwrap_err();
    }

    #[tokio::test(start_paused = true)]
    async fn a_move_that_is_called_off_does_not_call_off_another_signal() {
        let pooled = PooledConnection::offering(&["http/1.1"]).await;
        pooled.mover.urgency.send_replace(Urgency::BetweenCalls);
        pooled.urgency.send_replace(Urgency::IfHarmless);
        sleep(MIN_QUIET_TIME / 2).await;
        pooled.mover.urgency.send_replace(Urgency::None);
        timeout(MIN_QUIET_TIME, pooled.copying).await.unwrap().unwrap().unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn a_move_waits_for_the_clients_dial_but_not_for_long_or_past_a_timeout() {
        for (reply_at, dialling_until, closed_at) in [(0, 0, 200), (0, 300, 300), (0, 9000, 400), (600, 9000, 845)] {
            let mut pooled = PooledConnection::offering(&["http/1.1"]).await;
            let began = Instant::now();
            *pooled.mover.dialling_until.lock().unwrap() = began + Duration::from_millis(dialling_until);
            pooled.mover.urgency.send_replace(Urgency::BetweenCalls);
            pooled.request(b"request").await;
            sleep(Duration::from_millis(reply_at)).await;
            pooled.upstream.write_all(b"reply").await.unwrap();
            assert_eq!(pooled.rest_of_reply().await, "reply");
            assert!((closed_at..closed_at + 15).contains(&began.elapsed().as_millis()), "{:?}", began.elapsed());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_connection_is_moved_after_its_first_call_only_if_that_is_known_to_be_answered() {
        for (progress, is_moved) in [(Progress::Unknown, false), (Progress::FirstCallAnswered, true)] {
            let pooled = PooledConnection::after_flights(2, &["http/1.1"]).await;
            *pooled.mover.progress.lock().unwrap() = progress;
            pooled.mover.urgency.send_replace(Urgency::BetweenCalls);
            assert_eq!(timeout(Duration::from_secs(29), pooled.copying).await.is_ok(), is_moved);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_watch_over_http2_is_kept_until_it_would_be_reset_anyway() {
        let mut pooled = PooledConnection::offering(&["h2", "http/1.1"]).await;
        pooled.urgency.send_replace(Urgency::BetweenCalls);
        timeout(Duration::from_secs(3600), &mut pooled.copying).await.unwrap_err();
        pooled.urgency.send_replace(Urgency::AtNextPause);
        assert_eq!(pooled.copying.await.unwrap().unwrap(), CopyOutcome::ClosedBetweenCalls);
    }

    #[tokio::test(start_paused = true)]
    async fn a_call_that_its_client_has_abandoned_is_freed_in_seconds() {
        let mut pooled = PooledConnection::offering(&["http/1.1"]).await;
        pooled.request(b"request").await;
        drop(pooled.client);
        let ended = timeout(Duration::from_secs(8), pooled.copying).await.unwrap().unwrap();
        assert_eq!(ended.unwrap_err().kind(), io::ErrorKind::TimedOut);
    }

    #[tokio::test(start_paused = true)]
    async fn another_protocols_half_close_still_gets_its_late_reply() {
        let mut pooled = PooledConnection::offering(&[]).await;
        pooled.client.shutdown().await.unwrap();
        sleep(Duration::from_secs(200)).await;
        pooled.upstream.write_all(b"late").await.unwrap();
        pooled.upstream.shutdown().await.unwrap();
        assert_eq!(pooled.rest_of_reply().await, "late");
    }
}
