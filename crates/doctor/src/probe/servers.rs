//! Finding the individual API servers, because a webhook can work from one and fail from another.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use hookway_cluster::api::Connection;
use hookway_cluster::well_known::KUBERNETES_SERVICE;
use kube::Client;

use crate::inventory::Inventory;
use crate::probe::result::UnreachedApiServer;

/// An API server to test through.
pub(crate) struct Server {
    /// Its own address. It is `None` for the server in the kubeconfig, which may be a load balancer.
    pub(crate) address: Option<SocketAddr>,
    pub(crate) client: Client,
}

/// Lists the servers to test through, and the API servers for which no client can be made.
///
/// The addresses are those in the EndpointSlice of `default/kubernetes`. An API server keeps its entry there up to date
/// without passing admission, unlike its Lease, so one whose writes a webhook refuses is listed too.
pub(crate) fn find(connection: &Connection, inventory: &Inventory) -> (Vec<Server>, Vec<UnreachedApiServer>) {
    let own = |address| Server { address, client: connection.client.clone() };
    let addresses = addresses(inventory);
    if addresses.len() <= 1 {
        return (vec![own(None)], Vec::new());
    }
    let url = &connection.config.cluster_url;
    let own_address = url.host().and_then(|host| format!("{host}:{}", url.port_u16().unwrap_or(443)).parse().ok());
    let own_address = own_address.filter(|address| addresses.contains(address));

    let mut servers = vec![own(own_address)];
    let mut unreached = Vec::new();
    for address in addresses.into_iter().filter(|address| Some(*address) != own_address) {
        let client = if servers.len() < MAX_SERVERS {
            client_for(address, connection)
        } else {
            Err(format!("the doctor asks at most {MAX_SERVERS} API servers"))
        };
        match client {
            Ok(client) => servers.push(Server { address: Some(address), client }),
            Err(reason) => unreached.push(UnreachedApiServer { address, reason }),
        }
    }
    (servers, unreached)
}

/// The hosts whose API server has stopped renewing its Lease although it seems to run, each with the Lease's age.
pub(crate) fn stalled_hosts(inventory: &Inventory) -> Vec<(String, Duration)> {
    stalled(inventory.api_server_hosts(), addresses(inventory).len())
}

fn stalled(lease_ages: BTreeMap<String, Duration>, running: usize) -> Vec<(String, Duration)> {
    // Ages are compared with each other, so that this host's clock does not matter.
    let youngest = lease_ages.values().min().copied().unwrap_or_default();
    let (stalled, live): (Vec<_>, Vec<_>) =
        lease_ages.into_iter().partition(|(_, age)| *age > youngest + MAX_LEASE_LAG);
    if running > live.len() { stalled } else { Vec::new() }
}

fn addresses(inventory: &Inventory) -> BTreeSet<SocketAddr> {
    let mut addresses = BTreeSet::new();
    for slice in inventory.snapshot.slices_of(KUBERNETES_SERVICE) {
        let Some(port) = slice.tcp_ports().next() else { continue };
        addresses.extend(slice.endpoints.iter().map(|endpoint| SocketAddr::new(endpoint.ip, port.number)));
    }
    addresses
}

fn client_for(address: SocketAddr, connection: &Connection) -> Result<Client, String> {
    let mut config = connection.config.clone();
    // From here the address may belong to some other machine, which must not be given the user's credentials.
    if config.accept_invalid_certs || config.cluster_url.scheme_str() != Some("https") {
        return Err("the kubeconfig has no CA to verify it with".into());
    }
    config.cluster_url = format!("https://{address}").parse().map_err(|_| "its address is not valid in a URL")?;
    config.tls_server_name = Some(SERVER_NAME.into());
    Ok(connection.with_config(config).map_err(|error| error.to_string())?.client)
}

/// The name that every API server's certificate has. It need not have the API server's own address.
const SERVER_NAME: &str = "kubernetes.default.svc";
const MAX_SERVERS: usize = 16;
/// An API server renews its Lease every 10 s.
const MAX_LEASE_LAG: Duration = Duration::from_secs(45);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_lease_counts_only_while_more_api_servers_run_than_renew_one() {
        let ages = [("a", 300), ("b", 309), ("c", 400)].map(|(host, age)| (host.into(), Duration::from_secs(age)));
        assert_eq!(stalled(ages.clone().into(), 3), ages[2..]);
        assert_eq!(stalled(ages.into(), 2), []);
    }
}
