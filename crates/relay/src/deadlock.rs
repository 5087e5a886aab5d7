//! Webhooks that could keep the relay from coming back, and so must not depend on it.

use hookway_base::text::shell_word;
use hookway_cluster::admission::{Admission, Labels, Write};
use hookway_cluster::relayed::MANAGED_BY;
use hookway_cluster::well_known::{RELAY_ROLE, ROLE_LABEL};
use serde_json::json;

use crate::objects::ServiceCall;

pub(crate) struct DeadlockContext<'a> {
    pub(crate) namespace: &'a str,
    pub(crate) labels_of: &'a (dyn Fn(&str) -> Labels + Sync),
    /// Those of the Services that are, or are to be, relayed.
    pub(crate) relayed_namespaces: Vec<&'a str>,
}

/// What `reference` gates, and the command that ends that. `None` if it gates nothing of Hookway's.
pub(crate) fn objection(reference: &ServiceCall<'_>, own: &DeadlockContext<'_>) -> Option<String> {
    let admission = reference.admission.as_ref().filter(|admission| admission.fails_closed())?;
    let sees = |namespace: &str, writes: &[(&str, &str, &str)], labels: &[(&str, &str)]| {
        let (namespace_labels, labels) = (
            (own.labels_of)(namespace),
            labels.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect(),
        );
        writes.iter().any(|(operation, group, resource)| {
            admission.matches(&Write {
                operation,
                group,
                version: "v1",
                resource,
                namespace_labels: Some(&namespace_labels),
                labels: &labels,
            })
        })
    };
    let gates_pods = sees(own.namespace, &TO_RUN, &POD_LABELS)
        || [&[][..], &LEASE_LABELS, &[MANAGED_BY]].iter().any(|labels| sees(own.namespace, &TO_LEAD, labels));
    // No relay's pod is made or placed without the controller manager, the scheduler and a live node.
    let system = SYSTEM.into_iter().filter(|namespace| sees(namespace, &[RENEWAL], &[]));
    let namespaces = Vec::from_iter(gates_pods.then_some(own.namespace).into_iter().chain(system).map(String::from));
    let gates_writes = !is_exempt(admission)
        && own.relayed_namespaces.iter().any(|namespace| sees(namespace, &TO_RELAY, &[MANAGED_BY]));

    let at = |field: &str, value| json!({"op": "add", "path": format!("/webhooks/{}/{field}", admission.index), "value": value});
    let expression = format!("!request.userInfo.username.startsWith(\"system:serviceaccount:{}:\")", own.namespace);
    let condition = json!({"name": EXEMPTION, "expression": expression});
    let selector = admission.exempting(namespaces.clone());
    // An Event is short, so the patch repeats no list that is already there.
    let exempt_pods = match selector.match_expressions.as_deref() {
        Some([_, .., added]) => at("namespaceSelector/matchExpressions/-", json!(added)),
        _ => at("namespaceSelector", json!(selector)),
    };
    let exempt_writes = match admission.has_conditions() {
        true => at("matchConditions/-", condition),
        false => at("matchConditions", json!([condition])),
    };
    let pods = if gates_pods { "pods" } else { "pods' controllers" };
    let needed = [(!namespaces.is_empty(), pods, exempt_pods), (gates_writes, "writes", exempt_writes)];
    let (gated, patch): (Vec<_>, Vec<_>) =
        needed.into_iter().filter(|(is_gated, ..)| *is_gated).map(|(_, what, operation)| (what, operation)).unzip();
    // The list may have changed by the time that this is pasted.
    let guard = json!({"op": "test", "path": format!("/webhooks/{}/name", admission.index), "value": admission.name});
    let patch = [vec![guard], patch].concat();
    let object =
        shell_word(&format!("{}/{}", reference.kind.to_string().to_lowercase(), reference.caller.metadata.name));
    (!gated.is_empty()).then(|| {
        format!(
            "the webhook {} fails closed on Hookway's own {}, so the relay could not recover from an outage. Exempt them: kubectl patch {object} --type json -p {}",
            admission.name,
            gated.join(" and "),
            shell_word(&json!(patch).to_string())
        )
    })
}

fn is_exempt(admission: &Admission) -> bool {
    admission.match_conditions.iter().flatten().any(|condition| condition.name == EXEMPTION)
}

/// The name of the match condition that leaves out Hookway's own requests.
const EXEMPTION: &str = "not-hookway";
const POD_LABELS: [(&str, &str); 2] = [("app.kubernetes.io/name", "hookway"), ("app.kubernetes.io/component", "relay")];
const LEASE_LABELS: [(&str, &str); 2] = [("app.kubernetes.io/managed-by", "hookway"), (ROLE_LABEL, RELAY_ROLE)];
/// In Hookway's namespace: what it takes for a relay's pod to run.
const TO_RUN: [(&str, &str, &str); 4] = [
    ("CREATE", "", "pods"),
    ("CREATE", "", "pods/binding"),
    ("UPDATE", "", "pods/status"),
    ("CREATE", "apps", "replicasets"),
];
/// And to prove itself and lead. These objects do not have the pod's labels.
const TO_LEAD: [(&str, &str, &str); 5] = [
    ("CREATE", "", "serviceaccounts/token"),
    ("CREATE", "", "services"),
    ("CREATE", "coordination.k8s.io", "leases"),
    RENEWAL,
    ("CREATE", "discovery.k8s.io", "endpointslices"),
];
const RENEWAL: (&str, &str, &str) = ("UPDATE", "coordination.k8s.io", "leases");
const SYSTEM: [&str; 2] = ["kube-system", "kube-node-lease"];
/// In the namespaces of relayed Services.
const TO_RELAY: [(&str, &str, &str); 3] = [
    ("UPDATE", "", "services"),
    ("CREATE", "discovery.k8s.io", "endpointslices"),
    ("UPDATE", "discovery.k8s.io", "endpointslices"),
];

#[cfg(test)]
mod tests {
    use hookway_cluster::Kind;

    use super::*;
    use crate::objects::Caller;

    #[test]
    fn a_webhook_that_spares_only_the_pods_labels_still_gates_the_leases() {
        let not = |key: &str| json!({"matchExpressions": [{"key": key, "operator": "DoesNotExist"}]});
        let webhook = json!({
            "name": "all", "clientConfig": {"service": {"namespace": "a", "name": "b"}},
            "rules": [{"operations": ["*"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*"]}],
            "objectSelector": not("app.kubernetes.io/name"), "namespaceSelector": not("theirs"),
        });
        let caller: Caller = serde_json::from_value(json!({"metadata": {}, "webhooks": [webhook]})).unwrap();
        let own = DeadlockContext { namespace: "h", labels_of: &|_| Labels::new(), relayed_namespaces: vec![] };
        let said = objection(&caller.references(Kind::ValidatingWebhookConfiguration)[0], &own).unwrap();
        assert!(said.contains("/namespaceSelector/matchExpressions/-") && !said.contains("theirs"), "{said}");
        assert!(said.contains(r#"["h","kube-system","kube-node-lease"]"#), "{said}");
    }
}
