//! Accounting for one connection: its share of the metrics, and its line in the access log.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use metrics::{Counter, Gauge, counter, gauge};
use tokio::time::Instant;
use tracing::info;

use crate::gateway::attempts::UpstreamInfo;
use crate::gateway::refusal::ResolvedDestination;
use crate::io::destination::Destination;

/// The `tracing` target of the access log. Its lines cost nothing unless the subscriber lets it through.
pub const ACCESS_LOG: &str = "access";

/// The metrics that all connections of a gateway, or of an agent, add to. They are looked up once.
pub(crate) struct ConnectionMetrics {
    open: Gauge,
    sent: Counter,
    received: Counter,
}

impl ConnectionMetrics {
    pub(crate) fn named(open: &'static str, bytes: &'static str) -> Self {
        let [sent, received] = ["sent", "received"].map(|direction| counter!(bytes, "direction" => direction));
        Self { open: gauge!(open), sent, received }
    }

    pub(crate) fn start_record(&self, entrance: &'static str, destination: Destination) -> AccessRecord {
        let meter = |total: &Counter| ByteCounter { bytes: AtomicU64::new(0), total: Some(total.clone()) };
        AccessRecord {
            entrance,
            destination,
            subject: None,
            taken: None,
            result: "cut",
            traffic: Traffic { sent: meter(&self.sent), received: meter(&self.received) },
            started: Instant::now(),
            open: self.open.clone(),
        }
    }
}

/// One connection. Its line is written on drop, so that one which a stop cuts has a line too.
pub(crate) struct AccessRecord {
    entrance: &'static str,
    destination: Destination,
    pub(crate) subject: Option<ResolvedDestination>,
    taken: Option<UpstreamInfo>,
    /// What to log if it ends now.
    pub(crate) result: &'static str,
    pub(crate) traffic: Traffic,
    started: Instant,
    open: Gauge,
}

impl AccessRecord {
    /// From here on it counts as open.
    pub(crate) fn connected(&mut self, taken: UpstreamInfo) {
        if self.taken.replace(taken).is_none() {
            self.open.increment(1);
        }
    }
}

impl Drop for AccessRecord {
    fn drop(&mut self) {
        if self.taken.is_some() {
            self.open.decrement(1);
        }
        let taken = self.taken.as_ref();
        info!(
            target: ACCESS_LOG,
            entrance = self.entrance,
            destination = self.destination.to_string(),
            subject = self.subject.as_ref().map(ToString::to_string),
            path = taken.map(|taken| taken.path),
            node = taken.and_then(|taken| Some(taken.node.as_ref()?.as_str())),
            backend = taken.map(|taken| taken.address.to_string()),
            result = self.result,
            sent = self.traffic.sent.bytes(),
            received = self.traffic.received.bytes(),
            duration_ms = u64::try_from(self.started.elapsed().as_millis()).unwrap_or(u64::MAX),
            "connection"
        );
    }
}

/// The bytes sent to a backend, and received from it. The default adds to no metric.
#[derive(Default)]
pub(crate) struct Traffic {
    pub(crate) sent: ByteCounter,
    pub(crate) received: ByteCounter,
}

#[derive(Default)]
pub(crate) struct ByteCounter {
    bytes: AtomicU64,
    total: Option<Counter>,
}

impl ByteCounter {
    /// The total grows as bytes pass, since a connection can last for days.
    pub(crate) fn add(&self, bytes: usize) {
        self.bytes.fetch_add(bytes as u64, Relaxed);
        self.total.iter().for_each(|total| total.increment(bytes as u64));
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }
}
