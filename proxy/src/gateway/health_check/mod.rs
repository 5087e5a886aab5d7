//! How things stand with each Service port that the API server calls, by real connections and by checks.

mod check;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::time::Duration;

use hookway_base::lock;
use hookway_base::text::printable_ascii;
use hookway_certs::{Validity, rfc3339};
use hookway_cluster::{Key, Snapshot};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::Instant;

pub(crate) use self::check::read_certificate;
pub(crate) use self::check::run;
use crate::gateway::attempts::UpstreamInfo;
use crate::gateway::refusal::{Refusal, ServicePort};

/// What the latest check of one Service port found.
pub struct WebhookCheck {
    /// `namespace/name:port`, in printable ASCII.
    pub webhook: String,
    /// It took a connection, and showed a certificate.
    pub is_up: bool,
    /// The certificate that it last showed.
    pub certificate: Option<Validity>,
}

#[derive(Default)]
pub(crate) struct WebhookHealth(Mutex<BTreeMap<ServicePort, Record>>);

#[derive(Default)]
struct Record {
    /// When it was registered, if that was after the gateway started.
    registered: Option<Instant>,
    taken: Option<UpstreamInfo>,
    certificate: Option<Validity>,
    checked: Option<Checked>,
    /// Kept after a recovery, for whoever comes to look later.
    last_error: Option<Failure>,
}

struct Checked {
    at: Instant,
    is_up: bool,
}

#[derive(Clone)]
pub(crate) struct Failure {
    code: &'static str,
    reason: String,
    at: Timestamp,
}

impl WebhookHealth {
    /// Notes a real connection. One to an endpoint names no Service port, and so counts for each of its Service's.
    pub(crate) fn note(&self, (service, port): (&Key, Option<u16>), outcome: Result<&UpstreamInfo, &Refusal>) {
        let at = |port| ServicePort { service: service.clone(), port };
        for (_, record) in lock(&self.0).range_mut(at(port.unwrap_or(0))..=at(port.unwrap_or(u16::MAX))) {
            match outcome {
                Ok(taken) => record.taken = Some(taken.clone()),
                Err(refusal) => record.last_error = Some(refusal.into()),
            }
        }
    }

    pub(crate) fn checks(&self) -> Vec<WebhookCheck> {
        let describe = |(target, record): (&ServicePort, &Record)| {
            let is_up = record.checked.as_ref()?.is_up;
            let webhook = printable_ascii(&target.to_string(), MAX_LABEL_BYTES);
            Some(WebhookCheck { webhook, is_up, certificate: record.certificate })
        };
        lock(&self.0).iter().filter_map(describe).collect()
    }

    pub(crate) fn status(&self) -> Value {
        let describe = |(target, Record { taken, certificate, checked, last_error, .. }): (&ServicePort, &Record)| {
            json!({
                "service": target.service,
                "port": target.port,
                "up": checked.as_ref().map(|checked| checked.is_up),
                "checkedSecondsAgo": checked.as_ref().map(|checked| checked.at.elapsed().as_secs()),
                "path": taken.as_ref().map(|taken| taken.path),
                "node": taken.as_ref().map(|taken| &taken.node),
                "backend": taken.as_ref().map(|taken| taken.address),
                "certificateExpires": certificate.map(|validity| rfc3339(validity.not_after)),
                "lastError": last_error.as_ref().map(Failure::status),
            })
        };
        lock(&self.0).iter().map(describe).collect()
    }

    /// Keeps a record for just those that are called, as far as the limit allows. Returns how many are left out.
    fn follow(&self, snapshot: &Snapshot, is_starting: bool) -> usize {
        let called: BTreeSet<_> =
            snapshot.calls().map(|call| ServicePort { service: call.service.clone(), port: call.port }).collect();
        let (mut records, count) = (lock(&self.0), called.len());
        records.retain(|target, _| called.contains(target));
        for target in called {
            if records.len() < MAX_WEBHOOKS {
                records
                    .entry(target)
                    .or_insert_with(|| Record { registered: (!is_starting).then(Instant::now), ..Record::default() });
            }
        }
        count - records.len()
    }

    /// A new one gets an interval for its pods to start. One that is down is checked sooner, so that recovery shows.
    fn due(&self, interval: Duration) -> Vec<ServicePort> {
        let is_due = |record: &Record| match record.checked {
            Some(Checked { at, is_up: true }) => at.elapsed() >= interval,
            Some(Checked { at, is_up: false }) => at.elapsed() >= interval.min(RETRY),
            None => record.registered.is_none_or(|at| at.elapsed() >= interval),
        };
        lock(&self.0).iter().filter(|(_, record)| is_due(record)).map(|(target, _)| target.clone()).collect()
    }

    /// Returns whether it was up before.
    fn note_check(
        &self,
        target: &ServicePort,
        taken: Option<UpstreamInfo>,
        found: Result<Validity, Failure>,
    ) -> Option<bool> {
        let mut records = lock(&self.0);
        let record = records.get_mut(target)?;
        let before = record.checked.replace(Checked { at: Instant::now(), is_up: found.is_ok() });
        record.taken = taken;
        match found {
            Ok(validity) => record.certificate = Some(validity),
            Err(failure) => record.last_error = Some(failure),
        }
        before.map(|checked| checked.is_up)
    }
}

impl Failure {
    fn status(&self) -> Value {
        json!({"code": self.code, "reason": self.reason, "at": format!("{:.0}", self.at)})
    }
}

impl From<&Refusal> for Failure {
    fn from(refusal: &Refusal) -> Self {
        Self { code: refusal.code(), reason: refusal.to_string(), at: Timestamp::now() }
    }
}

/// Each is three series.
const MAX_WEBHOOKS: usize = 500;
/// Holds any namespace, name and port that can exist.
const MAX_LABEL_BYTES: usize = 140;
const RETRY: Duration = Duration::from_secs(10);

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use hookway_cluster::snapshot_from_text;

    use super::*;

    fn calling(ports: impl IntoIterator<Item = u16>) -> Snapshot {
        let webhook = |port| json!({"clientConfig": {"service": {"namespace": "demo", "name": "hook", "port": port}}});
        let configuration = json!({
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": "ValidatingWebhookConfiguration",
            "metadata": {"name": "all"},
            "webhooks": Vec::from_iter(ports.into_iter().map(webhook)),
        });
        snapshot_from_text(&configuration.to_string()).unwrap()
    }

    fn port(port: u16) -> ServicePort {
        ServicePort { service: Key::namespaced("demo", "hook"), port }
    }

    fn passed() -> Result<Validity, Failure> {
        Ok(Validity { not_before: SystemTime::UNIX_EPOCH, not_after: SystemTime::UNIX_EPOCH })
    }

    #[test]
    fn records_are_bounded_and_a_late_check_does_not_bring_a_deleted_one_back() {
        let webhooks = WebhookHealth::default();
        assert_eq!(webhooks.follow(&calling(1..=503), true), 3);
        assert_eq!(webhooks.follow(&calling([503, 503]), false), 0);
        for number in [1, 503] {
            webhooks.note_check(&port(number), None, passed());
        }
        assert_eq!(Vec::from_iter(webhooks.checks().into_iter().map(|check| check.webhook)), ["demo/hook:503"]);
    }

    #[tokio::test(start_paused = true)]
    async fn those_found_at_the_start_are_due_first_then_one_that_is_down_then_the_others() {
        let (webhooks, interval) = (WebhookHealth::default(), Duration::from_secs(60));
        webhooks.follow(&calling(1..=3), true);
        webhooks.follow(&calling(1..=4), false);
        webhooks.note_check(&port(1), None, passed());
        webhooks.note_check(&port(2), None, Err((&Refusal::NoEndpoints(port(2))).into()));
        for (wait, due) in [(Duration::ZERO, 3..=3), (RETRY, 2..=3), (interval, 1..=4)] {
            tokio::time::advance(wait).await;
            assert_eq!(webhooks.due(interval), Vec::from_iter(due.map(port)));
        }
    }

    #[test]
    fn a_refusal_is_noted_for_its_own_port_and_is_no_check() {
        let (webhooks, refusal) = (WebhookHealth::default(), Refusal::NoEndpoints(port(2)));
        webhooks.follow(&calling(1..=2), true);
        webhooks.note(refusal.target().unwrap(), Err(&refusal));
        let status = webhooks.status();
        assert_eq!((&status[0]["lastError"], &status[1]["lastError"]["code"]), (&Value::Null, &json!("no-endpoints")));
        assert!(webhooks.checks().is_empty());
    }
}
