//! The Leases by which the relay's replicas tell the controller whether, and where, API servers can reach them.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use hookway_cluster::Reflector;
use hookway_cluster::membership::{self, LeaseAnnotations, Peer, StaleLeases};
use hookway_cluster::well_known::{ADDRESS_ANNOTATION, RELAY_ROLE};
use k8s_openapi::api::coordination::v1::Lease;
use kube::Client;
use tracing::warn;

/// Starts a watch of the replicas' Leases.
pub(crate) fn watch_replicas(client: &Client, namespace: &str) -> Reflector<Lease> {
    membership::watch_peers(client, namespace, RELAY_ROLE)
}

/// The annotations for a replica's Lease: its `address` if it has passed its canary, and otherwise the reason why not.
pub(crate) fn lease_annotations(address: SocketAddr, canary_result: &Result<(), String>) -> LeaseAnnotations {
    match canary_result {
        Ok(()) => [(ADDRESS_ANNOTATION.into(), address.to_string())].into(),
        Err(problem) => [(PROBLEM_ANNOTATION.into(), problem.clone())].into(),
    }
}

/// Returns the sorted addresses of the live replicas that have passed their canary. An error says why there are none.
pub(crate) fn ready_replicas(leases: &BTreeMap<String, Lease>) -> Result<Vec<SocketAddr>, String> {
    let live: Vec<_> = leases.values().map(Peer::of).filter(|peer| peer.age < REPLICA_TIMEOUT).collect();
    let mut addresses: Vec<SocketAddr> =
        live.iter().filter_map(|peer| peer.annotation(ADDRESS_ANNOTATION)?.parse().ok()).collect();
    addresses.sort();
    addresses.dedup();

    // An EndpointSlice has one address family and one port. While a rollout changes either, the larger group serves.
    let group_of = |address: &SocketAddr| (address.is_ipv4(), address.port());
    let size_of = |group: &(bool, u16)| addresses.iter().filter(|address| group_of(address) == *group).count();
    let Some(largest_group) = addresses.iter().map(group_of).max_by_key(size_of) else {
        return Err(match live.iter().find_map(|peer| Some((&peer.host, peer.annotation(PROBLEM_ANNOTATION)?))) {
            Some((host, problem)) => format!("no relay has passed its canary: on {host}, {problem}"),
            None => "no relay has passed its canary yet".into(),
        });
    };
    addresses.retain(|address| group_of(address) == largest_group);
    addresses.truncate(MAX_REPLICAS);
    Ok(addresses)
}

/// Periodically deletes the Leases that replicas left behind when their nodes died. It never returns.
pub(crate) async fn remove_abandoned_leases(client: &Client, namespace: &str) {
    let leases = watch_replicas(client, namespace);
    let mut stale_leases = StaleLeases::default();
    loop {
        tokio::time::sleep(CLEANUP_INTERVAL).await;
        let stale = stale_leases.observe(&leases.latest().unwrap_or_default());
        if let Err(error) = membership::remove_abandoned(client, namespace, &stale).await {
            warn!("{error}");
        }
    }
}

const PROBLEM_ANNOTATION: &str = "hookway.dev/problem";
/// A replica whose Lease is this old has missed two renewals, and is taken out of the EndpointSlices.
const REPLICA_TIMEOUT: Duration = Duration::from_secs(25);
const CLEANUP_INTERVAL: Duration = Duration::from_secs(60);
const MAX_REPLICAS: usize = 100;

#[cfg(test)]
mod tests {
    use k8s_openapi::jiff::{SignedDuration, Timestamp};
    use serde_json::json;

    use super::*;

    fn lease(address: &str, canary_result: Result<(), String>, age_seconds: i64) -> (String, Lease) {
        let renewed = Timestamp::now() - SignedDuration::from_secs(age_seconds);
        let lease = json!({
            "metadata": {"annotations": lease_annotations(address.parse().unwrap(), &canary_result)},
            "spec": {"holderIdentity": "node", "renewTime": renewed.to_string()},
        });
        (address.into(), serde_json::from_value(lease).unwrap())
    }

    #[test]
    fn only_the_largest_group_of_live_replicas_that_passed_is_ready() {
        let leases = BTreeMap::from([
            lease("10.0.0.2:1", Ok(()), 0),
            lease("10.0.0.1:1", Ok(()), 0),
            lease("10.0.0.3:2", Ok(()), 0),
            lease("10.0.0.4:1", Ok(()), 60),
            lease("10.0.0.5:1", Err("blocked".into()), 0),
        ]);
        let expected = ["10.0.0.1:1", "10.0.0.2:1"].map(|address| address.parse::<SocketAddr>().unwrap());
        assert_eq!(ready_replicas(&leases).unwrap(), expected);
    }

    #[test]
    fn with_no_ready_replica_the_error_quotes_a_canarys_problem() {
        assert_eq!(ready_replicas(&BTreeMap::new()).unwrap_err(), "no relay has passed its canary yet");
        let leases = BTreeMap::from([lease("10.0.0.1:1", Err("blocked".into()), 0)]);
        assert_eq!(ready_replicas(&leases).unwrap_err(), "no relay has passed its canary: on node, blocked");
    }
}
