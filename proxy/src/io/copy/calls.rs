//! Telling from a connection's encrypted bytes when it is between two calls.
//!
//! The API server keeps its connections to a webhook, and does not retry a call on one that breaks. It does retry a
//! request of which nothing could be written. So a connection can be ended without harm only between two calls.
//!
//! It speaks HTTP/1.1 to webhooks, so the two sides take turns: after the handshake, each turn of the client's is a
//! request, and each of the backend's is the reply. A reply is taken to be whole once the backend has gone quiet.

use std::time::Duration;

use rustls::server::Acceptor;
use tokio::time::Instant;

/// How soon a connection should end.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum Urgency {
    /// It may go on.
    #[default]
    None,
    /// It had better end, but a plain route would keep it, so that is worth no risk to a call.
    IfHarmless,
    /// It must end, but only where it is known to be between calls. For most protocols that is nowhere.
    BetweenCalls,
    /// It will soon be cut, so any pause after a reply is the better place.
    AtNextPause,
}

/// What has been seen of one connection's calls.
pub(crate) struct CallTracker {
    protocol: Protocol,
    client_turns: u32,
    /// When the client's latest turn began.
    asked_at: Instant,
    /// When the backend last sent bytes, if it has since the client did.
    answered_at: Option<Instant>,
    /// The bytes of the client's latest turn, and whether any turn's were more than [`RETRIED_BYTES`].
    request_bytes: usize,
    has_large_requests: bool,
    /// The longest silence seen in the middle of a reply.
    longest_gap: Duration,
}

impl Default for CallTracker {
    fn default() -> Self {
        Self {
            protocol: Protocol::Unknown,
            client_turns: 0,
            asked_at: Instant::now(),
            answered_at: None,
            request_bytes: 0,
            has_large_requests: false,
            longest_gap: Duration::ZERO,
        }
    }
}

impl CallTracker {
    pub(crate) fn client_sent(&mut self, data: &[u8]) {
        if self.client_turns == 0 {
            self.protocol = Protocol::offered_in(data);
        }
        if self.answered_at.take().is_some() || self.client_turns == 0 {
            self.client_turns = self.client_turns.saturating_add(1);
            self.asked_at = Instant::now();
            self.request_bytes = 0;
        }
        self.request_bytes = self.request_bytes.saturating_add(data.len());
        self.has_large_requests |= self.request_bytes > RETRIED_BYTES;
    }

    pub(crate) fn backend_sent(&mut self) {
        let now = Instant::now();
        if let Some(before) = self.answered_at.replace(now)
            && self.is_past_handshake()
        {
            self.longest_gap = self.longest_gap.max(now - before);
        }
    }

    /// Whether the client speaks HTTP over TLS. Such a client never half-closes, so its FIN means that it has left.
    pub(crate) fn is_https(&self) -> bool {
        self.protocol != Protocol::Unknown
    }

    /// Whether the connection can ever be ended at this urgency.
    pub(crate) fn can_end(&self, urgency: Urgency) -> bool {
        match urgency {
            Urgency::None => false,
            Urgency::IfHarmless | Urgency::BetweenCalls => self.protocol == Protocol::Http1 || self.client_turns == 0,
            Urgency::AtNextPause => true,
        }
    }

    /// When the connection may be ended if nothing more is sent. `None` while a call is waiting for its reply.
    pub(crate) fn may_end_at(&self, urgency: Urgency) -> Option<Instant> {
        let answered_at = self.answered_at?;
        let is_settled = self.protocol == Protocol::Http1 && self.is_past_handshake();
        let silence = match urgency {
            _ if !self.can_end(urgency) => return None,
            _ if is_settled && self.is_too_risky(urgency) => self.quiet_time().max(UNUSED),
            _ if is_settled => self.quiet_time(),
            Urgency::AtNextPause => LIKELY_PAUSE,
            // The answer may have been only a session ticket, with the first call still running.
            _ => LONGEST_CALL,
        };
        Some(answered_at + silence)
    }

    /// Whether to keep back what the backend has just sent until it has gone quiet.
    ///
    /// A client that is still waiting for its reply cannot begin another call, so the reply and the end can reach it
    /// together. A webhook's timeout is a whole number of seconds, and the delay never takes a call past one.
    pub(crate) fn should_hold_reply(&self, urgency: Urgency) -> bool {
        let into_second = Duration::from_nanos(self.asked_at.elapsed().subsec_nanos().into());
        self.protocol == Protocol::Http1
            && self.is_past_handshake()
            && !self.is_too_risky(urgency)
            && into_second + self.quiet_time() + TIMEOUT_MARGIN < Duration::from_secs(1)
    }

    /// Go's client can give a connection to its next request before it has seen the end. It retries that request only
    /// if it is small, so a connection with large ones is not ended in use unless it must be.
    fn is_too_risky(&self, urgency: Urgency) -> bool {
        urgency == Urgency::IfHarmless && self.has_large_requests
    }

    fn is_past_handshake(&self) -> bool {
        self.client_turns > HANDSHAKE_TURNS
    }

    fn quiet_time(&self) -> Duration {
        (self.longest_gap * 2).clamp(QUIET, LONGEST_CALL)
    }
}

/// What a client offered in its TLS ClientHello.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Protocol {
    /// HTTP/1.1 alone, as the API server does for admission and conversion webhooks.
    Http1,
    /// HTTP/2 as well, as it does for aggregated APIs and kubelets. Calls can then overlap.
    Http2,
    Unknown,
}

impl Protocol {
    fn offered_in(mut first_bytes: &[u8]) -> Self {
        if first_bytes.first() != Some(&TLS_HANDSHAKE) {
            return Self::Unknown;
        }
        let mut acceptor = Acceptor::default();
        let Ok(Ok(Some(accepted))) = acceptor.read_tls(&mut first_bytes).map(|_| acceptor.accept()) else {
            return Self::Unknown;
        };
        let hello = accepted.client_hello();
        match hello.alpn().into_iter().flatten().collect::<Vec<_>>().as_slice() {
            [b"http/1.1"] => Self::Http1,
            offered if offered.contains(&b"h2".as_slice()) => Self::Http2,
            _ => Self::Unknown,
        }
    }
}

/// The silence after which a reply is taken to be whole. It covers a header and a body that are written apart.
pub(crate) const QUIET: Duration = Duration::from_millis(200);
/// The same for a connection whose calls cannot be told apart.
const LIKELY_PAUSE: Duration = Duration::from_secs(1);
/// After this long in the API server's pool, a connection is unlikely to be taken in the very instant of its end.
const UNUSED: Duration = Duration::from_secs(10);
/// The size of the write buffer in Go's client. A request that overflows it is not retried after a failed write.
const RETRIED_BYTES: usize = 4096;
/// The longest that the API server waits for a webhook.
const LONGEST_CALL: Duration = Duration::from_secs(30);
/// For the part of a call's time that passes before its request gets here, and after its reply has left.
const TIMEOUT_MARGIN: Duration = Duration::from_millis(150);
/// The ClientHello, the Finished, and a first request that can cross with a session ticket.
const HANDSHAKE_TURNS: u32 = 3;
const TLS_HANDSHAKE: u8 = 22;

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

    /// A connection on which the client has had `turns` turns, each of them answered.
    fn after(turns: u32, protocols: &[&str]) -> CallTracker {
        let mut calls = CallTracker::default();
        for _ in 0..turns {
            calls.client_sent(&client_hello(protocols));
            calls.backend_sent();
        }
        calls
    }

    fn wait(calls: &CallTracker, urgency: Urgency) -> Option<Duration> {
        calls.may_end_at(urgency).map(|at| at - Instant::now())
    }

    #[tokio::test(start_paused = true)]
    async fn a_call_that_awaits_its_reply_is_never_a_place_to_end() {
        let mut calls = after(9, &["http/1.1"]);
        assert_eq!(wait(&calls, Urgency::BetweenCalls), Some(QUIET));
        calls.client_sent(b"request");
        assert_eq!(wait(&calls, Urgency::AtNextPause), None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_connection_with_large_requests_is_ended_in_use_only_if_it_must_be() {
        let mut calls = after(4, &["http/1.1"]);
        assert!(calls.should_hold_reply(Urgency::IfHarmless));
        calls.client_sent(&[0; 3000]);
        calls.client_sent(&[0; 3000]);
        calls.backend_sent();
        assert!(!calls.should_hold_reply(Urgency::IfHarmless) && calls.should_hold_reply(Urgency::BetweenCalls));
        assert_eq!(wait(&calls, Urgency::IfHarmless), Some(UNUSED));
    }

    #[tokio::test(start_paused = true)]
    async fn a_session_ticket_is_not_taken_for_the_first_reply() {
        let calls = after(3, &["http/1.1"]);
        assert_eq!(wait(&calls, Urgency::BetweenCalls), Some(LONGEST_CALL));
        assert!(!calls.should_hold_reply(Urgency::BetweenCalls));
    }

    #[tokio::test(start_paused = true)]
    async fn other_protocols_end_only_when_they_would_soon_be_cut() {
        for protocols in [&["h2", "http/1.1"][..], &["postgresql"], &[]] {
            let calls = after(9, protocols);
            assert!(!calls.can_end(Urgency::BetweenCalls) && !calls.should_hold_reply(Urgency::BetweenCalls));
            assert_eq!(wait(&calls, Urgency::AtNextPause), Some(LIKELY_PAUSE));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_backend_that_pauses_within_its_replies_is_given_longer() {
        let mut calls = after(4, &["http/1.1"]);
        advance(Duration::from_millis(700)).await;
        calls.backend_sent();
        assert_eq!(wait(&calls, Urgency::BetweenCalls), Some(Duration::from_millis(1400)));
    }

    #[tokio::test(start_paused = true)]
    async fn holding_a_reply_never_takes_a_call_past_a_whole_second() {
        for (reply_after, is_held) in [(5, true), (600, true), (700, false), (999, false), (2100, true), (9900, false)]
        {
            let mut calls = after(4, &["http/1.1"]);
            calls.client_sent(b"request");
            advance(Duration::from_millis(reply_after)).await;
            calls.backend_sent();
            assert_eq!(calls.should_hold_reply(Urgency::BetweenCalls), is_held, "{reply_after} ms");
        }
    }
}
