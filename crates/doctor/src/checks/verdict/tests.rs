use std::time::Duration;

use super::*;
use crate::api_server::egress::EgressTransport;
use crate::dial_plan::Dial;

const SECOND: Duration = Duration::from_secs(1);

fn worked() -> CallOutcome {
    CallOutcome::Worked { detail: String::new(), took: None, is_timed_by_api_server: false }
}

fn problem(code: Code) -> Problem {
    Problem::new(code, String::new())
}

fn call(real_calls: Vec<CallOutcome>, reviews: Vec<ReviewOutcome>) -> CallResult {
    let real_call = |(outcome, number)| RealCall {
        api_server: Some(([10, 0, 0, number], 443).into()),
        outcome,
        history: History::default(),
    };
    let endpoint = Dial {
        host: "10.244.1.7".into(),
        port: 9443,
        server_name: String::new(),
        egress: EgressTransport::Direct,
        uses_proxy_env: false,
        node: None,
    };
    CallResult {
        real_calls: real_calls.into_iter().zip(1..).map(real_call).collect(),
        unasked: Vec::new(),
        reviews: reviews.into_iter().map(|outcome| PodReview { endpoint: endpoint.clone(), outcome }).collect(),
    }
}

fn after_timeouts(mut call: CallResult) -> CallResult {
    call.real_calls[0].history = History { calls: 9, failed: 2, has_timed_out: true };
    call
}

fn outcome(call: &CallResult, problems: Vec<Problem>, dials: OwnDials) -> CheckOutcome {
    let mut outcome = CheckOutcome { problems, works: works(call), ..CheckOutcome::default() };
    decide(&mut outcome, call, dials);
    outcome
}

/// The code of the first error, or else `untested` or `ok`.
fn verdict(outcome: &CheckOutcome) -> String {
    match outcome.problems.iter().find(|problem| problem.is_error()) {
        Some(error) => error.code.name(),
        None if outcome.untested.is_some() => "untested".into(),
        None => "ok".into(),
    }
}

fn from_elsewhere(call: &CallResult) -> String {
    verdict(&outcome(call, Vec::new(), OwnDials::default()))
}

#[test]
fn a_call_that_works_overrules_the_doctors_own_dial_unless_the_pods_differ() {
    let call = call(vec![worked()], Vec::new());
    let with = |pods_differ| outcome(&call, vec![problem(Code::TlsExpired)], OwnDials { were_made: true, pods_differ });
    assert_eq!(verdict(&with(false)), "untested");
    assert_eq!(verdict(&with(true)), "tls-expired");
}

#[test]
fn a_review_that_fails_counts_only_if_another_pod_takes_it() {
    let hung = || ReviewOutcome::Failed(problem(Code::CallTimeout));
    assert_eq!(from_elsewhere(&call(vec![worked()], vec![hung()])), "ok");
    assert_eq!(from_elsewhere(&call(vec![worked()], vec![hung(), hung()])), "untested");
    let beside_one_that_took =
        |took| from_elsewhere(&call(vec![worked()], vec![hung(), ReviewOutcome::Answered(took)]));
    assert_eq!(beside_one_that_took(SECOND / 9), "call-timeout");
    assert_eq!(beside_one_that_took(SECOND * 2), "untested");
}

#[test]
fn a_call_that_is_still_within_its_timeout_is_an_error_only_with_more_evidence() {
    let unanswered = || vec![CallOutcome::Unanswered { waited: SECOND, is_in_flight: true }];
    assert_eq!(from_elsewhere(&call(unanswered(), Vec::new())), "untested");
    assert_eq!(from_elsewhere(&after_timeouts(call(unanswered(), Vec::new()))), "connect-timeout");
    assert_eq!(
        from_elsewhere(&after_timeouts(call(unanswered(), vec![ReviewOutcome::Unanswered(SECOND)]))),
        "call-timeout"
    );
    assert_eq!(from_elsewhere(&call(unanswered(), vec![ReviewOutcome::Answered(SECOND * 6)])), "untested");
    assert_eq!(from_elsewhere(&call(unanswered(), vec![ReviewOutcome::Answered(SECOND / 9)])), "connect-timeout");
    let unreachable = ReviewOutcome::Unreachable(problem(Code::ConnectTimeout));
    assert_eq!(from_elsewhere(&call(unanswered(), vec![unreachable])), "connect-timeout");
}

#[test]
fn a_replica_that_outlasts_the_doctor_is_an_error_if_calls_have_timed_out() {
    let call = call(vec![worked()], vec![ReviewOutcome::Unanswered(SECOND * 7), ReviewOutcome::Answered(SECOND / 9)]);
    assert_eq!(from_elsewhere(&call), "untested");
    assert_eq!(from_elsewhere(&after_timeouts(call)), "call-timeout");
}

#[test]
fn earlier_failures_are_mentioned_and_are_no_error() {
    let call = after_timeouts(call(vec![CallOutcome::Untested("it has side effects".into())], Vec::new()));
    let outcome = outcome(&call, Vec::new(), OwnDials::default());
    assert_eq!(outcome.problems, []);
    assert_eq!(outcome.untested.unwrap(), "it has side effects; 2 of 9 earlier calls failed");
}

#[test]
fn a_crash_on_the_made_up_object_is_no_error() {
    let broken_off = || vec![CallOutcome::FailedUnclearly(problem(Code::ConnectRefused))];
    let choked = ReviewOutcome::Choked(problem(Code::BadReply).into_warning());
    assert_eq!(from_elsewhere(&call(broken_off(), vec![choked])), "untested");
    assert_eq!(from_elsewhere(&call(broken_off(), Vec::new())), "connect-refused");
}

#[test]
fn the_one_api_server_that_fails_is_named() {
    let call = call(vec![worked(), CallOutcome::Failed(problem(Code::NoRoute)), worked()], Vec::new());
    let outcome = outcome(&call, Vec::new(), OwnDials::default());
    assert_eq!(verdict(&outcome), "no-route");
    assert_eq!(outcome.problems[0].only_from, Some([10, 0, 0, 2].into()));
}

#[test]
fn an_api_server_that_was_not_asked_leaves_the_webhook_untested() {
    let call = CallResult { unasked: vec![([10, 0, 0, 9], 443).into()], ..call(vec![worked()], Vec::new()) };
    assert_eq!(from_elsewhere(&call), "untested");
}
