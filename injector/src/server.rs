//! The HTTPS server that the API server calls.

use std::sync::Arc;
use std::time::Duration;

use hookway_base::Shutdown;
use hookway_base::accept::Limited;
use hookway_base::http::{self, Request, Response};
use hookway_certs::Certs;
use http_body_util::{BodyExt, LengthLimitError, Limited as LimitedBody};
use hyper::body::Body;
use hyper::{Method, StatusCode};
use metrics::counter;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tracing::debug;

use crate::catalog::Definitions;
use crate::review::review;

pub struct Injector {
    pub definitions: Definitions,
    pub certs: Certs,
    /// Hookway's own namespace.
    pub namespace: String,
}

impl Injector {
    /// Serves `/mutate`. On a drain it finishes the reviews that have begun.
    pub fn start(self, listener: TcpListener, shutdown: &Shutdown) {
        let server = Arc::new(Server { injector: self, body_budget: Semaphore::new(BODY_BUDGET) });
        let shutdown = shutdown.clone();
        shutdown.clone().spawn_support(async move {
            let connections = Limited::new("injector", listener, MAX_CONNECTIONS);
            let serving = connections.serve(shutdown.draining(), |stream, slot| {
                let (server, signal) = (server.clone(), shutdown.clone());
                shutdown.spawn_until_cut(async move {
                    server.serve(stream, &signal).await;
                    drop(slot);
                });
            });
            serving.await;
        });
    }
}

struct Server {
    injector: Injector,
    /// Bytes of request bodies that may be in memory at once.
    body_budget: Semaphore,
}

impl Server {
    async fn serve(self: Arc<Self>, stream: TcpStream, shutdown: &Shutdown) {
        let Some(config) = self.injector.certs.state().and_then(|state| state.injector.clone()) else { return };
        let stream = match timeout(READ_TIMEOUT, TlsAcceptor::from(config).accept(stream)).await {
            Ok(Ok(stream)) => stream,
            Ok(Err(error)) => return debug!("a TLS handshake with the injector failed: {error}"),
            Err(_) => return,
        };
        http::serve(stream, IDLE_TIMEOUT, shutdown.draining(), |request| self.clone().respond(request)).await;
    }

    async fn respond(self: Arc<Self>, request: Request) -> Response {
        let refusal = match (request.uri().path(), request.method()) {
            ("/mutate", &Method::POST) => match timeout(READ_TIMEOUT, self.mutate(request)).await {
                Ok(Ok(response)) => return response,
                Ok(Err(refusal)) => refusal,
                Err(_) => (StatusCode::REQUEST_TIMEOUT, "the review did not arrive in time".into()),
            },
            ("/mutate", _) => (StatusCode::METHOD_NOT_ALLOWED, "POST an AdmissionReview".into()),
            _ => (StatusCode::NOT_FOUND, "the injector serves /mutate".into()),
        };
        counter!(REVIEWS, "result" => "invalid").increment(1);
        http::text(refusal.0, refusal.1 + "\n")
    }

    async fn mutate(&self, request: Request) -> Result<Response, (StatusCode, String)> {
        let too_large = || (StatusCode::PAYLOAD_TOO_LARGE, format!("a review may be {} MiB", MAX_REVIEW_BYTES >> 20));
        let size = request.body().size_hint().upper().unwrap_or(MAX_REVIEW_BYTES.into());
        let size = u32::try_from(size).ok().filter(|size| *size <= MAX_REVIEW_BYTES).ok_or_else(too_large)?;
        let _reserved = self.body_budget.acquire_many(size).await;
        let body = match LimitedBody::new(request.into_body(), size as usize).collect().await {
            Ok(body) => body.to_bytes(),
            Err(error) if error.is::<LengthLimitError>() => return Err(too_large()),
            Err(error) => return Err((StatusCode::BAD_REQUEST, format!("cannot read the review: {error}"))),
        };
        let reply = review(&body, &self.injector.definitions.catalog(), &self.injector.namespace)
            .map_err(|error| (StatusCode::BAD_REQUEST, format!("this is not an AdmissionReview: {error}")))?;
        counter!(REVIEWS, "result" => reply.result).increment(1);
        Ok(http::json(&reply.body))
    }
}

const REVIEWS: &str = "hookway_injector_reviews_total";
const MAX_CONNECTIONS: usize = 1024;
/// The API server takes objects of up to 3 MiB, and a review can hold two.
const MAX_REVIEW_BYTES: u32 = 8 << 20;
const BODY_BUDGET: usize = 128 << 20;
const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than the 90 s that the API server keeps an idle connection, so that it never picks one as we close it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
