//! The cluster's gateways and injectors, as their Leases describe them.

use hookway_base::host;
use hookway_cluster::Mirror;
use hookway_cluster::presence::{self, Peer};
use hookway_injector::{DEFINITIONS_FACT, INJECTOR_ROLE};
use hookway_proxy::{ADDRESS_FACT, GATEWAY_ROLE};
use k8s_openapi::api::coordination::v1::Lease;
use serde_json::{Value, json};

/// Each answer is `None` until the Leases have been read.
pub(crate) struct Peers(Mirror<Lease>);

impl Peers {
    pub(crate) fn watch(client: &kube::Client, namespace: &str) -> Self {
        Self(presence::watch_all(client, namespace))
    }

    pub(crate) fn gateways_status(&self) -> Option<Value> {
        let describe = |peer: &Peer| {
            json!({
                "host": peer.host,
                "address": peer.fact(ADDRESS_FACT),
                "live": peer.is_live(),
                "renewedSecondsAgo": peer.age.as_secs(),
            })
        };
        Some(self.of_role(GATEWAY_ROLE)?.iter().map(describe).collect())
    }

    /// `ours` is the fingerprint of this host's definitions.
    pub(crate) fn injectors_status(&self, ours: Option<&str>) -> Option<Value> {
        let describe = |peer: &Peer| {
            let fingerprint = peer.fact(DEFINITIONS_FACT);
            json!({"host": peer.host, "fingerprint": fingerprint, "differs": differs(peer, ours)})
        };
        Some(self.of_role(INJECTOR_ROLE)?.iter().filter(|peer| peer.is_live()).map(describe).collect())
    }

    pub(crate) fn live_gateways(&self) -> Option<usize> {
        Some(self.of_role(GATEWAY_ROLE)?.iter().filter(|peer| peer.is_live()).count())
    }

    pub(crate) fn differing_injectors(&self, ours: Option<&str>) -> Option<usize> {
        Some(
            self.of_role(INJECTOR_ROLE)?
                .iter()
                .filter(|peer| peer.is_live() && differs(peer, ours) == Some(true))
                .count(),
        )
    }

    fn of_role(&self, role: &str) -> Option<Vec<Peer>> {
        Some(self.0.latest()?.values().filter(|lease| presence::role_of(lease) == Some(role)).map(Peer::of).collect())
    }
}

/// `None` if either side has no fingerprint. This host's own Lease lags behind a change, which is no difference.
fn differs(peer: &Peer, ours: Option<&str>) -> Option<bool> {
    Some(peer.fact(DEFINITIONS_FACT)? != ours? && peer.host != host::name())
}
