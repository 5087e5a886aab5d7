//! Diagnosing one webhook: running the checks on it, and adding advice to each problem that they find.

use hookway_cluster::admission::Admission;

use crate::call_stage::{CallStage, PassedStage};
use crate::checks::selectors::why_never_called;
use crate::checks::timing::Timings;
use crate::dial_plan::DialPlan;
use crate::finding::{Finding, Severity};
use crate::observations::Observations;
use crate::probe::CallResult;
use crate::problem::{Problem, merge_by_code};
use crate::webhook::Webhook;
use crate::{advice, checks};

/// What the report says about one webhook.
pub(crate) struct Diagnosis {
    /// The object that configures the webhook, as `Kind/name`.
    pub(crate) subject: String,
    /// The webhook's own name, if it is an admission webhook.
    pub(crate) name: Option<String>,
    /// Which of that object's webhooks this is.
    pub(crate) title: String,
    /// The name and port that the API server calls.
    pub(crate) address: String,
    /// Whether a request fails when its call to the webhook does.
    pub(crate) fails_closed: bool,
    pub(crate) passed: Vec<PassedStage>,
    /// At most one finding for each code, with the most serious first.
    pub(crate) findings: Vec<Finding>,
    /// Why the later stages of the call could not be tested, if they could not.
    pub(crate) untested: Option<String>,
    /// Whether no write can match the webhook, in the cluster as it is now.
    pub(crate) is_never_called: bool,
    /// Whether the API servers' metrics show calls that failed before this run.
    pub(crate) has_failed_before: bool,
    pub(crate) timings: Timings,
    /// Whether its calls fail from some API servers only, while the doctor's own dials from this host work.
    pub(crate) fails_only_elsewhere: bool,
}

/// Whether the calls to a webhook work.
#[derive(Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Verdict {
    Ok,
    Failed,
    /// No call was seen to work, and nothing shows that calls fail.
    Untested,
}

impl Diagnosis {
    pub(crate) fn verdict(&self) -> Verdict {
        match (self.first_error(), &self.untested) {
            (Some(_), _) => Verdict::Failed,
            (None, Some(_)) => Verdict::Untested,
            (None, None) => Verdict::Ok,
        }
    }

    /// What the verdict rests on, as a clause without a full stop.
    pub(crate) fn verdict_detail(&self) -> &str {
        let evidence = self.first_error().map(|finding| &finding.evidence);
        let last_passed = self.passed.last().map(|passed| &passed.detail);
        evidence.or(self.untested.as_ref()).or(last_passed).map_or("", String::as_str)
    }

    pub(crate) fn has_passed(&self, stage: CallStage) -> bool {
        self.passed.iter().any(|passed| passed.stage == stage)
    }

    fn first_error(&self) -> Option<&Finding> {
        self.findings.iter().find(|finding| finding.severity == Severity::Error)
    }
}

/// Diagnoses `webhook`. `call` is the result of calling it, if it was called.
pub(crate) fn diagnose(
    webhook: &Webhook,
    plan: &DialPlan,
    call: Option<CallResult>,
    observations: &Observations<'_>,
) -> Diagnosis {
    let mut outcome = checks::check_webhook(webhook, plan, call, observations);
    let fails_only_elsewhere = outcome.problems.iter().any(|problem| problem.only_from.is_some())
        && outcome.passed.iter().any(|passed| passed.stage == CallStage::Tls);
    let never_called = webhook.admission().and_then(|admission| why_never_called(admission, observations.inventory));
    if let Some(reason) = never_called
        && (outcome.untested.is_some() || outcome.problems.iter().any(Problem::is_error))
    {
        outcome.problems = outcome.problems.into_iter().map(Problem::into_warning).collect();
        outcome.untested = Some(format!("{reason}, so it is never called"));
    }
    let was_called = outcome.passed.iter().any(|passed| passed.stage == CallStage::Review);
    if !was_called && !outcome.problems.iter().any(Problem::is_error) {
        outcome.untested.get_or_insert_with(|| "no call was made, which with --manifests takes --probe".into());
    }
    let to_finding = |problem| {
        let mut finding = advice::advise(problem, webhook, plan, observations);
        advice::special_webhooks::adapt_fix(&mut finding, webhook);
        if let Some(reason) = never_called
            && CallStage::stopped_by(finding.code).is_some()
        {
            finding.breaks = format!("This breaks nothing yet, because {reason}");
        }
        finding
    };
    Diagnosis {
        subject: webhook.subject(),
        name: webhook.admission().map(|admission| admission.name.clone()),
        title: webhook.title(),
        address: format!("{}:{}", webhook.server_name(), webhook.port()),
        fails_closed: webhook.admission().is_none_or(Admission::fails_closed),
        passed: outcome.passed,
        findings: merge_by_code(outcome.problems).into_iter().map(to_finding).collect(),
        untested: outcome.untested,
        is_never_called: never_called.is_some(),
        has_failed_before: outcome.has_failed_before,
        timings: outcome.timings,
        fails_only_elsewhere,
    }
}

#[cfg(test)]
mod tests;
