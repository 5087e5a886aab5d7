//! What is known about each Service port that the API server calls.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hookway_base::lock;
use hookway_base::text::printable_ascii;
use hookway_certs::{Validity, rfc3339};
use hookway_cluster::callers::VerifiedCall;
use hookway_cluster::status::{CallRoute, FailureCode, WebhookFailure, WebhookStatus};
use hookway_cluster::{Key, Snapshot};
use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;

use super::delivery;
use crate::gateway::listener_kind::ListenerKind;
use crate::gateway::refusal::Refusal;
use crate::io::access_log::UpstreamInfo;
use crate::io::destination::{ServicePort, ServiceRef};

/// What the latest health check of one Service port found.
pub struct WebhookCheck {
    /// The Service port as `namespace/name:port`, in printable ASCII.
    pub webhook: String,
    /// Whether the API server can connect to it, and would trust its certificate.
    pub is_up: bool,
    /// The validity of the certificate that it last presented.
    pub certificate: Option<Validity>,
}

/// A record for each Service port that the API server calls, up to [`MAX_WEBHOOKS`].
#[derive(Default)]
pub(crate) struct WebhookRecords {
    by_port: Mutex<BTreeMap<ServicePort, WebhookRecord>>,
    has_egress_client: AtomicBool,
    has_relay_client: AtomicBool,
}

/// A health check that is to be made now.
pub(super) struct DueCheck {
    pub(super) webhook: ServicePort,
    pub(super) calls: Arc<[VerifiedCall]>,
    pub(super) arrived_by: Option<CallRoute>,
    changes: u64,
}

/// What a health check found.
pub(super) struct CheckResult {
    pub(super) verdict: Verdict,
    /// How the API server's calls arrive, if that is known.
    pub(super) route: Option<CallRoute>,
    /// The endpoint that answered, if the check went by one of the gateway's paths.
    pub(super) upstream: Option<UpstreamInfo>,
    pub(super) certificate: Option<Validity>,
}

/// Whether the API server can connect to a webhook.
#[derive(Clone)]
pub(super) enum Verdict {
    Up,
    /// Nothing is known to fail, but this clause says why the check proves too little.
    Unknown(String),
    Down(FailureRecord),
}

/// A refused connection or a failed health check.
#[derive(Clone)]
pub(super) struct FailureRecord {
    code: FailureCode,
    pub(super) reason: String,
    at: Timestamp,
}

impl WebhookRecords {
    /// Notes that a client has asked `listener` for a connection to `service`, or to something that is no Service.
    pub(crate) fn record_arrival(&self, listener: ListenerKind, service: Option<ServiceRef<'_>>) {
        let (route, has_client) = match listener {
            ListenerKind::Capture => (CallRoute::Capture, None),
            ListenerKind::EgressSocket | ListenerKind::EgressListener => {
                (CallRoute::Egress, Some(&self.has_egress_client))
            }
            ListenerKind::Sni => (CallRoute::Relay, Some(&self.has_relay_client)),
        };
        if has_client.is_some_and(|has_client| !has_client.swap(true, Relaxed)) {
            lock(&self.by_port).values_mut().for_each(WebhookRecord::check_again_if_unknown);
        }
        let Some(service) = service else { return };
        self.update(service, |record| {
            if record.arrived_by.replace(route).is_none() {
                record.check_again_if_unknown();
            }
        });
    }

    pub(crate) fn record_connection(&self, service: ServiceRef<'_>, upstream: &UpstreamInfo) {
        self.update(service, |record| record.upstream = Some(upstream.clone()));
    }

    pub(crate) fn record_refusal(&self, service: ServiceRef<'_>, refusal: &Refusal) {
        self.update(service, |record| {
            record.last_failure = Some(refusal.into());
            if !record.is_down() {
                record.changes += 1;
            }
        });
    }

    /// Lists the latest health check of each webhook that is known to be up or down, for the metrics.
    pub(crate) fn checks(&self) -> Vec<WebhookCheck> {
        let check = |(webhook, record): (_, &WebhookRecord)| {
            Some(WebhookCheck { is_up: record.is_up()?, webhook: label(webhook), certificate: record.certificate })
        };
        lock(&self.by_port).iter().filter_map(check).collect()
    }

    /// Lists the certificate that each webhook last presented, by the webhook's label in the metrics.
    pub(crate) fn certificates(&self) -> Vec<(String, Validity)> {
        lock(&self.by_port).iter().filter_map(|(webhook, record)| Some((label(webhook), record.certificate?))).collect()
    }

    pub(crate) fn status(&self) -> Vec<WebhookStatus> {
        lock(&self.by_port).iter().map(|(webhook, record)| record.status(webhook)).collect()
    }

    pub(super) fn has_egress_client(&self) -> bool {
        self.has_egress_client.load(Relaxed)
    }

    pub(super) fn has_relay_client(&self) -> bool {
        self.has_relay_client.load(Relaxed)
    }

    /// Outdates every check, and forgets how calls have arrived. This is for when the API server's settings change.
    pub(super) fn forget_arrivals(&self) {
        for record in lock(&self.by_port).values_mut() {
            record.arrived_by = None;
            record.changes += 1;
        }
    }

    /// Adds and removes records to match the Service ports that are called. Returns how many are over the limit.
    ///
    /// `is_starting` says that the snapshot may still be filling, so that its webhooks are not newly registered.
    pub(super) fn sync(&self, snapshot: &Snapshot, is_starting: bool) -> usize {
        let mut called = BTreeMap::<_, BTreeSet<_>>::new();
        for call in snapshot.calls() {
            called.entry(ServicePort { service: call.service.clone(), port: call.port }).or_default();
        }
        for call in snapshot.verified_calls() {
            called.entry(ServicePort { service: call.service.clone(), port: call.port }).or_default().insert(call);
        }
        // Proxied connections take the lock too, so the work is done before it is taken.
        let called: BTreeMap<_, _> =
            called.into_iter().map(|(webhook, calls)| (webhook, (basis(&calls, snapshot), calls))).collect();
        let called_count = called.len();
        let registered_at = if is_starting { None } else { Some(Instant::now()) };
        let mut records = lock(&self.by_port);
        records.retain(|webhook, _| called.contains_key(webhook));
        for (webhook, (basis, calls)) in called {
            if records.len() >= MAX_WEBHOOKS && !records.contains_key(&webhook) {
                continue;
            }
            let record =
                records.entry(webhook).or_insert_with(|| WebhookRecord { registered_at, ..Default::default() });
            if record.basis != basis {
                record.basis = basis;
                record.calls = calls.into_iter().cloned().collect();
                record.changes += 1;
            }
        }
        called_count - records.len()
    }

    /// Outdates the checks that went through an agent that `is_gone`.
    pub(super) fn note_lost_agents(&self, is_gone: impl Fn(&Key) -> bool) {
        for record in lock(&self.by_port).values_mut() {
            let checked_through = record.last_check.as_ref().map_or(&[][..], |check| check.agent.as_slice());
            if checked_through.iter().chain(record.upstream.iter().flat_map(|used| &used.node)).any(&is_gone) {
                record.changes += 1;
            }
        }
    }

    /// Lists the webhooks whose next health check is due.
    pub(super) fn due(&self, interval: Duration) -> Vec<DueCheck> {
        let check = |(webhook, record): (&ServicePort, &WebhookRecord)| DueCheck {
            webhook: webhook.clone(),
            calls: record.calls.clone(),
            arrived_by: record.arrived_by,
            changes: record.changes,
        };
        lock(&self.by_port).iter().filter(|(_, record)| record.is_due(interval)).map(check).collect()
    }

    /// Records a health check. Returns whether the webhook was down before.
    pub(super) fn record_check(&self, due: &DueCheck, result: CheckResult) -> bool {
        let mut records = lock(&self.by_port);
        let Some(record) = records.get_mut(&due.webhook) else { return false };
        let was_down = record.is_down();
        let CheckResult { verdict, route, upstream, certificate } = result;
        if let Verdict::Down(failure) = &verdict {
            record.last_failure = Some(failure.clone());
        }
        let agent = upstream.as_ref().and_then(|upstream| upstream.node.clone());
        record.last_check = Some(LastCheck { at: Instant::now(), verdict, route, agent, changes: due.changes });
        record.upstream = upstream;
        record.certificate = certificate.or(record.certificate);
        was_down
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

impl CheckResult {
    /// The first of the worst of `results`.
    pub(super) fn worst(results: impl IntoIterator<Item = Self>) -> Self {
        let goodness = |result: &Self| match result.verdict {
            Verdict::Down(_) => 0,
            Verdict::Unknown(_) => 1,
            Verdict::Up => 2,
        };
        let nothing_checked = || Verdict::Unknown("there was nothing to check".into());
        results.into_iter().min_by_key(goodness).unwrap_or_else(|| nothing_checked().into())
    }

    /// Turns a pass into [`Verdict::Unknown`].
    pub(super) fn at_best_unknown(self, doubt: &str) -> Self {
        match self.verdict {
            Verdict::Up => Self { verdict: Verdict::Unknown(doubt.into()), ..self },
            _ => self,
        }
    }
}

impl From<Verdict> for CheckResult {
    fn from(verdict: Verdict) -> Self {
        Self { verdict, route: None, upstream: None, certificate: None }
    }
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
    calls: Arc<[VerifiedCall]>,
    /// A hash of the calls and of their endpoints.
    basis: u64,
    /// Counts the events that outdate a check: a new `basis`, a lost agent and a refused connection.
    changes: u64,
    /// How the latest real connection arrived.
    arrived_by: Option<CallRoute>,
    /// Where the latest connection or health check went.
    upstream: Option<UpstreamInfo>,
    certificate: Option<Validity>,
    last_check: Option<LastCheck>,
    /// The latest failure. It is kept after a recovery, for whoever investigates later.
    last_failure: Option<FailureRecord>,
}

struct LastCheck {
    at: Instant,
    verdict: Verdict,
    route: Option<CallRoute>,
    /// The node of the agent that the check went through.
    agent: Option<Key>,
    /// The record's `changes` when the check began.
    changes: u64,
}

impl WebhookRecord {
    /// A pass counts only until something changes. A failure counts until the next check, so that an alert keeps firing.
    fn is_up(&self) -> Option<bool> {
        let check = self.last_check.as_ref()?;
        match check.verdict {
            Verdict::Up if check.changes == self.changes => Some(true),
            Verdict::Up | Verdict::Unknown(_) => None,
            Verdict::Down(_) => Some(false),
        }
    }

    fn is_down(&self) -> bool {
        self.is_up() == Some(false)
    }

    fn check_again_if_unknown(&mut self) {
        if self.is_up().is_none() {
            self.changes += 1;
        }
    }

    fn is_due(&self, interval: Duration) -> bool {
        let Some(check) = &self.last_check else {
            // A newly registered webhook gets one interval for its pods to start.
            return self.registered_at.is_none_or(|at| at.elapsed() >= interval);
        };
        let wait = match check.verdict {
            _ if check.changes != self.changes => MIN_INTERVAL,
            // A webhook that is down is checked sooner, so that its recovery shows quickly.
            Verdict::Down(_) => RETRY_INTERVAL,
            Verdict::Up | Verdict::Unknown(_) => interval,
        };
        check.at.elapsed() >= wait.min(interval)
    }

    fn status(&self, webhook: &ServicePort) -> WebhookStatus {
        let upstream = self.upstream.as_ref();
        let check = self.last_check.as_ref();
        let unconfirmed = check.filter(|_| self.is_up().is_none()).map(|check| match &check.verdict {
            Verdict::Unknown(doubt) => doubt.clone(),
            _ => "something has changed since the last check".into(),
        });
        WebhookStatus {
            service: webhook.service.to_string(),
            port: webhook.port,
            up: self.is_up(),
            unconfirmed,
            calls: check.and_then(|check| check.route),
            checked_seconds_ago: check.map(|check| check.at.elapsed().as_secs()),
            path: upstream.map(|upstream| upstream.path),
            node: upstream.and_then(|upstream| upstream.node.as_ref()).map(ToString::to_string),
            endpoint: upstream.map(|upstream| upstream.address),
            certificate_expires: self.certificate.map(|validity| rfc3339(validity.not_after)),
            last_error: self.last_failure.as_ref().map(FailureRecord::status),
            ..WebhookStatus::default()
        }
    }
}

/// Hashes what a check of one Service port takes from the cluster.
fn basis(calls: &BTreeSet<&VerifiedCall>, snapshot: &Snapshot) -> u64 {
    let mut hasher = DefaultHasher::new();
    calls.hash(&mut hasher);
    if let Some(call) = calls.first() {
        snapshot.service(call.service.as_str()).map(|service| service.cluster_ips()).hash(&mut hasher);
        for (address, readiness) in delivery::endpoints(call, snapshot) {
            (address, readiness.is_terminating()).hash(&mut hasher);
        }
    }
    hasher.finish()
}

/// The value of the label `webhook` in the metrics.
pub(in crate::gateway) fn label(webhook: &ServicePort) -> String {
    printable_ascii(&webhook.to_string(), MAX_LABEL_BYTES)
}

/// The most webhooks that have a record. Each one adds up to 24 series to the metrics.
pub(in crate::gateway) const MAX_WEBHOOKS: usize = 500;
/// The longest metric label. It holds any namespace, name and port that can exist.
const MAX_LABEL_BYTES: usize = 140;
/// How soon a webhook that is down is checked again.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// How soon a check that is outdated is repeated.
const MIN_INTERVAL: Duration = Duration::from_secs(1);

#[cfg(test)]
mod tests;
