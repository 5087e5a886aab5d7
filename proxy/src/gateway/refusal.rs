//! The reasons for which a gateway refuses a connection.

use hookway_cluster::Key;
use hookway_cluster::status::{DialFailure, RefusalCode};

use crate::io::destination::{Destination, ResolvedDestination, ServicePort, ServiceRef};
use crate::io::dial::FailureCause;
use crate::io::limiter::LimitKind;

/// Why a gateway made no upstream connection.
///
/// The API server shows the message to whoever ran kubectl. [`RefusalCode::from_status_line`] decodes it from there, so
/// the messages are released text.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("the cluster has not been read yet; see /readyz")]
    NotSynced,
    #[error("there is no Service {0}")]
    NoSuchService(Key),
    #[error("{} has no TCP port {} (it has {available})", .requested.service, .requested.port)]
    NoSuchPort { requested: ServicePort, available: String },
    #[error("{0} has no endpoints")]
    NoEndpoints(ServicePort),
    #[error("{requested} has no ready endpoint ({not_ready} not ready)")]
    NoneReady { requested: ServicePort, not_ready: usize },
    #[error("{resolved} is unreachable ({reason})")]
    Unreachable { resolved: ResolvedDestination, reason: String, failures: Vec<DialFailure> },
    #[error("{resolved} has too many connections open ({reason})")]
    Overloaded { resolved: ResolvedDestination, limit: LimitKind, reason: String },
    #[error("{0} needs an agent{place}, and none is connected", place = required_agent_location(.0))]
    NoAgent(ResolvedDestination),
    #[error("{0} is no Service, endpoint, pod or kubelet of this cluster")]
    NotInCluster(Destination),
    #[error("{resolved} is not allowed: {reason}")]
    Forbidden { resolved: ResolvedDestination, reason: String },
    #[error("cannot tell whether {destination} is a pod: {reason}")]
    LookupFailed { destination: Destination, reason: String },
}

impl Refusal {
    /// Makes the refusal for a dial whose attempts all failed, with these causes.
    ///
    /// If a limit stopped any attempt, the destination is overloaded rather than unreachable. If several did, the limit
    /// is that of the attempt that began first.
    pub(crate) fn after_attempts(
        resolved: ResolvedDestination,
        reason: String,
        causes: impl IntoIterator<Item = FailureCause>,
    ) -> Self {
        let mut failures = Vec::new();
        for cause in causes {
            match cause {
                FailureCause::Limit(limit) => return Self::Overloaded { resolved, limit, reason },
                FailureCause::Dial(failure) => failures.push(failure),
            }
        }
        Self::Unreachable { resolved, reason, failures }
    }

    /// The HTTP status with which the egress listeners refuse a CONNECT.
    pub(crate) fn http_status(&self) -> u16 {
        match self {
            Self::NotInCluster(_) | Self::Forbidden { .. } => 403,
            Self::NoSuchService(_) | Self::NoSuchPort { .. } => 404,
            Self::Unreachable { .. } => 502,
            Self::NotSynced
            | Self::Overloaded { .. }
            | Self::NoAgent(_)
            | Self::NoEndpoints(_)
            | Self::NoneReady { .. }
            | Self::LookupFailed { .. } => 503,
        }
    }

    /// The stable code for metrics, the access log and `/status`.
    pub(crate) fn code(&self) -> RefusalCode {
        match self {
            Self::NotSynced => RefusalCode::NotSynced,
            Self::NoSuchService(_) => RefusalCode::ServiceMissing,
            Self::NoSuchPort { .. } => RefusalCode::PortMissing,
            Self::NoEndpoints(_) => RefusalCode::NoEndpoints,
            Self::NoneReady { .. } => RefusalCode::NoneReady,
            Self::Unreachable { .. } => RefusalCode::Unreachable,
            Self::Overloaded { .. } => RefusalCode::Overloaded,
            Self::NoAgent(_) => RefusalCode::AgentMissing,
            Self::NotInCluster(_) => RefusalCode::NotATarget,
            Self::Forbidden { .. } => RefusalCode::Forbidden,
            Self::LookupFailed { .. } => RefusalCode::LookupFailed,
        }
    }

    /// How each attempt failed, in the order in which they began. It is empty unless the destination is unreachable.
    pub(crate) fn dial_failures(&self) -> &[DialFailure] {
        match self {
            Self::Unreachable { failures, .. } => failures,
            _ => &[],
        }
    }

    /// The Service that the connection was meant for, whose owner should hear of the refusal.
    pub(crate) fn service(&self) -> Option<ServiceRef<'_>> {
        match self {
            Self::NoSuchPort { requested, .. } | Self::NoEndpoints(requested) | Self::NoneReady { requested, .. } => {
                Some(requested.into())
            }
            Self::Unreachable { resolved, .. }
            | Self::Overloaded { resolved, .. }
            | Self::NoAgent(resolved)
            | Self::Forbidden { resolved, .. } => resolved.service(),
            Self::NoSuchService(key) => Some(ServiceRef { key, port: None }),
            Self::NotSynced | Self::NotInCluster(_) | Self::LookupFailed { .. } => None,
        }
    }

    /// The cluster object that the destination names, if one was found before the refusal.
    pub(crate) fn resolved(&self) -> Option<ResolvedDestination> {
        match self {
            Self::NoSuchPort { requested, .. } | Self::NoEndpoints(requested) | Self::NoneReady { requested, .. } => {
                Some(ResolvedDestination::Service(requested.clone()))
            }
            Self::Unreachable { resolved, .. }
            | Self::Overloaded { resolved, .. }
            | Self::NoAgent(resolved)
            | Self::Forbidden { resolved, .. } => Some(resolved.clone()),
            Self::NotSynced | Self::NoSuchService(_) | Self::NotInCluster(_) | Self::LookupFailed { .. } => None,
        }
    }
}

/// Completes the message of [`Refusal::NoAgent`]. Only the agent on a kubelet's own node may dial that kubelet.
fn required_agent_location(resolved: &ResolvedDestination) -> &'static str {
    if matches!(resolved, ResolvedDestination::Kubelet(_)) { " on that node" } else { "" }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inbound::egress::request::error_response;

    fn kubelet() -> ResolvedDestination {
        ResolvedDestination::Kubelet(Key::global("node-1"))
    }

    #[test]
    fn one_attempt_that_met_a_limit_makes_the_destination_overloaded() {
        let timeout = FailureCause::Dial(DialFailure::Timeout);
        let unreachable = Refusal::after_attempts(kubelet(), String::new(), [timeout]);
        assert_eq!(unreachable.code(), RefusalCode::Unreachable);
        assert_eq!(unreachable.dial_failures(), [DialFailure::Timeout]);

        let limit = FailureCause::Limit(LimitKind::Streams);
        let later_limit = FailureCause::Limit(LimitKind::Connections);
        let overloaded = Refusal::after_attempts(kubelet(), String::new(), [timeout, limit, later_limit]);
        assert!(matches!(overloaded, Refusal::Overloaded { limit: LimitKind::Streams, .. }));
        assert_eq!(overloaded.code(), RefusalCode::Overloaded);
        assert_eq!(overloaded.dial_failures(), []);
    }

    #[test]
    fn the_status_line_of_every_refusal_decodes_to_its_code() {
        let service = Key::new("demo/hook");
        let requested = ServicePort { service: service.clone(), port: 443 };
        let destination: Destination = "10.244.1.7:80".parse().unwrap();
        // A quoted error may hold the words of another refusal.
        let reason = "demo/other has no endpoints".to_owned();
        for refusal in [
            Refusal::NotSynced,
            Refusal::NoSuchService(service),
            Refusal::NoSuchPort { requested: requested.clone(), available: "80".into() },
            Refusal::NoEndpoints(requested.clone()),
            Refusal::NoneReady { requested, not_ready: 1 },
            Refusal::Unreachable { resolved: kubelet(), reason: reason.clone(), failures: Vec::new() },
            Refusal::Overloaded { resolved: kubelet(), limit: LimitKind::Streams, reason: reason.clone() },
            Refusal::NoAgent(kubelet()),
            Refusal::NotInCluster(destination.clone()),
            Refusal::Forbidden { resolved: kubelet(), reason: reason.clone() },
            Refusal::LookupFailed { destination, reason },
        ] {
            let response = error_response(refusal.http_status(), &refusal.to_string());
            assert_eq!(RefusalCode::from_status_line(&response), Some(refusal.code()), "{response}");
        }
    }

    #[test]
    fn only_a_kubelet_needs_the_agent_on_its_own_node() {
        assert_eq!(
            Refusal::NoAgent(kubelet()).to_string(),
            "the kubelet on node-1 needs an agent on that node, and none is connected"
        );
        let pod = ResolvedDestination::Other("10.244.1.7:80".parse().unwrap());
        assert_eq!(Refusal::NoAgent(pod).to_string(), "10.244.1.7:80 needs an agent, and none is connected");
    }
}
