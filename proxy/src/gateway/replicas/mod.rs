//! The replicas of each admission and conversion webhook: how quickly they reply, and which to dial last.
//!
//! - Each proxied connection has a [`call_timer`], which finds the calls in its encrypted bytes. The calls go into the
//!   [`statistics`] of the webhook and of the [`replica`], and into the replica's [`call_history`].
//! - The [`monitor`] checks the replicas in the background, and keeps the results in their [`check_history`].
//! - From both histories, [`outliers`] finds the replicas that are worse than their siblings, and [`ejection`] decides
//!   which of those are out of service.
//! - A dial asks the [`webhook`] for the order of the endpoints and, for a Service that is to fail fast, whether they
//!   are all dead. The order depends on how many connections each has in the [`pool`].
//! - [`moves`] decides which open connections should leave their replica.

mod call_history;
mod call_timer;
mod check_history;
mod ejection;
mod monitor;
mod moves;
mod outliers;
mod pool;
mod replica;
mod statistics;
mod timed_connection;
mod tls_records;
mod webhook;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use hookway_base::lock;
use hookway_cluster::status::{ReplyStatus, WebhookStatus};
use hookway_cluster::{Cluster, Key, Snapshot};
use tokio::time::Instant;

pub(super) use self::monitor::ReplicaMonitor;
pub use self::moves::MoveOptions;
pub(super) use self::moves::MoveReason;
pub(super) use self::pool::PoolEntry;
pub(super) use self::replica::EndpointId;
pub(super) use self::timed_connection::TimedConnection;
pub(super) use self::webhook::WebhookReplicas;
use super::health_check::{MAX_WEBHOOKS, label};
use crate::io::destination::{ResolvedDestination, ServicePort};

/// The figures of one webhook's Service port, for the metrics.
#[non_exhaustive]
pub struct WebhookFigures {
    /// The Service port as `namespace/name:port`, in printable ASCII.
    pub webhook: String,
    /// It is `None` if the port's calls are not timed.
    pub replies: Option<ReplyStatus>,
    /// How many of its endpoints are ejected.
    pub ejected: usize,
    /// Whether connections to it are being refused at once, because all its endpoints are dead.
    pub is_failing_fast: bool,
}

/// The replicas of each webhook, by the Service port that the API server calls.
#[derive(Default)]
pub(super) struct ReplicaRegistry {
    by_port: Mutex<BTreeMap<ServicePort, Arc<WebhookReplicas>>>,
}

impl ReplicaRegistry {
    /// Returns the replicas of the webhook that a connection to `resolved` is for, if it is for one.
    pub(super) fn find(&self, snapshot: &Snapshot, resolved: &ResolvedDestination) -> Option<Arc<WebhookReplicas>> {
        // A webhook's first connection can arrive before the monitor has seen the webhook, and may last for days.
        self.get_or_add(called_port(snapshot, resolved)?, snapshot)
    }

    /// Adds what is known about the replicas to the `status` of one Service port.
    pub(super) fn describe(&self, status: &mut WebhookStatus) {
        let port = ServicePort { service: Key::new(&status.service), port: status.port };
        let Some(webhook) = lock(&self.by_port).get(&port).cloned() else { return };
        let now = Instant::now();
        if let Some(report) = webhook.report(now) {
            status.replies = report.replies;
            status.failing_fast = report.is_failing_fast;
            status.pods = webhook.pods(now);
        }
    }

    pub(super) fn figures(&self) -> Vec<WebhookFigures> {
        let now = Instant::now();
        let figures = |webhook: &Arc<WebhookReplicas>| {
            let webhook::WebhookReport { replies, ejected, is_failing_fast } = webhook.report(now)?;
            Some(WebhookFigures { webhook: label(&webhook.port), replies, ejected, is_failing_fast })
        };
        self.all().iter().filter_map(figures).collect()
    }

    /// Brings the webhooks and their replicas up to date with the cluster.
    fn follow(&self, cluster: &Cluster) {
        // Any webhook that a dial adds after this line is left alone, because it may be newer than the snapshot.
        let known = self.all();
        let snapshot = cluster.snapshot();
        let mut called = BTreeMap::<_, BTreeSet<_>>::new();
        for call in snapshot.calls() {
            called.entry(ServicePort { service: call.service.clone(), port: call.port }).or_default();
        }
        called.retain(|port, _| snapshot.serves_webhook(&port.service));
        for call in snapshot.verified_calls() {
            if let Some(calls) = called.get_mut(&ServicePort { service: call.service.clone(), port: call.port }) {
                calls.insert(call);
            }
        }
        for webhook in known.into_iter().filter(|webhook| !called.contains_key(&webhook.port)) {
            webhook.retire();
            let mut by_port = lock(&self.by_port);
            // Apart from the map and this loop, only connections hold a webhook.
            if Arc::strong_count(&webhook) == 2 {
                by_port.remove(&webhook.port);
            }
        }
        for (port, calls) in called {
            if let Some(webhook) = self.get_or_add(port, &snapshot) {
                webhook.follow_endpoints(&snapshot);
                webhook.follow_calls(calls.into_iter().cloned().collect());
            }
        }
    }

    fn get_or_add(&self, port: ServicePort, snapshot: &Snapshot) -> Option<Arc<WebhookReplicas>> {
        let mut by_port = lock(&self.by_port);
        if by_port.len() >= MAX_WEBHOOKS && !by_port.contains_key(&port) {
            return None;
        }
        Some(by_port.entry(port.clone()).or_insert_with(|| Arc::new(WebhookReplicas::new(port, snapshot))).clone())
    }

    fn all(&self) -> Vec<Arc<WebhookReplicas>> {
        lock(&self.by_port).values().cloned().collect()
    }
}

/// The Service port, as a webhook's configuration names it, that a connection to `resolved` is for.
fn called_port(snapshot: &Snapshot, resolved: &ResolvedDestination) -> Option<ServicePort> {
    let key = resolved.service()?.key;
    let service = snapshot.service(key.as_str())?;
    let numbers: BTreeSet<_> = snapshot.calls_to(key).map(|call| call.port).collect();
    let mut called = numbers.into_iter().map(|port| ServicePort { service: key.clone(), port });
    let found = called.find(|called| match resolved {
        // A relayed webhook's configuration names the port that the relay has added.
        ResolvedDestination::Service(asked) => service.original_port(asked.port) == service.original_port(called.port),
        ResolvedDestination::Endpoint { address, .. } => {
            usable_endpoints(snapshot, called).iter().any(|id| id.address == *address)
        }
        ResolvedDestination::Kubelet(_) | ResolvedDestination::Other(_) => false,
    });
    found.filter(|_| snapshot.serves_webhook(key))
}

/// The endpoints that a new connection to `port` can go to.
fn usable_endpoints(snapshot: &Snapshot, port: &ServicePort) -> Vec<EndpointId> {
    let Some(service) = snapshot.service(port.service.as_str()) else { return Vec::new() };
    let Some(port) = service.tcp_ports().find(|own| own.number == service.original_port(port.port)) else {
        return Vec::new();
    };
    let usable = snapshot.endpoints_for_port(&service.key, port).usable;
    usable.iter().map(|usable| EndpointId { pod: usable.endpoint.pod, address: usable.address }).collect()
}
