//! Planning the attempts of one dial: which endpoint to try by which path, and in what order.

use std::cell::OnceCell;
use std::fmt;
use std::net::SocketAddr;

use hookway_cluster::status::PathKind;
use hookway_cluster::{Key, PodId, Snapshot};

use super::options::RouteMode;
use super::route::RouteEndpoint;
use crate::io::deny_list::DenyList;
use crate::tunnel::server::TunnelRegistry;

/// Lists the attempts for `endpoints`, in the order in which to start them.
///
/// Every endpoint's best path comes before any endpoint's second path, so that one dead node costs one slow attempt.
///
/// An error says why no endpoint may be dialled. An empty list means that some may, but only by agents that are absent.
pub(super) fn plan(
    endpoints: &[RouteEndpoint],
    is_kubelet: bool,
    mode: RouteMode,
    deny_list: &DenyList,
    agents: &impl AvailableAgents,
) -> Result<Vec<Attempt>, String> {
    // Each attempt, with its position among the attempts for its own endpoint.
    let mut attempts = Vec::new();
    let mut first_denial = None;
    let mut is_any_allowed = false;
    for endpoint in endpoints {
        let is_allowed = match deny_list.check(endpoint.address, endpoint.pod.is_some()) {
            Ok(()) => true,
            Err(denial) => {
                first_denial.get_or_insert(denial);
                false
            }
        };
        // To an agent, loopback is its own host. It may reach its kubelet there, and nothing else.
        let is_allowed_for_agents = if endpoint.address.ip().is_loopback() { is_kubelet } else { is_allowed };
        let may_use_agents = is_allowed_for_agents && mode != RouteMode::Direct;
        is_any_allowed |= is_allowed || may_use_agents;

        let mut position = 0_usize;
        let mut add = |path| {
            attempts.push((position, Attempt { address: endpoint.address, pod: endpoint.pod, path }));
            position += 1;
        };
        let tunnel_count = endpoint.node.as_ref().map_or(0, |node| agents.count_on(node));
        if may_use_agents && let Some(node) = &endpoint.node {
            for rank in 0..tunnel_count.min(MAX_TUNNELS_TRIED) {
                add(DialPath::Agent { node: node.clone(), rank });
            }
        }
        // Another node's agent could pose as the kubelet, whose certificate the API server seldom checks.
        if may_use_agents && !is_kubelet && agents.has_any_except(endpoint.node.as_ref()) {
            add(DialPath::OtherAgent { except: endpoint.node.clone() });
        }
        if is_allowed && mode != RouteMode::Tunnel {
            add(DialPath::Direct);
        }
    }
    if !is_any_allowed {
        return Err(first_denial.unwrap_or_else(|| "it has no address".into()));
    }
    attempts.sort_by_key(|(position, _)| *position);
    Ok(attempts.into_iter().map(|(_, attempt)| attempt).collect())
}

/// One try to connect: an endpoint, and a path to it.
#[derive(Debug, PartialEq)]
pub(super) struct Attempt {
    pub(super) address: SocketAddr,
    /// The pod that has the address, if the address is an endpoint of a Service.
    pub(super) pod: Option<PodId>,
    pub(super) path: DialPath,
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.path {
            DialPath::Agent { node, .. } => write!(f, "{} by the agent on {node}", self.address),
            DialPath::OtherAgent { .. } => write!(f, "{} by another agent", self.address),
            DialPath::Direct => self.address.fmt(f),
        }
    }
}

/// Who dials the endpoint.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum DialPath {
    /// The agent on the endpoint's node. Rank 0 is the node's newest tunnel. During a rollout there is an older one.
    Agent { node: Key, rank: usize },
    /// The agent on any node except the endpoint's own.
    OtherAgent { except: Option<Key> },
    /// The gateway itself.
    Direct,
}

impl DialPath {
    /// The path without its details, for metrics, `/status` and the access log.
    pub(super) fn kind(&self) -> PathKind {
        match self {
            Self::Agent { .. } => PathKind::Agent,
            Self::OtherAgent { .. } => PathKind::OtherAgent,
            Self::Direct => PathKind::Direct,
        }
    }
}

/// What [`plan`] needs to know about the agents.
pub(super) trait AvailableAgents {
    /// How many tunnels `node` has, counting one that is expected shortly.
    fn count_on(&self, node: &Key) -> usize;

    /// Whether any node other than `node` has a tunnel.
    fn has_any_except(&self, node: Option<&Key>) -> bool;
}

/// The agents that one dial can count on: those that are connected, and those that are expected to reconnect.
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

/// How many of one node's tunnels a dial tries: the newest and, for the sake of a rollout, the one before it.
const MAX_TUNNELS_TRIED: usize = 2;

#[cfg(test)]
mod tests {
    use super::RouteMode::{Auto, Direct, Tunnel};
    use super::*;

    /// The nodes that have an agent.
    impl AvailableAgents for &[&str] {
        fn count_on(&self, node: &Key) -> usize {
            self.iter().filter(|name| **name == node.as_str()).count()
        }

        fn has_any_except(&self, node: Option<&Key>) -> bool {
            self.iter().any(|name| node.is_none_or(|node| node.as_str() != *name))
        }
    }

    /// Describes the plan for endpoints that are each given as an IP address and a node.
    fn planned(endpoints: &[(&str, &str)], is_kubelet: bool, mode: RouteMode, agents: &[&str]) -> String {
        let endpoints: Vec<_> = endpoints
            .iter()
            .map(|(ip, node)| RouteEndpoint::new(format!("{ip}:1").parse().unwrap(), Some(Key::global(node))))
            .collect();
        let describe = |attempt: &Attempt| format!("{} {}", attempt.address.ip(), attempt.path.kind().as_str());
        match plan(&endpoints, is_kubelet, mode, &DenyList::default(), &agents) {
            Ok(attempts) => attempts.iter().map(describe).collect::<Vec<_>>().join(", "),
            Err(reason) => reason,
        }
    }

    #[test]
    fn pods_are_reached_by_their_own_agent_then_another_then_directly() {
        let pods = [("10.0.1.1", "a"), ("10.0.2.1", "b")];
        assert_eq!(
            planned(&pods, false, Auto, &["a", "b"]),
            "10.0.1.1 agent, 10.0.2.1 agent, 10.0.1.1 other-agent, 10.0.2.1 other-agent, \
             10.0.1.1 direct, 10.0.2.1 direct"
        );
        assert_eq!(planned(&pods, false, Tunnel, &["a"]), "10.0.1.1 agent, 10.0.2.1 other-agent");
        assert_eq!(planned(&pods, false, Tunnel, &[]), "");
        assert_eq!(planned(&pods[..1], false, Direct, &["a"]), "10.0.1.1 direct");
    }

    #[test]
    fn a_kubelet_is_reached_by_its_own_agent_alone_and_loopback_is_only_for_that() {
        let kubelet = [("10.0.0.1", "a"), ("127.0.0.1", "a")];
        assert_eq!(planned(&kubelet, true, Auto, &["a", "b"]), "10.0.0.1 agent, 127.0.0.1 agent, 10.0.0.1 direct");
        assert_eq!(planned(&kubelet, true, Tunnel, &["b"]), "");
        assert_eq!(planned(&kubelet[1..], false, Auto, &["a"]), "127.0.0.1:1 is a loopback address");
        assert_eq!(planned(&[("169.254.1.1", "a")], true, Auto, &["a"]), "169.254.1.1:1 is a link-local address");
    }
}
