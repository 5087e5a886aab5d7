//! Limits on the connections, memory, log lines and retries that peers can cause.

mod backoff;
mod log_throttle;
mod memory_budget;
mod per_key;

pub use self::backoff::Backoff;
pub use self::log_throttle::LogThrottle;
pub use self::memory_budget::{MemoryBudget, Reservation};
pub use self::per_key::{PerKeyLimiter, Permit};
