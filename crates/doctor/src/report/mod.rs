//! The doctor's report. `causes` groups and orders its findings, and `json` and `terminal` format it.

mod causes;
mod json;
mod page;
mod summary;
mod terminal;
mod wrap;

use serde_json::Value;

use self::summary::Summary;
use crate::call_stage::CallStage;
use crate::deprecated::ReleasedFindings;
use crate::diagnose::{Diagnosis, Verdict};
use crate::finding::{Code, Finding, Severity};
use crate::text::sanitize;

/// The result of one run of the doctor.
#[derive(Default)]
pub struct Report {
    /// Why the doctor could not examine any webhook, if it could not.
    pub failure: Option<String>,
    /// Sentences that say where the doctor tested from, and which checks it left out.
    pub(crate) notes: Vec<String>,
    pub(crate) diagnoses: Vec<Diagnosis>,
    /// The findings that are not about any one webhook.
    pub(crate) cluster_findings: Vec<Finding>,
    pub(crate) released_findings: ReleasedFindings,
    /// The API server's version, if it is known.
    pub(crate) server_version: Option<String>,
}

/// How a [`Report`] is formatted as text.
#[non_exhaustive]
pub struct TextStyle {
    /// Whether to use ANSI colours.
    pub use_colour: bool,
    /// The width to wrap lines to. A single word that is wider, such as a patch in a command, stays whole.
    pub columns: usize,
    /// Whether to list every webhook in full. Otherwise, long lists are folded.
    pub is_verbose: bool,
}

impl Report {
    /// Every finding, starting with those about webhooks.
    pub(crate) fn all_findings(&self) -> impl Iterator<Item = &Finding> {
        self.diagnoses.iter().flat_map(|diagnosis| &diagnosis.findings).chain(&self.cluster_findings)
    }

    /// Whether any finding is an error.
    pub fn has_errors(&self) -> bool {
        self.all_findings().any(|finding| finding.severity == Severity::Error)
    }

    /// Whether every webhook that the API server may call was tested, and there is neither an error nor a warning.
    pub fn is_all_clear(&self) -> bool {
        self.failure.is_none()
            && matches!(Summary::of(self), Summary { errors: 0, warnings: 0, .. })
            && self.with_verdict(Verdict::Untested).all(|webhook| webhook.is_never_called)
    }

    /// Whether the API server reaches the Services that it calls. It is `None` if no webhook shows either way.
    pub fn reaches_services(&self) -> Option<bool> {
        let has_no_path = |finding: &Finding| {
            finding.code.is_unreachable() || matches!(finding.code, Code::GatewayMissing | Code::AgentMissing)
        };
        let mut reaches = None;
        for diagnosis in self.diagnoses.iter().filter(|diagnosis| diagnosis.has_passed(CallStage::Service)) {
            if !diagnosis.fails_only_elsewhere && diagnosis.findings.iter().any(has_no_path) {
                return Some(false);
            }
            if diagnosis.has_passed(CallStage::Tls) {
                reaches = Some(true);
            }
        }
        reaches
    }

    /// The document that `-o json` prints.
    pub fn json(&self) -> Value {
        json::render(self)
    }

    /// The lines that the JSON leaves out: where the doctor tested from, and what it could not test.
    pub fn remarks(&self) -> Vec<String> {
        let mut remarks = self.notes.clone();
        for Diagnosis { subject, title, untested, .. } in &self.diagnoses {
            if let Some(reason) = untested {
                remarks.push(format!("Not fully tested: {subject}, {title}: {reason}."));
            }
        }
        remarks.iter().map(|line| sanitize(line)).collect()
    }

    /// The report as text for people, with ANSI colours if `colour` is set.
    pub fn text(&self, colour: bool) -> String {
        self.styled_text(&TextStyle { use_colour: colour, ..TextStyle::default() })
    }

    /// The report as text for people.
    pub fn styled_text(&self, style: &TextStyle) -> String {
        terminal::render(self, style)
    }

    fn with_verdict(&self, verdict: Verdict) -> impl Iterator<Item = &Diagnosis> {
        self.diagnoses.iter().filter(move |diagnosis| diagnosis.verdict() == verdict)
    }
}

impl Default for TextStyle {
    fn default() -> Self {
        Self { use_colour: false, columns: 100, is_verbose: false }
    }
}

#[cfg(test)]
mod tests;
