//! Reporting a webhook that `hookway suspend` has suspended, or whose suspension was undone.

use super::call::CheckOutcome;
use crate::finding::Code;
use crate::problem::Problem;
use crate::webhook::Webhook;

/// Corrects the `outcome` of the other checks for a webhook that has a suspension.
///
/// The API server does not call a suspended webhook, so that webhook neither works nor blocks anything. What the other
/// checks found stays as warnings, because the operator needs their fixes before resuming it.
pub(super) fn check(webhook: &Webhook, outcome: &mut CheckOutcome) {
    let Some(suspension) = &webhook.suspension else { return };
    let mut evidence = format!("it was suspended {}", suspension.attribution());
    if suspension.undone {
        evidence += ", but something other than `hookway resume`, probably its owner, has undone that";
        outcome.problems.push(Problem::new(Code::SuspensionUndone, evidence).into_warning());
        return;
    }
    if let Some(error) = outcome.problems.iter().find(|problem| problem.is_error()) {
        evidence += &format!(", and would still fail with {}", error.code.name());
    }
    let problems = outcome.problems.drain(..).chain([Problem::new(Code::Suspended, evidence)]);
    outcome.problems = problems.map(Problem::into_warning).collect();
    outcome.works = false;
    outcome.untested = Some("it is suspended, so the API server does not call it".into());
}
