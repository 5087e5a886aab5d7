//! Chooses the port of a Service to which the controller has assigned none. The SNI does not name a port.

use std::collections::BTreeSet;

use hookway_cluster::well_known::RELAY_ANNOTATION;
use hookway_cluster::{Key, Snapshot};

/// Which ports of an annotated Service the SNI listener may proxy to.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PortRule {
    /// Only the ports that a webhook or an APIService calls. This is the rule in a real cluster.
    CalledOnly,
    /// The ports that are called, or else the Service's own TCP ports. This is the rule when there is no API server.
    CalledOrDeclared,
}

/// Returns the one port of the Service `key` that `rule` allows. It fails if there is not exactly one, or if the
/// Service is not annotated for the relay.
pub(super) fn only_port(snapshot: &Snapshot, key: &Key, rule: PortRule) -> Result<u16, String> {
    let service = match snapshot.service(key.as_str()) {
        Some(service) if service.asks_for_relay && !service.cluster_ips().is_empty() => service,
        _ => return Err(format!("{key} is not a ClusterIP Service that is annotated {RELAY_ANNOTATION}=true")),
    };
    let mut ports: BTreeSet<_> = snapshot.calls_to(key).map(|call| service.original_port(call.port)).collect();
    if ports.is_empty() {
        match rule {
            PortRule::CalledOnly => return Err(format!("no webhook or APIService calls {key}")),
            PortRule::CalledOrDeclared => ports.extend(service.tcp_ports().map(|port| port.number)),
        }
    }
    match ports.first() {
        Some(port) if ports.len() == 1 => Ok(*port),
        _ => Err(format!("{key} has {} ports to choose from, and none is given to this relay", ports.len())),
    }
}

#[cfg(test)]
mod tests {
    use hookway_cluster::snapshot_from_text;

    use super::*;

    const MANIFESTS: &str = "
apiVersion: v1
kind: ServiceList
items:
- metadata: {name: called, annotations: {hookway.dev/relay: 'true'}}
  spec: {clusterIP: 10.96.0.2, ports: [{port: 443}, {port: 80}]}
- metadata: {name: one, annotations: {hookway.dev/relay: 'true'}}
  spec: {clusterIP: 10.96.0.3, ports: [{port: 8443}]}
- metadata: {name: two, annotations: {hookway.dev/relay: 'true'}}
  spec: {clusterIP: 10.96.0.4, ports: [{port: 443}, {port: 80}]}
- metadata: {name: plain}
  spec: {clusterIP: 10.96.0.5, ports: [{port: 443}]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: hooks}
webhooks:
- clientConfig: {service: {namespace: default, name: called}}
- clientConfig: {service: {namespace: default, name: plain}}";

    #[test]
    fn only_an_annotated_service_with_one_possible_port_is_proxied() {
        let snapshot = snapshot_from_text(MANIFESTS).unwrap();
        let port = |key: &str, rule| only_port(&snapshot, &Key::new(key), rule).ok();
        assert_eq!(port("default/called", PortRule::CalledOnly), Some(443));
        assert_eq!(port("default/called", PortRule::CalledOrDeclared), Some(443));
        assert_eq!(port("default/one", PortRule::CalledOnly), None);
        assert_eq!(port("default/one", PortRule::CalledOrDeclared), Some(8443));
        assert_eq!(port("default/two", PortRule::CalledOrDeclared), None);
        assert_eq!(port("default/plain", PortRule::CalledOrDeclared), None);
    }
}
