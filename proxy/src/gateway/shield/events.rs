//! Announcing in Events and in the log whether each Service is shielded, and why not.

use std::collections::BTreeMap;
use std::time::Duration;

use hookway_base::host;
use hookway_cluster::status::ShieldStatus;
use hookway_cluster::{Events, Snapshot};
use kube::Client;
use kube::runtime::events::EventType;
use tokio::time::Instant;
use tracing::{info, warn};

use crate::gateway::diagnostics::reference_to;

/// What has been announced about each Service that asks for the shield.
pub(super) struct ShieldEvents {
    /// It is `None` when there is no API server.
    events: Option<Events>,
    by_service: BTreeMap<String, Announcements>,
}

#[derive(Default)]
struct Announcements {
    /// The latest note, and its time.
    latest: Option<(String, Instant)>,
    unshielded_since: Option<Instant>,
}

impl ShieldEvents {
    pub(super) fn new(client: Option<Client>) -> Self {
        Self { events: client.map(Events::start), by_service: BTreeMap::new() }
    }

    /// Announces what is new in `statuses`, and the end of the shield for a Service that is no longer among them.
    pub(super) fn announce(&mut self, statuses: &[ShieldStatus], snapshot: &Snapshot) {
        let record = |key: &str, event_type, reason, note: &str| {
            if let (Some(events), Some(service)) = (&self.events, snapshot.service(key)) {
                let note = format!("from {}: {note}", host::name());
                events.record(reference_to(service), event_type, "Shield", reason, &note);
            }
        };
        let mut earlier = std::mem::take(&mut self.by_service);
        for status in statuses {
            let service = &status.service;
            let mut announcements = earlier.remove(service).unwrap_or_default();
            match announcements.due(status) {
                Some(note) if status.shielded => {
                    info!("{service} is shielded");
                    record(service, EventType::Normal, "Shielded", &note);
                }
                Some(note) => {
                    warn!("{service} is not shielded: {note}");
                    record(service, EventType::Warning, "NotShielded", &note);
                }
                None => {}
            }
            self.by_service.insert(service.clone(), announcements);
        }
        for (service, _) in earlier.iter().filter(|(_, announcements)| announcements.latest.is_some()) {
            record(service, EventType::Normal, "ShieldLifted", "the Service no longer asks for the shield");
        }
    }
}

impl Announcements {
    /// The note to announce now, if any. The few seconds for which each new pod is being tested are not announced.
    fn due(&mut self, status: &ShieldStatus) -> Option<String> {
        let note = if status.shielded {
            self.unshielded_since = None;
            "only a pod's own node, and any host-network process there, can connect to the ports that the API server \
             calls"
                .to_owned()
        } else {
            if self.unshielded_since.get_or_insert_with(Instant::now).elapsed() < GRACE {
                return None;
            }
            let advice =
                status.network_policy.as_ref().map(|_| "`hookway status` prints a NetworkPolicy to use instead");
            advice.into_iter().chain(status.problems.iter().map(String::as_str)).collect::<Vec<_>>().join("; ")
        };
        let is_due = match &self.latest {
            Some((latest, at)) if *latest == note => at.elapsed() >= REPEAT_INTERVAL,
            Some((_, at)) => status.shielded || at.elapsed() >= GRACE,
            None => true,
        };
        is_due.then(|| self.latest.insert((note, Instant::now())).0.clone())
    }
}

/// How long a Service is unshielded before that is announced, and the least time between two warnings.
const GRACE: Duration = Duration::from_secs(5);
/// How often an unchanged state is announced again. The API server keeps an Event for an hour by default.
const REPEAT_INTERVAL: Duration = Duration::from_mins(30);

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_brief_gap_is_not_announced_and_a_lasting_one_is_announced_once() {
        let shielded = ShieldStatus { shielded: true, ..ShieldStatus::default() };
        let unshielded = ShieldStatus { problems: vec!["why".into()], ..ShieldStatus::default() };
        let mut announcements = Announcements::default();
        assert!(announcements.due(&shielded).is_some());
        assert_eq!(announcements.due(&unshielded), None);
        advance(GRACE / 2).await;
        assert_eq!(announcements.due(&shielded), None);

        assert_eq!(announcements.due(&unshielded), None);
        advance(GRACE).await;
        assert_eq!(announcements.due(&unshielded).as_deref(), Some("why"));
        advance(GRACE).await;
        assert_eq!(announcements.due(&unshielded), None);
    }
}
