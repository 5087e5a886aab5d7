//! The figures that are kept about the calls to one webhook, or to one of its pods.

use std::time::Duration;

use hookway_cluster::status::ReplyStatus;
use sketches_ddsketch::{Config, DDSketch};
use tokio::time::Instant;

use super::call_timer::{Call, Outcome};

/// A histogram and counts of all calls, and the rate and the quantiles of those in the last one to two minutes.
pub(super) struct CallStatistics {
    /// The answered calls, by the first of [`BUCKET_SECONDS`] that they did not exceed.
    buckets: [u64; BUCKET_SECONDS.len()],
    answered: u64,
    abandoned: u64,
    total_time: Duration,
    previous: Window,
    current: Window,
}

impl CallStatistics {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            buckets: Default::default(),
            answered: 0,
            abandoned: 0,
            total_time: Duration::ZERO,
            previous: Window::new(now),
            current: Window::new(now),
        }
    }

    pub(super) fn record(&mut self, call: &Call) {
        self.current.calls += 1;
        if call.outcome != Outcome::Answered {
            self.abandoned += 1;
            return;
        }
        let seconds = call.duration.as_secs_f64();
        if let Some(index) = BUCKET_SECONDS.iter().position(|bound| seconds <= *bound) {
            self.buckets[index] += 1;
        }
        self.answered += 1;
        self.total_time += call.duration;
        self.current.reply_seconds.add(seconds);
    }

    /// Forgets the recent calls that are too old. It must be called often.
    pub(super) fn advance(&mut self, now: Instant) {
        if now - self.current.began >= WINDOW {
            self.previous = std::mem::replace(&mut self.current, Window::new(now));
        }
    }

    pub(super) fn status(&self, now: Instant) -> ReplyStatus {
        let mut recent = self.previous.reply_seconds.clone();
        // A merge fails only if the sketches are configured differently.
        let _ = recent.merge(&self.current.reply_seconds);
        let quantile = |share| recent.quantile(share).ok().flatten();
        let span = (now - self.previous.began).max(Duration::from_secs(1));
        let cumulative = self.buckets.iter().scan(0, |sum, count| {
            *sum += count;
            Some(*sum)
        });
        ReplyStatus {
            answered: self.answered,
            abandoned: self.abandoned,
            total_seconds: self.total_time.as_secs_f64(),
            buckets: BUCKET_SECONDS.into_iter().zip(cumulative).collect(),
            calls_per_second: (self.previous.calls + self.current.calls) as f64 / span.as_secs_f64(),
            median_seconds: quantile(0.5),
            p99_seconds: quantile(0.99),
        }
    }
}

/// The calls that ended within one [`WINDOW`].
struct Window {
    began: Instant,
    calls: u64,
    reply_seconds: DDSketch,
}

impl Window {
    fn new(began: Instant) -> Self {
        Self { began, calls: 0, reply_seconds: DDSketch::new(Config::defaults()) }
    }
}

const WINDOW: Duration = Duration::from_secs(60);
/// The histogram's upper bounds. They include those of the API server's own histogram, so the two can be compared.
const BUCKET_SECONDS: [f64; 14] = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0];

#[cfg(test)]
mod tests {
    use super::*;

    /// The statistics of one abandoned call, and of replies that took from 1 to 1,000 ms.
    fn of_a_thousand_replies(began: Instant) -> CallStatistics {
        let mut statistics = CallStatistics::new(began);
        for milliseconds in 1..=1000 {
            statistics.record(&Call {
                began,
                duration: Duration::from_millis(milliseconds),
                outcome: Outcome::Answered,
            });
        }
        statistics.record(&Call { began, duration: Duration::from_secs(10), outcome: Outcome::Abandoned });
        statistics
    }

    #[test]
    fn the_histogram_is_cumulative_and_holds_only_answered_calls() {
        let now = Instant::now();
        let status = of_a_thousand_replies(now).status(now);
        assert_eq!((status.answered, status.abandoned, status.total_seconds), (1000, 1, 500.5));
        assert_eq!([status.buckets[1], status.buckets[6], status.buckets[13]], [(0.0025, 2), (0.1, 100), (25.0, 1000)]);
    }

    #[test]
    fn the_quantiles_are_right_to_about_one_percent() {
        let now = Instant::now();
        let status = of_a_thousand_replies(now).status(now);
        assert!((status.median_seconds.unwrap() - 0.5).abs() < 0.006, "{status:?}");
        assert!((status.p99_seconds.unwrap() - 0.99).abs() < 0.011, "{status:?}");
    }

    #[test]
    fn the_rate_and_the_quantiles_forget_old_calls_and_the_counts_do_not() {
        let start = Instant::now();
        let mut statistics = of_a_thousand_replies(start);
        statistics.advance(start + WINDOW);
        assert_eq!(statistics.status(start + Duration::from_secs(100)).calls_per_second, 10.01);
        statistics.advance(start + 2 * WINDOW);
        let status = statistics.status(start + 2 * WINDOW);
        assert_eq!((status.calls_per_second, status.median_seconds, status.answered), (0.0, None, 1000));
    }
}
