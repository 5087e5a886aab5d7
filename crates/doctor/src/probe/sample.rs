//! Making up a write that an admission webhook would be asked to review.

use hookway_cluster::admission::{Admission, Labels, Write};
use hookway_cluster::callers::CustomResource;
use hookway_cluster::is_label;
use hookway_cluster::well_known::{INJECT_ANNOTATION, NAMESPACE_NAME_LABEL};
use serde_json::{Value, json};

use crate::inventory::Inventory;
use crate::source::collection_path;
use crate::webhook::Webhook;

/// A write that is made only as a dry run.
#[derive(Clone, Default)]
pub(super) struct SampleWrite {
    pub(super) operation: Operation,
    pub(super) group: String,
    pub(super) version: String,
    pub(super) kind: String,
    pub(super) plural: String,
    pub(super) is_custom: bool,
    pub(super) name: String,
    /// `None` for a cluster-scoped kind.
    pub(super) namespace: Option<String>,
    pub(super) labels: Labels,
    namespace_labels: Labels,
}

/// What a write does. The earlier ones are the easier to make up.
#[derive(Clone, Copy, Default, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Operation {
    #[default]
    Create,
    Update,
    UpdateStatus,
    UpdateScale,
    Delete,
}

impl Operation {
    /// The operation as a webhook's rules name it.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Create => "CREATE",
            Self::Update | Self::UpdateStatus | Self::UpdateScale => "UPDATE",
            Self::Delete => "DELETE",
        }
    }

    pub(super) fn subresource(self) -> Option<&'static str> {
        match self {
            Self::UpdateStatus => Some("status"),
            Self::UpdateScale => Some("scale"),
            Self::Create | Self::Update | Self::Delete => None,
        }
    }
}

impl SampleWrite {
    /// Lists some writes of made-up objects that match the webhook's rules and selectors.
    ///
    /// They are in the order of [`Operation`], and for each operation the built-in kinds come first.
    pub(super) fn matching(admission: &Admission, inventory: &Inventory) -> Vec<Self> {
        use Operation::*;
        let namespace = selected_namespace(admission, inventory);
        let namespace_labels = namespace.map(|name| inventory.namespace_labels(name)).unwrap_or_default();
        let labels = selected_labels(admission);
        let mut samples = Vec::new();
        for operation in [Create, Update, UpdateStatus, UpdateScale, Delete] {
            let selected = Self::of_every_kind(operation, inventory).filter_map(|sample| {
                let namespace = if sample.namespace.is_some() { Some(namespace?.into()) } else { None };
                Some(Self { namespace, labels: labels.clone(), namespace_labels: namespace_labels.clone(), ..sample })
            });
            samples.extend(selected.filter(|sample| sample.is_matched_by(admission)).take(MAX_SAMPLES));
        }
        samples
    }

    fn of_every_kind(operation: Operation, inventory: &Inventory) -> impl Iterator<Item = Self> {
        let has_operation =
            move |kind: &&BuiltInKind| operation.subresource().is_none_or(|name| kind.subresources.contains(&name));
        let built_in = BUILT_IN_KINDS.iter().filter(has_operation).map(Self::of_built_in_kind);
        let custom = inventory.custom_resources.iter().flat_map(|resource| {
            let mut served: Vec<_> = resource.versions.iter().filter(|version| version.served).collect();
            // The stored version needs no conversion webhook.
            served.sort_by_key(|version| !version.storage);
            served.into_iter().map(|version| Self::of_custom_resource(resource, &version.name))
        });
        built_in.chain(custom).map(move |sample| Self { operation, ..sample })
    }

    /// How many mutating webhooks are called for this write before `webhook`, which is one of the inventory's.
    ///
    /// One that fails or hangs hides those after it, so the write with the fewest is the best test.
    pub(super) fn obstacles(&self, webhook: &Webhook, inventory: &Inventory) -> usize {
        let earlier = inventory.webhooks.iter().take_while(|other| !std::ptr::eq(*other, webhook));
        let mutating = earlier.filter(|other| other.is_mutating()).filter_map(Webhook::admission);
        mutating.filter(|other| self.is_matched_by(other) && !other.is_suspended()).count()
    }

    /// The creation of an empty custom object.
    pub(super) fn of_custom_resource(resource: &CustomResource, version: &str) -> Self {
        Self {
            group: resource.group.clone(),
            version: version.into(),
            kind: resource.kind.clone(),
            plural: resource.plural.clone(),
            is_custom: true,
            name: NAME.into(),
            namespace: (resource.scope == "Namespaced").then(|| "default".into()),
            ..Self::default()
        }
    }

    fn of_built_in_kind(kind: &BuiltInKind) -> Self {
        Self {
            group: kind.group.into(),
            version: "v1".into(),
            kind: kind.name.into(),
            plural: kind.plural.into(),
            name: NAME.into(),
            namespace: kind.is_namespaced.then(|| "default".into()),
            ..Self::default()
        }
    }

    /// The same write about the existing object that has this `metadata`. It is `None` if that is being deleted.
    pub(super) fn about(&self, metadata: &Value, inventory: &Inventory) -> Option<Self> {
        let name = metadata["name"].as_str().filter(|_| metadata["deletionTimestamp"].is_null())?;
        // The name goes into a URL, where one that needs escaping could displace the parameter `dryRun`.
        if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.:_".contains(&byte)) {
            return None;
        }
        let namespace = metadata["namespace"].as_str();
        Some(Self {
            name: name.into(),
            namespace: namespace.map(Into::into),
            labels: serde_json::from_value(metadata["labels"].clone()).unwrap_or_default(),
            namespace_labels: namespace.map(|name| inventory.namespace_labels(name)).unwrap_or_default(),
            ..self.clone()
        })
    }

    /// The URL path of the object's collection.
    pub(super) fn collection(&self) -> String {
        collection_path(&self.group, &self.version, self.namespace.as_deref(), &self.plural)
    }

    /// Whether the webhook's rules and selectors match this write.
    pub(super) fn is_matched_by(&self, admission: &Admission) -> bool {
        if self.group.is_empty() && self.kind == "Namespace" {
            // For a Namespace, the namespace selector is applied to the object's own labels.
            let mut own_labels = self.labels.clone();
            own_labels.insert(NAMESPACE_NAME_LABEL.into(), self.name.clone());
            if !admission.selects_namespace(&own_labels) {
                return false;
            }
        }
        let subresource = self.operation.subresource().map(|name| format!("/{name}")).unwrap_or_default();
        admission.matches(&Write {
            operation: self.operation.name(),
            group: &self.group,
            version: &self.version,
            resource: &format!("{}{subresource}", self.plural),
            namespace_labels: self.namespace.as_ref().map(|_| &self.namespace_labels),
            labels: &self.labels,
        })
    }

    /// The whole object, made larger than a jumbo frame so that a network that drops large packets fails the call.
    pub(super) fn padded_json(&self, admission: &Admission) -> Value {
        let mut object = self.to_json();
        object["metadata"]["annotations"] = json!({"hookway.dev/padding": "x".repeat(PADDING_BYTES)});
        // These are the only `matchConditions` that the doctor knows how to meet.
        if admission.name == OWN_INJECTOR {
            object["metadata"]["annotations"][INJECT_ANNOTATION] = "true".into();
        }
        object
    }

    /// The whole object. One of a built-in kind is valid, because validating webhooks are called only after validation.
    pub(super) fn to_json(&self) -> Value {
        // Pod Security Admission runs before validating webhooks, and this satisfies its strictest level.
        let security_context = json!({
            "runAsNonRoot": true,
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        });
        let container = json!({"name": "none", "image": "none.invalid/none:0", "securityContext": security_context});
        let pod_spec = json!({"containers": [container]});
        let job_spec = json!({"template": {"spec": {"containers": [container], "restartPolicy": "Never"}}});
        let mut object = json!({
            "apiVersion": format!("{}/{}", self.group, self.version).trim_start_matches('/'),
            "kind": self.kind,
            "metadata": {"name": self.name, "namespace": self.namespace, "labels": self.labels},
        });
        object["spec"] = match (self.group.as_str(), self.kind.as_str()) {
            _ if self.is_custom => json!({}),
            (_, "Pod") => pod_spec,
            (_, "Service") => json!({"clusterIP": "None"}),
            (_, "PersistentVolumeClaim") => {
                json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}})
            }
            ("apps", _) => {
                let labels = json!({"app": NAME});
                let template = json!({"metadata": {"labels": labels}, "spec": pod_spec});
                json!({"selector": {"matchLabels": labels}, "template": template})
            }
            (_, "Job") => job_spec,
            (_, "CronJob") => json!({"schedule": "0 0 1 1 *", "jobTemplate": {"spec": job_spec}}),
            (_, "Ingress") => json!({"rules": [{"host": "none.invalid"}]}),
            (_, "NetworkPolicy") => json!({"podSelector": {"matchLabels": {"app": NAME}}}),
            (_, "HorizontalPodAutoscaler") => {
                json!({"scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": NAME}, "maxReplicas": 1})
            }
            (_, "PodDisruptionBudget" | "ResourceQuota") => json!({}),
            _ => return object,
        };
        object
    }
}

/// A kind that is served at version `v1`.
struct BuiltInKind {
    group: &'static str,
    name: &'static str,
    plural: &'static str,
    subresources: &'static [&'static str],
    is_namespaced: bool,
}

impl BuiltInKind {
    const fn new(group: &'static str, name: &'static str, plural: &'static str) -> Self {
        Self { group, name, plural, subresources: &[], is_namespaced: true }
    }

    const fn with(self, subresources: &'static [&'static str]) -> Self {
        Self { subresources, ..self }
    }

    const fn cluster_scoped(self) -> Self {
        Self { is_namespaced: false, ..self }
    }
}

/// A namespace that the webhook's namespace selector matches and that is not being deleted. `default` is preferred.
fn selected_namespace<'a>(admission: &'a Admission, inventory: &'a Inventory) -> Option<&'a str> {
    let active = inventory.namespaces.iter().filter(|namespace| namespace.deletion_timestamp.is_none());
    // The namespaces are unknown if the user may not list them, or if the objects come from files that lack them.
    let named = admission.named_namespaces().filter(|name| inventory.namespaces.is_empty() && is_label(name));
    let mut names = ["default"].into_iter().chain(active.map(|namespace| namespace.name.as_str())).chain(named);
    names.find(|name| admission.selects_namespace(&inventory.namespace_labels(name)))
}

/// The labels that an object needs in order to match the webhook's object selector.
fn selected_labels(admission: &Admission) -> Labels {
    let selector = admission.object_selector.clone().unwrap_or_default();
    let mut labels = selector.match_labels.unwrap_or_default();
    for requirement in selector.match_expressions.unwrap_or_default() {
        if matches!(requirement.operator.as_str(), "In" | "Exists") {
            let first_value = requirement.values.into_iter().flatten().next();
            labels.insert(requirement.key, first_value.unwrap_or_default());
        }
    }
    labels
}

/// The name of every made-up object.
const NAME: &str = "hookway-doctor";
/// The webhook of Hookway's injector that is called for pods which ask for a sidecar.
const OWN_INJECTOR: &str = "inject.hookway.dev";
const MAX_SAMPLES: usize = 8;
const PADDING_BYTES: usize = 10_000;

/// The built-in kinds that are tried, in order.
const BUILT_IN_KINDS: [BuiltInKind; 23] = [
    BuiltInKind::new("", "ConfigMap", "configmaps"),
    BuiltInKind::new("", "Pod", "pods").with(&["status"]),
    BuiltInKind::new("", "Service", "services").with(&["status"]),
    BuiltInKind::new("", "Secret", "secrets"),
    BuiltInKind::new("", "ServiceAccount", "serviceaccounts"),
    BuiltInKind::new("apps", "Deployment", "deployments").with(&["status", "scale"]),
    BuiltInKind::new("apps", "DaemonSet", "daemonsets").with(&["status"]),
    BuiltInKind::new("apps", "StatefulSet", "statefulsets").with(&["status", "scale"]),
    BuiltInKind::new("networking.k8s.io", "Ingress", "ingresses").with(&["status"]),
    BuiltInKind::new("", "Namespace", "namespaces").with(&["status"]).cluster_scoped(),
    BuiltInKind::new("apps", "ReplicaSet", "replicasets").with(&["status", "scale"]),
    BuiltInKind::new("batch", "Job", "jobs").with(&["status"]),
    BuiltInKind::new("batch", "CronJob", "cronjobs").with(&["status"]),
    BuiltInKind::new("", "PersistentVolumeClaim", "persistentvolumeclaims").with(&["status"]),
    BuiltInKind::new("networking.k8s.io", "NetworkPolicy", "networkpolicies"),
    BuiltInKind::new("policy", "PodDisruptionBudget", "poddisruptionbudgets"),
    BuiltInKind::new("autoscaling", "HorizontalPodAutoscaler", "horizontalpodautoscalers"),
    BuiltInKind::new("", "ResourceQuota", "resourcequotas"),
    BuiltInKind::new("", "Endpoints", "endpoints"),
    BuiltInKind::new("coordination.k8s.io", "Lease", "leases"),
    BuiltInKind::new("rbac.authorization.k8s.io", "Role", "roles"),
    BuiltInKind::new("rbac.authorization.k8s.io", "ClusterRole", "clusterroles").cluster_scoped(),
    BuiltInKind::new("", "Node", "nodes").with(&["status"]).cluster_scoped(),
];
