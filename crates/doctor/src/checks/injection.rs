//! Reporting the pods that asked for a sidecar and have none.

use hookway_base::text::shell_word;

use crate::finding::{Code, Finding, Severity};
use crate::inventory::pods::UninjectedPod;
use crate::observations::Observations;

/// Returns one finding for each such pod.
pub(super) fn check(observations: &Observations<'_>) -> Vec<Finding> {
    observations.uninjected_pods.iter().map(injection_missed).collect()
}

fn injection_missed(pod: &UninjectedPod) -> Finding {
    let UninjectedPod { namespace, name, sidecar, has_owner } = pod;
    let remedy = if *has_owner { "Delete it, so that its owner replaces it" } else { "Delete it, and create it again" };
    Finding {
        code: Code::InjectionMissed,
        severity: Severity::Warning,
        subject: format!("Pod/{namespace}/{name}"),
        evidence: format!("it asks for the sidecar {sidecar:.100}, and was not injected"),
        breaks: "It runs without that sidecar for as long as it lives".into(),
        fix: vec![
            format!(
                "# It was created while the injector was not being called, or was skipped with a warning. {remedy}:"
            ),
            format!("kubectl -n {} delete pod {}", shell_word(namespace), shell_word(name)),
        ],
    }
}
