//! Decoding the JSON of Kubernetes objects into the snapshot's model.
//!
//! Watches and manifests are both decoded here, so the same object has the same effect from either source.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::callers::DestinationFields;
use crate::lenient::lenient;
use crate::model::{
    Call, Caller, Endpoint, Key, Kind, Node, Object, PodId, Port, Protocol, Readiness, Service, ServiceType, Slice,
    StoredCaller, StoredService, StoredSlice,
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
            Kind::Service => Some(Object::Service(decode_service(key, parse(json)?, self.relay_objects)?)),
            Kind::EndpointSlice => decode_slice(key, parse(json)?, self.relay_objects)?.map(Object::Slice),
            Kind::Node => Some(Object::Node(Arc::new(decode_node(key, parse(json)?)))),
            Kind::ValidatingWebhookConfiguration | Kind::MutatingWebhookConfiguration => {
                let configuration: WebhookConfiguration = parse(json)?;
                self.caller(kind, configuration.webhooks.into_iter().map(|webhook| webhook.client_config))
            }
            Kind::CustomResourceDefinition => {
                self.caller(kind, [parse::<WithSpec<CrdSpec>>(json)?.spec.conversion.webhook.client_config])
            }
            Kind::ApiService => self.caller(kind, [parse::<WithSpec<DestinationFields>>(json)?.spec]),
        })
    }

    /// The object that calls those of `destinations` that are Services, or `None` if none of them is.
    fn caller(&self, kind: Kind, destinations: impl IntoIterator<Item = DestinationFields>) -> Option<Object> {
        let verified: Arc<[_]> =
            destinations.into_iter().filter_map(|fields| fields.call(&self.domain, kind == Kind::ApiService)).collect();
        if verified.is_empty() {
            return None;
        }
        let calls = verified.iter().map(|call| Call { service: call.service.clone(), port: call.port }).collect();
        Some(Object::Caller(StoredCaller { caller: Arc::new(Caller { calls }), verified }))
    }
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

/// Deserializes `json`. An error names the path of the field that is wrong.
fn parse<T: DeserializeOwned>(json: &str) -> Result<T, String> {
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(json)).map_err(|error| {
        // serde_json appends a line and a column. Drop them, because they are in JSON that the user never saw.
        let message = error.inner().to_string();
        let position = format!(" at line {} column {}", error.inner().line(), error.inner().column());
        format!("{}: {}", error.path(), message.strip_suffix(&position).unwrap_or(&message))
    })
}

fn decode_service(
    key: &Key,
    fields: WithSpec<ServiceSpec>,
    relay_objects: RelayObjects,
) -> Result<StoredService, String> {
    if !is_label(key.name()) || !is_label(key.namespace()) {
        return Err("metadata: a name or namespace must be up to 63 lower-case letters, digits and hyphens".into());
    }
    let WithSpec { metadata, spec } = fields;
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
        let ips = addresses.iter().map(|address| parse_ip("spec.clusterIP", address));
        ServiceType::ClusterIp(ips.collect::<Result<_, _>>()?)
    };

    let relay_ports = spec.ports.iter().filter_map(|port| port.port.zip(parse_relay_port_name(&port.name))).collect();
    let mut ports = spec.ports;
    if relay_objects == RelayObjects::Omit {
        ports.retain(|port| parse_relay_port_name(&port.name).is_none());
    }
    // In a manifest, an annotation's `true` may lack its quotes.
    let is_true = |value: Value| value == "true" || value == true;
    let shield = is_true(metadata.annotations.shield).then(|| Arc::new(decode_selector(spec.selector)));
    let service = Arc::new(Service {
        key: key.clone(),
        uid: metadata.uid,
        service_type,
        ports: decode_ports(ports),
        asks_for_capture: is_true(metadata.annotations.capture),
        asks_for_relay: is_true(metadata.annotations.relay),
        relay_ports,
    });
    Ok(StoredService { service, asks_to_fail_fast: is_true(metadata.annotations.fail_fast), shield })
}

/// Reads a selector. One that is malformed counts as empty, because routing does not need it.
fn decode_selector(selector: Value) -> BTreeMap<String, String> {
    serde_json::from_value(selector).unwrap_or_default()
}

/// Returns `None` for a slice that has no Service, that lists DNS names, or that is the relay's and is to be omitted.
fn decode_slice(key: &Key, fields: SliceFields, relay_objects: RelayObjects) -> Result<Option<StoredSlice>, String> {
    let labels = fields.metadata.labels;
    let Some(service_name) = labels.service_name else { return Ok(None) };
    let is_omitted = relay_objects == RelayObjects::Omit && labels.managed_by == RELAY_SLICE_MANAGER;
    if is_omitted || fields.address_type == "FQDN" {
        return Ok(None);
    }
    let mut endpoints = Vec::with_capacity(fields.endpoints.len());
    let mut pod_names = Vec::with_capacity(fields.endpoints.len());
    for endpoint in fields.endpoints {
        // Kubernetes defines no meaning for any address after the first.
        let Some(address) = endpoint.addresses.first() else { continue };
        let TargetRef { uid, name } = endpoint.target_ref;
        let name = name.unwrap_or_default();
        let pod_identity = uid.unwrap_or_else(|| format!("{}/{name}", key.namespace()));
        pod_names.push(name);
        endpoints.push(Endpoint {
            ip: parse_ip("endpoints.addresses", address)?,
            readiness: endpoint.conditions.readiness(),
            pod: PodId::of(&pod_identity),
            node: endpoint.node_name.as_deref().map(Key::interned_node),
            hostname: endpoint.hostname.filter(|name| is_label(name)),
        });
    }
    let service = Key::namespaced(key.namespace(), &service_name);
    let slice = Slice { service, ports: decode_ports(fields.ports), endpoints: endpoints.into() };
    Ok(Some(StoredSlice::new(slice, &pod_names)))
}

fn decode_node(key: &Key, fields: NodeFields) -> Node {
    let mut addresses = fields.status.addresses;
    addresses.sort_by_key(|address| address.r#type != "InternalIP");
    let mut ips = Vec::new();
    let mut host_names = Vec::new();
    for NodeAddress { address, .. } in addresses {
        match address.parse::<IpAddr>() {
            Ok(ip) => ips.push(ip.to_canonical()),
            Err(_) => host_names.push(normalize_host(&address).into()),
        }
    }
    let kubelet_port = match fields.status.daemon_endpoints.kubelet_endpoint.port {
        0 => KUBELET_PORT,
        port => port,
    };
    Node { name: key.clone(), uid: fields.metadata.uid, ips: ips.into(), host_names: host_names.into(), kubelet_port }
}

/// Leaves out the ports that have no number, which an EndpointSlice may have.
fn decode_ports(ports: Vec<PortFields>) -> Box<[Port]> {
    let decode = |port: PortFields| Some(Port { number: port.port?, name: port.name, protocol: port.protocol });
    ports.into_iter().filter_map(decode).collect()
}

/// Parses the address in `field`. An IPv4-mapped IPv6 address becomes IPv4, so that each address has one form.
fn parse_ip(field: &str, text: &str) -> Result<IpAddr, String> {
    match text.parse::<IpAddr>() {
        Ok(ip) => Ok(ip.to_canonical()),
        Err(_) => Err(format!("{field}: {text:?} is not an IP address")),
    }
}

/// An object that must have both `metadata` and a `spec`.
#[derive(Deserialize)]
struct WithSpec<Spec> {
    metadata: MetadataFields,
    spec: Spec,
}

// The parts of the Kubernetes types that are read. serde needs each key as a literal, so `well_known` is not used.
lenient! {
    struct MetadataFields {
        uid: Option<Box<str>>,
        labels: SliceLabels,
        annotations: ServiceAnnotations,
    }

    struct SliceLabels {
        #[serde(rename = "kubernetes.io/service-name")]
        service_name: Option<String>,
        #[serde(rename = "endpointslice.kubernetes.io/managed-by")]
        managed_by: Value,
    }

    struct ServiceAnnotations {
        #[serde(rename = "hookway.dev/capture")]
        capture: Value,
        #[serde(rename = "hookway.dev/relay")]
        relay: Value,
        #[serde(rename = "hookway.dev/fail-fast")]
        fail_fast: Value,
        #[serde(rename = "hookway.dev/shield")]
        shield: Value,
    }

    struct ServiceSpec {
        r#type: Option<String>,
        #[serde(rename = "clusterIP")]
        cluster_ip: Option<String>,
        #[serde(rename = "clusterIPs")]
        cluster_ips: Vec<String>,
        external_name: Option<String>,
        selector: Value,
        ports: Vec<PortFields>,
    }

    struct PortFields {
        name: Box<str>,
        port: Option<u16>,
        protocol: Protocol,
    }

    struct SliceFields {
        metadata: MetadataFields,
        address_type: String,
        ports: Vec<PortFields>,
        endpoints: Vec<EndpointFields>,
    }

    struct EndpointFields {
        addresses: Vec<String>,
        conditions: EndpointConditions,
        hostname: Option<Box<str>>,
        node_name: Option<String>,
        target_ref: TargetRef,
    }

    struct EndpointConditions {
        ready: Option<bool>,
        serving: Option<bool>,
        terminating: Option<bool>,
    }

    struct TargetRef {
        uid: Option<String>,
        name: Option<String>,
    }

    struct NodeFields {
        metadata: MetadataFields,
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
        /// Kubernetes spells this one key with a capital letter.
        #[serde(rename = "Port", alias = "port")]
        port: u16,
    }

    struct WebhookConfiguration {
        webhooks: Vec<WebhookFields>,
    }

    struct CrdSpec {
        conversion: CrdConversion,
    }

    struct CrdConversion {
        webhook: WebhookFields,
    }

    /// Only the `clientConfig` is read, so a mistake in another field of a manifest cannot lose the call.
    struct WebhookFields {
        client_config: DestinationFields,
    }
}

impl EndpointConditions {
    /// Combines the conditions. A missing one has the default that the EndpointSlice API specifies.
    fn readiness(&self) -> Readiness {
        if self.ready.unwrap_or(true) {
            Readiness::Ready
        } else if !self.terminating.unwrap_or(false) {
            Readiness::NotReady
        } else if self.serving.unwrap_or(true) {
            Readiness::Draining
        } else {
            Readiness::Stopping
        }
    }
}

#[cfg(test)]
mod tests;
