//! The server that the API server calls.

use std::borrow::Cow;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hookway_base::Shutdown;
use hookway_base::net::accept::LimitedListener;
use hookway_base::net::http::{self, Request, Response};
use hookway_certs::Certs;
use http_body_util::Full;
use hyper::body::Bytes;
use hyper::{Method, StatusCode};
use metrics::{Counter, Histogram, counter, histogram};
use serde_json::Value;
use tokio::io::BufReader;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tracing::{debug, info};

use super::body::{HttpError, ReviewBody};
use super::memory::{MemoryPermit, RequestReservation, ReviewMemory};
use crate::admission::namespaces::Namespaces;
use crate::admission::review::AdmissionReview;
use crate::admission::tumblr_metrics::TumblrMetrics;
use crate::decision::{
    Decision, Outcome, PodNamespace, Policy, Skip, asks_for_the_default, decide_for_reply, needs_templates,
};
use crate::definition::with_deep_stack;
use crate::patch::editor::PatchText;
use crate::sources::Definitions;

pub struct Injector {
    pub definitions: Definitions,
    pub policy: Policy,
    /// `None` serves plain HTTP.
    pub certs: Option<Certs>,
    /// For reading namespaces' defaults. `None` if they cannot or may not be read.
    pub client: Option<kube::Client>,
    /// Also keep the metrics of tumblr's injector, and answer a bad review as it does.
    pub as_tumblr: bool,
}

/// Where our registration sends the pods of a labelled namespace.
pub(crate) const DEFAULT_PATH: &str = "/mutate/default";

impl Injector {
    /// Serves until the drain, and then finishes the reviews that have begun.
    pub fn start(self, listener: TcpListener, shutdown: &Shutdown) {
        let server = Arc::new(AdmissionServer {
            namespaces: self.client.as_ref().map(Namespaces::watch),
            room: ReviewMemory::new(),
            lanes: Default::default(),
            lane_hasher: RandomState::new(),
            meters: ReviewMetrics::new(),
            injector: self,
        });
        let shutdown = shutdown.clone();
        shutdown.clone().spawn_support(async move {
            let serving = LimitedListener::new("injector", listener, MAX_CONNECTIONS).serve(
                shutdown.draining(),
                |stream, slot| {
                    let (server, signal) = (server.clone(), shutdown.clone());
                    shutdown.spawn_connection(async move {
                        server.serve(stream, &signal).await;
                        drop(slot);
                    });
                },
            );
            serving.await;
        });
    }
}

struct AdmissionServer {
    injector: Injector,
    namespaces: Option<Namespaces>,
    room: ReviewMemory,
    /// Each namespace's templates run in one lane, so that one team's slow ones seldom hold up another's.
    lanes: [Arc<Mutex<()>>; LANES],
    lane_hasher: RandomState,
    meters: ReviewMetrics,
}

struct ReviewMetrics {
    injected: Counter,
    unchanged: Counter,
    denied: Counter,
    invalid: Counter,
    duration: Histogram,
}

impl ReviewMetrics {
    fn new() -> Self {
        let [injected, unchanged, denied, invalid] = ["injected", "unchanged", "denied", "invalid"]
            .map(|result| counter!("hookway_injector_reviews_total", "result" => result));
        Self { injected, unchanged, denied, invalid, duration: histogram!("hookway_injector_review_duration_seconds") }
    }
}

impl AdmissionServer {
    async fn serve(self: Arc<Self>, stream: TcpStream, shutdown: &Shutdown) {
        let handle = |request| self.clone().respond(request);
        let Some(certs) = &self.injector.certs else {
            return http::serve(stream, IDLE_TIMEOUT, shutdown.draining(), handle).await;
        };
        let Some(config) = certs.state().and_then(|state| state.injector.clone()) else { return };
        // rustls asks for 4 KiB at a time, and most reviews are larger.
        let buffered = BufReader::with_capacity(16 << 10, stream);
        match timeout(READ_TIMEOUT, TlsAcceptor::from(config).accept(buffered)).await {
            Ok(Ok(stream)) => http::serve(stream, IDLE_TIMEOUT, shutdown.draining(), handle).await,
            Ok(Err(error)) => debug!("a TLS handshake with the injector failed: {error}"),
            Err(_) => {}
        }
    }

    async fn respond(self: Arc<Self>, request: Request) -> Response {
        let measured =
            self.injector.as_tumblr.then(|| TumblrMetrics::begin(request.uri().path(), request.method())).flatten();
        let result = match (request.uri().path(), request.method()) {
            ("/mutate" | DEFAULT_PATH, &Method::POST) => {
                let too_slow =
                    |_| (StatusCode::REQUEST_TIMEOUT, "the review did not arrive, or finish, in time".into());
                let started = Instant::now();
                let arrival = self.room.arrive();
                let result = tokio::select! {
                    biased;
                    result = timeout(READ_TIMEOUT, self.mutate(request, &arrival)) => {
                        result.map_err(too_slow).flatten()
                    }
                    () = arrival.displaced() => Err((StatusCode::SERVICE_UNAVAILABLE, CROWDED_OUT.into())),
                };
                self.meters.duration.record(started.elapsed());
                result
            }
            ("/health", _) if !self.injector.definitions.is_complete() => {
                Ok(http::text(StatusCode::SERVICE_UNAVAILABLE, INCOMPLETE))
            }
            ("/health", _) => Ok(http::text(StatusCode::OK, "ok\n")),
            ("/mutate" | DEFAULT_PATH, _) => Err((StatusCode::METHOD_NOT_ALLOWED, "POST an AdmissionReview".into())),
            _ => Err((StatusCode::NOT_FOUND, "the injector serves /mutate and /health".into())),
        };
        let response = result.unwrap_or_else(|(status, reason)| {
            self.meters.invalid.increment(1);
            http::text(status, reason + "\n")
        });
        measured.into_iter().for_each(|measured| measured.end(&response));
        response
    }

    async fn mutate(self: &Arc<Self>, request: Request, arrival: &RequestReservation) -> Result<Response, HttpError> {
        let is_labelled = request.uri().path() == DEFAULT_PATH;
        let body = ReviewBody::read(request, &self.room, arrival).await?;
        let mut parsing = Some(self.room.for_parsing(body.parsed_size()).await);
        let mut review = match AdmissionReview::parse_partial(body.json()) {
            Ok(review) => review,
            Err(problem) if self.injector.as_tumblr => {
                TumblrMetrics::count(None);
                return self.reply(&AdmissionReview::default(), &plain(Outcome::Denied(problem)));
            }
            Err(problem) => return Err((StatusCode::BAD_REQUEST, problem)),
        };
        let Some((outline, namespace)) = review.take_new_pod() else {
            return self.conclude(&review, None, &plain(Outcome::Skipped(Skip::NotAsked)));
        };
        let decision = self.decide(outline, &mut parsing, &namespace, body, is_labelled).await;
        self.conclude(&review, Some(&namespace), &decision.unwrap_or_else(|problem| plain(Outcome::Denied(problem))))
    }

    fn conclude(
        &self,
        review: &AdmissionReview,
        namespace: Option<&str>,
        decision: &Decision<PatchText>,
    ) -> Result<Response, HttpError> {
        let response = self.reply(review, decision)?;
        let reviews = match &decision.outcome {
            Outcome::Injected { .. } => &self.meters.injected,
            Outcome::Skipped(_) => &self.meters.unchanged,
            Outcome::Denied(reason) => {
                info!(namespace, "denied a pod: {reason:.500}");
                &self.meters.denied
            }
        };
        reviews.increment(1);
        if self.injector.as_tumblr {
            TumblrMetrics::count(Some(&decision.outcome));
        }
        Ok(response)
    }

    fn reply(&self, review: &AdmissionReview, decision: &Decision<PatchText>) -> Result<Response, HttpError> {
        let mut json = review.reply(decision);
        if json.len() <= LARGEST_SMALL_REPLY {
            return Ok(http::respond(StatusCode::OK, "application/json", json));
        }
        json.shrink_to_fit();
        let room = self.room.for_large_reply(json.len());
        let room = room.ok_or_else(|| (StatusCode::SERVICE_UNAVAILABLE, REPLIES_UNREAD.into()))?;
        let body = Full::new(Bytes::from_owner(LargeReply { json, _room: room }));
        Ok(http::respond(StatusCode::OK, "application/json", Vec::new()).map(|_| body))
    }

    /// An error is something that keeps us from knowing what the pod should get, and so denies it.
    ///
    /// `parsing` is the room of `outline`, and afterwards that of the decision.
    async fn decide(
        self: &Arc<Self>,
        outline: Value,
        parsing: &mut Option<MemoryPermit>,
        namespace: &str,
        body: ReviewBody,
        is_labelled: bool,
    ) -> Result<Decision<PatchText>, String> {
        let is_labelled = is_labelled || asks_for_the_default(&outline);
        let looking_up = async {
            self.injector.definitions.first_read().await;
            match &self.namespaces {
                Some(namespaces) => namespaces.default_of(namespace, is_labelled).await,
                None => Ok(None),
            }
        };
        let default = timeout(LOOKUP_TIMEOUT, looking_up)
            .await
            .map_err(|_| "Hookway could not read the cluster in time; try again")??;
        let catalog = self.injector.definitions.catalog();
        let place = PodNamespace { namespace, default: default.as_deref() };
        let decision = if needs_templates(&outline, place, &catalog, &self.injector.policy) {
            drop(outline);
            *parsing = None;
            // A template can run for a second, and the runtime's threads also carry DNS and the watches.
            let lane = self.lane_hasher.hash_one(namespace) as usize % LANES;
            let turn = self.lanes[lane].clone().lock_owned().await;
            let room = self.room.for_parsing(body.parsed_size() * TEMPLATE_COPIES + TEMPLATE_BYTES).await;
            let server = self.clone();
            // It goes on if the review times out, so it takes its turn and its room along.
            let work = move || {
                let _turn = turn;
                let (pod, namespace) = AdmissionReview::parse(body.json())?.take_new_pod().unwrap_or_default();
                let place = PodNamespace { namespace: &namespace, default: default.as_deref() };
                Ok::<_, String>((decide_for_reply(Cow::Owned(pod), place, &catalog, &server.injector.policy), room))
            };
            let working = tokio::task::spawn_blocking(|| with_deep_stack(work));
            let (decision, room) = working.await.map_err(|error| error.to_string())???;
            *parsing = Some(room);
            decision
        } else {
            decide_for_reply(Cow::Owned(outline), place, &catalog, &self.injector.policy)
        };
        match decision.outcome {
            Outcome::Skipped(Skip::Missing(_)) if !self.injector.definitions.is_complete() => Err(INCOMPLETE.into()),
            _ => Ok(decision),
        }
    }
}

/// A reply that keeps its room until the connection has sent it.
struct LargeReply {
    json: Vec<u8>,
    _room: MemoryPermit,
}

impl AsRef<[u8]> for LargeReply {
    fn as_ref(&self) -> &[u8] {
        &self.json
    }
}

fn plain(outcome: Outcome<PatchText>) -> Decision<PatchText> {
    Decision { outcome, warnings: Vec::new() }
}

const MAX_CONNECTIONS: usize = 1024;
const LARGEST_SMALL_REPLY: usize = 16 << 10;
/// The pod, the template engine's copy of it, and its copies of the annotations and labels.
const TEMPLATE_COPIES: usize = 3;
/// For what a template's fuel can buy, its output, and the patch made of that.
const TEMPLATE_BYTES: usize = 6 << 20;
const LANES: usize = 32;
const INCOMPLETE: &str = "Hookway has not been able to read its ConfigMaps yet; try again";
const CROWDED_OUT: &str = "this was the oldest review when the room for them ran out; try again";
const REPLIES_UNREAD: &str = "too many large replies have not been read by their clients; try again";
const READ_TIMEOUT: Duration = Duration::from_secs(10);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);
/// Longer than the 90 s that the API server keeps an idle connection, so that it never picks one as we close it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

#[cfg(test)]
mod tests;
