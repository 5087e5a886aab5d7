use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Waits between retries that double and are jittered, so that many clients do not return in step.
pub struct Backoff {
    builder: ExponentialBuilder,
    delays: ExponentialBackoff,
}

impl Backoff {
    /// Starts near 100 ms and never waits for more than `longest`.
    pub fn up_to(longest: Duration) -> Self {
        // The jitter adds up to the delay itself.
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
