//! Answering one review: reading it, deciding on its pod, and building the reply.

use std::borrow::Cow;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use hookway_base::net::http::{self, Request, Response};
use hookway_cluster::api::ApiError;
use http_body_util::Full;
use hyper::StatusCode;
use hyper::body::Bytes;
use metrics::{Counter, counter};
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::timeout;
use tracing::info;

use super::body::ReviewBody;
use super::definition_counters::DefinitionCounters;
use super::error::HttpError;
use super::memory::{MemoryPermit, RequestReservation, ReviewMemory};
use super::review::AdmissionReview;
use super::tumblr_metrics::TumblrMetrics;
use super::{MUTATE_DEFAULT_PATH, MUTATE_SELECTED_PATH};
use crate::catalog::Catalog;
use crate::decision::{
    Decision, DecisionNeeds, NamespaceDetails, Outcome, Policy, Skip, asks_for_namespace_default, decide_for_reply,
    needs,
};
use crate::definition::{Definition, with_deep_stack};
use crate::namespaces::{NamespaceDefaults, namespace_default};
use crate::patch::PatchText;
use crate::sources::Definitions;

/// The explanation that clients get until every watch of ConfigMaps has had its first list.
pub(super) const NOT_SYNCED_MESSAGE: &str = "Hookway has not been able to read its ConfigMaps yet; try again";

/// Answers the reviews of one server.
pub(super) struct ReviewHandler {
    definitions: Definitions,
    policy: Arc<Policy>,
    namespaces: Option<NamespaceDefaults>,
    as_tumblr: bool,
    memory: ReviewMemory,
    /// A review holds one of these locks while it renders templates. The hash of its namespace picks the lock, so that
    /// one team's slow templates seldom delay another team's.
    template_locks: [Arc<Mutex<()>>; TEMPLATE_LOCKS],
    namespace_hasher: RandomState,
    injected_reviews: Counter,
    unchanged_reviews: Counter,
    denied_reviews: Counter,
    injections: DefinitionCounters,
}

impl ReviewHandler {
    pub(super) fn new(
        definitions: Definitions,
        policy: Policy,
        namespaces: Option<NamespaceDefaults>,
        as_tumblr: bool,
    ) -> Self {
        let reviews = |result: &'static str| counter!("hookway_injector_reviews_total", "result" => result);
        Self {
            definitions,
            policy: Arc::new(policy),
            namespaces,
            as_tumblr,
            memory: ReviewMemory::new(),
            template_locks: Default::default(),
            namespace_hasher: RandomState::new(),
            injected_reviews: reviews("injected"),
            unchanged_reviews: reviews("unchanged"),
            denied_reviews: reviews("denied"),
            injections: DefinitionCounters::default(),
        }
    }

    /// Answers the review in `request`, unless that takes too long or the request is evicted to free memory.
    pub(super) async fn handle(&self, request: Request) -> Result<Response, HttpError> {
        let reservation = self.memory.reserve_request();
        tokio::select! {
            biased;
            finished = timeout(REVIEW_TIMEOUT, self.read_and_answer(request, &reservation)) => match finished {
                Ok(result) => result,
                Err(_) => Err(HttpError::new(StatusCode::REQUEST_TIMEOUT, TIMED_OUT_MESSAGE)),
            },
            () = reservation.evicted() => Err(HttpError::new(StatusCode::SERVICE_UNAVAILABLE, EVICTED_MESSAGE)),
        }
    }

    async fn read_and_answer(&self, request: Request, reservation: &RequestReservation) -> Result<Response, HttpError> {
        let is_default_path = request.uri().path() == MUTATE_DEFAULT_PATH;
        let is_selected_path = request.uri().path() == MUTATE_SELECTED_PATH;
        let body = ReviewBody::read(request, &self.memory, reservation).await?;
        let mut parse_permit = Some(self.memory.acquire_for_parsing(body.parsed_size()).await);
        let mut review = match AdmissionReview::parse_partial(body.json()) {
            Ok(review) => review,
            Err(problem) if self.as_tumblr => {
                TumblrMetrics::count_unreadable_review();
                return self.reply(&AdmissionReview::default(), &without_warnings(Outcome::Denied(problem)));
            }
            Err(problem) => return Err(HttpError::new(StatusCode::BAD_REQUEST, problem)),
        };
        let Some((partial_pod, namespace)) = review.take_new_pod() else {
            return self.reply_and_count(&review, None, &without_warnings(Outcome::Skipped(Skip::NotAsked)));
        };
        // The API server calls the default path only for a namespace that is labelled for injection.
        let expects_default = is_default_path || asks_for_namespace_default(&partial_pod);
        let decision = match self.decide(partial_pod, &namespace, expects_default, body, &mut parse_permit).await {
            // The definition that selects this pod may be in a ConfigMap that has not been read yet.
            Ok(_) if is_selected_path && !self.definitions.has_synced() => {
                without_warnings(Outcome::Denied(NOT_SYNCED_MESSAGE.into()))
            }
            Ok(decision) => decision,
            Err(problem) => without_warnings(Outcome::Denied(problem)),
        };
        self.reply_and_count(&review, Some(&namespace), &decision)
    }

    /// Decides what a new pod gets. An error means that this cannot be known, and is the reason to deny the pod.
    ///
    /// `parse_permit` covers the memory of `partial_pod` on entry, and that of the decision on return.
    async fn decide(
        &self,
        partial_pod: Value,
        namespace: &str,
        expects_default: bool,
        body: ReviewBody,
        parse_permit: &mut Option<MemoryPermit>,
    ) -> Result<Decision<PatchText>, String> {
        let (catalog, default, metadata) = match timeout(LOOKUP_TIMEOUT, self.look_up(namespace, expects_default)).await
        {
            Ok(found) => found.map_err(|error| error.to_string())?,
            Err(_) => return Err("Hookway could not read the cluster in time; try again".into()),
        };
        let details = NamespaceDetails { name: namespace, default: default.as_deref(), metadata: &metadata };
        let decision = match needs(&partial_pod, details, &catalog, &self.policy) {
            DecisionNeeds::PartialPod => decide_for_reply(Cow::Owned(partial_pod), details, &catalog, &self.policy),
            DecisionNeeds::WholePod => {
                drop(partial_pod);
                let (pod, _) = AdmissionReview::parse(body.json())?.take_new_pod().unwrap_or_default();
                decide_for_reply(Cow::Owned(pod), details, &catalog, &self.policy)
            }
            DecisionNeeds::Templates => {
                // Free the partial pod before waiting for the memory to parse the whole one.
                drop(partial_pod);
                *parse_permit = None;
                let (decision, permit) =
                    self.decide_with_templates(body, namespace, default, metadata, catalog).await?;
                *parse_permit = Some(permit);
                decision
            }
        };
        match decision.outcome {
            // The missing definition may be in a ConfigMap that has not been read yet.
            Outcome::Skipped(Skip::Missing(_)) if !self.definitions.has_synced() => Err(NOT_SYNCED_MESSAGE.into()),
            _ => Ok(decision),
        }
    }

    /// Returns the catalog, the namespace's default, and its metadata if a definition reads that.
    async fn look_up(
        &self,
        namespace: &str,
        expects_default: bool,
    ) -> Result<(Arc<Catalog>, Option<String>, Value), ApiError> {
        self.definitions.wait_for_first_attempt().await;
        let catalog = self.definitions.catalog();
        let Some(namespaces) = &self.namespaces else { return Ok((catalog, None, Value::Null)) };
        if catalog.visible_in(namespace).any(Definition::reads_namespace) {
            let mut object = namespaces.fetch(namespace).await?;
            return Ok((catalog, namespace_default(&object), object["metadata"].take()));
        }
        let default =
            if expects_default { namespaces.cached_or_fetch(namespace).await? } else { namespaces.cached(namespace) };
        Ok((catalog, default, Value::Null))
    }

    /// Parses the whole pod and decides on it in another thread, and returns the decision with the permit that covers
    /// its memory. A template can run for a second, and the runtime's own threads also serve DNS and the watches.
    async fn decide_with_templates(
        &self,
        body: ReviewBody,
        namespace: &str,
        default: Option<String>,
        metadata: Value,
        catalog: Arc<Catalog>,
    ) -> Result<(Decision<PatchText>, MemoryPermit), String> {
        let lock_index = self.namespace_hasher.hash_one(namespace) as usize % TEMPLATE_LOCKS;
        let lock = self.template_locks[lock_index].clone().lock_owned().await;
        let permit = self.memory.acquire_for_parsing(body.parsed_size() * TEMPLATE_POD_COPIES + TEMPLATE_BYTES).await;
        let policy = self.policy.clone();
        // The thread runs on even if the review times out, so it owns the lock and the permit.
        let work = move || {
            let _lock = lock;
            let (pod, namespace) = AdmissionReview::parse(body.json())?.take_new_pod().unwrap_or_default();
            let details = NamespaceDetails { name: &namespace, default: default.as_deref(), metadata: &metadata };
            Ok((decide_for_reply(Cow::Owned(pod), details, &catalog, &policy), permit))
        };
        tokio::task::spawn_blocking(|| with_deep_stack(work)?).await.map_err(|error| error.to_string())?
    }

    /// Builds the reply, and records its outcome in the metrics and the log.
    fn reply_and_count(
        &self,
        review: &AdmissionReview,
        namespace: Option<&str>,
        decision: &Decision<PatchText>,
    ) -> Result<Response, HttpError> {
        let response = self.reply(review, decision)?;
        match &decision.outcome {
            Outcome::Injected { names, .. } => {
                self.injected_reviews.increment(1);
                self.injections.count(names);
            }
            Outcome::Skipped(_) => self.unchanged_reviews.increment(1),
            Outcome::Denied(reason) => {
                info!(namespace, "denied a pod: {reason:.500}");
                self.denied_reviews.increment(1);
            }
        }
        if self.as_tumblr {
            TumblrMetrics::count_outcome(&decision.outcome);
        }
        Ok(response)
    }

    /// Builds the reply. It fails if the reply is large, and the budget for large replies is used up.
    fn reply(&self, review: &AdmissionReview, decision: &Decision<PatchText>) -> Result<Response, HttpError> {
        let mut json = review.reply(decision);
        if json.len() <= LARGEST_SMALL_REPLY {
            return Ok(http::respond(StatusCode::OK, "application/json", json));
        }
        json.shrink_to_fit();
        let Some(permit) = self.memory.try_acquire_for_large_reply(json.len()) else {
            return Err(HttpError::new(StatusCode::SERVICE_UNAVAILABLE, REPLIES_UNREAD_MESSAGE));
        };
        let mut response = http::respond(StatusCode::OK, "application/json", Vec::new());
        *response.body_mut() = Full::new(Bytes::from_owner(LargeReply { json, _permit: permit }));
        Ok(response)
    }
}

/// The body of a reply, which keeps its memory permit until the connection has sent it.
struct LargeReply {
    json: Vec<u8>,
    _permit: MemoryPermit,
}

impl AsRef<[u8]> for LargeReply {
    fn as_ref(&self) -> &[u8] {
        &self.json
    }
}

fn without_warnings(outcome: Outcome<PatchText>) -> Decision<PatchText> {
    Decision { outcome, warnings: Vec::new() }
}

/// The time for a review to arrive and be answered, including any wait for memory.
const REVIEW_TIMEOUT: Duration = Duration::from_secs(10);
/// The time for the first list of ConfigMaps and the lookup of the pod's namespace.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);
const LARGEST_SMALL_REPLY: usize = 16 << 10;
const TEMPLATE_LOCKS: usize = 32;
/// Rendering holds the pod, the template engine's copy of it, and the engine's copies of its annotations and labels.
const TEMPLATE_POD_COPIES: usize = 3;
/// The memory for what a template can allocate within its fuel, for its output, and for the patch made from that.
const TEMPLATE_BYTES: usize = 6 << 20;

const TIMED_OUT_MESSAGE: &str = "the review did not arrive, or finish, in time";
const EVICTED_MESSAGE: &str = "the memory for reviews ran out, and this was the oldest one; try again";
const REPLIES_UNREAD_MESSAGE: &str = "too many large replies have not been read by their clients; try again";
