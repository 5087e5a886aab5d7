//! What all entrances share: from a destination to an open backend, and on to the connection's end.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use hookway_base::Shutdown;
use hookway_base::race::race;
use hookway_cluster::{Cluster, ClusterDomain, Key, PodId};
use metrics::{Counter, Histogram, counter, histogram};
use serde_json::Value;
use tokio::time::{Instant, timeout, timeout_at};
use tracing::debug;

use crate::access::{Access, Totals, Traffic};
use crate::carry::relay;
use crate::destination::Destination;
use crate::dial::{self, Mark};
use crate::guard::Guard;
use crate::holds::{Hold, Holds};
use crate::paths::{self, Path, RouteMode, Taken, Way};
use crate::pods::Pods;
use crate::refusal::{Refusal, Subject};
use crate::report::{DirectDials, Events, Refusals};
use crate::route::{Candidate, Route, Target, route};
use crate::stream::{Budget, Sink, Stream, Tcp, Tunnelled};
use crate::tunnel::{Links, Place, Present};
use crate::webhooks::{self, WebhookCheck, Webhooks};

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
    pub(crate) webhooks: Webhooks,
    meters: Meters,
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
    Relay,
}

/// Why a backend is dialled.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Client(Entrance),
    /// The gateway's own check of a webhook, which counts as a connection nowhere.
    Check,
}

/// The outcome of a dial.
pub(crate) struct Reached {
    pub(crate) backend: Backend,
    pub(crate) taken: Taken,
    subject: Subject,
    path: Path,
    pod: Option<PodId>,
}

/// A backend that has answered, and has been sent nothing yet.
pub(crate) struct Opened {
    backend: Backend,
    subject: Subject,
    hold: Option<Hold>,
    access: Access,
}

pub(crate) enum Backend {
    Direct(Tcp),
    Tunnelled { stream: Box<Tunnelled>, _place: Place },
}

/// Looked up once. That also makes each series start at zero, so that its first increase is seen.
struct Meters {
    totals: Totals,
    /// By [`Entrance`].
    connected: [Counter; 4],
    /// By [`Path::index`].
    paths: [(Counter, Histogram); 3],
    evicted: Counter,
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
            webhooks: Webhooks::default(),
            meters: Meters::new(),
            direct: DirectDials::default(),
            options,
        })
    }

    /// For `/status`.
    pub fn status(&self) -> Value {
        let mut status = self.links.status(&self.options.cluster.load());
        status["reachedDirectly"] = self.direct.status();
        status["refusals"] = self.refusals.status();
        status["webhooks"] = self.webhooks.status();
        status
    }

    /// Starts to keep a record of each Service port that the API server calls, and to check it once in `interval`.
    pub fn watch_webhooks(self: &Arc<Self>, interval: Option<Duration>) {
        tokio::spawn(webhooks::run(self.clone(), interval));
    }

    /// Those that have been checked, and are still called.
    pub fn webhook_checks(&self) -> Vec<WebhookCheck> {
        self.webhooks.checks()
    }

    pub fn nodes_without_agent(&self) -> usize {
        self.links.nodes_without_agent(&self.options.cluster.load()).len()
    }

    pub(crate) async fn open(&self, entrance: Entrance, destination: &Destination) -> Result<Opened, Refusal> {
        let (started, mut access) = (Instant::now(), self.meters.totals.begin(entrance.name(), destination.clone()));
        // Boxed, so that an open connection does not carry the memory of its dial.
        let reached = Box::pin(self.reach(Purpose::Client(entrance), destination)).await;
        let Reached { backend, subject, path, taken, pod } = reached.inspect_err(|refusal| {
            (access.subject, access.result) = (refusal.subject(), refusal.code());
            self.report(entrance, destination, refusal);
        })?;
        self.meters.connected[entrance as usize].increment(1);
        let (dials, dial_time) = &self.meters.paths[path.index()];
        dials.increment(1);
        dial_time.record(started.elapsed());
        if path == Path::Direct {
            self.direct.record(&subject);
        }
        if let Some(target) = subject.target() {
            self.webhooks.note(target, Ok(&taken));
        }
        let hold = pod.map(|pod| self.holds.hold(pod, taken.address.ip()));
        // Until it is carried, only a client that leaves can end it.
        (access.subject, access.result) = (Some(subject.clone()), "broken");
        access.connected(taken);
        Ok(Opened { backend, subject, hold, access })
    }

    /// `first` is what has already been read from the client.
    pub(crate) async fn carry(&self, mut client: impl Stream, first: Option<Bytes>, mut opened: Opened) {
        opened.access.result = "cut";
        let pod_gone = async {
            match &mut opened.hold {
                Some(hold) => hold.lost().await,
                None => std::future::pending().await,
            }
        };
        let traffic = &opened.access.traffic;
        let relaying = async {
            match &mut opened.backend {
                Backend::Direct(stream) => self.relay(&mut client, first, stream, traffic).await,
                Backend::Tunnelled { stream, .. } => self.relay(&mut client, first, &mut **stream, traffic).await,
            }
        };
        opened.access.result = tokio::select! {
            result = relaying => match result {
                Ok(()) => "closed",
                Err(error) => {
                    debug!("a connection to {} broke: {error}", opened.subject);
                    "broken"
                }
            },
            () = pod_gone => {
                self.meters.evicted.increment(1);
                debug!("reset a connection to {}: its pod has gone", opened.subject);
                "evicted"
            }
            () = self.options.shutdown.closing().then(|()| opened.access.pause()) => "cut",
        };
    }

    /// Finds the target and dials it. It counts and reports nothing.
    pub(crate) async fn reach(&self, purpose: Purpose, destination: &Destination) -> Result<Reached, Refusal> {
        let deadline = Instant::now() + dial::DEADLINE;
        let GatewayOptions { cluster, domain, guard, .. } = &self.options;
        let Route { subject, target } = route(&cluster.load(), domain, destination, &mut fastrand::Rng::new())?;
        let forbidden = |why| Refusal::Forbidden { subject: subject.clone(), why };
        let candidates = match target {
            Target::Addresses(candidates) => candidates,
            Target::Named(name) => resolve(&subject, &name, deadline).await?,
            Target::PerhapsPod(address) => {
                guard.check(address, false).map_err(forbidden)?;
                vec![self.find_pod(purpose, address, deadline).await?]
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

        let (Way { address, pod, path }, (backend, node)) =
            match race(&ways, deadline, |index| self.attempt(&ways[index], purpose)).await {
                Ok((index, answered)) => (&ways[index], answered),
                Err(attempts) => return Err(Refusal::Unreachable { subject, attempts }),
            };
        let taken = Taken { address: *address, path: path.name(), node };
        Ok(Reached { backend, subject, path: path.clone(), taken, pod: *pod })
    }

    fn report(&self, entrance: Entrance, destination: &Destination, refusal: &Refusal) {
        counter!(CONNECTIONS, "entrance" => entrance.name(), "result" => refusal.code()).increment(1);
        self.refusals.record(entrance.name(), destination, refusal);
        let Some((key, port)) = refusal.target() else { return };
        self.webhooks.note((key, port), Err(refusal));
        if let (Entrance::Capture | Entrance::Relay, Some(events)) = (entrance, &self.events)
            && let Some(service) = self.options.cluster.load().service(key.as_str())
        {
            events.record(service, refusal);
        }
    }

    async fn relay(
        &self,
        client: &mut impl Stream,
        first: Option<Bytes>,
        backend: &mut impl Stream,
        traffic: &Traffic,
    ) -> io::Result<()> {
        if let Some(first) = first {
            let length = first.len();
            backend.split().1.send(first).await?;
            traffic.sent.add(length);
        }
        relay(client, backend, traffic, self.options.half_close_timeout).await
    }

    /// With the backend comes the node of the agent that dialled it.
    async fn attempt(&self, Way { address, path, .. }: &Way, purpose: Purpose) -> io::Result<(Backend, Option<Key>)> {
        let link = match path {
            Path::Direct => {
                return Ok((Backend::Direct(Tcp::new(dial::connect(*address, self.options.mark).await?)?), None));
            }
            Path::Agent { node, rank: 0 } => timeout(AGENT_PATIENCE, self.links.awaited(node)).await.ok(),
            Path::Agent { node, rank } => self.links.on(node, *rank),
            Path::OtherAgent { not_on } => self.links.any_besides(not_on.as_ref()),
        };
        let link = link.ok_or_else(|| io::Error::other("it is not connected"))?;
        let node = link.node.clone();
        match link.open(*address, purpose, &self.options.budget).await {
            Ok((stream, place)) => Ok((Backend::Tunnelled { stream: Box::new(stream), _place: place }, Some(node))),
            Err(error) if matches!(path, Path::OtherAgent { .. }) => {
                Err(io::Error::other(format!("{error}, on {node}")))
            }
            Err(error) => Err(error),
        }
    }

    async fn find_pod(&self, purpose: Purpose, address: SocketAddr, deadline: Instant) -> Result<Candidate, Refusal> {
        let destination = Destination::from(address);
        // Any local user can reach the capture port, so that entrance must not cause API calls.
        let Some(pods) = self.pods.as_ref().filter(|_| purpose != Purpose::Client(Entrance::Capture)) else {
            return Err(Refusal::NotATarget(destination));
        };
        match timeout_at(deadline, pods.find(address)).await {
            Ok(Ok(found)) => found.ok_or(Refusal::NotATarget(destination)),
            Ok(Err(why)) => Err(Refusal::LookupFailed { destination, why }),
            Err(_) => Err(Refusal::LookupFailed { destination, why: "the API server did not answer in time".into() }),
        }
    }
}

impl Meters {
    fn new() -> Self {
        let connected =
            |entrance: Entrance| counter!(CONNECTIONS, "entrance" => entrance.name(), "result" => "connected");
        let by_path = |path: &'static str| {
            (
                counter!("hookway_proxy_paths_total", "path" => path),
                histogram!("hookway_proxy_dial_duration_seconds", "path" => path),
            )
        };
        Self {
            totals: Totals::named("hookway_proxy_open_connections", "hookway_proxy_bytes_total"),
            connected: [Entrance::Capture, Entrance::EgressSocket, Entrance::EgressListener, Entrance::Relay]
                .map(connected),
            paths: Path::NAMES.map(by_path),
            evicted: counter!("hookway_proxy_evicted_connections_total"),
        }
    }
}

impl Entrance {
    fn name(self) -> &'static str {
        match self {
            Self::Capture => "capture",
            Self::EgressSocket => "egress-socket",
            Self::EgressListener => "egress-listener",
            Self::Relay => "relay",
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

const CONNECTIONS: &str = "hookway_proxy_connections_total";
/// How long a dial is held for an agent to return. It leaves time, within the deadline, for the dial itself.
const AGENT_PATIENCE: Duration = Duration::from_secs(3);
