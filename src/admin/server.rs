//! The admin server's listeners and routes.

use std::collections::BTreeMap;
use std::future::pending;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use hookway_base::net::accept::{LimitedListener, Listener};
use hookway_base::net::http::{self, Request, Response};
use hookway_base::net::{handover, socket_store};
use hookway_base::text::one_line;
use hookway_base::{Health, Shutdown, supervisor};
use hookway_cluster::status::{RefusedWrite, Status};
use hookway_injector::TumblrMetrics;
use hookway_proxy::DataPath;
use hyper::{Method, StatusCode};
use serde_json::json;
use socket2::Type;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};
use tokio::time::sleep;
use tracing::{info, warn};

use super::components::Components;
use super::metrics::Metrics;
use crate::data_path;

/// The HTTP server for `/healthz`, `/readyz`, `/metrics` and `/status`.
pub(crate) struct AdminServer {
    /// The names of the roles that this process runs.
    pub(crate) roles: Vec<String>,
    /// The address or the path of each of the process's listeners, by the listener's name.
    pub(crate) listeners: BTreeMap<String, String>,
    /// Whether capture is on.
    pub(crate) captures: bool,
    /// The directory in which an unfinished install leaves the write that it is waiting for.
    pub(crate) state_dir: PathBuf,
    pub(crate) components: Components,
    pub(crate) health: Health,
    pub(crate) shutdown: Shutdown,
    /// The thread for proxied connections, which `/healthz` checks.
    pub(crate) data_path: DataPath,
    pub(crate) metrics: Metrics,
    /// Whether requests are also counted in the metrics of tumblr's injector.
    pub(crate) as_tumblr: bool,
}

/// Where the admin server listens.
#[derive(Default)]
pub(crate) struct AdminListeners {
    /// The listener at `--admin-listen`.
    pub(crate) tcp: Option<TcpListener>,
    /// The listener at `--admin-socket`.
    pub(crate) unix: Option<UnixListener>,
    /// The value of `--admin-listen`, if another process holds that address. It is bound once it is free. In a rollout
    /// with a surge, an agent starts beside the one that it replaces, on the same host network.
    pub(crate) busy_address: Option<SocketAddr>,
}

impl AdminServer {
    /// Serves until the process exits or a successor takes over, so that a drain can be watched.
    pub(crate) fn start(self, listeners: AdminListeners) {
        const TASK: &str = "the admin server";
        let server = Arc::new(self);
        if let Some(listener) = listeners.tcp {
            supervisor::spawn(TASK, server.clone().serve(listener));
        }
        if let Some(listener) = listeners.unix {
            supervisor::spawn(TASK, server.clone().serve(listener));
        }
        if let Some(address) = listeners.busy_address {
            supervisor::spawn(TASK, async move { server.serve(bind_once_free(address).await).await });
        }
    }

    async fn serve(self: Arc<Self>, listener: impl Listener<Stream: AsyncRead + AsyncWrite + Unpin>) {
        let listener = LimitedListener::new("admin", listener, MAX_CONNECTIONS);
        let serving = listener.serve(handover::successor_serving(), |stream, permit| {
            let server = self.clone();
            tokio::spawn(async move {
                http::serve(stream, IDLE_TIMEOUT, pending(), |request| server.clone().respond(request)).await;
                drop(permit);
            });
        });
        serving.await;
    }

    async fn respond(self: Arc<Self>, request: Request) -> Response {
        let measurement =
            if self.as_tumblr { TumblrMetrics::begin(request.uri().path(), request.method()) } else { None };
        let response = self.route(&request).await;
        if let Some(measurement) = measurement {
            measurement.end(&response);
        }
        response
    }

    async fn route(&self, request: &Request) -> Response {
        if !matches!(*request.method(), Method::GET | Method::HEAD) {
            return http::text(StatusCode::METHOD_NOT_ALLOWED, "the admin server is read-only\n");
        }
        match request.uri().path() {
            // The probes of tumblr's injector use `/health`.
            "/healthz" | "/health" => self.liveness().await,
            "/readyz" => self.readiness(),
            "/metrics" => {
                let is_ready = self.unmet_conditions().is_empty();
                let text = self.metrics.render(&self.components, is_ready);
                http::respond(StatusCode::OK, "text/plain; version=0.0.4", text.into_bytes())
            }
            "/status" => http::json(&json!(self.status())),
            _ => http::text(StatusCode::NOT_FOUND, "try /healthz, /readyz, /metrics or /status\n"),
        }
    }

    async fn liveness(&self) -> Response {
        if data_path::is_responsive(&self.data_path).await {
            http::text(StatusCode::OK, "ok\n")
        } else {
            http::text(StatusCode::SERVICE_UNAVAILABLE, "a thread that proxies connections does not respond\n")
        }
    }

    fn readiness(&self) -> Response {
        let unmet = self.unmet_conditions();
        if unmet.is_empty() {
            return http::text(StatusCode::OK, "ok\n");
        }
        let lines: String = unmet.iter().map(|line| one_line(line) + "\n").collect();
        http::text(StatusCode::SERVICE_UNAVAILABLE, lines)
    }

    fn status(&self) -> Status {
        let missing = self.unmet_conditions();
        Status {
            roles: self.roles.clone(),
            ready: missing.is_empty(),
            missing,
            refused_writes: RefusedWrite::current(&self.state_dir),
            captures: Some(self.captures),
            listeners: self.listeners.clone(),
            ..self.components.status()
        }
    }

    /// One line for each thing that keeps the process from being ready.
    fn unmet_conditions(&self) -> Vec<String> {
        if self.shutdown.is_stopping() { vec!["process: draining".into()] } else { self.health.missing() }
    }
}

async fn bind_once_free(address: SocketAddr) -> TcpListener {
    warn!("{address} is in use, so until it is free the admin server listens only on --admin-socket");
    loop {
        sleep(BIND_RETRY_INTERVAL).await;
        if let Ok(socket) = socket_store::bind(address, Type::STREAM)
            && let Ok(listener) = TcpListener::from_std(socket.into())
        {
            info!("admin is listening on {address}");
            return listener;
        }
    }
}

const MAX_CONNECTIONS: usize = 256;
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const BIND_RETRY_INTERVAL: Duration = Duration::from_millis(250);
