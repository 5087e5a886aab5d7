//! A finding, which is one entry in the doctor's report.

use serde_json::json;

/// One thing that is wrong, with the evidence, the consequence and the fix.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Finding {
    pub(crate) code: Code,
    pub(crate) severity: Severity,
    /// What the finding is about, as `Kind/name`. For a webhook, this is the object that configures it.
    pub(crate) subject: String,
    /// What the doctor observed, as a clause without a full stop.
    pub(crate) evidence: String,
    /// What stops working as a result, as a sentence without a full stop.
    pub(crate) breaks: String,
    /// Lines to paste into a shell. Each is a command, or a comment that starts with `#`.
    pub(crate) fix: Vec<String>,
}

/// How serious a finding is. The most serious sorts first.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Severity {
    /// Something is broken now. This makes `hookway doctor` exit with 1.
    Error,
    /// Something may be broken, or will break later.
    Warning,
    /// Nothing is known to be broken, but the reader should know.
    Info,
}

/// The kind of a finding. Scripts match on the names, so a code never changes its name or its meaning.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Code {
    /// The webhook's Service does not exist.
    ServiceMissing,
    /// The Service lacks the port that is called.
    PortMissing,
    /// The Service port has no endpoints.
    NoEndpoints,
    /// The Service port has endpoints, but none is ready.
    NoneReady,
    /// The API server cannot call a Service of this type with its current flags.
    ServiceType,
    /// There is no route to the address.
    NoRoute,
    /// The connection got no answer.
    ConnectTimeout,
    /// The connection was refused or reset, by the endpoint or by a proxy on the way.
    ConnectRefused,
    /// Small packets pass, but large ones are dropped.
    MtuBlackHole,
    /// The pods are unreachable, and their addresses are outside the nodes' network.
    OutsideNodeNetwork,
    /// The call goes to `HTTPS_PROXY`, because `NO_PROXY` does not exempt it.
    ProxyEnv,
    /// The API server's host cannot resolve the webhook's name.
    HostDns,
    /// The `caBundle` holds no certificate.
    CaBundleEmpty,
    /// The port does not serve TLS that the API server can use.
    TlsHandshake,
    /// The `caBundle` lacks the CA that issued the certificate.
    TlsUnknownCa,
    /// The certificate has no SAN for the name that is called.
    TlsWrongName,
    /// The certificate or its CA has expired.
    TlsExpired,
    /// The certificate or its CA is not valid yet.
    TlsNotYetValid,
    /// The certificate or its CA will expire soon.
    TlsExpiring,
    /// The webhook and the API server disagree about the version of the review.
    ReviewVersion,
    /// A dry-run review got an error, no reply, or a reply that the API server would reject.
    BadReply,
    /// The webhook can be reached, but does not reply within its timeout.
    CallTimeout,
    /// An API server's metrics show that a call failed, and the doctor found no cause.
    CallFailed,
    /// The webhook's reply takes most of its timeout, or longer than the doctor waits.
    SlowReply,
    /// The doctor could not ask one of the API servers to make its calls.
    ApiServerUntested,
    /// An API server runs, but no longer renews its Lease.
    ApiServerStalled,
    /// The API server cannot connect to a kubelet.
    KubeletUnreachable,
    /// An API server reports an aggregated API as unavailable, and the doctor found no other cause.
    ApiUnavailable,
    /// A fail-closed webhook must admit pods without which it cannot start.
    SelfDeadlock,
    /// The API server lacks the front-proxy flags that aggregated APIs need.
    AggregationFlags,
    /// The admission plugin that calls the webhook is disabled.
    AdmissionPluginOff,
    /// `hookway suspend` has made the API server skip the webhook.
    Suspended,
    /// The webhook was suspended, and something other than `hookway resume` has undone that.
    SuspensionUndone,
    /// Hookway, or the doctor's own user, lacks a permission.
    RbacMissing,
    /// An API server that should have a gateway on its host has none.
    GatewayMissing,
    /// A node that needs an agent has none.
    AgentMissing,
    /// The agent on this machine runs, but has no tunnel to a gateway.
    AgentDisconnected,
    /// A pod asked for a sidecar and has none.
    InjectionMissed,
}

impl Code {
    /// The code as it is printed, such as `connect-timeout`.
    pub(crate) fn name(self) -> String {
        json!(self).as_str().unwrap_or_default().into()
    }

    /// Whether the code means that packets do not arrive, as opposed to being answered with a refusal.
    pub(crate) fn is_unreachable(self) -> bool {
        matches!(self, Self::NoRoute | Self::ConnectTimeout | Self::OutsideNodeNetwork)
    }
}

impl Severity {
    /// The severity as it is printed, such as `warning`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Error => "error",
            Self::Warning => "warning",
            Self::Info => "info",
        }
    }
}
