//! Deciding where the API server sends a call, and so what a health check has to dial. It does no I/O.

use std::net::SocketAddr;

use hookway_cluster::callers::{ApiServerDialling, Egress, VerifiedCall};
use hookway_cluster::status::CallRoute;
use hookway_cluster::well_known::KUBERNETES_SERVICE;
use hookway_cluster::{Readiness, ServiceType, Snapshot};

/// Where the API server sends a call.
#[derive(Debug, PartialEq)]
pub(super) enum Delivery {
    /// To itself, on loopback, where no route and no `caBundle` are needed.
    Loopback,
    /// To a listener of this gateway.
    Gateway(CallRoute),
    /// To one of these addresses, which capture may or may not redirect.
    Addresses(Vec<SocketAddr>),
    /// To the addresses that this host's resolver gives for this `host:port`.
    Name(String),
    /// Nowhere, for this reason.
    Fails(String),
    /// To some other proxy, as this clause says. This gateway's own paths then say nothing about the call.
    OtherProxy(&'static str),
    /// Perhaps to this gateway. The clause says why that is not known.
    Unknown(&'static str),
}

/// What is known about the API server's calls, apart from the cluster's objects.
#[derive(Clone, Copy, Default)]
pub(super) struct Evidence<'a> {
    /// The API server on this host, if one can be seen.
    pub(super) api_server: Option<&'a ApiServerDialling>,
    /// Whether this gateway captures connections.
    pub(super) captures: bool,
    /// Whether any client has used the egress socket or the egress listener.
    pub(super) has_egress_client: bool,
    /// Whether any call has come to the relay's listener, be it only the one to its canary.
    pub(super) has_relay_client: bool,
    /// How the latest real connection to this Service port arrived, if there has been one.
    pub(super) arrived_by: Option<CallRoute>,
}

/// Decides where `call` goes.
pub(super) fn decide(call: &VerifiedCall, snapshot: &Snapshot, evidence: Evidence<'_>) -> Delivery {
    if let Some(host) = &call.url_host {
        return by_url(call, host, evidence);
    }
    if call.service.as_str() == KUBERNETES_SERVICE && call.port == 443 && !call.is_aggregated {
        return Delivery::Loopback;
    }
    if snapshot.service(call.service.as_str()).is_some_and(|service| service.original_port(call.port) != call.port) {
        let route = evidence.arrived_by.or_else(|| evidence.has_relay_client.then_some(CallRoute::Relay));
        return route.map_or(Delivery::Unknown("it is relayed, and no call has come here yet"), Delivery::Gateway);
    }
    let Some(server) = evidence.api_server else {
        return match evidence {
            Evidence { has_egress_client: true, .. } => Delivery::Gateway(CallRoute::Egress),
            // Capture is only of use beside an API server. A gateway in a pod cannot see that process.
            Evidence { captures: true, .. } => dialled(call, snapshot, None),
            Evidence { arrived_by, .. } => arrived_by.map_or(Delivery::Unknown(NO_CALL_SEEN), Delivery::Gateway),
        };
    };
    let direct = dialled(call, snapshot, Some(server.dials_endpoints));
    // `NO_PROXY` is matched against an aggregated API's address. For a webhook, it is matched against the name until
    // Kubernetes 1.36 and against the address after that, so both must be exempt.
    let mut hosts = match &direct {
        Delivery::Fails(_) => return direct,
        Delivery::Addresses(addresses) => addresses.iter().map(|at| (at.ip().to_string(), at.port())).collect(),
        _ => Vec::new(),
    };
    if !call.is_aggregated || hosts.is_empty() {
        hosts.push((call.server_name(), call.port));
    }
    through_proxy(&hosts, server, &server.services, evidence).unwrap_or(direct)
}

/// The addresses of the endpoints that a call can end up at, in the Service's first IP family.
pub(super) fn endpoints(call: &VerifiedCall, snapshot: &Snapshot) -> Vec<(SocketAddr, Readiness)> {
    let Some(service) = snapshot.service(call.service.as_str()) else { return Vec::new() };
    let Some(port) = service.tcp_ports().find(|port| port.number == service.original_port(call.port)) else {
        return Vec::new();
    };
    let primary = service.cluster_ips().first();
    let usable = snapshot.endpoints_for_port(&service.key, port).usable.into_iter();
    let in_family = usable.filter(|usable| primary.is_none_or(|ip| ip.is_ipv4() == usable.address.is_ipv4()));
    in_family.map(|usable| (usable.address, usable.endpoint.readiness)).take(MAX_ENDPOINTS).collect()
}

fn by_url(call: &VerifiedCall, host: &str, evidence: Evidence<'_>) -> Delivery {
    let unless_seen = |doubt| evidence.arrived_by.map_or(Delivery::Unknown(doubt), Delivery::Gateway);
    let Some(server) = evidence.api_server else { return unless_seen(NO_CALL_SEEN) };
    through_proxy(&[(host.into(), call.port)], server, &server.urls, evidence).unwrap_or_else(|| {
        if server.is_in_pod {
            unless_seen("the API server's pod may not resolve the name in the URL, and no call has come here yet")
        } else {
            Delivery::Name(format!("{host}:{}", call.port))
        }
    })
}

/// The delivery of a call that the API server hands to a proxy. It is `None` if the API server dials by itself.
///
/// `hosts` are the hosts and ports that `NO_PROXY` may be matched against.
fn through_proxy(
    hosts: &[(String, u16)],
    server: &ApiServerDialling,
    egress: &Egress,
    evidence: Evidence<'_>,
) -> Option<Delivery> {
    let unless_seen = |doubt| evidence.arrived_by.map_or(Delivery::OtherProxy(doubt), Delivery::Gateway);
    if server.proxy_env.as_ref().is_some_and(|proxy| hosts.iter().any(|(host, port)| proxy.applies_to(host, *port))) {
        return Some(unless_seen("the API server has an HTTPS_PROXY, and its NO_PROXY lacks this name or its address"));
    }
    match egress {
        Egress::Direct => None,
        Egress::Gateway => Some(Delivery::Gateway(CallRoute::Egress)),
        Egress::MissingSocket(path) => {
            Some(Delivery::Fails(format!("the API server sends its calls to {path}, which does not exist for it")))
        }
        Egress::Other => Some(unless_seen("the API server's egress configuration is not known to lead here")),
    }
}

/// What the API server dials for a Service reference. `dials_endpoints` is `None` if its flags are unknown.
fn dialled(call: &VerifiedCall, snapshot: &Snapshot, dials_endpoints: Option<bool>) -> Delivery {
    let key = &call.service;
    let Some(service) = snapshot.service(key.as_str()) else {
        return Delivery::Fails(format!("there is no Service {key}"));
    };
    let cannot_call = |kind: &str, with: &str| {
        Delivery::Fails(format!(
            "an API server {with} --enable-aggregator-routing cannot call the {kind} Service {key}"
        ))
    };
    match (&service.service_type, service.cluster_ips().first(), dials_endpoints) {
        (ServiceType::ExternalName(_), _, Some(true)) => cannot_call("ExternalName", "with"),
        (ServiceType::ExternalName(host), ..) => Delivery::Name(format!("{host}:{}", call.port)),
        (ServiceType::Headless, _, Some(false)) => cannot_call("headless", "without"),
        (_, Some(ip), None | Some(false)) => Delivery::Addresses(vec![SocketAddr::new(*ip, call.port)]),
        _ => {
            // Unlike kube-proxy, the API server never falls back on pods that are terminating.
            let ready = endpoints(call, snapshot).into_iter().filter(|(_, readiness)| *readiness == Readiness::Ready);
            match ready.map(|(address, _)| address).collect::<Vec<_>>() {
                none if none.is_empty() => Delivery::Fails(format!("{key} has no ready endpoint")),
                addresses => Delivery::Addresses(addresses),
            }
        }
    }
}

const NO_CALL_SEEN: &str = "no API server can be seen on this host, and no call has come here yet";
/// The most endpoints of one Service port that a check dials.
const MAX_ENDPOINTS: usize = 8;

#[cfg(test)]
mod tests {
    use hookway_cluster::proxy_env::ProxyEnv;
    use hookway_cluster::{Key, snapshot_from_text};

    use super::*;

    fn call(service: &str) -> VerifiedCall {
        VerifiedCall { service: Key::new(service), port: 443, url_host: None, ca_bundle: None, is_aggregated: false }
    }

    fn delivery(call: &VerifiedCall, evidence: Evidence<'_>) -> Delivery {
        let objects = "[
            {apiVersion: v1, kind: Service, metadata: {namespace: a, name: hook},
             spec: {clusterIP: 10.96.0.5, ports: [{port: 443}]}},
            {apiVersion: v1, kind: Service, metadata: {namespace: a, name: headless},
             spec: {clusterIP: None, ports: [{port: 443}]}},
            {apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4, ports: [{port: 9443}],
             metadata: {namespace: a, name: hook, labels: {kubernetes.io/service-name: hook}},
             endpoints: [{addresses: [10.244.1.7]}]}]";
        decide(call, &snapshot_from_text(objects).unwrap(), evidence)
    }

    fn beside(server: &ApiServerDialling) -> Evidence<'_> {
        Evidence { api_server: Some(server), ..Evidence::default() }
    }

    fn at(address: &str) -> Delivery {
        Delivery::Addresses(vec![address.parse().unwrap()])
    }

    #[test]
    fn aggregator_routing_decides_which_address_is_dialled() {
        let routing = ApiServerDialling { dials_endpoints: true, ..ApiServerDialling::default() };
        assert_eq!(delivery(&call("a/hook"), beside(&routing)), at("10.244.1.7:9443"));
        assert_eq!(delivery(&call("a/hook"), beside(&ApiServerDialling::default())), at("10.96.0.5:443"));
    }

    #[test]
    fn a_headless_service_fails_without_aggregator_routing_even_through_the_egress_socket() {
        let server = ApiServerDialling { services: Egress::Gateway, ..ApiServerDialling::default() };
        assert!(matches!(delivery(&call("a/headless"), beside(&server)), Delivery::Fails(_)));
    }

    #[test]
    fn another_proxy_leaves_the_call_in_doubt() {
        let proxy_env = ProxyEnv::read("HTTPS_PROXY", |name| (name == "HTTPS_PROXY").then(|| "proxy:3128".into()));
        for server in [
            ApiServerDialling { services: Egress::Other, ..ApiServerDialling::default() },
            ApiServerDialling { proxy_env, ..ApiServerDialling::default() },
        ] {
            assert!(matches!(delivery(&call("a/hook"), beside(&server)), Delivery::OtherProxy(_)));
        }
    }

    #[test]
    fn no_proxy_must_have_a_webhooks_name_and_address_but_only_an_aggregated_apis_address() {
        for (no_proxy, is_aggregated, is_direct) in [
            (".svc,10.96.0.0/12", false, true),
            (".svc", false, false),
            ("10.96.0.0/12", false, false),
            ("10.96.0.0/12", true, true),
            (".svc", true, false),
        ] {
            let value = |name: &str| Some(if name == "NO_PROXY" { no_proxy } else { "proxy:3128" }.into());
            let server = ApiServerDialling { proxy_env: ProxyEnv::read("HTTPS_PROXY", value), ..Default::default() };
            let found = delivery(&VerifiedCall { is_aggregated, ..call("a/hook") }, beside(&server));
            assert_eq!(found == at("10.96.0.5:443"), is_direct, "{no_proxy} {is_aggregated}");
        }
    }

    #[test]
    fn an_api_server_elsewhere_counts_once_it_has_used_the_egress_listener() {
        assert_eq!(delivery(&call("a/hook"), Evidence::default()), Delivery::Unknown(NO_CALL_SEEN));
        let used = Evidence { has_egress_client: true, ..Evidence::default() };
        assert_eq!(delivery(&call("a/hook"), used), Delivery::Gateway(CallRoute::Egress));
    }

    #[test]
    fn a_url_is_resolved_here_only_if_the_api_server_shares_the_hosts_resolver() {
        let by_url = VerifiedCall { url_host: Some("hook.a.svc".into()), ..call("a/hook") };
        assert_eq!(delivery(&by_url, beside(&ApiServerDialling::default())), Delivery::Name("hook.a.svc:443".into()));
        let in_pod = ApiServerDialling { is_in_pod: true, ..ApiServerDialling::default() };
        assert!(matches!(delivery(&by_url, beside(&in_pod)), Delivery::Unknown(_)));
    }

    #[test]
    fn the_api_servers_own_service_is_called_on_loopback() {
        assert_eq!(delivery(&call("default/kubernetes"), Evidence::default()), Delivery::Loopback);
    }
}
