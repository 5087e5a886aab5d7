//! The agents that one dial can count on: those that are connected, and those that are expected to reconnect.

use std::cell::OnceCell;

use hookway_cluster::{Key, Snapshot};

use super::attempts::AvailableAgents;
use super::options::RouteMode;
use crate::tunnel::server::TunnelRegistry;

/// The tunnel registry as one dial sees it.
pub(super) struct AgentView<'a> {
    tunnels: &'a TunnelRegistry,
    snapshot: &'a Snapshot,
    mode: RouteMode,
    /// The first node whose agent was found to be absent but expected.
    first_awaited: OnceCell<Key>,
}

impl<'a> AgentView<'a> {
    pub(super) fn new(tunnels: &'a TunnelRegistry, snapshot: &'a Snapshot, mode: RouteMode) -> Self {
        Self { tunnels, snapshot, mode, first_awaited: OnceCell::new() }
    }

    /// Whether the dial should wait for the agent on `node`, which has no tunnel now.
    fn should_wait_for(&self, node: &Key) -> bool {
        if !self.tunnels.expects_agent_on(node) || self.snapshot.node(node.as_str()).is_none() {
            return false;
        }
        // Where there is a direct path to fall back on, a dial waits for only one node's agent.
        self.mode != RouteMode::Auto || self.first_awaited.get_or_init(|| node.clone()) == node
    }
}

impl AvailableAgents for AgentView<'_> {
    fn count_on(&self, node: &Key) -> usize {
        match self.tunnels.count_on(node) {
            0 if self.should_wait_for(node) => 1,
            connected => connected,
        }
    }

    fn has_any_except(&self, node: Option<&Key>) -> bool {
        self.tunnels.has_any_except(node)
    }
}
