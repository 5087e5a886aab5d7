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

/// A Deployment or a DaemonSet.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct PodController {
    pub(crate) metadata: PartialMetadata,
    pub(crate) spec: PodControllerSpec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct PodControllerSpec {
    pub(crate) template: PodTemplate,
}

/// A pod template, or a Pod, which has the same shape.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct PodTemplate {
    pub(crate) metadata: PartialMetadata,
    pub(crate) spec: PartialPodSpec,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PartialPodSpec {
    pub(crate) host_network: bool,
    pub(crate) volumes: Vec<PartialVolume>,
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
