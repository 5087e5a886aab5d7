//! The admin server: health, readiness, metrics and status. It changes nothing.

pub(crate) mod metrics;
pub(crate) mod peers;

use std::future::pending;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hookway_base::accept::{Limited, Listener};
use hookway_base::http::{self, Request, Response};
use hookway_base::text::one_line;
use hookway_base::{Health, Shutdown, handover, host, sockets, supervisor};
use hookway_certs::Certs;
use hookway_cluster::{Cluster, Kind};
use hookway_injector::{Definitions, TumblrMetrics};
use hyper::{Method, StatusCode};
use serde_json::{Map, Value, json};
use socket2::Type;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::time::sleep;
use tracing::{info, warn};

use crate::admin::metrics::Metrics;
use crate::admin::peers::Peers;
use crate::data_path;
use crate::startup::context::Running;
use crate::startup::listeners::{AdminListeners, Bound};

pub(crate) struct Admin {
    pub(crate) roles: Vec<String>,
    pub(crate) bound: Bound,
    pub(crate) running: Running,
    pub(crate) health: Health,
    pub(crate) shutdown: Shutdown,
    pub(crate) data_path: Handle,
    pub(crate) metrics: Metrics,
    pub(crate) as_tumblr: bool,
}

impl Admin {
    /// Serves until the process exits or a successor takes over, so that a drain can be watched.
    pub(crate) fn start(self, listeners: AdminListeners) {
        const TASK: &str = "the admin server";
        let admin = Arc::new(self);
        if let Some(listener) = listeners.tcp {
            supervisor::spawn(TASK, admin.clone().serve(listener));
        }
        if let Some(listener) = listeners.socket {
            supervisor::spawn(TASK, admin.clone().serve(listener));
        }
        if let Some(address) = listeners.awaited {
            supervisor::spawn(TASK, async move { admin.serve(listen_once_free(address).await).await });
        }
    }

    async fn serve(self: Arc<Self>, listener: impl Listener<Stream: AsyncRead + AsyncWrite + Unpin>) {
        let listener = Limited::new("admin", listener, MAX_CONNECTIONS);
        let serving = listener.serve(handover::successor_serving(), |stream, slot| {
            let admin = self.clone();
            tokio::spawn(async move {
                http::serve(stream, IDLE_TIMEOUT, pending(), |request| admin.clone().respond(request)).await;
                drop(slot);
            });
        });
        serving.await;
    }

    async fn respond(self: Arc<Self>, request: Request) -> Response {
        let measured = self.as_tumblr.then(|| TumblrMetrics::begin(request.uri().path(), request.method())).flatten();
        let response = self.route(&request).await;
        measured.into_iter().for_each(|measured| measured.end(&response));
        response
    }

    async fn route(&self, request: &Request) -> Response {
        if !matches!(*request.method(), Method::GET | Method::HEAD) {
            return http::text(StatusCode::METHOD_NOT_ALLOWED, "the admin server is read-only\n");
        }
        match request.uri().path() {
            "/healthz" | "/health" if data_path::is_responsive(&self.data_path).await => {
                http::text(StatusCode::OK, "ok\n")
            }
            "/healthz" | "/health" => {
                http::text(StatusCode::SERVICE_UNAVAILABLE, "the thread that carries connections does not respond\n")
            }
            "/readyz" => match self.missing().iter().map(|line| one_line(line) + "\n").collect::<String>() {
                none if none.is_empty() => http::text(StatusCode::OK, "ok\n"),
                missing => http::text(StatusCode::SERVICE_UNAVAILABLE, missing),
            },
            "/metrics" => {
                let text = self.metrics.render(&self.running, self.missing().is_empty());
                http::respond(StatusCode::OK, "text/plain; version=0.0.4", text.into_bytes())
            }
            "/status" => http::json(&self.status()),
            _ => http::text(StatusCode::NOT_FOUND, "try /healthz, /readyz, /metrics or /status\n"),
        }
    }

    fn missing(&self) -> Vec<String> {
        if self.shutdown.is_stopping() { vec!["process: draining".into()] } else { self.health.missing() }
    }

    fn status(&self) -> Value {
        let Running { cluster, gateway, certs, egress_certs, definitions, agent, peers } = &self.running;
        let (missing, fingerprint) = (self.missing(), definitions.as_ref().and_then(Definitions::fingerprint));
        let certificates = |certs: &Certs| Some(certs.state()?.status());
        let injector = definitions.as_ref().map(Definitions::catalog).map(|catalog| {
            json!({"definitions": catalog.names(), "problems": catalog.problems(), "fingerprint": fingerprint})
        });
        json!({
            "version": env!("CARGO_PKG_VERSION"),
            "host": host::name(),
            "roles": self.roles,
            "ready": missing.is_empty(),
            "missing": missing,
            "listeners": self.bound.all().map(|(name, place)| (name.into(), place.into())).collect::<Map<_, _>>(),
            "cluster": cluster.as_ref().map(cluster_status),
            "certificates": certs.as_ref().and_then(certificates),
            "egressCertificates": egress_certs.as_ref().and_then(certificates),
            "proxy": gateway.as_ref().map(|gateway| gateway.status()),
            "agent": agent.as_ref().map(|agent| agent.status()),
            "injector": injector,
            "gateways": peers.as_ref().and_then(Peers::gateways_status),
            "injectors": peers.as_ref().and_then(|peers| peers.injectors_status(fingerprint.as_deref())),
        })
    }
}

async fn listen_once_free(address: SocketAddr) -> TcpListener {
    warn!("{address} is in use, so until it is free the admin server listens only on --admin-socket");
    loop {
        sleep(BIND_RETRY).await;
        if let Ok(listener) = sockets::bind(address, Type::STREAM).and_then(|bound| TcpListener::from_std(bound.into()))
        {
            info!("admin is listening on {address}");
            return listener;
        }
    }
}

fn cluster_status(cluster: &Cluster) -> Value {
    let snapshot = cluster.load();
    json!({
        "dataAgeSeconds": hookway_cluster::data_age(Some(cluster)).as_secs_f64().ceil() as u64,
        "services": snapshot.count(Kind::Service),
        "endpointSlices": snapshot.count(Kind::EndpointSlice),
        "nodes": snapshot.count(Kind::Node),
    })
}

const MAX_CONNECTIONS: usize = 256;
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const BIND_RETRY: Duration = Duration::from_millis(250);
