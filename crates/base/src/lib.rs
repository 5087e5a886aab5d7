//! The building blocks that several of Hookway's crates share.
//!
//! | Area | Contents |
//! |---|---|
//! | The process | Graceful [`Shutdown`], readiness ([`Health`]), the [`supervisor`] of tasks, and the [`host`] |
//! | [`net`] | Accept loops, listening sockets that survive a restart, staggered dialling, and HTTP |
//! | [`limits`] | A limiter for each key, a memory budget, log throttling and retry backoff |
//! | Input and output | [`files`], [`yaml`], the rules of the [`config`] file, and escaping untrusted [`text`] |
//!
//! This crate has no Kubernetes client and no Kubernetes types. It does follow Kubernetes in a few places: YAML is read
//! as kubectl reads it, [`host`] knows kube-proxy's IPVS interface, and the HTTP server knows the webhook timeout.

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

/// Locks `mutex` and ignores poisoning, so that a panic in one connection does not spread to the others.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Reads the seed corpus of the fuzz target `target`, so that a unit test can run the target on it.
///
/// The path is relative, so this works only in the tests of a crate at the top level of the repository.
#[doc(hidden)]
pub fn fuzz_seeds(target: &str) -> impl Iterator<Item = Vec<u8>> {
    let dir = std::fs::read_dir(format!("../e2e/fuzz/seeds/{target}")).expect("tests run in their crate's directory");
    dir.flatten().map(|seed| std::fs::read(seed.path()).expect("a seed is a file"))
}
