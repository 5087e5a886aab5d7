//! The stages of a webhook call. The report lists those that passed, and then the first that failed.

use crate::finding::Code;

/// One stage of a call from the API server to a webhook, in the order in which they happen.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum CallStage {
    Admission,
    Service,
    Port,
    Endpoints,
    Route,
    Connect,
    Tls,
    Review,
}

/// A stage in which the doctor found nothing to stop the call.
#[derive(Clone)]
pub(crate) struct PassedStage {
    pub(crate) stage: CallStage,
    /// What the doctor saw at that stage, such as the endpoints' addresses.
    pub(crate) detail: String,
}

impl CallStage {
    /// The stage at which a finding with this code stops a call. It is `None` if the code is not about a call.
    pub(crate) fn stopped_by(code: Code) -> Option<Self> {
        use Code::*;
        Some(match code {
            AdmissionPluginOff => Self::Admission,
            Suspended | SuspensionUndone => return None,
            ServiceMissing | ServiceType => Self::Service,
            PortMissing => Self::Port,
            NoEndpoints | NoneReady => Self::Endpoints,
            NoRoute | OutsideNodeNetwork | ProxyEnv | HostDns | GatewayMissing | AgentMissing => Self::Route,
            ConnectTimeout | ConnectRefused => Self::Connect,
            MtuBlackHole | CaBundleEmpty | TlsHandshake | TlsUnknownCa | TlsWrongName | TlsExpired | TlsNotYetValid
            | TlsExpiring => Self::Tls,
            ReviewVersion | BadReply | ApiUnavailable | AggregationFlags => Self::Review,
            CallTimeout | CallFailed | SlowReply => Self::Review,
            ApiServerUntested | ApiServerStalled | KubeletUnreachable => return None,
            SelfDeadlock | RbacMissing | InjectionMissed | AgentDisconnected => return None,
        })
    }

    /// The stage as it is printed, such as `endpoints`.
    pub(crate) fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub(crate) fn passed(self, detail: String) -> PassedStage {
        PassedStage { stage: self, detail }
    }
}
