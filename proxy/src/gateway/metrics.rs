//! The metrics of a gateway's connections.

use std::time::Duration;

use hookway_cluster::status::PathKind;
use metrics::{Counter, Histogram, counter, histogram};

use super::listener_kind::ListenerKind;
use super::refusal::Refusal;
use super::replicas::MoveReason;
use crate::io::access_log::ConnectionMetrics;
use crate::io::limiter::LimitKind;

/// The handles of a gateway's metrics.
///
/// They are looked up once. That also makes each series start at zero, so that Prometheus sees its first increase.
pub(super) struct GatewayMetrics {
    pub(super) connections: ConnectionMetrics,
    pub(super) evicted: Counter,
    /// Indexed by [`ListenerKind`].
    connected: [Counter; 4],
    paths: [PathMetrics; 3],
    /// Indexed by [`MoveReason`].
    moved: [Counter; 3],
}

impl GatewayMetrics {
    pub(super) fn new() -> Self {
        for limit in LimitKind::ALL {
            limit_refusals(limit).increment(0);
        }
        Self {
            connections: ConnectionMetrics::named("hookway_proxy_open_connections", "hookway_proxy_bytes_total"),
            evicted: counter!("hookway_proxy_evicted_connections_total"),
            connected: ListenerKind::ALL.map(|listener| connections_total(listener, "connected")),
            paths: [PathKind::Agent, PathKind::OtherAgent, PathKind::Direct].map(PathMetrics::new),
            moved: MoveReason::ALL
                .map(|reason| counter!("hookway_proxy_moved_connections_total", "reason" => reason.as_str())),
        }
    }

    /// Counts a connection whose upstream answered by `path` after `dial_duration`.
    pub(super) fn record_connection(&self, listener: ListenerKind, path: PathKind, dial_duration: Duration) {
        self.connected[listener as usize].increment(1);
        if let Some(metrics) = self.paths.iter().find(|metrics| metrics.path == path) {
            metrics.connections.increment(1);
            metrics.dial_duration.record(dial_duration);
        }
    }

    pub(super) fn record_move(&self, reason: MoveReason) {
        self.moved[reason as usize].increment(1);
    }

    pub(super) fn record_refusal(&self, listener: ListenerKind, refusal: &Refusal) {
        connections_total(listener, refusal.code().as_str()).increment(1);
        if let Refusal::Overloaded { limit, .. } = refusal {
            limit_refusals(*limit).increment(1);
        }
    }
}

struct PathMetrics {
    path: PathKind,
    connections: Counter,
    dial_duration: Histogram,
}

impl PathMetrics {
    fn new(path: PathKind) -> Self {
        Self {
            path,
            connections: counter!("hookway_proxy_paths_total", "path" => path.as_str()),
            dial_duration: histogram!("hookway_proxy_dial_duration_seconds", "path" => path.as_str()),
        }
    }
}

fn connections_total(listener: ListenerKind, result: &'static str) -> Counter {
    counter!("hookway_proxy_connections_total", "entrance" => listener.as_str(), "result" => result)
}

fn limit_refusals(limit: LimitKind) -> Counter {
    counter!("hookway_proxy_limit_refusals_total", "limit" => limit.as_str())
}
