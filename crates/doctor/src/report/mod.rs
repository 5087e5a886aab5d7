//! The result, for people and as JSON.

use serde_json::{Value, json};

use crate::finding::{Code, Finding, Severity, safe};

#[derive(Default)]
pub struct Report {
    /// Why the doctor could not look.
    pub failure: Option<String>,
    /// Where it looked from, and what it left out.
    pub(crate) notes: Vec<String>,
    pub(crate) diagnoses: Vec<Diagnosis>,
    /// Findings that are about no one webhook.
    pub(crate) others: Vec<Finding>,
}

/// One webhook's way, as far as it went.
pub(crate) struct Diagnosis {
    pub(crate) subject: String,
    pub(crate) title: String,
    pub(crate) address: String,
    pub(crate) passed: Vec<(CallStage, String)>,
    pub(crate) findings: Vec<Finding>,
    /// Why the rest of the way is unknown.
    pub(crate) untested: Option<String>,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum CallStage {
    Admission,
    Service,
    Port,
    Endpoints,
    Route,
    Connect,
    Tls,
    Review,
}

impl Report {
    pub fn findings(&self) -> impl Iterator<Item = &Finding> {
        self.diagnoses.iter().flat_map(|walk| &walk.findings).chain(&self.others)
    }

    pub fn has_errors(&self) -> bool {
        self.findings().any(|finding| finding.severity == Severity::Error)
    }

    /// Whether the API server reaches the Services that it calls. `None` if no call shows it.
    pub fn reaches_services(&self) -> Option<bool> {
        let has = |walk: &Diagnosis, step| walk.passed.iter().any(|(passed, _)| *passed == step);
        let mut to_services = self.diagnoses.iter().filter(|walk| has(walk, CallStage::Service));
        if to_services.clone().flat_map(|walk| &walk.findings).any(|finding| finding.code.is_unreachable()) {
            return Some(false);
        }
        to_services.any(|walk| has(walk, CallStage::Tls)).then_some(true)
    }

    pub fn json(&self) -> Value {
        let of_webhooks =
            self.diagnoses.iter().flat_map(|walk| walk.findings.iter().map(|one| one.json(Some(&walk.title))));
        json!({"findings": Value::from_iter(of_webhooks.chain(self.others.iter().map(|one| one.json(None))))})
    }

    /// What the JSON leaves out: where the doctor looked from, and what it could not test.
    pub fn remarks(&self) -> Vec<String> {
        let untested = self.diagnoses.iter().filter_map(|walk| {
            Some(format!("Not fully tested: {}, {}: {}.", walk.subject, walk.title, walk.untested.as_ref()?))
        });
        self.notes.iter().cloned().chain(untested).map(|line| safe(&line)).collect()
    }

    pub fn text(&self, colour: bool) -> String {
        let mut page = Page { text: String::new(), colour };
        self.notes.iter().for_each(|note| page.line(0, None, note));
        let (healthy, ailing): (Vec<_>, Vec<_>) = self.diagnoses.iter().partition(|walk| walk.findings.is_empty());
        page.gap();
        healthy.iter().for_each(|walk| page.healthy(walk));
        ailing.iter().for_each(|walk| page.ailing(walk));
        for finding in &self.others {
            page.gap();
            page.line(0, Some(verdict(finding.severity)), &finding.subject);
            page.finding(finding);
        }
        if self.failure.is_none() {
            let count = |severity| self.findings().filter(|finding| finding.severity == severity).count();
            let (errors, warnings) =
                (counted(count(Severity::Error), "error"), counted(count(Severity::Warning), "warning"));
            page.gap();
            page.line(
                0,
                None,
                &format!("{} examined: {errors}, {warnings}.", counted(self.diagnoses.len(), "webhook")),
            );
        }
        page.text
    }
}

struct Page {
    text: String,
    colour: bool,
}

/// A word, and its colour.
type Mark<'a> = (&'a str, u8);

impl Page {
    fn healthy(&mut self, walk: &Diagnosis) {
        let last = walk.passed.last().map(|(_, detail)| detail);
        let mark = if walk.untested.is_some() { ("?   ", YELLOW) } else { ("ok  ", GREEN) };
        let detail = walk.untested.as_ref().or(last).map(|detail| format!(": {detail}")).unwrap_or_default();
        self.line(0, Some(mark), &format!("{}, {} at {}{detail}", walk.subject, walk.title, walk.address));
    }

    fn ailing(&mut self, walk: &Diagnosis) {
        let worst = walk.findings.iter().map(|finding| finding.severity).min().unwrap_or(Severity::Info);
        self.gap();
        self.line(0, Some(verdict(worst)), &format!("{}, {} at {}", walk.subject, walk.title, walk.address));
        let errors = walk.findings.iter().filter(|finding| finding.severity == Severity::Error);
        let failed =
            errors.filter_map(|finding| Some((step_of(finding.code)?, finding.code))).min_by_key(|(step, _)| *step);
        let name = |step: CallStage| format!("{step:?}").to_lowercase();
        for (step, detail) in walk.passed.iter().filter(|(step, _)| failed.is_none_or(|(failed, _)| *step < failed)) {
            self.line(5, Some(("✓", GREEN)), &format!("{:10} {detail}", name(*step)));
        }
        if let Some((step, code)) = failed {
            self.line(5, Some(("✗", RED)), &format!("{:10} {}", name(step), code.name()));
        }
        walk.findings.iter().for_each(|finding| self.finding(finding));
    }

    fn finding(&mut self, finding: &Finding) {
        let label = format!("{} {}:", finding.severity.name(), finding.code.name());
        self.line(5, Some((&label, verdict(finding.severity).1)), &format!("{}.", finding.evidence));
        self.line(5, None, &format!("{}.", finding.breaks));
        finding.fix.iter().for_each(|line| self.line(7, None, line));
    }

    fn line(&mut self, indent: usize, mark: Option<Mark<'_>>, text: &str) {
        let mark = match mark {
            Some((word, colour)) if self.colour => format!("\x1b[{colour}m{word}\x1b[0m "),
            Some((word, _)) => format!("{word} "),
            None => String::new(),
        };
        self.text += &format!("{:indent$}{mark}{}\n", "", safe(text));
    }

    fn gap(&mut self) {
        if !self.text.is_empty() && !self.text.ends_with("\n\n") {
            self.text.push('\n');
        }
    }
}

fn verdict(severity: Severity) -> Mark<'static> {
    match severity {
        Severity::Error => ("FAIL", RED),
        Severity::Warning => ("warn", YELLOW),
        Severity::Info => ("info", YELLOW),
    }
}

/// `None` for what is wrong beside the way, and not on it.
fn step_of(code: Code) -> Option<CallStage> {
    use Code::*;
    Some(match code {
        AdmissionPluginOff => CallStage::Admission,
        ServiceMissing | ServiceType => CallStage::Service,
        PortMissing => CallStage::Port,
        NoEndpoints | NoneReady => CallStage::Endpoints,
        NoRoute | OutsideNodeNetwork | ProxyEnv | HostDns | GatewayMissing | AgentMissing => CallStage::Route,
        ConnectTimeout | ConnectRefused => CallStage::Connect,
        MtuBlackHole | CaBundleEmpty | TlsHandshake | TlsUnknownCa | TlsWrongName | TlsExpired | TlsNotYetValid
        | TlsExpiring => CallStage::Tls,
        ReviewVersion | BadReply | ApiUnavailable | AggregationFlags => CallStage::Review,
        SelfDeadlock | RbacMissing | InjectionMissed => return None,
    })
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

const RED: u8 = 31;
const GREEN: u8 = 32;
const YELLOW: u8 = 33;
