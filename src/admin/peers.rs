//! The cluster's gateways and injectors, as their Leases describe them.

use hookway_base::host;
use hookway_cluster::Reflector;
use hookway_cluster::membership::{self, Peer};
use hookway_cluster::status::{GatewayMember, InjectorMember};
use hookway_cluster::well_known::{ADDRESS_ANNOTATION, DEFINITIONS_ANNOTATION, GATEWAY_ROLE, INJECTOR_ROLE};
use k8s_openapi::api::coordination::v1::Lease;

/// A watch of Hookway's membership Leases, for `/status` and the metrics. Its methods return `None` until the Leases
/// have been listed.
pub(crate) struct Peers {
    leases: Reflector<Lease>,
}

impl Peers {
    /// Starts to watch the Leases in `namespace`.
    pub(crate) fn watch(client: &kube::Client, namespace: &str) -> Self {
        Self { leases: membership::watch_all(client, namespace) }
    }

    /// Every gateway that has a Lease, even an expired one.
    pub(super) fn gateways(&self) -> Option<Vec<GatewayMember>> {
        let describe = |peer: Peer| GatewayMember {
            address: peer.annotation(ADDRESS_ANNOTATION).map(String::from),
            live: peer.is_live(),
            renewed_seconds_ago: peer.age.as_secs(),
            host: peer.host,
        };
        Some(self.with_role(GATEWAY_ROLE)?.into_iter().map(describe).collect())
    }

    /// Every injector whose Lease is current. `own_fingerprint` is that of this process's definitions.
    pub(super) fn injectors(&self, own_fingerprint: Option<&str>) -> Option<Vec<InjectorMember>> {
        let describe = |peer: Peer| {
            let fingerprint = peer.annotation(DEFINITIONS_ANNOTATION).map(String::from);
            let differs = match (&fingerprint, own_fingerprint) {
                // This host's own Lease lags behind a change of its definitions, and that is not a difference.
                (Some(theirs), Some(ours)) => Some(theirs != ours && peer.host != host::name()),
                _ => None,
            };
            InjectorMember { host: peer.host, fingerprint, differs }
        };
        Some(self.with_role(INJECTOR_ROLE)?.into_iter().filter(Peer::is_live).map(describe).collect())
    }

    fn with_role(&self, role: &str) -> Option<Vec<Peer>> {
        let leases = self.leases.latest()?;
        Some(leases.values().filter(|lease| membership::role_of(lease) == Some(role)).map(Peer::of).collect())
    }
}
