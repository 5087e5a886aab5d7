//! Resolving a Service's port to its endpoints, and an address to the endpoint that has it.

use std::net::{IpAddr, SocketAddr};

use super::Snapshot;
use crate::model::{Endpoint, Key, PodId, Port, Readiness};

/// An endpoint, with the address at which it serves one port of its Service.
#[derive(Clone, Copy, Debug)]
pub struct PortEndpoint<'a> {
    pub address: SocketAddr,
    pub endpoint: &'a Endpoint,
}

/// The endpoints of one port of a Service.
#[derive(Debug)]
pub struct PortEndpoints<'a> {
    /// The ready endpoints or, if there are none, those that are terminating but still serving. Each appears once.
    pub usable: Vec<PortEndpoint<'a>>,
    /// How many other endpoints have the port.
    pub unusable: usize,
}

impl Snapshot {
    /// The endpoints that a connection to `port` of `service` can go to.
    pub fn endpoints_for_port(&self, service: &Key, port: &Port) -> PortEndpoints<'_> {
        let mut found = Vec::new();
        for slice in self.slices_of(service.as_str()) {
            let slice_port =
                slice.ports.iter().find(|other| other.name == port.name && other.protocol == port.protocol);
            let Some(slice_port) = slice_port else { continue };
            let with_port = |ip| SocketAddr::new(ip, slice_port.number);
            found.extend(
                slice.endpoints.iter().map(|endpoint| PortEndpoint { address: with_port(endpoint.ip), endpoint }),
            );
        }
        // An endpoint that is moving between slices is in both for a moment. Keep the entry that is more usable.
        found.sort_unstable_by_key(|entry| (entry.address, entry.endpoint.readiness));
        found.dedup_by_key(|entry| entry.address);

        let total = found.len();
        let any_ready = found.iter().any(|entry| entry.endpoint.readiness == Readiness::Ready);
        let wanted = if any_ready { Readiness::Ready } else { Readiness::Draining };
        found.retain(|entry| entry.endpoint.readiness == wanted && !self.is_superseded(entry.endpoint));
        PortEndpoints { unusable: total - found.len(), usable: found }
    }

    /// The endpoint that listens on the TCP `address`, whether or not it is ready, with the key of its Service.
    ///
    /// If several slices list the address, the most usable entry is returned.
    pub fn endpoint_at(&self, address: SocketAddr) -> Option<(&Key, &Endpoint)> {
        self.slices_listing(address.ip())
            .iter()
            .filter(|slice| slice.tcp_ports().any(|port| port.number == address.port()))
            .flat_map(|slice| slice.endpoints.iter().map(|endpoint| (&slice.service, endpoint)))
            .filter(|(_, endpoint)| endpoint.ip == address.ip() && !self.is_superseded(endpoint))
            .min_by_key(|(_, endpoint)| endpoint.readiness)
    }

    /// Whether `ip` still belongs to `pod`. The pod need not be ready.
    pub fn pod_has_ip(&self, pod: PodId, ip: IpAddr) -> bool {
        self.endpoints_at(ip).any(|endpoint| endpoint.pod == pod && !self.is_superseded(endpoint))
    }

    /// Every endpoint at `ip`, in the slices of any Service.
    pub fn endpoints_at(&self, ip: IpAddr) -> impl Iterator<Item = &Endpoint> {
        self.slices_listing(ip).iter().flat_map(|slice| &slice.endpoints).filter(move |endpoint| endpoint.ip == ip)
    }

    /// Whether `endpoint` is a terminating pod that is still listed although a new pod has been given its address.
    ///
    /// Pods on the host network share their Node's address, so a second pod at a Node's address does not count.
    fn is_superseded(&self, endpoint: &Endpoint) -> bool {
        endpoint.readiness.is_terminating()
            && self.nodes_at(endpoint.ip).is_empty()
            && self
                .endpoints_at(endpoint.ip)
                .any(|other| other.pod != endpoint.pod && !other.readiness.is_terminating())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::snapshot_from_text;

    const SERVICE: &str = "{apiVersion: v1, kind: Service, metadata: {name: hook, namespace: a},
        spec: {clusterIP: 10.96.0.50, ports: [{name: https, port: 443, targetPort: 1}]}}";
    const HTTPS: &str = "{name: https, port: 9443}";
    const DRAINING: &str = "conditions: {ready: false, serving: true, terminating: true}";

    fn slice(namespace: &str, name: &str, ports: &str, endpoints: &str) -> String {
        format!(
            "{{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4, ports: [{ports}],
              metadata: {{name: {name}, namespace: {namespace}, labels: {{kubernetes.io/service-name: hook}}}},
              endpoints: [{endpoints}]}}"
        )
    }

    fn snapshot_with(slices: &[String]) -> Snapshot {
        snapshot_from_text(&format!("{SERVICE}\n---\n{}", slices.join("\n---\n"))).unwrap()
    }

    /// The usable addresses of the Service's port, and the number of unusable ones.
    fn resolve(snapshot: &Snapshot) -> (Vec<String>, usize) {
        let service = snapshot.service("a/hook").unwrap();
        let found = snapshot.endpoints_for_port(&service.key, &service.ports[0]);
        (found.usable.iter().map(|entry| entry.address.to_string()).collect(), found.unusable)
    }

    #[test]
    fn ports_join_by_name_and_may_differ_between_slices() {
        let snapshot = snapshot_with(&[
            slice("a", "old", "{name: metrics, port: 443}, {name: https, port: 8443}", "{addresses: [10.244.1.1]}"),
            slice("a", "new", HTTPS, "{addresses: [10.244.1.2, 10.244.9.9]}"),
            slice("a", "udp", "{name: https, port: 9443, protocol: UDP}", "{addresses: [10.244.1.3]}"),
            slice("a", "portless", "{name: https}", "{addresses: [10.244.1.4]}"),
            slice("b", "foreign", HTTPS, "{addresses: [10.244.1.5]}"),
        ]);
        assert_eq!(resolve(&snapshot), (vec!["10.244.1.1:8443".into(), "10.244.1.2:9443".into()], 0));
    }

    #[test]
    fn each_endpoint_keeps_the_name_of_its_own_pod() {
        let endpoints = r#"{addresses: [], targetRef: {name: skipped}}, {addresses: [10.244.1.1]},
            {addresses: [10.244.1.2], targetRef: {name: "two\nlines"}}, {addresses: [10.244.1.3], targetRef: {name: c}}"#;
        let snapshot = snapshot_with(&[slice("a", "one", HTTPS, endpoints)]);
        let listed = snapshot.slices_of("a/hook")[0].endpoints.iter();
        let names: Vec<_> = listed.map(|one| snapshot.pod_name(&Key::new("a/hook"), one.pod, one.ip)).collect();
        assert_eq!(names, [None, Some("two"), Some("c")]);
    }

    #[test]
    fn an_endpoint_in_two_slices_counts_once() {
        let snapshot = snapshot_with(&[
            slice("a", "one", HTTPS, "{addresses: [10.244.1.1], conditions: {ready: false}}"),
            slice("a", "two", HTTPS, "{addresses: [10.244.1.1], conditions: {ready: null}}"),
        ]);
        assert_eq!(resolve(&snapshot), (vec!["10.244.1.1:9443".into()], 0));
    }

    #[test]
    fn terminating_endpoints_are_used_only_when_none_is_ready() {
        let leaving = format!(
            "{{addresses: [10.244.1.1], {DRAINING}}}, {{addresses: [10.244.1.2], conditions: {{ready: false}}}},
             {{addresses: [10.244.1.3], conditions: {{ready: false, serving: false, terminating: true}}}}"
        );
        let leaving = slice("a", "leaving", HTTPS, &leaving);
        let ready = slice("a", "ready", HTTPS, "{addresses: [10.244.1.4]}");
        assert_eq!(resolve(&snapshot_with(&[leaving.clone(), ready])), (vec!["10.244.1.4:9443".into()], 3));
        assert_eq!(resolve(&snapshot_with(&[leaving])), (vec!["10.244.1.1:9443".into()], 2));
    }

    #[test]
    fn a_terminating_pod_loses_an_address_that_a_new_pod_has() {
        let ip = "10.244.1.7".parse().unwrap();
        let old = slice("a", "old", HTTPS, &format!("{{addresses: [{ip}], targetRef: {{uid: old}}, {DRAINING}}}"));
        let new = slice("b", "new", HTTPS, &format!("{{addresses: [{ip}], targetRef: {{uid: new}}}}"));
        assert!(snapshot_with(std::slice::from_ref(&old)).pod_has_ip(PodId::of("old"), ip));

        let reused = snapshot_with(&[old.clone(), new.clone()]);
        assert!(!reused.pod_has_ip(PodId::of("old"), ip) && reused.pod_has_ip(PodId::of("new"), ip));
        assert_eq!(resolve(&reused), (vec![], 1));

        let node = format!(
            "{{apiVersion: v1, kind: Node, metadata: {{name: n1}},
              status: {{addresses: [{{type: InternalIP, address: {ip}}}]}}}}"
        );
        assert!(
            snapshot_with(&[old, new, node]).pod_has_ip(PodId::of("old"), ip),
            "host network pods share an address"
        );
    }
}
