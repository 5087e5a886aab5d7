//! Reports of made-up diagnoses.

use std::time::Duration;

use serde_json::json;

use super::*;
use crate::checks::timing::{PodTiming, Timings};
use crate::finding::Code;

/// A fail-closed webhook that works, behind the Service `service`.
fn webhook(name: &str, service: &str) -> Diagnosis {
    Diagnosis {
        subject: format!("ValidatingWebhookConfiguration/{name}"),
        name: Some(format!("{name}.test")),
        title: format!("webhook \"{name}.test\""),
        address: format!("{service}.demo.svc:443"),
        fails_closed: true,
        passed: vec![CallStage::Review.passed("it answers".into())],
        findings: Vec::new(),
        untested: None,
        is_never_called: false,
        has_failed_before: false,
        timings: Timings::default(),
        fails_only_elsewhere: false,
    }
}

fn with_finding(mut webhook: Diagnosis, severity: Severity, code: Code, fix: &[&str]) -> Diagnosis {
    webhook.findings.push(Finding {
        code,
        severity,
        subject: webhook.subject.clone(),
        evidence: format!("calling {} at {} failed", webhook.title, webhook.address),
        breaks: "Writes are refused".into(),
        fix: fix.iter().map(|line| line.to_string()).collect(),
    });
    webhook
}

fn failing(name: &str, service: &str, code: Code, fix: &[&str]) -> Diagnosis {
    with_finding(webhook(name, service), Severity::Error, code, fix)
}

fn untested(name: &str) -> Diagnosis {
    Diagnosis { untested: Some("dry runs are forbidden".into()), ..webhook(name, name) }
}

fn report(diagnoses: impl IntoIterator<Item = Diagnosis>) -> Report {
    Report { diagnoses: diagnoses.into_iter().collect(), ..Report::default() }
}

fn codes(report: &Report) -> Vec<Value> {
    report.json()["findings"].as_array().unwrap().iter().map(|finding| finding["code"].clone()).collect()
}

#[test]
fn an_untested_webhook_is_all_clear_only_if_it_is_never_called() {
    assert!(!report([untested("a")]).is_all_clear());
    assert!(report([Diagnosis { is_never_called: true, ..untested("a") }]).is_all_clear());
}

#[test]
fn errors_that_block_the_most_come_first() {
    let report = report([
        with_finding(webhook("a", "a"), Severity::Warning, Code::TlsExpiring, &[]),
        Diagnosis { fails_closed: false, ..failing("b", "b", Code::ServiceMissing, &[]) },
        failing("c", "c", Code::PortMissing, &[]),
        failing("d", "d", Code::NoRoute, &[]),
        failing("e", "e", Code::NoRoute, &[]),
    ]);
    assert_eq!(codes(&report), ["no-route", "no-route", "port-missing", "service-missing", "tls-expiring"]);
}

#[test]
fn a_webhooks_first_fix_stays_ahead_of_its_second_however_common_that_is() {
    let both = with_finding(failing("a", "a", Code::SelfDeadlock, &[]), Severity::Error, Code::NoEndpoints, &[]);
    let report = report([failing("b", "b", Code::NoEndpoints, &[]), both]);
    assert_eq!(codes(&report), ["self-deadlock", "no-endpoints", "no-endpoints"]);
}

#[test]
fn one_cause_is_described_once_with_every_webhooks_commands_in_order() {
    let broken = |name: &str| {
        let fix = ["# Unblock it:", &format!("suspend {name}"), "scale hook", &format!("resume {name}")];
        failing(name, "hook", Code::NoEndpoints, &fix)
    };
    let text = report(["a", "b"].map(broken)).text(false);
    assert_eq!(text.matches("Found: ").count(), 1, "{text}");
    let fix: Vec<_> = text.lines().map(str::trim).skip_while(|line| *line != "Fix:").skip(1).take(7).collect();
    assert_eq!(fix, ["# Unblock it:", "suspend a", "suspend b", "scale hook", "resume a", "resume b", ""]);
}

#[test]
fn fixes_are_merged_only_where_their_steps_agree() {
    let text = report([
        failing("a", "hook", Code::NoRoute, &["# Unblock:", "suspend", "# One:", "one a", "# Then:", "resume"]),
        failing("b", "hook", Code::NoRoute, &["# Unblock:", "suspend", "# Two:", "two b"]),
        failing("c", "hook", Code::NoRoute, &["# Unblock:", "suspend", "# Two:", "two c", "# Then:", "resume"]),
    ])
    .text(false);
    let fix = text.lines().map(str::trim).skip_while(|line| *line != "Fix:").take_while(|line| !line.is_empty());
    let commands: Vec<_> = fix.skip(1).filter(|line| !line.starts_with('#')).collect();
    assert_eq!(commands, ["suspend", "one a", "resume", "suspend", "two b", "two c", "resume"]);
}

#[test]
fn one_code_with_different_fixes_is_two_causes() {
    let webhooks = [failing("a", "a", Code::NoRoute, &["# Do this."]), failing("b", "b", Code::NoRoute, &["# Not."])];
    assert_eq!(report(webhooks).text(false).matches("FAIL no-route").count(), 2);
}

#[test]
fn folded_webhooks_are_named_and_their_missing_commands_are_admitted() {
    let broken = |name| failing(name, name, Code::ServiceMissing, &["# Remove it:", &format!("delete {name}")]);
    let report = report(["a", "b", "c", "d", "e"].map(broken));
    let text = report.text(false);
    assert!(text.contains("And 2 more, whose own commands are not shown: d, e."), "{text}");
    assert!(report.styled_text(&TextStyle { is_verbose: true, ..TextStyle::default() }).contains("delete e"));
}

#[test]
fn healthy_webhooks_fold_into_one_line_with_the_slowest() {
    let timed = |milliseconds| Diagnosis {
        timings: Timings { call: Some(Duration::from_millis(milliseconds)), ..Timings::default() },
        ..webhook(&format!("w{milliseconds}"), "hook")
    };
    let text = report([5, 1200, 7, 9].map(timed)).text(false);
    assert!(text.starts_with("ok   4 webhooks work. The slowest took 1.2 s: ValidatingWebhookConfiguration/w1200,"));
    assert!(!text.contains("w5"), "{text}");
}

#[test]
fn folding_does_not_hide_that_earlier_calls_failed() {
    let healthy = |name| Diagnosis { has_failed_before: name == "c", ..webhook(name, name) };
    assert!(report(["a", "b", "c", "d"].map(healthy)).text(false).contains("Some earlier calls to these failed: c."));
}

#[test]
fn pods_that_gave_no_answer_are_listed_first() {
    let pod =
        |address: &str, time: Option<u64>| PodTiming { address: address.into(), took: time.map(Duration::from_millis) };
    let pods = vec![pod("a:1", Some(2)), pod("b:1", None), pod("c:1", Some(30))];
    let report = report([Diagnosis { timings: Timings { call: None, pods }, ..webhook("a", "a") }]);
    assert!(report.text(false).contains("Pods: b:1 gave no valid answer, c:1 took 30 ms, a:1 took 2 ms."));
    assert_eq!(report.json()["webhooks"][0]["pods"][2], json!({"address": "c:1", "seconds": 0.03}));
}

#[test]
fn the_summary_counts_an_untested_webhook_even_if_it_has_a_warning() {
    let warned = with_finding(untested("b"), Severity::Warning, Code::BadReply, &[]);
    let report = report([untested("a"), warned, webhook("c", "c"), failing("d", "d", Code::NoRoute, &[])]);
    assert!(report.text(false).ends_with("4 webhooks examined: 1 ok, 1 failed, 2 not tested. 1 error, 1 warning.\n"));
    let json = report.json();
    assert_eq!(json["summary"], json!({"webhooks": 4, "errors": 1, "warnings": 1, "untested": 2}));
    assert_eq!([0, 1, 2, 3].map(|index| &json["webhooks"][index]["verdict"]), ["untested", "untested", "ok", "failed"]);
}

#[test]
fn only_tested_webhooks_without_warnings_are_all_clear() {
    let noted = |severity| with_finding(webhook("a", "a"), severity, Code::TlsExpiring, &[]);
    assert!(report([webhook("a", "a"), noted(Severity::Info)]).is_all_clear());
    for webhook in [untested("a"), noted(Severity::Warning), noted(Severity::Error)] {
        assert!(!report([webhook]).is_all_clear());
    }
}
