//! Matching a destination to what the cluster vouches for. Nothing else is ever dialled.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use hookway_cluster::{ClusterDomain, Endpoint, Key, Kind, Node, PodId, Service, ServiceType, Snapshot};

use crate::gateway::refusal::{Refusal, ResolvedDestination, ServicePort};
use crate::io::destination::{Destination, Host};

#[derive(Debug, PartialEq)]
pub(crate) struct Route {
    pub(crate) subject: ResolvedDestination,
    pub(crate) target: RouteEndpoints,
}

#[derive(Debug, PartialEq)]
pub(crate) enum RouteEndpoints {
    /// In the order to try them.
    Addresses(Vec<RouteEndpoint>),
    /// `host:port`, for a host that the cluster knows only by name.
    Named(String),
    /// Pods are not watched, so only the API server can say.
    PerhapsPod(SocketAddr),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RouteEndpoint {
    pub(crate) address: SocketAddr,
    pub(crate) node: Option<Key>,
    /// For an endpoint: the connection lasts only while this pod holds the address.
    pub(crate) pod: Option<PodId>,
}

impl RouteEndpoint {
    pub(crate) fn at(address: SocketAddr, node: Option<Key>) -> Self {
        Self { address, node, pod: None }
    }

    fn endpoint(address: SocketAddr, endpoint: &Endpoint) -> Self {
        Self { address, node: endpoint.node.clone(), pod: Some(endpoint.pod) }
    }
}

/// `random` spreads connections over a Service's endpoints.
pub(crate) fn route(
    snapshot: &Snapshot,
    domain: &ClusterDomain,
    destination: &Destination,
    random: &mut fastrand::Rng,
) -> Result<Route, Refusal> {
    if !snapshot.knows(&Kind::SERVICES) {
        return Err(Refusal::NotSynced);
    }
    let port = destination.port;
    let found = match &destination.host {
        Host::Ip(ip) => {
            if let Some(service) = snapshot.service_at(*ip) {
                return to_service(snapshot, service, port, Some(*ip), random);
            }
            to_address(snapshot, SocketAddr::new(*ip, port))?
        }
        Host::Name(name) => match domain.service_named(name) {
            Some(key) => {
                let service = snapshot.service(key.as_str()).ok_or(Refusal::NoSuchService(key))?;
                return match &service.service_type {
                    ServiceType::ExternalName(host) => to_alias(snapshot, domain, service, host, port, random),
                    _ => to_service(snapshot, service, port, None, random),
                };
            }
            None => to_external(snapshot, name, port).or_else(|| to_node_name(snapshot, name, port)),
        },
    };
    match (found, &destination.host) {
        (Some(route), _) => Ok(route),
        (None, _) if !snapshot.knows(&[Kind::Node]) => Err(Refusal::NotSynced),
        (None, Host::Ip(ip)) => Ok(Route {
            subject: ResolvedDestination::Other(destination.clone()),
            target: RouteEndpoints::PerhapsPod(SocketAddr::new(*ip, port)),
        }),
        (None, Host::Name(_)) => Err(Refusal::NotATarget(destination.clone())),
    }
}

fn to_service(
    snapshot: &Snapshot,
    service: &Service,
    number: u16,
    asked_ip: Option<IpAddr>,
    random: &mut fastrand::Rng,
) -> Result<Route, Refusal> {
    let target = ServicePort { service: service.key.clone(), port: number };
    let Some(port) = service.tcp_ports().find(|port| port.number == service.original_port(number)) else {
        let ports: Vec<_> = service.tcp_ports().map(|port| port.number.to_string()).collect();
        return Err(Refusal::NoSuchPort {
            target,
            ports: if ports.is_empty() { "none".into() } else { ports.join(", ") },
        });
    };
    let mut backends = snapshot.backends(&service.key, port);
    if backends.usable.is_empty() {
        return Err(match backends.unusable {
            0 => Refusal::NoEndpoints(target),
            count => Refusal::NoneReady { target, count },
        });
    }
    random.shuffle(&mut backends.usable);
    // The family that was asked for goes first. The other is still a way to the same pods.
    if let Some(preferred) = asked_ip.or(service.cluster_ips().first().copied()) {
        backends.usable.sort_by_key(|backend| backend.address.is_ipv4() != preferred.is_ipv4());
    }
    let candidates = backends.usable.iter().map(|backend| RouteEndpoint::endpoint(backend.address, backend.endpoint));
    Ok(Route { subject: ResolvedDestination::Service(target), target: RouteEndpoints::Addresses(candidates.collect()) })
}

/// An ExternalName Service, asked for by its own name. It may stand for one other Service, but not for a chain.
fn to_alias(
    snapshot: &Snapshot,
    domain: &ClusterDomain,
    alias: &Service,
    host: &str,
    port: u16,
    random: &mut fastrand::Rng,
) -> Result<Route, Refusal> {
    if let Some(key) = domain.service_named(host) {
        let service = snapshot.service(key.as_str()).ok_or(Refusal::NoSuchService(key))?;
        return to_service(snapshot, service, port, None, random);
    }
    to_external(snapshot, host, port).ok_or_else(|| Refusal::Forbidden {
        subject: ResolvedDestination::Service(ServicePort { service: alias.key.clone(), port }),
        why: "it is an ExternalName that no webhook or APIService calls on that port".into(),
    })
}

/// A kubelet writes its own addresses, so its claim counts for less than a slice's, and never decides a dispute.
fn to_address(snapshot: &Snapshot, address: SocketAddr) -> Result<Option<Route>, Refusal> {
    let claimants: Vec<_> =
        snapshot.nodes_at(address.ip()).iter().filter(|node| node.kubelet_port == address.port()).collect();
    let endpoint = snapshot.endpoint_at(address);
    if endpoint.is_none()
        && let Some(route) = to_external(snapshot, &address.ip().to_string(), address.port())
    {
        return Ok(Some(route));
    }
    // Monitoring often lists the kubelets in a slice, with no nodes.
    let is_its_own = |node: &Node| {
        endpoint.is_none_or(|(_, endpoint)| {
            endpoint.node.as_ref().map_or(address.port() == KUBELET_PORT, |name| *name == node.name)
        })
    };
    match claimants.as_slice() {
        [node] if is_its_own(node) => {
            return Ok(Some(to_kubelet(node, &[address.ip()])));
        }
        [first, second, ..] => {
            let why = format!("both {} and {} claim that address", first.name, second.name);
            return Err(Refusal::Forbidden { subject: ResolvedDestination::Other(address.into()), why });
        }
        _ => {}
    }
    let Some((service, endpoint)) = endpoint else { return Ok(None) };
    let subject = ResolvedDestination::Endpoint { service: service.clone(), address };
    Ok(Some(Route { subject, target: RouteEndpoints::Addresses(vec![RouteEndpoint::endpoint(address, endpoint)]) }))
}

fn to_node_name(snapshot: &Snapshot, name: &str, port: u16) -> Option<Route> {
    let nodes = snapshot.node(name).map_or_else(|| snapshot.nodes_with_host_name(name), std::slice::from_ref);
    only_kubelet(nodes, port).map(|node| to_kubelet(node, &node.ips))
}

/// Its own agent may also find it on loopback, where some kubelets listen alone.
fn to_kubelet(node: &Node, ips: &[IpAddr]) -> Route {
    let ips = ips.iter().copied().chain([Ipv4Addr::LOCALHOST.into()]);
    let candidates = ips.map(|ip| RouteEndpoint::at(SocketAddr::new(ip, node.kubelet_port), Some(node.name.clone())));
    Route {
        subject: ResolvedDestination::Kubelet(node.name.clone()),
        target: RouteEndpoints::Addresses(candidates.collect()),
    }
}

/// A host name that two Nodes claim is given to neither.
fn only_kubelet(nodes: &[Arc<Node>], port: u16) -> Option<&Node> {
    let mut listening = nodes.iter().filter(|node| node.kubelet_port == port);
    listening.next().filter(|_| listening.next().is_none()).map(Arc::as_ref)
}

/// Any tenant can make an ExternalName, so it counts only where the API server is told to call it.
fn to_external(snapshot: &Snapshot, host: &str, port: u16) -> Option<Route> {
    let is_called = |service: &&Arc<Service>| snapshot.calls_to(&service.key).any(|call| call.port == port);
    let service = snapshot.services_pointing_at(host).iter().find(is_called)?;
    let subject = ResolvedDestination::Service(ServicePort { service: service.key.clone(), port });
    Some(Route { subject, target: RouteEndpoints::Named(format!("{host}:{port}")) })
}

const KUBELET_PORT: u16 = 10250;

#[cfg(test)]
mod tests {
    use hookway_cluster::snapshot_from_text;

    use super::*;

    const WORLD: &str = "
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
- {metadata: {name: thief}, status: {addresses: [{address: 10.244.1.7}], daemonEndpoints: {kubeletEndpoint: {Port: 9443}}}}
- {metadata: {name: thief-2}, status: {addresses: [{address: 10.244.1.8}], daemonEndpoints: {kubeletEndpoint: {Port: 9443}}}}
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
        match route(snapshot, &ClusterDomain::default(), &destination, &mut fastrand::Rng::with_seed(1)) {
            Ok(Route { subject, target: RouteEndpoints::Addresses(candidates) }) => {
                format!("{subject} -> {:?}", candidates.iter().map(|one| one.address).collect::<Vec<_>>())
            }
            Ok(Route { subject, target: RouteEndpoints::Named(name) }) => format!("{subject} -> {name}"),
            Ok(Route { target: RouteEndpoints::PerhapsPod(_), .. }) => "look up".into(),
            Err(refusal) => format!("{} {refusal}", refusal.status()),
        }
    }

    #[test]
    fn every_kind_of_target_is_found() {
        let snapshot = snapshot_from_text(WORLD).unwrap();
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
        let snapshot = snapshot_from_text(WORLD).unwrap();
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
