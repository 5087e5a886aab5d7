//! Limits on the connections, memory, log lines and retries that peers can cause.

mod backoff;
mod log_throttle;
mod memory_budget;
mod per_key;

pub use self::backoff::Backoff;
pub use self::log_throttle::Throttle;
pub use self::memory_budget::{Ledger, Share};
pub use self::per_key::{Seat, Seats};
