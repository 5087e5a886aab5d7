//! Decides which destinations to capture, as a pure function of the cluster's snapshot and the host.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use hookway_cluster::well_known::KUBERNETES_SERVICE;
use hookway_cluster::{Endpoint, Key, Readiness, Service, Snapshot};

use super::options::CaptureScope;
use crate::io::deny_list::DenyList;

/// The facts about this host that keep its own traffic out of capture.
#[derive(Clone, Default, PartialEq)]
pub(super) struct CaptureHost {
    /// The host name, which is compared with the node names of endpoints.
    pub(super) name: String,
    pub(super) addresses: Vec<IpAddr>,
    /// The address at which this process reaches the API server, which is never captured.
    pub(super) api_server: Option<SocketAddr>,
    /// Whether there is an IPv6 capture listener.
    pub(super) has_ipv6: bool,
}

/// The set of destinations to capture. It is updated incrementally, at a cost that does not grow with the number of
/// Services in the cluster.
pub(super) struct CapturePlan {
    scope: CaptureScope,
    host: CaptureHost,
    /// The snapshot of the last update.
    snapshot: Arc<Snapshot>,
    /// The addresses of the Services that the API server calls or that are annotated for capture, and of their
    /// endpoints.
    webhook_addresses: BTreeSet<SocketAddr>,
    /// The addresses of `default/kubernetes` and of its endpoints, which are never captured.
    api_server_addresses: BTreeSet<SocketAddr>,
    destinations: BTreeSet<SocketAddr>,
}

/// The elements that were added to a set, and those that were removed from it.
#[derive(Debug, PartialEq)]
pub(super) struct SetDiff<T> {
    pub(super) added: Vec<T>,
    pub(super) removed: Vec<T>,
}

impl<T> SetDiff<T> {
    pub(super) fn empty() -> Self {
        Self { added: Vec::new(), removed: Vec::new() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.added.is_empty() && self.removed.is_empty()
    }
}

impl CapturePlan {
    /// Returns the plan for an empty cluster.
    pub(super) fn new(scope: CaptureScope, host: CaptureHost) -> Self {
        Self {
            scope,
            host,
            snapshot: Arc::default(),
            webhook_addresses: BTreeSet::new(),
            api_server_addresses: BTreeSet::new(),
            destinations: BTreeSet::new(),
        }
    }

    pub(super) fn host(&self) -> &CaptureHost {
        &self.host
    }

    pub(super) fn destinations(&self) -> &BTreeSet<SocketAddr> {
        &self.destinations
    }

    /// Whether any port of `ip` is captured.
    pub(super) fn has_destination_at(&self, ip: IpAddr) -> bool {
        self.destinations.range(SocketAddr::new(ip, 0)..=SocketAddr::new(ip, u16::MAX)).next().is_some()
    }

    /// Returns the destinations for the self-test: all of the webhooks', and the lowest and highest as samples of the
    /// other ClusterIPs.
    pub(super) fn destinations_to_test(&self) -> BTreeSet<SocketAddr> {
        let of_webhooks = self.webhook_addresses.iter().filter(|address| self.destinations.contains(address));
        of_webhooks.chain(self.destinations.first()).chain(self.destinations.last()).copied().collect()
    }

    /// Returns the destinations that the API server may dial now: the Services that it calls and their ready endpoints.
    pub(super) fn called_destinations(&self) -> BTreeSet<SocketAddr> {
        let snapshot = &self.snapshot;
        let mut called = BTreeSet::new();
        for service in snapshot.webhook_services().filter(|service| is_called(snapshot, service)) {
            called.extend(cluster_addresses(service));
            for (address, endpoint) in endpoints(snapshot, service) {
                if endpoint.readiness == Readiness::Ready {
                    called.insert(address);
                }
            }
        }
        called.retain(|address| self.destinations.contains(address));
        called
    }

    /// Brings the plan up to date with `snapshot`, and returns how its destinations changed.
    pub(super) fn update(&mut self, snapshot: Arc<Snapshot>) -> SetDiff<SocketAddr> {
        // Collect the addresses for which the decision may have changed, so that only those are decided again.
        let webhook_addresses = webhook_addresses(&snapshot, &self.host);
        let api_server_addresses = api_server_addresses(&snapshot);
        let mut affected = BTreeSet::<SocketAddr>::new();
        affected.extend(webhook_addresses.symmetric_difference(&self.webhook_addresses));
        affected.extend(api_server_addresses.symmetric_difference(&self.api_server_addresses));
        if self.scope == CaptureScope::All {
            for ip in snapshot.cluster_ips_changed_since(&self.snapshot) {
                affected.extend(service_ports_at(&snapshot, ip));
                affected.extend(service_ports_at(&self.snapshot, ip));
            }
        }
        self.snapshot = snapshot;
        self.webhook_addresses = webhook_addresses;
        self.api_server_addresses = api_server_addresses;

        let mut diff = SetDiff::empty();
        for address in affected {
            if self.should_capture(address) {
                if self.destinations.insert(address) {
                    diff.added.push(address);
                }
            } else if self.destinations.remove(&address) {
                diff.removed.push(address);
            }
        }
        diff
    }

    fn should_capture(&self, address: SocketAddr) -> bool {
        let is_service_port = || service_ports_at(&self.snapshot, address.ip()).any(|port| port == address);
        let is_in_scope =
            self.webhook_addresses.contains(&address) || (self.scope == CaptureScope::All && is_service_port());
        is_in_scope
            && !self.api_server_addresses.contains(&address)
            && !self.host.addresses.contains(&address.ip())
            && self.host.api_server != Some(address)
            && (address.is_ipv4() || self.host.has_ipv6)
            && DenyList::default().check(address, false).is_ok()
    }
}

/// Returns the addresses of the Services that the API server calls or that are annotated for capture, and of their
/// endpoints that are safe to capture.
fn webhook_addresses(snapshot: &Snapshot, host: &CaptureHost) -> BTreeSet<SocketAddr> {
    // Pods on this host are exempt. The kubelet probes them as root, and those probes must not depend on Hookway.
    let is_this_node = |node: &Key| {
        node.as_str() == host.name
            || snapshot.node(node.as_str()).is_some_and(|node| node.ips.iter().any(|ip| host.addresses.contains(ip)))
    };
    let is_local_pod = |ip| snapshot.endpoints_at(ip).any(|endpoint| endpoint.node.as_ref().is_some_and(is_this_node));

    // Any tenant can annotate a Service and list any address as its endpoint. So an annotation alone never captures the
    // control plane's own connections, which go to an API server's host or to etcd's ports.
    let api_server_ips: Vec<_> = match snapshot.service(KUBERNETES_SERVICE) {
        Some(service) => endpoints(snapshot, service).map(|(_, endpoint)| endpoint.ip).collect(),
        None => Vec::new(),
    };
    let is_control_plane =
        |address: SocketAddr| api_server_ips.contains(&address.ip()) || ETCD_PORTS.contains(&address.port());

    let mut addresses = BTreeSet::new();
    for service in snapshot.webhook_services() {
        addresses.extend(cluster_addresses(service));
        let is_called = is_called(snapshot, service);
        for (address, endpoint) in endpoints(snapshot, service) {
            let is_exempt = match &endpoint.node {
                // Only the webhook's own EndpointSlice is believed. A tenant's slice could otherwise take the webhook's
                // pod out of capture, by listing its address on this node.
                Some(node) if is_called => is_this_node(node),
                _ => is_local_pod(address.ip()) || (!is_called && is_control_plane(address)),
            };
            if !is_exempt {
                addresses.insert(address);
            }
        }
    }
    addresses
}

fn api_server_addresses(snapshot: &Snapshot) -> BTreeSet<SocketAddr> {
    let Some(service) = snapshot.service(KUBERNETES_SERVICE) else { return BTreeSet::new() };
    cluster_addresses(service).chain(endpoints(snapshot, service).map(|(address, _)| address)).collect()
}

/// Whether a webhook, a CRD or an APIService makes the API server call `service`.
fn is_called(snapshot: &Snapshot, service: &Service) -> bool {
    snapshot.calls_to(&service.key).next().is_some()
}

/// Returns `ip` with each TCP port of the Service whose ClusterIP it is.
fn service_ports_at(snapshot: &Snapshot, ip: IpAddr) -> impl Iterator<Item = SocketAddr> {
    let ports = snapshot.service_at(ip).into_iter().flat_map(|service| service.tcp_ports());
    ports.map(move |port| SocketAddr::new(ip, port.number))
}

/// Returns each ClusterIP of `service` with each of its TCP ports.
fn cluster_addresses(service: &Service) -> impl Iterator<Item = SocketAddr> {
    service.cluster_ips().iter().flat_map(|ip| service.tcp_ports().map(|port| SocketAddr::new(*ip, port.number)))
}

/// Returns each endpoint of `service` with each of its TCP ports. Unready endpoints are included, so that their rules
/// are in place before the API server first dials them.
fn endpoints<'a>(snapshot: &'a Snapshot, service: &Service) -> impl Iterator<Item = (SocketAddr, &'a Endpoint)> {
    snapshot.slices_of(service.key.as_str()).iter().flat_map(|slice| {
        slice.endpoints.iter().flat_map(|endpoint| {
            slice.tcp_ports().map(move |port| (SocketAddr::new(endpoint.ip, port.number), endpoint))
        })
    })
}

const ETCD_PORTS: [u16; 2] = [2379, 2380];

#[cfg(test)]
mod tests {
    use hookway_cluster::snapshot_from_text;

    use super::*;

    const MANIFESTS: &str = "
apiVersion: v1
kind: ServiceList
items:
- {metadata: {name: kubernetes}, spec: {clusterIP: 10.96.0.1, ports: [{port: 443}]}}
- {metadata: {name: hook}, spec: {clusterIP: 10.96.0.2, ports: [{port: 443}, {port: 53, protocol: UDP}]}}
- metadata: {name: asks, annotations: {hookway.dev/capture: 'true'}}
  spec: {clusterIP: 'fd00::3', ports: [{port: 80}]}
- {metadata: {name: other}, spec: {clusterIP: 10.96.0.4, ports: [{port: 80}]}}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSliceList
items:
- metadata: {name: kubernetes, labels: {kubernetes.io/service-name: kubernetes}}
  ports: [{port: 6443}]
  endpoints: [{addresses: [10.0.0.11]}]
- metadata: {name: hook, labels: {kubernetes.io/service-name: hook}}
  ports: [{port: 6443}]
  endpoints:
  - {addresses: [10.244.1.7], conditions: {ready: false}, nodeName: worker}
  - {addresses: [10.244.0.1], nodeName: cp-0}
  - {addresses: [10.244.0.2], nodeName: known-by-address}
  - {addresses: [10.0.0.10]}
  - {addresses: [10.0.0.11]}
  - {addresses: [127.0.0.2]}
- metadata: {name: asks, labels: {kubernetes.io/service-name: asks}}
  ports: [{port: 2379}, {port: 22}]
  endpoints: [{addresses: [10.0.0.11]}, {addresses: [10.0.0.12]}, {addresses: [10.244.1.7], nodeName: cp-0}]
- metadata: {name: other, labels: {kubernetes.io/service-name: other}}
  ports: [{port: 80}]
  endpoints: [{addresses: [10.244.1.8]}]
---
{apiVersion: v1, kind: Node, metadata: {name: known-by-address}, status: {addresses: [{address: 10.0.0.10}]}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: hooks}
webhooks:
- clientConfig: {service: {namespace: default, name: hook}}
- clientConfig: {service: {namespace: default, name: kubernetes}}";

    fn plan_of(manifests: &str, scope: CaptureScope) -> CapturePlan {
        let addresses = vec![[10, 0, 0, 10].into()];
        let mut plan =
            CapturePlan::new(scope, CaptureHost { name: "cp-0".into(), addresses, api_server: None, has_ipv6: true });
        plan.update(snapshot_from_text(manifests).unwrap().into());
        plan
    }

    #[test]
    fn an_update_gives_the_difference_to_a_plan_made_afresh() {
        let edits = [
            ("clusterIP: 10.96.0.4, ports: [{port: 80}]", "clusterIP: 10.96.0.4, ports: [{port: 81}]"),
            ("clusterIP: 10.96.0.4", "clusterIP: 10.96.0.5"),
            ("{name: kubernetes}, spec", "{name: renamed}, spec"),
            ("namespace: default, name: hook", "namespace: default, name: other"),
            ("10.244.1.7], conditions", "10.244.1.9], conditions"),
        ];
        for (from, to) in edits {
            let edited = MANIFESTS.replace(from, to);
            let mut plan = plan_of(MANIFESTS, CaptureScope::All);
            let before = plan.destinations.clone();
            let diff = plan.update(snapshot_from_text(&edited).unwrap().into());
            let after = plan_of(&edited, CaptureScope::All).destinations;
            assert_ne!(before, after, "{to}");
            assert_eq!(plan.destinations, after, "{to}");
            let added = after.difference(&before).copied().collect();
            let removed = before.difference(&after).copied().collect();
            assert_eq!(diff, SetDiff { added, removed });
        }
    }

    #[test]
    fn webhooks_are_captured_but_not_the_host_its_pods_or_the_api_server() {
        let planned = |scope| format!("{:?}", plan_of(MANIFESTS, scope).destinations());
        assert_eq!(planned(CaptureScope::Webhooks), "{10.0.0.12:22, 10.96.0.2:443, 10.244.1.7:6443, [fd00::3]:80}");
        assert_eq!(
            planned(CaptureScope::All),
            "{10.0.0.12:22, 10.96.0.2:443, 10.96.0.4:80, 10.244.1.7:6443, [fd00::3]:80}"
        );
    }
}
