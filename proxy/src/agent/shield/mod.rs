//! The agent's part of the shield: nftables rules that let only this node connect to a webhook's port.
//!
//! Each tunnel hands its gateway's order to the [`Shield`], and sends back the latest report. `agreement` finds the
//! endpoints that all the gateways ask for. For those, `guard` looks up the pod's interface (`network`), installs the
//! rules (`rules`, `table`), and keeps testing them (`self_test`).
//!
//! The rules fail open. The kernel deletes them when this process exits, and they stop matching when the tests stop.

mod agreement;
mod guard;
mod network;
mod rules;
mod self_test;
mod table;

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use hookway_base::lock;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use self::guard::Guard;
use crate::io::dial::Mark;
use crate::tunnel::shield::{REPORT_TIMEOUT, SHIELD_INTERVAL, SHIELD_TIMEOUT, ShieldOrder, ShieldReport};

/// What an agent's tunnels share with the task that keeps the rules.
#[derive(Default)]
pub(super) struct Shield {
    /// The latest order of each tunnel, and when it arrived.
    orders: Mutex<HashMap<u64, (ShieldOrder, Instant)>>,
    next_slot: AtomicU64,
    orders_changed: Notify,
    report: Mutex<Option<(ShieldReport, Instant)>>,
    /// The reported endpoints that a dial for a gateway has had trouble reaching.
    doubted: Mutex<BTreeSet<SocketAddr>>,
}

/// The place for one tunnel's order. Dropping it withdraws the order.
pub(super) struct OrderSlot<'a> {
    shield: &'a Shield,
    id: u64,
}

impl Shield {
    /// Keeps the rules in line with the orders. It never returns, and touches nothing while there is no order.
    pub(super) async fn run(&self, mark: Mark) {
        let mut guard = Guard::new(mark);
        loop {
            let orders = self.current_orders();
            let doubted = std::mem::take(&mut *lock(&self.doubted));
            let started = Instant::now();
            let report = guard.reconcile(agreement::requests(&orders), &doubted).await;
            *lock(&self.report) = Some((report, started));
            if orders.is_empty() {
                self.orders_changed.notified().await;
            } else {
                let _ = timeout_at(self.next_round(), self.orders_changed.notified()).await;
            }
        }
    }

    pub(super) fn order_slot(&self) -> OrderSlot<'_> {
        OrderSlot { shield: self, id: self.next_slot.fetch_add(1, Relaxed) }
    }

    /// The latest report. It is empty if the tests have stalled.
    pub(super) fn report(&self) -> ShieldReport {
        match &*lock(&self.report) {
            Some((report, tested_at)) if tested_at.elapsed() < REPORT_TIMEOUT => report.clone(),
            _ => ShieldReport::new(),
        }
    }

    /// Notes that a dial to `address` is slow or has failed. If this node cannot reach a guarded pod, the rules are
    /// lifted, because another path may work.
    pub(super) fn doubt(&self, address: SocketAddr) {
        let is_reported = lock(&self.report).as_ref().is_some_and(|(report, _)| report.contains_key(&address));
        if is_reported && lock(&self.doubted).insert(address) {
            self.orders_changed.notify_one();
        }
    }

    /// When the rules are next renewed, or sooner if an order lapses.
    fn next_round(&self) -> Instant {
        let renewal = Instant::now() + SHIELD_INTERVAL;
        lock(&self.orders).values().map(|(_, received_at)| *received_at + SHIELD_TIMEOUT).fold(renewal, Instant::min)
    }

    fn current_orders(&self) -> Vec<ShieldOrder> {
        let mut orders = lock(&self.orders);
        orders.retain(|_, (_, received_at)| received_at.elapsed() < SHIELD_TIMEOUT);
        orders.values().map(|(order, _)| order.clone()).collect()
    }
}

impl OrderSlot<'_> {
    /// Renews, replaces or withdraws the tunnel's order.
    pub(super) fn set(&self, order: Option<ShieldOrder>) {
        let mut orders = lock(&self.shield.orders);
        if orders.get(&self.id).map(|(previous, _)| previous) != order.as_ref() {
            self.shield.orders_changed.notify_one();
        }
        match order {
            Some(order) => orders.insert(self.id, (order, Instant::now())),
            None => orders.remove(&self.id),
        };
    }
}

impl Drop for OrderSlot<'_> {
    fn drop(&mut self) {
        self.set(None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_order_lapses_unless_it_is_renewed() {
        let shield = Shield::default();
        let slot = shield.order_slot();
        for _ in 0..10 {
            slot.set(Some(ShieldOrder::default()));
            tokio::time::advance(SHIELD_INTERVAL).await;
            assert_eq!(shield.current_orders().len(), 1);
        }
        tokio::time::advance(SHIELD_TIMEOUT).await;
        assert_eq!(shield.current_orders(), []);
    }

    #[test]
    fn an_order_ends_with_its_tunnel() {
        let shield = Shield::default();
        shield.order_slot().set(Some(ShieldOrder::default()));
        assert_eq!(shield.current_orders(), []);
    }
}
