//! Formatting the report as text for people.

use super::Report;
use crate::call_stage::{CallStage, PassedStage};
use crate::diagnose::Diagnosis;
use crate::finding::{Finding, Severity};
use crate::text::sanitize;

/// Writes the notes, a line for each healthy webhook, a paragraph for everything that has findings, and the totals.
pub(super) fn render(report: &Report, use_colour: bool) -> String {
    let mut writer = ReportWriter { text: String::new(), use_colour };
    for note in &report.notes {
        writer.write_line(0, None, note);
    }
    writer.start_paragraph();
    for diagnosis in report.diagnoses.iter().filter(|diagnosis| diagnosis.findings.is_empty()) {
        writer.write_healthy(diagnosis);
    }
    for diagnosis in report.diagnoses.iter().filter(|diagnosis| !diagnosis.findings.is_empty()) {
        writer.write_unhealthy(diagnosis);
    }
    for finding in &report.cluster_findings {
        writer.start_paragraph();
        writer.write_line(0, Some(Prefix::for_severity(finding.severity)), &finding.subject);
        writer.write_finding(finding);
    }
    if report.failure.is_none() {
        let count = |severity| report.all_findings().filter(|finding| finding.severity == severity).count();
        let webhooks = with_count(report.diagnoses.len(), "webhook");
        let errors = with_count(count(Severity::Error), "error");
        let warnings = with_count(count(Severity::Warning), "warning");
        writer.start_paragraph();
        writer.write_line(0, None, &format!("{webhooks} examined: {errors}, {warnings}."));
    }
    writer.text
}

struct ReportWriter {
    text: String,
    use_colour: bool,
}

impl ReportWriter {
    fn write_healthy(&mut self, diagnosis: &Diagnosis) {
        let (prefix, detail) = match &diagnosis.untested {
            Some(reason) => (Prefix::UNTESTED, Some(reason)),
            None => (Prefix::OK, diagnosis.passed.last().map(|passed| &passed.detail)),
        };
        let detail = detail.map(|detail| format!(": {detail}")).unwrap_or_default();
        self.write_line(0, Some(prefix), &format!("{}{detail}", heading(diagnosis)));
    }

    fn write_unhealthy(&mut self, diagnosis: &Diagnosis) {
        let worst = diagnosis.findings.iter().map(|finding| finding.severity).min().unwrap_or(Severity::Info);
        self.start_paragraph();
        self.write_line(0, Some(Prefix::for_severity(worst)), &heading(diagnosis));

        let first_failure = diagnosis
            .findings
            .iter()
            .filter(|finding| finding.severity == Severity::Error)
            .filter_map(|finding| Some((CallStage::stopped_by(finding.code)?, finding.code)))
            .min_by_key(|(stage, _)| *stage);
        for PassedStage { stage, detail } in &diagnosis.passed {
            if first_failure.is_none_or(|(failed, _)| *stage < failed) {
                self.write_line(DETAIL_INDENT, Some(Prefix::PASSED), &format!("{:10} {detail}", stage.name()));
            }
        }
        if let Some((stage, code)) = first_failure {
            self.write_line(DETAIL_INDENT, Some(Prefix::FAILED), &format!("{:10} {}", stage.name(), code.name()));
        }
        for finding in &diagnosis.findings {
            self.write_finding(finding);
        }
    }

    fn write_finding(&mut self, finding: &Finding) {
        let text = format!("{} {}:", finding.severity.name(), finding.code.name());
        let prefix = Prefix { text: &text, colour: Prefix::for_severity(finding.severity).colour };
        self.write_line(DETAIL_INDENT, Some(prefix), &format!("{}.", finding.evidence));
        self.write_line(DETAIL_INDENT, None, &format!("{}.", finding.breaks));
        for line in &finding.fix {
            self.write_line(FIX_INDENT, None, line);
        }
    }

    fn write_line(&mut self, indent: usize, prefix: Option<Prefix<'_>>, text: &str) {
        let prefix = match prefix {
            Some(Prefix { text, colour }) if self.use_colour => format!("\x1b[{colour}m{text}\x1b[0m "),
            Some(Prefix { text, .. }) => format!("{text} "),
            None => String::new(),
        };
        self.text += &format!("{:indent$}{prefix}{}\n", "", sanitize(text));
    }

    fn start_paragraph(&mut self) {
        if !self.text.is_empty() && !self.text.ends_with("\n\n") {
            self.text.push('\n');
        }
    }
}

/// The coloured text at the start of a line.
struct Prefix<'a> {
    text: &'a str,
    /// An ANSI colour code.
    colour: u8,
}

impl Prefix<'static> {
    const OK: Self = Self { text: "ok  ", colour: GREEN };
    const UNTESTED: Self = Self { text: "?   ", colour: YELLOW };
    const PASSED: Self = Self { text: "✓", colour: GREEN };
    const FAILED: Self = Self { text: "✗", colour: RED };

    fn for_severity(severity: Severity) -> Self {
        match severity {
            Severity::Error => Self { text: "FAIL", colour: RED },
            Severity::Warning => Self { text: "warn", colour: YELLOW },
            Severity::Info => Self { text: "info", colour: YELLOW },
        }
    }
}

fn heading(diagnosis: &Diagnosis) -> String {
    format!("{}, {} at {}", diagnosis.subject, diagnosis.title, diagnosis.address)
}

fn with_count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

const DETAIL_INDENT: usize = 5;
const FIX_INDENT: usize = 7;
const RED: u8 = 31;
const GREEN: u8 = 32;
const YELLOW: u8 = 33;
