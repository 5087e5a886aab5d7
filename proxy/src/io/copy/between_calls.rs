//! Ending a connection between two calls. This is the one way in which Hookway ends a connection of its own accord,
//! whether because the process is stopping, the agent is, or the pod has left its Service.

use std::io;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use hookway_base::Shutdown;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use super::calls::{QUIET, Urgency};
use super::{Copied, Half, deliver};
use crate::io::stream::{StreamReader, StreamWriter};

/// Everything that can ask one connection to end.
#[derive(Clone, Copy, Default)]
pub(crate) struct CloseSignals<'a> {
    pub(crate) shutdown: Option<&'a Shutdown>,
    pub(crate) tunnel: Option<&'a watch::Receiver<Urgency>>,
    pub(crate) endpoint: Option<&'a watch::Receiver<Urgency>>,
    /// Whether the backend serves a webhook. To any other, HTTP/1.1 may be upgraded to a stream, as `kubectl exec`
    /// does. Its pauses are not between calls, so it is ended only when it would be cut anyway.
    pub(crate) is_to_webhook: bool,
}

impl CloseSignals<'_> {
    /// Completes when any of them asks for more than `current`.
    pub(super) async fn above(self, current: Urgency) -> Urgency {
        let current = if self.is_to_webhook { current } else { current.max(Urgency::BetweenCalls) };
        tokio::select! {
            biased;
            urgency = of_shutdown(self.shutdown, current) => urgency,
            urgency = of_channel(self.tunnel, current) => urgency,
            urgency = of_channel(self.endpoint, current) => urgency,
        }
    }
}

/// Copies the backend's bytes until the connection can be ended, and then ends it at the client.
///
/// The newest piece of a reply is kept back until the backend has gone quiet, and is then delivered together with the
/// end. So the client finds the connection closed before it can write another request, and dials a new one.
pub(super) async fn copy_until_pause(
    source: &mut impl StreamReader,
    sink: &mut impl StreamWriter,
    half: &Half<'_>,
    urgency: Urgency,
    interrupt: impl Future<Output = Urgency>,
) -> io::Result<Copied> {
    let mut interrupt = pin!(interrupt);
    let mut held = Bytes::new();
    let hold_until = (urgency == Urgency::AtNextPause).then(|| Instant::now() + LAST_HOLD);
    loop {
        let wake_at = half.calls().may_end_at(urgency).unwrap_or_else(|| Instant::now() + QUIET);
        let received = tokio::select! {
            biased;
            received = source.recv() => Some(received),
            higher = &mut interrupt, if held.is_empty() => return Ok(Copied::Interrupted(higher)),
            () = sleep_until(wake_at).then(|()| sleep(CATCH_UP)) => None,
        };
        let is_pause = received.is_none() && half.calls().may_end_at(urgency).is_some_and(|at| at <= Instant::now());
        if is_pause {
            half.meter().add(held.len());
            let is_idle = || half.calls().may_end_at(urgency).is_some();
            match deliver(source, sink.send_last(std::mem::take(&mut held), is_idle), half.patience).await? {
                Ok(true) => return Ok(Copied::ClosedBetweenCalls),
                Ok(false) => continue,
                Err(error) => return Ok(Copied::SinkFailed(error)),
            }
        }

        let mut ready = [std::mem::take(&mut held), Bytes::new()];
        if let Some(Ok(Some(data))) = &received {
            half.note(data);
            let would_be_cut = hold_until.is_some() && half.calls().may_end_at(urgency) > hold_until;
            if half.calls().should_hold_reply(urgency) && !would_be_cut {
                held = data.clone();
            } else {
                ready[1] = data.clone();
            }
        }
        for data in ready.into_iter().filter(|data| !data.is_empty()) {
            half.meter().add(data.len());
            if let Err(error) = deliver(source, sink.send(data), half.patience).await? {
                return Ok(Copied::SinkFailed(error));
            }
        }
        if received.transpose()? == Some(None) {
            return Ok(Copied::SourceEnded);
        }
        if !half.calls().can_end(urgency) {
            return Ok(Copied::Interrupted(urgency));
        }
    }
}

async fn of_shutdown(shutdown: Option<&Shutdown>, current: Urgency) -> Urgency {
    match (shutdown, current) {
        (Some(shutdown), Urgency::None | Urgency::IfHarmless) => {
            shutdown.draining().map(|()| Urgency::BetweenCalls).await
        }
        (Some(shutdown), Urgency::BetweenCalls) => shutdown.closing().map(|()| Urgency::AtNextPause).await,
        _ => std::future::pending().await,
    }
}

async fn of_channel(channel: Option<&watch::Receiver<Urgency>>, current: Urgency) -> Urgency {
    if let Some(mut channel) = channel.cloned()
        && let Ok(urgency) = channel.wait_for(|urgency| *urgency > current).await
    {
        return *urgency;
    }
    std::future::pending().await
}

/// A stop cuts what is left 1.5 s after it has asked for the next pause. No reply is still being held by then.
const LAST_HOLD: Duration = Duration::from_millis(1300);
/// A process that was not scheduled for a while sees its timers fire before it has read what arrived meanwhile.
const CATCH_UP: Duration = Duration::from_millis(5);

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
    use tokio::task::JoinHandle;
    use tokio::time::timeout;

    use super::super::calls::client_hello;
    use super::super::{Copier, CopyOutcome};
    use super::*;
    use crate::io::access_log::Traffic;
    use crate::io::stream::in_memory;

    /// A connection that has had its handshake and a few calls.
    struct Pooled {
        client: DuplexStream,
        backend: DuplexStream,
        urgency: watch::Sender<Urgency>,
        relaying: JoinHandle<io::Result<CopyOutcome>>,
    }

    impl Pooled {
        async fn offering(protocols: &[&str]) -> Self {
            let ((mut near, client), (mut far, backend)) = (in_memory(), in_memory());
            let (urgency, asked) = watch::channel(Urgency::None);
            let relaying = tokio::spawn(async move {
                let relay = Copier {
                    traffic: &Traffic::default(),
                    half_close_timeout: Duration::from_secs(300),
                    close_signals: CloseSignals {
                        endpoint: Some(&asked),
                        is_to_webhook: true,
                        ..CloseSignals::default()
                    },
                };
                relay.run(&mut near, None, &mut far).await
            });
            let mut pooled = Self { client, backend, urgency, relaying };
            for _ in 0..4 {
                pooled.request(&client_hello(protocols)).await;
                pooled.backend.write_all(b"!").await.unwrap();
                pooled.client.read_u8().await.unwrap();
            }
            pooled
        }

        async fn request(&mut self, bytes: &[u8]) {
            self.client.write_all(bytes).await.unwrap();
            self.backend.read_exact(&mut vec![0; bytes.len()]).await.unwrap();
        }

        async fn rest_of_reply(&mut self) -> String {
            let mut reply = String::new();
            self.client.read_to_string(&mut reply).await.unwrap();
            reply
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_reply_that_is_written_in_two_parts_arrives_whole_before_the_end() {
        let mut pooled = Pooled::offering(&["http/1.1"]).await;
        pooled.request(b"request").await;
        pooled.urgency.send_replace(Urgency::BetweenCalls);
        sleep(Duration::from_secs(20)).await;
        pooled.backend.write_all(b"header ").await.unwrap();
        sleep(Duration::from_millis(50)).await;
        pooled.backend.write_all(b"body").await.unwrap();
        assert_eq!(pooled.rest_of_reply().await, "header body");
        assert_eq!(pooled.relaying.await.unwrap().unwrap(), CopyOutcome::ClosedBetweenCalls);
    }

    #[tokio::test(start_paused = true)]
    async fn a_client_that_has_its_reply_cannot_write_another_request() {
        let mut pooled = Pooled::offering(&["http/1.1"]).await;
        pooled.urgency.send_replace(Urgency::BetweenCalls);
        pooled.request(b"request").await;
        pooled.backend.write_all(b"!").await.unwrap();
        pooled.client.read_u8().await.unwrap();
        assert!(pooled.client.write_all(b"next request").await.is_err());
    }

    #[tokio::test(start_paused = true)]
    async fn a_held_reply_is_delivered_at_once_if_the_backend_closes() {
        let mut pooled = Pooled::offering(&["http/1.1"]).await;
        pooled.urgency.send_replace(Urgency::BetweenCalls);
        pooled.request(b"request").await;
        pooled.backend.write_all(b"reply").await.unwrap();
        pooled.backend.shutdown().await.unwrap();
        assert_eq!(timeout(QUIET / 2, pooled.rest_of_reply()).await.unwrap(), "reply");
    }

    #[tokio::test(start_paused = true)]
    async fn a_reply_that_comes_just_before_the_cut_is_not_held() {
        let mut pooled = Pooled::offering(&["http/1.1"]).await;
        pooled.request(b"request").await;
        pooled.urgency.send_replace(Urgency::AtNextPause);
        sleep(Duration::from_millis(1400)).await;
        pooled.backend.write_all(b"!").await.unwrap();
        timeout(Duration::from_millis(1), pooled.client.read_u8()).await.unwrap().unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn an_idle_connection_is_ended_without_waiting_for_a_call() {
        let pooled = Pooled::offering(&["http/1.1"]).await;
        pooled.urgency.send_replace(Urgency::BetweenCalls);
        assert_eq!(
            timeout(QUIET * 2, pooled.relaying).await.unwrap().unwrap().unwrap(),
            CopyOutcome::ClosedBetweenCalls
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_watch_over_http2_is_kept_until_it_would_be_cut_anyway() {
        let mut pooled = Pooled::offering(&["h2", "http/1.1"]).await;
        pooled.urgency.send_replace(Urgency::BetweenCalls);
        timeout(Duration::from_secs(3600), &mut pooled.relaying).await.unwrap_err();
        pooled.urgency.send_replace(Urgency::AtNextPause);
        assert_eq!(pooled.relaying.await.unwrap().unwrap(), CopyOutcome::ClosedBetweenCalls);
    }

    #[tokio::test(start_paused = true)]
    async fn a_call_that_its_client_has_abandoned_is_freed_in_seconds() {
        let mut pooled = Pooled::offering(&["http/1.1"]).await;
        pooled.request(b"request").await;
        drop(pooled.client);
        let ended = timeout(Duration::from_secs(8), pooled.relaying).await.unwrap().unwrap();
        assert_eq!(ended.unwrap_err().kind(), io::ErrorKind::TimedOut);
    }

    #[tokio::test(start_paused = true)]
    async fn another_protocols_half_close_still_gets_its_late_reply() {
        let mut pooled = Pooled::offering(&[]).await;
        pooled.client.shutdown().await.unwrap();
        sleep(Duration::from_secs(200)).await;
        pooled.backend.write_all(b"late").await.unwrap();
        pooled.backend.shutdown().await.unwrap();
        assert_eq!(pooled.rest_of_reply().await, "late");
    }
}
