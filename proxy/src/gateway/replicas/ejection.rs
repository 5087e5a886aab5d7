//! Deciding which replicas are out of service, and when they return. It does no I/O.
//!
//! The model is Envoy's outlier detection: failures in a row eject a replica, a share of the replicas always stays,
//! and each ejection in a row lasts longer. Unlike in Envoy, a replica does not return just because time has passed.

use std::time::Duration;

use hookway_cluster::status::EjectionReason;
use tokio::time::Instant;

use super::outliers;
use super::replica::{Ejection, Fault, Recovery, Replica};

/// A change in whether a replica is in service. The text names the replica, and says why.
#[derive(Debug, PartialEq)]
pub(super) enum Change {
    Ejected(String),
    PutOnTrial(String),
    Restored(String),
}

/// Ejects the outliers among `replicas`, and restores those that have recovered or are needed.
///
/// `has_checks` says whether background checks run.
pub(super) fn review(replicas: &mut [Replica], has_checks: bool, now: Instant) -> Vec<Change> {
    outliers::update_slow_limits(replicas);
    let verdicts: Vec<_> = replicas.iter().map(|replica| judge(replica, replicas, has_checks, now)).collect();
    let chosen = choose(replicas, &verdicts);
    let mut changes = Vec::new();
    for (index, (replica, verdict)) in replicas.iter_mut().zip(verdicts).enumerate() {
        changes.extend(match verdict {
            Verdict::InService => restore(replica, "it has recovered", now),
            _ if !chosen.contains(&index) => restore(replica, "too few of the other replicas are better", now),
            Verdict::Eject(fault, recovery) => Some(eject(replica, fault, recovery, now)),
            Verdict::StartTrial => start_trial(replica, now),
            Verdict::StayOut => {
                if replica.ejection.as_ref().is_some_and(|ejection| awaits_check(ejection, now)) {
                    replica.checks.request();
                }
                None
            }
        });
    }
    changes
}

/// What one replica deserves, before the limits on ejections are applied.
enum Verdict {
    InService,
    Eject(Fault, Recovery),
    StayOut,
    StartTrial,
}

fn judge(replica: &Replica, replicas: &[Replica], has_checks: bool, now: Instant) -> Verdict {
    let Some(ejection) = &replica.ejection else {
        let found = outliers::find_fault(replica, replicas).filter(|_| replica.is_primary);
        return found.map_or(Verdict::InService, |(fault, recovery)| Verdict::Eject(fault, recovery));
    };
    match ejection.recovery {
        Recovery::OnTrial { since, .. } => judge_trial(replica, since, now),
        _ if now < ejection.until || (has_checks && !replica.checks.is_clear_since(ejection.until)) => Verdict::StayOut,
        Recovery::ByCheck => Verdict::InService,
        Recovery::AwaitingTrial => Verdict::StartTrial,
    }
}

fn judge_trial(replica: &Replica, since: Instant, now: Instant) -> Verdict {
    let again = |reason, detail: &str| Verdict::Eject(Fault { reason, detail: detail.into() }, Recovery::AwaitingTrial);
    let (slow, good): (Vec<_>, Vec<_>) =
        replica.calls.reply_times_since(since).partition(|time| replica.calls.is_slow(*time));
    if let Some(failing) = replica.checks.failing() {
        Verdict::Eject(failing.fault.clone(), Recovery::AwaitingTrial)
    } else if replica.calls.unanswered().any(|began| began >= since) {
        again(EjectionReason::Hung, "it did not answer a call on trial")
    } else if slow.len() > good.len().max(1) {
        again(EjectionReason::Slow, "its replies on trial were far slower than those of the other replicas")
    } else if good.len() >= TRIAL_CALLS || now - since >= MAX_EJECTION_TIME {
        Verdict::InService
    } else {
        Verdict::StayOut
    }
}

/// Picks the indexes of the replicas to keep out: at most half of all, the most harmful first, and none unless a good
/// one is left.
fn choose(replicas: &[Replica], verdicts: &[Verdict]) -> Vec<usize> {
    let mut candidates = Vec::new();
    let mut has_good_replica = false;
    for (index, (replica, verdict)) in replicas.iter().zip(verdicts).enumerate() {
        match (verdict, &replica.ejection) {
            (Verdict::InService, _) => has_good_replica |= replica.is_primary && !replica.is_failing(),
            (Verdict::Eject(fault, _), _) | (_, Some(Ejection { fault, .. })) => {
                candidates.push((rank_of_harm(fault.reason), replica.ejection.is_none(), index));
            }
            (Verdict::StayOut | Verdict::StartTrial, None) => {}
        }
    }
    let allowed = if has_good_replica { replicas.iter().filter(|replica| replica.is_primary).count() / 2 } else { 0 };
    candidates.sort_unstable();
    candidates.into_iter().take(allowed).map(|(.., index)| index).collect()
}

/// Sorts the most harmful faults first. A dial passes over an unreachable replica by itself, so that fails no call.
fn rank_of_harm(reason: EjectionReason) -> u8 {
    match reason {
        EjectionReason::Certificate | EjectionReason::Hung => 0,
        EjectionReason::Slow => 1,
        EjectionReason::Unreachable | EjectionReason::Unknown => 2,
    }
}

fn eject(replica: &mut Replica, fault: Fault, recovery: Recovery, now: Instant) -> Change {
    if replica.restored_at.take().is_some_and(|at| now - at >= MAX_EJECTION_TIME) {
        replica.ejections_in_a_row = 0;
    }
    // What a check has found, a check can clear at once, unless the fault keeps coming back.
    let periods = replica.ejections_in_a_row.saturating_add(u32::from(recovery != Recovery::ByCheck));
    replica.ejections_in_a_row = replica.ejections_in_a_row.saturating_add(1);
    let until = now + BASE_EJECTION_TIME.saturating_mul(periods).min(MAX_EJECTION_TIME);
    let change = Change::Ejected(format!("{replica} is ejected: {}", fault.detail));
    replica.ejection = Some(Ejection { fault, since: now, until, recovery });
    change
}

fn start_trial(replica: &mut Replica, now: Instant) -> Option<Change> {
    replica.ejection.as_mut()?.recovery = Recovery::OnTrial { since: now, admitted_at: None };
    Some(Change::PutOnTrial(format!("{replica} is on trial, and gets one connection at a time")))
}

fn restore(replica: &mut Replica, reason: &str, now: Instant) -> Option<Change> {
    replica.ejection.take()?;
    replica.restored_at = Some(now);
    replica.calls.forgive();
    Some(Change::Restored(format!("{replica} is back in service: {reason}")))
}

/// Whether only a check is missing for the replica to return or to go on trial.
fn awaits_check(ejection: &Ejection, now: Instant) -> bool {
    now >= ejection.until && !matches!(ejection.recovery, Recovery::OnTrial { .. })
}

/// The time of a first ejection, by which each further one is longer. This and the maximum are Envoy's defaults.
const BASE_EJECTION_TIME: Duration = Duration::from_secs(30);
const MAX_EJECTION_TIME: Duration = Duration::from_secs(300);
/// How many calls a replica on trial must answer in good time.
const TRIAL_CALLS: usize = 3;
