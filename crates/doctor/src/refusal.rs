//! Interpreting a Hookway gateway's refusal of a connection.
//!
//! The gateway on this host gives the refusal's code in `/status`, and that is used wherever it is available. Of any
//! other gateway the doctor sees only the status line of its reply to a CONNECT, which is all that the API server
//! quotes in its errors. [`RefusalCode::from_status_line`] decodes such a line.

use hookway_cluster::status::{DialFailure, RecentRefusal, RefusalCode};

use crate::finding::Code;
use crate::problem::{Problem, ProxyCause};

/// Makes the problem for a refusal that the gateway's `/status` lists.
pub(crate) fn problem_from_status(refusal: &RecentRefusal, evidence: String) -> Problem {
    // The reason's text is the fallback for the first release, whose gateways list no failures, and whose agents'
    // failures are all listed as `Other`.
    let failure = most_telling(&refusal.dial_failures).or_else(|| dial_failure_in(&refusal.reason));
    problem(refusal.code, failure, evidence)
}

/// Makes the problem for a message that quotes a gateway's status line. It returns `None` if the message quotes none.
pub(crate) fn problem_from_status_line(message: &str, evidence: String) -> Option<Problem> {
    Some(problem(RefusalCode::from_status_line(message)?, dial_failure_in(message), evidence))
}

fn problem(refusal: RefusalCode, failure: Option<DialFailure>, evidence: String) -> Problem {
    let code = match refusal {
        RefusalCode::ServiceMissing => Code::ServiceMissing,
        RefusalCode::PortMissing => Code::PortMissing,
        RefusalCode::NoEndpoints => Code::NoEndpoints,
        RefusalCode::NoneReady => Code::NoneReady,
        RefusalCode::AgentMissing => Code::AgentMissing,
        RefusalCode::Unreachable => match failure {
            Some(DialFailure::NoRoute) => Code::NoRoute,
            Some(DialFailure::Timeout) => Code::ConnectTimeout,
            Some(DialFailure::Refused | DialFailure::Other) | None => Code::ConnectRefused,
        },
        RefusalCode::NotSynced
        | RefusalCode::Overloaded
        | RefusalCode::NotATarget
        | RefusalCode::Forbidden
        | RefusalCode::LookupFailed
        | RefusalCode::Unknown => Code::ConnectRefused,
    };
    Problem { proxy_cause: Some(ProxyCause::Hookway(refusal)), ..Problem::new(code, evidence) }
}

/// Picks one failure to stand for several attempts. A definite error says more than a timeout does.
fn most_telling(failures: &[DialFailure]) -> Option<DialFailure> {
    [DialFailure::NoRoute, DialFailure::Refused, DialFailure::Timeout].into_iter().find(|kind| failures.contains(kind))
}

/// Recovers the most telling dial failure from the reason for an `unreachable` refusal, which lists the attempts.
fn dial_failure_in(reason: &str) -> Option<DialFailure> {
    let reason = reason.to_lowercase();
    DIAL_FAILURE_WORDS.iter().find(|(words, _)| reason.contains(words)).map(|(_, failure)| *failure)
}

/// The words of the operating system, or of a gateway, for each failure. The most telling comes first.
const DIAL_FAILURE_WORDS: [(&str, DialFailure); 6] = [
    ("network is unreachable", DialFailure::NoRoute),
    ("no route to host", DialFailure::NoRoute),
    ("connection refused", DialFailure::Refused),
    ("connection reset", DialFailure::Refused),
    ("timed out", DialFailure::Timeout),
    ("no answer in", DialFailure::Timeout),
];
