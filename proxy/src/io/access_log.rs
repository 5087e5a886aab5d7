//! Accounting for one connection: what it adds to the metrics, and its line in the access log.

use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use hookway_cluster::Key;
use hookway_cluster::status::{PathKind, RefusalCode};
use metrics::{Counter, Gauge, counter, gauge};
use tokio::time::Instant;
use tracing::info;

use super::destination::{Destination, ResolvedDestination};

/// The `tracing` target of the access log. Its lines cost nothing unless the subscriber enables this target.
pub const ACCESS_LOG: &str = "access";

/// The metrics that all connections of a gateway, or of an agent, add to. They are looked up once, at the start.
pub(crate) struct ConnectionMetrics {
    open: Gauge,
    sent: Counter,
    received: Counter,
}

impl ConnectionMetrics {
    /// Registers the gauge of open connections and the counter of bytes under these names.
    pub(crate) fn named(open_gauge: &'static str, bytes_counter: &'static str) -> Self {
        Self {
            open: gauge!(open_gauge),
            sent: counter!(bytes_counter, "direction" => "sent"),
            received: counter!(bytes_counter, "direction" => "received"),
        }
    }

    /// Starts the record of a connection that has arrived at `listener` and asks for `destination`.
    pub(crate) fn start_record(&self, listener: &'static str, destination: Destination) -> AccessRecord {
        let adding_to = |total: &Counter| ByteCounter { bytes: AtomicU64::new(0), total: Some(total.clone()) };
        AccessRecord {
            listener,
            destination,
            resolved: None,
            upstream: None,
            outcome: ConnectionOutcome::Terminated,
            traffic: Traffic { sent: adding_to(&self.sent), received: adding_to(&self.received) },
            started: Instant::now(),
            open: self.open.clone(),
        }
    }
}

/// What the access log says about one connection.
///
/// The line is written on drop, so that a connection whose task is cancelled by a shutdown has a line too.
pub(crate) struct AccessRecord {
    listener: &'static str,
    destination: Destination,
    /// The cluster object that the destination names, once that is known.
    pub(crate) resolved: Option<ResolvedDestination>,
    upstream: Option<UpstreamInfo>,
    /// The outcome to log if the record is dropped now.
    pub(crate) outcome: ConnectionOutcome,
    pub(crate) traffic: Traffic,
    started: Instant,
    open: Gauge,
}

impl AccessRecord {
    /// Records that the upstream connection has been made. From now on the connection counts as open.
    pub(crate) fn set_upstream(&mut self, upstream: UpstreamInfo) {
        if self.upstream.is_none() {
            self.open.increment(1);
        }
        self.upstream = Some(upstream);
    }
}

impl Drop for AccessRecord {
    fn drop(&mut self) {
        if self.upstream.is_some() {
            self.open.decrement(1);
        }
        let upstream = self.upstream.as_ref();
        info!(
            target: ACCESS_LOG,
            entrance = self.listener,
            destination = self.destination.to_string(),
            subject = self.resolved.as_ref().map(ToString::to_string),
            path = upstream.map(|upstream| upstream.path.as_str()),
            node = upstream.and_then(|upstream| upstream.node.as_ref()).map(Key::as_str),
            backend = upstream.map(|upstream| upstream.address.to_string()),
            result = self.outcome.as_str(),
            sent = self.traffic.sent.bytes(),
            received = self.traffic.received.bytes(),
            duration_ms = u64::try_from(self.started.elapsed().as_millis()).unwrap_or(u64::MAX),
            "connection"
        );
    }
}

/// How a connection ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ConnectionOutcome {
    /// Both peers closed it with FIN.
    Closed,
    /// A peer reset it or left early, or it timed out.
    Broken,
    /// Hookway ended it, because this process or the agent on its path is stopping.
    Terminated,
    /// A gateway ended it, because its pod had left the Service.
    Evicted,
    /// A gateway ended it, so that its client would connect to another replica of the webhook.
    Moved,
    /// It was refused, so there was no upstream connection.
    Refused(RefusalCode),
    /// An agent could not dial the endpoint.
    DialFailed,
    /// The gateway gave up while an agent was still dialling.
    Abandoned,
}

impl ConnectionOutcome {
    /// The value of the access log's `result` field.
    fn as_str(self) -> &'static str {
        match self {
            Self::Closed => "closed",
            Self::Broken => "broken",
            Self::Terminated => "cut",
            Self::Evicted => "evicted",
            Self::Moved => "moved",
            Self::Refused(code) => code.as_str(),
            Self::DialFailed => "failed",
            Self::Abandoned => "abandoned",
        }
    }
}

/// Where an upstream connection goes, and by which path.
#[derive(Clone, Debug)]
pub(crate) struct UpstreamInfo {
    /// The endpoint that answered.
    pub(crate) address: SocketAddr,
    pub(crate) path: PathKind,
    /// The node of the agent that dialled. It is `None` for a direct dial.
    pub(crate) node: Option<Key>,
}

/// The bytes that one connection has sent upstream and received from there. The default value adds to no metric.
#[derive(Default)]
pub(crate) struct Traffic {
    pub(crate) sent: ByteCounter,
    pub(crate) received: ByteCounter,
}

/// Counts the bytes of one direction of a connection.
#[derive(Default)]
pub(crate) struct ByteCounter {
    bytes: AtomicU64,
    /// The metric for all connections. It grows as bytes pass, because a connection can last for days.
    total: Option<Counter>,
}

impl ByteCounter {
    pub(crate) fn add(&self, bytes: usize) {
        self.bytes.fetch_add(bytes as u64, Relaxed);
        if let Some(total) = &self.total {
            total.increment(bytes as u64);
        }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }
}
