//! What every role needs and none owns.
//!
//! - The process: [`Shutdown`], [`Health`], the [`supervisor`] of its tasks, and facts about the [`host`].
//! - Connections: [`sockets`] that outlive a restart, their [`handover`] to a successor, the [`accept`] loop, [`http`],
//!   and a [`race`] of dials.
//! - Bounds on what peers can cause: [`Seats`], [`Ledger`], [`Throttle`] and [`Backoff`].
//! - What people write and read: [`files`], [`yaml`], the [`config`] file's spelling, and safe [`text`].
//!
//! Nothing here knows about Kubernetes.

pub mod config;
pub mod files;
pub mod host;
pub mod limits;
pub mod net;
pub mod supervisor;
pub mod text;
pub mod yaml;

mod deprecated;
mod health;
mod shutdown;

pub use deprecated::*;
pub use health::{Check, Health};
pub use shutdown::Shutdown;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks `mutex` even if a holder panicked, so that a bug in one connection does not spread to the others.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For tests: the inputs that fuzzing `target` starts from. There is at least one.
#[doc(hidden)]
pub fn fuzz_seeds(target: &str) -> impl Iterator<Item = Vec<u8>> {
    let folder = std::fs::read_dir(format!("../e2e/fuzz/seeds/{target}")).expect("tests run in their crate's folder");
    folder.flatten().map(|seed| std::fs::read(seed.path()).expect("a seed is a file"))
}
