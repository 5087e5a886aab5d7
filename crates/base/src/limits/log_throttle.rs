//! Keeping peers from flooding the log.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use crate::lock;

/// A rate limit for log lines and Events that a peer can cause.
///
/// It allows each key once in an interval. It also allows only 100 keys in an interval, so a peer cannot flood the log
/// by varying the key.
pub struct LogThrottle {
    interval: Duration,
    last_allowed: Mutex<HashMap<String, Instant>>,
}

impl LogThrottle {
    /// Creates a throttle that allows each key once in `interval`.
    pub fn once_in(interval: Duration) -> Self {
        Self { interval, last_allowed: Mutex::default() }
    }

    /// Returns whether `key` may be reported now. If it may, its interval starts.
    pub fn allows(&self, key: &str) -> bool {
        let mut last_allowed = lock(&self.last_allowed);
        last_allowed.retain(|_, at| at.elapsed() < self.interval);
        if last_allowed.len() >= MAX_KEYS || last_allowed.contains_key(key) {
            return false;
        }
        last_allowed.insert(key.into(), Instant::now());
        true
    }
}

const MAX_KEYS: usize = 100;

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn neither_one_key_nor_many_can_flood() {
        let throttle = LogThrottle::once_in(Duration::from_secs(10));
        assert!(throttle.allows("a"));
        assert!(!throttle.allows("a"));
        assert_eq!((0..500).filter(|key| throttle.allows(&key.to_string())).count(), MAX_KEYS - 1);
        tokio::time::advance(Duration::from_secs(10)).await;
        assert!(throttle.allows("a"));
    }
}
