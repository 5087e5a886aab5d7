//! The server that the API server calls.

use std::borrow::Cow;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hookway_base::accept::Limited;
use hookway_base::http::{self, Request, Response};
use hookway_base::{Ledger, Share, Shutdown};
use hookway_certs::Certs;
use hyper::{Method, StatusCode};
use metrics::{Counter, Histogram, counter, histogram};
use serde_json::Value;
use tokio::io::BufReader;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tracing::{debug, info};

use crate::body::{self, Refusal};
use crate::decision::{Decision, Outcome, Place, Policy, Skip, asks_for_the_default, decide_on, needs_templates};
use crate::definition::with_deep_stack;
use crate::editor::PatchText;
use crate::namespaces::Namespaces;
use crate::review::Review;
use crate::sources::Definitions;
use crate::tumblr_metrics::TumblrMetrics;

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
        let server = Arc::new(Server {
            namespaces: self.client.as_ref().map(Namespaces::watch),
            bodies: Ledger::of_bytes(BODY_BUDGET),
            lanes: Default::default(),
            lane_hasher: RandomState::new(),
            meters: Meters::new(),
            injector: self,
        });
        let shutdown = shutdown.clone();
        shutdown.clone().spawn_support(async move {
            let serving =
                Limited::new("injector", listener, MAX_CONNECTIONS).serve(shutdown.draining(), |stream, slot| {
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
    namespaces: Option<Namespaces>,
    /// The reviews in memory.
    bodies: Ledger,
    /// Each namespace's templates run in one lane, so that one team's slow ones seldom hold up another's.
    lanes: [Arc<Mutex<()>>; LANES],
    lane_hasher: RandomState,
    meters: Meters,
}

struct Meters {
    injected: Counter,
    unchanged: Counter,
    denied: Counter,
    invalid: Counter,
    duration: Histogram,
}

impl Meters {
    fn new() -> Self {
        let [injected, unchanged, denied, invalid] = ["injected", "unchanged", "denied", "invalid"]
            .map(|result| counter!("hookway_injector_reviews_total", "result" => result));
        Self { injected, unchanged, denied, invalid, duration: histogram!("hookway_injector_review_duration_seconds") }
    }
}

impl Server {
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
                let (started, share) = (Instant::now(), self.bodies.open());
                let result = tokio::select! {
                    biased;
                    result = timeout(READ_TIMEOUT, self.mutate(request, &share)) => result.map_err(too_slow).flatten(),
                    () = share.lost() => Err((StatusCode::SERVICE_UNAVAILABLE, CROWDED_OUT.into())),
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

    async fn mutate(self: &Arc<Self>, request: Request, share: &Share) -> Result<Response, Refusal> {
        let is_labelled = request.uri().path() == DEFAULT_PATH;
        let body = body::read(request, share).await?;
        let mut review = match Review::parse_outline(&body) {
            Ok(review) => review,
            Err(problem) if self.injector.as_tumblr => {
                TumblrMetrics::count(None);
                return Ok(reply(&Review::default(), &plain(Outcome::Denied(problem))));
            }
            Err(problem) => return Err((StatusCode::BAD_REQUEST, problem)),
        };
        let Some((outline, namespace)) = review.take_new_pod() else {
            return Ok(self.conclude(&review, None, &plain(Outcome::Skipped(Skip::NotAsked))));
        };
        let decision = self.decide(outline, &namespace, body, is_labelled).await;
        Ok(self.conclude(
            &review,
            Some(&namespace),
            &decision.unwrap_or_else(|problem| plain(Outcome::Denied(problem))),
        ))
    }

    fn conclude(&self, review: &Review, namespace: Option<&str>, decision: &Decision<PatchText>) -> Response {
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
        reply(review, decision)
    }

    /// An error is something that keeps us from knowing what the pod should get, and so denies it.
    async fn decide(
        self: &Arc<Self>,
        outline: Value,
        namespace: &str,
        body: Vec<u8>,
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
        let place = Place { namespace, default: default.as_deref() };
        let decision = if needs_templates(&outline, place, &catalog, &self.injector.policy) {
            drop(outline);
            // A template can run for a second, and the runtime's threads also carry DNS and the watches.
            let lane = self.lane_hasher.hash_one(namespace) as usize % LANES;
            let (turn, server) = (self.lanes[lane].clone().lock_owned().await, self.clone());
            let work = move || {
                let (mut whole, _turn) = (Review::parse(&body)?, turn);
                let (pod, namespace) = whole.take_new_pod().unwrap_or_default();
                let place = Place { namespace: &namespace, default: default.as_deref() };
                Ok::<_, String>(decide_on(Cow::Owned(pod), place, &catalog, &server.injector.policy))
            };
            tokio::task::spawn_blocking(|| with_deep_stack(work)).await.map_err(|error| error.to_string())???
        } else {
            decide_on(Cow::Owned(outline), place, &catalog, &self.injector.policy)
        };
        match decision.outcome {
            Outcome::Skipped(Skip::Missing(_)) if !self.injector.definitions.is_complete() => Err(INCOMPLETE.into()),
            _ => Ok(decision),
        }
    }
}

fn reply(review: &Review, decision: &Decision<PatchText>) -> Response {
    http::respond(StatusCode::OK, "application/json", review.reply(decision))
}

fn plain(outcome: Outcome<PatchText>) -> Decision<PatchText> {
    Decision { outcome, warnings: Vec::new() }
}

const MAX_CONNECTIONS: usize = 1024;
const BODY_BUDGET: usize = 128 << 20;
const LANES: usize = 32;
const INCOMPLETE: &str = "Hookway has not been able to read its ConfigMaps yet; try again";
const CROWDED_OUT: &str = "this was the oldest review when the room for them ran out; try again";
const READ_TIMEOUT: Duration = Duration::from_secs(10);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);
/// Longer than the 90 s that the API server keeps an idle connection, so that it never picks one as we close it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn unfinished_reviews_give_way_to_a_new_one() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, policy) = (listener.local_addr().unwrap(), Policy::new(None, "t"));
        Injector { definitions: Definitions::default(), policy, certs: None, client: None, as_tumblr: false }
            .start(listener, &Shutdown::default());
        let post = async |length: usize, sent: &[u8]| {
            let mut stream = TcpStream::connect(address).await.unwrap();
            let head = format!("POST /mutate HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: {length}");
            // One that gives way while it is being sent has its connection closed.
            let _ = stream.write_all(&[head.as_bytes(), b"\r\n\r\n", sent].concat()).await;
            stream
        };
        let status = async |mut stream: TcpStream| {
            let mut line = [0; 12];
            stream.read_exact(&mut line).await.unwrap();
            String::from_utf8_lossy(&line[9..]).into_owned()
        };
        let (review, mut unfinished) = (br#"{"request": {"uid": "u"}}"#, Vec::new());
        let oldest = post(2, b"{").await;
        for sent in [0, 7 << 20] {
            for _ in 0..24 {
                unfinished.push(post(8 << 20, &vec![b' '; sent]).await);
            }
            assert_eq!(status(post(review.len(), review).await).await, "200");
        }
        assert_eq!(status(oldest).await, "503");

        let dense =
            |items| format!(r#"{{"request": {{"object": {{"spec": {{"volumes": [{}0]}}}}}}}}"#, "0,".repeat(items));
        let (oldest, large, too_dense) = (post(2, b"{").await, dense(240_000), dense(250_000));
        assert_eq!(status(post(large.len(), large.as_bytes()).await).await, "200");
        assert_eq!(status(post(too_dense.len(), too_dense.as_bytes()).await).await, "413");
        for _ in 0..3 {
            unfinished.push(post(large.len() + 1, large.as_bytes()).await);
        }
        assert_eq!(status(oldest).await, "503");
    }
}
