use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use hookway_base::{Ledger, Share};
use metrics::{Counter, Gauge, counter, gauge};

/// How much a process may hold for readers that have stopped. Past it, the target that holds the most has its
/// longest-stalled stream reset.
pub struct TunnelBudget {
    ledger: Ledger,
    held: Gauge,
    resets: Counter,
}

/// The budget as the streams of one target use it.
pub(crate) struct BudgetAccount {
    budget: Arc<TunnelBudget>,
    group: u64,
}

/// One stream's stall, which ends on drop.
pub(super) struct Stall {
    budget: Arc<TunnelBudget>,
    share: Share,
}

impl TunnelBudget {
    pub fn of_bytes(limit: usize) -> Arc<Self> {
        let (held, resets) = (gauge!("hookway_tunnel_stalled_bytes"), counter!("hookway_tunnel_stalled_resets_total"));
        Arc::new(Self { ledger: Ledger::of_bytes(limit), held, resets })
    }

    pub(crate) fn account(self: &Arc<Self>, target: &str) -> BudgetAccount {
        BudgetAccount { budget: self.clone(), group: BuildHasherDefault::<DefaultHasher>::new().hash_one(target) }
    }
}

impl BudgetAccount {
    pub(super) fn stall(&self) -> Stall {
        Stall { budget: self.budget.clone(), share: self.budget.ledger.open_in(self.group) }
    }
}

impl Stall {
    /// Records how much the stream now holds.
    pub(super) fn holds(&self, bytes: usize) {
        self.budget.resets.increment(self.share.holds(bytes));
        self.budget.held.set(self.budget.ledger.total() as f64);
    }

    pub(super) async fn evicted(&self) {
        self.share.lost().await;
    }
}

impl Drop for Stall {
    fn drop(&mut self) {
        self.holds(0);
    }
}
