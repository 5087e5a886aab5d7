//! Timing the calls on one connection, from the direction, size and time of its encrypted bytes. It does no I/O.
//!
//! In HTTP/1.1 the two sides take turns. A call begins with the client's first bytes after a reply, and is answered
//! with the upstream's last bytes before the next request, the end of the connection, or a pause.
//!
//! Three things are neither requests nor replies:
//!
//! - **The handshake.** Its end shows in the headers of the TLS records.
//! - **Alerts and key updates**, such as `close_notify`. They are too short to be HTTP.
//! - **Session tickets.** In TLS 1.3 they follow the handshake, so they cross with the first request and look like its
//!   reply. OpenSSL sends two of one length, by which they are known. A first reply of a single record may be a ticket
//!   too, so it counts only once the rest of the connection has shown that it was not.

use std::time::Duration;

use tokio::time::Instant;

use super::tls_records::{ALERT, APPLICATION_DATA, Record, RecordReader};
use crate::io::copy::{Progress, Side};

/// Follows one connection whose client speaks HTTP/1.1 over TLS. Each method returns the call that it ends, if any.
pub(super) struct CallTimer {
    /// When the client connected.
    opened_at: Instant,
    phase: Phase,
    tickets: Tickets,
    first_calls: FirstCalls,
    client_records: RecordReader,
    upstream_records: RecordReader,
}

/// A call that has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Call {
    pub(super) began: Instant,
    /// The time until the end of the reply or, if there was none, until the call failed.
    pub(super) duration: Duration,
    pub(super) outcome: Outcome,
}

/// How a call ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Outcome {
    /// The upstream replied. The reply may have been an HTTP error.
    Answered,
    /// The client stopped waiting.
    Abandoned,
    /// The upstream closed the connection without a reply.
    Dropped,
    /// The client broke the handshake off, as it does if it does not trust the certificate.
    Rejected,
}

impl CallTimer {
    pub(super) fn new(opened_at: Instant) -> Self {
        Self {
            opened_at,
            phase: Phase::Handshake { awaits_upstream_since: None },
            tickets: Tickets::NoMore,
            first_calls: FirstCalls::None,
            client_records: RecordReader::default(),
            upstream_records: RecordReader::default(),
        }
    }

    /// Notes bytes from `sender`. `data` is empty if they were spliced, which happens only to large amounts.
    pub(super) fn sent(&mut self, sender: Side, data: &[u8], now: Instant) -> Option<Call> {
        let length = if data.is_empty() { usize::MAX } else { data.len() };
        match (self.phase, sender) {
            (Phase::Untimed, _) => None,
            (Phase::Handshake { .. }, _) if data.is_empty() => self.stop_timing(),
            (Phase::Handshake { .. }, Side::Client) => self.client_sent_in_handshake(data, now),
            (Phase::Handshake { .. }, Side::Upstream) => {
                self.upstream_sent_in_handshake(data);
                None
            }
            (_, Side::Client) => self.note_request(length, now),
            (_, Side::Upstream) if self.tickets != Tickets::NoMore && !data.is_empty() => {
                self.upstream_sent_tickets_or_reply(data, now);
                None
            }
            (_, Side::Upstream) => {
                self.tickets = Tickets::NoMore;
                self.note_reply(length, now);
                None
            }
        }
    }

    /// Notes that `side` has closed or reset the connection.
    pub(super) fn closed(&mut self, side: Side, now: Instant) -> Option<Call> {
        let failure = match side {
            Side::Client => Outcome::Abandoned,
            Side::Upstream => Outcome::Dropped,
        };
        let call = match self.phase {
            Phase::Replying { began, last_at } if failure == Outcome::Abandoned && self.has_timed_out(last_at, now) => {
                Some(Call::new(began, now, failure))
            }
            Phase::Replying { began, last_at } => Some(Call::new(began, last_at, Outcome::Answered)),
            _ => self.waiting_since().map(|began| Call::new(began, now, failure)),
        };
        self.phase = Phase::Untimed;
        call
    }

    /// Notes that time has passed. This ends the last call of a connection that has gone back to the client's pool.
    pub(super) fn poll(&mut self, now: Instant) -> Option<Call> {
        let quiet_time = if self.may_have_only_a_ticket() { LONGEST_CALL } else { QUIET_TIME };
        match self.phase {
            Phase::Replying { began, last_at } if now - last_at >= quiet_time => {
                self.phase = Phase::Idle { last_began: began };
                self.tickets = Tickets::NoMore;
                Some(Call::new(began, last_at, Outcome::Answered))
            }
            _ if self.waiting_since().is_some_and(|began| now - began > LONGEST_CALL) => self.stop_timing(),
            _ => None,
        }
    }

    /// Since when the client has been waiting for the upstream, in the handshake or for a reply.
    pub(super) fn waiting_since(&self) -> Option<Instant> {
        match self.phase {
            Phase::Handshake { awaits_upstream_since } => awaits_upstream_since,
            Phase::Waiting { began, .. } => Some(began),
            Phase::Idle { .. } | Phase::Replying { .. } | Phase::Untimed => None,
        }
    }

    /// Whether the TLS handshake has been seen to end.
    pub(super) fn is_past_handshake(&self) -> bool {
        !matches!(self.phase, Phase::Handshake { .. })
    }

    /// Whether the first reply was a single record, and so the upstream sent no ticket.
    pub(super) fn has_shown_no_tickets(&self) -> bool {
        self.first_calls == FirstCalls::Several { had_no_ticket: true }
    }

    /// How far the calls are known to have got. `sends_no_tickets` is what other connections show of the upstream.
    pub(super) fn progress(&self, sends_no_tickets: bool) -> Progress {
        match (self.first_calls, self.phase) {
            (_, Phase::Handshake { .. } | Phase::Untimed) => Progress::Unknown,
            (FirstCalls::None, Phase::Idle { .. }) => Progress::Unused,
            (FirstCalls::One, Phase::Idle { .. } | Phase::Replying { .. })
                if sends_no_tickets || !self.may_have_only_a_ticket() =>
            {
                Progress::FirstCallAnswered
            }
            (FirstCalls::Several { .. }, _) => Progress::LaterCalls,
            _ => Progress::Unknown,
        }
    }

    fn client_sent_in_handshake(&mut self, mut data: &[u8], now: Instant) -> Option<Call> {
        while let Some(Record { content_type, length }) = self.client_records.next(&mut data) {
            if !matches!(self.phase, Phase::Handshake { .. }) {
                self.note_request(length, now);
                continue;
            }
            let is_tls13 = self.tickets == Tickets::Possible;
            match (content_type, length) {
                (ALERT, PLAIN_ALERT_BYTES) | (APPLICATION_DATA, TLS13_ALERT_BYTES) => {
                    self.phase = Phase::Untimed;
                    return Some(Call::new(self.opened_at, now, Outcome::Rejected));
                }
                // This is TLS 1.2's `close_notify`, on a connection that was never used.
                (ALERT, _) => {}
                (APPLICATION_DATA, _) if !is_tls13 => {
                    self.first_calls = FirstCalls::One;
                    self.phase = Phase::Waiting { began: now, reply_bytes: 0 };
                }
                (APPLICATION_DATA, _) if TLS13_FINISHED_BYTES.contains(&length) => {
                    self.phase = Phase::Idle { last_began: now };
                }
                // The client's certificate comes before its Finished.
                (APPLICATION_DATA, _) => {}
                _ => self.phase = Phase::Handshake { awaits_upstream_since: Some(now) },
            }
        }
        None
    }

    fn upstream_sent_in_handshake(&mut self, mut data: &[u8]) {
        while let Some(record) = self.upstream_records.next(&mut data) {
            // Only in TLS 1.3 does the server send such a record before the client does.
            if record.content_type == APPLICATION_DATA {
                self.tickets = Tickets::Possible;
            }
            if record.content_type != ALERT {
                self.phase = Phase::Handshake { awaits_upstream_since: None };
            }
        }
    }

    fn upstream_sent_tickets_or_reply(&mut self, mut data: &[u8], now: Instant) {
        while let Some(Record { length, .. }) = self.upstream_records.next(&mut data) {
            match self.tickets {
                _ if length < MIN_MESSAGE_BYTES => {}
                Tickets::Possible => self.tickets = Tickets::PerhapsOne { length },
                Tickets::PerhapsOne { length: first } if length == first => {
                    self.tickets = Tickets::NoMore;
                    if let Phase::Replying { began, .. } = self.phase {
                        self.phase = Phase::Waiting { began, reply_bytes: 0 };
                    }
                    continue;
                }
                Tickets::PerhapsOne { .. } | Tickets::NoMore => self.tickets = Tickets::NoMore,
            }
            self.note_reply(length, now);
        }
    }

    fn note_request(&mut self, length: usize, now: Instant) -> Option<Call> {
        if length < MIN_MESSAGE_BYTES {
            return None;
        }
        self.first_calls = match (self.first_calls, self.phase) {
            (FirstCalls::None, Phase::Idle { .. }) => FirstCalls::One,
            (FirstCalls::One, Phase::Replying { last_at, .. }) if now - last_at < LONGEST_PAUSE_IN_REQUEST => {
                FirstCalls::Unclear
            }
            (FirstCalls::One, Phase::Idle { .. } | Phase::Replying { .. }) => {
                FirstCalls::Several { had_no_ticket: self.may_have_only_a_ticket() }
            }
            (unchanged, _) => unchanged,
        };
        let previous = match self.phase {
            Phase::Idle { .. } => None,
            // A ticket has come between two records of the request. If it was a reply after all, then two very quick
            // calls count as one, which misleads less than a quick reply from a pod that may never answer.
            Phase::Replying { began, last_at }
                if self.may_have_only_a_ticket()
                    && last_at - began < LATEST_TICKET_IN_REQUEST
                    && now - last_at < LONGEST_PAUSE_IN_REQUEST =>
            {
                self.tickets = Tickets::NoMore;
                self.phase = Phase::Waiting { began, reply_bytes: 0 };
                return None;
            }
            Phase::Replying { began, last_at } => {
                self.tickets = Tickets::NoMore;
                Some(Call::new(began, last_at, Outcome::Answered))
            }
            Phase::Handshake { .. } | Phase::Waiting { .. } | Phase::Untimed => return None,
        };
        self.phase = Phase::Waiting { began: now, reply_bytes: 0 };
        previous
    }

    fn note_reply(&mut self, length: usize, now: Instant) {
        self.phase = match self.phase {
            Phase::Waiting { began, reply_bytes } => match reply_bytes.saturating_add(length) {
                reply_bytes if reply_bytes < MIN_MESSAGE_BYTES => Phase::Waiting { began, reply_bytes },
                _ => Phase::Replying { began, last_at: now },
            },
            _ if length < MIN_MESSAGE_BYTES => return,
            // No call lasts this long, so the upstream is sending a stream.
            Phase::Idle { last_began: began } | Phase::Replying { began, .. } if now - began > LONGEST_CALL => {
                Phase::Untimed
            }
            Phase::Replying { began, .. } => Phase::Replying { began, last_at: now },
            Phase::Idle { .. } | Phase::Handshake { .. } | Phase::Untimed => return,
        };
    }

    fn may_have_only_a_ticket(&self) -> bool {
        matches!(self.tickets, Tickets::PerhapsOne { .. })
    }

    /// Whether a client that leaves `now` has waited in vain after a ticket that arrived at `last_at`.
    ///
    /// A webhook's timeout is a whole number of seconds. A client that has its reply leaves at once, or at any time.
    fn has_timed_out(&self, last_at: Instant, now: Instant) -> bool {
        let into_second = Duration::from_nanos((now - self.opened_at + TIMEOUT_TOLERANCE).subsec_nanos().into());
        self.may_have_only_a_ticket() && now - last_at > 2 * TIMEOUT_TOLERANCE && into_second <= 2 * TIMEOUT_TOLERANCE
    }

    fn stop_timing(&mut self) -> Option<Call> {
        self.phase = Phase::Untimed;
        None
    }
}

impl Call {
    fn new(began: Instant, ended: Instant, outcome: Outcome) -> Self {
        Self { began, duration: ended - began, outcome }
    }
}

#[derive(Clone, Copy)]
enum Phase {
    Handshake {
        awaits_upstream_since: Option<Instant>,
    },
    /// No call is in progress.
    Idle {
        last_began: Instant,
    },
    /// A request has begun. The upstream has since sent `reply_bytes`, which are too few for a reply.
    Waiting {
        began: Instant,
        reply_bytes: usize,
    },
    /// The upstream has replied, and may send more.
    Replying {
        began: Instant,
        last_at: Instant,
    },
    /// The connection has ended, or carries something other than calls.
    Untimed,
}

/// How many requests the client has begun.
#[derive(Clone, Copy, PartialEq)]
enum FirstCalls {
    None,
    One,
    Several {
        had_no_ticket: bool,
    },
    /// What looked like a second request may have been the rest of the first, with a ticket in between.
    Unclear,
}

/// Whether the upstream's next record can be a session ticket.
#[derive(Clone, Copy, PartialEq)]
enum Tickets {
    /// The protocol is TLS 1.3, and the upstream has sent nothing since the handshake.
    Possible,
    /// It has sent one record, of this length.
    PerhapsOne {
        length: usize,
    },
    NoMore,
}

/// Slightly more than the 30 s for which the API server waits at most.
pub(super) const LONGEST_CALL: Duration = Duration::from_secs(31);
/// The pause after which a reply counts as complete.
const QUIET_TIME: Duration = Duration::from_secs(1);
/// How soon after the start of a request a ticket must arrive, to fall between two of its records.
const LATEST_TICKET_IN_REQUEST: Duration = Duration::from_millis(10);
/// A client that has been silent for this long is not in the middle of writing a request.
const LONGEST_PAUSE_IN_REQUEST: Duration = Duration::from_millis(50);
/// How far from a whole second the client's timeout may be seen to fall.
const TIMEOUT_TOLERANCE: Duration = Duration::from_millis(100);
/// Fewer bytes than this are no review and no reply. An alert or a key update takes under 32 with today's ciphers.
const MIN_MESSAGE_BYTES: usize = 64;
const PLAIN_ALERT_BYTES: usize = 2;
/// An alert, its inner content type, and an authentication tag of 16 bytes.
const TLS13_ALERT_BYTES: usize = 19;
/// The record that holds a Finished message, with SHA-256 and with SHA-384.
const TLS13_FINISHED_BYTES: [usize; 2] = [53, 69];

#[cfg(test)]
mod tests;
