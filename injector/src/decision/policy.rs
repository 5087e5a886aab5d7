//! The inputs of a decision other than the pod and the definitions.

use hookway_cluster::well_known::SYSTEM_NAMESPACE;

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
