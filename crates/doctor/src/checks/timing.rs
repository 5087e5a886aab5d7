//! The time that a webhook and each of its pods took, and the warning for one that is close to timing out.

use std::time::Duration;

use crate::finding::Code;
use crate::probe::{CallOutcome, CallResult, ReviewOutcome};
use crate::problem::Problem;
use crate::webhook::Webhook;

#[derive(Clone, Default)]
pub(crate) struct Timings {
    /// The time of the real call, from the API server for which it was longest.
    pub(crate) call: Option<Duration>,
    pub(crate) pods: Vec<PodTiming>,
}

#[derive(Clone)]
pub(crate) struct PodTiming {
    /// The pod's address and port.
    pub(crate) address: String,
    /// The time of the doctor's own review. It is `None` if there was no valid answer.
    pub(crate) took: Option<Duration>,
}

impl Timings {
    pub(super) fn of(call: &CallResult) -> Self {
        let real_times = call.real_calls.iter().filter_map(|real| match real.outcome {
            CallOutcome::Worked { took, .. } => took,
            _ => None,
        });
        let sent = call.reviews.iter().filter(|review| !matches!(review.outcome, ReviewOutcome::NotSent(_)));
        let pods = sent.map(|review| PodTiming {
            address: review.endpoint.authority(),
            took: if let ReviewOutcome::Answered(took) = review.outcome { Some(took) } else { None },
        });
        Self { call: real_times.max(), pods: pods.collect() }
    }
}

/// Warns if the real call, or the review to some pod, took most of the webhook's timeout.
pub(super) fn check(webhook: &Webhook, call: &CallResult) -> Option<Problem> {
    let real_calls = call.real_calls.iter().filter_map(|real| match real.outcome {
        CallOutcome::Worked { took, is_timed_by_api_server: true, .. } => Some((took?, "the API server's call".into())),
        _ => None,
    });
    let reviews = call.reviews.iter().filter_map(|review| match review.outcome {
        ReviewOutcome::Answered(took) => Some((took, format!("a dry-run review to {}", review.endpoint))),
        _ => None,
    });
    // A review's time includes the doctor's own way to the pod, so it counts only where it can show more.
    let is_shown_by_real_call = call.reviews.len() <= 1 && real_calls.clone().next().is_some();
    let (took, what): (Duration, String) = real_calls.chain(reviews.filter(|_| !is_shown_by_real_call)).max()?;
    let timeout = webhook.timeout();
    (took >= timeout.mul_f64(WARNING_SHARE)).then(|| {
        let evidence = format!("{what} took {:.1} s, and its timeout is {} s", took.as_secs_f64(), timeout.as_secs());
        Problem::new(Code::SlowReply, evidence).into_warning()
    })
}

/// The share of its timeout from which a reply counts as slow.
const WARNING_SHARE: f64 = 0.7;
