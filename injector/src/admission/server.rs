//! The HTTP server that API servers call.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hookway_base::Shutdown;
use hookway_base::net::accept::LimitedListener;
use hookway_base::net::http::{self, Request, Response};
use hookway_certs::Certs;
use hyper::{Method, StatusCode};
use metrics::{Counter, Histogram, counter, histogram};
use tokio::io::BufReader;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tracing::debug;

use super::error::HttpError;
use super::handler::{NOT_SYNCED_MESSAGE, ReviewHandler};
use super::tumblr_metrics::TumblrMetrics;
use super::{MUTATE_DEFAULT_PATH, MUTATE_PATH, MUTATE_SELECTED_PATH};
use crate::decision::Policy;
use crate::namespaces::NamespaceDefaults;
use crate::sources::Definitions;

/// The settings of the admission webhook's server. [`Injector::start`] runs it.
pub struct Injector {
    /// The sidecar definitions that pods can ask for.
    pub definitions: Definitions,
    pub policy: Policy,
    /// The source of the serving certificate. With `None`, the server speaks plain HTTP.
    pub certs: Option<Certs>,
    /// The client that reads the defaults of namespaces. It is `None` if they cannot or may not be read.
    pub client: Option<kube::Client>,
    /// Whether to stand in for tumblr's injector: also record its metrics, and deny a malformed review as it does.
    pub as_tumblr: bool,
}

impl Injector {
    /// Serves on `listener` until the drain begins, and then finishes the reviews that are in progress.
    pub fn start(self, listener: TcpListener, shutdown: &Shutdown) {
        let Self { definitions, policy, certs, client, as_tumblr } = self;
        let namespaces = client.as_ref().map(NamespaceDefaults::watch);
        let server = Arc::new(AdmissionServer {
            handler: ReviewHandler::new(definitions.clone(), policy, namespaces, as_tumblr),
            definitions,
            certs,
            as_tumblr,
            invalid_requests: counter!("hookway_injector_reviews_total", "result" => "invalid"),
            review_duration: histogram!("hookway_injector_review_duration_seconds"),
        });
        shutdown.spawn_support(server.accept_connections(listener, shutdown.clone()));
    }
}

/// The state that all connections share.
struct AdmissionServer {
    handler: ReviewHandler,
    definitions: Definitions,
    certs: Option<Certs>,
    as_tumblr: bool,
    invalid_requests: Counter,
    review_duration: Histogram,
}

impl AdmissionServer {
    async fn accept_connections(self: Arc<Self>, listener: TcpListener, shutdown: Shutdown) {
        let spawn_connection = |stream, permit| {
            let server = self.clone();
            let connection_shutdown = shutdown.clone();
            shutdown.spawn_connection(async move {
                server.serve_connection(stream, &connection_shutdown).await;
                drop(permit);
            });
        };
        LimitedListener::new("injector", listener, MAX_CONNECTIONS).serve(shutdown.draining(), spawn_connection).await;
    }

    async fn serve_connection(self: Arc<Self>, stream: TcpStream, shutdown: &Shutdown) {
        let respond = |request| self.clone().respond(request);
        let Some(certs) = &self.certs else {
            return http::serve(stream, IDLE_TIMEOUT, shutdown.draining(), respond).await;
        };
        // Until the first certificate has been issued, connections are closed.
        let Some(tls_config) = certs.state().and_then(|state| state.injector.clone()) else { return };
        // rustls reads 4 KiB at a time, and most reviews are larger than that.
        let buffered = BufReader::with_capacity(16 << 10, stream);
        match timeout(HANDSHAKE_TIMEOUT, TlsAcceptor::from(tls_config).accept(buffered)).await {
            Ok(Ok(stream)) => http::serve(stream, IDLE_TIMEOUT, shutdown.draining(), respond).await,
            Ok(Err(error)) => debug!("a TLS handshake with the injector failed: {error}"),
            Err(_timed_out) => {}
        }
    }

    async fn respond(self: Arc<Self>, request: Request) -> Response {
        let path = request.uri().path();
        let tumblr_metrics = if self.as_tumblr { TumblrMetrics::begin(path, request.method()) } else { None };
        let result = match path {
            MUTATE_PATH | MUTATE_DEFAULT_PATH | MUTATE_SELECTED_PATH if request.method() == Method::POST => {
                let started = Instant::now();
                let result = self.handler.handle(request).await;
                self.review_duration.record(started.elapsed());
                result
            }
            MUTATE_PATH | MUTATE_DEFAULT_PATH | MUTATE_SELECTED_PATH => {
                Err(HttpError::new(StatusCode::METHOD_NOT_ALLOWED, "POST an AdmissionReview"))
            }
            "/health" if self.definitions.has_synced() => Ok(http::text(StatusCode::OK, "ok\n")),
            "/health" => Ok(http::text(StatusCode::SERVICE_UNAVAILABLE, NOT_SYNCED_MESSAGE)),
            _ => Err(HttpError::new(StatusCode::NOT_FOUND, "the injector serves /mutate and /health")),
        };
        let response = match result {
            Ok(response) => response,
            Err(error) => {
                self.invalid_requests.increment(1);
                error.into_response()
            }
        };
        if let Some(tumblr_metrics) = tumblr_metrics {
            tumblr_metrics.end(&response);
        }
        response
    }
}

const MAX_CONNECTIONS: usize = 1024;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The API server keeps an idle connection for 90 s. This is longer, so that it never reuses one that is being closed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

#[cfg(test)]
mod tests;
