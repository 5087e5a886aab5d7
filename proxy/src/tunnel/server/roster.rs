//! Publishing the list of a gateway's agents, for `hookway status --cluster` and the doctor.

use std::sync::Arc;
use std::time::Duration;

use hookway_base::host;
use hookway_base::text::printable_ascii;
use hookway_cluster::Reflector;
use hookway_cluster::membership::{self, Peer};
use hookway_cluster::roster::Roster;
use k8s_openapi::api::coordination::v1::Lease;
use kube::Client;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::context::ServerState;

/// Keeps the Lease that lists this gateway's agents. It writes when the list changes, and otherwise once an hour.
pub(super) struct RosterPublisher {
    pub(super) server: Arc<ServerState>,
    pub(super) client: Client,
    pub(super) namespace: String,
    /// The gateways' membership Leases.
    pub(super) gateways: Reflector<Lease>,
    /// Why the published list is not up to date, if it is not.
    pub(super) problem: watch::Sender<Option<String>>,
}

/// The problem until the first list is published.
pub(super) const JUST_STARTED: &str = "it has only just started";

impl RosterPublisher {
    pub(super) async fn run(self) {
        let tunnels = &self.server.context.tunnels;
        let mut written: Option<(Lease, Instant)> = None;
        loop {
            sleep(POLL_INTERVAL).await;
            // Agents that are still reconnecting, or that are leaving for a successor, would be listed as missing.
            if tunnels.has_just_started() || self.server.context.shutdown.is_draining() {
                continue;
            }
            let Some(membership) = self.own_lease() else { continue };
            let Some(roster) = tunnels.roster(&*self.server.certs.ready().await) else {
                self.report(Some("it has more agents than a Lease can list".into()));
                sleep(MAX_PAUSE).await;
                continue;
            };
            let lease = roster.to_lease(&membership);
            if written.as_ref().is_none_or(|(last, at)| *last != lease || at.elapsed() > REWRITE_INTERVAL) {
                let result = membership::apply_lease(&self.client, &self.namespace, &lease).await;
                written = result.is_ok().then(|| (lease, Instant::now()));
                self.report(result.err().map(|error| error.to_string()));
            }
            sleep(pause_after(&roster)).await;
        }
    }

    fn own_lease(&self) -> Option<Lease> {
        self.gateways.latest()?.values().find(|lease| Peer::of(lease).host == host::name()).cloned()
    }

    /// Of a run of failures, only the first is reported. Their words can differ, and each report is itself a write.
    fn report(&self, problem: Option<String>) {
        if let Some(problem) = &problem {
            if self.problem.borrow().as_ref().is_some_and(|reported| reported != JUST_STARTED) {
                return;
            }
            warn!("`hookway status --cluster` cannot show this gateway's agents: {problem}");
        }
        self.problem.send_replace(problem.map(|problem| printable_ascii(&problem, MAX_PROBLEM_BYTES)));
    }
}

/// A longer list is built and written less often, because each version of it stays in etcd until a compaction.
fn pause_after(roster: &Roster) -> Duration {
    Duration::from_millis(4000 + 12 * roster.len() as u64).min(MAX_PAUSE)
}

const MAX_PROBLEM_BYTES: usize = 400;
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(59);
/// How soon a list that someone has deleted or edited is restored.
const REWRITE_INTERVAL: Duration = Duration::from_hours(1);
