//! The health of each Service port that the API server calls, as real connections and periodic checks show it.
//!
//! A health check works out where the API server sends its calls ([`delivery`]), dials there ([`check`]), reads the
//! certificates that the pod presents ([`certificate`]), and verifies them by the `caBundle` ([`verification`]). It
//! sends no request, which is left to the doctor.

mod arrival;
mod certificate;
mod check;
mod delivery;
mod records;
mod verification;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use hookway_cluster::Kind;
use hookway_cluster::callers::ApiServerDialling;
use metrics::gauge;
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tracing::{info, warn};

pub(super) use self::arrival::test_arrival;
use self::check::Check;
pub(super) use self::check::{CheckError, read_through};
use self::delivery::Evidence;
pub use self::records::WebhookCheck;
use self::records::{DueCheck, Verdict};
pub(super) use self::records::{MAX_WEBHOOKS, WebhookRecords, label};
pub(super) use self::verification::distrust;
use super::Gateway;

/// The task that keeps a gateway's [`WebhookRecords`] up to date.
pub(super) struct HealthChecker {
    pub(super) gateway: Arc<Gateway>,
    /// Looks for the API server on this host. It may block.
    pub(super) find_api_server: Arc<dyn Fn() -> Option<ApiServerDialling> + Send + Sync>,
}

/// What a health check asks of capture.
pub(crate) trait CapturedAddresses: Send + Sync {
    /// Tests that a dial to `address` by the user `uid`, if that is known, is captured. An error says why it is not.
    fn test(&self, address: SocketAddr, uid: Option<u32>) -> BoxFuture<'_, Result<(), String>>;
}

impl HealthChecker {
    /// Follows which Service ports are called and, given an `interval`, checks them. It returns at the drain.
    pub(super) async fn run(self, interval: Option<Duration>) {
        tokio::select! {
            () = self.follow_cluster() => {}
            () = self.follow_tunnels() => {}
            () = self.check_periodically(interval) => {}
            () = self.gateway.shutdown().draining() => {}
        }
    }

    async fn follow_cluster(&self) {
        let cluster = self.gateway.cluster();
        let mut changes = cluster.changes();
        let over_limit = gauge!("hookway_webhooks_over_limit");
        let mut is_starting = true;
        loop {
            let snapshot = cluster.snapshot();
            over_limit.set(self.gateway.webhooks.sync(&snapshot, is_starting) as f64);
            is_starting = !snapshot.has_synced(&Kind::ALL);
            drop(snapshot);
            if !is_starting {
                sleep(POLL_INTERVAL).await;
            }
            let _ = changes.changed().await;
        }
    }

    async fn follow_tunnels(&self) {
        let Gateway { tunnels, webhooks, .. } = &*self.gateway;
        let mut changes = tunnels.changes();
        loop {
            let _ = changes.changed().await;
            webhooks.note_lost_agents(|node| tunnels.count_on(node) == 0);
            sleep(POLL_INTERVAL).await;
        }
    }

    async fn check_periodically(&self, interval: Option<Duration>) {
        let Some(interval) = interval else { return std::future::pending().await };
        self.gateway.cluster().wait_for_sync(&Kind::SERVICES).await;
        let mut last_seen = None;
        loop {
            sleep(POLL_INTERVAL).await;
            let due = self.gateway.webhooks.due(interval);
            if due.is_empty() {
                continue;
            }
            let find = self.find_api_server.clone();
            let api_server = spawn_blocking(move || find()).await.unwrap_or_default();
            if let Some(current) = &api_server
                && last_seen.replace(current.clone()).is_some_and(|previous| previous != *current)
            {
                self.gateway.webhooks.forget_arrivals();
                continue;
            }
            futures_util::stream::iter(due)
                .for_each_concurrent(MAX_CONCURRENT_CHECKS, |due| self.check_and_record(due, api_server.as_ref()))
                .await;
        }
    }

    /// Checks one webhook, and logs the result if it has changed.
    async fn check_and_record(&self, due: DueCheck, api_server: Option<&ApiServerDialling>) {
        let Gateway { dialer, options, webhooks, capture, .. } = &*self.gateway;
        let capture = capture.get().map(Arc::as_ref);
        let evidence = Evidence {
            api_server,
            captures: capture.is_some(),
            has_egress_client: webhooks.has_egress_client(),
            has_relay_client: webhooks.has_relay_client(),
            arrived_by: due.arrived_by,
        };
        let result = Check { dialer, options, capture, evidence }.run(&due.webhook, &due.calls).await;
        let verdict = result.verdict.clone();
        let was_down = webhooks.record_check(&due, result);
        match verdict {
            Verdict::Up if was_down => info!("the webhook {} passes its check again", due.webhook),
            Verdict::Down(failure) if !was_down => warn!("a webhook failed its check: {}", failure.reason),
            _ => {}
        }
    }
}

/// How often the checker looks for due checks, and at most how often it reads the snapshot.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const MAX_CONCURRENT_CHECKS: usize = 16;
