//! Checking for RBAC permissions that Hookway or the doctor's own user lacks.

use std::collections::BTreeSet;

use hookway_base::host;
use hookway_cluster::api::ApiError;

use crate::finding::{Code, Finding, Severity};
use crate::fixes::INSTALL_HOST;
use crate::observations::Observations;
use crate::text::short_list;

/// Reports those of the doctor's own failed reads that RBAC forbade.
pub(crate) fn check_doctor(failed_reads: &[ApiError], severity: Severity) -> Option<Finding> {
    let forbidden: BTreeSet<_> = failed_reads
        .iter()
        .filter(|error| error.is_forbidden())
        .map(|error| format!("cannot {} {}", error.verb(), error.resource()))
        .collect();
    if forbidden.is_empty() {
        return None;
    }
    Some(Finding {
        code: Code::RbacMissing,
        severity,
        subject: "kubeconfig".into(),
        evidence: format!("the doctor's user {}", forbidden.into_iter().collect::<Vec<_>>().join(", ")),
        breaks: "The checks that need those objects were left out".into(),
        fix: vec![
            "# Run the doctor as an administrator:".into(),
            "sudo hookway doctor --kubeconfig /etc/kubernetes/admin.conf".into(),
        ],
    })
}

/// Reports the permissions that the Hookway on this host needs in order to become ready.
pub(super) fn check_hookway(observations: &Observations<'_>) -> Option<Finding> {
    // `/status` gives these only as lines of text. `ApiError::GRANT` is the marker that every release puts in them.
    let missing = &observations.hookway_status.as_ref()?.missing;
    let forbidden: Vec<_> = missing.iter().filter(|line| line.contains(ApiError::GRANT)).collect();
    if forbidden.is_empty() {
        return None;
    }
    Some(Finding {
        code: Code::RbacMissing,
        severity: Severity::Error,
        subject: format!("Host/{}", host::name()),
        evidence: format!("the Hookway on this host is waiting for permissions: {}", short_list(forbidden, "; ")),
        breaks: "It is not ready until they are granted".into(),
        fix: vec!["# This grants them again, as does `kubectl apply -f deploy/rbac.yaml`:".into(), INSTALL_HOST.into()],
    })
}
