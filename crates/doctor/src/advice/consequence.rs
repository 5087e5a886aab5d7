//! Saying what stops working when a webhook has a problem.

use std::collections::BTreeSet;

use hookway_cluster::admission::Admission;
use hookway_cluster::callers::CallKind;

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

fn matched_resources(admission: &Admission) -> String {
    let resources: BTreeSet<_> = admission
        .rules
        .iter()
        .flatten()
        .flat_map(|rule| rule.resources.iter().flatten())
        .map(|name| if name.starts_with('*') { "every resource" } else { name })
        .collect();
    if resources.is_empty() { "what it matches".into() } else { short_list(resources, ", ") }
}
