//! The memory limit for tunnel streams whose receivers have stopped reading.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::sync::Arc;

use hookway_base::limits::{MemoryBudget, Reservation};
use metrics::{Counter, Gauge, counter, gauge};

/// Limits the data that has arrived in a process's tunnels and waits for a receiver that is not reading.
///
/// This is `--tunnel-buffer`. When it is exceeded, the Service, node or address with the most such data has its
/// longest-stalled stream reset.
pub struct TunnelBudget {
    memory: MemoryBudget,
    stalled_bytes: Gauge,
    resets: Counter,
}

impl TunnelBudget {
    /// Makes a budget of `limit` bytes.
    pub fn of_bytes(limit: usize) -> Arc<Self> {
        Arc::new(Self {
            memory: MemoryBudget::new(limit),
            stalled_bytes: gauge!("hookway_tunnel_stalled_bytes"),
            resets: counter!("hookway_tunnel_stalled_resets_total"),
        })
    }

    /// Returns the account for a stream of `group`, which is a Service, a node or an address.
    pub(crate) fn account(self: &Arc<Self>, group: &str) -> BudgetAccount {
        BudgetAccount { budget: self.clone(), group: BuildHasherDefault::<DefaultHasher>::new().hash_one(group) }
    }
}

/// A [`TunnelBudget`], together with the group to which a stream's data is charged.
#[derive(Clone)]
pub(crate) struct BudgetAccount {
    budget: Arc<TunnelBudget>,
    group: u64,
}

impl BudgetAccount {
    /// Starts an empty reservation for a stream that has just stalled.
    pub(super) fn reserve(&self) -> StallReservation {
        StallReservation { budget: self.budget.clone(), reservation: self.budget.memory.reserve_in(self.group) }
    }
}

/// The memory of one stalled stream, which is released on drop.
pub(super) struct StallReservation {
    budget: Arc<TunnelBudget>,
    reservation: Reservation,
}

impl StallReservation {
    /// Records how much the stream now holds. That can evict this stream or another.
    pub(super) fn resize(&self, bytes: usize) {
        let evicted = self.reservation.resize(bytes);
        self.budget.resets.increment(evicted);
        self.budget.stalled_bytes.set(self.budget.memory.total() as f64);
    }

    /// Completes when the stream must be reset to free its memory, and returns the error for that.
    pub(super) async fn evicted(&self) -> io::Error {
        self.reservation.evicted().await;
        io::Error::other("it had stalled the longest when --tunnel-buffer ran out")
    }
}

impl Drop for StallReservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}
