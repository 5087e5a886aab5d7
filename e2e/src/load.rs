//! Checks that a disturbance fails no call.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

/// Runs `disturb` while `call` is made over and over. No call may fail, before, during or just after it.
#[track_caller]
pub fn under_load<T>(call: impl Fn() -> Result<(), String> + Sync, disturb: impl FnOnce() -> T) -> T {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    call().unwrap();
    let stopped = AtomicBool::new(false);
    let (result, outcomes) = thread::scope(|scope| {
        let calling = scope.spawn(|| {
            let mut outcomes = Vec::new();
            while !stopped.load(Ordering::Relaxed) {
                outcomes.push(call());
                thread::sleep(Duration::from_millis(5));
            }
            outcomes
        });
        let stop = Stop(&stopped);
        let result = disturb();
        drop(stop);
        (result, calling.join().unwrap())
    });
    let failures: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).collect();
    assert!(
        failures.is_empty(),
        "{} of {} calls failed, the first with: {}",
        failures.len(),
        outcomes.len(),
        failures[0]
    );
    call().unwrap();
    result
}
