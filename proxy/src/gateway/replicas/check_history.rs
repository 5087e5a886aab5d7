//! What the background checks of one replica have shown, and when the next one is due.

use std::time::Duration;

use hookway_cluster::status::{DialFailure, EjectionReason};
use tokio::time::Instant;

use super::call_history::FAILURES_IN_A_ROW;
use super::replica::Fault;

/// The latest checks of one replica.
#[derive(Default)]
pub(super) struct CheckHistory {
    /// Whether something has happened that a check should look into.
    is_requested: bool,
    running: usize,
    last_started_at: Option<Instant>,
    /// When the newest of the finished checks began.
    last_result_began: Option<Instant>,
    last_pass_began: Option<Instant>,
    /// When the first check that has passed since the last failure began.
    passing_since: Option<Instant>,
    failing: Option<FailingChecks>,
    /// How many checks in a row have had no answer, with no real call answered in between.
    silences: usize,
}

/// What one check found.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum CheckOutcome {
    /// The replica presented a certificate against which nothing is known.
    Passed,
    /// The check failed for a reason that may lie with the gateway, such as a limit or a cipher that it lacks.
    Inconclusive,
    /// No connection could be made, for these reasons.
    Unreachable(String, Vec<DialFailure>),
    /// The replica accepted the connection, and did not answer the TLS handshake.
    Stalled,
    /// The API server would not trust the certificate, for this reason.
    Untrusted(String),
}

/// Checks in a row that have failed.
pub(super) struct FailingChecks {
    /// When the first of them began.
    pub(super) since: Instant,
    count: usize,
    /// What the latest of them found.
    pub(super) fault: Fault,
    pub(super) dial_failures: Vec<DialFailure>,
}

impl CheckHistory {
    /// Asks for a check soon.
    pub(super) fn request(&mut self) {
        self.is_requested = true;
    }

    /// Whether the latest check passed. It is `None` if there has been none, or it was inconclusive.
    pub(super) fn has_passed(&self) -> Option<bool> {
        match self.failing {
            Some(_) => Some(false),
            None => (self.last_pass_began? == self.last_result_began?).then_some(true),
        }
    }

    /// When the next check is due. It is `None` if that must wait for a running one.
    ///
    /// A check of a dead replica takes seconds to fail. So under `fails_fast` they overlap, to notice its return soon.
    pub(super) fn due_at(&self, interval: Duration, fails_fast: bool, now: Instant) -> Option<Instant> {
        let Some(started_at) = self.last_started_at else { return Some(now) };
        let wait = match &self.failing {
            _ if self.running > 0 && !fails_fast => return None,
            _ if self.running > 0 => QUICK_INTERVAL,
            Some(failing) if !fails_fast && now - failing.since > QUICK_PERIOD => RETRY_INTERVAL,
            Some(_) => QUICK_INTERVAL,
            None if self.is_requested => QUICK_INTERVAL,
            None => interval,
        };
        Some(started_at + wait.min(interval))
    }

    pub(super) fn start(&mut self, now: Instant) {
        self.is_requested = false;
        self.running += 1;
        self.last_started_at = Some(now);
    }

    /// Records the outcome of the check that `began`. Returns whether it is the first to fail.
    pub(super) fn finish(&mut self, began: Instant, outcome: CheckOutcome) -> bool {
        self.running = self.running.saturating_sub(1);
        if self.last_result_began > Some(began) {
            return false;
        }
        self.last_result_began = Some(began);
        let is_silent = matches!(outcome, CheckOutcome::Unreachable(..) | CheckOutcome::Stalled);
        self.silences = if is_silent { self.silences.saturating_add(1) } else { 0 };
        let earlier = self.failing.take();
        let (reason, detail, dial_failures) = match outcome {
            CheckOutcome::Passed => {
                self.last_pass_began = Some(began);
                self.passing_since.get_or_insert(began);
                return false;
            }
            CheckOutcome::Inconclusive => return false,
            CheckOutcome::Unreachable(cause, failures) => {
                (EjectionReason::Unreachable, format!("it accepts no connection ({cause})"), failures)
            }
            CheckOutcome::Stalled => {
                (EjectionReason::Hung, "it does not answer a TLS handshake".into(), vec![DialFailure::Timeout])
            }
            CheckOutcome::Untrusted(cause) => (EjectionReason::Certificate, cause, Vec::new()),
        };
        let (since, count) = earlier.map_or((began, 1), |earlier| (earlier.since, earlier.count.saturating_add(1)));
        self.passing_since = None;
        self.failing = Some(FailingChecks { since, count, fault: Fault { reason, detail }, dial_failures });
        count == 1
    }

    /// Notes that the replica has answered a real call, so that it is not dead whatever the checks say.
    pub(super) fn note_answer(&mut self) {
        self.silences = 0;
    }

    /// The failures, if there have been enough in a row to act on.
    pub(super) fn failing(&self) -> Option<&FailingChecks> {
        self.failing.as_ref().filter(|failing| failing.count >= FAILURES_IN_A_ROW)
    }

    /// The failures, if the replica is known to be dead. That knowledge lapses as soon as the checks fall behind.
    pub(super) fn dead(&self, now: Instant) -> Option<&FailingChecks> {
        let is_watched = self.last_started_at.is_some_and(|at| now - at <= MAX_CHECK_GAP);
        self.failing().filter(|_| is_watched && self.silences >= FAILURES_IN_A_ROW)
    }

    /// Whether this replica has passed a check while `other` was failing its own.
    ///
    /// When a fault that they share ends, one passes first. So `other` must have failed a check since then.
    pub(super) fn has_passed_while_failed(&self, other: &Self) -> bool {
        other.failing().is_some_and(|failing| self.last_pass_began >= Some(failing.since))
            && self.passing_since.is_some_and(|since| other.last_result_began >= Some(since))
    }

    /// Whether the latest check began at `start` or later, and found no fault.
    pub(super) fn is_clear_since(&self, start: Instant) -> bool {
        self.last_result_began >= Some(start) && self.failing.is_none()
    }
}

/// The shortest time between two checks of one replica, unless `--webhook-check-interval` is shorter still.
const QUICK_INTERVAL: Duration = Duration::from_secs(1);
/// For how long a failing replica is checked at [`QUICK_INTERVAL`].
const QUICK_PERIOD: Duration = Duration::from_secs(30);
/// How often a replica is checked after that.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
const MAX_CHECK_GAP: Duration = Duration::from_secs(2);
