//! Adapting a fix to the two kinds of webhook that the usual commands do not fit.

use hookway_base::text::shell_word;

use crate::call_stage::CallStage;
use crate::finding::{Code, Finding};
use crate::webhook::Webhook;

/// Adapts the fix of `finding`, if `webhook` comes from a file or is served by the API server itself.
pub(crate) fn adapt_fix(finding: &mut Finding, webhook: &Webhook) {
    let is_failed_call = CallStage::stopped_by(finding.code).is_some_and(|stage| stage > CallStage::Admission);
    if webhook.is_on_loopback() && is_failed_call && finding.code != Code::ReviewVersion {
        finding.fix = check_aggregated_api(&webhook.call.path);
    }
    if let Some(file) = &webhook.manifest_file {
        // The API has no object of this name, so a command that names it would fail.
        for line in finding.fix.iter_mut().filter(|line| line.contains(&webhook.object_name)) {
            *line = format!("# This webhook is not in the API. Edit {} on each control-plane host.", file.display());
        }
        finding.fix.dedup();
    }
}

fn check_aggregated_api(path: &str) -> Vec<String> {
    let command = match path.split('/').collect::<Vec<_>>().as_slice() {
        ["", "apis", group, version, ..] => {
            format!("kubectl describe apiservice {}", shell_word(&format!("{version}.{group}")))
        }
        _ => "kubectl get apiservices".into(),
    };
    vec![
        "# The API server calls itself for this webhook, so check the aggregated API behind that path:".into(),
        command,
    ]
}
