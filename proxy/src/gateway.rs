//! What all entrances share: from a destination to an open backend, and on to the connection's end.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hookway_base::Shutdown;
use hookway_base::race::race;
use hookway_cluster::{Cluster, ClusterDomain};
use metrics::{counter, gauge};
use serde_json::Value;
use tokio::time::{Instant, timeout, timeout_at};
use tracing::debug;

use crate::destination::Destination;
use crate::dial::{self, Mark};
use crate::guard::Guard;
use crate::holds::{Hold, Holds};
use crate::paths::{self, Path, RouteMode, Way};
use crate::pods::Pods;
use crate::refusal::{Refusal, Subject};
use crate::relay::relay;
use crate::report::{DirectDials, Events, Refusals};
use crate::route::{Candidate, Route, Target, route};
use crate::stream::{Budget, Sink, Stream, Tcp, Tunnelled};
use crate::tunnel::{Links, Place, Present};

pub struct GatewayOptions {
    pub cluster: Cluster,
    /// For looking up pods and writing Events. `None` when there is no API server.
    pub client: Option<kube::Client>,
    pub domain: ClusterDomain,
    pub guard: Guard,
    pub route: RouteMode,
    pub budget: Arc<Budget>,
    pub mark: Mark,
    pub half_close_timeout: Duration,
    pub shutdown: Shutdown,
}

/// A process in the proxy role.
pub struct Gateway {
    pub(crate) options: GatewayOptions,
    pub(crate) links: Arc<Links>,
    direct: DirectDials,
    holds: Arc<Holds>,
    pods: Option<Pods>,
    events: Option<Events>,
    refusals: Refusals,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Entrance {
    Capture,
    EgressSocket,
    EgressListener,
}

/// A backend that has answered, and has been sent nothing yet.
pub(crate) struct Opened {
    backend: Backend,
    subject: Subject,
    hold: Option<Hold>,
}

enum Backend {
    Direct(Tcp),
    Tunnelled { stream: Box<Tunnelled>, _place: Place },
}

/// For each listener.
pub(crate) const MAX_CONNECTIONS: usize = 20_000;

impl Gateway {
    pub fn start(options: GatewayOptions) -> Arc<Self> {
        Arc::new(Self {
            holds: Holds::start(options.cluster.clone()),
            pods: options.client.clone().map(Pods::new),
            events: options.client.clone().map(Events::start),
            refusals: Refusals::default(),
            links: Arc::default(),
            direct: DirectDials::default(),
            options,
        })
    }

    /// For `/status`.
    pub fn status(&self) -> Value {
        let mut status = self.links.status(&self.options.cluster.load());
        status["reachedDirectly"] = self.direct.status();
        status["refusals"] = self.refusals.status();
        status
    }

    pub(crate) async fn open(&self, entrance: Entrance, destination: &Destination) -> Result<Opened, Refusal> {
        // Boxed, so that an open connection does not carry the memory of its dial.
        let opened = Box::pin(self.try_open(entrance, destination)).await;
        let result = opened.as_ref().map_or_else(Refusal::code, |_| "connected");
        counter!("hookway_proxy_connections_total", "entrance" => entrance.name(), "result" => result).increment(1);
        if let Err(refusal) = &opened {
            self.refusals.record(entrance.name(), destination, refusal);
            if let (Entrance::Capture, Some(events), Some(key)) = (entrance, &self.events, refusal.service())
                && let Some(service) = self.options.cluster.load().service(key.as_str())
            {
                events.record(service, refusal);
            }
        }
        opened
    }

    /// `first` is what has already been read from the client.
    pub(crate) async fn carry(&self, mut client: impl Stream, first: Option<Bytes>, mut opened: Opened) {
        let open = gauge!("hookway_proxy_open_connections");
        open.increment(1);
        let pod_gone = async {
            match &mut opened.hold {
                Some(hold) => hold.lost().await,
                None => std::future::pending().await,
            }
        };
        let relaying = async {
            match &mut opened.backend {
                Backend::Direct(stream) => self.relay(&mut client, first, stream).await,
                Backend::Tunnelled { stream, .. } => self.relay(&mut client, first, &mut **stream).await,
            }
        };
        tokio::select! {
            result = relaying => {
                if let Err(error) = result {
                    debug!("a connection to {} broke: {error}", opened.subject);
                }
            }
            () = pod_gone => {
                counter!("hookway_proxy_evicted_connections_total").increment(1);
                debug!("reset a connection to {}: its pod has gone", opened.subject);
            }
        }
        open.decrement(1);
    }

    async fn relay(&self, client: &mut impl Stream, first: Option<Bytes>, backend: &mut impl Stream) -> io::Result<()> {
        if let Some(first) = first {
            backend.split().1.send(first).await?;
        }
        relay(client, backend, self.options.half_close_timeout).await
    }

    async fn try_open(&self, entrance: Entrance, destination: &Destination) -> Result<Opened, Refusal> {
        let deadline = Instant::now() + dial::DEADLINE;
        let GatewayOptions { cluster, domain, guard, .. } = &self.options;
        let Route { subject, target } = route(&cluster.load(), domain, destination, &mut fastrand::Rng::new())?;
        let forbidden = |why| Refusal::Forbidden { subject: subject.clone(), why };
        let candidates = match target {
            Target::Addresses(candidates) => candidates,
            Target::Named(name) => resolve(&subject, &name, deadline).await?,
            Target::PerhapsPod(address) => {
                guard.check(address, false).map_err(forbidden)?;
                vec![self.find_pod(entrance, address, deadline).await?]
            }
        };
        let kubelet = if let Subject::Kubelet(node) = &subject { Some(node) } else { None };
        let ways = {
            let only_awaited = (self.options.route == RouteMode::Auto).then(Default::default);
            let agents = Present { links: &self.links, snapshot: &cluster.load(), only_awaited };
            paths::ways(&candidates, kubelet.is_some(), self.options.route, guard, &agents).map_err(forbidden)?
        };
        if ways.is_empty() {
            let place = kubelet.map(|_| " on that node".into()).unwrap_or_default();
            return Err(Refusal::NoAgent { subject, place });
        }

        let (way, backend) = match race(&ways, deadline, |index| self.attempt(&ways[index])).await {
            Ok((index, backend)) => (&ways[index], backend),
            Err(attempts) => return Err(Refusal::Unreachable { subject, attempts }),
        };
        counter!("hookway_proxy_paths_total", "path" => way.path.name()).increment(1);
        if way.path == Path::Direct {
            self.direct.record(&subject);
        }
        Ok(Opened { backend, subject, hold: way.pod.map(|pod| self.holds.hold(pod, way.address.ip())) })
    }

    async fn attempt(&self, Way { address, path, .. }: &Way) -> io::Result<Backend> {
        let link = match path {
            Path::Direct => return Ok(Backend::Direct(Tcp::new(dial::connect(*address, self.options.mark).await?)?)),
            Path::Agent { node, rank: 0 } => timeout(AGENT_PATIENCE, self.links.awaited(node)).await.ok(),
            Path::Agent { node, rank } => self.links.on(node, *rank),
            Path::OtherAgent { not_on } => self.links.any_besides(not_on.as_ref()),
        };
        let link = link.ok_or_else(|| io::Error::other("it is not connected"))?;
        let node = link.node.clone();
        match link.open(*address, &self.options.budget).await {
            Ok((stream, place)) => Ok(Backend::Tunnelled { stream: Box::new(stream), _place: place }),
            Err(error) if matches!(path, Path::OtherAgent { .. }) => {
                Err(io::Error::other(format!("{error}, on {node}")))
            }
            Err(error) => Err(error),
        }
    }

    async fn find_pod(&self, entrance: Entrance, address: SocketAddr, deadline: Instant) -> Result<Candidate, Refusal> {
        let destination = Destination::from(address);
        // Any local user can reach the capture port, so that entrance must not cause API calls.
        let Some(pods) = self.pods.as_ref().filter(|_| entrance != Entrance::Capture) else {
            return Err(Refusal::NotATarget(destination));
        };
        match timeout_at(deadline, pods.find(address)).await {
            Ok(Ok(found)) => found.ok_or(Refusal::NotATarget(destination)),
            Ok(Err(why)) => Err(Refusal::LookupFailed { destination, why }),
            Err(_) => Err(Refusal::LookupFailed { destination, why: "the API server did not answer in time".into() }),
        }
    }
}

impl Entrance {
    fn name(self) -> &'static str {
        match self {
            Self::Capture => "capture",
            Self::EgressSocket => "egress-socket",
            Self::EgressListener => "egress-listener",
        }
    }
}

async fn resolve(subject: &Subject, name: &str, deadline: Instant) -> Result<Vec<Candidate>, Refusal> {
    let problem = match timeout_at(deadline, dial::resolve(name)).await {
        Ok(Ok(addresses)) => return Ok(addresses.into_iter().map(|address| Candidate::at(address, None)).collect()),
        Ok(Err(error)) => error.to_string(),
        Err(_) => "the resolver did not answer in time".into(),
    };
    Err(Refusal::Unreachable { subject: subject.clone(), attempts: format!("{name}: {problem}") })
}

/// How long a dial is held for an agent to return. It leaves time, within the deadline, for the dial itself.
const AGENT_PATIENCE: Duration = Duration::from_secs(3);
