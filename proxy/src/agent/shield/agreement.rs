//! Deciding which endpoints the gateways of all the API servers want guarded. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use hookway_cluster::PodId;

use crate::tunnel::shield::{MAX_SHIELDED_ENDPOINTS, ShieldOrder};

/// An endpoint that at least one gateway wants guarded.
#[derive(Debug, PartialEq)]
pub(super) struct Request {
    pub(super) pod: PodId,
    /// The host of an API server whose gateway has not asked for it, if there is one.
    pub(super) missing_host: Option<String>,
}

/// Lists what `orders` ask for. A host can have several orders, while its gateway or its tunnel is being replaced.
pub(super) fn requests(orders: &[ShieldOrder]) -> BTreeMap<SocketAddr, Request> {
    let hosts: BTreeSet<_> = orders.iter().flat_map(|order| order.api_servers.iter().chain([&order.host])).collect();
    let mut requests = BTreeMap::new();
    for (address, pod) in orders.iter().flat_map(|order| &order.endpoints) {
        let has_asked =
            |host: &str| orders.iter().any(|order| order.host == host && order.endpoints.get(address) == Some(pod));
        if requests.len() < MAX_SHIELDED_ENDPOINTS {
            requests.entry(*address).or_insert_with(|| {
                let missing_host = hosts.iter().find(|host| !has_asked(host)).map(ToString::to_string);
                Request { pod: *pod, missing_host }
            });
        }
    }
    requests
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn order(host: &str, api_servers: &[&str], pod: u64) -> ShieldOrder {
        let order = json!({"host": host, "api_servers": api_servers, "endpoints": {"10.244.1.7:9443": pod}});
        serde_json::from_value(order).unwrap()
    }

    fn missing_host(orders: &[ShieldOrder]) -> Option<String> {
        requests(orders).pop_first().unwrap().1.missing_host
    }

    #[test]
    fn an_endpoint_is_agreed_once_the_gateway_of_every_api_server_asks() {
        assert_eq!(missing_host(&[order("a", &["a", "b"], 1)]).as_deref(), Some("b"));
        assert_eq!(missing_host(&[order("a", &["a", "b"], 1), order("b", &["a", "b"], 1)]), None);
    }

    #[test]
    fn an_api_server_that_only_one_gateway_knows_of_counts() {
        let orders = [order("a", &["a", "b"], 1), order("b", &["a", "b", "c"], 1)];
        assert_eq!(missing_host(&orders).as_deref(), Some("c"));
    }

    #[test]
    fn gateways_that_name_different_pods_do_not_agree() {
        assert!(missing_host(&[order("a", &["a", "b"], 1), order("b", &["a", "b"], 2)]).is_some());
    }
}
