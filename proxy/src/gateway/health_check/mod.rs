//! The health of each Service port that the API server calls, as real connections and periodic checks show it.
//!
//! A health check dials the Service by the same paths as a real call, and reads the certificate that the pod presents.
//! It sends no request. So it tests Hookway's own path to the webhook, whereas the doctor imitates the API server.

mod certificate;
mod records;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use hookway_base::Shutdown;
use hookway_base::text::describe_io_error;
use hookway_certs::Validity;
use hookway_cluster::status::FailureCode;
use hookway_cluster::{Cluster, Kind};
use metrics::gauge;
use tokio::time::sleep;
use tracing::{info, warn};

use self::certificate::read_certificate;
use self::records::FailureRecord;
pub use self::records::WebhookCheck;
pub(super) use self::records::WebhookRecords;
use super::dialer::{DialPurpose, UpstreamDialer, UpstreamStream};
use super::refusal::Refusal;
use crate::io::access_log::UpstreamInfo;
use crate::io::destination::{Destination, Host, ServicePort};

/// The task that keeps [`WebhookRecords`] up to date.
pub(super) struct HealthChecker {
    pub(super) records: Arc<WebhookRecords>,
    pub(super) dialer: Arc<UpstreamDialer>,
    pub(super) cluster: Cluster,
    pub(super) shutdown: Shutdown,
}

impl HealthChecker {
    /// Follows which Service ports are called and, given an `interval`, checks them. It returns at the drain.
    pub(super) async fn run(self, interval: Option<Duration>) {
        tokio::select! {
            () = self.follow_cluster() => {}
            () = self.check_periodically(interval) => {}
            () = self.shutdown.draining() => {}
        }
    }

    async fn follow_cluster(&self) {
        let mut changes = self.cluster.changes();
        let over_limit = gauge!("hookway_webhooks_over_limit");
        let mut is_starting = true;
        loop {
            let snapshot = self.cluster.snapshot();
            over_limit.set(self.records.sync(&snapshot, is_starting) as f64);
            is_starting = !snapshot.has_synced(&Kind::ALL);
            drop(snapshot);
            if !is_starting {
                sleep(POLL_INTERVAL).await;
            }
            let _ = changes.changed().await;
        }
    }

    async fn check_periodically(&self, interval: Option<Duration>) {
        let Some(interval) = interval else { return std::future::pending().await };
        self.cluster.wait_for_sync(&Kind::SERVICES).await;
        loop {
            sleep(POLL_INTERVAL).await;
            futures_util::stream::iter(self.records.due(interval))
                .for_each_concurrent(MAX_CONCURRENT_CHECKS, |webhook| self.check_and_record(webhook))
                .await;
        }
    }

    /// Checks one webhook, and logs the result if it has changed.
    async fn check_and_record(&self, webhook: ServicePort) {
        let (upstream, result) = match check(&self.dialer, &webhook).await {
            Ok((upstream, validity)) => (Some(upstream), Ok(validity)),
            Err(CheckError::Refused(refusal)) => (None, Err(FailureRecord::from(&refusal))),
            Err(CheckError::NoCertificate { upstream, error }) => {
                let cause = describe_io_error(&error);
                let reason = format!("{webhook} showed no certificate at {}: {cause}", upstream.address);
                (Some(upstream), Err(FailureRecord::new(FailureCode::TlsFailed, reason)))
            }
        };
        let was_down = self.records.record_check(&webhook, upstream, result.clone()) == Some(false);
        match result {
            Ok(_) if was_down => info!("the webhook {webhook} passes its check again"),
            Err(failure) if !was_down => warn!("a webhook failed its check: {}", failure.reason),
            _ => {}
        }
    }
}

/// Why a health check failed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum CheckError {
    /// No connection was made.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The endpoint accepted the connection, but presented no certificate.
    #[error("{}", describe_io_error(.error))]
    NoCertificate { upstream: UpstreamInfo, error: io::Error },
}

/// Dials `webhook` by its Service's name. It returns the endpoint that answered, and the validity of its certificate.
pub(super) async fn check(
    dialer: &UpstreamDialer,
    webhook: &ServicePort,
) -> Result<(UpstreamInfo, Validity), CheckError> {
    let name = webhook.service.service_dns_name();
    let destination = Destination { host: Host::Name(name.clone()), port: webhook.port };
    let mut upstream = dialer.dial(DialPurpose::HealthCheck, &destination).await?;
    let certificate = match &mut upstream.stream {
        UpstreamStream::Direct(stream) => read_certificate(stream, name).await,
        UpstreamStream::Tunnel { stream, .. } => read_certificate(&mut **stream, name).await,
    };
    match certificate {
        Ok(validity) => Ok((upstream.info, validity)),
        Err(error) => Err(CheckError::NoCertificate { upstream: upstream.info, error }),
    }
}

/// How often the checker looks for due checks, and at most how often it reads the snapshot.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const MAX_CONCURRENT_CHECKS: usize = 16;
