//! Formatting the report as text for people.

use std::cmp::Reverse;
use std::time::Duration;

use super::causes::{self, Cause, Entry, group};
use super::page::{Marker, Page};
use super::summary::Summary;
use super::{Report, TextStyle};
use crate::call_stage::{CallStage, PassedStage};
use crate::checks::timing::PodTiming;
use crate::diagnose::{Diagnosis, Verdict};
use crate::finding::{Finding, Severity};
use crate::text::short_list;

/// Writes the notes, a paragraph for each cause, the webhooks that were not tested, those that work, and the totals.
pub(super) fn render(report: &Report, style: &TextStyle) -> String {
    let mut writer = ReportWriter {
        page: Page::new(style),
        is_verbose: style.is_verbose,
        shows_stages: style.is_verbose || report.with_verdict(Verdict::Failed).count() == 1,
        has_folded: false,
    };
    for note in &report.notes {
        writer.page.write(0, Marker::NONE, note);
    }
    let causes = causes::worst_first(report);
    for cause in &causes {
        writer.write_cause(cause);
    }
    writer.page.start_paragraph();
    let have_same_reason = |one: &&Diagnosis, other: &&Diagnosis| one.untested == other.untested;
    for webhooks in group(report.with_verdict(Verdict::Untested), have_same_reason) {
        writer.write_untested(&webhooks);
    }
    writer.write_healthy(report.with_verdict(Verdict::Ok).collect());
    if report.failure.is_none() {
        writer.write_summary(&Summary::of(report), &causes);
    }
    writer.page.into_text()
}

struct ReportWriter {
    page: Page,
    is_verbose: bool,
    /// Whether the stages that a failing call passed are listed. For many webhooks, they would bury the causes.
    shows_stages: bool,
    /// Whether anything has been left out that a verbose report has.
    has_folded: bool,
}

impl ReportWriter {
    fn write_cause(&mut self, cause: &Cause<'_>) {
        let Finding { code, severity, .. } = cause.finding();
        let count = match cause.entries.as_slice() {
            [_] => String::new(),
            [Entry { webhook: Some(_), .. }, ..] => format!(", {} webhooks", cause.entries.len()),
            _ => format!(", {} times", cause.entries.len()),
        };
        self.page.start_paragraph();
        self.page.write(0, Marker::for_severity(*severity), &format!("{}{count}", code.name()));

        let shown_count = if self.folds(cause.entries.len(), MAX_UNFOLDED + 1) { MAX_UNFOLDED } else { usize::MAX };
        let (shown, folded) = cause.entries.split_at(shown_count.min(cause.entries.len()));
        for alike in group(shown.iter().copied(), Entry::has_same_evidence) {
            self.page.write(DETAIL_INDENT, Marker::NONE, &format!("Found: {}.", alike[0].finding.evidence));
            for entries in group(alike, |one, other| one.finding.breaks == other.finding.breaks) {
                for entry in &entries {
                    self.write_subject(entry);
                }
                self.page.write(INNER_INDENT, Marker::NONE, &format!("{}.", entries[0].finding.breaks));
            }
        }
        let fix = causes::merge_fixes(shown);
        if !folded.is_empty() {
            let names = object_names(folded.iter().map(|entry| entry.finding.subject.as_str()));
            let is_covered = causes::merge_fixes(&cause.entries) == fix;
            let caveat = if is_covered { "" } else { ", whose own commands are not shown" };
            self.page.write(DETAIL_INDENT, Marker::NONE, &format!("And {} more{caveat}: {names}.", folded.len()));
        }
        if !fix.is_empty() {
            self.page.write(DETAIL_INDENT, Marker::NONE, "Fix:");
        }
        for line in fix {
            self.page.write_fix_line(INNER_INDENT, line);
        }
    }

    fn write_subject(&mut self, Entry { finding, webhook }: &Entry<'_>) {
        let Some(webhook) = webhook else { return self.page.write(DETAIL_INDENT, Marker::ITEM, &finding.subject) };
        self.page.write(DETAIL_INDENT, Marker::ITEM, &heading(webhook, self.shows_stages));
        if self.shows_stages && std::ptr::eq(*finding, &webhook.findings[0]) {
            self.write_stages(webhook);
        }
        // The time of a webhook's only pod adds little to the webhook's own.
        if self.shows_stages || webhook.timings.pods.len() > 1 {
            self.write_pods(INNER_INDENT, webhook);
        }
    }

    /// Lists the stages that a failing call passed, and then the one at which it failed.
    fn write_stages(&mut self, webhook: &Diagnosis) {
        let errors = webhook.findings.iter().filter(|finding| finding.severity == Severity::Error);
        let failures = errors.filter_map(|finding| Some((CallStage::stopped_by(finding.code)?, finding.code)));
        let Some((failed, code)) = failures.min_by_key(|(stage, _)| *stage) else { return };
        for PassedStage { stage, detail } in webhook.passed.iter().filter(|passed| passed.stage < failed) {
            self.page.write(INNER_INDENT, Marker::PASSED, &format!("{:10} {detail}", stage.name()));
        }
        self.page.write(INNER_INDENT, Marker::FAILED, &format!("{:10} {}", failed.name(), code.name()));
    }

    /// Lists the pods' times, starting with the pods that did not answer and then the slowest.
    fn write_pods(&mut self, indent: usize, webhook: &Diagnosis) {
        let mut pods: Vec<_> = webhook.timings.pods.iter().collect();
        pods.sort_by_key(|pod| pod.took.map(Reverse));
        let describe = |pod: &PodTiming| match pod.took {
            Some(time) => format!("{} took {}", pod.address, format_time(time)),
            None => format!("{} gave no valid answer", pod.address),
        };
        let times: Vec<_> = pods.into_iter().map(describe).collect();
        if !times.is_empty() {
            let list = if self.is_verbose { times.join(", ") } else { short_list(times, ", ") };
            self.page.write(indent, Marker::NONE, &format!("Pods: {list}."));
        }
    }

    /// Writes webhooks that were not tested for the same reason.
    fn write_untested(&mut self, webhooks: &[&Diagnosis]) {
        let reason = webhooks[0].verdict_detail();
        let count = with_count(webhooks.len(), "webhook");
        self.page.write(0, Marker::UNTESTED, &format!("{count} not tested: {reason}."));
        if self.folds(webhooks.len(), MAX_UNFOLDED) {
            let names = object_names(webhooks.iter().map(|webhook| webhook.subject.as_str()));
            return self.page.write(DETAIL_INDENT, Marker::ITEM, &names);
        }
        for webhook in webhooks {
            self.page.write(DETAIL_INDENT, Marker::ITEM, &heading(webhook, self.is_verbose));
            if self.is_verbose {
                self.write_pods(INNER_INDENT, webhook);
            }
        }
    }

    fn write_healthy(&mut self, mut webhooks: Vec<&Diagnosis>) {
        webhooks.sort_by_key(|webhook| Reverse(webhook.timings.call));
        if self.folds(webhooks.len(), MAX_UNFOLDED) {
            let Diagnosis { subject, title, timings, .. } = webhooks[0];
            let slowest =
                timings.call.map(|time| format!(" The slowest took {}: {subject}, {title}.", format_time(time)));
            let text = format!("{} webhooks work.{}", webhooks.len(), slowest.unwrap_or_default());
            self.page.write(0, Marker::OK, &text);
            webhooks.retain(|webhook| webhook.has_failed_before);
            if !webhooks.is_empty() {
                let names = object_names(webhooks.iter().map(|webhook| webhook.subject.as_str()));
                self.page.write(DETAIL_INDENT, Marker::NONE, &format!("Some earlier calls to these failed: {names}."));
            }
            return;
        }
        for webhook in webhooks {
            self.page.write(0, Marker::OK, &format!("{}: {}", heading(webhook, true), webhook.verdict_detail()));
            if self.is_verbose || webhook.timings.pods.len() > 1 {
                self.write_pods(DETAIL_INDENT, webhook);
            }
        }
    }

    fn write_summary(&mut self, summary: &Summary, causes: &[Cause<'_>]) {
        self.page.start_paragraph();
        if self.has_folded {
            self.page.write(0, Marker::NONE, "For what is left out, give a webhook's name, or --verbose.");
        }
        // A long report scrolls its first cause off the screen, so the causes are repeated here.
        let errors: Vec<_> = causes.iter().filter(|cause| cause.finding().severity == Severity::Error).collect();
        if errors.len() > 1 {
            let codes = errors.iter().map(|cause| format!("{} ({})", cause.finding().code.name(), cause.entries.len()));
            let codes = codes.collect::<Vec<_>>().join(", ");
            self.page.write(0, Marker::NONE, &format!("{} causes of errors, worst first: {codes}.", errors.len()));
        }
        let Summary { webhooks, ok, failed, untested, errors, warnings } = *summary;
        let totals = format!(
            "{} examined: {ok} ok, {failed} failed, {untested} not tested. {}, {}.",
            with_count(webhooks, "webhook"),
            with_count(errors, "error"),
            with_count(warnings, "warning")
        );
        self.page.write(0, Marker::NONE, &totals);
    }

    /// Decides whether a list of `count` items is folded, and remembers if it is.
    fn folds(&mut self, count: usize, limit: usize) -> bool {
        let folds = !self.is_verbose && count > limit;
        self.has_folded |= folds;
        folds
    }
}

/// Names a webhook, with the time that its call took.
fn heading(webhook: &Diagnosis, has_address: bool) -> String {
    let address = if has_address { format!(" at {}", webhook.address) } else { String::new() };
    let time = webhook.timings.call.map(|time| format!(" ({})", format_time(time))).unwrap_or_default();
    format!("{}, {}{address}{time}", webhook.subject, webhook.title)
}

/// Lists the names in `subjects` without their kinds, and each only once, with how often it occurs.
fn object_names<'a>(subjects: impl Iterator<Item = &'a str>) -> String {
    let names = subjects.map(|subject| subject.split_once('/').map_or(subject, |(_, name)| name));
    let describe =
        |same: &Vec<&str>| if same.len() == 1 { same[0].into() } else { format!("{} ({})", same[0], same.len()) };
    let mut names: Vec<String> = group(names, PartialEq::eq).iter().map(describe).collect();
    if names.len() > MAX_NAMES {
        names.truncate(MAX_NAMES);
        names.push("and others".into());
    }
    names.join(", ")
}

fn format_time(time: Duration) -> String {
    match time.as_millis() {
        milliseconds @ ..1000 => format!("{} ms", milliseconds.max(1)),
        _ => format!("{:.1} s", time.as_secs_f64()),
    }
}

fn with_count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// How many webhooks of one list are shown in full.
const MAX_UNFOLDED: usize = 3;
const MAX_NAMES: usize = 20;
const DETAIL_INDENT: usize = 5;
const INNER_INDENT: usize = 7;
