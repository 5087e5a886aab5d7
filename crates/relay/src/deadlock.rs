//! Finding webhooks that must not be relayed, because the relay could then not recover from an outage.
//!
//! While no replica runs, a relayed webhook cannot be called. If that webhook fails closed, and matches a write that it
//! takes to start a replica or to update the EndpointSlices, the outage never ends.

use std::collections::BTreeSet;

use hookway_base::text::shell_word;
use hookway_cluster::admission::{Admission, Labels, Write};
use hookway_cluster::well_known::{
    MANAGED_BY_LABEL, MANAGER, RELAY_ROLE, RELAY_SLICE_MANAGER, ROLE_LABEL, SLICE_MANAGED_BY_LABEL, SYSTEM_NAMESPACE,
};
use serde_json::{Value, json};

use crate::objects::ServiceCall;

/// The namespaces in which the relay depends on writes.
pub(crate) struct DeadlockContext<'a> {
    /// The namespace of the replicas' pods and Leases.
    pub(crate) own_namespace: &'a str,
    /// Returns the labels of any namespace.
    pub(crate) namespace_labels: &'a (dyn Fn(&str) -> Labels + Sync),
    /// The namespaces of the Services that are relayed, or are about to be.
    pub(crate) relayed_namespaces: BTreeSet<&'a str>,
}

/// Checks whether relaying `call` could cause a deadlock. If so, returns a message that says what the webhook would
/// block, with a `kubectl patch` command that exempts it.
pub(crate) fn check(call: &ServiceCall<'_>, context: &DeadlockContext<'_>) -> Option<String> {
    let webhook = call.site.admission().filter(|webhook| webhook.fails_closed())?;
    let own_namespace = context.own_namespace;

    let blocks_pods = context.matches_any(webhook, own_namespace, &WRITES_TO_START_A_POD, &POD_LABELS)
        || [&[][..], &LEASE_LABELS, &SLICE_LABELS]
            .iter()
            .any(|labels| context.matches_any(webhook, own_namespace, &WRITES_OF_A_NEW_REPLICA, labels));
    let mut blocked_namespaces = Vec::new();
    if blocks_pods {
        blocked_namespaces.push(own_namespace.to_owned());
    }
    // A pod is created and scheduled only while the controller manager, the scheduler and a node renew their Leases.
    for namespace in [SYSTEM_NAMESPACE, "kube-node-lease"] {
        if context.matches_any(webhook, namespace, &[LEASE_RENEWAL], &[]) {
            blocked_namespaces.push(namespace.to_owned());
        }
    }
    let blocks_controller_in =
        |namespace: &&str| context.matches_any(webhook, namespace, &CONTROLLER_WRITES, &SLICE_LABELS);
    let blocks_controller = !exempts_hookway(webhook) && context.relayed_namespaces.iter().any(blocks_controller_in);
    if blocked_namespaces.is_empty() && !blocks_controller {
        return None;
    }

    // The list of webhooks may have changed by the time that the command is run, so the patch tests the name first.
    let mut patch = vec![operation("test", webhook, "name", json!(webhook.name))];
    let mut blocked = Vec::new();
    if !blocked_namespaces.is_empty() {
        blocked.push(if blocks_pods { "pods" } else { "pods' controllers" });
        patch.push(exempt_namespaces(webhook, blocked_namespaces));
    }
    if blocks_controller {
        blocked.push("writes");
        patch.push(exempt_service_accounts(webhook, own_namespace));
    }
    let object = format!("{}/{}", call.kind.to_string().to_lowercase(), call.caller.metadata.name);
    Some(format!(
        "the webhook {} fails closed on Hookway's own {}, so the relay could not recover from an outage. \
         Exempt them: kubectl patch {} --type json -p {}",
        webhook.name,
        blocked.join(" and "),
        shell_word(&object),
        shell_word(&Value::from(patch).to_string())
    ))
}

impl DeadlockContext<'_> {
    /// Whether `webhook` matches any of `writes` to an object in `namespace` that has these `labels`.
    fn matches_any(
        &self,
        webhook: &Admission,
        namespace: &str,
        writes: &[RequiredWrite],
        labels: &[(&str, &str)],
    ) -> bool {
        let namespace_labels = (self.namespace_labels)(namespace);
        let labels = labels.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        writes.iter().any(|&RequiredWrite { operation, group, resource }| {
            let namespace_labels = Some(&namespace_labels);
            webhook.matches(&Write { operation, group, version: "v1", resource, namespace_labels, labels: &labels })
        })
    }
}

/// Whether the webhook has the condition that [`exempt_service_accounts`] adds. Hookway does not evaluate CEL, so it
/// goes by the condition's name.
fn exempts_hookway(webhook: &Admission) -> bool {
    webhook.match_conditions.iter().flatten().any(|condition| condition.name == EXEMPTION_CONDITION)
}

/// The patch operation that excludes `namespaces` from the webhook's namespace selector.
fn exempt_namespaces(webhook: &Admission, namespaces: Vec<String>) -> Value {
    let selector = webhook.exempting(namespaces);
    match selector.match_expressions.as_deref() {
        // An Event's note is short, so the patch appends to an existing list and does not repeat it.
        Some([_, .., added]) => operation("add", webhook, "namespaceSelector/matchExpressions/-", json!(added)),
        _ => operation("add", webhook, "namespaceSelector", json!(selector)),
    }
}

/// The patch operation that excludes the requests of the ServiceAccounts in `namespace` from the webhook.
fn exempt_service_accounts(webhook: &Admission, namespace: &str) -> Value {
    let expression = format!("!request.userInfo.username.startsWith(\"system:serviceaccount:{namespace}:\")");
    let condition = json!({"name": EXEMPTION_CONDITION, "expression": expression});
    if webhook.has_conditions() {
        operation("add", webhook, "matchConditions/-", condition)
    } else {
        operation("add", webhook, "matchConditions", json!([condition]))
    }
}

fn operation(op: &str, webhook: &Admission, field: &str, value: Value) -> Value {
    json!({"op": op, "path": format!("/webhooks/{}/{field}", webhook.index), "value": value})
}

/// A kind of write that the relay depends on, in the terms of a webhook's rules.
struct RequiredWrite {
    operation: &'static str,
    group: &'static str,
    resource: &'static str,
}

const EXEMPTION_CONDITION: &str = "not-hookway";

const POD_LABELS: [(&str, &str); 2] = [("app.kubernetes.io/name", "hookway"), ("app.kubernetes.io/component", "relay")];
const LEASE_LABELS: [(&str, &str); 2] = [(MANAGED_BY_LABEL, MANAGER), (ROLE_LABEL, RELAY_ROLE)];
const SLICE_LABELS: [(&str, &str); 1] = [(SLICE_MANAGED_BY_LABEL, RELAY_SLICE_MANAGER)];

/// The writes in Hookway's namespace that it takes to get a replica's pod running.
const WRITES_TO_START_A_POD: [RequiredWrite; 4] = [
    RequiredWrite { operation: "CREATE", group: "", resource: "pods" },
    RequiredWrite { operation: "CREATE", group: "", resource: "pods/binding" },
    RequiredWrite { operation: "UPDATE", group: "", resource: "pods/status" },
    RequiredWrite { operation: "CREATE", group: "apps", resource: "replicasets" },
];
/// The writes in Hookway's namespace that it takes for a replica to get a token, pass its canary and become the leader.
/// These objects do not have the pod's labels.
const WRITES_OF_A_NEW_REPLICA: [RequiredWrite; 5] = [
    RequiredWrite { operation: "CREATE", group: "", resource: "serviceaccounts/token" },
    RequiredWrite { operation: "CREATE", group: "", resource: "services" },
    RequiredWrite { operation: "CREATE", group: "coordination.k8s.io", resource: "leases" },
    LEASE_RENEWAL,
    RequiredWrite { operation: "CREATE", group: "discovery.k8s.io", resource: "endpointslices" },
];
const LEASE_RENEWAL: RequiredWrite =
    RequiredWrite { operation: "UPDATE", group: "coordination.k8s.io", resource: "leases" };
/// The controller's writes in the namespaces of relayed Services.
const CONTROLLER_WRITES: [RequiredWrite; 3] = [
    RequiredWrite { operation: "UPDATE", group: "", resource: "services" },
    RequiredWrite { operation: "CREATE", group: "discovery.k8s.io", resource: "endpointslices" },
    RequiredWrite { operation: "UPDATE", group: "discovery.k8s.io", resource: "endpointslices" },
];

#[cfg(test)]
mod tests {
    use hookway_cluster::Kind;
    use hookway_cluster::callers::CallerObject;

    use super::*;

    /// Checks a webhook that matches every operation on `resource`, and has the fields in `extra` too.
    fn check_webhook(resource: &str, extra: Value, relayed_namespaces: &[&str]) -> Option<String> {
        let mut webhook = json!({
            "name": "all",
            "clientConfig": {"service": {"namespace": "a", "name": "b"}},
            "rules": [{"operations": ["*"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": [resource]}],
        });
        webhook.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
        let caller: CallerObject = serde_json::from_value(json!({"metadata": {}, "webhooks": [webhook]})).unwrap();
        let call = ServiceCall::all_in(Kind::ValidatingWebhookConfiguration, &caller).next().unwrap();
        let context = DeadlockContext {
            own_namespace: "h",
            namespace_labels: &|name| Labels::from([(format!("is-{name}"), String::new())]),
            relayed_namespaces: relayed_namespaces.iter().copied().collect(),
        };
        check(&call, &context)
    }

    fn without_label(key: &str) -> Value {
        json!({"matchExpressions": [{"key": key, "operator": "DoesNotExist"}]})
    }

    #[test]
    fn a_webhook_that_exempts_only_the_pods_labels_still_blocks_the_leases() {
        let selectors = json!({
            "objectSelector": without_label("app.kubernetes.io/name"),
            "namespaceSelector": without_label("theirs"),
        });
        let message = check_webhook("*", selectors, &[]).unwrap();
        assert!(message.contains("/namespaceSelector/matchExpressions/-") && !message.contains("theirs"), "{message}");
        assert!(message.contains(r#"["h","kube-system","kube-node-lease"]"#), "{message}");
    }

    #[test]
    fn a_webhook_on_relayed_services_blocks_the_controller_until_it_is_exempted_or_fails_open() {
        let mut extra = json!({"namespaceSelector": without_label("is-h")});
        assert_eq!(check_webhook("services", extra.clone(), &[]), None);
        let message = check_webhook("services", extra.clone(), &["a"]).unwrap();
        assert!(message.contains("Hookway's own writes, ") && message.contains("/matchConditions"), "{message}");

        extra["matchConditions"] = json!([{"name": "not-hookway", "expression": "true"}]);
        assert_eq!(check_webhook("services", extra, &["a"]), None);
        assert_eq!(check_webhook("*", json!({"failurePolicy": "Ignore"}), &["a"]), None);
    }
}
