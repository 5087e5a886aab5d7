//! Deciding whether one replica is worse than its siblings. It does no I/O.
//!
//! A fault counts only if a sibling did well at the same time. So a fault that all replicas share, such as a slow
//! database or a wrong `caBundle`, makes none of them an outlier, whichever happens to show it first.

use std::time::Duration;

use hookway_cluster::status::EjectionReason;
use tokio::time::Instant;

use super::call_history::FAILURES_IN_A_ROW;
use super::replica::{Fault, Recovery, Replica};

/// Finds what makes `replica` an outlier among `replicas`, and how it could show that this has ended.
pub(super) fn find_fault(replica: &Replica, replicas: &[Replica]) -> Option<(Fault, Recovery)> {
    if let Some(fault) = fails_checks(replica, replicas) {
        return Some((fault, Recovery::ByCheck));
    }
    Some((hangs(replica, replicas).or_else(|| is_slow(replica, replicas))?, Recovery::AwaitingTrial))
}

/// How long a call to any of `replicas` must have waited to count as unanswered, although it may still get a reply.
pub(super) fn overdue_after(replicas: &[Replica]) -> Duration {
    let slowest = replicas.iter().flat_map(|replica| replica.calls.reply_times()).max().unwrap_or_default();
    (2 * slowest).max(MIN_OVERDUE_TIME)
}

/// Tells each replica from which reply time on it is far slower than its siblings.
pub(super) fn update_slow_limits(replicas: &mut [Replica]) {
    let limits: Vec<_> = replicas.iter().map(|replica| slow_limit(replica.calls.reply_times())).collect();
    for (index, replica) in replicas.iter_mut().enumerate() {
        let of_siblings = limits.iter().enumerate().filter(|(other, _)| *other != index);
        replica.calls.slow_above = limit_of_majority(of_siblings.filter_map(|(_, limit)| *limit));
    }
}

fn fails_checks(replica: &Replica, replicas: &[Replica]) -> Option<Fault> {
    let failing = replica.checks.failing()?;
    let has_witness =
        good_siblings(replica, replicas).any(|sibling| sibling.checks.has_passed_while_failed(&replica.checks));
    has_witness.then(|| failing.fault.clone())
}

fn hangs(replica: &Replica, replicas: &[Replica]) -> Option<Fault> {
    if !replica.calls.is_failing() {
        return None;
    }
    let has_witness = good_siblings(replica, replicas).any(|sibling| {
        let alone = || replica.calls.unanswered().filter(|began| Some(*began) > sibling.calls.last_trouble_at());
        let has_answered_since = |start: Instant| sibling.calls.reply_times_since(start).next().is_some();
        alone().count() >= FAILURES_IN_A_ROW && alone().min().is_some_and(has_answered_since)
    });
    let detail = "it has stopped answering calls, while another replica answers them";
    has_witness.then(|| Fault { reason: EjectionReason::Hung, detail: detail.into() })
}

fn is_slow(replica: &Replica, replicas: &[Replica]) -> Option<Fault> {
    let run = replica.calls.slow_run()?;
    if run.calls < MIN_SLOW_CALLS || run.last_began - run.first_began < MIN_SLOW_PERIOD {
        return None;
    }
    let own = quantile(replica.calls.reply_times().take(MIN_SLOW_CALLS), 2)?;
    let limits =
        siblings(replica, replicas).filter_map(|sibling| slow_limit(sibling.calls.reply_times_since(run.first_began)));
    if own <= limit_of_majority(limits)? {
        return None;
    }
    let detail = format!(
        "its replies take {} ms, which is more than {SLOW_FACTOR} times as long as those of the other replicas",
        own.as_millis()
    );
    Some(Fault { reason: EjectionReason::Slow, detail })
}

/// The reply time that is far slower than the latest of a sibling's `reply_times`, if there are enough of them.
fn slow_limit(reply_times: impl Iterator<Item = Duration>) -> Option<Duration> {
    let usual = quantile(reply_times.take(COMPARED_CALLS), 3)?;
    Some((usual * SLOW_FACTOR).max(usual + MIN_SLOW_MARGIN))
}

/// The lowest reply time that exceeds the `limits` of most siblings, and of at least two.
///
/// One is not enough, because a sibling that answers every call with an HTTP error is quick too.
fn limit_of_majority(limits: impl Iterator<Item = Duration>) -> Option<Duration> {
    let mut limits: Vec<_> = limits.collect();
    limits.sort_unstable();
    limits.get((limits.len() / 2).max(1)).copied()
}

/// The time that so many `quarters` of `times` do not exceed, if there are enough times to tell.
fn quantile(times: impl Iterator<Item = Duration>, quarters: usize) -> Option<Duration> {
    let mut times: Vec<_> = times.collect();
    times.sort_unstable();
    (times.len() >= MIN_COMPARED_CALLS).then(|| times[times.len() * quarters / 4])
}

fn siblings<'a>(replica: &Replica, replicas: &'a [Replica]) -> impl Iterator<Item = &'a Replica> {
    let id = replica.id;
    replicas.iter().filter(move |other| other.id != id && other.is_primary)
}

fn good_siblings<'a>(replica: &Replica, replicas: &'a [Replica]) -> impl Iterator<Item = &'a Replica> {
    siblings(replica, replicas).filter(|sibling| sibling.ejection.is_none() && !sibling.is_failing())
}

const MIN_OVERDUE_TIME: Duration = Duration::from_secs(1);
/// How many times as long as a sibling's upper quartile a slow reply takes.
const SLOW_FACTOR: u32 = 5;
/// How much longer a slow reply takes at least. Less can be the distance to another zone.
const MIN_SLOW_MARGIN: Duration = Duration::from_millis(10);
/// How many slow replies in a row make an outlier.
const MIN_SLOW_CALLS: usize = 8;
/// Over how long those calls must have begun, so that one pause of a garbage collector does not count.
const MIN_SLOW_PERIOD: Duration = Duration::from_secs(2);
/// How many of a sibling's latest replies are compared, at most and at least.
const COMPARED_CALLS: usize = 16;
const MIN_COMPARED_CALLS: usize = 3;
