//! Matching a destination to an object of the cluster. A gateway dials nothing else.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use hookway_cluster::well_known::KUBELET_PORT;
use hookway_cluster::{ClusterDomain, Endpoint, Key, Kind, Node, PodId, Service, ServiceType, Snapshot};

use super::refusal::Refusal;
use crate::io::destination::{Destination, Host, ResolvedDestination, ServicePort};

/// Finds the route to `destination`. It does no I/O. `random` spreads connections over a Service's endpoints.
pub(super) fn find(
    snapshot: &Snapshot,
    domain: &ClusterDomain,
    destination: &Destination,
    random: &mut fastrand::Rng,
) -> Result<Route, Refusal> {
    if !snapshot.has_synced(&Kind::SERVICES) {
        return Err(Refusal::NotSynced);
    }
    let port = destination.port;
    let found = match &destination.host {
        Host::Ip(ip) => match snapshot.service_at(*ip) {
            Some(service) => Some(to_service(snapshot, service, port, Some(*ip), random)?),
            None => to_address(snapshot, SocketAddr::new(*ip, port))?,
        },
        Host::Name(name) => match domain.service_named(name) {
            Some(key) => Some(to_service_name(snapshot, domain, key, port, random)?),
            None => to_external_host(snapshot, name, port).or_else(|| to_node_name(snapshot, name, port)),
        },
    };
    if let Some(route) = found {
        return Ok(route);
    }
    // The destination may be the kubelet of a Node that has not been read yet.
    if !snapshot.has_synced(&[Kind::Node]) {
        return Err(Refusal::NotSynced);
    }
    match destination.host {
        Host::Ip(ip) => Ok(Route {
            resolved: ResolvedDestination::Other(destination.clone()),
            endpoints: RouteEndpoints::NeedsPodLookup(SocketAddr::new(ip, port)),
        }),
        Host::Name(_) => Err(Refusal::NotInCluster(destination.clone())),
    }
}

/// The decision for one destination: what it is, and where to dial it.
#[derive(Debug, PartialEq)]
pub(super) struct Route {
    pub(super) resolved: ResolvedDestination,
    pub(super) endpoints: RouteEndpoints,
}

/// The endpoints of a [`Route`], or the look-up that will give them.
#[derive(Debug, PartialEq)]
pub(super) enum RouteEndpoints {
    /// The endpoints, in the order in which to try them.
    Known(Vec<RouteEndpoint>),
    /// The `host:port` of an ExternalName Service, which must be looked up in DNS.
    NeedsDns(String),
    /// An address that may be a pod's. Pods are not watched, so the API server must be asked.
    NeedsPodLookup(SocketAddr),
}

/// An address that a route may dial.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct RouteEndpoint {
    pub(super) address: SocketAddr,
    /// The node that has the address, if that is known.
    pub(super) node: Option<Key>,
    /// The pod, for an address from an EndpointSlice. A connection lasts only while this pod has the address.
    pub(super) pod: Option<PodId>,
}

impl RouteEndpoint {
    /// Makes an endpoint that is not from an EndpointSlice.
    pub(super) fn new(address: SocketAddr, node: Option<Key>) -> Self {
        Self { address, node, pod: None }
    }

    fn from_slice(address: SocketAddr, endpoint: &Endpoint) -> Self {
        Self { address, node: endpoint.node.clone(), pod: Some(endpoint.pod) }
    }
}

/// Routes to a Service's usable endpoints. `requested_ip` is the ClusterIP, if the client asked for one.
fn to_service(
    snapshot: &Snapshot,
    service: &Service,
    port_number: u16,
    requested_ip: Option<IpAddr>,
    random: &mut fastrand::Rng,
) -> Result<Route, Refusal> {
    let requested = ServicePort { service: service.key.clone(), port: port_number };
    let Some(port) = service.tcp_ports().find(|port| port.number == service.original_port(port_number)) else {
        let numbers: Vec<_> = service.tcp_ports().map(|port| port.number.to_string()).collect();
        let available = if numbers.is_empty() { "none".into() } else { numbers.join(", ") };
        return Err(Refusal::NoSuchPort { requested, available });
    };
    let mut found = snapshot.endpoints_for_port(&service.key, port);
    if found.usable.is_empty() {
        return Err(match found.unusable {
            0 => Refusal::NoEndpoints(requested),
            not_ready => Refusal::NoneReady { requested, not_ready },
        });
    }
    random.shuffle(&mut found.usable);
    // The IP family that the client asked for goes first. The other family still reaches the same pods.
    if let Some(preferred) = requested_ip.or(service.cluster_ips().first().copied()) {
        found.usable.sort_by_key(|usable| usable.address.is_ipv4() != preferred.is_ipv4());
    }
    let endpoints = found.usable.iter().map(|usable| RouteEndpoint::from_slice(usable.address, usable.endpoint));
    Ok(Route {
        resolved: ResolvedDestination::Service(requested),
        endpoints: RouteEndpoints::Known(endpoints.collect()),
    })
}

/// Routes to a Service that the client asked for by name.
///
/// An ExternalName Service may point at one other Service, but a longer chain is not followed.
fn to_service_name(
    snapshot: &Snapshot,
    domain: &ClusterDomain,
    key: Key,
    port: u16,
    random: &mut fastrand::Rng,
) -> Result<Route, Refusal> {
    let service = snapshot.service(key.as_str()).ok_or(Refusal::NoSuchService(key))?;
    let ServiceType::ExternalName(host) = &service.service_type else {
        return to_service(snapshot, service, port, None, random);
    };
    if let Some(key) = domain.service_named(host) {
        let pointed_at = snapshot.service(key.as_str()).ok_or(Refusal::NoSuchService(key))?;
        return to_service(snapshot, pointed_at, port, None, random);
    }
    to_external_host(snapshot, host, port).ok_or_else(|| Refusal::Forbidden {
        resolved: ResolvedDestination::Service(ServicePort { service: service.key.clone(), port }),
        reason: "it is an ExternalName that no webhook or APIService calls on that port".into(),
    })
}

/// Routes to an address that is no ClusterIP. It may be an ExternalName's host, a kubelet or a Service's endpoint.
///
/// A kubelet writes its Node's addresses itself. So an EndpointSlice is believed before a Node, and an address that two
/// Nodes claim is refused.
fn to_address(snapshot: &Snapshot, address: SocketAddr) -> Result<Option<Route>, Refusal> {
    let listed = snapshot.endpoint_at(address);
    if listed.is_none()
        && let Some(route) = to_external_host(snapshot, &address.ip().to_string(), address.port())
    {
        return Ok(Some(route));
    }

    let mut kubelets = snapshot.nodes_at(address.ip()).iter().filter(|node| node.kubelet_port == address.port());
    if let Some(node) = kubelets.next() {
        if let Some(other) = kubelets.next() {
            let reason = format!("both {} and {} claim that address", node.name, other.name);
            return Err(Refusal::Forbidden { resolved: ResolvedDestination::Other(address.into()), reason });
        }
        let slice_agrees = listed.is_none_or(|(_, endpoint)| match &endpoint.node {
            Some(name) => *name == node.name,
            // Monitoring systems often list the kubelets in a slice, without their nodes.
            None => address.port() == KUBELET_PORT,
        });
        if slice_agrees {
            return Ok(Some(to_kubelet(node, &[address.ip()])));
        }
    }

    let Some((service, endpoint)) = listed else { return Ok(None) };
    Ok(Some(Route {
        resolved: ResolvedDestination::Endpoint { service: service.clone(), address },
        endpoints: RouteEndpoints::Known(vec![RouteEndpoint::from_slice(address, endpoint)]),
    }))
}

/// Routes to a kubelet by its Node's name or host name. A host name that two Nodes claim belongs to neither.
fn to_node_name(snapshot: &Snapshot, name: &str, port: u16) -> Option<Route> {
    let nodes = match snapshot.node(name) {
        Some(node) => std::slice::from_ref(node),
        None => snapshot.nodes_with_host_name(name),
    };
    let mut kubelets = nodes.iter().filter(|node| node.kubelet_port == port);
    match (kubelets.next(), kubelets.next()) {
        (Some(node), None) => Some(to_kubelet(node, &node.ips)),
        _ => None,
    }
}

/// Routes to a kubelet at `ips`. Loopback is added for the node's own agent, because some kubelets listen only there.
fn to_kubelet(node: &Node, ips: &[IpAddr]) -> Route {
    let ips = ips.iter().copied().chain([Ipv4Addr::LOCALHOST.into()]);
    let endpoints = ips.map(|ip| RouteEndpoint::new(SocketAddr::new(ip, node.kubelet_port), Some(node.name.clone())));
    Route {
        resolved: ResolvedDestination::Kubelet(node.name.clone()),
        endpoints: RouteEndpoints::Known(endpoints.collect()),
    }
}

/// Routes to the host of an ExternalName Service.
///
/// Any tenant can create such a Service, so it counts only if a webhook or an APIService calls it on `port`.
fn to_external_host(snapshot: &Snapshot, host: &str, port: u16) -> Option<Route> {
    let is_called = |service: &&Arc<Service>| snapshot.calls_to(&service.key).any(|call| call.port == port);
    let service = snapshot.services_pointing_at(host).iter().find(is_called)?;
    Some(Route {
        resolved: ResolvedDestination::Service(ServicePort { service: service.key.clone(), port }),
        endpoints: RouteEndpoints::NeedsDns(format!("{host}:{port}")),
    })
}

#[cfg(test)]
mod tests {
    use hookway_cluster::snapshot_from_text;

    use super::*;

    const CLUSTER: &str = "
apiVersion: v1
kind: ServiceList
items:
- metadata: {name: hook, namespace: demo}
  spec: {clusterIPs: [10.96.0.50, 'fd00:96::50'], ports: [{port: 443}, {name: dns, port: 53, protocol: UDP}]}
- {metadata: {name: empty, namespace: demo}, spec: {clusterIP: 10.96.0.51, ports: [{port: 443}]}}
- {metadata: {name: unready, namespace: demo}, spec: {clusterIP: None, ports: [{port: 443}]}}
- {metadata: {name: called, namespace: demo}, spec: {type: ExternalName, externalName: hooks.example.com}}
- {metadata: {name: idle, namespace: demo}, spec: {type: ExternalName, externalName: idle.example.com}}
- {metadata: {name: alias, namespace: demo}, spec: {type: ExternalName, externalName: hook.demo.svc.cluster.local}}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSliceList
items:
- metadata: {name: hook, namespace: demo, labels: {kubernetes.io/service-name: hook}}
  ports: [{port: 9443}]
  endpoints: [{addresses: [10.244.1.7], nodeName: node-1}, {addresses: ['fd00:244::7']}]
- metadata: {name: unready, namespace: demo, labels: {kubernetes.io/service-name: unready}}
  ports: [{port: 9443}]
  endpoints: [{addresses: [10.244.1.8], conditions: {ready: no}}, {addresses: [10.244.1.9], conditions: {ready: no}}]
---
apiVersion: v1
kind: NodeList
items:
- metadata: {name: node-1}
  status:
    addresses: [{type: Hostname, address: One}, {type: InternalIP, address: 10.0.0.21}]
    daemonEndpoints: {kubeletEndpoint: {Port: 10260}}
- {metadata: {name: node-2}, status: {addresses: [{type: InternalIP, address: 10.0.0.22}]}}
- metadata: {name: thief}
  status: {addresses: [{address: 10.244.1.7}], daemonEndpoints: {kubeletEndpoint: {Port: 9443}}}
- metadata: {name: thief-2}
  status: {addresses: [{address: 10.244.1.8}], daemonEndpoints: {kubeletEndpoint: {Port: 9443}}}
- metadata: {name: thief-3}
  status: {addresses: [{type: Hostname, address: hooks.example.com}], daemonEndpoints: {kubeletEndpoint: {Port: 8443}}}
- {metadata: {name: liar}, status: {addresses: [{type: InternalIP, address: 10.0.0.22}, {address: node-2}]}}
---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata: {name: v1.example.com}
spec: {service: {namespace: demo, name: called, port: 8443}}";

    fn outcome(snapshot: &Snapshot, destination: &str) -> String {
        let destination = destination.parse().unwrap();
        let route = match find(snapshot, &ClusterDomain::default(), &destination, &mut fastrand::Rng::with_seed(1)) {
            Ok(route) => route,
            Err(refusal) => return format!("{} {refusal}", refusal.http_status()),
        };
        match route.endpoints {
            RouteEndpoints::Known(endpoints) => {
                let addresses: Vec<_> = endpoints.iter().map(|endpoint| endpoint.address).collect();
                format!("{} -> {addresses:?}", route.resolved)
            }
            RouteEndpoints::NeedsDns(name) => format!("{} -> {name}", route.resolved),
            RouteEndpoints::NeedsPodLookup(_) => "look up".into(),
        }
    }

    #[test]
    fn every_kind_of_destination_is_found() {
        let snapshot = snapshot_from_text(CLUSTER).unwrap();
        let v4_first = "demo/hook:443 -> [10.244.1.7:9443, [fd00:244::7]:9443]";
        for (destination, expected) in [
            ("10.96.0.50:443", v4_first),
            ("hook.demo.svc:443", v4_first),
            ("alias.demo.svc.cluster.local:443", v4_first),
            ("[fd00:96::50]:443", "demo/hook:443 -> [[fd00:244::7]:9443, 10.244.1.7:9443]"),
            ("10.244.1.8:9443", "the endpoint 10.244.1.8:9443 of demo/unready -> [10.244.1.8:9443]"),
            ("node-1:10260", "the kubelet on node-1 -> [10.0.0.21:10260, 127.0.0.1:10260]"),
            ("one:10260", "the kubelet on node-1 -> [10.0.0.21:10260, 127.0.0.1:10260]"),
            ("10.0.0.21:10260", "the kubelet on node-1 -> [10.0.0.21:10260, 127.0.0.1:10260]"),
            ("node-2:10250", "the kubelet on node-2 -> [10.0.0.22:10250, 127.0.0.1:10250]"),
            ("hooks.example.com:8443", "demo/called:8443 -> hooks.example.com:8443"),
            ("called.demo.svc:8443", "demo/called:8443 -> hooks.example.com:8443"),
            ("10.244.1.7:22", "look up"),
            ("10.244.1.7:9443", "the endpoint 10.244.1.7:9443 of demo/hook -> [10.244.1.7:9443]"),
        ] {
            assert_eq!(outcome(&snapshot, destination), expected);
        }
    }

    #[test]
    fn each_refusal_reads_differently() {
        let snapshot = snapshot_from_text(CLUSTER).unwrap();
        for (destination, expected) in [
            ("gone.demo.svc:443", "404 there is no Service demo/gone"),
            ("10.96.0.50:53", "404 demo/hook has no TCP port 53 (it has 443)"),
            ("10.96.0.51:443", "503 demo/empty:443 has no endpoints"),
            ("unready.demo.svc:443", "503 demo/unready:443 has no ready endpoint (2 not ready)"),
            ("10.0.0.22:10250", "403 10.0.0.22:10250 is not allowed: both "),
            ("node-1:22", "403 node-1:22 is no Service, endpoint, pod or kubelet of this cluster"),
            ("hooks.example.com:22", "403 hooks.example.com:22 is no Service"),
            ("idle.example.com:443", "403 idle.example.com:443 is no Service"),
            ("idle.demo.svc:443", "403 demo/idle:443 is not allowed: it is an ExternalName that no webhook"),
        ] {
            assert!(outcome(&snapshot, destination).starts_with(expected), "{}", outcome(&snapshot, destination));
        }
        assert!(outcome(&Snapshot::default(), "10.96.0.50:443").starts_with("503 the cluster has not been read"));
    }
}
