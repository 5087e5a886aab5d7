//! Deciding whether calls to a webhook work, fail, or are untested.
//!
//! The API servers' own calls decide. The doctor's dials and reviews explain a failure, and add what a real call can
//! miss: it goes to one pod, often over a connection that was opened before things went wrong.

use super::call::CheckOutcome;
use crate::call_stage::CallStage;
use crate::finding::Code;
use crate::probe::{CallOutcome, CallResult, History, PodReview, RealCall, ReviewOutcome};
use crate::problem::Problem;
use crate::text::short_list;

/// What the doctor's own dials showed, besides their problems.
#[derive(Clone, Copy, Default)]
pub(super) struct OwnDials {
    pub(super) were_made: bool,
    /// Whether some of the webhook's pods are faulty and others are not.
    pub(super) pods_differ: bool,
}

/// Whether the call of every API server that was asked worked.
pub(super) fn works(call: &CallResult) -> bool {
    !call.real_calls.is_empty() && call.real_calls.iter().all(has_worked)
}

/// Completes `outcome`, which holds the problems of the doctor's own dials, with what the calls showed.
pub(super) fn decide(outcome: &mut CheckOutcome, call: &CallResult, dials: OwnDials) {
    outcome.has_failed_before = history(call).failed > 0;
    let is_contradicted = outcome.works && !dials.pods_differ && outcome.has_error();
    if is_contradicted {
        for problem in outcome.problems.iter_mut().filter(|problem| problem.is_error()) {
            let evidence = format!("the API server's call worked, but the doctor's own did not: {}", problem.evidence);
            *problem = Problem { evidence, ..problem.clone().into_warning() };
        }
        outcome.untested = Some("the API server's call may have worked only over a connection that was open".into());
        return;
    }
    if outcome.works {
        // These warnings are guesses about what the API server would make of its resolver or of a certificate.
        outcome
            .problems
            .retain(|problem| problem.is_error() || !matches!(problem.code, Code::HostDns | Code::TlsHandshake));
    }
    if !outcome.has_error() {
        outcome.problems.extend(call.reviews.iter().filter_map(|review| review_problem(review, call, dials)));
    }
    if !outcome.has_error() {
        outcome.problems.extend(call.real_calls.iter().filter_map(|real| real_call_problem(real, call, dials)));
    }
    if outcome.has_error() {
        outcome.problems.retain(|problem| problem.code != Code::SlowReply);
        return;
    }

    let detail = match call.real_calls.first().map(|real| &real.outcome) {
        Some(CallOutcome::Worked { detail, .. }) if outcome.works => Some(with_earlier_failures(detail, call)),
        None if call.reviews.iter().any(has_answered) => Some("it answers a dry-run review".into()),
        _ => None,
    };
    outcome.passed.extend(detail.map(|detail| CallStage::Review.passed(detail)));
    outcome.untested = if call.real_calls.is_empty() {
        outcome.untested.take().or_else(|| why_no_review_worked(call))
    } else {
        let reason = call.real_calls.iter().find_map(why_real_call_shows_nothing);
        reason.or_else(|| why_calls_may_still_fail(call, dials)).map(|reason| with_earlier_failures(&reason, call))
    };
}

/// Adds to `text` how many of the API servers' earlier calls failed, if any did.
fn with_earlier_failures(text: &str, call: &CallResult) -> String {
    match history(call) {
        History { failed: 0, .. } => text.into(),
        History { failed, calls, .. } => format!("{text}; {failed} of {calls} earlier calls failed"),
    }
}

/// The earlier calls of all the API servers that were asked.
fn history(call: &CallResult) -> History {
    call.real_calls.iter().fold(History::default(), |sum, RealCall { history, .. }| History {
        calls: sum.calls.saturating_add(history.calls),
        failed: sum.failed.saturating_add(history.failed),
        has_timed_out: sum.has_timed_out || history.has_timed_out,
    })
}

/// The problem that the review to one pod shows, given what else is known.
fn review_problem(review: &PodReview, call: &CallResult, dials: OwnDials) -> Option<Problem> {
    let at_pod = |problem: &Problem| Problem {
        evidence: format!("at {}, {}", review.endpoint, problem.evidence),
        ..problem.clone()
    };
    // If another pod takes the same review, the fault is not the review's.
    let another_answers = call.reviews.iter().any(has_answered);
    let is_judged_by_real_call = works(call) && !another_answers;
    let real_call_fails = call.real_calls.iter().any(|real| match &real.outcome {
        CallOutcome::Failed(problem) => matches!(problem.code, Code::ConnectTimeout | Code::CallFailed),
        outcome => matches!(outcome, CallOutcome::FailedUnclearly(_)),
    });
    let is_without_real_call = call.real_calls.iter().all(|real| matches!(real.outcome, CallOutcome::Untested(_)));
    match &review.outcome {
        ReviewOutcome::Answered(_) | ReviewOutcome::NotSent(_) => None,
        _ if is_judged_by_real_call => None,
        // If every pod is slow, the delay may be on the doctor's side.
        ReviewOutcome::Failed(problem)
            if problem.code == Code::CallTimeout && works(call) && !call.reviews.iter().any(has_answered_at_once) =>
        {
            Some(at_pod(&Problem::new(Code::SlowReply, problem.evidence.clone()).into_warning()))
        }
        ReviewOutcome::Failed(problem) | ReviewOutcome::Choked(problem) if another_answers => {
            let problem = at_pod(problem);
            Some(Problem::new(problem.code, format!("{}, although another pod answers", problem.evidence)))
        }
        // A review through the API server's proxy lacks the name that the webhook is called by, so it only explains.
        ReviewOutcome::Failed(problem) if problem.is_error() && (dials.were_made || real_call_fails) => {
            Some(problem.clone())
        }
        ReviewOutcome::Failed(problem) if problem.is_error() && is_without_real_call => {
            Some(problem.clone().into_warning())
        }
        ReviewOutcome::Failed(problem) | ReviewOutcome::Choked(problem) => {
            call.real_calls.is_empty().then(|| problem.clone().into_warning())
        }
        ReviewOutcome::Unanswered(waited) => {
            let evidence = format!("a dry-run review got no reply in {:.0} s", waited.as_secs_f64());
            if history(call).has_timed_out && call.reviews.iter().any(has_answered_at_once) {
                let evidence = format!("{evidence}, although another pod answers at once, and {TIMED_OUT_BEFORE}");
                return Some(at_pod(&Problem::new(Code::CallTimeout, evidence)));
            }
            (!real_call_fails).then(|| at_pod(&Problem::new(Code::SlowReply, evidence).into_warning()))
        }
        // The API server may have a way to the Service that its proxy lacks, so its own call has to hang too.
        ReviewOutcome::Unreachable(problem) => {
            let hangs = call.real_calls.iter().any(|real| matches!(real.outcome, CallOutcome::Unanswered { .. }));
            Some(if hangs { problem.clone() } else { problem.clone().into_warning() })
        }
    }
}

/// The problem that one API server's call shows, for when the doctor's own tests found no error.
fn real_call_problem(real: &RealCall, call: &CallResult, dials: OwnDials) -> Option<Problem> {
    let any_review = |test: fn(&ReviewOutcome) -> bool| call.reviews.iter().any(|review| test(&review.outcome));
    let pods_answer_at_once = !call.reviews.is_empty() && call.reviews.iter().all(has_answered_at_once);
    let mut problem = match &real.outcome {
        CallOutcome::Worked { .. } | CallOutcome::Untested(_) => return None,
        CallOutcome::FailedUnclearly(problem) if any_review(|review| matches!(review, ReviewOutcome::Choked(_))) => {
            Problem::new(Code::BadReply, problem.evidence.clone()).into_warning()
        }
        CallOutcome::Failed(problem) | CallOutcome::FailedUnclearly(problem) => problem.clone(),
        CallOutcome::Unanswered { waited, is_in_flight } => {
            let evidence = format!("the API server's call got no answer in {:.0} s", waited.as_secs_f64());
            if real.history.has_timed_out {
                Problem::new(Code::ConnectTimeout, format!("{evidence}, and {TIMED_OUT_BEFORE}"))
            } else if *is_in_flight && pods_answer_at_once {
                Problem::new(Code::ConnectTimeout, format!("{evidence}, although its pods answer a review at once"))
            } else {
                Problem::new(Code::SlowReply, evidence).into_warning()
            }
        }
    };
    let works_elsewhere = call.real_calls.iter().any(has_worked);
    // Go's message is the same whether it was the connection or the reply that took too long.
    let is_reached = any_review(|review| matches!(review, ReviewOutcome::Unanswered(_)))
        || (dials.were_made && call.real_calls.len() == 1 && !pods_answer_at_once);
    if problem.code == Code::ConnectTimeout && problem.proxy_cause.is_none() && is_reached && !works_elsewhere {
        problem.code = Code::CallTimeout;
    }
    if let Some(address) = real.api_server.filter(|_| works_elsewhere) {
        problem.only_from = Some(address.ip());
        problem.evidence = format!("it works from another API server, but at {address}, {}", problem.evidence);
    }
    Some(problem)
}

fn why_real_call_shows_nothing(real: &RealCall) -> Option<String> {
    let reason = match &real.outcome {
        CallOutcome::Worked { .. } => return None,
        CallOutcome::Untested(reason) => return Some(reason.clone()),
        CallOutcome::Failed(_) | CallOutcome::FailedUnclearly(_) => {
            "it failed on a made-up object, and may take real ones"
        }
        CallOutcome::Unanswered { .. } => "it had not answered when the doctor stopped waiting, but had not timed out",
    };
    Some(reason.into())
}

/// What is left open although the call of every API server that was asked worked.
fn why_calls_may_still_fail(call: &CallResult, dials: OwnDials) -> Option<String> {
    if !call.unasked.is_empty() {
        return Some(format!("the API server at {} could not be asked to call it", short_list(&call.unasked, ", ")));
    }
    if call.reviews.len() <= 1 {
        return None;
    }
    let pods = call.reviews.len();
    if let Some(review) = call.reviews.iter().find(|review| !has_answered(review)) {
        let reason = why_review_shows_nothing(&review.outcome).unwrap_or_default();
        return Some(format!("a call worked, but it has {pods} pods, and {} is untested: {reason}", review.endpoint));
    }
    (history(call).failed > 0 && !dials.were_made)
        .then(|| format!("a call worked, but the certificates of its {pods} pods cannot be seen from here"))
}

/// With objects from files, the doctor's own reviews are all that there is.
fn why_no_review_worked(call: &CallResult) -> Option<String> {
    if call.reviews.iter().any(has_answered) {
        return None;
    }
    why_review_shows_nothing(&call.reviews.first()?.outcome)
}

fn why_review_shows_nothing(outcome: &ReviewOutcome) -> Option<String> {
    match outcome {
        ReviewOutcome::Answered(_) => None,
        ReviewOutcome::NotSent(reason) => Some(reason.clone()),
        ReviewOutcome::Unanswered(_) => Some("it had not answered when the doctor stopped waiting".into()),
        ReviewOutcome::Failed(problem) | ReviewOutcome::Choked(problem) | ReviewOutcome::Unreachable(problem) => {
            Some(problem.evidence.clone())
        }
    }
}

fn has_worked(real: &RealCall) -> bool {
    matches!(real.outcome, CallOutcome::Worked { .. })
}

fn has_answered(review: &PodReview) -> bool {
    matches!(review.outcome, ReviewOutcome::Answered(_))
}

fn has_answered_at_once(review: &PodReview) -> bool {
    matches!(review.outcome, ReviewOutcome::Answered(took) if took.as_secs() == 0)
}

const TIMED_OUT_BEFORE: &str = "the API server's metrics show earlier calls that timed out";

#[cfg(test)]
mod tests;
