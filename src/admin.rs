//! The admin server: health, readiness, metrics and status. It changes nothing.

use std::future::{pending, ready};
use std::sync::Arc;
use std::time::Duration;

use hookway_base::accept::Limited;
use hookway_base::http::{self, Request, Response};
use hookway_base::text::one_line;
use hookway_base::{Health, Shutdown};
use hookway_cluster::{Cluster, Kind};
use hookway_injector::{TUMBLR_BUCKETS, TumblrMetrics};
use hyper::{Method, StatusCode};
use metrics::gauge;
use metrics_exporter_prometheus::{BuildError, Matcher, PrometheusBuilder, PrometheusHandle};
use serde_json::{Map, Value, json};
use tokio::net::TcpListener;

use crate::listeners::Bound;
use crate::roles::Running;

pub(crate) struct Admin {
    pub(crate) roles: Vec<String>,
    pub(crate) bound: Bound,
    pub(crate) running: Running,
    pub(crate) health: Health,
    pub(crate) shutdown: Shutdown,
    pub(crate) metrics: PrometheusHandle,
    pub(crate) as_tumblr: bool,
}

/// Must come before the roles start, since they look their metrics up once.
pub(crate) fn install_metrics() -> Result<PrometheusHandle, BuildError> {
    let with_buckets = |builder: PrometheusBuilder, (name, buckets): (&str, _)| {
        builder.set_buckets_for_metric(Matcher::Full(name.into()), buckets)
    };
    let handle = TUMBLR_BUCKETS.into_iter().try_fold(PrometheusBuilder::new(), with_buckets)?.install_recorder()?;
    // Histograms keep each sample until this runs, whether or not anyone scrapes.
    let upkeep = handle.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            upkeep.run_upkeep();
        }
    });
    gauge!("hookway_build_info", "version" => env!("CARGO_PKG_VERSION")).set(1);
    Ok(handle)
}

impl Admin {
    /// Serves until the process exits, so that a drain can be watched.
    pub(crate) fn start(self, listener: TcpListener) {
        let admin = Arc::new(self);
        tokio::spawn(Limited::new("admin", listener, MAX_CONNECTIONS).serve(pending(), move |stream, slot| {
            let admin = admin.clone();
            tokio::spawn(async move {
                http::serve(stream, IDLE_TIMEOUT, pending(), |request| ready(admin.respond(&request))).await;
                drop(slot);
            });
        }));
    }

    fn respond(&self, request: &Request) -> Response {
        let measured = self.as_tumblr.then(|| TumblrMetrics::begin(request.uri().path(), request.method())).flatten();
        let response = self.route(request);
        measured.into_iter().for_each(|measured| measured.end(&response));
        response
    }

    fn route(&self, request: &Request) -> Response {
        if !matches!(*request.method(), Method::GET | Method::HEAD) {
            return http::text(StatusCode::METHOD_NOT_ALLOWED, "the admin server is read-only\n");
        }
        match request.uri().path() {
            "/healthz" | "/health" => http::text(StatusCode::OK, "ok\n"),
            "/readyz" => match self.missing().iter().map(|line| one_line(line) + "\n").collect::<String>() {
                none if none.is_empty() => http::text(StatusCode::OK, "ok\n"),
                missing => http::text(StatusCode::SERVICE_UNAVAILABLE, missing),
            },
            "/metrics" => {
                http::respond(StatusCode::OK, "text/plain; version=0.0.4", self.render_metrics().into_bytes())
            }
            "/status" => http::json(&self.status()),
            _ => http::text(StatusCode::NOT_FOUND, "try /healthz, /readyz, /metrics or /status\n"),
        }
    }

    fn missing(&self) -> Vec<String> {
        if self.shutdown.is_draining() { vec!["process: draining".into()] } else { self.health.missing() }
    }

    fn render_metrics(&self) -> String {
        gauge!("hookway_ready").set(u8::from(self.missing().is_empty()));
        if let Some(cluster) = &self.running.cluster {
            gauge!("hookway_cluster_data_age_seconds").set(cluster.age());
        }
        self.metrics.render()
    }

    fn status(&self) -> Value {
        let (Running { cluster, gateway, certs, definitions, agent }, missing) = (&self.running, self.missing());
        json!({
            "version": env!("CARGO_PKG_VERSION"),
            "roles": self.roles,
            "ready": missing.is_empty(),
            "missing": missing,
            "listeners": self.bound.all().map(|(name, place)| (name.into(), place.into())).collect::<Map<_, _>>(),
            "cluster": cluster.as_ref().map(cluster_status),
            "certificates": certs.as_ref().and_then(|certs| Some(certs.state()?.status())),
            "proxy": gateway.as_ref().map(|gateway| gateway.status()),
            "agent": agent.as_ref().map(|agent| agent.status()),
            "injector": definitions.as_ref().map(|definitions| definitions.catalog()).map(|catalog| json!({"definitions": catalog.names(), "problems": catalog.problems()})),
        })
    }
}

fn cluster_status(cluster: &Cluster) -> Value {
    let snapshot = cluster.load();
    json!({
        "dataAgeSeconds": cluster.age().as_secs(),
        "services": snapshot.count(Kind::Service),
        "endpointSlices": snapshot.count(Kind::EndpointSlice),
        "nodes": snapshot.count(Kind::Node),
    })
}

const MAX_CONNECTIONS: usize = 256;
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
