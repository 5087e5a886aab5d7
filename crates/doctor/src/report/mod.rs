//! The doctor's report, and its JSON form. `terminal` formats it for people.

mod terminal;

use serde_json::{Value, json};

use crate::call_stage::CallStage;
use crate::deprecated::ReleasedFindings;
use crate::diagnose::Diagnosis;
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

    /// The findings as the document that `-o json` prints.
    pub fn json(&self) -> Value {
        let mut findings = Vec::new();
        for diagnosis in &self.diagnoses {
            // The subject names only the object, so the message says which of the object's webhooks is meant.
            let prefix = format!("{}: ", diagnosis.title);
            findings.extend(diagnosis.findings.iter().map(|finding| finding_json(finding, &prefix)));
        }
        findings.extend(self.cluster_findings.iter().map(|finding| finding_json(finding, "")));
        json!({"findings": findings})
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
        terminal::render(self, colour)
    }
}

fn finding_json(finding: &Finding, message_prefix: &str) -> Value {
    let fix: Vec<_> = finding.fix.iter().map(|line| sanitize(line)).collect();
    json!({
        "code": finding.code,
        "severity": finding.severity.name(),
        "subject": sanitize(&finding.subject),
        "message": sanitize(&format!("{message_prefix}{}. {}.", finding.evidence, finding.breaks)),
        "fix": fix.join("\n"),
    })
}
