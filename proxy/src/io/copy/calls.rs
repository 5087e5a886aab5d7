//! Telling from a connection's encrypted bytes when it is between two calls.
//!
//! The API server pools its connections to a webhook, and does not retry a call on one that breaks. It does retry a
//! request of which nothing could be written. So a connection can be closed without harm only between two calls.
//!
//! The API server speaks HTTP/1.1 to webhooks, so the two sides alternate. A *flight* is what one side sends before the
//! other sends again. After the TLS handshake, each flight of the client is a request, and each flight of the upstream
//! is the reply. A reply counts as complete once the upstream has been quiet for a while.

use std::time::Duration;

use rustls::server::Acceptor;
use tokio::time::Instant;

use super::signals::{Progress, Urgency};

/// Follows the requests and replies of one connection, by their direction, size and timing.
pub(super) struct CallTracker {
    protocol: OfferedProtocol,
    client_flights: u32,
    /// When the client's latest flight began.
    request_started_at: Instant,
    /// When the upstream last sent bytes. It is `None` if the client has sent some since.
    last_reply_at: Option<Instant>,
    /// The size of the client's latest flight.
    request_bytes: usize,
    /// Whether any request has been larger than [`MAX_RETRIED_REQUEST_BYTES`].
    has_large_requests: bool,
    /// The longest pause that has been seen in the middle of a reply.
    longest_reply_gap: Duration,
    /// What the TLS records show. It is known only while the connection is being moved.
    pub(super) progress: Progress,
}

impl Default for CallTracker {
    fn default() -> Self {
        Self {
            protocol: OfferedProtocol::Unknown,
            client_flights: 0,
            request_started_at: Instant::now(),
            last_reply_at: None,
            request_bytes: 0,
            has_large_requests: false,
            longest_reply_gap: Duration::ZERO,
            progress: Progress::Unknown,
        }
    }
}

impl CallTracker {
    /// Records bytes from the client. Its first bytes are parsed as a ClientHello.
    pub(super) fn client_sent(&mut self, data: &[u8]) {
        let is_first = self.client_flights == 0;
        if is_first {
            self.protocol = OfferedProtocol::from_client_hello(data);
        }
        if is_first || self.last_reply_at.is_some() {
            self.client_flights = self.client_flights.saturating_add(1);
            self.request_started_at = Instant::now();
            self.last_reply_at = None;
            self.request_bytes = 0;
        }
        self.request_bytes = self.request_bytes.saturating_add(data.len());
        self.has_large_requests |= self.request_bytes > MAX_RETRIED_REQUEST_BYTES;
    }

    pub(super) fn upstream_sent(&mut self) {
        let now = Instant::now();
        if let Some(previous) = self.last_reply_at
            && self.is_past_handshake()
        {
            self.longest_reply_gap = self.longest_reply_gap.max(now - previous);
        }
        self.last_reply_at = Some(now);
    }

    /// Whether the client speaks HTTP over TLS. Such a client never half-closes, so its FIN means that it has left.
    pub(super) fn is_https(&self) -> bool {
        self.protocol != OfferedProtocol::Unknown
    }

    /// Whether the client speaks HTTP/1.1 over TLS, so that its calls cannot overlap.
    pub(super) fn is_http1(&self) -> bool {
        self.protocol == OfferedProtocol::Http1
    }

    /// Whether a moment can come at which the connection may be closed at this urgency.
    pub(super) fn can_close(&self, urgency: Urgency) -> bool {
        match urgency {
            Urgency::None => false,
            Urgency::WhenUnused | Urgency::IfHarmless | Urgency::BetweenCalls => {
                self.protocol == OfferedProtocol::Http1 || self.client_flights == 0
            }
            Urgency::AtNextPause => true,
        }
    }

    /// When the connection may be closed if nothing more is sent. It is `None` while a call is waiting for its reply.
    pub(super) fn may_close_at(&self, urgency: Urgency) -> Option<Instant> {
        let is_unused = self.progress == Progress::Unused;
        let quiet_since = self.last_reply_at.or(is_unused.then_some(self.request_started_at))?;
        if !self.can_close(urgency) {
            return None;
        }
        let wait = if self.can_delimit_calls() || self.progress != Progress::Unknown {
            // Go's client retries no request on a connection that it has just made for that request.
            let quiet_time = if is_unused { FALLBACK_QUIET_TIME } else { self.quiet_time() };
            if self.is_too_risky(urgency) { quiet_time.max(UNUSED_CONNECTION_TIME) } else { quiet_time }
        } else if urgency == Urgency::AtNextPause {
            FALLBACK_QUIET_TIME
        } else {
            // What the upstream sent may have been only a session ticket, with the first call still running.
            MAX_WEBHOOK_TIMEOUT
        };
        Some(quiet_since + wait)
    }

    /// Whether to hold back what the upstream has just sent, until it has been quiet for a while.
    ///
    /// A client that is still waiting for its reply cannot begin another call, so the reply and the RST can then reach
    /// it together. A webhook's timeout is a whole number of seconds, so no reply is held if the delay could take its
    /// call past a whole second.
    pub(super) fn should_hold_reply(&self, urgency: Urgency) -> bool {
        self.can_delimit_calls() && !self.is_too_risky(urgency) && self.can_delay_reply(self.quiet_time())
    }

    /// Whether the latest call is sure not to time out within `delay`.
    pub(super) fn can_delay_reply(&self, delay: Duration) -> bool {
        let into_second = Duration::from_nanos(self.request_started_at.elapsed().subsec_nanos().into());
        into_second + delay + TIMEOUT_MARGIN < Duration::from_secs(1)
    }

    /// Whether a connection that is in active use should be left open.
    ///
    /// Go's client can give a connection to its next request before it has seen the RST. It retries that request only
    /// if it is small, so a busy connection with large requests is closed only if it must be.
    fn is_too_risky(&self, urgency: Urgency) -> bool {
        urgency == Urgency::WhenUnused || (urgency == Urgency::IfHarmless && self.has_large_requests)
    }

    /// Whether each flight is now one request or one reply.
    fn can_delimit_calls(&self) -> bool {
        self.protocol == OfferedProtocol::Http1 && self.is_past_handshake()
    }

    fn is_past_handshake(&self) -> bool {
        self.client_flights > HANDSHAKE_FLIGHTS || self.progress == Progress::LaterCalls
    }

    /// How long this upstream must be quiet for its reply to count as complete.
    fn quiet_time(&self) -> Duration {
        (self.longest_reply_gap * 2).clamp(MIN_QUIET_TIME, MAX_WEBHOOK_TIMEOUT)
    }
}

/// The shortest pause after which a reply counts as complete. It covers a header and a body that are written apart.
pub(super) const MIN_QUIET_TIME: Duration = Duration::from_millis(200);

/// What a client offered by ALPN in its ClientHello.
#[derive(Clone, Copy, Debug, PartialEq)]
enum OfferedProtocol {
    /// Only HTTP/1.1, as the API server offers to admission and conversion webhooks.
    Http1,
    /// HTTP/2, as the API server offers to aggregated APIs and kubelets. Calls can then overlap.
    Http2,
    /// Anything else, or no TLS at all.
    Unknown,
}

impl OfferedProtocol {
    fn from_client_hello(mut first_bytes: &[u8]) -> Self {
        if first_bytes.first() != Some(&TLS_HANDSHAKE_RECORD) {
            return Self::Unknown;
        }
        let mut acceptor = Acceptor::default();
        if acceptor.read_tls(&mut first_bytes).is_err() {
            return Self::Unknown;
        }
        let Ok(Some(accepted)) = acceptor.accept() else { return Self::Unknown };
        let hello = accepted.client_hello();
        let offered: Vec<_> = hello.alpn().into_iter().flatten().collect();
        if offered == [b"http/1.1"] {
            Self::Http1
        } else if offered.contains(&b"h2".as_slice()) {
            Self::Http2
        } else {
            Self::Unknown
        }
    }
}

/// The pause that is taken for the end of a reply on a connection whose calls cannot be told apart.
const FALLBACK_QUIET_TIME: Duration = Duration::from_secs(1);
/// After this long in the API server's pool, a connection is unlikely to be reused just as it is closed.
const UNUSED_CONNECTION_TIME: Duration = Duration::from_secs(10);
/// The size of the write buffer in Go's client. A request that overflows it is not retried after a failed write.
pub(crate) const MAX_RETRIED_REQUEST_BYTES: usize = 4096;
/// The longest that the API server waits for a webhook.
const MAX_WEBHOOK_TIMEOUT: Duration = Duration::from_secs(30);
/// The margin that is left between the end of a held reply's delay and the call's possible timeout. It allows for the
/// time that a call spends before its request gets here, and after its reply has left.
const TIMEOUT_MARGIN: Duration = Duration::from_millis(150);
/// The client's flights that say nothing about calls: the ClientHello, the Finished, and a first request, which can
/// cross with a session ticket.
const HANDSHAKE_FLIGHTS: u32 = 3;
/// The content type that is the first byte of a TLS handshake record.
const TLS_HANDSHAKE_RECORD: u8 = 22;

/// A ClientHello that offers `protocols`, made by rustls.
#[cfg(test)]
pub(crate) fn client_hello(protocols: &[&str]) -> Vec<u8> {
    let mut config = (*hookway_certs::unverified_client(None).unwrap()).clone();
    config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
    let mut hello = Vec::new();
    let mut client = rustls::ClientConnection::new(config.into(), "hook.demo.svc".try_into().unwrap()).unwrap();
    client.write_tls(&mut hello).unwrap();
    hello
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    /// A connection on which the client has sent this many flights, each of them answered.
    fn after_flights(flights: u32, protocols: &[&str]) -> CallTracker {
        let mut calls = CallTracker::default();
        for _ in 0..flights {
            calls.client_sent(&client_hello(protocols));
            calls.upstream_sent();
        }
        calls
    }

    fn time_until_close(calls: &CallTracker, urgency: Urgency) -> Option<Duration> {
        calls.may_close_at(urgency).map(|at| at - Instant::now())
    }

    #[tokio::test(start_paused = true)]
    async fn a_connection_is_never_closed_while_a_call_awaits_its_reply() {
        let mut calls = after_flights(9, &["http/1.1"]);
        assert_eq!(time_until_close(&calls, Urgency::BetweenCalls), Some(MIN_QUIET_TIME));
        calls.client_sent(b"request");
        assert_eq!(time_until_close(&calls, Urgency::AtNextPause), None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_connection_with_large_requests_is_closed_in_use_only_if_it_must_be() {
        let mut calls = after_flights(4, &["http/1.1"]);
        assert!(calls.should_hold_reply(Urgency::IfHarmless));
        calls.client_sent(&[0; 3000]);
        calls.client_sent(&[0; 3000]);
        calls.upstream_sent();
        assert!(!calls.should_hold_reply(Urgency::IfHarmless));
        assert!(calls.should_hold_reply(Urgency::BetweenCalls));
        assert_eq!(time_until_close(&calls, Urgency::IfHarmless), Some(UNUSED_CONNECTION_TIME));
    }

    #[tokio::test(start_paused = true)]
    async fn a_session_ticket_is_not_taken_for_the_first_reply() {
        let calls = after_flights(3, &["http/1.1"]);
        assert_eq!(time_until_close(&calls, Urgency::BetweenCalls), Some(MAX_WEBHOOK_TIMEOUT));
        assert!(!calls.should_hold_reply(Urgency::BetweenCalls));
    }

    #[tokio::test(start_paused = true)]
    async fn other_protocols_are_closed_only_when_they_would_soon_be_reset() {
        for protocols in [&["h2", "http/1.1"][..], &["postgresql"], &[]] {
            let calls = after_flights(9, protocols);
            assert!(!calls.can_close(Urgency::BetweenCalls));
            assert!(!calls.should_hold_reply(Urgency::BetweenCalls));
            assert_eq!(time_until_close(&calls, Urgency::AtNextPause), Some(FALLBACK_QUIET_TIME));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_upstream_that_pauses_within_its_replies_is_given_longer() {
        let mut calls = after_flights(4, &["http/1.1"]);
        advance(Duration::from_millis(700)).await;
        calls.upstream_sent();
        assert_eq!(time_until_close(&calls, Urgency::BetweenCalls), Some(Duration::from_millis(1400)));
    }

    #[tokio::test(start_paused = true)]
    async fn holding_a_reply_never_takes_a_call_past_a_whole_second() {
        let cases = [(5, true), (600, true), (700, false), (999, false), (2100, true), (9900, false)];
        for (reply_after, is_held) in cases {
            let mut calls = after_flights(4, &["http/1.1"]);
            calls.client_sent(b"request");
            advance(Duration::from_millis(reply_after)).await;
            calls.upstream_sent();
            assert_eq!(calls.should_hold_reply(Urgency::BetweenCalls), is_held, "{reply_after} ms");
        }
    }
}
