//! Formatting the report as JSON. Keys may be added, but a released one keeps its name and its meaning.

use std::time::Duration;

use serde_json::{Value, json};

use super::Report;
use super::causes::{self, Entry};
use super::summary::Summary;
use crate::checks::timing::PodTiming;
use crate::diagnose::Diagnosis;
use crate::text::sanitize;

pub(super) fn render(report: &Report) -> Value {
    let Summary { webhooks, errors, warnings, untested, .. } = Summary::of(report);
    let entries = causes::worst_first(report).into_iter().flat_map(|cause| cause.entries);
    json!({
        "findings": entries.map(finding_json).collect::<Value>(),
        "webhooks": report.diagnoses.iter().map(webhook_json).collect::<Value>(),
        "summary": {"webhooks": webhooks, "errors": errors, "warnings": warnings, "untested": untested},
        "serverVersion": report.server_version.as_deref().map(sanitize),
    })
}

fn finding_json(Entry { finding, webhook }: Entry<'_>) -> Value {
    // The subject names only the object, so the message says which of the object's webhooks is meant.
    let prefix = webhook.map(|webhook| format!("{}: ", webhook.title)).unwrap_or_default();
    let fix: Vec<_> = finding.fix.iter().map(|line| sanitize(line)).collect();
    json!({
        "code": finding.code,
        "severity": finding.severity.name(),
        "subject": sanitize(&finding.subject),
        "message": sanitize(&format!("{prefix}{}. {}.", finding.evidence, finding.breaks)),
        "fix": fix.join("\n"),
    })
}

fn webhook_json(webhook: &Diagnosis) -> Value {
    let pod_json = |pod: &PodTiming| json!({"address": sanitize(&pod.address), "seconds": pod.took.map(seconds)});
    json!({
        "subject": sanitize(&webhook.subject),
        "name": webhook.name.as_deref().map(sanitize),
        "verdict": webhook.verdict(),
        "detail": sanitize(webhook.verdict_detail()),
        "seconds": webhook.timings.call.map(seconds),
        "pods": webhook.timings.pods.iter().map(pod_json).collect::<Value>(),
    })
}

/// A time in seconds, to the microsecond.
fn seconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e6
}
