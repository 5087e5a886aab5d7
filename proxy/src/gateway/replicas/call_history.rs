//! What the latest real calls to one replica show about it.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use super::call_timer::{Call, Outcome};

/// The latest calls to one replica.
#[derive(Default)]
pub(super) struct CallHistory {
    /// The answered calls, in the order in which they ended.
    answers: VecDeque<Call>,
    /// When the newest of the answered calls began.
    last_answer_began: Option<Instant>,
    /// When each call began that has ended without a reply.
    lost: VecDeque<Instant>,
    /// When each call began that has been waiting for far longer than is usual.
    overdue: Vec<Instant>,
    /// How many handshakes the client has broken off since the last answer.
    rejections: usize,
    /// When the replica last had an unanswered call.
    last_trouble_at: Option<Instant>,
    /// The reply time above which this replica is far slower than its siblings, if they have answered enough calls.
    pub(super) slow_above: Option<Duration>,
    slow_run: Option<SlowRun>,
}

/// Replies in a row that each took longer than [`CallHistory::slow_above`].
#[derive(Clone, Copy)]
pub(super) struct SlowRun {
    pub(super) first_began: Instant,
    pub(super) last_began: Instant,
    pub(super) calls: usize,
}

impl CallHistory {
    pub(super) fn record(&mut self, call: &Call) {
        // The call may have been overdue, and must not count twice.
        self.overdue.retain(|began| *began != call.began);
        match call.outcome {
            Outcome::Answered => self.record_answer(call),
            Outcome::Rejected => self.rejections = self.rejections.saturating_add(1),
            // The API server's own client has left, or the API server is stopping.
            Outcome::Abandoned if call.duration < SHORTEST_TIMEOUT => {}
            Outcome::Abandoned | Outcome::Dropped => push_bounded(&mut self.lost, call.began),
        }
    }

    /// Replaces the calls that are overdue, and forgets those that are too old to show anything.
    pub(super) fn advance(&mut self, overdue: Vec<Instant>, now: Instant) {
        self.overdue = overdue;
        self.answers.retain(|call| now - call.began < MAX_AGE);
        self.lost.retain(|began| now - *began < MAX_AGE);
        if self.unanswered().next().is_some() {
            self.last_trouble_at = Some(now);
        }
    }

    /// Forgets the faults of a replica that is back in service.
    pub(super) fn forgive(&mut self) {
        self.lost.clear();
        self.rejections = 0;
        self.slow_run = None;
    }

    /// When each lost or overdue call began, unless the replica has answered a later one.
    pub(super) fn unanswered(&self) -> impl Iterator<Item = Instant> {
        self.lost.iter().chain(&self.overdue).copied().filter(|began| Some(*began) > self.last_answer_began)
    }

    /// Whether the latest calls have all failed.
    pub(super) fn is_failing(&self) -> bool {
        self.unanswered().count() + self.rejections >= FAILURES_IN_A_ROW
    }

    /// Whether it has answered a call, and no later one has failed or is overdue.
    pub(super) fn is_answering(&self) -> bool {
        self.last_answer_began.is_some() && self.rejections == 0 && self.unanswered().next().is_none()
    }

    pub(super) fn last_trouble_at(&self) -> Option<Instant> {
        self.last_trouble_at
    }

    pub(super) fn slow_run(&self) -> Option<SlowRun> {
        self.slow_run
    }

    /// The times of the replies, newest first.
    pub(super) fn reply_times(&self) -> impl Iterator<Item = Duration> {
        self.answers.iter().rev().map(|call| call.duration)
    }

    /// The times of the replies to calls that began at `start` or later, newest first.
    pub(super) fn reply_times_since(&self, start: Instant) -> impl Iterator<Item = Duration> {
        self.answers.iter().rev().filter(move |call| call.began >= start).map(|call| call.duration)
    }

    pub(super) fn is_slow(&self, reply_time: Duration) -> bool {
        self.slow_above.is_some_and(|limit| reply_time > limit)
    }

    fn record_answer(&mut self, call: &Call) {
        push_bounded(&mut self.answers, *call);
        self.last_answer_began = self.last_answer_began.max(Some(call.began));
        self.rejections = 0;
        let run = self.slow_run.unwrap_or(SlowRun { first_began: call.began, last_began: call.began, calls: 0 });
        self.slow_run = self.is_slow(call.duration).then(|| SlowRun {
            last_began: run.last_began.max(call.began),
            calls: run.calls.saturating_add(1),
            ..run
        });
    }
}

/// How many calls, or how many checks, must fail in a row before a replica counts as failing.
pub(super) const FAILURES_IN_A_ROW: usize = 2;

fn push_bounded<T>(queue: &mut VecDeque<T>, item: T) {
    if queue.len() == MAX_CALLS {
        queue.pop_front();
    }
    queue.push_back(item);
}

const MAX_CALLS: usize = 64;
const MAX_AGE: Duration = Duration::from_secs(300);
/// The least that is left of a webhook's timeout, which is at least a second, after the dial and the handshake.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(500);
