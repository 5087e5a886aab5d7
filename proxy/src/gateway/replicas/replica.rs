//! All that a gateway knows about one endpoint of a webhook.

use std::fmt;
use std::net::SocketAddr;

use hookway_cluster::PodId;
use hookway_cluster::status::{EjectionReason, EjectionStatus, PodStatus};
use tokio::time::Instant;

use super::call_history::CallHistory;
use super::call_timer::{Call, LONGEST_CALL, Outcome};
use super::check_history::CheckHistory;
use super::statistics::CallStatistics;

/// Names one endpoint. A later pod at the same address is another endpoint.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(in crate::gateway) struct EndpointId {
    pub(in crate::gateway) pod: PodId,
    pub(in crate::gateway) address: SocketAddr,
}

/// One endpoint of a webhook's Service port.
pub(super) struct Replica {
    pub(super) id: EndpointId,
    pub(super) pod_name: Option<String>,
    /// Whether the address is in the Service's first IP family. The other family leads to the same pods again.
    pub(super) is_primary: bool,
    pub(super) statistics: CallStatistics,
    pub(super) calls: CallHistory,
    pub(super) checks: CheckHistory,
    pub(super) ejection: Option<Ejection>,
    /// How often it has been ejected without a long spell of service in between.
    pub(super) ejections_in_a_row: u32,
    pub(super) restored_at: Option<Instant>,
}

/// How far a replica is out of service.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::gateway) enum Standing {
    /// It is dialled only if no other replica answers.
    Ejected,
    /// It gets one connection at a time, whose calls decide whether it returns.
    OnTrial,
}

/// What is wrong with a replica.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Fault {
    pub(super) reason: EjectionReason,
    /// The fault as a clause, for people.
    pub(super) detail: String,
}

/// The state of a replica that is out of service.
pub(super) struct Ejection {
    pub(super) fault: Fault,
    pub(super) since: Instant,
    /// The earliest time at which it may return.
    pub(super) until: Instant,
    pub(super) recovery: Recovery,
}

/// How an ejected replica shows that it has recovered.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Recovery {
    /// Checks found the fault, so a check can show that it is gone.
    ByCheck,
    /// Only real calls show the fault, so the replica will be put on trial.
    AwaitingTrial,
    /// The replica gets one connection at a time. `admitted_at` is set while the latest has not been answered.
    OnTrial { since: Instant, admitted_at: Option<Instant> },
}

impl Replica {
    pub(super) fn new(id: EndpointId, now: Instant) -> Self {
        Self {
            id,
            pod_name: None,
            is_primary: true,
            statistics: CallStatistics::new(now),
            calls: CallHistory::default(),
            checks: CheckHistory::default(),
            ejection: None,
            ejections_in_a_row: 0,
            restored_at: None,
        }
    }

    pub(super) fn record(&mut self, call: &Call) {
        self.statistics.record(call);
        self.calls.record(call);
        if call.outcome != Outcome::Answered {
            return self.checks.request();
        }
        self.checks.note_answer();
        if let Some(Ejection { recovery: Recovery::OnTrial { admitted_at, .. }, .. }) = &mut self.ejection {
            *admitted_at = None;
        }
    }

    /// Lets one connection through if the replica is on trial and has answered the previous one.
    pub(super) fn admit_on_trial(&mut self, now: Instant) -> bool {
        let Some(Ejection { recovery: Recovery::OnTrial { admitted_at, .. }, .. }) = &mut self.ejection else {
            return false;
        };
        let is_free = admitted_at.is_none_or(|at| now - at > LONGEST_CALL);
        if is_free {
            *admitted_at = Some(now);
        }
        is_free
    }

    /// It is `None` while the replica is in service.
    pub(super) fn standing(&self) -> Option<Standing> {
        Some(match self.ejection.as_ref()?.recovery {
            Recovery::OnTrial { .. } => Standing::OnTrial,
            Recovery::ByCheck | Recovery::AwaitingTrial => Standing::Ejected,
        })
    }

    /// Whether its latest calls or its latest checks have failed.
    pub(super) fn is_failing(&self) -> bool {
        self.calls.is_failing() || self.checks.failing().is_some()
    }

    /// Whether a check or a real call has shown that a new connection to it would work.
    pub(super) fn is_known_good(&self) -> bool {
        !self.calls.is_failing() && self.checks.has_passed().unwrap_or_else(|| self.calls.is_answering())
    }

    pub(super) fn status(&self, now: Instant) -> PodStatus {
        let ejection = self.ejection.as_ref().map(|ejection| EjectionStatus {
            reason: ejection.fault.reason,
            detail: ejection.fault.detail.clone(),
            seconds_ago: (now - ejection.since).as_secs(),
            on_trial: self.standing() == Some(Standing::OnTrial),
        });
        PodStatus {
            name: self.pod_name.clone(),
            address: self.id.address.to_string(),
            replies: self.statistics.status(now),
            ejection,
        }
    }
}

impl fmt::Display for Replica {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.pod_name {
            Some(name) => write!(f, "the pod {name} at {}", self.id.address),
            None => write!(f, "the endpoint {}", self.id.address),
        }
    }
}
