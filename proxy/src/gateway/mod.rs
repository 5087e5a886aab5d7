//! What all entrances share: from a destination to an open backend, and on to the connection's end.

pub(crate) mod attempts;
mod diagnostics;
mod dialer;
mod eviction;
pub(crate) mod health_check;
mod pod_lookup;
pub(crate) mod refusal;
mod route;
#[cfg(test)]
pub(crate) mod tests;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use hookway_base::accept::Limited;
use hookway_base::{Shutdown, supervisor};
use hookway_cluster::{Cluster, ClusterDomain};
use metrics::{Counter, Histogram, counter, histogram};
use serde_json::Value;
use tokio::runtime::Handle;
use tokio::time::Instant;
use tracing::debug;

pub(crate) use self::dialer::Upstream;
use crate::gateway::attempts::{DialPath, RouteMode};
use crate::gateway::diagnostics::{DirectDials, Events, RecentRefusals};
use crate::gateway::eviction::{EndpointTracker, EndpointWatch};
use crate::gateway::health_check::{WebhookCheck, WebhookHealth};
use crate::gateway::pod_lookup::PodLookup;
use crate::gateway::refusal::{Refusal, ResolvedDestination};
use crate::io::access_log::{AccessRecord, ConnectionMetrics};
use crate::io::copy::{CloseSignals, Copier, CopyOutcome};
use crate::io::data_path::MovableListener;
use crate::io::deny_list::DenyList;
use crate::io::destination::Destination;
use crate::io::dial::{LOOKUPS, Mark};
use crate::io::limiter::{FairLimiter, FairPermit, LimitKind};
use crate::io::stream::{Stream, TcpConnection, TunnelBudget, TunnelStream};
use crate::tunnel::server::{StreamPermit, TunnelRegistry};

pub struct GatewayOptions {
    pub cluster: Cluster,
    /// For looking up pods and writing Events. `None` when there is no API server.
    pub client: Option<kube::Client>,
    pub domain: ClusterDomain,
    pub guard: DenyList,
    pub route: RouteMode,
    pub budget: Arc<TunnelBudget>,
    pub mark: Mark,
    pub half_close_timeout: Duration,
    pub shutdown: Shutdown,
}

/// A process in the proxy role.
pub struct Gateway {
    pub(crate) options: GatewayOptions,
    pub(crate) links: Arc<TunnelRegistry>,
    pub(crate) webhooks: WebhookHealth,
    /// The runtime that carries connections.
    pub(crate) data_path: Handle,
    /// The runtime for what must not delay them, such as TLS handshakes and API calls.
    pub(crate) background: Handle,
    connections: Arc<FairLimiter>,
    meters: Meters,
    direct: DirectDials,
    holds: Arc<EndpointTracker>,
    pods: Option<Arc<PodLookup>>,
    events: Option<Events>,
    refusals: RecentRefusals,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ListenerKind {
    Capture,
    EgressSocket,
    EgressListener,
    Sni,
}

/// Why a backend is dialled.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum DialPurpose {
    Client(ListenerKind),
    /// The gateway's own check of a webhook, which counts as a connection nowhere.
    Check,
}

/// A backend that has answered, and has been sent nothing yet.
pub(crate) struct ProxiedConnection {
    backend: UpstreamStream,
    subject: ResolvedDestination,
    hold: Option<EndpointWatch>,
    access: AccessRecord,
    _permit: FairPermit,
}

pub(crate) enum UpstreamStream {
    Direct(TcpConnection),
    Tunnel { stream: Box<TunnelStream>, place: StreamPermit },
}

/// Looked up once. That also makes each series start at zero, so that its first increase is seen.
struct Meters {
    totals: ConnectionMetrics,
    /// By [`ListenerKind`].
    connected: [Counter; 4],
    /// By [`DialPath::index`].
    paths: [(Counter, Histogram); 3],
    evicted: Counter,
}

/// For each listener.
pub(crate) const MAX_CONNECTIONS: usize = 20_000;

impl Gateway {
    /// Starts a gateway that does everything on the current runtime.
    pub fn start(options: GatewayOptions) -> Arc<Self> {
        Self::start_on(options, Handle::current())
    }

    /// Starts a gateway that carries its connections on `data_path`, and does everything else on the current runtime.
    pub fn start_on(options: GatewayOptions, data_path: Handle) -> Arc<Self> {
        Arc::new(Self {
            data_path,
            background: Handle::current(),
            connections: FairLimiter::for_connections(MAX_CONNECTIONS),
            holds: EndpointTracker::start(options.cluster.clone()),
            pods: options.client.clone().map(|client| Arc::new(PodLookup::new(client))),
            events: options.client.clone().map(Events::start),
            refusals: RecentRefusals::default(),
            links: Arc::default(),
            webhooks: WebhookHealth::default(),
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
        status["atLimit"] = [self.connections.status(), self.links.at_limit(), LOOKUPS.status()].concat().into();
        status["webhooks"] = self.webhooks.status();
        status
    }

    /// Starts to keep a record of each Service port that the API server calls, and to check it once in `interval`.
    pub fn watch_webhooks(self: &Arc<Self>, interval: Option<Duration>) {
        supervisor::spawn("the checks of webhooks", health_check::run(self.clone(), interval));
    }

    /// Those that have been checked, and are still called.
    pub fn webhook_checks(&self) -> Vec<WebhookCheck> {
        self.webhooks.checks()
    }

    pub fn nodes_without_agent(&self) -> usize {
        self.links.nodes_without_agent(&self.options.cluster.load()).len()
    }

    pub(crate) fn cluster(&self) -> &Cluster {
        &self.options.cluster
    }

    pub(crate) fn domain(&self) -> &ClusterDomain {
        &self.options.domain
    }

    pub(crate) fn shutdown(&self) -> &Shutdown {
        &self.options.shutdown
    }

    pub(crate) fn background(&self) -> &Handle {
        &self.background
    }

    /// Accepts an entrance's connections on the data path until `stop` completes, and runs `serve` there for each.
    pub(crate) fn serve_listener<L: MovableListener, F: Future<Output = ()> + Send + 'static>(
        self: &Arc<Self>,
        name: &'static str,
        listener: L,
        stop: impl Future<Output = ()> + Send + 'static,
        serve: impl Fn(Arc<Self>, L::Stream) -> F + Send + Sync + 'static,
    ) {
        let gateway = self.clone();
        let _entered = self.data_path.enter();
        self.options.shutdown.spawn_support(async move {
            let listener = listener.move_to_current_runtime().expect("a runtime can watch one more socket");
            let accepting = Limited::new(name, listener, MAX_CONNECTIONS).serve(stop, |stream, slot| {
                let serving = serve(gateway.clone(), stream).map(|()| drop(slot));
                gateway.options.shutdown.spawn_until_cut(serving);
            });
            accepting.await;
        });
    }

    pub(crate) async fn connect(
        &self,
        entrance: ListenerKind,
        destination: &Destination,
    ) -> Result<ProxiedConnection, Refusal> {
        let (started, mut access) =
            (Instant::now(), self.meters.totals.start_record(entrance.name(), destination.clone()));
        // Boxed, so that an open connection does not carry the memory of its dial.
        let reached = Box::pin(self.dial(DialPurpose::Client(entrance), destination)).await;
        let Upstream { backend, subject, path, taken, pod, permit } = reached.inspect_err(|refusal| {
            (access.subject, access.result) = (refusal.subject(), refusal.code());
            self.report(entrance, destination, refusal);
        })?;
        self.meters.connected[entrance as usize].increment(1);
        let (dials, dial_time) = &self.meters.paths[path.index()];
        dials.increment(1);
        dial_time.record(started.elapsed());
        if path == DialPath::Direct {
            self.direct.record(&subject);
        }
        if let Some(target) = subject.target() {
            self.webhooks.note(target, Ok(&taken));
        }
        let hold = pod.map(|pod| self.holds.hold(pod, taken.address.ip()));
        // Until it is carried, only a client that leaves can end it.
        (access.subject, access.result) = (Some(subject.clone()), "broken");
        access.connected(taken);
        Ok(ProxiedConnection { backend, subject, hold, access, _permit: permit })
    }

    /// `first` is what has already been read from the client.
    pub(crate) async fn forward(&self, mut client: impl Stream, first: Option<Bytes>, mut opened: ProxiedConnection) {
        opened.access.result = "cut";
        let hold = opened.hold.as_ref();
        let service = opened.subject.target().map(|(service, _)| service);
        let is_to_webhook = service.is_some_and(|service| self.options.cluster.load().serves_webhook(service));
        let address_reused = async {
            match hold {
                Some(hold) => hold.lost().await,
                None => std::future::pending().await,
            }
        };
        let relay = |tunnel| Copier {
            traffic: &opened.access.traffic,
            half_close_timeout: self.options.half_close_timeout,
            close_signals: CloseSignals {
                shutdown: Some(&self.options.shutdown),
                tunnel,
                endpoint: hold.map(|hold| &hold.0),
                is_to_webhook,
            },
        };
        let relaying = async {
            match &mut opened.backend {
                UpstreamStream::Direct(stream) => relay(None).run(&mut client, first, stream).await,
                UpstreamStream::Tunnel { stream, place } => {
                    relay(Some(place.urgency())).run(&mut client, first, &mut **stream).await
                }
            }
        };
        let result = tokio::select! {
            result = relaying => Some(result),
            () = address_reused => None,
        };
        opened.access.result = match result {
            Some(Ok(CopyOutcome::Closed)) => "closed",
            Some(Ok(CopyOutcome::ClosedBetweenCalls)) if !hold.is_some_and(EndpointWatch::has_left) => "cut",
            Some(Ok(CopyOutcome::ClosedBetweenCalls)) | None => {
                self.meters.evicted.increment(1);
                debug!("reset a connection to {}: its pod has gone", opened.subject);
                "evicted"
            }
            Some(Err(error)) => {
                debug!("a connection to {} broke: {error}", opened.subject);
                "broken"
            }
        };
    }

    fn report(&self, entrance: ListenerKind, destination: &Destination, refusal: &Refusal) {
        counter!(CONNECTIONS, "entrance" => entrance.name(), "result" => refusal.code()).increment(1);
        if let Refusal::Overloaded { limit, .. } = refusal {
            limit_refusals(*limit).increment(1);
        }
        self.refusals.record(entrance.name(), destination, refusal);
        let Some((key, port)) = refusal.target() else { return };
        self.webhooks.note((key, port), Err(refusal));
        if let (ListenerKind::Capture | ListenerKind::Sni, Some(events)) = (entrance, &self.events)
            && let Some(service) = self.options.cluster.load().service(key.as_str())
        {
            events.record(service, refusal);
        }
    }
}

impl Meters {
    fn new() -> Self {
        let connected =
            |entrance: ListenerKind| counter!(CONNECTIONS, "entrance" => entrance.name(), "result" => "connected");
        let by_path = |path: &'static str| {
            (
                counter!("hookway_proxy_paths_total", "path" => path),
                histogram!("hookway_proxy_dial_duration_seconds", "path" => path),
            )
        };
        for limit in LimitKind::ALL {
            limit_refusals(limit).increment(0);
        }
        Self {
            totals: ConnectionMetrics::named("hookway_proxy_open_connections", "hookway_proxy_bytes_total"),
            connected: [
                ListenerKind::Capture,
                ListenerKind::EgressSocket,
                ListenerKind::EgressListener,
                ListenerKind::Sni,
            ]
            .map(connected),
            paths: DialPath::NAMES.map(by_path),
            evicted: counter!("hookway_proxy_evicted_connections_total"),
        }
    }
}

impl ListenerKind {
    fn name(self) -> &'static str {
        match self {
            Self::Capture => "capture",
            Self::EgressSocket => "egress-socket",
            Self::EgressListener => "egress-listener",
            Self::Sni => "relay",
        }
    }
}

fn limit_refusals(limit: LimitKind) -> Counter {
    counter!("hookway_proxy_limit_refusals_total", "limit" => limit.to_string())
}

const CONNECTIONS: &str = "hookway_proxy_connections_total";
