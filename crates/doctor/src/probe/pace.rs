//! Telling a webhook that is silent from a doctor, or an API server, that is too busy to hear it.
//!
//! Beside its tests, the doctor keeps asking the API server for its version. If even those requests crawl, a test that
//! got no answer shows nothing.

use std::collections::BTreeMap;
use std::time::Duration;

use kube::Client;
use tokio::time::{Instant, sleep};

use super::api_client::ApiRequest;
use super::result::{CallOutcome, CallResult, ProbeError, ProbeResult, ReviewOutcome};
use crate::dial_plan::Dial;
use crate::finding::Code;

/// Why a test that got no answer is left out of the verdict.
pub(crate) const TOO_BUSY: &str =
    "it gave no answer in time, but this machine or the API server was too busy to tell why";

/// Runs `tests`, and also returns whether the doctor or the API server was too busy meanwhile.
pub(super) async fn watch<T>(client: Option<&Client>, tests: impl Future<Output = T>) -> (T, bool) {
    let started = Instant::now();
    let mut rounds = 0;
    let count_rounds = async {
        loop {
            sleep(PAUSE).await;
            if let Some(client) = client {
                // A refusal takes as long as any other answer.
                _ = ApiRequest::get("/version".into()).send(client).await;
            }
            if started.elapsed() > WINDOW {
                return std::future::pending().await;
            }
            rounds += 1;
        }
    };
    let result = tokio::select! {
        result = tests => result,
        never = count_rounds => never,
    };
    (result, started.elapsed().min(WINDOW) > LONGEST_MEAN_ROUND * (rounds + 1))
}

/// Turns each of a webhook's tests that got no answer into one that was not made, unless a real call to it failed.
pub(super) fn discount_silence<'a>(
    call: &mut CallResult,
    dials: impl Iterator<Item = &'a Dial>,
    probes: &mut BTreeMap<Dial, ProbeResult>,
) {
    let has_failed = |outcome: &CallOutcome| matches!(outcome, CallOutcome::Failed(problem) if problem.is_error());
    if call.real_calls.iter().any(|real| has_failed(&real.outcome)) {
        return;
    }
    for real in call.real_calls.iter_mut().filter(|real| matches!(real.outcome, CallOutcome::Unanswered { .. })) {
        real.outcome = CallOutcome::Untested(TOO_BUSY.into());
    }
    for review in call.reviews.iter_mut().filter(|review| is_silent(&review.outcome)) {
        review.outcome = ReviewOutcome::NotSent(TOO_BUSY.into());
    }
    for dial in dials {
        let Some(ProbeResult { error: Some(error), .. }) = probes.get_mut(dial) else { continue };
        if matches!(error, ProbeError::Timeout(_) | ProbeError::NoResponse(_) | ProbeError::LargePacketsDropped) {
            *error = ProbeError::Untestable(TOO_BUSY.into());
        }
    }
}

fn is_silent(outcome: &ReviewOutcome) -> bool {
    match outcome {
        ReviewOutcome::Unanswered(_) => true,
        ReviewOutcome::Failed(problem) | ReviewOutcome::Unreachable(problem) => {
            matches!(problem.code, Code::CallTimeout | Code::ConnectTimeout)
        }
        ReviewOutcome::Answered(_) | ReviewOutcome::Choked(_) | ReviewOutcome::NotSent(_) => false,
    }
}

const PAUSE: Duration = Duration::from_millis(200);
/// The time that a dial is given.
const WINDOW: Duration = Duration::from_secs(5);
/// A test takes about six round trips. This still allows for an API server on another continent.
const LONGEST_MEAN_ROUND: Duration = Duration::from_millis(600);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::probe::result::{History, RealCall};
    use crate::problem::Problem;

    #[test]
    fn silence_still_counts_beside_a_real_call_that_failed() {
        let is_discounted_beside = |other| {
            let silent = CallOutcome::Unanswered { waited: WINDOW, is_in_flight: true };
            let real_call = |outcome| RealCall { api_server: None, outcome, history: History::default() };
            let mut call = CallResult { real_calls: [silent, other].map(real_call).into(), ..CallResult::default() };
            discount_silence(&mut call, std::iter::empty(), &mut BTreeMap::new());
            matches!(call.real_calls[0].outcome, CallOutcome::Untested(_))
        };
        assert!(is_discounted_beside(CallOutcome::Untested(String::new())));
        assert!(!is_discounted_beside(CallOutcome::Failed(Problem::new(Code::ConnectTimeout, String::new()))));
    }

    #[tokio::test(start_paused = true)]
    async fn waiting_for_an_answer_is_not_being_busy() {
        assert!(!watch(None, sleep(WINDOW)).await.1);
    }

    #[tokio::test(start_paused = true)]
    async fn a_doctor_that_seldom_gets_its_turn_is_busy() {
        let starved = async {
            for _ in 0..5 {
                tokio::time::advance(Duration::from_secs(1)).await;
            }
        };
        assert!(watch(None, starved).await.1);
    }
}
