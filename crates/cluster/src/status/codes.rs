//! The kinds by which `/status` tells programs what happened, so that none of them has to read a message.

use std::io;

use serde::{Deserialize, Serialize};

/// Why a gateway refused a connection.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum RefusalCode {
    /// The gateway has not yet read the cluster's Services.
    NotSynced,
    /// There is no such Service.
    ServiceMissing,
    /// The Service has no such TCP port.
    PortMissing,
    /// The Service port has no endpoints.
    NoEndpoints,
    /// The Service port has endpoints, but none is ready.
    NoneReady,
    /// Every attempt to dial an endpoint failed.
    Unreachable,
    /// The destination has used up its share of a connection limit.
    Overloaded,
    /// Only an agent may dial the destination, and none that could is connected.
    AgentMissing,
    /// The destination is no Service, endpoint, pod or kubelet of this cluster.
    NotATarget,
    /// The destination resolves to an address that Hookway never dials, such as a loopback address.
    Forbidden,
    /// The API server could not be asked whether the destination is a pod.
    LookupFailed,
    /// A code of a later release. A gateway of this release never gives it.
    #[default]
    #[serde(other)]
    Unknown,
}

impl RefusalCode {
    /// The code as it appears in `/status`, in the access log and in metric labels.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::NotSynced => "not-synced",
            Self::ServiceMissing => "service-missing",
            Self::PortMissing => "port-missing",
            Self::NoEndpoints => "no-endpoints",
            Self::NoneReady => "none-ready",
            Self::Unreachable => "unreachable",
            Self::Overloaded => "overloaded",
            Self::AgentMissing => "agent-missing",
            Self::NotATarget => "not-a-target",
            Self::Forbidden => "forbidden",
            Self::LookupFailed => "lookup-failed",
            Self::Unknown => "unknown",
        }
    }
}

/// Why a call to a webhook, or a health check of it, failed.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum FailureCode {
    /// The health check connected, but the webhook presented no certificate.
    TlsFailed,
    /// The API server would not accept the webhook's certificate.
    CertificateRefused,
    /// The API server's calls do not come to this gateway, and do not work without it.
    NotDelivered,
    /// No connection was made. In JSON, this is the refusal's own code.
    #[serde(untagged)]
    Refused(RefusalCode),
}

impl Default for FailureCode {
    fn default() -> Self {
        Self::Refused(RefusalCode::Unknown)
    }
}

/// How the API server's calls to a webhook get there.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum CallRoute {
    /// This gateway captures them.
    Capture,
    /// They come to this gateway's egress socket or egress listener.
    Egress,
    /// They come to the relay.
    Relay,
    /// They do not pass through Hookway.
    Bypass,
    /// A route of a later release. A gateway of this release never gives it.
    #[serde(other)]
    Unknown,
}

/// How one attempt to dial an endpoint failed.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum DialFailure {
    /// The dialling host has no route to the endpoint, or a router said that it has none.
    NoRoute,
    /// The endpoint answered with RST.
    Refused,
    /// Nothing answered before the deadline.
    Timeout,
    /// Any other failure, or a kind of a later release.
    #[serde(other)]
    Other,
}

impl DialFailure {
    /// The failure as it appears in `/status`, and as an agent reports it to a gateway.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::NoRoute => "no-route",
            Self::Refused => "refused",
            Self::Timeout => "timeout",
            Self::Other => "other",
        }
    }

    /// Reads a name that [`Self::as_str`] gave. A name from a later release becomes [`Self::Other`].
    pub fn from_name(name: &str) -> Self {
        let kinds = [Self::NoRoute, Self::Refused, Self::Timeout];
        kinds.into_iter().find(|kind| kind.as_str() == name).unwrap_or(Self::Other)
    }
}

impl From<io::ErrorKind> for DialFailure {
    fn from(kind: io::ErrorKind) -> Self {
        match kind {
            io::ErrorKind::NetworkUnreachable | io::ErrorKind::HostUnreachable => Self::NoRoute,
            io::ErrorKind::ConnectionRefused | io::ErrorKind::ConnectionReset => Self::Refused,
            io::ErrorKind::TimedOut => Self::Timeout,
            _ => Self::Other,
        }
    }
}

/// The path by which a gateway reached an endpoint: directly, or through an agent.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum PathKind {
    /// The gateway dialled the endpoint itself.
    Direct,
    /// The agent on the endpoint's node dialled it.
    Agent,
    /// The agent on some other node dialled it.
    OtherAgent,
    /// A path of a later release. A gateway of this release never gives it.
    #[serde(other)]
    Unknown,
}

impl PathKind {
    /// The path as it appears in `/status`, in the access log and in metric labels.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Agent => "agent",
            Self::OtherAgent => "other-agent",
            Self::Unknown => "unknown",
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_refusal_has_the_same_code_in_json_as_in_a_label() {
        use RefusalCode::*;
        for code in [
            NotSynced,
            ServiceMissing,
            PortMissing,
            NoEndpoints,
            NoneReady,
            Unreachable,
            Overloaded,
            AgentMissing,
            NotATarget,
            Forbidden,
            LookupFailed,
        ] {
            assert_eq!(json!(code), code.as_str());
        }
    }

    #[test]
    fn a_path_has_the_same_name_in_json_as_in_a_label() {
        for path in [PathKind::Direct, PathKind::Agent, PathKind::OtherAgent] {
            assert_eq!(json!(path), path.as_str());
        }
    }

    #[test]
    fn a_dial_failure_has_the_same_name_in_json_as_in_a_tunnel() {
        for failure in [DialFailure::NoRoute, DialFailure::Refused, DialFailure::Timeout, DialFailure::Other] {
            assert_eq!(json!(failure), failure.as_str());
            assert_eq!(DialFailure::from_name(failure.as_str()), failure);
        }
    }

    #[test]
    fn a_failure_code_is_one_flat_string() {
        let refused = FailureCode::Refused(RefusalCode::NoneReady);
        for (code, text) in [(FailureCode::TlsFailed, "tls-failed"), (refused, "none-ready")] {
            assert_eq!(json!(code), text);
            assert_eq!(FailureCode::deserialize(json!(text)).unwrap(), code);
        }
    }
}
