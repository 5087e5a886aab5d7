//! From a destination to a backend that has answered: finding the target, and racing the ways to it.

use std::io;
use std::net::SocketAddr;
use std::sync::OnceLock;
use std::time::Duration;

use hookway_base::race::race;
use hookway_cluster::{Key, PodId};
use tokio::time::{Instant, timeout, timeout_at};

use super::{DialPurpose, Gateway, GatewayOptions, ListenerKind, UpstreamStream};
use crate::gateway::attempts::{self, Attempt, DialPath, RouteMode, UpstreamInfo};
use crate::gateway::refusal::{Refusal, ResolvedDestination};
use crate::gateway::route::{Route, RouteEndpoint, RouteEndpoints, route};
use crate::io::destination::Destination;
use crate::io::dial;
use crate::io::limiter::{FairPermit, LimitKey, LimitKind};
use crate::io::stream::TcpConnection;
use crate::tunnel::server::{AgentView, StreamRequest};

/// The outcome of a dial.
pub(crate) struct Upstream {
    pub(crate) backend: UpstreamStream,
    pub(crate) taken: UpstreamInfo,
    pub(super) subject: ResolvedDestination,
    pub(super) path: DialPath,
    pub(super) pod: Option<PodId>,
    /// The connection's part of its target's share.
    pub(super) permit: FairPermit,
}

/// What all the attempts of one dial have in common.
struct Dial {
    target: Key,
    purpose: DialPurpose,
    deadline: Instant,
}

impl Gateway {
    /// Finds the target and dials it. It counts and reports nothing.
    pub(crate) async fn dial(&self, purpose: DialPurpose, destination: &Destination) -> Result<Upstream, Refusal> {
        let deadline = Instant::now() + dial::DEADLINE;
        let GatewayOptions { cluster, domain, guard, .. } = &self.options;
        let Route { subject, target } = route(&cluster.load(), domain, destination, &mut fastrand::Rng::new())?;
        let dial = Dial { target: subject.owner(), purpose, deadline };
        let permit = self.connections.try_acquire(dial.holder(None)).map_err(|reached| Refusal::Overloaded {
            subject: subject.clone(),
            limit: reached.limit,
            why: reached.to_string(),
        })?;

        let forbidden = |why| Refusal::Forbidden { subject: subject.clone(), why };
        let candidates = match target {
            RouteEndpoints::Addresses(candidates) => candidates,
            RouteEndpoints::Named(name) => resolve(&subject, &name, deadline).await?,
            RouteEndpoints::PerhapsPod(address) => {
                guard.check(address, false).map_err(forbidden)?;
                vec![self.find_pod(address, &dial).await?]
            }
        };
        let is_kubelet = matches!(subject, ResolvedDestination::Kubelet(_));
        let ways = {
            let only_awaited = (self.options.route == RouteMode::Auto).then(Default::default);
            let agents = AgentView { links: &self.links, snapshot: &cluster.load(), only_awaited };
            attempts::ways(&candidates, is_kubelet, self.options.route, guard, &agents).map_err(forbidden)?
        };
        if ways.is_empty() {
            let place = if is_kubelet { " on that node" } else { "" };
            return Err(Refusal::NoAgent { subject, place: place.into() });
        }

        let limit_reached = OnceLock::new();
        let attempt = async |index: usize| {
            let result = self.attempt(&ways[index], &dial).await;
            if let Some(limit) = result.as_ref().err().and_then(LimitKind::behind) {
                limit_reached.get_or_init(|| limit);
            }
            result
        };
        match race(&ways, deadline, attempt).await {
            Ok((index, (backend, node))) => {
                let Attempt { address, pod, path } = &ways[index];
                let taken = UpstreamInfo { address: *address, path: path.name(), node };
                Ok(Upstream { backend, taken, subject, path: path.clone(), pod: *pod, permit })
            }
            Err(attempts) => Err(Refusal::after_attempts(subject, attempts, limit_reached.get().copied())),
        }
    }

    /// With the backend comes the node of the agent that dialled it.
    async fn attempt(
        &self,
        Attempt { address, path, .. }: &Attempt,
        dial: &Dial,
    ) -> io::Result<(UpstreamStream, Option<Key>)> {
        let link = match path {
            DialPath::Direct => {
                // A dial to endpoints that are silent has a socket open to each of them.
                let _socket = self.connections.try_acquire(dial.holder(None)).map_err(io::Error::other)?;
                return Ok((
                    UpstreamStream::Direct(TcpConnection::new(dial::connect(*address, self.options.mark).await?)?),
                    None,
                ));
            }
            DialPath::Agent { node, rank: 0 } => timeout(AGENT_PATIENCE, self.links.awaited(node)).await.ok(),
            DialPath::Agent { node, rank } => self.links.on(node, *rank),
            DialPath::OtherAgent { not_on } => self.links.any_besides(not_on.as_ref()),
        };
        let link = link.ok_or_else(|| io::Error::other("it is not connected"))?;
        let node = link.node.clone();
        let request = StreamRequest {
            address: *address,
            holder: dial.holder(Some(*address)),
            is_check: dial.purpose == DialPurpose::Check,
            wait_until: dial.deadline - dial::LIMIT_MARGIN,
        };
        match link.open(request, &self.options.budget).await {
            Ok((stream, place)) => Ok((UpstreamStream::Tunnel { stream: Box::new(stream), place }, Some(node))),
            Err(error) if matches!(path, DialPath::OtherAgent { .. }) && LimitKind::behind(&error).is_none() => {
                Err(io::Error::other(format!("{error}, on {node}")))
            }
            Err(error) => Err(error),
        }
    }

    async fn find_pod(&self, address: SocketAddr, dial: &Dial) -> Result<RouteEndpoint, Refusal> {
        let destination = Destination::from(address);
        // Any local user can reach the capture port, so that entrance must not cause API calls.
        let Some(pods) = self.pods.clone().filter(|_| dial.purpose != DialPurpose::Client(ListenerKind::Capture))
        else {
            return Err(Refusal::NotATarget(destination));
        };
        let deadline = dial.deadline;
        let lookup = self.background.spawn(async move { timeout_at(deadline, pods.find(address)).await });
        match lookup.await {
            Ok(Ok(Ok(found))) => found.ok_or(Refusal::NotATarget(destination)),
            Ok(Ok(Err(why))) => Err(Refusal::LookupFailed { destination, why }),
            Ok(Err(_)) | Err(_) => {
                Err(Refusal::LookupFailed { destination, why: "the API server did not answer in time".into() })
            }
        }
    }
}

impl Dial {
    fn holder(&self, endpoint: Option<SocketAddr>) -> LimitKey {
        LimitKey { target: self.target.clone(), endpoint }
    }
}

async fn resolve(subject: &ResolvedDestination, name: &str, deadline: Instant) -> Result<Vec<RouteEndpoint>, Refusal> {
    match dial::resolve(name, deadline).await {
        Ok(addresses) => Ok(addresses.into_iter().map(|address| RouteEndpoint::at(address, None)).collect()),
        Err(error) => {
            Err(Refusal::after_attempts(subject.clone(), format!("{name}: {error}"), LimitKind::behind(&error)))
        }
    }
}

/// How long a dial is held for an agent to return. It leaves time, within the deadline, for the dial itself.
const AGENT_PATIENCE: Duration = Duration::from_secs(3);
