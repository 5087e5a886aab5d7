//! Joining a Service to its EndpointSlices.

use std::net::{IpAddr, SocketAddr};

use crate::model::{Endpoint, Key, PodId, Port, Readiness};
use crate::snapshot::Snapshot;

/// An endpoint with the port to dial.
#[derive(Clone, Copy, Debug)]
pub struct PortEndpoint<'a> {
    pub address: SocketAddr,
    pub endpoint: &'a Endpoint,
}

/// Where one port of a Service leads.
#[derive(Debug)]
pub struct PortEndpoints<'a> {
    /// The ready endpoints or, if there are none, those that serve while they terminate. Each appears once.
    pub usable: Vec<PortEndpoint<'a>>,
    /// How many other endpoints have the port.
    pub unusable: usize,
}

impl Snapshot {
    pub fn endpoints_for_port(&self, service: &Key, port: &Port) -> PortEndpoints<'_> {
        let mut all = Vec::new();
        for slice in self.slices_of(service.as_str()) {
            let same = |target: &&Port| target.name == port.name && target.protocol == port.protocol;
            if let Some(target) = slice.ports.iter().find(same) {
                let at = |ip| SocketAddr::new(ip, target.number);
                all.extend(slice.endpoints.iter().map(|endpoint| PortEndpoint { address: at(endpoint.ip), endpoint }));
            }
        }
        // An endpoint that is moving between slices is in both. Its better state wins.
        all.sort_unstable_by_key(|backend| (backend.address, backend.endpoint.readiness));
        all.dedup_by_key(|backend| backend.address);

        let total = all.len();
        let any_ready = all.iter().any(|backend| backend.endpoint.readiness == Readiness::Ready);
        let wanted = if any_ready { Readiness::Ready } else { Readiness::Draining };
        all.retain(|backend| backend.endpoint.readiness == wanted && !self.is_superseded(backend.endpoint));
        PortEndpoints { unusable: total - all.len(), usable: all }
    }

    /// The endpoint, ready or not, that listens on `address`, and its Service.
    pub fn endpoint_at(&self, address: SocketAddr) -> Option<(&Key, &Endpoint)> {
        let slices = self.slices_listing(address.ip()).iter();
        slices
            .filter(|slice| slice.tcp_ports().any(|port| port.number == address.port()))
            .flat_map(|slice| slice.endpoints.iter().map(|endpoint| (&slice.service, endpoint)))
            .filter(|(_, endpoint)| endpoint.ip == address.ip() && !self.is_superseded(endpoint))
            .min_by_key(|(_, endpoint)| endpoint.readiness)
    }

    /// Whether `ip` still belongs to `pod`, ready or not.
    pub fn pod_has_ip(&self, pod: PodId, ip: IpAddr) -> bool {
        self.endpoints_at(ip).any(|endpoint| endpoint.pod == pod && !self.is_superseded(endpoint))
    }

    /// Every listing of `ip`, in any Service.
    pub fn endpoints_at(&self, ip: IpAddr) -> impl Iterator<Item = &Endpoint> {
        self.slices_listing(ip).iter().flat_map(|slice| &slice.endpoints).filter(move |endpoint| endpoint.ip == ip)
    }

    /// A terminating pod can stay listed after its address has gone to a new pod. Pods on the host network share
    /// their Node's address, so there a second pod proves nothing.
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

    fn world(slices: &[String]) -> Snapshot {
        snapshot_from_text(&format!("{SERVICE}\n---\n{}", slices.join("\n---\n"))).unwrap()
    }

    fn backends(snapshot: &Snapshot) -> (Vec<String>, usize) {
        let service = snapshot.service("a/hook").unwrap();
        let found = snapshot.endpoints_for_port(&service.key, &service.ports[0]);
        (found.usable.iter().map(|backend| backend.address.to_string()).collect(), found.unusable)
    }

    #[test]
    fn ports_join_by_name_and_may_differ_between_slices() {
        let snapshot = world(&[
            slice("a", "old", "{name: metrics, port: 443}, {name: https, port: 8443}", "{addresses: [10.244.1.1]}"),
            slice("a", "new", HTTPS, "{addresses: [10.244.1.2, 10.244.9.9]}"),
            slice("a", "udp", "{name: https, port: 9443, protocol: UDP}", "{addresses: [10.244.1.3]}"),
            slice("a", "portless", "{name: https}", "{addresses: [10.244.1.4]}"),
            slice("b", "foreign", HTTPS, "{addresses: [10.244.1.5]}"),
        ]);
        assert_eq!(backends(&snapshot), (vec!["10.244.1.1:8443".into(), "10.244.1.2:9443".into()], 0));
    }

    #[test]
    fn an_endpoint_in_two_slices_counts_once() {
        let snapshot = world(&[
            slice("a", "one", HTTPS, "{addresses: [10.244.1.1], conditions: {ready: false}}"),
            slice("a", "two", HTTPS, "{addresses: [10.244.1.1], conditions: {ready: null}}"),
        ]);
        assert_eq!(backends(&snapshot), (vec!["10.244.1.1:9443".into()], 0));
    }

    #[test]
    fn terminating_endpoints_are_used_only_when_none_is_ready() {
        let leaving = format!(
            "{{addresses: [10.244.1.1], {DRAINING}}}, {{addresses: [10.244.1.2], conditions: {{ready: false}}}},
             {{addresses: [10.244.1.3], conditions: {{ready: false, serving: false, terminating: true}}}}"
        );
        let leaving = slice("a", "leaving", HTTPS, &leaving);
        let ready = slice("a", "ready", HTTPS, "{addresses: [10.244.1.4]}");
        assert_eq!(backends(&world(&[leaving.clone(), ready])), (vec!["10.244.1.4:9443".into()], 3));
        assert_eq!(backends(&world(&[leaving])), (vec!["10.244.1.1:9443".into()], 2));
    }

    #[test]
    fn a_terminating_pod_loses_an_address_that_a_new_pod_has() {
        let ip = "10.244.1.7".parse().unwrap();
        let old = slice("a", "old", HTTPS, &format!("{{addresses: [{ip}], targetRef: {{uid: old}}, {DRAINING}}}"));
        let new = slice("b", "new", HTTPS, &format!("{{addresses: [{ip}], targetRef: {{uid: new}}}}"));
        assert!(world(std::slice::from_ref(&old)).pod_has_ip(PodId::of("old"), ip));

        let reused = world(&[old.clone(), new.clone()]);
        assert!(!reused.pod_has_ip(PodId::of("old"), ip) && reused.pod_has_ip(PodId::of("new"), ip));
        assert_eq!(backends(&reused), (vec![], 1));

        let node = format!(
            "{{apiVersion: v1, kind: Node, metadata: {{name: n1}},
              status: {{addresses: [{{type: InternalIP, address: {ip}}}]}}}}"
        );
        assert!(world(&[old, new, node]).pod_has_ip(PodId::of("old"), ip), "host network pods share an address");
    }
}
