//! What all entrances share: from a destination to an open backend, and on to the connection's end.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hookway_base::Shutdown;
use hookway_cluster::{Cluster, ClusterDomain};
use metrics::{counter, gauge};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};
use tracing::debug;

use crate::destination::Destination;
use crate::dial::{self, Mark};
use crate::guard::Guard;
use crate::holds::{Hold, Holds};
use crate::pods::Pods;
use crate::refusal::{Refusal, Subject};
use crate::relay::relay;
use crate::report::{Events, Refusals};
use crate::route::{Candidate, Route, Target, route};
use crate::stream::{Stream, Tcp};

pub struct GatewayOptions {
    pub cluster: Cluster,
    /// For looking up pods and writing Events. `None` when there is no API server.
    pub client: Option<kube::Client>,
    pub domain: ClusterDomain,
    pub guard: Guard,
    pub mark: Mark,
    pub half_close_timeout: Duration,
    pub shutdown: Shutdown,
}

/// A process in the proxy role.
pub struct Gateway {
    pub(crate) options: GatewayOptions,
    holds: Arc<Holds>,
    pods: Option<Pods>,
    events: Option<Events>,
    refusals: Refusals,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Entrance {
    Capture,
    EgressSocket,
}

/// A backend that has answered, and has been sent nothing yet.
pub(crate) struct Opened {
    pub(crate) stream: Tcp,
    subject: Subject,
    hold: Option<Hold>,
}

/// For each entrance.
pub(crate) const MAX_CONNECTIONS: usize = 20_000;

impl Gateway {
    pub fn start(options: GatewayOptions) -> Arc<Self> {
        Arc::new(Self {
            holds: Holds::start(options.cluster.clone()),
            pods: options.client.clone().map(Pods::new),
            events: options.client.clone().map(Events::start),
            refusals: Refusals::default(),
            options,
        })
    }

    /// For `/status`.
    pub fn status(&self) -> Value {
        json!({"refusals": self.refusals.status()})
    }

    /// Spawns one connection's work, which the drain waits for and then cuts.
    pub(crate) fn spawn(&self, connection: impl Future<Output = ()> + Send + 'static) {
        let shutdown = self.options.shutdown.clone();
        self.options.shutdown.spawn(async move {
            tokio::select! {
                () = connection => {}
                () = shutdown.cut() => {}
            }
        });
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

    pub(crate) async fn carry(&self, mut client: impl Stream, mut opened: Opened) {
        let open = gauge!("hookway_proxy_open_connections");
        open.increment(1);
        let pod_gone = async {
            match &mut opened.hold {
                Some(hold) => hold.lost().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            result = relay(&mut client, &mut opened.stream, self.options.half_close_timeout) => {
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

    async fn try_open(&self, entrance: Entrance, destination: &Destination) -> Result<Opened, Refusal> {
        let deadline = Instant::now() + dial::DEADLINE;
        let GatewayOptions { cluster, domain, mark, .. } = &self.options;
        let Route { subject, target } = route(&cluster.load(), domain, destination, &mut fastrand::Rng::new())?;
        let candidates = match target {
            Target::Addresses(candidates) => candidates,
            Target::Named { host, port } => resolve(&subject, &host, port, deadline).await?,
            Target::PerhapsPod(address) => {
                self.allowed(&subject, vec![Candidate::at(address, None)])?;
                vec![self.find_pod(entrance, address, deadline).await?]
            }
        };
        let candidates = self.allowed(&subject, candidates)?;

        let addresses: Vec<_> = candidates.iter().map(|candidate| candidate.address).collect();
        let attempt = |index: usize| {
            let address = addresses[index];
            async move { Tcp::new(dial::connect(address, *mark).await?) }
        };
        match dial::race(&addresses, deadline, attempt).await {
            Ok((index, stream)) => {
                let hold = candidates[index].pod.map(|pod| self.holds.hold(pod, addresses[index].ip()));
                Ok(Opened { stream, subject, hold })
            }
            Err(attempts) => Err(Refusal::Unreachable { subject, attempts }),
        }
    }

    /// The candidates that may be dialled. There is at least one.
    fn allowed(&self, subject: &Subject, mut candidates: Vec<Candidate>) -> Result<Vec<Candidate>, Refusal> {
        let mut why = String::from("it has no address");
        candidates
            .retain(|one| self.options.guard.check(one.address, one.pod.is_some()).map_err(|not| why = not).is_ok());
        if candidates.is_empty() {
            return Err(Refusal::Forbidden { subject: subject.clone(), why });
        }
        Ok(candidates)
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
        }
    }
}

async fn resolve(subject: &Subject, host: &str, port: u16, deadline: Instant) -> Result<Vec<Candidate>, Refusal> {
    let problem = match timeout_at(deadline, dial::resolve(host, port)).await {
        Ok(Ok(addresses)) => return Ok(addresses.into_iter().map(|address| Candidate::at(address, None)).collect()),
        Ok(Err(error)) => error.to_string(),
        Err(_) => "the resolver did not answer in time".into(),
    };
    Err(Refusal::Unreachable { subject: subject.clone(), attempts: format!("{host}: {problem}") })
}
