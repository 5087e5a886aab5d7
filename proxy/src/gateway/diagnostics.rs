//! Telling people what became of connections, since a captured client sees only a reset.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;
use std::time::Duration;

use hookway_base::{Throttle, host, lock};
use hookway_cluster::Service;
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::jiff::Timestamp;
use kube::Client;
use kube::runtime::events::EventType;
use serde_json::{Value, json};
use tokio::time::Instant;
use tracing::warn;

use crate::gateway::refusal::{Refusal, ResolvedDestination};
use crate::io::destination::Destination;

/// The latest refusal for each destination. Each is logged now and then, however often it happens.
#[derive(Default)]
pub(crate) struct RecentRefusals(Mutex<HashMap<String, Entry>>);

struct Entry {
    refusal: Refusal,
    count: u64,
    last: Timestamp,
    logged: Option<Instant>,
}

impl RecentRefusals {
    pub(crate) fn record(&self, entrance: &str, destination: &Destination, refusal: &Refusal) {
        let (mut entries, destination) = (lock(&self.0), destination.to_string());
        if entries.len() >= MAX_REMEMBERED && !entries.contains_key(&destination) {
            entries.retain(|_, entry| entry.logged.is_some_and(|at| at.elapsed() < LOG_INTERVAL));
            if entries.len() >= MAX_REMEMBERED {
                return;
            }
        }
        let new = || Entry { refusal: refusal.clone(), count: 0, last: Timestamp::now(), logged: None };
        let entry = entries.entry(destination.clone()).or_insert_with(new);
        if entry.refusal.code() != refusal.code() || entry.logged.is_none_or(|at| at.elapsed() > LOG_INTERVAL) {
            entry.logged = Some(Instant::now());
            warn!(entrance, destination, "refused a connection: {refusal}");
        }
        (entry.refusal, entry.count, entry.last) = (refusal.clone(), entry.count + 1, Timestamp::now());
    }

    /// The latest first.
    pub(crate) fn status(&self) -> Value {
        let entries = lock(&self.0);
        let mut sorted: Vec<_> = entries.iter().collect();
        sorted.sort_by_key(|(_, entry)| std::cmp::Reverse(entry.last));
        let describe = |(destination, Entry { refusal, count, last, .. }): (&String, &Entry)| {
            json!({
                "destination": destination,
                "code": refusal.code(),
                "reason": refusal.to_string(),
                "count": count,
                "last": format!("{last:.0}"),
            })
        };
        sorted.into_iter().map(describe).collect()
    }
}

/// What has lately been reached by a direct dial, and so outside the tunnel's TLS.
#[derive(Default)]
pub(crate) struct DirectDials(Mutex<VecDeque<ResolvedDestination>>);

impl DirectDials {
    pub(crate) fn record(&self, subject: &ResolvedDestination) {
        let mut recent = lock(&self.0);
        if !recent.contains(subject) {
            recent.truncate(MAX_REMEMBERED - 1);
            recent.push_front(subject.clone());
        }
    }

    pub(crate) fn status(&self) -> Value {
        lock(&self.0).iter().map(ToString::to_string).collect()
    }
}

/// Writes refusals as Events on their Services, off the connection's path.
pub(crate) struct Events {
    events: hookway_cluster::Events,
    throttle: Throttle,
}

impl Events {
    pub(crate) fn start(client: Client) -> Self {
        Self { events: hookway_cluster::Events::start(client), throttle: Throttle::once_in(EVENT_INTERVAL) }
    }

    /// Writing an Event can itself call the broken webhook. The limit for each Service ends that loop.
    pub(crate) fn record(&self, service: &Service, refusal: &Refusal) {
        if !self.throttle.allows(service.key.as_str()) {
            return;
        }
        let reference = ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Service".into()),
            namespace: Some(service.key.namespace().into()),
            name: Some(service.key.name().into()),
            uid: service.uid.as_deref().map(Into::into),
            ..ObjectReference::default()
        };
        self.events.record(
            reference,
            EventType::Warning,
            "Connect",
            "CallRefused",
            &format!("from {}: {refusal}", host::name()),
        );
    }
}

const MAX_REMEMBERED: usize = 100;
const LOG_INTERVAL: Duration = Duration::from_secs(10);
const EVENT_INTERVAL: Duration = Duration::from_secs(60);
