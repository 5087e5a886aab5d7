//! The gateway: it turns the destination that a client asks for into an upstream connection, and copies the bytes.
//!
//! # The path of one webhook call
//!
//! 1. The API server connects to one of the **listeners** in [`crate::inbound`]. The listener works out the
//!    **destination**, which is the host and port that the client asked for, and calls [`Gateway::connect`].
//! 2. [`route`] looks the destination up in the cluster's snapshot. The resulting **route** says which cluster object
//!    that is, and lists its **endpoints**, which are the addresses of its pods. Anything unknown is a refusal.
//! 3. [`attempts`] pairs each endpoint with each **path** by which it may be reached: through the agent on its node,
//!    through another agent, or directly. One such pair is an **attempt**.
//! 4. [`dialer`] starts the attempts one after another, without waiting for slow ones. An attempt through an agent
//!    opens a CONNECT stream in that agent's tunnel ([`crate::tunnel::server`]), and the agent ([`crate::agent`]) dials
//!    the pod. Anything but a webhook call uses a dedicated connection in place of that stream. The first connection
//!    that is made becomes the **upstream**.
//! 5. The listener calls [`Gateway::forward`], which copies bytes between the client and the upstream
//!    ([`crate::io::copy`]) until both have closed. TLS runs from the API server to the pod, untouched.
//! 6. If the pod leaves its Service first ([`eviction`]), or the gateway or the agent stops, the connection is closed
//!    between two calls, and the API server makes a new one.
//!
//! Steps 2 to 4 are all inside [`UpstreamDialer::dial`]. Beside that path, [`health_check`] dials each webhook at an
//! interval, and [`diagnostics`] reports refusals in the log, in `/status` and as Events. [`replicas`] times the calls
//! to each webhook, has step 4 try a bad replica last, and uses step 6 to move connections to a better one.

mod attempts;
mod connection;
mod diagnostics;
mod dialer;
mod eviction;
mod health_check;
mod listener_kind;
mod metrics;
mod options;
mod pod_lookup;
mod refusal;
mod replicas;
mod route;
mod shield;
#[cfg(test)]
pub(crate) mod tests;

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use futures_util::FutureExt;
use hookway_base::net::accept::LimitedListener;
use hookway_base::{Health, Shutdown, lock, supervisor};
use hookway_certs::Validity;
use hookway_cluster::callers::ApiServerDialling;
use hookway_cluster::status::{ProxyStatus, ShieldStatus};
use hookway_cluster::{Cluster, ClusterDomain};
use tokio::runtime::Handle;

use self::diagnostics::{DirectDials, RecentRefusals, ServiceEvents};
use self::dialer::UpstreamDialer;
use self::eviction::EndpointTracker;
pub(crate) use self::health_check::CapturedAddresses;
pub use self::health_check::WebhookCheck;
use self::health_check::{CheckError, HealthChecker, WebhookRecords};
pub(crate) use self::listener_kind::ListenerKind;
use self::metrics::GatewayMetrics;
pub use self::options::{GatewayOptions, RouteMode};
pub use self::replicas::{MoveOptions, WebhookFigures};
use self::replicas::{ReplicaMonitor, ReplicaRegistry};
use self::shield::ShieldController;
use crate::io::data_path::{DataPath, MovableListener, ThreadBalancer};
use crate::io::destination::{Destination, Host, ServicePort};
use crate::io::dial::LOOKUP_LIMITER;
use crate::io::limiter::FairLimiter;
use crate::tunnel::server::{ServerContext, TunnelListener, TunnelRegistry};

/// A process in the proxy role. All of its listeners share this value.
pub struct Gateway {
    options: Arc<GatewayOptions>,
    data_path: DataPath,
    /// Spreads the connections that are not tied to a tunnel's thread.
    connection_threads: ThreadBalancer,
    background: Handle,
    tunnels: Arc<TunnelRegistry>,
    connection_limiter: Arc<FairLimiter>,
    dialer: Arc<UpstreamDialer>,
    endpoint_tracker: Arc<EndpointTracker>,
    webhooks: Arc<WebhookRecords>,
    replicas: Arc<ReplicaRegistry>,
    /// What tells the health checks which addresses are captured. It is unset if capture is off.
    capture: OnceLock<Arc<dyn CapturedAddresses>>,
    /// The state of each Service that asks for the shield.
    shields: Mutex<Vec<ShieldStatus>>,
    metrics: GatewayMetrics,
    direct_dials: DirectDials,
    refusals: RecentRefusals,
    /// Reports refusals and ejections as Events on their Services. It is `None` when there is no API server.
    events: Option<ServiceEvents>,
}

impl Gateway {
    /// Starts a gateway that does everything on the current runtime.
    pub fn start(options: GatewayOptions) -> Arc<Self> {
        Self::start_on(options, DataPath::new(Handle::current(), []))
    }

    /// Starts a gateway that proxies its connections on `data_path`, and does everything else on the current runtime.
    pub fn start_on(options: GatewayOptions, data_path: DataPath) -> Arc<Self> {
        let options = Arc::new(options);
        let background = Handle::current();
        let tunnels = Arc::new(TunnelRegistry::default());
        let connection_limiter = FairLimiter::for_connections(MAX_CONNECTIONS);
        let replicas = Arc::new(ReplicaRegistry::default());
        let dialer = UpstreamDialer::new(
            options.clone(),
            tunnels.clone(),
            connection_limiter.clone(),
            replicas.clone(),
            background.clone(),
        );
        Arc::new(Self {
            connection_threads: data_path.balancer(),
            data_path,
            background,
            tunnels,
            connection_limiter,
            dialer: Arc::new(dialer),
            endpoint_tracker: EndpointTracker::start(options.cluster.clone()),
            webhooks: Arc::default(),
            replicas,
            capture: OnceLock::new(),
            shields: Mutex::default(),
            metrics: GatewayMetrics::new(),
            direct_dials: DirectDials::default(),
            refusals: RecentRefusals::default(),
            events: options.client.clone().map(ServiceEvents::start),
            options,
        })
    }

    /// Returns the gateway's part of `/status`.
    pub fn proxy_status(&self) -> ProxyStatus {
        let snapshot = self.cluster().load();
        let mut nodes_without_agent: Vec<_> =
            self.tunnels.nodes_without_agent(&snapshot).into_iter().map(ToString::to_string).collect();
        nodes_without_agent.sort();
        let mut webhooks = self.webhooks.status();
        webhooks.iter_mut().for_each(|webhook| self.replicas.describe(webhook));
        ProxyStatus {
            agents: self.tunnels.status(),
            nodes_without_agent,
            reached_directly: self.direct_dials.status(),
            refusals: self.refusals.status(),
            at_limit: [self.connection_limiter.status(), self.tunnels.at_limit(), LOOKUP_LIMITER.status()].concat(),
            webhooks,
            shields: self.shields(),
        }
    }

    /// Returns the state of each Service that asks for the shield.
    pub fn shields(&self) -> Vec<ShieldStatus> {
        lock(&self.shields).clone()
    }

    /// Starts to keep a record of each Service port that the API server calls.
    ///
    /// Given an `interval`, the gateway also runs a health check of each one that often.
    pub fn watch_webhooks(self: &Arc<Self>, interval: Option<Duration>) {
        self.watch_webhooks_beside(interval, || None);
    }

    /// Like [`Self::watch_webhooks`], with health checks that follow the calls of the API server on this host.
    ///
    /// It also starts the shield. `find_api_server` is called before each round of checks, and may block.
    pub fn watch_webhooks_beside(
        self: &Arc<Self>,
        interval: Option<Duration>,
        find_api_server: impl Fn() -> Option<ApiServerDialling> + Send + Sync + 'static,
    ) {
        let checker = HealthChecker { gateway: self.clone(), find_api_server: Arc::new(find_api_server) };
        supervisor::spawn("the shield", ShieldController::new(self.clone(), checker.find_api_server.clone()).run());
        supervisor::spawn("the checks of webhooks", checker.run(interval));
    }

    /// Starts to follow the replicas of each webhook, to eject the bad ones if `ejects` is set, and to make `moves`.
    ///
    /// Given a `check_interval`, the gateway also checks each replica at least that often. Failing fast needs that.
    pub fn watch_replicas(self: &Arc<Self>, check_interval: Option<Duration>, ejects: bool, moves: MoveOptions) {
        let monitor = ReplicaMonitor { gateway: self.clone(), check_interval, ejects, moves };
        supervisor::spawn("the checks of replicas", monitor.run());
    }

    /// Returns the reply times and the state of each Service port that serves an admission or conversion webhook.
    pub fn webhook_figures(&self) -> Vec<WebhookFigures> {
        self.replicas.figures()
    }

    /// Returns the latest health check of each Service port that is still called, and is known to be up or down.
    pub fn webhook_checks(&self) -> Vec<WebhookCheck> {
        self.webhooks.checks()
    }

    /// Returns the validity of the certificate that each Service port last presented, by `namespace/name:port`.
    pub fn webhook_certificates(&self) -> Vec<(String, Validity)> {
        self.webhooks.certificates()
    }

    /// Counts the Nodes that have no tunnel to this gateway.
    pub fn nodes_without_agent(&self) -> usize {
        self.tunnels.nodes_without_agent(&self.cluster().load()).len()
    }

    /// Lets the health checks ask `capture` whether the API server's dials come to this gateway.
    pub(crate) fn set_capture(&self, capture: Arc<dyn CapturedAddresses>) {
        let _ = self.capture.set(capture);
    }

    /// Notes that the API server has called the relay's canary, and so can reach this gateway's SNI listener.
    pub(crate) fn note_canary_call(&self) {
        self.webhooks.record_arrival(ListenerKind::Sni, None);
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

    /// The runtime for work that must not delay proxied connections, such as TLS handshakes and API calls.
    pub(crate) fn background(&self) -> &Handle {
        &self.background
    }

    /// Checks now that a pod behind `service_port` accepts a connection and presents a certificate.
    ///
    /// The result is recorded nowhere.
    pub(crate) async fn check_webhook(&self, service_port: &ServicePort) -> Result<(), CheckError> {
        let name = service_port.service.service_dns_name();
        let destination = Destination { host: Host::Name(name.clone()), port: service_port.port };
        health_check::read_through(&self.dialer, &destination, name).await.map(drop)
    }

    /// Accepts a listener's connections on the data path until `stop` completes, and runs `serve` there for each.
    pub(crate) fn serve_listener<L: MovableListener, F: Future<Output = ()> + Send + 'static>(
        self: &Arc<Self>,
        name: &'static str,
        listener: L,
        stop: impl Future<Output = ()> + Send + 'static,
        serve: impl Fn(Arc<Self>, L::Stream) -> F + Send + Sync + 'static,
    ) {
        let gateway = self.clone();
        let _entered = self.data_path.listening_runtime().enter();
        self.shutdown().spawn_support(async move {
            let listener = listener.move_to_current_runtime().expect("a runtime can watch one more socket");
            let accepting = LimitedListener::new(name, listener, MAX_CONNECTIONS).serve(stop, |stream, permit| {
                let serving = serve(gateway.clone(), stream).map(|()| drop(permit));
                gateway.shutdown().spawn_connection(serving);
            });
            accepting.await;
        });
    }

    /// Collects what the tunnel server needs from this gateway.
    pub(crate) fn tunnel_server_context(&self) -> ServerContext {
        ServerContext {
            tunnels: self.tunnels.clone(),
            cluster: self.cluster().clone(),
            client: self.options.client.clone(),
            domain: self.domain().clone(),
            budget: self.options.budget.clone(),
            requires_agent: self.options.route == RouteMode::Tunnel,
            max_connections: MAX_CONNECTIONS,
            tunnel_threads: self.data_path.balancer(),
            connection_threads: self.connection_threads.clone(),
            half_close_timeout: self.options.half_close_timeout,
            background: self.background.clone(),
            shutdown: self.shutdown().clone(),
        }
    }
}

// This method is here so that the tunnel server need not depend on the gateway.
impl TunnelListener {
    /// Accepts agents for `gateway` until the drain. Their tunnels last until the connections in them have ended.
    pub fn start(self, gateway: &Arc<Gateway>, health: &Health) -> Result<(), String> {
        self.serve(gateway.tunnel_server_context(), health)
    }
}

/// The most connections that one listener has open, and the most that the whole gateway proxies.
const MAX_CONNECTIONS: usize = 20_000;
