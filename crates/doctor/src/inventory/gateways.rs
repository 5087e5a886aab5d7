//! What the Leases show about the gateways that run beside API servers.

use std::net::SocketAddr;
use std::time::Duration;

use hookway_cluster::roster::{GatewayReport, Roster};
use hookway_cluster::well_known::ADDRESS_ANNOTATION;

use super::Inventory;

/// A gateway on the host of a running API server, as its Lease describes it.
pub(crate) struct GatewayLease {
    pub(crate) host: String,
    /// The address that agents dial, unless that is given as a name.
    pub(crate) address: Option<SocketAddr>,
    /// Whether the Lease has not expired, by the doctor's clock.
    pub(crate) is_live: bool,
    /// How much longer ago the Lease was renewed than that of the API server beside it.
    ///
    /// One clock wrote both times, so this holds even if that clock, or the doctor's, is wrong.
    pub(crate) silent_for: Duration,
    /// The agents that have a tunnel to the gateway, if it publishes an up-to-date list of them.
    pub(crate) roster: Option<Roster>,
}

impl GatewayLease {
    /// Whether the gateway has missed two renewals of its Lease, which it does not delete when it stops.
    pub(crate) fn is_stopped(&self) -> bool {
        self.silent_for > MAX_SILENCE
    }
}

impl Inventory {
    /// The gateways that have run beside the API servers that run now.
    pub(crate) fn gateways(&self) -> Vec<GatewayLease> {
        let api_servers = self.api_server_hosts();
        let Some(&youngest) = api_servers.values().min() else { return Vec::new() };
        let describe = |GatewayReport { peer, roster }| {
            let api_server_age =
                *api_servers.get(&peer.host).filter(|age| **age - youngest < MAX_API_SERVER_LEASE_AGE)?;
            Some(GatewayLease {
                address: peer.annotation(ADDRESS_ANNOTATION).and_then(|address| address.parse().ok()),
                is_live: peer.is_live(),
                silent_for: peer.age.saturating_sub(api_server_age),
                roster,
                host: peer.host,
            })
        };
        GatewayReport::all_in(&self.hookway_leases).into_iter().filter_map(describe).collect()
    }
}

/// The age of its Lease at which an API server is taken to have stopped. An API server renews its Lease every ten
/// seconds, but the Lease of one that has stopped stays for an hour.
pub(crate) const MAX_API_SERVER_LEASE_AGE: Duration = Duration::from_secs(180);
const MAX_SILENCE: Duration = Duration::from_secs(25);
