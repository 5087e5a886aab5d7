use std::fmt;
use std::net::SocketAddr;

use hookway_cluster::Key;

use crate::io::destination::Destination;
use crate::io::limiter::LimitKind;

/// Why a connection is not made. The API server shows this text to whoever ran kubectl.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("the cluster has not been read yet; see /readyz")]
    NotSynced,
    #[error("there is no Service {0}")]
    NoSuchService(Key),
    #[error("{} has no TCP port {} (it has {ports})", .target.service, .target.port)]
    NoSuchPort { target: ServicePort, ports: String },
    #[error("{0} has no endpoints")]
    NoEndpoints(ServicePort),
    #[error("{target} has no ready endpoint ({count} not ready)")]
    NoneReady { target: ServicePort, count: usize },
    #[error("{subject} is unreachable ({attempts})")]
    Unreachable { subject: ResolvedDestination, attempts: String },
    #[error("{subject} has too many connections open ({why})")]
    Overloaded { subject: ResolvedDestination, limit: LimitKind, why: String },
    #[error("{subject} needs an agent{place}, and none is connected")]
    NoAgent { subject: ResolvedDestination, place: String },
    #[error("{0} is no Service, endpoint, pod or kubelet of this cluster")]
    NotATarget(Destination),
    #[error("{subject} is not allowed: {why}")]
    Forbidden { subject: ResolvedDestination, why: String },
    #[error("cannot tell whether {destination} is a pod: {why}")]
    LookupFailed { destination: Destination, why: String },
}

impl Refusal {
    /// For a dial whose every attempt failed. If a limit stopped one of them, the target is not to blame.
    pub(crate) fn after_attempts(subject: ResolvedDestination, attempts: String, limit: Option<LimitKind>) -> Self {
        match limit {
            Some(limit) => Self::Overloaded { subject, limit, why: attempts },
            None => Self::Unreachable { subject, attempts },
        }
    }

    pub(crate) fn status(&self) -> u16 {
        match self {
            Self::NotATarget(_) | Self::Forbidden { .. } => 403,
            Self::NoSuchService(_) | Self::NoSuchPort { .. } => 404,
            Self::Unreachable { .. } => 502,
            Self::NotSynced
            | Self::Overloaded { .. }
            | Self::NoAgent { .. }
            | Self::NoEndpoints(_)
            | Self::NoneReady { .. }
            | Self::LookupFailed { .. } => 503,
        }
    }

    /// A stable name, for metrics and `/status`.
    pub(crate) fn code(&self) -> &'static str {
        match self {
            Self::NotSynced => "not-synced",
            Self::NoSuchService(_) => "service-missing",
            Self::NoSuchPort { .. } => "port-missing",
            Self::NoEndpoints(_) => "no-endpoints",
            Self::NoneReady { .. } => "none-ready",
            Self::Unreachable { .. } => "unreachable",
            Self::Overloaded { .. } => "overloaded",
            Self::NoAgent { .. } => "agent-missing",
            Self::NotATarget(_) => "not-a-target",
            Self::Forbidden { .. } => "forbidden",
            Self::LookupFailed { .. } => "lookup-failed",
        }
    }

    /// The Service whose owner should hear of this, and its port if that is known.
    pub(crate) fn target(&self) -> Option<(&Key, Option<u16>)> {
        match self {
            Self::NoSuchPort { target, .. } | Self::NoEndpoints(target) | Self::NoneReady { target, .. } => {
                Some((&target.service, Some(target.port)))
            }
            Self::Unreachable { subject, .. }
            | Self::Overloaded { subject, .. }
            | Self::NoAgent { subject, .. }
            | Self::Forbidden { subject, .. } => subject.target(),
            Self::NoSuchService(service) => Some((service, None)),
            Self::NotSynced | Self::NotATarget(_) | Self::LookupFailed { .. } => None,
        }
    }

    /// What the destination turned out to be, if it got that far.
    pub(crate) fn subject(&self) -> Option<ResolvedDestination> {
        match self {
            Self::Unreachable { subject, .. }
            | Self::Overloaded { subject, .. }
            | Self::NoAgent { subject, .. }
            | Self::Forbidden { subject, .. } => Some(subject.clone()),
            _ => self.target().and_then(|(service, port)| {
                Some(ResolvedDestination::Service(ServicePort { service: service.clone(), port: port? }))
            }),
        }
    }
}

/// What a destination turned out to be.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ResolvedDestination {
    Service(ServicePort),
    Endpoint { service: Key, address: SocketAddr },
    Kubelet(Key),
    Other(Destination),
}

impl ResolvedDestination {
    /// The name under which its connections share a limit: its Service, its node, or else its address.
    pub(crate) fn owner(&self) -> Key {
        match self {
            Self::Service(ServicePort { service, .. }) | Self::Endpoint { service, .. } => service.clone(),
            Self::Kubelet(node) => node.clone(),
            Self::Other(destination) => Key::global(&destination.to_string()),
        }
    }

    /// Its Service, and the Service's port if that is known.
    pub(crate) fn target(&self) -> Option<(&Key, Option<u16>)> {
        match self {
            Self::Service(ServicePort { service, port }) => Some((service, Some(*port))),
            Self::Endpoint { service, .. } => Some((service, None)),
            Self::Kubelet(_) | Self::Other(_) => None,
        }
    }
}

impl fmt::Display for ResolvedDestination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Service(target) => target.fmt(f),
            Self::Endpoint { service, address } => write!(f, "the endpoint {address} of {service}"),
            Self::Kubelet(node) => write!(f, "the kubelet on {node}"),
            Self::Other(destination) => destination.fmt(f),
        }
    }
}

#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct ServicePort {
    pub(crate) service: Key,
    pub(crate) port: u16,
}

impl fmt::Display for ServicePort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.service, self.port)
    }
}
