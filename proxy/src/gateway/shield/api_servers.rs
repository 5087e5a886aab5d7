//! Deciding which API servers the cluster has, since the shield must shut none of them out. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use hookway_cluster::Snapshot;
use hookway_cluster::membership::{Peer, api_server_host};
use hookway_cluster::well_known::KUBERNETES_SERVICE;
use k8s_openapi::api::coordination::v1::Lease;

/// The hosts of the API servers that are running, by their identity `leases`. An error says why they are not known.
pub(super) fn hosts(
    leases: &BTreeMap<String, Lease>,
    snapshot: &Snapshot,
    own_host: &str,
) -> Result<BTreeSet<String>, String> {
    let live = leases.values().filter(|lease| Peer::of(lease).is_live());
    let hosts: Option<BTreeSet<_>> = live.map(api_server_host).collect();
    let hosts = hosts.ok_or("the Lease of an API server in kube-system does not name its host")?;
    if !hosts.contains(own_host) {
        return Err(format!("no API server's Lease in kube-system is current and names the host {own_host}"));
    }
    // A new API server may be unable to write its Lease, because of the very webhook that is shielded. The others then
    // still add it to the Service.
    let endpoints = snapshot.slices_of(KUBERNETES_SERVICE).iter().flat_map(|slice| &slice.endpoints);
    let (ipv4, ipv6): (BTreeSet<_>, BTreeSet<_>) = endpoints.map(|endpoint| endpoint.ip).partition(|ip| ip.is_ipv4());
    let (listed, named) = (ipv4.len().max(ipv6.len()), hosts.len());
    if listed > named {
        return Err(format!("{KUBERNETES_SERVICE} lists {listed} API servers, but only {named} hosts have a Lease"));
    }
    Ok(hosts)
}

#[cfg(test)]
mod tests {
    use hookway_cluster::snapshot_from_text;
    use k8s_openapi::jiff::{SignedDuration, Timestamp};
    use serde_json::json;

    use super::*;

    /// The hosts as `a` sees them, given each Lease's host and age in seconds, and the addresses in the Service.
    fn seen(leases: &[(&str, i64)], addresses: &[&str]) -> Result<Vec<String>, String> {
        let lease = |(host, age): &(&str, i64)| {
            let renewed = format!("{:.6}", Timestamp::now() - SignedDuration::from_secs(*age));
            let lease =
                json!({"metadata": {"labels": {"kubernetes.io/hostname": host}}, "spec": {"renewTime": renewed}});
            (host.to_string(), serde_json::from_value(lease).unwrap())
        };
        let endpoints: Vec<_> = addresses.iter().map(|ip| json!({"addresses": [ip]})).collect();
        let slice = json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "endpoints": endpoints,
            "metadata": {"name": "kubernetes", "labels": {"kubernetes.io/service-name": "kubernetes"}},
        });
        let snapshot = snapshot_from_text(&slice.to_string()).unwrap();
        hosts(&leases.iter().map(lease).collect(), &snapshot, "a").map(Vec::from_iter)
    }

    #[test]
    fn an_api_server_that_stopped_long_ago_is_not_waited_for() {
        assert_eq!(seen(&[("a", 5), ("b", 60), ("c", 600)], &["10.0.0.10"]).unwrap(), ["a", "b"]);
    }

    #[test]
    fn an_api_server_without_a_lease_is_noticed_in_the_service() {
        assert!(seen(&[("a", 5)], &["10.0.0.10", "10.0.0.11"]).unwrap_err().contains("lists 2 API servers"));
    }

    #[test]
    fn leases_that_lack_this_host_prove_nothing() {
        assert!(seen(&[], &[]).is_err());
        assert!(seen(&[("b", 5)], &["10.0.0.11"]).is_err());
    }
}
