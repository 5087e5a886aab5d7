//! Recognising an admission webhook that no write can match, and whose faults therefore break nothing yet.
//!
//! Istio, for one, turns a webhook off by giving it a selector that matches nothing.

use hookway_cluster::admission::Admission;
use hookway_cluster::callers::CustomResource;
use k8s_openapi::api::admissionregistration::v1::RuleWithOperations;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use crate::inventory::Inventory;

/// Says why the API server never calls the webhook in the cluster as it is now. It is `None` if it may call it.
pub(crate) fn why_never_called(admission: &Admission, inventory: &Inventory) -> Option<&'static str> {
    let rules = admission.rules.as_deref().unwrap_or_default();
    if rules.is_empty() {
        return Some("it has no rules");
    }
    // Any other `objectSelector` matches the next object that someone gives those labels.
    if admission.object_selector.as_ref().is_some_and(contradicts_itself) {
        return Some("its objectSelector can match no object");
    }
    // Every cluster has namespaces, so an empty list means that they could not be read.
    let selects_no_namespace = !inventory.namespaces.is_empty()
        && !inventory.namespaces.iter().any(|one| admission.selects_namespace(&inventory.namespace_labels(&one.name)));
    // A `namespaceSelector` does not keep a webhook from seeing cluster-scoped objects, or a new Namespace.
    if selects_no_namespace && rules.iter().all(|rule| is_only_namespaced(rule, &inventory.custom_resources)) {
        return Some("its namespaceSelector matches no namespace");
    }
    None
}

/// Whether the selector demands and forbids the same label, or allows no value for one.
fn contradicts_itself(selector: &LabelSelector) -> bool {
    let expressions = selector.match_expressions.as_deref().unwrap_or_default();
    let allows = |key: &str, value: Option<&String>| {
        let required = selector.match_labels.as_ref().and_then(|labels| labels.get(key));
        required.is_none_or(|required| value == Some(required))
            && expressions.iter().filter(|expression| expression.key == key).all(|expression| {
                let is_listed = expression.values.iter().flatten().any(|listed| value == Some(listed));
                match expression.operator.as_str() {
                    "In" => is_listed,
                    "NotIn" => !is_listed,
                    "DoesNotExist" => value.is_none(),
                    _ => value.is_some(),
                }
            })
    };
    // All values that the selector does not mention fare alike, so one stands for them.
    let unmentioned = String::from("\0");
    let listed = expressions.iter().flat_map(|expression| expression.values.iter().flatten());
    let required = selector.match_labels.iter().flat_map(|labels| labels.values());
    let candidates: Vec<_> = listed.chain(required).chain([&unmentioned]).map(Some).chain([None]).collect();
    expressions.iter().any(|expression| !candidates.iter().any(|value| allows(&expression.key, *value)))
}

/// Whether all that `rule` matches is known to be in a namespace.
fn is_only_namespaced(rule: &RuleWithOperations, custom_resources: &[CustomResource]) -> bool {
    let is_namespaced = |group: &str, plural: &str| {
        let custom: Vec<_> = custom_resources
            .iter()
            .filter(|custom| (group == "*" || custom.group == group) && (plural == "*" || custom.plural == plural))
            .collect();
        let is_built_in = NAMESPACED_GROUPS.contains(&group) || NAMESPACED_RESOURCES.contains(&plural);
        (is_built_in || (group != "*" && !custom.is_empty())) && custom.iter().all(|one| one.scope == "Namespaced")
    };
    rule.scope.as_deref() == Some("Namespaced")
        || rule.api_groups.iter().flatten().all(|group| {
            let mut plurals = rule.resources.iter().flatten().filter_map(|resource| resource.split('/').next());
            plurals.all(|plural| is_namespaced(group, plural))
        })
}

/// The built-in API groups that have no cluster-scoped resource.
const NAMESPACED_GROUPS: [&str; 6] = ["apps", "autoscaling", "batch", "discovery.k8s.io", "events.k8s.io", "policy"];

/// The namespaced built-in resources that webhooks commonly match.
const NAMESPACED_RESOURCES: [&str; 22] = [
    "configmaps",
    "cronjobs",
    "daemonsets",
    "deployments",
    "endpoints",
    "events",
    "ingresses",
    "jobs",
    "leases",
    "limitranges",
    "networkpolicies",
    "persistentvolumeclaims",
    "pods",
    "replicasets",
    "replicationcontrollers",
    "resourcequotas",
    "rolebindings",
    "roles",
    "secrets",
    "serviceaccounts",
    "services",
    "statefulsets",
];

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::inventory::read_inventory;
    use crate::source::ObjectSource;

    /// Whether a webhook on `resource` in `group`, with these other fields, is never called.
    async fn is_never_called(group: &str, resource: &str, mut fields: Value, namespaces: &[&str]) -> bool {
        let namespace = |name| json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}});
        let source = ObjectSource::Files(namespaces.iter().map(namespace).collect());
        let mut inventory = read_inventory(&source, "hookway-system").await.unwrap();
        for (plural, scope) in [("widgets", "Namespaced"), ("globals", "Cluster")] {
            let group = "example.test".into();
            let resource = CustomResource { group, plural: plural.into(), scope: scope.into(), ..Default::default() };
            inventory.custom_resources.push(resource);
        }
        fields["rules"] = json!([{"apiGroups": [group], "resources": [resource]}]);
        why_never_called(&serde_json::from_value(fields).unwrap(), &inventory).is_some()
    }

    fn only_in(namespace: &str) -> Value {
        json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}}})
    }

    #[tokio::test]
    async fn a_namespace_selector_shields_only_namespaced_resources() {
        for (group, resource, expected) in [
            ("", "pods/exec", true),
            ("*", "pods", true),
            ("apps", "*", true),
            ("example.test", "widgets", true),
            ("example.test", "*", false),
            ("", "nodes", false),
            ("", "namespaces", false),
            ("", "*", false),
            ("*", "*/*", false),
            ("unknown.test", "things", false),
        ] {
            assert_eq!(is_never_called(group, resource, only_in("gone"), &["demo"]).await, expected, "{resource}");
        }
    }

    #[tokio::test]
    async fn a_webhook_may_be_called_if_a_namespace_matches_or_none_could_be_read() {
        assert!(!is_never_called("", "pods", only_in("demo"), &["demo", "other"]).await);
        assert!(!is_never_called("", "pods", only_in("gone"), &[]).await);
    }

    #[tokio::test]
    async fn an_object_selector_shields_only_if_no_labels_can_satisfy_it() {
        let requirement = |operator: &str, values: &[&str]| json!({"key": "a", "operator": operator, "values": values});
        for (selector, expected) in [
            (json!({"matchLabels": {"a": "never"}}), false),
            (json!({"matchExpressions": [requirement("Exists", &[]), requirement("NotIn", &["x"])]}), false),
            (json!({"matchExpressions": [requirement("Exists", &[]), requirement("DoesNotExist", &[])]}), true),
            (json!({"matchLabels": {"a": "x"}, "matchExpressions": [requirement("NotIn", &["x"])]}), true),
        ] {
            let fields = json!({"objectSelector": selector});
            assert_eq!(is_never_called("", "nodes", fields, &[]).await, expected, "{selector}");
        }
    }
}
