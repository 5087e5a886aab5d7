//! The ways to a target, in the order to try them.

use std::fmt;
use std::net::SocketAddr;

use hookway_cluster::{Key, PodId};

use crate::gateway::route::RouteEndpoint;
use crate::io::deny_list::DenyList;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RouteMode {
    /// The agent on the target's node, else another agent, else a direct dial.
    Auto,
    Tunnel,
    Direct,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Attempt {
    pub(crate) address: SocketAddr,
    pub(crate) pod: Option<PodId>,
    pub(crate) path: DialPath,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum DialPath {
    /// Rank 0 is the node's newest agent. During a rollout there is an older one.
    Agent {
        node: Key,
        rank: usize,
    },
    OtherAgent {
        not_on: Option<Key>,
    },
    Direct,
}

/// The way that a connection took.
#[derive(Clone)]
pub(crate) struct UpstreamInfo {
    pub(crate) address: SocketAddr,
    /// A [`DialPath::name`].
    pub(crate) path: &'static str,
    /// Where the agent is, if there was one.
    pub(crate) node: Option<Key>,
}

/// Which agents there are.
pub(crate) trait Agents {
    /// How many tunnels `node` has, counting one that is expected shortly.
    fn on(&self, node: &Key) -> usize;

    fn any_besides(&self, node: Option<&Key>) -> bool;
}

/// Each candidate's best path comes before any candidate's second, so that one dead node costs one slow dial.
///
/// An error says why no candidate may be dialled. An empty list means that they may, but by agents that are absent.
pub(crate) fn ways(
    candidates: &[RouteEndpoint],
    is_kubelet: bool,
    mode: RouteMode,
    guard: &DenyList,
    agents: &impl Agents,
) -> Result<Vec<Attempt>, String> {
    let (mut ranked, mut forbidden, mut any_allowed) = (Vec::new(), None, false);
    for &RouteEndpoint { address, ref node, pod } in candidates {
        let objection = guard.check(address, pod.is_some()).err();
        let allowed = objection.is_none();
        forbidden = forbidden.or(objection);
        // Loopback means the agent's own host, where it reaches its kubelet and nothing else.
        let agent_may = mode != RouteMode::Direct && if address.ip().is_loopback() { is_kubelet } else { allowed };
        let own = node
            .iter()
            .flat_map(|node| (0..agents.on(node).min(2)).map(|rank| DialPath::Agent { node: node.clone(), rank }));
        // Another node's agent could pose as the kubelet, whose certificate the API server seldom checks.
        let other =
            (!is_kubelet && agents.any_besides(node.as_ref())).then(|| DialPath::OtherAgent { not_on: node.clone() });
        let direct = (allowed && mode != RouteMode::Tunnel).then_some(DialPath::Direct);
        let paths = own.chain(other).filter(|_| agent_may).chain(direct);
        ranked.extend(paths.enumerate().map(|(rank, path)| (rank, Attempt { address, pod, path })));
        any_allowed |= allowed || agent_may;
    }
    if !any_allowed {
        return Err(forbidden.unwrap_or_else(|| "it has no address".into()));
    }
    ranked.sort_by_key(|(rank, _)| *rank);
    Ok(ranked.into_iter().map(|(_, way)| way).collect())
}

impl DialPath {
    pub(crate) const NAMES: [&str; 3] = ["agent", "other-agent", "direct"];

    /// For metrics, `/status` and the access log.
    pub(crate) fn name(&self) -> &'static str {
        Self::NAMES[self.index()]
    }

    /// Its place in [`Self::NAMES`].
    pub(crate) fn index(&self) -> usize {
        match self {
            Self::Agent { .. } => 0,
            Self::OtherAgent { .. } => 1,
            Self::Direct => 2,
        }
    }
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

#[cfg(test)]
mod tests {
    use super::RouteMode::{Auto, Direct, Tunnel};
    use super::*;

    impl Agents for &[&str] {
        fn on(&self, node: &Key) -> usize {
            self.iter().filter(|name| **name == node.as_str()).count()
        }

        fn any_besides(&self, node: Option<&Key>) -> bool {
            self.iter().any(|name| node.is_none_or(|node| node.as_str() != *name))
        }
    }

    fn plan(targets: &[(&str, &str)], is_kubelet: bool, mode: RouteMode, agents: &[&str]) -> String {
        let at =
            |(ip, node): &(&str, &str)| RouteEndpoint::at(format!("{ip}:1").parse().unwrap(), Some(Key::global(node)));
        match ways(&targets.iter().map(at).collect::<Vec<_>>(), is_kubelet, mode, &DenyList::default(), &agents) {
            Ok(ways) => {
                Vec::from_iter(ways.iter().map(|way| format!("{} {}", way.address.ip(), way.path.name()))).join(", ")
            }
            Err(why) => why,
        }
    }

    #[test]
    fn pods_are_reached_by_their_own_agent_then_another_then_directly() {
        let pods = [("10.0.1.1", "a"), ("10.0.2.1", "b")];
        assert_eq!(
            plan(&pods, false, Auto, &["a", "b"]),
            "10.0.1.1 agent, 10.0.2.1 agent, 10.0.1.1 other-agent, 10.0.2.1 other-agent, 10.0.1.1 direct, 10.0.2.1 direct"
        );
        assert_eq!(plan(&pods, false, Tunnel, &["a"]), "10.0.1.1 agent, 10.0.2.1 other-agent");
        assert_eq!(plan(&pods, false, Tunnel, &[]), "");
        assert_eq!(plan(&pods[..1], false, Direct, &["a"]), "10.0.1.1 direct");
    }

    #[test]
    fn a_kubelet_is_reached_by_its_own_agent_alone_and_loopback_is_only_for_that() {
        let kubelet = [("10.0.0.1", "a"), ("127.0.0.1", "a")];
        assert_eq!(plan(&kubelet, true, Auto, &["a", "b"]), "10.0.0.1 agent, 127.0.0.1 agent, 10.0.0.1 direct");
        assert_eq!(plan(&kubelet, true, Tunnel, &["b"]), "");
        assert_eq!(plan(&kubelet[1..], false, Auto, &["a"]), "127.0.0.1:1 is a loopback address");
        assert_eq!(plan(&[("169.254.1.1", "a")], true, Auto, &["a"]), "169.254.1.1:1 is a link-local address");
    }
}
