//! The link between one proxied connection and the record of its webhook.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use hookway_base::lock;
use hookway_cluster::Snapshot;
use tokio::sync::watch;
use tokio::time::Instant;

use super::call_timer::{Call, CallTimer};
use super::moves::{Candidate, Move, MoveReason};
use super::pool::PoolEntry;
use super::replica::EndpointId;
use super::webhook::WebhookReplicas;
use crate::io::copy::{MAX_RETRIED_REQUEST_BYTES, Movable, Progress, Side, TrafficObserver, Urgency};

/// A connection to a webhook whose calls are timed and recorded, and which can be moved to another replica.
pub(in crate::gateway) struct TimedConnection {
    webhook: Arc<WebhookReplicas>,
    /// It is `None` for the host of an ExternalName Service.
    endpoint: Option<EndpointId>,
    /// Whether the gateway chose the endpoint.
    is_steered: bool,
    opened_at: Instant,
    state: Mutex<State>,
    move_urgency: watch::Sender<Urgency>,
}

impl TimedConnection {
    /// Why the connection is being moved, if it is.
    pub(in crate::gateway) fn move_reason(&self) -> Option<MoveReason> {
        lock(&self.state).move_reason
    }

    pub(super) fn new(webhook: Arc<WebhookReplicas>, entry: PoolEntry, is_steered: bool, opened_at: Instant) -> Self {
        let endpoint = entry.endpoint();
        let state = Mutex::new(State { timer: CallTimer::new(opened_at), entry, request_bytes: 0, move_reason: None });
        Self { webhook, endpoint, is_steered, opened_at, state, move_urgency: watch::Sender::default() }
    }

    /// Records a call whose reply is complete by `now`. Returns the endpoint and the start of a call that is waiting.
    pub(super) fn poll(&self, now: Instant) -> Option<(EndpointId, Instant)> {
        self.update(|state| {
            if now - self.opened_at > LONGEST_DIAL {
                state.entry.end_dial();
            }
            state.timer.poll(now)
        });
        self.endpoint.zip(lock(&self.state).timer.waiting_since())
    }

    /// Describes the connection for a decision to move it. It is `None` unless it is known to carry calls to a pod.
    pub(super) fn as_candidate(&self, snapshot: &Snapshot) -> Option<Candidate> {
        let endpoint = self.endpoint?;
        let listings = snapshot.endpoints_at(endpoint.address.ip()).filter(|listed| listed.pod == endpoint.pod);
        let is_terminating = listings.map(|listed| listed.readiness.is_terminating()).max();
        let state = lock(&self.state);
        let candidate =
            Candidate { endpoint, is_steered: self.is_steered, is_terminating, moving_for: state.move_reason };
        state.timer.is_past_handshake().then_some(candidate)
    }

    /// Starts to move the connection, or with `None` calls that off.
    pub(super) fn set_move(&self, planned: Option<Move>) {
        lock(&self.state).move_reason = planned.map(|planned| planned.reason);
        let urgency = planned.map_or(Urgency::None, |planned| planned.urgency);
        self.move_urgency.send_if_modified(|current| std::mem::replace(current, urgency) != urgency);
    }

    fn update(&self, step: impl FnOnce(&mut State) -> Option<Call>) {
        let ended = step(&mut lock(&self.state));
        if let Some(call) = ended {
            self.webhook.record(self.endpoint, &call);
        }
    }
}

impl TrafficObserver for TimedConnection {
    fn sent(&self, sender: Side, data: &[u8]) {
        let pool = &self.webhook.pool;
        self.update(|state| {
            let had_shown_no_tickets = state.timer.has_shown_no_tickets();
            let ended = state.timer.sent(sender, data, Instant::now());
            if state.timer.is_past_handshake() {
                state.entry.end_dial();
            }
            if let Some(endpoint) = self.endpoint
                && state.timer.has_shown_no_tickets() != had_shown_no_tickets
            {
                pool.note_no_tickets(endpoint);
            }
            state.request_bytes = match sender {
                Side::Client => state.request_bytes.saturating_add(data.len()),
                Side::Upstream => 0,
            };
            if state.request_bytes > MAX_RETRIED_REQUEST_BYTES {
                pool.note_large_request();
            }
            ended
        });
    }

    fn closed(&self, side: Side) {
        self.update(|state| state.timer.closed(side, Instant::now()));
    }
}

impl Movable for TimedConnection {
    fn subscribe(&self) -> watch::Receiver<Urgency> {
        self.move_urgency.subscribe()
    }

    fn progress(&self) -> Progress {
        let sends_no_tickets = self.endpoint.is_some_and(|endpoint| self.webhook.pool.sends_no_tickets(endpoint));
        lock(&self.state).timer.progress(sends_no_tickets)
    }

    fn is_client_dialling(&self) -> bool {
        self.webhook.pool.is_dialling()
    }
}

/// A call that is still open here was ended by the gateway, which is no fault of the replica's.
impl Drop for TimedConnection {
    fn drop(&mut self) {
        self.closed(Side::Client);
    }
}

struct State {
    timer: CallTimer,
    entry: PoolEntry,
    /// What the client has sent since the upstream last did.
    request_bytes: usize,
    move_reason: Option<MoveReason>,
}

/// After this long, a client is no longer taken to be waiting for a connection whose handshake was not seen to end.
const LONGEST_DIAL: Duration = Duration::from_secs(1);
