//! A made-up object whose creation a webhook would see.

use hookway_cluster::admission::{Admission, Labels, NAMESPACE_NAME, Write};
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::inventory::Inventory;

#[derive(Clone, Default)]
pub(crate) struct SampleObject {
    pub(crate) group: String,
    pub(crate) version: String,
    pub(crate) kind: String,
    pub(crate) plural: String,
    pub(crate) namespace: Option<String>,
    labels: Labels,
}

impl SampleObject {
    pub(crate) const NAME: &str = "hookway-doctor";

    /// `None` if the webhook sees no creation of a kind that can be made up.
    pub(crate) fn seen_by(admission: &Admission, inventory: &Inventory) -> Option<Self> {
        let built_in =
            BUILT_IN.iter().map(|(group, kind, plural)| (*group, "v1", *kind, *plural, *kind != "Namespace"));
        let custom = inventory.custom_resources.iter().flat_map(|crd| {
            let served = crd.versions.iter().filter(|version| version.served);
            served.map(|version| {
                (&*crd.group, &*version.name, &*crd.names.kind, &*crd.names.plural, crd.scope == "Namespaced")
            })
        });
        let active = inventory.namespaces.iter().filter(|namespace| namespace.metadata.deletion_timestamp.is_none());
        let namespace = ["default".into()]
            .into_iter()
            .chain(active.map(ResourceExt::name_any))
            .find(|name| admission.selects_namespace(&inventory.namespace_labels(name)));
        let labels = selected_labels(admission);
        let possible = built_in.chain(custom).filter(|(.., is_namespaced)| !is_namespaced || namespace.is_some());
        let mut samples = possible.map(|(group, version, kind, plural, is_namespaced)| Self {
            group: group.into(),
            version: version.into(),
            kind: kind.into(),
            plural: plural.into(),
            namespace: namespace.clone().filter(|_| is_namespaced),
            labels: labels.clone(),
        });
        samples.find(|sample| sample.is_seen_by(admission, inventory))
    }

    pub(crate) fn any() -> Self {
        let (namespace, version) = (Some("default".into()), "v1".into());
        Self { kind: "ConfigMap".into(), plural: "configmaps".into(), namespace, version, ..Self::default() }
    }

    pub(crate) fn is_seen_by(&self, admission: &Admission, inventory: &Inventory) -> bool {
        // A Namespace is selected by its own labels.
        let own = || self.labels.clone().into_iter().chain([(NAMESPACE_NAME.into(), Self::NAME.into())]).collect();
        let is_namespace = self.group.is_empty() && self.kind == "Namespace";
        (!is_namespace || admission.selects_namespace(&own()))
            && admission.matches(&Write {
                operation: "CREATE",
                group: &self.group,
                version: &self.version,
                resource: &self.plural,
                namespace_labels: self.namespace.as_ref().map(|name| inventory.namespace_labels(name)).as_ref(),
                labels: &self.labels,
            })
    }

    /// Valid, where the kind is built in, because validating webhooks are called only after validation.
    pub(crate) fn object(&self) -> Value {
        let security = json!({
            "runAsNonRoot": true,
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        });
        let pod =
            json!({"containers": [{"name": "none", "image": "none.invalid/none:0", "securityContext": security}]});
        let app = json!({"app": Self::NAME});
        let mut object = json!({
            "apiVersion": format!("{}/{}", self.group, self.version).trim_start_matches('/'),
            "kind": self.kind,
            "metadata": {"name": Self::NAME, "namespace": self.namespace, "labels": self.labels},
        });
        object["spec"] = match (&*self.group, &*self.kind) {
            ("", "Pod") => pod,
            ("", "Service") => json!({"clusterIP": "None"}),
            ("", _) => return object,
            ("apps", _) => {
                json!({"selector": {"matchLabels": app}, "template": {"metadata": {"labels": app}, "spec": pod}})
            }
            ("networking.k8s.io", _) => json!({"rules": [{"host": "none.invalid"}]}),
            _ => json!({}),
        };
        object
    }
}

fn selected_labels(admission: &Admission) -> Labels {
    let selector = admission.object_selector.clone().unwrap_or_default();
    let required =
        selector.match_expressions.into_iter().flatten().filter(|one| ["In", "Exists"].contains(&&*one.operator));
    let required = required.map(|one| (one.key, one.values.into_iter().flatten().next().unwrap_or_default()));
    selector.match_labels.into_iter().flatten().chain(required).collect()
}

const BUILT_IN: [(&str, &str, &str); 10] = [
    ("", "ConfigMap", "configmaps"),
    ("", "Pod", "pods"),
    ("", "Service", "services"),
    ("", "Secret", "secrets"),
    ("", "ServiceAccount", "serviceaccounts"),
    ("apps", "Deployment", "deployments"),
    ("apps", "DaemonSet", "daemonsets"),
    ("apps", "StatefulSet", "statefulsets"),
    ("networking.k8s.io", "Ingress", "ingresses"),
    ("", "Namespace", "namespaces"),
];
