//! Diagnosing one webhook: running the checks on it, and adding advice to each problem that they find.

use crate::call_stage::{CallStage, PassedStage};
use crate::checks::timing::Timings;
use crate::dial_plan::DialPlan;
use crate::finding::Finding;
use crate::observations::Observations;
use crate::probe::CallResult;
use crate::problem::merge_by_code;
use crate::webhook::Webhook;
use crate::{advice, checks};

/// What the report says about one webhook.
pub(crate) struct Diagnosis {
    /// The object that configures the webhook, as `Kind/name`.
    pub(crate) subject: String,
    /// Which of that object's webhooks this is.
    pub(crate) title: String,
    /// The name and port that the API server calls.
    pub(crate) address: String,
    pub(crate) passed: Vec<PassedStage>,
    /// At most one finding for each code, with the most serious first.
    pub(crate) findings: Vec<Finding>,
    /// Why the later stages of the call could not be tested, if they could not.
    pub(crate) untested: Option<String>,
    pub(crate) timings: Timings,
    /// Whether its calls fail from some API servers only, while the doctor's own dials from this host work.
    pub(crate) fails_only_elsewhere: bool,
}

impl Diagnosis {
    pub(crate) fn has_passed(&self, stage: CallStage) -> bool {
        self.passed.iter().any(|passed| passed.stage == stage)
    }
}

/// Diagnoses `webhook`. `call` is the result of calling it, if it was called.
pub(crate) fn diagnose(
    webhook: &Webhook,
    plan: &DialPlan,
    call: Option<CallResult>,
    observations: &Observations<'_>,
) -> Diagnosis {
    let outcome = checks::check_webhook(webhook, plan, call, observations);
    let fails_only_elsewhere = outcome.problems.iter().any(|problem| problem.only_from.is_some())
        && outcome.passed.iter().any(|passed| passed.stage == CallStage::Tls);
    let problems = merge_by_code(outcome.problems);
    Diagnosis {
        subject: webhook.subject(),
        title: webhook.title(),
        address: format!("{}:{}", webhook.server_name(), webhook.port()),
        passed: outcome.passed,
        findings: problems.into_iter().map(|problem| advice::advise(problem, webhook, plan, observations)).collect(),
        untested: outcome.untested,
        timings: outcome.timings,
        fails_only_elsewhere,
    }
}

#[cfg(test)]
mod tests;
