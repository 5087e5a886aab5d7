use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use crate::lock;

/// Lets each key through once in an interval, and only so many keys, for reports that a peer can cause.
pub struct LogThrottle {
    interval: Duration,
    recent: Mutex<HashMap<String, Instant>>,
}

impl LogThrottle {
    pub fn once_in(interval: Duration) -> Self {
        Self { interval, recent: Mutex::default() }
    }

    pub fn allows(&self, key: &str) -> bool {
        let mut recent = lock(&self.recent);
        recent.retain(|_, at| at.elapsed() < self.interval);
        recent.len() < MAX_KEYS && !recent.contains_key(key) && recent.insert(key.into(), Instant::now()).is_none()
    }
}

const MAX_KEYS: usize = 100;

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn neither_one_key_nor_many_can_flood() {
        let throttle = LogThrottle::once_in(Duration::from_secs(10));
        assert!(throttle.allows("a") && !throttle.allows("a"));
        assert_eq!((0..500).filter(|key| throttle.allows(&key.to_string())).count(), MAX_KEYS - 1);
        tokio::time::advance(Duration::from_secs(10)).await;
        assert!(throttle.allows("a"));
    }
}
