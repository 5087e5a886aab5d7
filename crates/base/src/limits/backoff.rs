//! Delays between retries.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Exponential backoff with jitter. The jitter keeps many clients from retrying at the same moment.
pub struct Backoff {
    builder: ExponentialBuilder,
    delays: ExponentialBackoff,
}

impl Backoff {
    /// Creates a backoff whose delay starts at 100 to 200 ms, doubles each time, and never exceeds `longest`.
    pub fn up_to(longest: Duration) -> Self {
        // backon adds its jitter after applying the maximum, and the jitter can double a delay.
        let builder = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(100))
            .with_max_delay(longest / 2)
            .with_jitter()
            .without_max_times();
        Self { builder, delays: builder.build() }
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.delays.next().unwrap_or_default()).await;
    }

    /// Returns to the shortest delay. Call it after a success.
    pub fn reset(&mut self) {
        self.delays = self.builder.build();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_grow_to_the_limit_and_differ() {
        let delays: Vec<_> = Backoff::up_to(Duration::from_secs(4)).delays.take(50).collect();
        assert!(delays[0] <= Duration::from_millis(201));
        assert!(delays[10..].iter().all(|delay| (2.0..=4.0).contains(&delay.as_secs_f64())));
        assert!(delays[10..].iter().any(|delay| *delay != delays[10]));
    }
}
