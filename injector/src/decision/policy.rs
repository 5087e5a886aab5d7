//! The inputs of a decision other than the pod and the definitions.

use hookway_cluster::admission::Labels;
use hookway_cluster::well_known::{NAMESPACE_NAME_LABEL, SYSTEM_NAMESPACE};
use serde_json::Value;

use crate::pod;

/// The injector's settings that apply to every pod.
#[derive(Clone)]
pub struct Policy {
    /// The namespaces whose pods are never injected, so that the cluster and Hookway itself can always start.
    pub excluded_namespaces: Vec<String>,
    /// The prefix of tumblr's `request` and `status` annotations, such as `injector.tumblr.com`.
    pub tumblr_prefix: String,
}

/// The namespace in which a pod is being created.
#[derive(Clone, Copy)]
pub struct PodNamespace<'a> {
    pub namespace: &'a str,
    /// The definitions, separated by commas, for pods that do not ask for any. It is `None` if the namespace is not
    /// labelled for injection, and empty if it is labelled but names no definition.
    pub default: Option<&'a str>,
}

/// A [`PodNamespace`], together with the metadata that selectors and templates read.
#[derive(Clone, Copy)]
pub(crate) struct NamespaceDetails<'a> {
    pub(crate) name: &'a str,
    pub(crate) default: Option<&'a str>,
    /// The `metadata` of the Namespace object. It is null if that is not known, or if no definition reads it.
    pub(crate) metadata: &'a Value,
}

impl NamespaceDetails<'_> {
    /// The namespace's labels, including the one with its name that the API server gives to every namespace.
    pub(crate) fn labels(&self) -> Labels {
        let mut labels = pod::labels(self.metadata);
        labels.insert(NAMESPACE_NAME_LABEL.into(), self.name.into());
        labels
    }
}

impl<'a> From<PodNamespace<'a>> for NamespaceDetails<'a> {
    fn from(PodNamespace { namespace, default }: PodNamespace<'a>) -> Self {
        Self { name: namespace, default, metadata: &Value::Null }
    }
}

impl Policy {
    /// Creates a policy that excludes Kubernetes' system namespaces, and Hookway's own namespace if it has one.
    pub fn new(own_namespace: Option<&str>, tumblr_prefix: &str) -> Self {
        let excluded = ["kube-node-lease", "kube-public", SYSTEM_NAMESPACE].into_iter().chain(own_namespace);
        Self { excluded_namespaces: excluded.map(Into::into).collect(), tumblr_prefix: tumblr_prefix.into() }
    }

    /// The annotation by which a pod asks tumblr's injector for one definition.
    pub(crate) fn tumblr_request_annotation(&self) -> String {
        format!("{}/request", self.tumblr_prefix)
    }

    /// The annotation that tumblr's injector sets to `injected` on a pod that it has changed.
    pub(super) fn tumblr_status_annotation(&self) -> String {
        format!("{}/status", self.tumblr_prefix)
    }
}
