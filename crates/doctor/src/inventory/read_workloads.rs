//! The requests that find the workload behind each Service, and that of cert-manager's cainjector.

use std::collections::BTreeMap;
use std::net::IpAddr;

use futures_util::{StreamExt, stream};
use hookway_cluster::Key;
use hookway_cluster::admission::{Labels, selects};
use hookway_cluster::well_known::SERVICE_NAME_LABEL;
use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use serde_json::Value;

use super::objects::{PartialNetworkPolicy, PartialPod, PodController};
use super::read::{InventoryReader, MAX_CONCURRENT_READS, service_key};
use super::{CAINJECTOR_LABEL, CaInjector, Controller, Workload, WorkloadFault};
use crate::source::ListQuery;

/// The objects from which the workloads are found.
#[derive(Clone, Copy)]
pub(super) struct WorkloadSources<'a> {
    pub(super) services: &'a [Value],
    pub(super) slices: &'a [Value],
    pub(super) daemon_sets: &'a [PodController],
}

impl InventoryReader<'_> {
    pub(super) async fn read_workloads(&self, sources: WorkloadSources<'_>) -> BTreeMap<Key, Workload> {
        let mut by_namespace = BTreeMap::<String, Vec<&Value>>::new();
        for service in sources.services.iter().filter(|service| has_pods(service, sources.slices)) {
            by_namespace.entry(service_key(service).namespace().into()).or_default().push(service);
        }
        let read = |(namespace, services)| self.read_workloads_in(namespace, services, sources);
        stream::iter(by_namespace).map(read).buffered(MAX_CONCURRENT_READS).concat().await.into_iter().collect()
    }

    pub(super) async fn read_ca_injector(&self) -> CaInjector {
        let (key, value) = CAINJECTOR_LABEL;
        // Files are seldom the whole cluster, so what they lack may well exist.
        if self.source.connection().is_none() {
            return CaInjector::Unknown;
        }
        let query = ListQuery::of::<Deployment>().with_label_selector(&format!("{key}={value}"));
        let Ok(deployments) = self.source.list::<PodController>(query).await else { return CaInjector::Unknown };
        let Some(object) = deployments.into_iter().max_by_key(|found| found.status.ready_replicas) else {
            return CaInjector::Missing;
        };
        let is_ready = object.status.ready_replicas > 0;
        let labels = object.spec.template.metadata.labels.clone();
        let mut workload = Workload {
            namespace: object.metadata.namespace.clone(),
            selector: labels.clone(),
            labels,
            controllers: vec![Controller { kind: "deployment", object }],
            ..Workload::default()
        };
        if is_ready {
            return CaInjector::Running(workload);
        }
        workload.fault = WorkloadFault::find(&workload.controllers, &self.read_pods(&workload).await);
        CaInjector::Down(workload)
    }

    async fn read_workloads_in(
        &self,
        namespace: String,
        services: Vec<&Value>,
        sources: WorkloadSources<'_>,
    ) -> Vec<(Key, Workload)> {
        let (deployments, stateful_sets, policies) = tokio::join!(
            self.list_optional::<PodController>(ListQuery::of::<Deployment>().in_namespace(&namespace)),
            self.list_optional::<PodController>(ListQuery::of::<StatefulSet>().in_namespace(&namespace)),
            self.list_optional(ListQuery::of::<NetworkPolicy>().in_namespace(&namespace)),
        );
        let daemon_sets = sources.daemon_sets.iter().filter(|set| set.metadata.namespace == namespace).cloned();
        let mut controllers = Vec::new();
        for (kind, objects) in
            [("deployment", deployments), ("statefulset", stateful_sets), ("daemonset", daemon_sets.collect())]
        {
            controllers.extend(objects.into_iter().map(|object| Controller { kind, object }));
        }
        let read = async |service| {
            (service_key(service), self.read_workload(service, sources.slices, &controllers, &policies).await)
        };
        stream::iter(services).map(read).buffered(MAX_CONCURRENT_READS).collect().await
    }

    async fn read_workload(
        &self,
        service: &Value,
        slices: &[Value],
        controllers: &[Controller],
        policies: &[PartialNetworkPolicy],
    ) -> Workload {
        let selector = service_selector(service);
        let mut workload = Workload {
            namespace: service_key(service).namespace().into(),
            labels: selector.clone(),
            selector,
            pod_names: endpoints_of(service, slices).filter_map(pod_address_and_name).collect(),
            ..Workload::default()
        };
        let is_selected = |found: &&Controller| workload.selects(&found.object.spec.template.metadata.labels);
        workload.controllers = controllers.iter().filter(is_selected).cloned().collect();

        let mut pod_endpoints = endpoints_of(service, slices).filter(|endpoint| is_pod(endpoint));
        let is_up = pod_endpoints.any(|endpoint| endpoint["conditions"]["ready"] != false);
        let pods = if is_up && !workload.controllers.is_empty() { Vec::new() } else { self.read_pods(&workload).await };
        workload.fault = WorkloadFault::find(&workload.controllers, &pods);

        // A controller's template is preferred to a pod, because in a deadlock there are no pods to look at.
        let templates = workload.controllers.iter().map(|controller| &controller.object.spec.template);
        if let Some(template) = templates.chain(&pods).next() {
            workload.labels = template.metadata.labels.clone();
            workload.uses_host_network = template.spec.host_network;
        }
        let limiting = policies.iter().filter(|policy| limits_ingress(policy, &workload.labels));
        workload.ingress_policies = limiting.map(|policy| policy.metadata.name.clone()).collect();
        workload
    }

    /// Reads the first few pods of a workload.
    async fn read_pods(&self, workload: &Workload) -> Vec<PartialPod> {
        if workload.selector.is_empty() {
            return Vec::new();
        }
        let query = ListQuery::of::<Pod>()
            .in_namespace(&workload.namespace)
            .with_label_selector(&workload.selector_text())
            .with_field_selector("status.phase!=Succeeded,status.phase!=Failed");
        let mut pods = self.list_optional::<PartialPod>(query.first_only().with_page_size(MAX_PODS)).await;
        pods.retain(|pod| workload.selects(&pod.metadata.labels));
        pods
    }
}

fn service_selector(service: &Value) -> Labels {
    let pairs = service["spec"]["selector"].as_object().into_iter().flatten();
    pairs.filter_map(|(key, value)| Some((key.clone(), value.as_str()?.into()))).collect()
}

fn endpoints_of<'a>(service: &'a Value, slices: &'a [Value]) -> impl Iterator<Item = &'a Value> {
    let belongs_to_service = |slice: &&Value| {
        slice["metadata"]["namespace"] == service["metadata"]["namespace"]
            && slice["metadata"]["labels"][SERVICE_NAME_LABEL] == service["metadata"]["name"]
    };
    slices.iter().filter(belongs_to_service).filter_map(|slice| slice["endpoints"].as_array()).flatten()
}

fn is_pod(endpoint: &Value) -> bool {
    endpoint["targetRef"]["kind"] == "Pod"
}

fn pod_address_and_name(endpoint: &Value) -> Option<(IpAddr, String)> {
    let name = endpoint["targetRef"]["name"].as_str().filter(|_| is_pod(endpoint))?;
    Some((endpoint["addresses"][0].as_str()?.parse().ok()?, name.into()))
}

/// Whether pods serve the Service: it has a selector, or one of its endpoints refers to a Pod.
fn has_pods(service: &Value, slices: &[Value]) -> bool {
    !service_selector(service).is_empty() || endpoints_of(service, slices).any(is_pod)
}

/// Whether `policy` limits the connections to pods with these labels. A policy that lists no types applies to ingress.
fn limits_ingress(policy: &PartialNetworkPolicy, labels: &Labels) -> bool {
    let Some(spec) = &policy.spec else { return false };
    let is_for_ingress = spec.policy_types.as_ref().is_none_or(|types| types.iter().any(|name| name == "Ingress"));
    is_for_ingress && selects(spec.pod_selector.as_ref(), labels)
}

const MAX_PODS: u32 = 10;
