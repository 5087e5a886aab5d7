//! Reading Kubernetes JSON into the model. Watches and manifests both come through here, so they agree.

use std::net::IpAddr;
use std::num::NonZeroU16;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::callers::{CallDestination, CallerSpec, WebhookFields};
use crate::lenient::lenient;
use crate::model::{
    Call, Caller, Endpoint, Key, Kind, Node, Object, PodId, Port, Protocol, Readiness, Service, ServiceType, Slice,
};
use crate::names::{ClusterDomain, is_label, normalize_host};
use crate::well_known::{KUBELET_PORT, RELAY_SLICE_MANAGER, parse_relay_port_name};

/// Turns the JSON of Kubernetes objects into the model.
#[derive(Clone, Default)]
pub(super) struct Decoder {
    /// The cluster's DNS domain, which decides whether the URL of a webhook names a Service.
    domain: ClusterDomain,
    relay_objects: RelayObjects,
}

/// What a [`Decoder`] does with the Service ports and the EndpointSlices that the relay's controller has added.
#[derive(Clone, Copy, Default, PartialEq)]
enum RelayObjects {
    /// They are left out, so that Hookway's own routing and DNS lead to the pods, and never back to a relay.
    #[default]
    Omit,
    /// They are kept, as the API server sees them.
    Keep,
}

impl Decoder {
    /// A decoder for Hookway's own routing and DNS in a cluster with this `domain`.
    pub(super) fn new(domain: &ClusterDomain) -> Self {
        Self { domain: domain.clone(), relay_objects: RelayObjects::Omit }
    }

    /// A decoder that keeps the ports and the EndpointSlices of the relay.
    pub(super) fn keeping_relays() -> Self {
        Self { domain: ClusterDomain::default(), relay_objects: RelayObjects::Keep }
    }

    /// Decodes one object. `None` means a valid object that Hookway has no use for, such as a CRD with no webhook.
    pub(super) fn decode(&self, kind: Kind, key: &Key, json: &str) -> Result<Option<Object>, String> {
        Ok(match kind {
            Kind::Service => Some(Object::Service(Arc::new(service(key, parse(json)?, self.relay_objects)?))),
            Kind::EndpointSlice => {
                slice(key, parse(json)?, self.relay_objects)?.map(|slice| Object::Slice(Arc::new(slice)))
            }
            Kind::Node => Some(Object::Node(Arc::new(node(key, parse(json)?)))),
            Kind::ValidatingWebhookConfiguration | Kind::MutatingWebhookConfiguration => {
                let configuration: WebhookConfiguration = parse(json)?;
                self.caller(configuration.webhooks.iter().filter_map(WebhookFields::destination))
            }
            Kind::CustomResourceDefinition | Kind::ApiService => {
                self.caller(parse::<Shell<CallerSpec>>(json)?.spec.destination())
            }
        })
    }

    /// The object that calls those of `destinations` that are Services, or `None` if none of them is.
    fn caller(&self, destinations: impl IntoIterator<Item = CallDestination>) -> Option<Object> {
        let calls: Box<[Call]> =
            destinations.into_iter().filter_map(|destination| destination.service_call(&self.domain)).collect();
        if calls.is_empty() {
            return None;
        }
        Some(Object::Caller(Arc::new(Caller { calls })))
    }
}

fn parse<T: DeserializeOwned>(json: &str) -> Result<T, String> {
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(json)).map_err(|error| {
        // The position is in JSON that the user never saw. The path says more.
        let problem = error.inner().to_string();
        format!("{}: {}", error.path(), problem.rsplit_once(" at line ").map_or(problem.as_str(), |(text, _)| text))
    })
}

fn service(key: &Key, wire: Shell<ServiceSpec>, relay_objects: RelayObjects) -> Result<Service, String> {
    if !is_label(key.name()) || !is_label(key.namespace()) {
        return Err("metadata: a name or namespace must be up to 63 lower-case letters, digits and hyphens".into());
    }
    let spec = wire.spec;
    let mut addresses = spec.cluster_ips;
    if addresses.is_empty() {
        addresses.extend(spec.cluster_ip.filter(|address| !address.is_empty()));
    }
    let service_type = if spec.r#type.as_deref() == Some("ExternalName") {
        let host = spec.external_name.ok_or("spec.externalName: a Service of type ExternalName needs one")?;
        ServiceType::ExternalName(normalize_host(&host).into())
    } else if addresses.first().is_some_and(|address| address == "None") {
        ServiceType::Headless
    } else {
        ServiceType::ClusterIp(addresses.iter().map(|text| ip("spec.clusterIP", text)).collect::<Result<_, _>>()?)
    };
    let is_true = |value: Value| value == "true" || value == true;
    let relay_ports = spec.ports.iter().filter_map(|port| port.port.zip(parse_relay_port_name(&port.name))).collect();
    let mut own_ports = spec.ports;
    if relay_objects == RelayObjects::Omit {
        own_ports.retain(|port| parse_relay_port_name(&port.name).is_none());
    }
    Ok(Service {
        key: key.clone(),
        uid: wire.metadata.uid,
        service_type,
        ports: ports(own_ports),
        asks_for_capture: is_true(wire.metadata.annotations.capture),
        asks_for_relay: is_true(wire.metadata.annotations.relay),
        relay_ports,
    })
}

fn slice(key: &Key, wire: EndpointSlice, relay_objects: RelayObjects) -> Result<Option<Slice>, String> {
    let is_omitted = relay_objects == RelayObjects::Omit && wire.metadata.labels.managed_by == RELAY_SLICE_MANAGER;
    let Some(service) = wire.metadata.labels.service_name.filter(|_| wire.address_type != "FQDN" && !is_omitted) else {
        return Ok(None);
    };
    let mut endpoints = Vec::with_capacity(wire.endpoints.len());
    for endpoint in wire.endpoints {
        // Only the first address has a meaning.
        let Some(address) = endpoint.addresses.first() else { continue };
        let TargetRef { uid, name } = endpoint.target_ref;
        endpoints.push(Endpoint {
            ip: ip("endpoints.addresses", address)?,
            readiness: endpoint.conditions.readiness(),
            pod: PodId::of(&uid.unwrap_or_else(|| format!("{}/{}", key.namespace(), name.unwrap_or_default()))),
            node: endpoint.node_name.as_deref().map(Key::of_node),
            hostname: endpoint.hostname.filter(|name| is_label(name)),
        });
    }
    let service = Key::namespaced(key.namespace(), &service);
    Ok(Some(Slice { service, ports: ports(wire.ports), endpoints: endpoints.into() }))
}

fn node(key: &Key, wire: WireNode) -> Node {
    let mut addresses = wire.status.addresses;
    addresses.sort_by_key(|address| address.r#type != "InternalIP");
    let (mut ips, mut host_names) = (Vec::new(), Vec::new());
    for NodeAddress { address, .. } in addresses {
        match address.parse::<IpAddr>() {
            Ok(ip) => ips.push(ip.to_canonical()),
            Err(_) => host_names.push(normalize_host(&address).into()),
        }
    }
    Node {
        name: key.clone(),
        uid: wire.metadata.uid,
        ips: ips.into(),
        host_names: host_names.into(),
        kubelet_port: NonZeroU16::new(wire.status.daemon_endpoints.kubelet_endpoint.port)
            .map_or(KUBELET_PORT, u16::from),
    }
}

fn ports(wire: Vec<WirePort>) -> Box<[Port]> {
    let port = |port: WirePort| Some(Port { number: port.port?, name: port.name, protocol: port.protocol });
    wire.into_iter().filter_map(port).collect()
}

fn ip(field: &str, text: &str) -> Result<IpAddr, String> {
    text.parse().map(|ip: IpAddr| ip.to_canonical()).map_err(|_| format!("{field}: {text:?} is not an IP address"))
}

#[derive(Deserialize)]
struct Shell<Spec> {
    metadata: Metadata,
    spec: Spec,
}

lenient! {
    struct Metadata {
        uid: Option<Box<str>>,
        labels: Labels,
        annotations: Annotations,
    }
    struct Labels {
        #[serde(rename = "kubernetes.io/service-name")]
        service_name: Option<String>,
        #[serde(rename = "endpointslice.kubernetes.io/managed-by")]
        managed_by: Value,
    }
    struct Annotations {
        #[serde(rename = "hookway.dev/capture")]
        capture: Value,
        #[serde(rename = "hookway.dev/relay")]
        relay: Value,
    }
    struct ServiceSpec {
        r#type: Option<String>,
        #[serde(rename = "clusterIP")]
        cluster_ip: Option<String>,
        #[serde(rename = "clusterIPs")]
        cluster_ips: Vec<String>,
        external_name: Option<String>,
        ports: Vec<WirePort>,
    }
    struct WirePort {
        name: Box<str>,
        port: Option<u16>,
        protocol: Protocol,
    }
    struct EndpointSlice {
        metadata: Metadata,
        address_type: String,
        ports: Vec<WirePort>,
        endpoints: Vec<WireEndpoint>,
    }
    struct WireEndpoint {
        addresses: Vec<String>,
        conditions: Conditions,
        hostname: Option<Box<str>>,
        node_name: Option<String>,
        target_ref: TargetRef,
    }
    struct Conditions {
        ready: Option<bool>,
        serving: Option<bool>,
        terminating: Option<bool>,
    }
    struct TargetRef {
        uid: Option<String>,
        name: Option<String>,
    }
    struct WireNode {
        metadata: Metadata,
        status: NodeStatus,
    }
    struct NodeStatus {
        addresses: Vec<NodeAddress>,
        daemon_endpoints: DaemonEndpoints,
    }
    struct NodeAddress {
        r#type: String,
        address: String,
    }
    struct DaemonEndpoints {
        kubelet_endpoint: KubeletEndpoint,
    }
    struct KubeletEndpoint {
        #[serde(rename = "Port", alias = "port")]
        port: u16,
    }
    struct WebhookConfiguration {
        webhooks: Vec<WebhookFields>,
    }
}

impl Conditions {
    fn readiness(&self) -> Readiness {
        match (self.ready.unwrap_or(true), self.terminating.unwrap_or(false), self.serving.unwrap_or(true)) {
            (true, _, _) => Readiness::Ready,
            (false, false, _) => Readiness::NotReady,
            (false, true, true) => Readiness::Draining,
            (false, true, false) => Readiness::Stopping,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read_value(kind: Kind, mut object: Value) -> Result<Option<Object>, String> {
        if object.get("metadata").is_none() {
            object["metadata"] = json!({});
        }
        Decoder::default().decode(kind, &kind.key(Some("demo"), "hook"), &object.to_string())
    }

    fn calls(kind: Kind, object: Value) -> Vec<String> {
        match read_value(kind, object).unwrap() {
            Some(Object::Caller(caller)) => caller.calls.iter().map(|c| format!("{}:{}", c.service, c.port)).collect(),
            _ => Vec::new(),
        }
    }

    #[test]
    fn every_way_to_call_a_service_is_found() {
        let webhooks = json!({"webhooks": [
            {"clientConfig": {"service": {"namespace": "a", "name": "plain"}}},
            {"clientConfig": {"url": "https://By-Url.b.svc.cluster.local.:8443/check"}},
            {"clientConfig": {"url": "https://hooks.example.com"}},
        ]});
        assert_eq!(calls(Kind::MutatingWebhookConfiguration, webhooks), ["a/plain:443", "b/by-url:8443"]);

        let service = json!({"service": {"namespace": "a", "name": "s", "port": 7}});
        let crd = json!({"spec": {"conversion": {"webhook": {"clientConfig": service}}}});
        assert_eq!(calls(Kind::CustomResourceDefinition, crd), ["a/s:7"]);
        assert_eq!(calls(Kind::ApiService, json!({"spec": service})), ["a/s:7"]);
        assert_eq!(read_value(Kind::ApiService, json!({"spec": {"service": null}})), Ok(None));
    }

    #[test]
    fn a_url_outside_the_cluster_domain_is_not_a_call_to_a_service() {
        for url in ["https://policy.prod.svc.corp.example/", "https://policy.prod.svc.clusterset.local/"] {
            let webhooks = json!({"webhooks": [{"clientConfig": {"url": url}}]});
            assert_eq!(calls(Kind::ValidatingWebhookConfiguration, webhooks), [""; 0], "{url}");
        }
    }

    #[test]
    fn a_url_in_a_custom_cluster_domain_is_a_call_to_a_service() {
        let decoder = Decoder::new(&"corp.example".parse().unwrap());
        let webhooks = json!({"webhooks": [{"clientConfig": {"url": "https://policy.prod.svc.corp.example/"}}]});
        let decoded = decoder.decode(Kind::ValidatingWebhookConfiguration, &Key::global("a"), &webhooks.to_string());
        let calls = [Call { service: Key::new("prod/policy"), port: 443 }].into();
        assert_eq!(decoded, Ok(Some(Object::Caller(Arc::new(Caller { calls })))));
    }

    #[test]
    fn services_have_three_types() {
        let type_of = |spec: Value| match read_value(Kind::Service, json!({"spec": spec})) {
            Ok(Some(Object::Service(service))) => format!("{:?}", service.service_type),
            other => panic!("{other:?}"),
        };
        let dual = json!({"clusterIP": "fd00::1", "clusterIPs": ["fd00::1", "10.96.0.1"], "ports": null});
        assert_eq!(type_of(dual), "ClusterIp([fd00::1, 10.96.0.1])");
        assert_eq!(type_of(json!({"clusterIP": "None"})), "Headless");
        assert_eq!(type_of(json!({"type": "ExternalName", "externalName": "A.test."})), r#"ExternalName("a.test")"#);
    }

    #[test]
    fn slices_without_a_service_or_with_names_are_left_out() {
        let labelled = json!({"labels": {"kubernetes.io/service-name": "hook"}});
        let names = json!({"metadata": labelled, "addressType": "FQDN", "endpoints": [{"addresses": ["a.test"]}]});
        assert_eq!(read_value(Kind::EndpointSlice, names), Ok(None));
        assert_eq!(read_value(Kind::EndpointSlice, json!({"addressType": "IPv4", "endpoints": null})), Ok(None));
    }

    #[test]
    fn a_bad_field_is_named() {
        let error = read_value(Kind::Service, json!({"spec": {"ports": [{"port": 70000}]}})).unwrap_err();
        assert_eq!(error, "spec.ports[0].port: invalid value: integer `70000`, expected u16");
    }
}
