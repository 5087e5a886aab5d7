//! Working out how each admission webhook fared, from one API server's replies to the dry runs and from its metrics.
//!
//! One write passes many webhooks. The mutating ones are called in turn, and the first that fails closed ends the
//! write. The validating ones are called together, and only one of their errors is returned. The API server reports a
//! failed call only as a message, so this module has to match on its wording.

use std::collections::HashMap;
use std::time::Duration;

use hookway_cluster::admission::Admission;

use super::dry_run::DryRun;
use super::failed_with;
use super::metrics::{Callee, Counts, Metrics};
use crate::finding::Code;
use crate::inventory::Inventory;
use crate::probe::api_client::{ApiReply, ApiRequest, NoReply};
use crate::probe::result::CallOutcome;
use crate::problem::Problem;
use crate::text::short_list;
use crate::webhook::Webhook;

/// All that one API server showed about the admission webhooks.
pub(super) struct AdmissionEvidence<'a> {
    pub(super) inventory: &'a Inventory,
    /// The dry run for each webhook in the inventory's order, or why it has none.
    pub(super) dry_runs: &'a [Result<DryRun, String>],
    pub(super) replies: &'a HashMap<ApiRequest, Vec<WriteReply>>,
    /// The change in the metrics across the dry runs.
    pub(super) change: Option<&'a Metrics>,
    /// Whether the dry runs are sure to have gone to the process that the metrics are from.
    pub(super) is_one_process: bool,
}

/// How a dry run ended.
pub(super) enum WriteReply {
    /// It passed every admission step, in this time.
    Admitted(Duration),
    Refused {
        status: u16,
        message: String,
    },
    /// It had not ended after this time.
    Pending(Duration),
    /// The exchange with the API server failed, for this reason.
    Lost(String),
}

impl From<Result<ApiReply, NoReply>> for WriteReply {
    fn from(reply: Result<ApiReply, NoReply>) -> Self {
        match reply {
            Ok(reply) if reply.is_success() || reply.json()["reason"] == "AlreadyExists" => Self::Admitted(reply.took),
            Ok(reply) => Self::Refused { status: reply.status, message: reply.message() },
            Err(error) => Self::Lost(error.describe()),
        }
    }
}

impl AdmissionEvidence<'_> {
    /// How the webhook at this position in the inventory fared.
    pub(super) fn outcome(&self, index: usize) -> CallOutcome {
        let webhook = &self.inventory.webhooks[index];
        let Some(admission) = webhook.admission() else { return CallOutcome::Untested("it takes no reviews".into()) };
        let case = Case { evidence: self, index, webhook, admission };
        let outcome = case.named_failure().or_else(|| case.counted_failure()).or_else(|| case.unanswered());
        outcome.or_else(|| case.success()).unwrap_or_else(|| CallOutcome::Untested(case.why_untested()))
    }

    fn replies_to(&self, dry_run: &DryRun) -> &[WriteReply] {
        self.replies.get(&dry_run.request).map_or(&[], Vec::as_slice)
    }

    /// The change in the counts under the name of the webhook at `index`, which include those of its namesakes.
    fn counts(&self, index: usize) -> Option<Counts> {
        let webhook = &self.inventory.webhooks[index];
        Some(self.change?.counts(&Callee::of(webhook)?, webhook.admission()?.fails_closed()))
    }
}

/// The evidence, as it bears on one webhook.
struct Case<'a> {
    evidence: &'a AdmissionEvidence<'a>,
    index: usize,
    webhook: &'a Webhook,
    admission: &'a Admission,
}

impl Case<'_> {
    /// The failure that some dry run's error lays to this webhook.
    fn named_failure(&self) -> Option<CallOutcome> {
        if !self.admission.fails_closed() {
            return None;
        }
        let failed_calling = format!("failed calling {}", self.webhook.title());
        let others = self.evidence.dry_runs.iter().flatten().map(|dry_run| (dry_run, false));
        let mut choked = None;
        for (dry_run, is_own) in self.dry_run().map(|own| (own, true)).into_iter().chain(others) {
            for reply in self.evidence.replies_to(dry_run) {
                let WriteReply::Refused { message, .. } = reply else { continue };
                if !message.contains(&failed_calling) || !self.is_meant(dry_run, message) {
                    continue;
                }
                match failed_with(message, Code::BadReply, true) {
                    CallOutcome::Failed(problem) if problem.is_error() => return Some(CallOutcome::Failed(problem)),
                    outcome if is_own => choked = Some(outcome),
                    // The doctor's review is about another object, so it cannot show that this one was to blame.
                    CallOutcome::Failed(problem) | CallOutcome::FailedUnclearly(problem) => {
                        choked.get_or_insert(CallOutcome::Failed(problem.into_warning()));
                    }
                    _ => {}
                }
            }
        }
        choked
    }

    /// Whether `message`, which has this webhook's name, is about it and not about a namesake.
    fn is_meant(&self, dry_run: &DryRun, message: &str) -> bool {
        let is_called_at = |webhook: &Webhook| {
            let path = webhook.call.path.trim_end_matches('/');
            message.contains(&format!("//{}", webhook.server_name()))
                && (message.contains(&format!("{path}?timeout")) || message.contains(&format!("{path}/?timeout")))
        };
        // A webhook that fails open can deny a write, but its failure is never returned.
        let is_rival = |(index, other): &(usize, &Webhook)| {
            dry_run.matched.contains(index)
                && (other.admission().is_some_and(Admission::fails_closed) || !message.contains("failed calling"))
        };
        let mut rivals = self.namesakes().filter(is_rival).peekable();
        if !dry_run.matched.contains(&self.index) {
            return self.namesakes().next().is_none();
        }
        rivals.peek().is_none() || (is_called_at(self.webhook) && !rivals.any(|(_, rival)| is_called_at(rival)))
    }

    /// The failure that only the metrics show.
    fn counted_failure(&self) -> Option<CallOutcome> {
        let counts = self.change().filter(|counts| counts.failed > 0)?;
        let has_same_policy = |other: &Admission| other.fails_closed() == self.admission.fails_closed();
        if self.namesakes_in_metrics().filter_map(Webhook::admission).any(has_same_policy) {
            return None;
        }
        let ignored = if self.admission.fails_closed() { "" } else { ", which it ignored" };
        let problem = |code, how: &str| {
            Problem::new(code, format!("the API server's metrics show a call that {how} just now{ignored}"))
        };
        let timeout = self.admission.timeout();
        Some(if counts.statuses.iter().any(|status| matches!(status, 404 | 405)) {
            CallOutcome::Failed(problem(Code::BadReply, &format!("got 404 or 405 for {}", self.webhook.call.path)))
        } else if counts.mean_time().is_some_and(|mean| mean >= timeout) && self.namesakes_in_metrics().next().is_none()
        {
            CallOutcome::Failed(problem(Code::ConnectTimeout, &format!("timed out after {} s", timeout.as_secs())))
        } else if counts.statuses == [500] || (counts.statuses == [400] && counts.answered > 0) {
            // A handler answers so to an object that it cannot cope with. Old versions record 400 for no reply too.
            let how = format!("got the status {}", counts.statuses[0]);
            CallOutcome::Failed(problem(Code::BadReply, &how).into_warning())
        } else {
            let how = format!("failed (status {})", short_list(&counts.statuses, ", "));
            CallOutcome::FailedUnclearly(problem(Code::CallFailed, &how))
        })
    }

    /// The outcome if the dry run has not ended, and it is this webhook that it waits for.
    fn unanswered(&self) -> Option<CallOutcome> {
        let dry_run = self.dry_run()?;
        let waited = self.replies().iter().find_map(|reply| match reply {
            WriteReply::Pending(waited) => Some(*waited),
            _ => None,
        })?;
        // The call would have ended by its timeout, so the write waits for something else.
        if self.admission.timeout() + Duration::from_secs(1) < waited {
            return None;
        }
        let answered_quickly = |index: &usize| {
            let counts = self.evidence.counts(*index);
            counts.is_some_and(|counts| counts.answered > 0 && counts.mean_time() < Some(Duration::from_secs(1)))
        };
        let is_earlier =
            |index: &&usize| **index < self.index && self.evidence.inventory.webhooks[**index].is_mutating();
        let is_awaited = dry_run.matched == [self.index]
            || (self.own_change().is_some_and(|counts| counts.calls == 0)
                && !self.admission.has_conditions()
                && dry_run.matched.iter().filter(is_earlier).all(answered_quickly));
        // The metrics came while the write was open, so the API server was not merely too busy to start on it.
        let is_in_flight = self.change().is_some_and(|counts| counts.calls == 0);
        is_awaited.then_some(CallOutcome::Unanswered { waited, is_in_flight })
    }

    fn success(&self) -> Option<CallOutcome> {
        let dry_run = self.dry_run().filter(|dry_run| self.replies().iter().any(|reply| self.proves(dry_run, reply)));
        let counted = self.own_change().filter(|counts| counts.answered > 0);
        let detail = match (dry_run.or(self.dry_run()), dry_run.is_some() || counted.is_some()) {
            (_, false) => return None,
            (Some(dry_run), true) => format!("the API server called it for {}", dry_run.description),
            (None, true) => "the API server's metrics show a call that worked just now".into(),
        };
        let whole_write = self.replies().iter().find_map(|reply| match reply {
            WriteReply::Admitted(took) if dry_run.is_some_and(|dry_run| dry_run.matched.len() == 1) => Some(*took),
            _ => None,
        });
        Some(CallOutcome::Worked {
            detail,
            took: counted.as_ref().and_then(Counts::mean_time).or(whole_write),
            is_timed_by_api_server: counted.is_some(),
        })
    }

    /// Whether `reply` could not have come about unless the webhook was called and answered.
    fn proves(&self, dry_run: &DryRun, reply: &WriteReply) -> bool {
        let change = self.change();
        let was_skipped = self.evidence.is_one_process && change.as_ref().is_some_and(|counts| counts.calls == 0);
        let cannot_fail_unseen = self.admission.fails_closed()
            || (self.evidence.is_one_process && change.is_some_and(|counts| counts.failed == 0));
        let had_to_answer = cannot_fail_unseen && !was_skipped && !self.admission.has_conditions();
        match reply {
            WriteReply::Admitted(_) => had_to_answer,
            WriteReply::Refused { message, .. } if message.contains(&format!("{} denied", self.webhook.title())) => {
                self.is_meant(dry_run, message)
            }
            // The object was found invalid, and validation comes after mutation. A webhook may deny with 422 too.
            WriteReply::Refused { status: 422, message } => {
                had_to_answer && self.webhook.is_mutating() && !message.contains("admission webhook")
            }
            _ => false,
        }
    }

    fn why_untested(&self) -> String {
        let write = match &self.evidence.dry_runs[self.index] {
            Ok(dry_run) => &dry_run.description,
            Err(reason) => return reason.clone(),
        };
        match self.replies().first() {
            Some(WriteReply::Refused { status: 403, message }) if message.contains(" cannot ") => {
                format!("the doctor's user may not make {write}")
            }
            Some(WriteReply::Refused { message, .. }) => format!("{write} did not show that it works: {message:.300}"),
            Some(WriteReply::Pending(_)) => {
                format!("{write} did not end in time, and may be waiting for something else")
            }
            Some(WriteReply::Lost(reason)) => format!("{write} could not be made: {reason}"),
            Some(WriteReply::Admitted(_)) if self.change().is_none() => {
                "only the API server's /metrics would show whether it was called, and they could not be read".into()
            }
            Some(WriteReply::Admitted(_)) if self.own_change().is_none() => {
                "another webhook has the same name, so the API server's metrics do not tell them apart".into()
            }
            Some(WriteReply::Admitted(_)) => format!("the API server did not call it for {write}"),
            None => format!("{write} was not made"),
        }
    }

    fn dry_run(&self) -> Option<&DryRun> {
        self.evidence.dry_runs[self.index].as_ref().ok()
    }

    fn replies(&self) -> &[WriteReply] {
        self.dry_run().map_or(&[], |dry_run| self.evidence.replies_to(dry_run))
    }

    fn change(&self) -> Option<Counts> {
        self.evidence.counts(self.index)
    }

    /// The change in the counts, if they are this webhook's alone.
    fn own_change(&self) -> Option<Counts> {
        self.change().filter(|_| self.namesakes_in_metrics().next().is_none())
    }

    /// The other webhooks that the API server's messages call by the same name, with their positions.
    fn namesakes(&self) -> impl Iterator<Item = (usize, &Webhook)> {
        self.evidence.inventory.webhooks.iter().enumerate().filter(|(index, other)| {
            *index != self.index && other.admission().is_some_and(|other| other.name == self.admission.name)
        })
    }

    /// The metrics do tell a mutating webhook from a validating one.
    fn namesakes_in_metrics(&self) -> impl Iterator<Item = &Webhook> {
        self.namesakes().map(|(_, other)| other).filter(|other| other.object_kind == self.webhook.object_kind)
    }
}

#[cfg(test)]
mod tests;
