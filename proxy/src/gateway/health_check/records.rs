//! What is known about each Service port that the API server calls.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::time::Duration;

use hookway_base::lock;
use hookway_base::text::printable_ascii;
use hookway_certs::{Validity, rfc3339};
use hookway_cluster::Snapshot;
use hookway_cluster::status::{FailureCode, WebhookFailure, WebhookStatus};
use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;

use crate::gateway::refusal::Refusal;
use crate::io::access_log::UpstreamInfo;
use crate::io::destination::{ServicePort, ServiceRef};

/// What the latest health check of one Service port found.
pub struct WebhookCheck {
    /// The Service port as `namespace/name:port`, in printable ASCII.
    pub webhook: String,
    /// Whether it accepted a connection and presented a certificate.
    pub is_up: bool,
    /// The validity of the certificate that it last presented.
    pub certificate: Option<Validity>,
}

/// A record for each Service port that the API server calls, up to [`MAX_WEBHOOKS`].
#[derive(Default)]
pub(crate) struct WebhookRecords {
    by_port: Mutex<BTreeMap<ServicePort, WebhookRecord>>,
}

impl WebhookRecords {
    pub(crate) fn record_connection(&self, service: ServiceRef<'_>, upstream: &UpstreamInfo) {
        self.update(service, |record| record.upstream = Some(upstream.clone()));
    }

    pub(crate) fn record_refusal(&self, service: ServiceRef<'_>, refusal: &Refusal) {
        self.update(service, |record| record.last_failure = Some(refusal.into()));
    }

    /// Lists the latest health check of each webhook that has had one, for the metrics.
    pub(crate) fn checks(&self) -> Vec<WebhookCheck> {
        let mut checks = Vec::new();
        for (webhook, record) in lock(&self.by_port).iter() {
            if let Some(check) = record.last_check {
                let webhook = printable_ascii(&webhook.to_string(), MAX_LABEL_BYTES);
                checks.push(WebhookCheck { webhook, is_up: check.is_up, certificate: record.certificate });
            }
        }
        checks
    }

    pub(crate) fn status(&self) -> Vec<WebhookStatus> {
        lock(&self.by_port).iter().map(|(webhook, record)| record.status(webhook)).collect()
    }

    /// Adds and removes records to match the Service ports that are called. Returns how many are over the limit.
    ///
    /// `is_starting` says that the snapshot may still be filling, so that its webhooks are not newly registered.
    pub(super) fn sync(&self, snapshot: &Snapshot, is_starting: bool) -> usize {
        let called: BTreeSet<_> =
            snapshot.calls().map(|call| ServicePort { service: call.service.clone(), port: call.port }).collect();
        let called_count = called.len();
        let registered_at = if is_starting { None } else { Some(Instant::now()) };
        let mut records = lock(&self.by_port);
        records.retain(|webhook, _| called.contains(webhook));
        for webhook in called {
            if records.len() < MAX_WEBHOOKS {
                records.entry(webhook).or_insert_with(|| WebhookRecord { registered_at, ..WebhookRecord::default() });
            }
        }
        called_count - records.len()
    }

    /// Lists the webhooks whose next health check is due.
    pub(super) fn due(&self, interval: Duration) -> Vec<ServicePort> {
        let records = lock(&self.by_port);
        records.iter().filter(|(_, record)| record.is_due(interval)).map(|(webhook, _)| webhook.clone()).collect()
    }

    /// Records a health check. Returns whether the previous check passed, if there was one.
    pub(super) fn record_check(
        &self,
        webhook: &ServicePort,
        upstream: Option<UpstreamInfo>,
        result: Result<Validity, FailureRecord>,
    ) -> Option<bool> {
        let mut records = lock(&self.by_port);
        let record = records.get_mut(webhook)?;
        let previous = record.last_check.replace(LastCheck { at: Instant::now(), is_up: result.is_ok() });
        record.upstream = upstream;
        match result {
            Ok(validity) => record.certificate = Some(validity),
            Err(failure) => record.last_failure = Some(failure),
        }
        previous.map(|check| check.is_up)
    }

    /// Edits the record of the Service's port or, if the port is not known, the records of all of its ports.
    fn update(&self, service: ServiceRef<'_>, edit: impl Fn(&mut WebhookRecord)) {
        let first = ServicePort { service: service.key.clone(), port: service.port.unwrap_or(0) };
        let last = ServicePort { service: service.key.clone(), port: service.port.unwrap_or(u16::MAX) };
        for (_, record) in lock(&self.by_port).range_mut(first..=last) {
            edit(record);
        }
    }
}

/// A refused connection or a failed health check.
#[derive(Clone)]
pub(super) struct FailureRecord {
    code: FailureCode,
    pub(super) reason: String,
    at: Timestamp,
}

impl FailureRecord {
    /// Records a failure that has happened just now.
    pub(super) fn new(code: FailureCode, reason: String) -> Self {
        Self { code, reason, at: Timestamp::now() }
    }

    fn status(&self) -> WebhookFailure {
        WebhookFailure { code: self.code, reason: self.reason.clone(), at: format!("{:.0}", self.at) }
    }
}

impl From<&Refusal> for FailureRecord {
    fn from(refusal: &Refusal) -> Self {
        Self::new(FailureCode::Refused(refusal.code()), refusal.to_string())
    }
}

#[derive(Default)]
struct WebhookRecord {
    /// When the webhook was registered, if that was after the gateway started.
    registered_at: Option<Instant>,
    /// Where the latest connection or health check went.
    upstream: Option<UpstreamInfo>,
    certificate: Option<Validity>,
    last_check: Option<LastCheck>,
    /// The latest failure. It is kept after a recovery, for whoever investigates later.
    last_failure: Option<FailureRecord>,
}

#[derive(Clone, Copy)]
struct LastCheck {
    at: Instant,
    is_up: bool,
}

impl WebhookRecord {
    fn is_due(&self, interval: Duration) -> bool {
        match self.last_check {
            Some(LastCheck { at, is_up: true }) => at.elapsed() >= interval,
            // A webhook that is down is checked sooner, so that its recovery shows quickly.
            Some(LastCheck { at, is_up: false }) => at.elapsed() >= interval.min(RETRY_INTERVAL),
            // A newly registered webhook gets one interval for its pods to start.
            None => self.registered_at.is_none_or(|at| at.elapsed() >= interval),
        }
    }

    fn status(&self, webhook: &ServicePort) -> WebhookStatus {
        let upstream = self.upstream.as_ref();
        WebhookStatus {
            service: webhook.service.to_string(),
            port: webhook.port,
            up: self.last_check.map(|check| check.is_up),
            checked_seconds_ago: self.last_check.map(|check| check.at.elapsed().as_secs()),
            path: upstream.map(|upstream| upstream.path),
            node: upstream.and_then(|upstream| upstream.node.as_ref()).map(ToString::to_string),
            endpoint: upstream.map(|upstream| upstream.address),
            certificate_expires: self.certificate.map(|validity| rfc3339(validity.not_after)),
            last_error: self.last_failure.as_ref().map(FailureRecord::status),
        }
    }
}

/// The most webhooks that have a record. Each one adds three series to the metrics.
const MAX_WEBHOOKS: usize = 500;
/// The longest metric label. It holds any namespace, name and port that can exist.
const MAX_LABEL_BYTES: usize = 140;
/// How soon a webhook that is down is checked again.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use hookway_cluster::{Key, snapshot_from_text};
    use serde_json::{Value, json};

    use super::*;

    /// A cluster whose API server calls these ports of the Service `demo/hook`.
    fn calling(ports: impl IntoIterator<Item = u16>) -> Snapshot {
        let webhook = |port| json!({"clientConfig": {"service": {"namespace": "demo", "name": "hook", "port": port}}});
        let configuration = json!({
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": "ValidatingWebhookConfiguration",
            "metadata": {"name": "all"},
            "webhooks": ports.into_iter().map(webhook).collect::<Vec<_>>(),
        });
        snapshot_from_text(&configuration.to_string()).unwrap()
    }

    fn port(port: u16) -> ServicePort {
        ServicePort { service: Key::namespaced("demo", "hook"), port }
    }

    fn passed() -> Result<Validity, FailureRecord> {
        Ok(Validity { not_before: SystemTime::UNIX_EPOCH, not_after: SystemTime::UNIX_EPOCH })
    }

    #[test]
    fn records_are_bounded_and_a_late_check_does_not_bring_a_deleted_one_back() {
        let webhooks = WebhookRecords::default();
        assert_eq!(webhooks.sync(&calling(1..=503), true), 3);
        assert_eq!(webhooks.sync(&calling([503, 503]), false), 0);
        for number in [1, 503] {
            webhooks.record_check(&port(number), None, passed());
        }
        let checked: Vec<_> = webhooks.checks().into_iter().map(|check| check.webhook).collect();
        assert_eq!(checked, ["demo/hook:503"]);
    }

    #[tokio::test(start_paused = true)]
    async fn webhooks_found_at_the_start_are_due_first_then_one_that_is_down_then_the_others() {
        let webhooks = WebhookRecords::default();
        let interval = Duration::from_secs(60);
        webhooks.sync(&calling(1..=3), true);
        webhooks.sync(&calling(1..=4), false);
        webhooks.record_check(&port(1), None, passed());
        webhooks.record_check(&port(2), None, Err((&Refusal::NoEndpoints(port(2))).into()));
        for (wait, due) in [(Duration::ZERO, 3..=3), (RETRY_INTERVAL, 2..=3), (interval, 1..=4)] {
            tokio::time::advance(wait).await;
            assert_eq!(webhooks.due(interval), due.map(port).collect::<Vec<_>>());
        }
    }

    #[test]
    fn a_refusal_is_recorded_for_its_own_port_and_does_not_count_as_a_check() {
        let webhooks = WebhookRecords::default();
        let refusal = Refusal::NoEndpoints(port(2));
        webhooks.sync(&calling(1..=2), true);
        webhooks.record_refusal(refusal.service().unwrap(), &refusal);
        let status = json!(webhooks.status());
        assert_eq!(status[0]["lastError"], Value::Null);
        assert_eq!(status[1]["lastError"]["code"], "no-endpoints");
        assert!(webhooks.checks().is_empty());
    }
}
