//! Waits for conditions, so that tests need no fixed sleeps.

use std::fmt::Debug;
use std::time::{Duration, Instant};

/// Retries `attempt` until it succeeds. The timeout is generous, because it only has to end a test that has failed.
#[track_caller]
pub fn eventually<T, E: Debug>(what: &str, attempt: impl FnMut() -> Result<T, E>) -> T {
    within(90, what, attempt)
}

/// Retries `attempt` until it succeeds, and panics after `seconds`. Use it to test a time limit that Hookway promises.
#[track_caller]
pub fn within<T, E: Debug>(seconds: u64, what: &str, mut attempt: impl FnMut() -> Result<T, E>) -> T {
    let start = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(error) if start.elapsed().as_secs() >= seconds => panic!("waited {seconds} s for {what}: {error:?}"),
            Err(_) => {
                std::thread::sleep((start.elapsed() / 10).clamp(Duration::from_millis(20), Duration::from_millis(300)))
            }
        }
    }
}

/// Returns `Ok(seen)` if `condition` is true of it, and `Err(seen)` if not, so that a wait that times out can show the
/// value.
pub fn holds<T>(seen: T, condition: impl FnOnce(&T) -> bool) -> Result<T, T> {
    if condition(&seen) { Ok(seen) } else { Err(seen) }
}
