//! The totals at the end of the report.

use super::Report;
use crate::diagnose::Verdict;
use crate::finding::Severity;

/// How many webhooks have each verdict, and how many findings have each severity.
pub(super) struct Summary {
    pub(super) webhooks: usize,
    pub(super) ok: usize,
    pub(super) failed: usize,
    pub(super) untested: usize,
    pub(super) errors: usize,
    pub(super) warnings: usize,
}

impl Summary {
    pub(super) fn of(report: &Report) -> Self {
        let findings = |severity| report.all_findings().filter(|finding| finding.severity == severity).count();
        Self {
            webhooks: report.diagnoses.len(),
            ok: report.with_verdict(Verdict::Ok).count(),
            failed: report.with_verdict(Verdict::Failed).count(),
            untested: report.with_verdict(Verdict::Untested).count(),
            errors: findings(Severity::Error),
            warnings: findings(Severity::Warning),
        }
    }
}
