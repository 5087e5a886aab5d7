//! The background task that checks the replicas of every webhook, ejects and restores them, and moves connections.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, MissedTickBehavior, interval};
use tracing::{info, warn};

use super::check_history::CheckOutcome;
use super::ejection::Change;
use super::moves::MoveOptions;
use super::webhook::{StartedCheck, WebhookReplicas};
use crate::gateway::Gateway;
use crate::gateway::health_check::{CheckError, distrust, read_through};
use crate::gateway::refusal::Refusal;

/// The task that keeps a gateway's [`ReplicaRegistry`](super::ReplicaRegistry) up to date.
pub(in crate::gateway) struct ReplicaMonitor {
    pub(in crate::gateway) gateway: Arc<Gateway>,
    /// How often to check a replica that gives no cause for it. With `None`, there are no checks at all.
    pub(in crate::gateway) check_interval: Option<Duration>,
    pub(in crate::gateway) ejects: bool,
    pub(in crate::gateway) moves: MoveOptions,
}

impl ReplicaMonitor {
    /// Runs until the drain.
    pub(in crate::gateway) async fn run(self) {
        let cluster = self.gateway.cluster();
        let mut changes = cluster.changes();
        changes.mark_changed();
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut checks = FuturesUnordered::new();
        loop {
            tokio::select! {
                () = self.gateway.shutdown().draining() => return,
                Some(()) = checks.next() => continue,
                _ = ticks.tick() => {}
            }
            if changes.borrow_and_update().has_changed() {
                self.gateway.replicas.follow(cluster);
            }
            let webhooks = self.gateway.replicas.all();
            let now = Instant::now();
            for webhook in &webhooks {
                webhook.sweep(now);
                if self.ejects {
                    for change in webhook.review(self.check_interval.is_some(), now) {
                        self.report(webhook, &change);
                    }
                }
                webhook.move_connections(self.moves, &cluster.load(), now);
            }
            let started = self.start_checks(&webhooks, MAX_CONCURRENT_CHECKS - checks.len(), now);
            checks.extend(started.into_iter().map(|(webhook, check)| self.check_and_record(webhook, check)));
        }
    }

    /// Starts up to `limit` of the checks that are due, those that have waited longest first.
    fn start_checks(
        &self,
        webhooks: &[Arc<WebhookReplicas>],
        limit: usize,
        now: Instant,
    ) -> Vec<(Arc<WebhookReplicas>, StartedCheck)> {
        let Some(interval) = self.check_interval else { return Vec::new() };
        let mut due = Vec::new();
        for webhook in webhooks {
            due.extend(webhook.due_checks(interval, self.ejects, now).into_iter().map(|(at, id)| (at, id, webhook)));
        }
        due.sort_by_key(|(at, ..)| *at);
        let chosen = due.into_iter().take(limit);
        chosen.filter_map(|(_, id, webhook)| Some((webhook.clone(), webhook.start_check(id, now)?))).collect()
    }

    async fn check_and_record(&self, webhook: Arc<WebhookReplicas>, check: StartedCheck) {
        webhook.finish_check(&check, self.check(&check).await);
        // A terminating pod's connections may have been waiting for this, and it can exit before the next tick.
        webhook.move_connections(self.moves, &self.gateway.cluster().load(), Instant::now());
    }

    /// Makes a TLS handshake with the replica for each name by which the API server calls it.
    async fn check(&self, check: &StartedCheck) -> CheckOutcome {
        let destination = check.endpoint.address.into();
        for calls in check.calls.chunk_by(|a, b| a.url_host == b.url_host) {
            let presented = match read_through(&self.gateway.dialer, &destination, calls[0].server_name()).await {
                Ok((_, presented)) => presented,
                Err(CheckError::Refused(Refusal::Unreachable { reason, failures, .. })) => {
                    return CheckOutcome::Unreachable(reason, failures);
                }
                Err(error) if error.is_stalled_handshake() => return CheckOutcome::Stalled,
                Err(_) => return CheckOutcome::Inconclusive,
            };
            if let Some(reason) = calls.iter().find_map(|call| distrust(call, &presented, "it")) {
                return CheckOutcome::Untrusted(reason);
            }
        }
        CheckOutcome::Passed
    }

    fn report(&self, webhook: &WebhookReplicas, change: &Change) {
        let port = &webhook.port;
        match change {
            Change::Ejected(text) => warn!("of the webhook {port}, {text}"),
            Change::PutOnTrial(text) | Change::Restored(text) => info!("of the webhook {port}, {text}"),
        }
        let snapshot = self.gateway.cluster().load();
        let (Some(events), Some(service)) = (&self.gateway.events, snapshot.service(port.service.as_str())) else {
            return;
        };
        match change {
            Change::Ejected(text) => events.record_ejection(service, text),
            Change::Restored(text) => events.record_restoration(service, text),
            Change::PutOnTrial(_) => {}
        }
    }
}

const TICK: Duration = Duration::from_millis(250);
const MAX_CONCURRENT_CHECKS: usize = 128;
