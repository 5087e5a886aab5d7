//! The shield's part of the tunnel's protocol: what a gateway asks an agent to guard, and what the agent reports.
//!
//! An order travels in a probe, and a report in an echo. The first release sends neither and ignores both.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use hookway_cluster::PodId;
use serde::{Deserialize, Serialize};

/// The endpoints on an agent's node that one gateway wants guarded. It holds for [`SHIELD_TIMEOUT`].
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct ShieldOrder {
    /// The gateway's host. By sending the order, it vouches that the API server there calls only through it.
    pub(crate) host: String,
    /// The hosts of all the API servers. The agent guards an endpoint only if it has an order for it from each.
    pub(crate) api_servers: BTreeSet<String>,
    /// Each endpoint, with the pod that has it. There are at most [`MAX_SHIELDED_ENDPOINTS`].
    pub(crate) endpoints: BTreeMap<SocketAddr, PodId>,
}

/// What has become of each endpoint that some gateway has asked an agent to guard.
pub(crate) type ShieldReport = BTreeMap<SocketAddr, EndpointReport>;

/// One entry of a [`ShieldReport`].
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct EndpointReport {
    pub(crate) pod: PodId,
    pub(crate) state: GuardState,
    /// Why the endpoint is not guarded, in words. It is empty if it is.
    #[serde(default)]
    pub(crate) reason: String,
}

/// Whether an agent guards an endpoint.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum GuardState {
    /// The rules are in place, and have just dropped a test connection.
    Guarded,
    /// The pod's network interface has been deleted, so there is nothing left to guard.
    Gone,
    /// The gateways agree, but the rules cannot be shown to work on this node. A NetworkPolicy may do the job.
    Unsupported,
    /// The endpoint is not guarded for another reason. A state of a later release also counts as this one.
    #[serde(other)]
    Off,
}

/// How long an order and the kernel's rules each last unless they are renewed.
///
/// When an agent freezes or is cut off, the gateway dials through another agent, whose SYN the rules drop. That SYN is
/// sent again 3 s later, within [`DIAL_TIMEOUT`](crate::io::dial::DIAL_TIMEOUT), and the rules must be gone by then.
pub(crate) const SHIELD_TIMEOUT: Duration = Duration::from_millis(2500);
/// How long the agent, and then the gateway, believe a report. Together that is less than [`SHIELD_TIMEOUT`], so the
/// status of a frozen agent's endpoints changes before their rules expire.
pub(crate) const REPORT_TIMEOUT: Duration = Duration::from_millis(1100);
/// How often orders and the kernel's rules are renewed.
pub(crate) const SHIELD_INTERVAL: Duration = Duration::from_millis(500);
/// The most endpoints that are guarded on one node. With [`MAX_REASON_BYTES`], it keeps a report within one message.
pub(crate) const MAX_SHIELDED_ENDPOINTS: usize = 128;
pub(crate) const MAX_REASON_BYTES: usize = 300;

#[cfg(test)]
mod tests {
    use crate::tunnel::protocol::{Echo, Probe};

    use super::*;

    #[test]
    fn the_messages_of_the_first_release_have_no_order_and_no_report() {
        let probe: Probe = serde_json::from_str(r#"{"pad":"","in_use":true,"trust":null}"#).unwrap();
        let echo: Echo = serde_json::from_str(r#"{"pad":"","draining":false,"trusts":[],"streams":9}"#).unwrap();
        assert_eq!((probe.shield, echo.shield), (None, None));
    }

    #[test]
    fn a_state_of_a_later_release_does_not_count_as_guarded() {
        let report: EndpointReport = serde_json::from_str(r#"{"pod": 1, "state": "half-guarded"}"#).unwrap();
        assert_eq!(report.state, GuardState::Off);
    }
}
