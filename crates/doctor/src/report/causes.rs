//! Grouping the findings by their cause, and putting the worst cause first.
//!
//! One fault, such as a missing route, often breaks many webhooks. The operator needs to read about it only once.

use std::cmp::Reverse;

use super::Report;
use crate::diagnose::Diagnosis;
use crate::finding::Finding;

/// Findings with the same code and severity, which are about the same server or whose fixes start alike.
pub(super) struct Cause<'a> {
    /// There is at least one, and the one that breaks the most is first.
    pub(super) entries: Vec<Entry<'a>>,
}

/// A finding, with the webhook that it is about, if it is about one.
#[derive(Clone, Copy)]
pub(super) struct Entry<'a> {
    pub(super) finding: &'a Finding,
    pub(super) webhook: Option<&'a Diagnosis>,
}

/// The causes of all findings: by severity, then by what they break, and then by how many findings they have.
///
/// The findings of one webhook keep their order, because a later one's fix may need an earlier one's.
pub(super) fn worst_first(report: &Report) -> Vec<Cause<'_>> {
    let of_webhooks = report
        .diagnoses
        .iter()
        .flat_map(|webhook| webhook.findings.iter().map(move |finding| Entry { finding, webhook: Some(webhook) }));
    let of_cluster = report.cluster_findings.iter().map(|finding| Entry { finding, webhook: None });
    let mut entries: Vec<_> = of_webhooks.chain(of_cluster).collect();
    entries.sort_by_key(Entry::impact);

    let mut waiting: Vec<_> =
        group(entries, Entry::has_same_cause).into_iter().map(|entries| Cause { entries }).collect();
    waiting.sort_by_key(|cause| (cause.finding().severity, cause.entries[0].impact(), Reverse(cause.entries.len())));
    let mut ordered = Vec::new();
    while !waiting.is_empty() {
        let next = waiting.iter().position(|cause| !waiting.iter().any(|other| other.must_precede(cause)));
        ordered.push(waiting.remove(next.unwrap_or(0)));
    }
    ordered
}

/// Puts each item in the first group that has a member like it. Groups and members keep the order of `items`.
pub(super) fn group<T>(items: impl IntoIterator<Item = T>, are_alike: impl Fn(&T, &T) -> bool) -> Vec<Vec<T>> {
    let mut groups: Vec<Vec<T>> = Vec::new();
    for item in items {
        match groups.iter_mut().find(|group| group.iter().any(|member| are_alike(member, &item))) {
            Some(group) => group.push(item),
            None => groups.push(vec![item]),
        }
    }
    groups
}

/// Joins the fixes of `entries`. Fixes with the same comments become one, with the commands of all under each comment.
///
/// Other fixes follow one another whole, because mixing them could put a command after the step that has to follow it.
pub(super) fn merge_fixes<'a>(entries: &[Entry<'a>]) -> Vec<&'a str> {
    let mut fixes: Vec<Vec<FixStep<'a>>> = Vec::new();
    for entry in entries {
        let steps = steps(&entry.finding.fix);
        // One of the two may go on for longer, such as with the offer to suspend its webhook.
        let agrees = |fix: &[FixStep<'_>]| fix.iter().zip(&steps).all(|(one, other)| one.comment == other.comment);
        let Some(fix) = fixes.iter_mut().find(|fix| agrees(fix)) else {
            fixes.push(steps);
            continue;
        };
        for (index, step) in steps.into_iter().enumerate() {
            match fix.get_mut(index) {
                Some(known) => known.add_commands(&step.commands),
                None => fix.push(step),
            }
        }
    }
    fixes.into_iter().flatten().flat_map(|step| step.comment.into_iter().chain(step.commands)).collect()
}

impl Cause<'_> {
    /// The first finding, whose code and severity all the others share.
    pub(super) fn finding(&self) -> &Finding {
        self.entries[0].finding
    }

    /// Whether some webhook has a finding of this cause ahead of an equally serious one of the cause `later`.
    fn must_precede(&self, later: &Self) -> bool {
        let is_mine = |finding: &Finding| self.entries.iter().any(|entry| std::ptr::eq(entry.finding, finding));
        self.finding().severity == later.finding().severity
            && later.entries.iter().any(|entry| {
                let findings = entry.webhook.iter().flat_map(|webhook| &webhook.findings);
                findings.take_while(|finding| !std::ptr::eq(*finding, entry.finding)).any(is_mine)
            })
    }
}

impl Entry<'_> {
    /// Whether both saw the same at the same server, apart from the webhook's name and numbers such as a time.
    pub(super) fn has_same_evidence(&self, other: &Self) -> bool {
        let (Some(one), Some(another)) = (self.webhook, other.webhook) else {
            return self.finding.evidence == other.finding.evidence;
        };
        let gist = |finding: &Finding, webhook: &Diagnosis| {
            finding.evidence.replace(&webhook.title, "").replace(|character: char| character.is_ascii_digit(), "")
        };
        self.finding.evidence == other.finding.evidence
            || (one.address == another.address && gist(self.finding, one) == gist(other.finding, another))
    }

    fn has_same_cause(&self, other: &Self) -> bool {
        let is_same_server = self.webhook.zip(other.webhook).is_some_and(|(one, other)| one.address == other.address);
        self.finding.code == other.finding.code
            && self.finding.severity == other.finding.severity
            && self.webhook.is_some() == other.webhook.is_some()
            && (is_same_server || self.finding.fix.first() == other.finding.fix.first())
    }

    fn impact(&self) -> Impact {
        match self.webhook {
            Some(webhook) if webhook.fails_closed => Impact::RequestsFail,
            Some(_) => Impact::WebhookIsSkipped,
            None => Impact::Other,
        }
    }
}

/// What a finding breaks. The worst sorts first.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
enum Impact {
    RequestsFail,
    /// The finding is about the cluster or a host.
    Other,
    WebhookIsSkipped,
}

/// A comment of a fix, and the commands that follow it.
#[derive(Default)]
struct FixStep<'a> {
    /// It is `None` for the commands before the first comment.
    comment: Option<&'a str>,
    commands: Vec<&'a str>,
}

impl<'a> FixStep<'a> {
    /// Adds the commands that are new. Each goes ahead of any known command that follows it in `commands`.
    fn add_commands(&mut self, commands: &[&'a str]) {
        let mut end = self.commands.len();
        for command in commands.iter().rev() {
            match self.commands[..end].iter().rposition(|known| known == command) {
                Some(position) => end = position,
                None => self.commands.insert(end, command),
            }
        }
    }
}

/// Splits a fix into steps. An indented comment holds a command that is only offered, and counts as a command.
fn steps(fix: &[String]) -> Vec<FixStep<'_>> {
    let mut steps = Vec::new();
    let mut step = FixStep::default();
    for line in fix {
        if line.starts_with('#') && !line.starts_with(OFFERED_COMMAND) {
            steps.push(std::mem::take(&mut step));
            step.comment = Some(line);
        } else {
            step.commands.push(line);
        }
    }
    steps.push(step);
    steps
}

/// The start of a line of a fix that is to be copied whole, but must not run when the fix is pasted.
pub(super) const OFFERED_COMMAND: &str = "#   ";
