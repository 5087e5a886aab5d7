//! The objects in a snapshot, each reduced to the fields that Hookway uses.
//!
//! The disk cache stores these types as JSON, so their serialized form must not change.

use std::borrow::Borrow;
use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::hash::Hasher;
use std::net::IpAddr;
use std::sync::{Arc, LazyLock, Mutex};

use kube::api::{ApiResource, GroupVersionKind};
use serde::{Deserialize, Deserializer, Serialize};

use crate::callers::VerifiedCall;

/// The key of an object: `namespace/name`, or only the name if the object is cluster-scoped. Clones share their text.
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

    /// The object's namespace, which is empty if the object is cluster-scoped.
    pub fn namespace(&self) -> &str {
        self.0.split_once('/').map_or("", |(namespace, _)| namespace)
    }

    /// The object's name, without its namespace.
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

    /// The interned key of a Node, so that all the endpoints on that Node share one allocation for its name.
    pub(crate) fn interned_node(name: &str) -> Self {
        static INTERNED: LazyLock<Mutex<HashSet<Key>>> = LazyLock::new(Mutex::default);
        let mut interned = hookway_base::lock(&INTERNED);
        if let Some(key) = interned.get(name) {
            return key.clone();
        }
        if interned.len() >= MAX_INTERNED_NODES {
            interned.clear();
        }
        let key = Self::global(name);
        interned.insert(key.clone());
        key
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

    /// The kinds that are needed to resolve a Service to its endpoints.
    pub const SERVICES: [Self; 2] = [Self::Service, Self::EndpointSlice];

    /// The kinds that make the API server call Services.
    pub const CALLERS: [Self; 4] = [
        Self::ValidatingWebhookConfiguration,
        Self::MutatingWebhookConfiguration,
        Self::CustomResourceDefinition,
        Self::ApiService,
    ];

    /// The description of this kind that kube's dynamic API takes.
    pub fn api_resource(self) -> ApiResource {
        let ApiNames { group, kind, plural } = self.api_names();
        ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, "v1", kind), plural)
    }

    /// The API group, the kind and the resource, as the API server spells them.
    pub(crate) fn api_names(self) -> ApiNames {
        const ADMISSION: &str = "admissionregistration.k8s.io";
        let (group, kind, plural) = match self {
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
        };
        ApiNames { group, kind, plural }
    }

    /// The key of an object of this kind. As with kubectl, a namespaced object with no namespace is in `default`.
    pub(crate) fn key(self, namespace: Option<&str>, name: &str) -> Key {
        match self {
            Self::Service | Self::EndpointSlice => Key::namespaced(namespace.unwrap_or("default"), name),
            _ => Key::global(name),
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.api_names().kind)
    }
}

/// A Kubernetes Service.
#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub struct Service {
    pub key: Key,
    /// The UID, which a Service from a manifest may lack.
    pub uid: Option<Box<str>>,
    pub service_type: ServiceType,
    /// The Service's own ports. Only [`snapshot_with_relays`](crate::snapshot_with_relays) includes the relay's.
    pub ports: Box<[Port]>,
    /// Whether the Service is annotated `hookway.dev/capture: "true"`.
    pub asks_for_capture: bool,
    /// Whether the Service is annotated `hookway.dev/relay: "true"`.
    #[serde(default)]
    pub asks_for_relay: bool,
    /// The ports that the relay's controller has added, as pairs of the added port and the original port.
    #[serde(default)]
    pub relay_ports: Box<[(u16, u16)]>,
}

impl Service {
    /// The original port if the relay has added the port `number` in its place, and otherwise `number` itself.
    pub fn original_port(&self, number: u16) -> u16 {
        self.relay_ports.iter().find(|(added, _)| *added == number).map_or(number, |(_, original)| *original)
    }

    /// The Service's ClusterIPs, with that of the primary IP family first.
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

/// What a Service's name resolves to.
#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub enum ServiceType {
    /// A Service with ClusterIPs, which includes the types NodePort and LoadBalancer. The list is empty only for a
    /// manifest that gives no address.
    ClusterIp(Box<[IpAddr]>),
    /// A Service with `clusterIP: None`, whose name resolves to its endpoints.
    Headless,
    /// An alias for a host name, which is kept in lower case and with no final dot.
    ExternalName(Box<str>),
}

/// A port of a Service or of an EndpointSlice.
#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub struct Port {
    /// The name by which a Service's port is matched to its slices' ports. It may be empty if there is only one port.
    pub name: Box<str>,
    pub number: u16,
    pub protocol: Protocol,
}

/// The transport protocol of a [`Port`].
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
    /// The ports on which the endpoints listen, which are the Service's resolved `targetPort`s.
    pub ports: Box<[Port]>,
    pub endpoints: Box<[Endpoint]>,
}

impl Slice {
    pub fn tcp_ports(&self) -> impl Iterator<Item = &Port> {
        self.ports.iter().filter(|port| port.protocol == Protocol::Tcp)
    }
}

/// One address in an EndpointSlice, which is usually that of a pod.
#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub struct Endpoint {
    pub ip: IpAddr,
    pub readiness: Readiness,
    pub pod: PodId,
    /// The Node that the endpoint is on.
    #[serde(default, deserialize_with = "deserialize_interned_node")]
    pub node: Option<Key>,
    /// The label under which DNS publishes the endpoint in a headless Service.
    pub hostname: Option<Box<str>>,
}

/// An endpoint's `ready`, `serving` and `terminating` conditions as one value. The most usable state sorts first.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub enum Readiness {
    Ready,
    /// The endpoint is terminating but still serving. It is used only when no endpoint is ready.
    Draining,
    /// The endpoint is neither ready nor terminating, as when its pod is starting.
    NotReady,
    /// The endpoint is terminating and no longer serving.
    Stopping,
}

impl Readiness {
    /// Whether the endpoint's pod is being deleted.
    pub fn is_terminating(self) -> bool {
        matches!(self, Self::Draining | Self::Stopping)
    }
}

/// A hash of a pod's identity. It tells a pod from a later one that is given the same IP address.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub struct PodId(u64);

impl PodId {
    /// Hashes a pod's UID or name. The hash is FNV, because the disk cache needs the same value from every build.
    pub(crate) fn of(identity: &str) -> Self {
        let mut hasher = fnv::FnvHasher::default();
        hasher.write(identity.as_bytes());
        Self(hasher.finish())
    }
}

/// A Kubernetes Node.
#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub struct Node {
    pub name: Key,
    pub uid: Option<Box<str>>,
    /// The Node's IP addresses, with the internal ones first.
    pub ips: Box<[IpAddr]>,
    /// The Node's addresses that are host names, in lower case.
    pub host_names: Box<[Box<str>]>,
    pub kubelet_port: u16,
}

/// The calls to Services that one webhook configuration, CRD or APIService makes the API server perform.
///
/// This is all that routing needs of a [`CallerObject`](crate::callers::CallerObject).
#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub struct Caller {
    pub calls: Box<[Call]>,
}

/// A Service port that the API server calls.
#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub struct Call {
    pub service: Key,
    pub port: u16,
}

/// An object of any [`Kind`], as a snapshot stores it.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) enum Object {
    Service(StoredService),
    Slice(StoredSlice),
    Node(Arc<Node>),
    Caller(StoredCaller),
}

/// A [`Service`], with the annotations that the released struct has no field for.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct StoredService {
    #[serde(flatten)]
    pub(crate) service: Arc<Service>,
    /// Whether the Service is annotated `hookway.dev/fail-fast: "true"`.
    #[serde(default)]
    pub(crate) asks_to_fail_fast: bool,
    /// The Service's selector, if it is annotated `hookway.dev/shield: "true"`. The disk cache does not hold it.
    #[serde(skip)]
    pub(crate) shield: Option<Arc<BTreeMap<String, String>>>,
}

/// A [`Slice`], with the names of its pods. The disk cache holds only the former.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(transparent)]
pub(crate) struct StoredSlice {
    pub(crate) slice: Arc<Slice>,
    #[serde(skip)]
    pub(crate) pod_names: Option<Arc<PodNames>>,
}

/// The names of the pods in one slice. They share one allocation, because a cluster can have 150,000 of them.
#[derive(Debug, PartialEq)]
pub(crate) struct PodNames {
    slice: Arc<Slice>,
    /// One line for each endpoint of the slice. It is empty for an endpoint that names no pod.
    lines: Box<str>,
}

impl StoredSlice {
    /// Stores `slice` with `pod_names`, which has one entry for each of its endpoints.
    pub(crate) fn new(slice: Slice, pod_names: &[String]) -> Self {
        let slice = Arc::new(slice);
        let lines = pod_names.iter().map(|name| name.lines().next().unwrap_or_default()).collect::<Vec<_>>().join("\n");
        Self { pod_names: Some(Arc::new(PodNames { slice: slice.clone(), lines: lines.into() })), slice }
    }
}

impl PodNames {
    /// The name of `pod`, if the slice lists it at `ip`.
    pub(crate) fn get(&self, pod: PodId, ip: IpAddr) -> Option<&str> {
        let index = self.slice.endpoints.iter().position(|endpoint| endpoint.pod == pod && endpoint.ip == ip)?;
        self.lines.lines().nth(index).filter(|name| !name.is_empty())
    }
}

/// A [`Caller`], with how the API server verifies each of its calls. The disk cache holds only the former.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(transparent)]
pub(crate) struct StoredCaller {
    pub(crate) caller: Arc<Caller>,
    #[serde(skip)]
    pub(crate) verified: Arc<[VerifiedCall]>,
}

/// The names of a [`Kind`] in the Kubernetes API.
pub(crate) struct ApiNames {
    /// The API group, which is empty for the core group.
    pub(crate) group: &'static str,
    pub(crate) kind: &'static str,
    /// The resource's name in URLs and in RBAC rules.
    pub(crate) plural: &'static str,
}

fn deserialize_interned_node<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Key>, D::Error> {
    Ok(Option::<String>::deserialize(deserializer)?.as_deref().map(Key::interned_node))
}

/// How many Node names are interned before the set is cleared, so that the names of deleted Nodes do not accumulate.
/// It is twice the number of Nodes in the largest cluster that Kubernetes supports.
const MAX_INTERNED_NODES: usize = 10_000;
