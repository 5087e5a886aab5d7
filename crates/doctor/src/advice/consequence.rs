//! Saying what stops working when a webhook has a problem.

use std::collections::BTreeSet;

use hookway_cluster::admission::{Admission, Labels, selects};
use hookway_cluster::callers::CallKind;
use k8s_openapi::api::admissionregistration::v1::RuleWithOperations;

use crate::finding::Code;
use crate::problem::Problem;
use crate::text::short_list;
use crate::webhook::Webhook;

/// The sentence, without a full stop, that says what `problem` breaks.
pub(super) fn describe(problem: &Problem, webhook: &Webhook) -> String {
    let effect = effect_of_failed_calls(problem.code, webhook);
    match problem.code {
        Code::SelfDeadlock => {
            "Once those pods are gone, as after a full restart, they can never be created again".into()
        }
        Code::Suspended => {
            let resources = webhook.admission().map(matched_resources).unwrap_or_default();
            format!("Its policy is not enforced: writes of {resources} go through without it")
        }
        Code::SuspensionUndone => "The API server calls it again".into(),
        Code::TlsExpiring => format!("From then on, {effect}"),
        _ if problem.is_error() => format!("As a result, {effect}"),
        _ => format!("Whenever a call fails for this reason, {effect}"),
    }
}

fn effect_of_failed_calls(code: Code, webhook: &Webhook) -> String {
    match &webhook.call.kind {
        // A webhook whose plugin is off is not called at all, so its failure policy does not apply.
        CallKind::Admission(admission) if admission.fails_closed() && code != Code::AdmissionPluginOff => {
            format!("writes of {} are refused", matched_resources(admission))
        }
        CallKind::Admission(admission) => {
            format!("writes of {} go through without it, and nobody is told", matched_resources(admission))
        }
        CallKind::Conversion { resource, .. } => format!(
            "{} cannot be read or written in other versions, garbage collection stops at the controller manager's \
             next start, and namespaces stay Terminating",
            resource.plural
        ),
        CallKind::Aggregation { .. } => {
            let serves_metrics = webhook.object_name.ends_with(".metrics.k8s.io");
            let metrics = if serves_metrics { "kubectl top and autoscaling fail, " } else { "" };
            format!("its API is unavailable: {metrics}discovery reports errors, and namespaces stay Terminating")
        }
    }
}

/// Describes what the webhook's rules match, and says so if selectors or conditions pick only some of it.
fn matched_resources(admission: &Admission) -> String {
    let mut resources = BTreeSet::new();
    for rule in admission.rules.iter().flatten() {
        resources.extend(rule.resources.iter().flatten().map(|pattern| describe_resource(pattern, rule)));
    }
    if resources.is_empty() {
        return "what it matches".into();
    }
    let unlabelled = Labels::new();
    let is_selective = admission.has_conditions()
        || !admission.selects_namespace(&unlabelled)
        || !selects(admission.object_selector.as_ref(), &unlabelled);
    format!("{}{}", short_list(resources, ", "), if is_selective { " that it selects" } else { "" })
}

/// Puts one of a rule's `resources` into words. A wildcard reaches only as far as the rule's groups and scope.
fn describe_resource(pattern: &str, rule: &RuleWithOperations) -> String {
    let what = match pattern.split_once('/').unwrap_or((pattern, "*")) {
        ("*", "*") => "resource".into(),
        ("*", subresource) => format!("{subresource} subresource"),
        _ => return pattern.into(),
    };
    let scope = match rule.scope.as_deref() {
        Some("Namespaced") => "namespaced ",
        Some("Cluster") => "cluster-scoped ",
        _ => "",
    };
    let groups = rule.api_groups.as_deref().unwrap_or_default();
    if groups.is_empty() || groups.iter().any(|group| group == "*") {
        return format!("every {scope}{what}");
    }
    let names = groups.iter().map(|group| if group.is_empty() { "the core group" } else { group });
    format!("every {scope}{what} in {}", names.collect::<Vec<_>>().join(" and "))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_wildcard_is_described_within_its_groups_and_scope() {
        for (groups, resource, scope, expected) in [
            (json!(["widgets.example.test"]), "*", "*", "every resource in widgets.example.test"),
            (json!(["", "apps"]), "*/*", "*", "every resource in the core group and apps"),
            (json!(["*"]), "*", "*", "every resource"),
            (json!(["*"]), "*", "Namespaced", "every namespaced resource"),
            (json!(["*"]), "*/scale", "*", "every scale subresource"),
            (json!([""]), "pods/*", "*", "pods/*"),
        ] {
            let rules = json!([{"apiGroups": groups, "resources": [resource], "scope": scope}]);
            assert_eq!(matched_resources(&serde_json::from_value(json!({"rules": rules})).unwrap()), expected);
        }
    }
}
