//! Finding what the shield should guard, as a pure function of the cluster's snapshot.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;

use hookway_cluster::{Key, PodId, Readiness, Service, Snapshot};

/// A Service that asks for the shield.
pub(super) struct ShieldedService<'a> {
    pub(super) service: &'a Service,
    pub(super) selector: &'a BTreeMap<String, String>,
    /// Its endpoints, ready or not, on the ports that the API server calls. They are sorted by address.
    pub(super) targets: Vec<Target>,
    /// The Service itself, and every other that the API server calls and that lists a target's port on the same pod, by
    /// any of its addresses. Rules for the target would affect the calls to them all.
    pub(super) sharing: BTreeSet<&'a Key>,
}

/// One port of one pod.
pub(super) struct Target {
    pub(super) address: SocketAddr,
    pub(super) pod: PodId,
    pub(super) node: Option<Key>,
    pub(super) readiness: Readiness,
}

/// Lists the Services that ask for the shield, in the order of their keys.
///
/// Any tenant can annotate Services, so beyond [`MAX_SERVICES`] those that the API server does not call are left out
/// first.
pub(super) fn shielded_services(snapshot: &Snapshot) -> Vec<ShieldedService<'_>> {
    let mut asking: Vec<_> = snapshot.services_asking_for_shield().collect();
    if asking.is_empty() {
        return Vec::new();
    }
    let called = called_services_by_pod_port(snapshot);
    asking.sort_by_cached_key(|(service, _)| (!is_called(snapshot, &service.key), &service.key));
    asking.truncate(MAX_SERVICES);
    asking.sort_by_key(|(service, _)| &service.key);
    asking.into_iter().map(|(service, selector)| ShieldedService::new(service, selector, &called, snapshot)).collect()
}

impl<'a> ShieldedService<'a> {
    /// Checks what the cluster's objects can say against shielding this Service.
    pub(super) fn check(&self, snapshot: &Snapshot) -> Result<(), String> {
        for service in self.sharing.iter().filter_map(|key| snapshot.service(key.as_str())) {
            if service.asks_for_relay || !service.relay_ports.is_empty() {
                return Err(self.about(&service.key, "it is relayed, and a relay's calls come from any node"));
            }
        }
        if !is_called(snapshot, &self.service.key) {
            return Err("no webhook, CRD or APIService makes the API server call it".into());
        }
        if self.targets.is_empty() {
            return Err("it has no endpoint on a port that the API server calls".into());
        }
        Ok(())
    }

    /// Words a `problem` of one of the Services in `sharing`.
    pub(super) fn about(&self, key: &Key, problem: &str) -> String {
        if *key == self.service.key { problem.into() } else { format!("{key} has the same endpoints, and {problem}") }
    }

    fn new(
        service: &'a Service,
        selector: &'a BTreeMap<String, String>,
        called: &ServicesByPodPort<'a>,
        snapshot: &'a Snapshot,
    ) -> Self {
        let targets = called_endpoints(service, snapshot);
        let mut sharing = BTreeSet::from([&service.key]);
        for Target { address, pod, .. } in &targets {
            sharing.extend(called.get(&(*pod, address.port())).into_iter().flatten());
            let slices = snapshot.slices_listing(address.ip()).iter();
            let same_port = slices.filter(|slice| slice.tcp_ports().any(|port| port.number == address.port()));
            sharing.extend(same_port.map(|slice| &slice.service).filter(|key| is_called(snapshot, key)));
        }
        Self { service, selector, targets, sharing }
    }
}

impl Target {
    /// The node whose agent can guard this endpoint, or why there is none.
    pub(super) fn guarding_node(&self, snapshot: &Snapshot) -> Result<&Key, String> {
        if !snapshot.nodes_at(self.address.ip()).is_empty() {
            return Err("its pod is on the host's network, which the shield does not guard".into());
        }
        self.node.as_ref().ok_or_else(|| "its EndpointSlice names no node".into())
    }
}

/// The Services that the API server calls, by each pod and port that they list.
type ServicesByPodPort<'a> = HashMap<(PodId, u16), Vec<&'a Key>>;

fn called_services_by_pod_port(snapshot: &Snapshot) -> ServicesByPodPort<'_> {
    let mut services = ServicesByPodPort::new();
    let called = snapshot.webhook_services().filter(|service| is_called(snapshot, &service.key));
    for slice in called.flat_map(|service| snapshot.slices_of(service.key.as_str())) {
        for port in slice.tcp_ports() {
            for endpoint in &slice.endpoints {
                services.entry((endpoint.pod, port.number)).or_default().push(&slice.service);
            }
        }
    }
    services
}

fn is_called(snapshot: &Snapshot, service: &Key) -> bool {
    snapshot.calls_to(service).next().is_some()
}

/// The endpoints of the ports that the API server calls, but for a terminating pod whose address a new one has.
fn called_endpoints(service: &Service, snapshot: &Snapshot) -> Vec<Target> {
    let numbers: BTreeSet<_> = snapshot.calls_to(&service.key).map(|call| service.original_port(call.port)).collect();
    let called: Vec<_> = service.tcp_ports().filter(|port| numbers.contains(&port.number)).collect();
    let mut targets = Vec::new();
    for slice in snapshot.slices_of(service.key.as_str()) {
        for port in slice.tcp_ports().filter(|port| called.iter().any(|called| called.name == port.name)) {
            let current = slice.endpoints.iter().filter(|endpoint| snapshot.pod_has_ip(endpoint.pod, endpoint.ip));
            targets.extend(current.map(|endpoint| Target {
                address: SocketAddr::new(endpoint.ip, port.number),
                pod: endpoint.pod,
                node: endpoint.node.clone(),
                readiness: endpoint.readiness,
            }));
        }
    }
    targets.sort_by_key(|target| (target.address, target.readiness));
    targets.dedup_by_key(|target| target.address);
    targets
}

const MAX_SERVICES: usize = 500;

#[cfg(test)]
pub(super) mod tests {
    use hookway_cluster::snapshot_from_text;

    use super::*;

    pub(in crate::gateway::shield) const WORLD: &str = "
apiVersion: v1
kind: ServiceList
items:
- metadata: {name: hook, annotations: {hookway.dev/shield: 'true'}}
  spec: {clusterIP: 10.96.0.2, selector: {app: hook}, ports: [{name: https, port: 443}, {name: metrics, port: 80}]}
- {metadata: {name: twin, annotations: {}}, spec: {clusterIP: 10.96.0.3, ports: [{port: 443}]}}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSliceList
items:
- metadata: {name: hook, labels: {kubernetes.io/service-name: hook}}
  ports: [{name: https, port: 9443}, {name: metrics, port: 8080}]
  endpoints:
  - {addresses: [10.244.1.7], nodeName: node-1, targetRef: {uid: a}}
  - {addresses: [10.244.2.7], nodeName: node-2, targetRef: {uid: b}, conditions: {ready: false, terminating: true}}
- metadata: {name: twin, labels: {kubernetes.io/service-name: twin}}
  ports: [{port: 9443}]
  endpoints: [{addresses: [10.244.1.7], targetRef: {uid: a}}]
---
{apiVersion: v1, kind: Node, metadata: {name: node-1}, status: {addresses: [{address: 10.0.0.21}]}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: hooks}
webhooks:
- clientConfig: {service: {namespace: default, name: hook}}";
    const CALL_TO_TWIN: &str = "\n- clientConfig: {service: {namespace: default, name: twin}}";

    /// The addresses to guard, or what stands in the way.
    fn outcome(world: &str) -> String {
        let snapshot = snapshot_from_text(world).unwrap();
        let [service] = &shielded_services(&snapshot)[..] else { panic!("expected one Service") };
        let describe =
            |target: &Target| target.guarding_node(&snapshot).map_or_else(|why| why, |_| target.address.to_string());
        match service.check(&snapshot) {
            Ok(()) => service.targets.iter().map(describe).collect::<Vec<_>>().join(" "),
            Err(obstacle) => obstacle,
        }
    }

    #[test]
    fn every_pod_is_guarded_but_only_on_the_port_that_the_api_server_calls() {
        assert_eq!(outcome(WORLD), "10.244.1.7:9443 10.244.2.7:9443");
    }

    #[test]
    fn an_annotation_alone_guards_nothing() {
        let uncalled = WORLD.replace("namespace: default, name: hook", "namespace: default, name: twin");
        assert!(outcome(&uncalled).starts_with("no webhook, CRD or APIService"));
    }

    #[test]
    fn a_relayed_service_is_not_shielded() {
        let relayed = WORLD.replace("{name: metrics, port: 80}", "{name: hookway-relay-443, port: 15444}");
        assert!(outcome(&relayed).starts_with("it is relayed"));
    }

    #[test]
    fn another_service_with_the_same_endpoints_counts_only_if_the_api_server_calls_it() {
        let relayed_twin = WORLD.replace("annotations: {}", "annotations: {hookway.dev/relay: 'true'}");
        assert_eq!(outcome(&relayed_twin), outcome(WORLD));
        let called = outcome(&(relayed_twin + CALL_TO_TWIN));
        assert!(called.starts_with("default/twin has the same endpoints, and it is relayed"), "{called}");
    }

    #[test]
    fn another_service_counts_if_it_lists_the_same_pod_by_its_other_address() {
        let twin = WORLD.replace("annotations: {}", "annotations: {hookway.dev/relay: 'true'}") + CALL_TO_TWIN;
        let by_ipv6 = twin.replace("[{addresses: [10.244.1.7], targetRef", "[{addresses: ['fd00::7'], targetRef");
        assert!(by_ipv6 != twin && outcome(&by_ipv6).starts_with("default/twin has the same endpoints"));
    }

    #[test]
    fn an_address_that_a_new_pod_has_is_not_guarded() {
        let reused = WORLD.replace("[{addresses: [10.244.1.7], targetRef: {uid: a}}]", "[{addresses: [10.244.2.7]}]");
        assert_eq!(outcome(&reused), "10.244.1.7:9443");
    }

    #[test]
    fn a_nodes_own_address_is_never_guarded() {
        assert!(outcome(&WORLD.replace("10.244.1.7", "10.0.0.21")).starts_with("its pod is on the host's network"));
    }
}
