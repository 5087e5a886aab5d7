//! Reads the doctor's JSON, and compares it with what really happened.

use std::process::Command;

use serde_json::Value;

use super::case::Vantage;
use super::cases::PLAIN;
use super::fixture::Fixture;
use super::oracle::Outcome;
use super::setup::Caller;

/// What one run of `hookway doctor -o json` said.
pub(super) struct Report {
    pub(super) vantage: Vantage,
    exit_code: Option<i32>,
    json: Value,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Verdict {
    Error,
    Untested,
    Ok,
    /// The report does not mention it. That is how it shows a kubelet with no error.
    Absent,
}

/// A way in which a report is wrong about one case.
pub(super) struct Mismatch {
    pub(super) text: String,
    /// Whether the report is true, but says less than it should. That can be because a busy machine made the doctor
    /// run out of time.
    pub(super) is_omission: bool,
}

impl Report {
    pub(super) fn of(vantage: Vantage, mut doctor: Command) -> Self {
        let output = doctor.output().unwrap();
        let json = serde_json::from_slice(&output.stdout)
            .unwrap_or_else(|_| panic!("the doctor printed no JSON: {}", String::from_utf8_lossy(&output.stderr)));
        Self { vantage, exit_code: output.status.code(), json }
    }

    pub(super) fn verdict(&self, fixture: &Fixture) -> Verdict {
        if self.errors_about(fixture).next().is_some() {
            return Verdict::Error;
        }
        match self.entry(fixture)["verdict"].as_str() {
            Some("ok") => Verdict::Ok,
            Some("untested") => Verdict::Untested,
            Some(_) => Verdict::Error,
            None => Verdict::Absent,
        }
    }

    /// Says what is wrong with the report's account of a case whose real call had `outcome`.
    ///
    /// In an outage, the outage may hide a case's own fault, so any code will do. `outage` is then the words for its
    /// cause.
    pub(super) fn mismatch(&self, fixture: &Fixture, outcome: &Outcome, outage: Option<&str>) -> Option<Mismatch> {
        let case = &fixture.case;
        let is_outage = outage.is_some();
        let outage_cause = outage.filter(|_| case.name == PLAIN && self.vantage == Vantage::Host);
        let errors: Vec<_> = self.errors_about(fixture).collect();
        let lacks_code = |code| !errors.iter().any(|error| error["code"] == code);
        let is_listed = fixture.setup.caller != Caller::Kubelet;
        // A conversion can hang for 30 s, and only the metrics, which a reader lacks, tell that from a slow one.
        let may_hang_unseen =
            is_outage && self.vantage == Vantage::ReadOnly && fixture.setup.caller == Caller::Conversion;
        let is_seen = case.seen_from.contains(&self.vantage) && !may_hang_unseen;
        let must_explain = is_seen && !is_outage;
        let (wrong, is_omission) = match (self.verdict(fixture), outcome.is_failure()) {
            (Verdict::Error, false) => ("a false alarm", false),
            (Verdict::Ok, true) => ("false comfort", false),
            (Verdict::Absent, _) if is_listed => ("it is left out", false),
            (Verdict::Error, true) if errors.is_empty() => ("failed, with no error", false),
            (Verdict::Error, true) if is_listed && self.entry(fixture)["verdict"] != "failed" => {
                ("an error, but not failed", false)
            }
            (Verdict::Untested | Verdict::Absent, true) if is_seen => ("no error", true),
            (Verdict::Untested, _) if self.entry(fixture)["detail"].to_string().contains("too busy") => {
                ("too busy", true)
            }
            (Verdict::Untested, false) if is_seen && case.is_confirmed => ("not confirmed", true),
            (Verdict::Error, true) if must_explain && case.code.is_some_and(lacks_code) => ("the wrong code", true),
            (Verdict::Error, true) if must_explain && !self.names(fixture, case.cause) => ("no cause", true),
            (Verdict::Error, true) if outage_cause.is_some_and(|cause| !self.names(fixture, cause)) => {
                ("no cause", true)
            }
            _ => return None,
        };
        let text = format!("{wrong}\n    the API server: {outcome:?}\n    the doctor: {:.700}", self.account(fixture));
        Some(Mismatch { text, is_omission })
    }

    /// Whether the first error about the case has the words `cause` in its message.
    fn names(&self, fixture: &Fixture, cause: &str) -> bool {
        self.errors_about(fixture).next().is_some_and(|error| error["message"].as_str().unwrap().contains(cause))
    }

    /// What the report says about the case, for the message of a failed test.
    fn account(&self, fixture: &Fixture) -> String {
        match self.findings().find(|finding| is_about(finding, fixture)) {
            Some(finding) => format!("{} {} {}", finding["severity"], finding["code"], finding["message"]),
            None => self.entry(fixture)["detail"].to_string(),
        }
    }

    /// The errors that are about none of the cases. Outside an outage, each is a false alarm.
    pub(super) fn stray_errors(&self, fixtures: &[Fixture]) -> Vec<&Value> {
        self.errors().filter(|error| !fixtures.iter().any(|fixture| is_about(error, fixture))).collect()
    }

    pub(super) fn has_right_exit_code(&self) -> bool {
        self.exit_code == Some(self.errors().next().is_some().into())
    }

    /// The lines that are no comments, in the fix of the first error about the case. There is at least one.
    pub(super) fn commands(&self, fixture: &Fixture) -> Result<Vec<&str>, String> {
        commands_of(self.errors_about(fixture).next())
    }

    /// Like [`Self::commands`], for the first error in the report.
    pub(super) fn first_commands(&self) -> Result<Vec<&str>, String> {
        commands_of(self.errors().next())
    }

    fn entry(&self, fixture: &Fixture) -> &Value {
        let mut entries = self.json["webhooks"].as_array().into_iter().flatten();
        entries.find(|entry| entry["subject"] == fixture.setup.subject()).unwrap_or(&Value::Null)
    }

    fn errors_about(&self, fixture: &Fixture) -> impl Iterator<Item = &Value> {
        self.errors().filter(|error| is_about(error, fixture))
    }

    fn errors(&self) -> impl Iterator<Item = &Value> {
        self.findings().filter(|finding| finding["severity"] == "error")
    }

    fn findings(&self) -> impl Iterator<Item = &Value> {
        self.json["findings"].as_array().unwrap().iter()
    }
}

fn commands_of(error: Option<&Value>) -> Result<Vec<&str>, String> {
    let fix = error.ok_or("there is no error to fix")?["fix"].as_str().unwrap();
    let commands: Vec<_> = fix.lines().filter(|line| !line.starts_with('#')).collect();
    if commands.is_empty() { Err(format!("the fix has no command: {fix}")) } else { Ok(commands) }
}

fn is_about(finding: &Value, fixture: &Fixture) -> bool {
    let setup = &fixture.setup;
    if setup.caller == Caller::Kubelet {
        // One finding can list several Nodes.
        let names_node = ["subject", "message"].iter().any(|key| finding[key].as_str().unwrap().contains(setup.node()));
        return finding["code"].as_str().unwrap().contains("kubelet") && names_node;
    }
    finding["subject"] == setup.subject()
}
