//! The link between one proxied connection and the record of its webhook.

use std::sync::{Arc, Mutex};

use hookway_base::lock;
use tokio::time::Instant;

use super::call_timer::{Call, CallTimer};
use super::replica::EndpointId;
use super::webhook::WebhookReplicas;
use crate::io::copy::{Side, TrafficObserver};

/// A connection to a webhook whose calls are timed and recorded.
pub(in crate::gateway) struct TimedConnection {
    webhook: Arc<WebhookReplicas>,
    /// It is `None` for the host of an ExternalName Service.
    endpoint: Option<EndpointId>,
    timer: Mutex<CallTimer>,
}

impl TimedConnection {
    pub(super) fn new(webhook: Arc<WebhookReplicas>, endpoint: Option<EndpointId>, opened_at: Instant) -> Self {
        Self { webhook, endpoint, timer: Mutex::new(CallTimer::new(opened_at)) }
    }

    /// Records a call whose reply is complete by `now`. Returns the endpoint and the start of a call that is waiting.
    pub(super) fn poll(&self, now: Instant) -> Option<(EndpointId, Instant)> {
        self.update(|timer| timer.poll(now));
        self.endpoint.zip(lock(&self.timer).waiting_since())
    }

    fn update(&self, step: impl FnOnce(&mut CallTimer) -> Option<Call>) {
        let ended = step(&mut lock(&self.timer));
        if let Some(call) = ended {
            self.webhook.record(self.endpoint, &call);
        }
    }
}

impl TrafficObserver for TimedConnection {
    fn sent(&self, sender: Side, data: &[u8]) {
        self.update(|timer| timer.sent(sender, data, Instant::now()));
    }

    fn closed(&self, side: Side) {
        self.update(|timer| timer.closed(side, Instant::now()));
    }
}

/// A call that is still open here was ended by the gateway, which is no fault of the replica's.
impl Drop for TimedConnection {
    fn drop(&mut self) {
        self.closed(Side::Client);
    }
}
