//! The fields of Kubernetes objects that Hookway uses, and no others.

use std::borrow::Borrow;
use std::collections::HashSet;
use std::fmt;
use std::hash::Hasher;
use std::net::IpAddr;
use std::sync::{Arc, LazyLock, Mutex};

use kube::api::{ApiResource, GroupVersionKind};
use serde::{Deserialize, Deserializer, Serialize};

/// `namespace/name`, or the bare name of an object that has no namespace.
#[derive(Clone, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Key(Arc<str>);

impl Key {
    /// Wraps text that is already a whole key, such as `default/kubernetes`.
    pub fn new(key: &str) -> Self {
        Self(key.into())
    }

    /// The key of an object in a namespace.
    pub fn namespaced(namespace: &str, name: &str) -> Self {
        Self(format!("{namespace}/{name}").into())
    }

    /// The key of a cluster-scoped object, such as a Node.
    pub fn global(name: &str) -> Self {
        Self(name.into())
    }

    /// A node's name, in memory that the endpoints on that node share.
    pub(crate) fn of_node(name: &str) -> Self {
        static SEEN: LazyLock<Mutex<HashSet<Key>>> = LazyLock::new(Mutex::default);
        let mut seen = hookway_base::lock(&SEEN);
        seen.get(name).cloned().unwrap_or_else(|| {
            if seen.len() >= MAX_SHARED_NAMES {
                seen.clear();
            }
            let key = Self::global(name);
            seen.insert(key.clone());
            key
        })
    }

    pub fn namespace(&self) -> &str {
        self.0.split_once('/').map_or("", |(namespace, _)| namespace)
    }

    pub fn name(&self) -> &str {
        self.0.split_once('/').map_or(&self.0, |(_, name)| name)
    }

    /// The DNS name `name.namespace.svc` of the Service with this key. The API server sends it as the SNI, and
    /// expects the Service's certificate to have it as a SAN.
    pub fn service_dns_name(&self) -> String {
        format!("{}.{}.svc", self.name(), self.namespace())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for Key {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The kinds of object that a snapshot is made from.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
pub enum Kind {
    Service,
    EndpointSlice,
    Node,
    ValidatingWebhookConfiguration,
    MutatingWebhookConfiguration,
    CustomResourceDefinition,
    ApiService,
}

impl Kind {
    pub const ALL: [Self; 7] = [
        Self::Service,
        Self::EndpointSlice,
        Self::Node,
        Self::ValidatingWebhookConfiguration,
        Self::MutatingWebhookConfiguration,
        Self::CustomResourceDefinition,
        Self::ApiService,
    ];

    /// The kinds that say where a Service leads.
    pub const SERVICES: [Self; 2] = [Self::Service, Self::EndpointSlice];

    /// The kinds that make the API server call Services.
    pub const CALLERS: [Self; 4] = [
        Self::ValidatingWebhookConfiguration,
        Self::MutatingWebhookConfiguration,
        Self::CustomResourceDefinition,
        Self::ApiService,
    ];

    pub fn api_resource(self) -> ApiResource {
        let (group, name, plural) = self.api_names();
        ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, "v1", name), plural)
    }

    /// The API group, the kind and the resource, as the API server spells them.
    pub(crate) fn api_names(self) -> (&'static str, &'static str, &'static str) {
        const ADMISSION: &str = "admissionregistration.k8s.io";
        match self {
            Self::Service => ("", "Service", "services"),
            Self::EndpointSlice => ("discovery.k8s.io", "EndpointSlice", "endpointslices"),
            Self::Node => ("", "Node", "nodes"),
            Self::ValidatingWebhookConfiguration => {
                (ADMISSION, "ValidatingWebhookConfiguration", "validatingwebhookconfigurations")
            }
            Self::MutatingWebhookConfiguration => {
                (ADMISSION, "MutatingWebhookConfiguration", "mutatingwebhookconfigurations")
            }
            Self::CustomResourceDefinition => {
                ("apiextensions.k8s.io", "CustomResourceDefinition", "customresourcedefinitions")
            }
            Self::ApiService => ("apiregistration.k8s.io", "APIService", "apiservices"),
        }
    }

    pub(crate) fn key(self, namespace: Option<&str>, name: &str) -> Key {
        match self {
            Self::Service | Self::EndpointSlice => Key::namespaced(namespace.unwrap_or("default"), name),
            _ => Key::global(name),
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.api_names().1)
    }
}

#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub struct Service {
    pub key: Key,
    pub uid: Option<Box<str>>,
    pub service_type: ServiceType,
    pub ports: Box<[Port]>,
    /// Annotated `hookway.dev/capture: "true"`.
    pub asks_for_capture: bool,
    /// Annotated `hookway.dev/relay: "true"`.
    #[serde(default)]
    pub asks_for_relay: bool,
    /// Each port that the relay's controller has added, and the one that it stands for. They are not among `ports`.
    #[serde(default)]
    pub relay_ports: Box<[(u16, u16)]>,
}

impl Service {
    /// The port that a call to `number` is meant for.
    pub fn original_port(&self, number: u16) -> u16 {
        self.relay_ports.iter().find(|(added, _)| *added == number).map_or(number, |(_, original)| *original)
    }

    /// The primary family's address comes first.
    pub fn cluster_ips(&self) -> &[IpAddr] {
        match &self.service_type {
            ServiceType::ClusterIp(addresses) => addresses,
            ServiceType::Headless | ServiceType::ExternalName(_) => &[],
        }
    }

    pub fn tcp_ports(&self) -> impl Iterator<Item = &Port> {
        self.ports.iter().filter(|port| port.protocol == Protocol::Tcp)
    }
}

#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub enum ServiceType {
    /// Also NodePort and LoadBalancer. Empty only for a manifest that was never given an address.
    ClusterIp(Box<[IpAddr]>),
    Headless,
    /// A host name in lower case, with no final dot.
    ExternalName(Box<str>),
}

/// A port of a Service or of a slice. The two are joined by name, which is empty for an only port.
#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub struct Port {
    pub name: Box<str>,
    pub number: u16,
    pub protocol: Protocol,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    #[default]
    Tcp,
    Udp,
    Sctp,
}

/// An EndpointSlice that belongs to a Service.
#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub struct Slice {
    pub service: Key,
    pub ports: Box<[Port]>,
    pub endpoints: Box<[Endpoint]>,
}

impl Slice {
    pub fn tcp_ports(&self) -> impl Iterator<Item = &Port> {
        self.ports.iter().filter(|port| port.protocol == Protocol::Tcp)
    }
}

#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub struct Endpoint {
    pub ip: IpAddr,
    pub readiness: Readiness,
    pub pod: PodId,
    #[serde(default, deserialize_with = "shared_node")]
    pub node: Option<Key>,
    pub hostname: Option<Box<str>>,
}

fn shared_node<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Key>, D::Error> {
    Ok(Option::<String>::deserialize(deserializer)?.as_deref().map(Key::of_node))
}

/// An endpoint's three conditions as one value, the most usable first.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub enum Readiness {
    Ready,
    /// Terminating but still serving: used when nothing is ready.
    Draining,
    NotReady,
    /// Terminating and no longer serving.
    Stopping,
}

impl Readiness {
    pub fn is_terminating(self) -> bool {
        matches!(self, Self::Draining | Self::Stopping)
    }
}

/// Tells apart the pods that hold one address in turn.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub struct PodId(u64);

impl PodId {
    /// FNV gives the same value in every build, which the cache on disk relies on.
    pub(crate) fn of(identity: &str) -> Self {
        let mut hasher = fnv::FnvHasher::default();
        hasher.write(identity.as_bytes());
        Self(hasher.finish())
    }
}

#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub struct Node {
    pub name: Key,
    pub uid: Option<Box<str>>,
    /// Internal addresses come first.
    pub ips: Box<[IpAddr]>,
    /// Host names in lower case.
    pub host_names: Box<[Box<str>]>,
    pub kubelet_port: u16,
}

/// An object that makes the API server call Services: a webhook configuration, a CRD or an APIService.
#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub struct Caller {
    pub calls: Box<[Call]>,
}

#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub struct Call {
    pub service: Key,
    pub port: u16,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) enum Object {
    Service(Arc<Service>),
    Slice(Arc<Slice>),
    Node(Arc<Node>),
    Caller(Arc<Caller>),
}

/// Twice the nodes of the largest cluster. Past it, the names of nodes that have gone are forgotten with the rest.
const MAX_SHARED_NAMES: usize = 10_000;
