//! Everything that the doctor reads from the cluster.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Mutex;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use hookway_base::lock;
use hookway_cluster::SERVICE_LABEL;
use hookway_cluster::admission::{Labels, NAMESPACE_NAME, selects};
use hookway_cluster::api::ApiError;
use hookway_cluster::presence::{API_SERVER_LEASES, Peer, ROLE_LABEL, api_server_host};
use hookway_cluster::{Key, Snapshot, is_label, snapshot_with_relays};
use k8s_openapi::Resource;
use k8s_openapi::api::admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration};
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Node, Pod, PodTemplateSpec, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use k8s_openapi::kube_aggregator::pkg::apis::apiregistration::v1::APIService;
use kube::ResourceExt;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::source::{ListQuery, ObjectSource};
use crate::webhook::{ApiService, Configuration, Crd, CrdSpec, Webhook};

#[derive(Default)]
pub(crate) struct Inventory {
    pub(crate) webhooks: Vec<Webhook>,
    pub(crate) custom_resources: Vec<CrdSpec>,
    /// The Services that are called and `default/kubernetes`, with their endpoints, and every Node.
    pub(crate) snapshot: Snapshot,
    /// For each of those Services that has pods behind it.
    pub(crate) workloads: BTreeMap<Key, Workload>,
    pub(crate) pod_ranges: BTreeSet<String>,
    pub(crate) namespaces: Vec<Namespace>,
    pub(crate) daemon_sets: Vec<DaemonSet>,
    pub(crate) api_server_leases: Vec<Lease>,
    pub(crate) hookway_leases: Vec<Lease>,
    /// What the API server tells aggregated APIs about its front proxy.
    pub(crate) authentication: Option<ConfigMap>,
    /// Reads that failed, and that only some checks need.
    pub(crate) unread: Vec<ApiError>,
}

/// The pods behind a Service.
#[derive(Default)]
pub(crate) struct Workload {
    /// Empty if the endpoints are kept by hand.
    pub(crate) selector: Labels,
    pub(crate) labels: Labels,
    /// The Deployments that make them.
    pub(crate) deployments: Vec<String>,
    pub(crate) uses_host_network: bool,
    /// The NetworkPolicies that limit what may connect to them.
    pub(crate) policies: Vec<String>,
}

impl Inventory {
    /// An error is a read without which no webhook can be examined.
    pub(crate) async fn read(source: &ObjectSource, own_namespace: &str) -> Result<Self, ApiError> {
        let reader = Reader { source, unread: Mutex::default() };
        let authentication = ListQuery::of::<ConfigMap>().in_namespace("kube-system");
        let leases = |namespace, label| ListQuery::of::<Lease>().in_namespace(namespace).labelled(label);
        let (called, nodes, namespaces, daemon_sets, api_server_leases, hookway_leases, authentication) = tokio::join!(
            reader.called(),
            reader.optional::<Node>(ListQuery::of::<Node>()),
            reader.optional(ListQuery::of::<Namespace>()),
            reader.optional(ListQuery::of::<DaemonSet>()),
            reader.optional(leases("kube-system", API_SERVER_LEASES)),
            reader.optional(leases(own_namespace, ROLE_LABEL)),
            reader.optional::<ConfigMap>(authentication.with_fields(&format!("metadata.name={AUTHENTICATION}"))),
        );
        let Called { webhooks, custom_resources, services, slices } = called?;
        let snapshot = snapshot_with_relays(
            &json!({"kind": "List", "apiVersion": "v1", "items": [services, slices, nodes]}).to_string(),
        );
        let snapshot = snapshot.map_err(|problem| ApiError::unreadable("services", &problem.to_string()))?;
        Ok(Self {
            workloads: reader.workloads(&services, &slices).await,
            pod_ranges: nodes.into_iter().filter_map(|node| node.spec?.pod_cidrs).flatten().collect(),
            authentication: authentication.into_iter().find(|found| found.name_any() == AUTHENTICATION),
            unread: std::mem::take(&mut *lock(&reader.unread)),
            webhooks,
            custom_resources,
            snapshot,
            namespaces,
            daemon_sets,
            api_server_leases,
            hookway_leases,
        })
    }

    pub(crate) fn namespace_labels(&self, name: &str) -> Labels {
        let found = self.namespaces.iter().find(|namespace| namespace.name_any() == name);
        let mut labels = found.map(|namespace| namespace.labels().clone()).unwrap_or_default();
        labels.insert(NAMESPACE_NAME.into(), name.into());
        labels
    }

    pub(crate) fn node_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.snapshot
            .node_names()
            .filter_map(|name| self.snapshot.node(name.as_str()))
            .flat_map(|node| node.ips.to_vec())
    }

    /// Each with how long ago its API server last renewed a Lease.
    pub(crate) fn api_server_hosts(&self) -> BTreeMap<String, Duration> {
        let mut hosts = Vec::from_iter(
            self.api_server_leases.iter().filter_map(|lease| Some((api_server_host(lease)?, Peer::of(lease).age))),
        );
        hosts.sort_by_key(|(_, age)| Reverse(*age));
        hosts.into_iter().collect()
    }

    pub(crate) fn api_server_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.snapshot.slices_of(KUBERNETES).iter().flat_map(|slice| &slice.endpoints).map(|endpoint| endpoint.ip)
    }
}

impl Workload {
    fn selects(&self, template: &PodTemplateSpec) -> bool {
        let labels = template.metadata.as_ref().and_then(|metadata| metadata.labels.as_ref());
        let has = |(key, value)| labels.and_then(|labels| labels.get(key)) == Some(value);
        !self.selector.is_empty() && self.selector.iter().all(has)
    }

    /// As kubectl's `-l` takes it.
    pub(crate) fn selector_text(&self) -> String {
        Vec::from_iter(self.selector.iter().map(|(key, value)| format!("{key}={value}"))).join(",")
    }
}

pub(crate) const KUBERNETES: &str = "default/kubernetes";

struct Reader<'a> {
    source: &'a ObjectSource,
    unread: Mutex<Vec<ApiError>>,
}

struct Called {
    webhooks: Vec<Webhook>,
    custom_resources: Vec<CrdSpec>,
    services: Vec<Service>,
    slices: Vec<EndpointSlice>,
}

impl Reader<'_> {
    async fn called(&self) -> Result<Called, ApiError> {
        let (mutating, validating, crds, api_services) = tokio::try_join!(
            self.source.list::<Configuration>(ListQuery::of::<MutatingWebhookConfiguration>()),
            self.source.list::<Configuration>(ListQuery::of::<ValidatingWebhookConfiguration>()),
            self.source.list::<Crd>(ListQuery::of::<CustomResourceDefinition>().in_pages_of(CRD_PAGE)),
            self.source.list::<ApiService>(ListQuery::of::<APIService>()),
        )?;
        let mut webhooks =
            Vec::from_iter(mutating.into_iter().flat_map(|one| one.webhooks(MutatingWebhookConfiguration::KIND)));
        webhooks.extend(validating.into_iter().flat_map(|one| one.webhooks(ValidatingWebhookConfiguration::KIND)));
        webhooks.extend(crds.iter().filter_map(Crd::webhook));
        webhooks.extend(api_services.iter().filter_map(ApiService::webhook));

        // A reference can hold any text, but no Service has such a name.
        let named = webhooks
            .iter()
            .filter_map(Webhook::service)
            .filter(|key| is_label(key.namespace()) && is_label(key.name()));
        let keys: BTreeSet<_> = named.cloned().chain([Key::global(KUBERNETES)]).collect();
        let names = Vec::from_iter(BTreeSet::from_iter(keys.iter().map(Key::name))).join(",");
        let slices = ListQuery::of::<EndpointSlice>().labelled(&format!("{SERVICE_LABEL} in ({names})"));
        let namespaces = BTreeSet::from_iter(keys.iter().map(Key::namespace));
        let lists = stream::iter(namespaces)
            .map(|name| self.source.list::<Service>(ListQuery::of::<Service>().in_namespace(name)));
        let (slices, lists) =
            tokio::join!(self.source.list(slices), lists.buffered(PARALLEL_READS).collect::<Vec<_>>());
        let mut services = lists.into_iter().collect::<Result<Vec<_>, _>>()?.concat();
        services.retain(|service| keys.contains(&key_of(service)));
        Ok(Called {
            custom_resources: crds.into_iter().map(|crd| crd.spec).collect(),
            webhooks,
            services,
            slices: slices?,
        })
    }

    async fn workloads(&self, services: &[Service], slices: &[EndpointSlice]) -> BTreeMap<Key, Workload> {
        let has_pods = |service: &&Service| {
            let own = slices.iter().filter(|slice| {
                slice.namespace() == service.namespace()
                    && slice.labels().get(SERVICE_LABEL) == service.metadata.name.as_ref()
            });
            let mut targets =
                own.flat_map(|slice| &slice.endpoints).filter_map(|endpoint| endpoint.target_ref.as_ref());
            !selector_of(service).is_empty() || targets.any(|target| target.kind.as_deref() == Some("Pod"))
        };
        let mut by_namespace = BTreeMap::<String, Vec<&Service>>::new();
        for service in services.iter().filter(has_pods) {
            by_namespace.entry(key_of(service).namespace().into()).or_default().push(service);
        }
        let lists = stream::iter(by_namespace).map(|(namespace, services)| self.workloads_in(namespace, services));
        lists.buffered(PARALLEL_READS).concat().await.into_iter().collect()
    }

    async fn workloads_in(&self, namespace: String, services: Vec<&Service>) -> Vec<(Key, Workload)> {
        let (deployments, policies) = tokio::join!(
            self.optional::<Deployment>(ListQuery::of::<Deployment>().in_namespace(&namespace)),
            self.optional::<NetworkPolicy>(ListQuery::of::<NetworkPolicy>().in_namespace(&namespace)),
        );
        let templates = Vec::from_iter(
            deployments.into_iter().filter_map(|deployment| Some((deployment.name_any(), deployment.spec?.template))),
        );
        let one = async |service: &Service| {
            let mut workload = Workload { selector: selector_of(service), ..Workload::default() };
            let (names, own): (Vec<_>, Vec<_>) =
                templates.iter().filter(|(_, template)| workload.selects(template)).cloned().unzip();
            workload.deployments = names;
            let template = self.template(&namespace, &workload, &own).await.unwrap_or_default();
            workload.labels =
                template.metadata.and_then(|metadata| metadata.labels).unwrap_or(workload.selector.clone());
            workload.uses_host_network = template.spec.is_some_and(|spec| spec.host_network == Some(true));
            workload.policies =
                policies.iter().filter(|one| isolates(one, &workload.labels)).map(ResourceExt::name_any).collect();
            (key_of(service), workload)
        };
        stream::iter(services).map(one).buffered(PARALLEL_READS).collect().await
    }

    /// A Deployment's comes first, because in a deadlock there are no pods to look at.
    async fn template(
        &self,
        namespace: &str,
        workload: &Workload,
        known: &[PodTemplateSpec],
    ) -> Option<PodTemplateSpec> {
        if workload.selector.is_empty() {
            return None;
        }
        if let Some(template) = known.first() {
            return Some(template.clone());
        }
        let pods = ListQuery::of::<Pod>().in_namespace(namespace).labelled(&workload.selector_text()).first();
        self.optional::<PodTemplateSpec>(pods).await.into_iter().find(|template| workload.selects(template))
    }

    async fn optional<T: DeserializeOwned>(&self, query: ListQuery) -> Vec<T> {
        self.source.list(query).await.unwrap_or_else(|error| {
            lock(&self.unread).push(error);
            Vec::new()
        })
    }
}

fn key_of(service: &Service) -> Key {
    Key::namespaced(service.metadata.namespace.as_deref().unwrap_or("default"), &service.name_any())
}

fn selector_of(service: &Service) -> Labels {
    service.spec.as_ref().and_then(|spec| spec.selector.clone()).unwrap_or_default()
}

fn isolates(policy: &NetworkPolicy, labels: &Labels) -> bool {
    policy.spec.as_ref().is_some_and(|spec| {
        spec.policy_types.as_ref().is_none_or(|types| types.iter().any(|one| one == "Ingress"))
            && selects(spec.pod_selector.as_ref(), labels)
    })
}

const AUTHENTICATION: &str = "extension-apiserver-authentication";
/// With its schemas, one CRD can take a megabyte.
const CRD_PAGE: u32 = 25;
const PARALLEL_READS: usize = 16;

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
        let inventory = Inventory::read(&source, "hookway-system").await.unwrap();
        assert!(inventory.snapshot.service("hookway-relay-system/my-hookway-relay-443").is_some());
    }
}
