//! Making up an object whose creation an admission webhook would be asked to review.

use hookway_cluster::admission::{Admission, Labels, Write};
use hookway_cluster::well_known::NAMESPACE_NAME_LABEL;
use serde_json::{Value, json};

use crate::inventory::Inventory;

/// An object that is used only in dry runs, and so is never stored.
#[derive(Default)]
pub(super) struct SampleObject {
    pub(super) group: String,
    pub(super) version: String,
    pub(super) kind: String,
    pub(super) plural: String,
    /// `None` for a cluster-scoped kind.
    pub(super) namespace: Option<String>,
    labels: Labels,
}

impl SampleObject {
    pub(super) const NAME: &str = "hookway-doctor";

    /// Finds an object whose creation matches the webhook's rules and selectors.
    ///
    /// It returns `None` if the webhook matches the creation of no common built-in kind and no custom resource.
    pub(super) fn matching(admission: &Admission, inventory: &Inventory) -> Option<Self> {
        let namespace = selected_namespace(admission, inventory);
        let labels = selected_labels(admission);
        let try_kind = |kind: &SampleKind<'_>, version: &str| {
            let sample = Self {
                group: kind.group.into(),
                version: version.into(),
                kind: kind.name.into(),
                plural: kind.plural.into(),
                namespace: if kind.is_namespaced { Some(namespace?.into()) } else { None },
                labels: labels.clone(),
            };
            if sample.is_matched_by(admission, inventory) { Some(sample) } else { None }
        };
        if let Some(sample) = BUILT_IN_KINDS.iter().find_map(|kind| try_kind(kind, "v1")) {
            return Some(sample);
        }
        inventory.custom_resources.iter().find_map(|resource| {
            let kind = SampleKind {
                group: &resource.group,
                name: &resource.kind,
                plural: &resource.plural,
                is_namespaced: resource.scope == "Namespaced",
            };
            let mut served = resource.versions.iter().filter(|version| version.served);
            served.find_map(|version| try_kind(&kind, &version.name))
        })
    }

    /// A ConfigMap in the namespace `default`, to send to a webhook for which no matching object can be made up.
    pub(super) fn fallback() -> Self {
        Self {
            version: "v1".into(),
            kind: "ConfigMap".into(),
            plural: "configmaps".into(),
            namespace: Some("default".into()),
            ..Self::default()
        }
    }

    /// Whether the API server would call the webhook for the creation of this object.
    pub(super) fn is_matched_by(&self, admission: &Admission, inventory: &Inventory) -> bool {
        if self.group.is_empty() && self.kind == "Namespace" {
            // For a Namespace, the namespace selector is applied to the object's own labels.
            let mut own_labels = self.labels.clone();
            own_labels.insert(NAMESPACE_NAME_LABEL.into(), Self::NAME.into());
            if !admission.selects_namespace(&own_labels) {
                return false;
            }
        }
        let namespace_labels = self.namespace.as_ref().map(|name| inventory.namespace_labels(name));
        admission.matches(&Write {
            operation: "CREATE",
            group: &self.group,
            version: &self.version,
            resource: &self.plural,
            namespace_labels: namespace_labels.as_ref(),
            labels: &self.labels,
        })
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
        let mut object = json!({
            "apiVersion": format!("{}/{}", self.group, self.version).trim_start_matches('/'),
            "kind": self.kind,
            "metadata": {"name": Self::NAME, "namespace": self.namespace, "labels": self.labels},
        });
        object["spec"] = match (self.group.as_str(), self.kind.as_str()) {
            ("", "Pod") => pod_spec,
            ("", "Service") => json!({"clusterIP": "None"}),
            ("", _) => return object,
            ("apps", _) => {
                let labels = json!({"app": Self::NAME});
                let template = json!({"metadata": {"labels": labels}, "spec": pod_spec});
                json!({"selector": {"matchLabels": labels}, "template": template})
            }
            ("networking.k8s.io", _) => json!({"rules": [{"host": "none.invalid"}]}),
            _ => json!({}),
        };
        object
    }
}

struct SampleKind<'a> {
    group: &'a str,
    name: &'a str,
    plural: &'a str,
    is_namespaced: bool,
}

/// A namespace that the webhook's namespace selector matches and that is not being deleted. `default` is preferred.
fn selected_namespace<'a>(admission: &Admission, inventory: &'a Inventory) -> Option<&'a str> {
    let active = inventory.namespaces.iter().filter(|namespace| namespace.deletion_timestamp.is_none());
    let mut names = ["default"].into_iter().chain(active.map(|namespace| namespace.name.as_str()));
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

/// The built-in kinds that are tried, in order. All are at version `v1`.
const BUILT_IN_KINDS: [SampleKind<'static>; 10] = [
    SampleKind { group: "", name: "ConfigMap", plural: "configmaps", is_namespaced: true },
    SampleKind { group: "", name: "Pod", plural: "pods", is_namespaced: true },
    SampleKind { group: "", name: "Service", plural: "services", is_namespaced: true },
    SampleKind { group: "", name: "Secret", plural: "secrets", is_namespaced: true },
    SampleKind { group: "", name: "ServiceAccount", plural: "serviceaccounts", is_namespaced: true },
    SampleKind { group: "apps", name: "Deployment", plural: "deployments", is_namespaced: true },
    SampleKind { group: "apps", name: "DaemonSet", plural: "daemonsets", is_namespaced: true },
    SampleKind { group: "apps", name: "StatefulSet", plural: "statefulsets", is_namespaced: true },
    SampleKind { group: "networking.k8s.io", name: "Ingress", plural: "ingresses", is_namespaced: true },
    SampleKind { group: "", name: "Namespace", plural: "namespaces", is_namespaced: false },
];
