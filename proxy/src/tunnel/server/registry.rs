//! The tunnels that take new connections, by node.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use hookway_base::lock;
use hookway_certs::CertState;
use hookway_certs::rotation::RotationProgress;
use hookway_cluster::roster::{AgentFacts, Roster};
use hookway_cluster::status::{ConnectedAgent, LimitStatus};
use hookway_cluster::{Key, Snapshot};
use metrics::gauge;
use tokio::sync::watch;
use tokio::time::Instant;

use super::handle::TunnelHandle;
use crate::tunnel::shield::ShieldOrder;

/// The tunnels that take new connections. Sessions add and remove them, and dials look them up.
#[derive(Default)]
pub(crate) struct TunnelRegistry {
    /// Each node's tunnels, with the newest last. A node without a tunnel has no entry.
    by_node: Mutex<BTreeMap<Key, Vec<Arc<TunnelHandle>>>>,
    /// When each node's agent last withdrew a tunnel, which it also does before a restart.
    withdrawn_at: Mutex<HashMap<Key, Instant>>,
    listening_since: OnceLock<Instant>,
    changes: watch::Sender<()>,
    /// What the agent on each node should guard.
    shield_orders: Mutex<BTreeMap<Key, ShieldOrder>>,
}

impl TunnelRegistry {
    /// Returns a tunnel of `node`. Rank 0 is the newest, rank 1 the one before it, and so on.
    pub(crate) fn get(&self, node: &Key, rank: usize) -> Option<Arc<TunnelHandle>> {
        lock(&self.by_node).get(node)?.iter().nth_back(rank).cloned()
    }

    /// Returns every tunnel of `node`, with the newest last.
    pub(crate) fn of_node(&self, node: &Key) -> Vec<Arc<TunnelHandle>> {
        lock(&self.by_node).get(node).cloned().unwrap_or_default()
    }

    /// Replaces the orders for the shield, and sends a probe to each agent that has one or has just lost one.
    pub(crate) fn send_shield_orders(&self, orders: BTreeMap<Key, ShieldOrder>) {
        let mut nodes: Vec<_> = orders.keys().cloned().collect();
        let previous = std::mem::replace(&mut *lock(&self.shield_orders), orders);
        nodes.extend(previous.into_keys());
        nodes.sort();
        nodes.dedup();
        for tunnel in nodes.iter().flat_map(|node| self.of_node(node)) {
            tunnel.probe_request.notify_one();
        }
    }

    pub(super) fn shield_order(&self, node: &Key) -> Option<ShieldOrder> {
        lock(&self.shield_orders).get(node).cloned()
    }

    /// Waits until `node` has a tunnel, and returns its newest.
    pub(crate) async fn wait_for(&self, node: &Key) -> Arc<TunnelHandle> {
        let mut changes = self.changes();
        loop {
            if let Some(tunnel) = self.get(node, 0) {
                return tunnel;
            }
            let _ = changes.changed().await;
        }
    }

    /// Returns the newest tunnel of a random node other than `excluded`.
    pub(crate) fn pick_any_except(&self, excluded: Option<&Key>) -> Option<Arc<TunnelHandle>> {
        let by_node = lock(&self.by_node);
        let start = fastrand::usize(..by_node.len().max(1));
        let mut from_start = by_node.iter().skip(start).chain(by_node.iter());
        let (_, tunnels) = from_start.find(|(node, _)| Some(*node) != excluded)?;
        tunnels.last().cloned()
    }

    /// Whether any node other than `excluded` has a tunnel.
    pub(crate) fn has_any_except(&self, excluded: Option<&Key>) -> bool {
        lock(&self.by_node).keys().any(|node| Some(node) != excluded)
    }

    pub(crate) fn count_on(&self, node: &Key) -> usize {
        lock(&self.by_node).get(node).map_or(0, Vec::len)
    }

    /// Whether the agent on `node` is likely to connect shortly, because it or this gateway has just restarted.
    pub(crate) fn expects_agent_on(&self, node: &Key) -> bool {
        self.has_just_started()
            || lock(&self.withdrawn_at).get(node).is_some_and(|at| at.elapsed() < AGENT_RESTART_PERIOD)
    }

    /// Lists the Nodes of `snapshot` that have no tunnel.
    pub(crate) fn nodes_without_agent<'a>(&self, snapshot: &'a Snapshot) -> Vec<&'a Key> {
        let by_node = lock(&self.by_node);
        snapshot.node_names().filter(|name| !by_node.contains_key(*name)).collect()
    }

    pub(crate) fn status(&self) -> Vec<ConnectedAgent> {
        self.all().iter().map(|tunnel| tunnel.status()).collect()
    }

    /// Lists the endpoints that would be refused another stream of some tunnel, for `/status`.
    pub(crate) fn at_limit(&self) -> Vec<LimitStatus> {
        self.all().iter().flat_map(|tunnel| tunnel.at_limit()).collect()
    }

    /// Puts a tunnel into use until the returned entry is dropped.
    pub(super) fn register(self: &Arc<Self>, tunnel: Arc<TunnelHandle>) -> RegistryEntry {
        self.edit(&tunnel.node, |tunnels| tunnels.push(tunnel.clone()));
        RegistryEntry { registry: self.clone(), tunnel }
    }

    /// Records that the listener has started, so that agents can now connect.
    pub(super) fn mark_listening(&self) {
        self.listening_since.get_or_init(Instant::now);
        gauge!(NODES_GAUGE).set(0);
    }

    /// Whether the agents that were connected before this gateway restarted may still be reconnecting.
    pub(super) fn has_just_started(&self) -> bool {
        self.listening_since.get().is_some_and(|since| since.elapsed() < RECONNECT_PERIOD)
    }

    /// Records that the agent on `node` has withdrawn a tunnel, so that dials wait a little for its next one.
    pub(super) fn expect_reconnect(&self, node: &Key) {
        let mut withdrawn_at = lock(&self.withdrawn_at);
        withdrawn_at.retain(|_, at| at.elapsed() < AGENT_RESTART_PERIOD);
        withdrawn_at.insert(node.clone(), Instant::now());
    }

    /// Whether `node` has a tunnel from an agent that is not stopping.
    pub(super) fn has_running_agent(&self, node: &Key) -> bool {
        lock(&self.by_node).get(node).is_some_and(|tunnels| tunnels.iter().any(|tunnel| !tunnel.is_stopping()))
    }

    pub(super) fn is_empty(&self) -> bool {
        lock(&self.by_node).is_empty()
    }

    /// Returns a channel that is notified whenever a tunnel is added or removed.
    pub(crate) fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Returns the stage of a CA rotation that this gateway and all of its agents have reached.
    pub(super) fn rotation_progress(&self, certs: &CertState) -> RotationProgress {
        let mut common =
            RotationProgress { trusts: certs.trust.fingerprints(), signs: Some(certs.root.fingerprint.clone()) };
        for tunnel in lock(&self.by_node).values().flatten() {
            let agent = lock(&tunnel.progress);
            common.trusts.retain(|root| agent.trusts.contains(root));
            if agent.signs != common.signs {
                common.signs = None;
            }
        }
        common
    }

    /// Lists the agents, each as its newest tunnel shows it. It is `None` if there are too many.
    pub(super) fn roster(&self, certs: &CertState) -> Option<Roster> {
        let roots = certs.trust.fingerprints();
        let facts = |tunnel: &TunnelHandle| {
            let agent = lock(&tunnel.progress);
            let is_up_to_date = roots.is_subset(&agent.trusts) && agent.signs.as_ref() == Some(&certs.root.fingerprint);
            AgentFacts { version: tunnel.version.clone(), behind_rotation: !is_up_to_date }
        };
        Roster::of(self.all().iter().map(|tunnel| (tunnel.node.as_str(), facts(tunnel))))
    }

    /// Copies the handles out, so that `/status` is not built under the lock that dials need.
    fn all(&self) -> Vec<Arc<TunnelHandle>> {
        lock(&self.by_node).values().flatten().cloned().collect()
    }

    fn edit(&self, node: &Key, edit: impl FnOnce(&mut Vec<Arc<TunnelHandle>>)) {
        let mut by_node = lock(&self.by_node);
        edit(by_node.entry(node.clone()).or_default());
        if by_node[node].is_empty() {
            by_node.remove(node);
        }
        gauge!(NODES_GAUGE).set(by_node.len() as f64);
        self.changes.send_replace(());
    }
}

/// Keeps a tunnel in the registry. Dropping it removes only that tunnel, so a node's newer one is never affected.
pub(super) struct RegistryEntry {
    registry: Arc<TunnelRegistry>,
    pub(super) tunnel: Arc<TunnelHandle>,
}

impl Drop for RegistryEntry {
    fn drop(&mut self) {
        self.registry.edit(&self.tunnel.node, |tunnels| tunnels.retain(|other| !Arc::ptr_eq(other, &self.tunnel)));
    }
}

const NODES_GAUGE: &str = "hookway_tunnel_nodes";
/// How long after the gateway's start its agents are expected to reconnect.
const RECONNECT_PERIOD: Duration = Duration::from_secs(10);
/// How long after an agent has withdrawn its tunnel it is expected to be back.
const AGENT_RESTART_PERIOD: Duration = Duration::from_secs(5);
