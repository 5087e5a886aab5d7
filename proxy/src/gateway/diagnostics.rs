//! Telling operators what became of connections: in the log, in `/status`, and as Events.
//!
//! A captured client that is refused sees only RST, so these are the only places that give the reason.

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;
use std::time::Duration;

use hookway_base::limits::LogThrottle;
use hookway_base::{host, lock};
use hookway_cluster::status::RecentRefusal;
use hookway_cluster::{Events, Service};
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::jiff::Timestamp;
use kube::Client;
use kube::runtime::events::EventType;
use tokio::time::Instant;
use tracing::warn;

use super::listener_kind::ListenerKind;
use super::refusal::Refusal;
use crate::io::destination::{Destination, ResolvedDestination};

/// The latest refusal for each destination.
#[derive(Default)]
pub(super) struct RecentRefusals {
    by_destination: Mutex<HashMap<String, RefusalRecord>>,
}

impl RecentRefusals {
    /// Records a refusal. It is logged if its code has changed, and otherwise once in [`LOG_INTERVAL`].
    pub(super) fn record(&self, listener: ListenerKind, destination: &Destination, refusal: &Refusal) {
        let destination = destination.to_string();
        let mut records = lock(&self.by_destination);
        if records.len() >= MAX_RECORDS && !records.contains_key(&destination) {
            records.retain(|_, record| record.was_logged_recently());
            if records.len() >= MAX_RECORDS {
                return;
            }
        }
        let record = records.entry(destination.clone()).or_insert_with(|| RefusalRecord {
            refusal: refusal.clone(),
            count: 0,
            last: Timestamp::now(),
            logged_at: None,
        });
        if record.refusal.code() != refusal.code() || !record.was_logged_recently() {
            record.logged_at = Some(Instant::now());
            warn!(entrance = listener.as_str(), destination, "refused a connection: {refusal}");
        }
        record.refusal = refusal.clone();
        record.count += 1;
        record.last = Timestamp::now();
    }

    /// Lists the refusals for `/status`, newest first.
    pub(super) fn status(&self) -> Vec<RecentRefusal> {
        let records = lock(&self.by_destination);
        let mut sorted: Vec<_> = records.iter().collect();
        sorted.sort_by_key(|(_, record)| Reverse(record.last));
        sorted
            .into_iter()
            .map(|(destination, record)| RecentRefusal {
                destination: destination.clone(),
                code: record.refusal.code(),
                reason: record.refusal.to_string(),
                dial_failures: record.refusal.dial_failures().to_vec(),
                count: record.count,
                last: format!("{:.0}", record.last),
            })
            .collect()
    }
}

/// What has recently been dialled directly, and so outside the tunnel's TLS.
#[derive(Default)]
pub(super) struct DirectDials {
    recent: Mutex<VecDeque<ResolvedDestination>>,
}

impl DirectDials {
    /// Records a direct dial. When the list is full, the oldest entry is dropped.
    pub(super) fn record(&self, resolved: &ResolvedDestination) {
        let mut recent = lock(&self.recent);
        if !recent.contains(resolved) {
            recent.truncate(MAX_RECORDS - 1);
            recent.push_front(resolved.clone());
        }
    }

    /// Lists the destinations for `/status`, in reverse order of their first direct dial.
    pub(super) fn status(&self) -> Vec<String> {
        lock(&self.recent).iter().map(ToString::to_string).collect()
    }
}

/// Writes refusals and ejections as Events on their Services. That happens in a task of its own, so no connection waits.
pub(super) struct ServiceEvents {
    events: Events,
    throttle: LogThrottle,
}

impl ServiceEvents {
    pub(super) fn start(client: Client) -> Self {
        Self { events: Events::start(client), throttle: LogThrottle::once_in(EVENT_INTERVAL) }
    }

    /// Queues an Event, unless `service` has had one within [`EVENT_INTERVAL`].
    ///
    /// Writing an Event can itself call the broken webhook, which would cause another. The interval ends that loop.
    pub(super) fn record_refusal(&self, service: &Service, refusal: &Refusal) {
        if self.throttle.allows(service.key.as_str()) {
            self.record(service, EventType::Warning, "Connect", "CallRefused", &refusal.to_string());
        }
    }

    pub(super) fn record_ejection(&self, service: &Service, text: &str) {
        self.record(service, EventType::Warning, "Eject", "EndpointEjected", text);
    }

    pub(super) fn record_restoration(&self, service: &Service, text: &str) {
        self.record(service, EventType::Normal, "Restore", "EndpointRestored", text);
    }

    fn record(&self, service: &Service, type_: EventType, action: &str, reason: &str, text: &str) {
        self.events.record(reference_to(service), type_, action, reason, &format!("from {}: {text}", host::name()));
    }
}

/// The reference by which an Event names `service`.
pub(super) fn reference_to(service: &Service) -> ObjectReference {
    ObjectReference {
        api_version: Some("v1".into()),
        kind: Some("Service".into()),
        namespace: Some(service.key.namespace().into()),
        name: Some(service.key.name().into()),
        uid: service.uid.as_deref().map(Into::into),
        ..ObjectReference::default()
    }
}

struct RefusalRecord {
    refusal: Refusal,
    count: u64,
    last: Timestamp,
    logged_at: Option<Instant>,
}

impl RefusalRecord {
    fn was_logged_recently(&self) -> bool {
        self.logged_at.is_some_and(|at| at.elapsed() < LOG_INTERVAL)
    }
}

/// The most refusals, and the most direct dials, that are remembered.
const MAX_RECORDS: usize = 100;
const LOG_INTERVAL: Duration = Duration::from_secs(10);
const EVENT_INTERVAL: Duration = Duration::from_secs(60);
