//! Which address and port pairs to capture.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use hookway_cluster::{Endpoint, Key, Readiness, Service, Snapshot};

use crate::io::deny_list::DenyList;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CaptureScope {
    /// The Services that the API server calls or that ask for it, and their endpoints.
    Webhooks,
    /// Every ClusterIP too.
    All,
}

/// The host that capture must not harm.
#[derive(Clone, Default, PartialEq)]
pub(super) struct ThisHost {
    pub(super) name: String,
    pub(super) addresses: Vec<IpAddr>,
    /// Where this process reaches the API server.
    pub(super) api_server: Option<SocketAddr>,
    pub(super) has_ipv6: bool,
}

/// The targets, kept up to date at a cost that does not grow with the number of Services.
pub(super) struct Plan {
    scope: CaptureScope,
    host: ThisHost,
    snapshot: Arc<Snapshot>,
    /// The addresses of the Services that the API server calls or that ask for capture, and of their endpoints.
    of_webhooks: BTreeSet<SocketAddr>,
    /// The addresses of `default/kubernetes` and of its endpoints.
    of_api: BTreeSet<SocketAddr>,
    targets: BTreeSet<SocketAddr>,
}

/// What has entered a set, and what has left it.
#[derive(Debug, PartialEq)]
pub(super) struct Change<T> {
    pub(super) added: Vec<T>,
    pub(super) removed: Vec<T>,
}

impl<T> Change<T> {
    pub(super) fn none() -> Self {
        Self { added: Vec::new(), removed: Vec::new() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.added.is_empty() && self.removed.is_empty()
    }
}

impl Plan {
    /// A plan for an empty cluster.
    pub(super) fn new(scope: CaptureScope, host: ThisHost) -> Self {
        Self {
            scope,
            host,
            snapshot: Arc::default(),
            of_webhooks: BTreeSet::new(),
            of_api: BTreeSet::new(),
            targets: BTreeSet::new(),
        }
    }

    pub(super) fn host(&self) -> &ThisHost {
        &self.host
    }

    pub(super) fn targets(&self) -> &BTreeSet<SocketAddr> {
        &self.targets
    }

    pub(super) fn has_target_at(&self, ip: IpAddr) -> bool {
        self.targets.range(SocketAddr::new(ip, 0)..=SocketAddr::new(ip, u16::MAX)).next().is_some()
    }

    /// The targets that are worth a test connection: the webhooks', and two to stand for the other ClusterIPs.
    pub(super) fn targets_to_test(&self) -> BTreeSet<SocketAddr> {
        let of_webhooks = self.of_webhooks.iter().filter(|address| self.targets.contains(address));
        of_webhooks.chain(self.targets.first()).chain(self.targets.last()).copied().collect()
    }

    /// The targets that the API server may dial now: the Services that it calls, and their ready endpoints.
    pub(super) fn called_targets(&self) -> BTreeSet<SocketAddr> {
        let snapshot = &self.snapshot;
        let mut called = BTreeSet::new();
        for service in snapshot.webhook_services().filter(|service| snapshot.calls_to(&service.key).next().is_some()) {
            let ready = endpoints(snapshot, service).filter(|(_, endpoint)| endpoint.readiness == Readiness::Ready);
            called.extend(cluster_addresses(service).chain(ready.map(|(address, _)| address)));
        }
        called.retain(|address| self.targets.contains(address));
        called
    }

    pub(super) fn update(&mut self, snapshot: Arc<Snapshot>) -> Change<SocketAddr> {
        let of_webhooks = webhook_addresses(&snapshot, &self.host);
        let of_api = api_addresses(&snapshot);
        let mut affected = &of_webhooks ^ &self.of_webhooks;
        affected.extend(of_api.symmetric_difference(&self.of_api));
        if self.scope == CaptureScope::All {
            for ip in snapshot.cluster_ips_changed_since(&self.snapshot) {
                affected.extend(ports_at(&snapshot, ip).chain(ports_at(&self.snapshot, ip)));
            }
        }
        self.snapshot = snapshot;
        self.of_webhooks = of_webhooks;
        self.of_api = of_api;

        let mut change = Change::none();
        for address in affected {
            if !self.is_wanted(address) {
                change.removed.extend(self.targets.take(&address));
            } else if self.targets.insert(address) {
                change.added.push(address);
            }
        }
        change
    }

    fn is_wanted(&self, address: SocketAddr) -> bool {
        let is_in_scope = self.of_webhooks.contains(&address)
            || (self.scope == CaptureScope::All && ports_at(&self.snapshot, address.ip()).any(|port| port == address));
        is_in_scope
            && !self.of_api.contains(&address)
            && !self.host.addresses.contains(&address.ip())
            && self.host.api_server != Some(address)
            && (address.is_ipv4() || self.host.has_ipv6)
            && DenyList::default().check(address, false).is_ok()
    }
}

fn webhook_addresses(snapshot: &Snapshot, host: &ThisHost) -> BTreeSet<SocketAddr> {
    // The kubelet probes its own pods as root, and those probes must not depend on Hookway.
    let is_here = |node: &Key| {
        node.as_str() == host.name
            || snapshot.node(node.as_str()).is_some_and(|node| node.ips.iter().any(|ip| host.addresses.contains(ip)))
    };
    let is_local_pod = |ip| snapshot.endpoints_at(ip).any(|endpoint| endpoint.node.as_ref().is_some_and(is_here));

    // Any tenant can annotate a Service and list any address, so the control plane's own traffic is kept out of that.
    let api = snapshot.service("default/kubernetes");
    let api_hosts =
        Vec::from_iter(api.iter().flat_map(|api| endpoints(snapshot, api)).map(|(_, endpoint)| endpoint.ip));
    let is_control_plane =
        |address: SocketAddr| api_hosts.contains(&address.ip()) || ETCD_PORTS.contains(&address.port());

    let mut targets = BTreeSet::new();
    for service in snapshot.webhook_services() {
        let is_called = snapshot.calls_to(&service.key).next().is_some();
        let is_spared = |address: SocketAddr, endpoint: &Endpoint| match &endpoint.node {
            // Nor can a tenant's slice take a webhook's pod out of capture.
            Some(node) if is_called => is_here(node),
            _ => is_local_pod(address.ip()) || (!is_called && is_control_plane(address)),
        };
        targets.extend(cluster_addresses(service));
        let wanted = endpoints(snapshot, service).filter(|(address, endpoint)| !is_spared(*address, endpoint));
        targets.extend(wanted.map(|(address, _)| address));
    }
    targets
}

fn api_addresses(snapshot: &Snapshot) -> BTreeSet<SocketAddr> {
    let Some(api) = snapshot.service("default/kubernetes") else { return BTreeSet::new() };
    cluster_addresses(api).chain(endpoints(snapshot, api).map(|(address, _)| address)).collect()
}

/// The TCP ports of the Service whose ClusterIP is `ip`.
fn ports_at(snapshot: &Snapshot, ip: IpAddr) -> impl Iterator<Item = SocketAddr> {
    let ports = snapshot.service_at(ip).into_iter().flat_map(|service| service.tcp_ports());
    ports.map(move |port| SocketAddr::new(ip, port.number))
}

fn cluster_addresses(service: &Service) -> impl Iterator<Item = SocketAddr> {
    service.cluster_ips().iter().flat_map(|ip| service.tcp_ports().map(|port| SocketAddr::new(*ip, port.number)))
}

/// Ready or not, so that the rule is there before the API server first dials.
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

    const WORLD: &str = "
apiVersion: v1
kind: ServiceList
items:
- {metadata: {name: kubernetes}, spec: {clusterIP: 10.96.0.1, ports: [{port: 443}]}}
- {metadata: {name: hook}, spec: {clusterIP: 10.96.0.2, ports: [{port: 443}, {port: 53, protocol: UDP}]}}
- {metadata: {name: asks, annotations: {hookway.dev/capture: 'true'}}, spec: {clusterIP: 'fd00::3', ports: [{port: 80}]}}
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

    fn plan_of(world: &str, scope: CaptureScope) -> Plan {
        let addresses = vec![[10, 0, 0, 10].into()];
        let mut plan = Plan::new(scope, ThisHost { name: "cp-0".into(), addresses, api_server: None, has_ipv6: true });
        plan.update(snapshot_from_text(world).unwrap().into());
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
            let edited = WORLD.replace(from, to);
            let mut plan = plan_of(WORLD, CaptureScope::All);
            let before = plan.targets.clone();
            let change = plan.update(snapshot_from_text(&edited).unwrap().into());
            let after = plan_of(&edited, CaptureScope::All).targets;
            assert_ne!(before, after, "{to}");
            assert_eq!(plan.targets, after, "{to}");
            assert_eq!(
                change,
                Change { added: Vec::from_iter(&after - &before), removed: Vec::from_iter(&before - &after) }
            );
        }
    }

    #[test]
    fn it_takes_webhooks_and_spares_the_host_its_pods_and_the_api() {
        let planned = |scope| format!("{:?}", plan_of(WORLD, scope).targets());
        assert_eq!(planned(CaptureScope::Webhooks), "{10.0.0.12:22, 10.96.0.2:443, 10.244.1.7:6443, [fd00::3]:80}");
        assert_eq!(
            planned(CaptureScope::All),
            "{10.0.0.12:22, 10.96.0.2:443, 10.96.0.4:80, 10.244.1.7:6443, [fd00::3]:80}"
        );
    }
}
