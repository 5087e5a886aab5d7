//! The requests that fill the inventory. Those that do not depend on each other run concurrently.

use std::collections::BTreeSet;
use std::sync::Mutex;

use futures_util::{StreamExt, stream};
use hookway_base::lock;
use hookway_cluster::api::ApiError;
use hookway_cluster::callers::{CallerObject, CustomResource};
use hookway_cluster::well_known::{
    API_SERVER_LEASE_SELECTOR, AUTHENTICATION_CONFIG_MAP, KUBERNETES_SERVICE, SERVICE_NAME_LABEL, SYSTEM_NAMESPACE,
};
use hookway_cluster::{Key, Kind, Snapshot, is_label, snapshot_with_relays};
use k8s_openapi::api::admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Node, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use k8s_openapi::kube_aggregator::pkg::apis::apiregistration::v1::APIService;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::objects::{PartialConfigMap, PartialNamespace, PartialNode, PodController};
use super::read_workloads::WorkloadSources;
use super::{CaInjector, Inventory};
use crate::api_server::version::ServerVersion;
use crate::source::{ListQuery, ObjectSource};
use crate::webhook::Webhook;

/// Reads the inventory. `hookway_namespace` is where Hookway keeps its Leases.
///
/// This fails only if the webhooks, their Services or their EndpointSlices cannot be read, since no webhook can be
/// examined without those. Other errors go into [`Inventory::failed_reads`].
pub(crate) async fn read_inventory(source: &ObjectSource, hookway_namespace: &str) -> Result<Inventory, ApiError> {
    let reader = InventoryReader { source, failed_reads: Mutex::default() };
    let leases = |namespace| ListQuery::of::<Lease>().in_namespace(namespace);
    let authentication_query = ListQuery::of::<ConfigMap>()
        .in_namespace(SYSTEM_NAMESPACE)
        .with_field_selector(&format!("metadata.name={AUTHENTICATION_CONFIG_MAP}"));
    let (required, nodes, mut namespaces, daemon_sets, api_server_leases, hookway_leases, config_maps) = tokio::join!(
        reader.read_required(),
        reader.list_optional::<PartialNode>(ListQuery::of::<Node>()),
        reader.list_optional::<PartialNamespace>(ListQuery::of::<Namespace>()),
        reader.list_optional::<PodController>(ListQuery::of::<DaemonSet>()),
        reader.list_optional(leases(SYSTEM_NAMESPACE).with_label_selector(API_SERVER_LEASE_SELECTOR)),
        reader.list_optional(leases(hookway_namespace)),
        reader.list_optional::<PartialConfigMap>(authentication_query),
    );
    let RequiredObjects { webhooks, custom_resources, services, slices } = required?;
    namespaces.sort_by(|one, other| one.metadata.name.cmp(&other.metadata.name));
    let snapshot = build_snapshot(&services, &slices, &nodes)?;
    let sources = WorkloadSources { services: &services, slices: &slices, daemon_sets: &daemon_sets };
    let needs_ca_injector = webhooks.iter().any(Webhook::has_injected_ca);
    let read_ca_injector =
        async { if needs_ca_injector { reader.read_ca_injector().await } else { CaInjector::Unknown } };
    let (workloads, ca_injector, server_version) =
        tokio::join!(reader.read_workloads(sources), read_ca_injector, ServerVersion::read(source));
    let authentication = config_maps.into_iter().find(|found| found.metadata.name == AUTHENTICATION_CONFIG_MAP);
    let failed_reads = std::mem::take(&mut *lock(&reader.failed_reads));
    Ok(Inventory {
        server_version,
        webhooks,
        custom_resources,
        snapshot,
        workloads,
        ca_injector,
        is_managed: nodes
            .iter()
            .any(|node| MANAGED_NODE_LABELS.iter().any(|key| node.metadata.labels.contains_key(*key))),
        pod_cidrs: nodes.into_iter().flat_map(|node| node.spec.pod_cidrs).collect(),
        namespaces: namespaces.into_iter().map(|namespace| namespace.metadata).collect(),
        daemon_sets,
        api_server_leases,
        hookway_leases,
        authentication_config: authentication.and_then(|config_map| config_map.data),
        failed_reads,
    })
}

pub(super) struct InventoryReader<'a> {
    pub(super) source: &'a ObjectSource,
    failed_reads: Mutex<Vec<ApiError>>,
}

/// The objects without which no webhook can be examined. Services and slices stay JSON, for the snapshot to decode.
struct RequiredObjects {
    webhooks: Vec<Webhook>,
    custom_resources: Vec<CustomResource>,
    services: Vec<Value>,
    slices: Vec<Value>,
}

impl InventoryReader<'_> {
    async fn read_required(&self) -> Result<RequiredObjects, ApiError> {
        let list_callers = |query| self.source.list::<CallerObject>(query);
        let (mutating, validating, crds, api_services) = tokio::try_join!(
            list_callers(ListQuery::of::<MutatingWebhookConfiguration>()),
            list_callers(ListQuery::of::<ValidatingWebhookConfiguration>()),
            list_callers(ListQuery::of::<CustomResourceDefinition>().with_page_size(CRD_PAGE_SIZE)),
            list_callers(ListQuery::of::<APIService>()),
        )?;
        let custom_resources = crds.iter().filter_map(|crd| crd.custom_resource.clone()).collect();
        let mut webhooks = Vec::new();
        for (kind, objects) in [
            (Kind::MutatingWebhookConfiguration, mutating),
            (Kind::ValidatingWebhookConfiguration, validating),
            (Kind::CustomResourceDefinition, crds),
            (Kind::ApiService, api_services),
        ] {
            webhooks.extend(objects.into_iter().flat_map(|object| Webhook::all_in(kind, object)));
        }

        // A Service reference can hold any text. An invalid name matches no Service, and would break the requests.
        let mut keys: BTreeSet<_> = webhooks.iter().filter_map(Webhook::service).cloned().collect();
        keys.retain(|key| is_label(key.namespace()) && is_label(key.name()));
        keys.insert(Key::new(KUBERNETES_SERVICE));
        let (services, slices) = tokio::join!(self.read_services(&keys), self.read_slices(&keys));
        Ok(RequiredObjects { webhooks, custom_resources, services: services?, slices: slices? })
    }

    async fn read_services(&self, keys: &BTreeSet<Key>) -> Result<Vec<Value>, ApiError> {
        let namespaces: BTreeSet<_> = keys.iter().map(Key::namespace).collect();
        let list_in = |namespace| self.source.list::<Value>(ListQuery::of::<Service>().in_namespace(namespace));
        let mut lists = stream::iter(namespaces).map(list_in).buffered(MAX_CONCURRENT_READS);
        let mut services = Vec::new();
        while let Some(list) = lists.next().await {
            services.extend(list?.into_iter().filter(|service| keys.contains(&service_key(service))));
        }
        Ok(services)
    }

    /// Lists the slices of every Service that has one of these names, in any namespace, which takes only one request.
    async fn read_slices(&self, keys: &BTreeSet<Key>) -> Result<Vec<Value>, ApiError> {
        let names: BTreeSet<_> = keys.iter().map(Key::name).collect();
        let selector = format!("{SERVICE_NAME_LABEL} in ({})", names.into_iter().collect::<Vec<_>>().join(","));
        self.source.list(ListQuery::of::<EndpointSlice>().with_label_selector(&selector)).await
    }

    /// Lists objects that the doctor can do without. An error is recorded, and gives an empty list.
    pub(super) async fn list_optional<T: DeserializeOwned + Send>(&self, query: ListQuery) -> Vec<T> {
        self.source.list(query).await.unwrap_or_else(|error| {
            lock(&self.failed_reads).push(error);
            Vec::new()
        })
    }
}

/// Builds a snapshot that includes the relay's ports and slices, because those are what the API server dials.
fn build_snapshot(services: &[Value], slices: &[Value], nodes: &[PartialNode]) -> Result<Snapshot, ApiError> {
    let node_json = |node: &PartialNode| {
        let status = json!({"addresses": node.status.addresses});
        json!({"metadata": {"name": node.metadata.name}, "status": status})
    };
    let lists = json!([
        {"apiVersion": "v1", "kind": "ServiceList", "items": services},
        {"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSliceList", "items": slices},
        {"apiVersion": "v1", "kind": "NodeList", "items": nodes.iter().map(node_json).collect::<Value>()},
    ]);
    snapshot_with_relays(&lists.to_string()).map_err(|error| ApiError::unreadable("services", &error.to_string()))
}

pub(super) fn service_key(service: &Value) -> Key {
    let metadata = &service["metadata"];
    Key::namespaced(metadata["namespace"].as_str().unwrap_or("default"), metadata["name"].as_str().unwrap_or_default())
}

/// Labels that GKE, EKS and AKS put on their Nodes.
const MANAGED_NODE_LABELS: [&str; 3] =
    ["cloud.google.com/gke-nodepool", "eks.amazonaws.com/nodegroup", "kubernetes.azure.com/cluster"];
/// CRDs are listed in small pages, because with its schemas one CRD can take a megabyte.
const CRD_PAGE_SIZE: u32 = 25;
pub(super) const MAX_CONCURRENT_READS: usize = 16;

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn names_that_resemble_the_relays_ports_are_kept() {
        let reference = json!({"namespace": "hookway-relay-system", "name": "my-hookway-relay-443"});
        let source = ObjectSource::Files(vec![
            json!({"apiVersion": "v1", "kind": "Service", "metadata": reference, "spec": {"clusterIP": "10.96.0.5"}}),
            json!({
                "apiVersion": "admissionregistration.k8s.io/v1",
                "kind": "ValidatingWebhookConfiguration",
                "metadata": {"name": "policy"},
                "webhooks": [{"name": "policy.test", "clientConfig": {"service": reference}}],
            }),
        ]);
        let inventory = read_inventory(&source, "hookway-system").await.unwrap();
        assert!(inventory.snapshot.service("hookway-relay-system/my-hookway-relay-443").is_some());
    }

    const CLUSTER: &str = "
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata: {name: v1.example.test}
spec: {service: {namespace: demo, name: hook}}
---
{apiVersion: v1, kind: Service, metadata: {namespace: demo, name: hook}, spec: {selector: {app: hook}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {namespace: demo, name: server, annotations: null}
spec: {template: {metadata: {labels: {app: hook, tier: a}}, spec: {hostNetwork: true, volumes: null}}}
---
apiVersion: v1
kind: NodeList
items:
- metadata: {name: node-1}
  spec: {podCIDRs: [10.244.1.0/24]}
  status: {addresses: [{type: InternalIP, address: 10.0.0.21}]}
- metadata: {name: node-2}
";

    #[tokio::test]
    async fn the_used_fields_are_read_and_may_be_null_or_absent() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("cluster.yaml"), CLUSTER).unwrap();
        let source = ObjectSource::read_files(&[dir.path().into()]).unwrap();
        let inventory = read_inventory(&source, "hookway-system").await.unwrap();
        assert_eq!(inventory.failed_reads, []);
        assert_eq!(inventory.node_addresses().map(|ip| ip.to_string()).collect::<Vec<_>>(), ["10.0.0.21"]);
        assert_eq!(inventory.pod_cidrs, ["10.244.1.0/24".into()].into());
        let workload = &inventory.workloads["demo/hook"];
        assert_eq!(workload.controllers[0].to_string(), "deployment/server");
        assert_eq!(workload.labels["tier"], "a");
        assert!(workload.uses_host_network);
    }
}
