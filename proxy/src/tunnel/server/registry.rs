//! The tunnels that take new connections.

use std::cell::OnceCell;
use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use hookway_base::lock;
use hookway_certs::CertState;
use hookway_certs::rotation::Progress;
use hookway_cluster::{Key, Snapshot};
use metrics::gauge;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::Instant;

use super::handle::TunnelHandle;
use crate::gateway::attempts::Agents;

#[derive(Default)]
pub(crate) struct TunnelRegistry {
    /// The newest last.
    by_node: Mutex<BTreeMap<Key, Vec<Arc<TunnelHandle>>>>,
    /// When each node's agent last said that it was stopping, which may be for a restart.
    leaving: Mutex<HashMap<Key, Instant>>,
    listening_since: OnceLock<Instant>,
    announce: watch::Sender<()>,
}

/// Takes its link out of use on drop. It removes only that one, so a node's newer tunnel is never affected.
pub(super) struct RegistryEntry {
    links: Arc<TunnelRegistry>,
    pub(super) link: Arc<TunnelHandle>,
}

/// The agents as a new connection sees them.
pub(crate) struct AgentView<'a> {
    pub(crate) links: &'a TunnelRegistry,
    pub(crate) snapshot: &'a Snapshot,
    /// Where there is a direct path to fall back on, only one node's agent is waited for: the first that is missed.
    pub(crate) only_awaited: Option<OnceCell<Key>>,
}

impl TunnelRegistry {
    pub(crate) fn on(&self, node: &Key, rank: usize) -> Option<Arc<TunnelHandle>> {
        lock(&self.by_node).get(node)?.iter().nth_back(rank).cloned()
    }

    /// The newest tunnel of `node`, once it has one.
    pub(crate) async fn awaited(&self, node: &Key) -> Arc<TunnelHandle> {
        let mut changes = self.changes();
        loop {
            if let Some(link) = self.on(node, 0) {
                return link;
            }
            let _ = changes.changed().await;
        }
    }

    pub(crate) fn any_besides(&self, excluded: Option<&Key>) -> Option<Arc<TunnelHandle>> {
        let by_node = lock(&self.by_node);
        let start = fastrand::usize(..by_node.len().max(1));
        by_node.iter().skip(start).chain(by_node.iter()).find(|(node, _)| Some(*node) != excluded)?.1.last().cloned()
    }

    pub(crate) fn status(&self, snapshot: &Snapshot) -> Value {
        let by_node = lock(&self.by_node).clone();
        let mut missing = self.nodes_without_agent(snapshot);
        missing.sort();
        json!({"agents": Vec::from_iter(by_node.values().flatten().map(|link| link.status())), "nodesWithoutAgent": missing})
    }

    /// For `/status`: the targets that have their share of some tunnel's streams.
    pub(crate) fn at_limit(&self) -> Vec<Value> {
        let links: Vec<_> = lock(&self.by_node).values().flatten().cloned().collect();
        links.iter().flat_map(|link| link.at_limit()).collect()
    }

    pub(crate) fn nodes_without_agent<'a>(&self, snapshot: &'a Snapshot) -> Vec<&'a Key> {
        let by_node = lock(&self.by_node);
        snapshot.node_names().filter(|name| !by_node.contains_key(*name)).collect()
    }

    pub(super) fn start_listening(&self) {
        self.listening_since.get_or_init(Instant::now);
        gauge!(NODES).set(0);
    }

    /// Whether agents that were connected before a restart may still be on their way back.
    pub(super) fn has_just_started(&self) -> bool {
        self.listening_since.get().is_some_and(|since| since.elapsed() < RETURN_TIME)
    }

    pub(super) fn expect_back(&self, node: &Key) {
        let mut leaving = lock(&self.leaving);
        leaving.retain(|_, since| since.elapsed() < RESTART_TIME);
        leaving.insert(node.clone(), Instant::now());
    }

    /// Whether `node` has a tunnel from an agent that is not stopping.
    pub(super) fn has_lasting_agent(&self, node: &Key) -> bool {
        lock(&self.by_node).get(node).is_some_and(|links| links.iter().any(|link| !link.is_stopping.load(Relaxed)))
    }

    fn is_restarting(&self, node: &Key) -> bool {
        lock(&self.leaving).get(node).is_some_and(|since| since.elapsed() < RESTART_TIME)
    }

    pub(super) fn is_empty(&self) -> bool {
        lock(&self.by_node).is_empty()
    }

    pub(super) fn changes(&self) -> watch::Receiver<()> {
        self.announce.subscribe()
    }

    /// What holds for this gateway and all of its agents.
    pub(super) fn progress(&self, state: &CertState) -> Progress {
        let mut all = Progress { trusts: state.trust.fingerprints(), signs: Some(state.root.fingerprint.clone()) };
        for link in lock(&self.by_node).values().flatten() {
            let one = lock(&link.progress);
            all.trusts.retain(|root| one.trusts.contains(root));
            all.signs.take_if(|root| one.signs.as_ref() != Some(root));
        }
        all
    }

    pub(super) fn list(self: &Arc<Self>, link: Arc<TunnelHandle>) -> RegistryEntry {
        self.edit(&link.node, |links| links.push(link.clone()));
        RegistryEntry { links: self.clone(), link }
    }

    fn edit(&self, node: &Key, edit: impl FnOnce(&mut Vec<Arc<TunnelHandle>>)) {
        let mut by_node = lock(&self.by_node);
        edit(by_node.entry(node.clone()).or_default());
        if by_node[node].is_empty() {
            by_node.remove(node);
        }
        gauge!(NODES).set(by_node.len() as f64);
        self.announce.send_replace(());
    }
}

impl Agents for AgentView<'_> {
    fn on(&self, node: &Key) -> usize {
        let connected = lock(&self.links.by_node).get(node).map_or(0, Vec::len);
        let is_expected = connected == 0
            && (self.links.has_just_started() || self.links.is_restarting(node))
            && self.snapshot.node(node.as_str()).is_some()
            && self.only_awaited.as_ref().is_none_or(|only| only.get_or_init(|| node.clone()) == node);
        connected + usize::from(is_expected)
    }

    fn any_besides(&self, node: Option<&Key>) -> bool {
        lock(&self.links.by_node).keys().any(|other| Some(other) != node)
    }
}

impl Drop for RegistryEntry {
    fn drop(&mut self) {
        self.links.edit(&self.link.node, |links| links.retain(|other| !Arc::ptr_eq(other, &self.link)));
    }
}

const NODES: &str = "hookway_tunnel_nodes";
const RETURN_TIME: Duration = Duration::from_secs(10);
const RESTART_TIME: Duration = Duration::from_secs(5);
