//! From a destination to an upstream connection: finding the route, and running the attempts.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hookway_base::net::happy_eyeballs::{self, AttemptFailure};
use hookway_cluster::status::DialFailure;
use hookway_cluster::{Key, PodId};
use tokio::runtime::Handle;
use tokio::sync::SetOnce;
use tokio::time::{Instant, timeout, timeout_at};

use super::attempts::{self, AgentView, Attempt, DialPath};
use super::listener_kind::ListenerKind;
use super::options::GatewayOptions;
use super::pod_lookup::PodLookup;
use super::refusal::Refusal;
use super::replicas::{EndpointId, PoolEntry, ReplicaRegistry, WebhookReplicas};
use super::route::{self, Route, RouteEndpoint, RouteEndpoints};
use crate::io::access_log::UpstreamInfo;
use crate::io::destination::{Destination, ResolvedDestination};
use crate::io::dial::{self, AgentDialError, DIAL_TIMEOUT, FailureCause, PERMIT_WAIT_MARGIN};
use crate::io::limiter::{FairLimiter, FairPermit, LimitKey};
use crate::io::stream::TcpConnection;
use crate::tunnel::server::{AgentStream, EarlyBytes, StreamRequest, TrafficKind, TunnelRegistry};

/// Makes upstream connections, for clients and for health checks alike.
pub(super) struct UpstreamDialer {
    options: Arc<GatewayOptions>,
    tunnels: Arc<TunnelRegistry>,
    connection_limiter: Arc<FairLimiter>,
    replicas: Arc<ReplicaRegistry>,
    /// Finds the pod that has an address. It is `None` when there is no API server.
    pod_lookup: Option<Arc<PodLookup>>,
    /// The runtime on which pods are looked up.
    background: Handle,
}

/// Why a destination is dialled.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum DialPurpose {
    /// A client of this listener has asked for it.
    Client(ListenerKind),
    /// The gateway is checking a webhook. The agent then neither counts nor logs the connection.
    HealthCheck,
}

/// A connection to an endpoint that has answered.
pub(super) struct UpstreamConnection {
    pub(super) stream: UpstreamStream,
    pub(super) info: UpstreamInfo,
    pub(super) resolved: ResolvedDestination,
    /// The pod that has the address, if the address is an endpoint of a Service.
    pub(super) pod: Option<PodId>,
    /// The webhook's replicas and the entry that counts this connection, if it is a client's connection to a webhook.
    pub(super) webhook: Option<(Arc<WebhookReplicas>, PoolEntry)>,
    /// Counts the connection against the gateway's connection limit.
    pub(super) permit: FairPermit,
}

/// The byte stream of an [`UpstreamConnection`].
pub(super) enum UpstreamStream {
    /// A socket that the gateway connected itself.
    Direct(TcpConnection),
    Agent(AgentStream),
}

impl UpstreamDialer {
    pub(super) fn new(
        options: Arc<GatewayOptions>,
        tunnels: Arc<TunnelRegistry>,
        connection_limiter: Arc<FairLimiter>,
        replicas: Arc<ReplicaRegistry>,
        background: Handle,
    ) -> Self {
        let pod_lookup = options.client.clone().map(|client| Arc::new(PodLookup::new(client)));
        Self { options, tunnels, connection_limiter, replicas, pod_lookup, background }
    }

    /// Connects to an endpoint of `destination` within [`DIAL_TIMEOUT`]. Metrics and logging are left to the caller.
    ///
    /// `first` is set once the client's first bytes have been read. An attempt through an agent may send them at once.
    pub(super) async fn dial(
        &self,
        purpose: DialPurpose,
        destination: &Destination,
        first: &SetOnce<Bytes>,
    ) -> Result<UpstreamConnection, Refusal> {
        let deadline = Instant::now() + DIAL_TIMEOUT;
        let GatewayOptions { cluster, domain, .. } = &*self.options;
        let Route { resolved, endpoints } =
            route::find(&cluster.load(), domain, destination, &mut fastrand::Rng::new())?;
        let traffic = match resolved.service() {
            _ if purpose == DialPurpose::HealthCheck => TrafficKind::HealthCheck,
            Some(service) if cluster.load().serves_webhook(service.key) => TrafficKind::Calls,
            _ => TrafficKind::Transfer,
        };
        let context = DialContext { limit_group: resolved.limit_group(), purpose, traffic, deadline };
        let permit = match self.connection_limiter.try_acquire(context.limit_key(None)) {
            Ok(permit) => permit,
            Err(reached) => {
                return Err(Refusal::Overloaded { resolved, limit: reached.kind, reason: reached.to_string() });
            }
        };

        let mut endpoints = match endpoints {
            RouteEndpoints::Known(endpoints) => endpoints,
            RouteEndpoints::NeedsDns(name) => resolve(&resolved, &name, deadline).await?,
            RouteEndpoints::NeedsPodLookup(address) => vec![self.find_pod(&resolved, address, &context).await?],
        };
        // A health check must reach the very endpoints that clients are kept from.
        let webhook = match purpose {
            DialPurpose::Client(_) => self.replicas.find(&cluster.load(), &resolved),
            DialPurpose::HealthCheck => None,
        };
        if let Some(webhook) = &webhook
            && resolved.service().is_some_and(|service| cluster.load().asks_to_fail_fast(service.key))
        {
            webhook.refuse_if_dead(&resolved, &endpoints)?;
        }
        let pool_entry = webhook.as_ref().map(|webhook| webhook.start_dial(&mut endpoints));
        let attempts = self.plan_attempts(&resolved, &endpoints)?;

        let early_bytes = EarlyBytes { first, is_only_attempt: attempts.len() == 1 };
        let run = |index: usize| self.run_attempt(&attempts[index], &context, early_bytes);
        let raced = happy_eyeballs::race(&attempts, deadline, run).await;
        if let Some(webhook) = &webhook {
            webhook.suspect(passed_over(&attempts, raced.as_ref().ok().map(|(index, _)| *index)));
        }
        match raced {
            Ok((index, (stream, node))) => {
                let winner = &attempts[index];
                let info = UpstreamInfo { address: winner.address, path: winner.path.kind(), node };
                let webhook = webhook.zip(pool_entry);
                Ok(UpstreamConnection { stream, info, resolved, pod: winner.pod, webhook, permit })
            }
            Err(error) => {
                let causes = error.failures().iter().map(|failure| match failure {
                    AttemptFailure::Error(error) => FailureCause::of(error),
                    AttemptFailure::TimedOut => FailureCause::Dial(DialFailure::Timeout),
                });
                Err(Refusal::after_attempts(resolved, error.to_string(), causes))
            }
        }
    }

    /// Asks the API server for the pod that has `address`.
    async fn find_pod(
        &self,
        resolved: &ResolvedDestination,
        address: SocketAddr,
        context: &DialContext,
    ) -> Result<RouteEndpoint, Refusal> {
        if let Err(reason) = self.options.guard.check(address, false) {
            return Err(Refusal::Forbidden { resolved: resolved.clone(), reason });
        }
        let destination = Destination::from(address);
        // Any local user can reach the capture port, so its clients must not be able to cause API calls.
        let pod_lookup = match &self.pod_lookup {
            Some(pod_lookup) if context.purpose != DialPurpose::Client(ListenerKind::Capture) => pod_lookup.clone(),
            _ => return Err(Refusal::NotInCluster(destination)),
        };
        let deadline = context.deadline;
        let lookup = self.background.spawn(async move { timeout_at(deadline, pod_lookup.find(address)).await });
        let Ok(Ok(answer)) = lookup.await else {
            return Err(Refusal::LookupFailed { destination, reason: "the API server did not answer in time".into() });
        };
        match answer {
            Ok(Some(endpoint)) => Ok(endpoint),
            Ok(None) => Err(Refusal::NotInCluster(destination)),
            Err(reason) => Err(Refusal::LookupFailed { destination, reason }),
        }
    }

    /// Lists the attempts in the order in which to start them. There is at least one.
    fn plan_attempts(
        &self,
        resolved: &ResolvedDestination,
        endpoints: &[RouteEndpoint],
    ) -> Result<Vec<Attempt>, Refusal> {
        let GatewayOptions { cluster, route: mode, guard: deny_list, .. } = &*self.options;
        let snapshot = cluster.load();
        let agents = AgentView::new(&self.tunnels, &snapshot, *mode);
        let is_kubelet = matches!(resolved, ResolvedDestination::Kubelet(_));
        match attempts::plan(endpoints, is_kubelet, *mode, deny_list, &agents) {
            Ok(attempts) if attempts.is_empty() => Err(Refusal::NoAgent(resolved.clone())),
            Ok(attempts) => Ok(attempts),
            Err(reason) => Err(Refusal::Forbidden { resolved: resolved.clone(), reason }),
        }
    }

    /// Makes one attempt. It returns the stream and, unless the path is direct, the node of the agent that dialled.
    async fn run_attempt(
        &self,
        attempt: &Attempt,
        context: &DialContext,
        early_bytes: EarlyBytes<'_>,
    ) -> io::Result<(UpstreamStream, Option<Key>)> {
        let tunnel = match &attempt.path {
            DialPath::Direct => {
                // While endpoints do not answer, one dial has a socket open to each. So each socket needs a permit.
                let _permit = self.connection_limiter.try_acquire(context.limit_key(None)).map_err(io::Error::other)?;
                let socket = dial::connect(attempt.address, self.options.mark).await?;
                return Ok((UpstreamStream::Direct(TcpConnection::new(socket)?), None));
            }
            DialPath::Agent { node, rank: 0 } => timeout(AGENT_WAIT_TIMEOUT, self.tunnels.wait_for(node)).await.ok(),
            DialPath::Agent { node, rank } => self.tunnels.get(node, *rank),
            DialPath::OtherAgent { except } => self.tunnels.pick_any_except(except.as_ref()),
        };
        let tunnel = tunnel.ok_or_else(|| io::Error::other("it is not connected"))?;
        let node = tunnel.node.clone();
        let request = StreamRequest {
            address: attempt.address,
            limit_key: context.limit_key(Some(attempt.address)),
            traffic: context.traffic,
            early_bytes: Some(early_bytes),
            permit_deadline: context.deadline - PERMIT_WAIT_MARGIN,
        };
        let error = match tunnel.open_stream(request, &self.options.budget).await {
            Ok(stream) => return Ok((UpstreamStream::Agent(stream), Some(node))),
            Err(error) => error,
        };
        match (&attempt.path, FailureCause::of(&error)) {
            // The attempt's description does not say which other agent was picked, so the error must.
            (DialPath::OtherAgent { .. }, cause @ FailureCause::Dial(_)) => {
                Err(io::Error::other(AgentDialError { reason: format!("{error}, on {node}"), cause }))
            }
            _ => Err(error),
        }
    }
}

/// What all the attempts of one dial have in common.
struct DialContext {
    limit_group: Key,
    purpose: DialPurpose,
    traffic: TrafficKind,
    deadline: Instant,
}

impl DialContext {
    fn limit_key(&self, endpoint: Option<SocketAddr>) -> LimitKey {
        LimitKey { group: self.limit_group.clone(), endpoint }
    }
}

/// The endpoints that were tried before the one at index `winner` of `attempts`, or all of them if none won.
fn passed_over(attempts: &[Attempt], winner: Option<usize>) -> impl Iterator<Item = EndpointId> {
    let reached = winner.map(|index| attempts[index].address);
    let earlier = attempts[..winner.unwrap_or(attempts.len())].iter();
    earlier
        .filter(move |attempt| Some(attempt.address) != reached)
        .filter_map(|attempt| Some(EndpointId { pod: attempt.pod?, address: attempt.address }))
}

/// Looks up the endpoints of an ExternalName's `host:port` in DNS.
async fn resolve(resolved: &ResolvedDestination, name: &str, deadline: Instant) -> Result<Vec<RouteEndpoint>, Refusal> {
    match dial::resolve(name, deadline).await {
        Ok(addresses) => Ok(addresses.into_iter().map(|address| RouteEndpoint::new(address, None)).collect()),
        Err(error) => {
            Err(Refusal::after_attempts(resolved.clone(), format!("{name}: {error}"), [FailureCause::of(&error)]))
        }
    }
}

/// How long an attempt waits for an agent to reconnect. It leaves time, within [`DIAL_TIMEOUT`], for the agent to dial.
const AGENT_WAIT_TIMEOUT: Duration = Duration::from_secs(3);
