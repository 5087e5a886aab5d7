//! The fields of Kubernetes objects that the doctor uses.
//!
//! These stand in for k8s-openapi's types, whose decoders for a whole Pod or Node would add much to the binary's size.

use std::collections::BTreeMap;

use hookway_cluster::admission::Labels;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde::Deserialize;
use serde_json::Value;

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PartialMetadata {
    pub(crate) name: String,
    pub(crate) namespace: String,
    pub(crate) labels: Labels,
    pub(crate) annotations: BTreeMap<String, String>,
    pub(crate) deletion_timestamp: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct PartialNamespace {
    pub(crate) metadata: PartialMetadata,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct PartialConfigMap {
    pub(crate) metadata: PartialMetadata,
    pub(crate) data: Option<BTreeMap<String, String>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct PartialNode {
    pub(crate) metadata: PartialMetadata,
    pub(crate) spec: PartialNodeSpec,
    pub(crate) status: PartialNodeStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct PartialNodeSpec {
    #[serde(rename = "podCIDRs")]
    pub(crate) pod_cidrs: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct PartialNodeStatus {
    /// This stays JSON, because it is only passed on to the snapshot's own decoder.
    pub(crate) addresses: Value,
}

/// A Deployment, a StatefulSet or a DaemonSet.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct PodController {
    pub(crate) metadata: PartialMetadata,
    pub(crate) spec: PodControllerSpec,
    pub(crate) status: PodControllerStatus,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct PodControllerSpec {
    pub(crate) replicas: Option<u32>,
    pub(crate) template: PartialPod,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PodControllerStatus {
    pub(crate) ready_replicas: u32,
    pub(crate) conditions: Vec<Condition>,
}

/// A Pod, or a pod template, which has the same shape and no status.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct PartialPod {
    pub(crate) metadata: PartialMetadata,
    pub(crate) spec: PartialPodSpec,
    pub(crate) status: PartialPodStatus,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PartialPodSpec {
    pub(crate) host_network: bool,
    pub(crate) volumes: Vec<PartialVolume>,
    pub(crate) containers: Vec<PartialContainer>,
    pub(crate) init_containers: Vec<PartialContainer>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct PartialContainer {
    pub(crate) name: String,
    pub(crate) resources: ContainerResources,
}

/// The limits stay JSON, because a quantity in a file can be a string or a number.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ContainerResources {
    pub(crate) limits: Value,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PartialPodStatus {
    pub(crate) conditions: Vec<Condition>,
    pub(crate) container_statuses: Vec<ContainerStatus>,
    pub(crate) init_container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Condition {
    pub(crate) reason: String,
    pub(crate) message: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ContainerStatus {
    pub(crate) name: String,
    pub(crate) ready: bool,
    pub(crate) state: ContainerState,
    pub(crate) last_state: ContainerState,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ContainerState {
    pub(crate) waiting: Option<ContainerStateDetail>,
    pub(crate) terminated: Option<ContainerStateDetail>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ContainerStateDetail {
    pub(crate) reason: String,
    pub(crate) exit_code: i32,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PartialVolume {
    pub(crate) host_path: Option<HostPath>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct HostPath {
    pub(crate) path: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct PartialNetworkPolicy {
    pub(crate) metadata: PartialMetadata,
    pub(crate) spec: Option<PartialNetworkPolicySpec>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PartialNetworkPolicySpec {
    pub(crate) pod_selector: Option<LabelSelector>,
    pub(crate) policy_types: Option<Vec<String>>,
}
