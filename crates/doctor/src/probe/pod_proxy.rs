//! Sending a review to each of a webhook's pods through the API server, for when the doctor cannot dial them itself.
//!
//! The `pods/proxy` subresource dials the pod's own address, verifies no certificate, and presents none. So it shows
//! whether each pod answers, and not whether the API server's calls work.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::join_all;
use hyper::{Method, StatusCode};
use kube::Client;
use tokio::time::Instant;

use super::api_client::{ApiRequest, NoReply};
use super::result::{NEEDS_CLIENT_CERTIFICATE, ReviewOutcome};
use super::review::{CONNECT_TIMEOUT, Exchange};
use crate::dial_plan::{Dial, DialPlan};
use crate::finding::Code;
use crate::problem::Problem;
use crate::source::collection_path;
use crate::symptom::problem_from_message;
use crate::webhook::Webhook;

/// The way to the pods of some webhooks.
pub(super) struct PodProxy<'a> {
    client: &'a Client,
    /// The name of each pod, by its namespace and its address.
    pods: BTreeMap<(&'a str, &'a str), String>,
}

impl<'a> PodProxy<'a> {
    /// Finds the pods at the endpoints of `webhooks`.
    pub(super) async fn find_pods(
        client: &'a Client,
        webhooks: impl Iterator<Item = (&'a Webhook, &'a DialPlan)>,
        deadline: Instant,
    ) -> Self {
        let mut wanted = BTreeSet::new();
        for (webhook, plan) in webhooks {
            let Some(service) = webhook.service() else { continue };
            let endpoints = plan.endpoints().iter().take(MAX_PODS);
            wanted.extend(endpoints.map(|endpoint| (service.namespace(), endpoint.host.as_str())));
        }
        let lookups = wanted.into_iter().take(super::MAX_CONCURRENT_PROBES).map(async |(namespace, ip)| {
            let pods = collection_path("", "v1", Some(namespace), "pods");
            let list = ApiRequest::get(format!("{pods}?resourceVersion=0&fieldSelector=status.podIP%3D{ip}"));
            let pod = list.send_by(client, deadline).await.ok()?.items().pop()?;
            Some(((namespace, ip), pod["metadata"]["name"].as_str()?.to_owned()))
        });
        Self { client, pods: join_all(lookups).await.into_iter().flatten().collect() }
    }

    /// Sends `exchange`, if there is one, to the pod at `endpoint`.
    pub(super) async fn send(
        &self,
        webhook: &Webhook,
        exchange: &Result<Exchange, String>,
        endpoint: &Dial,
        deadline: Instant,
    ) -> ReviewOutcome {
        let namespace = webhook.service().map_or("", |service| service.namespace());
        let Some(pod) = self.pods.get(&(namespace, endpoint.host.as_str())) else {
            return ReviewOutcome::NotSent(format!(
                "the doctor found no pod with that address, or the webhook has more than {MAX_PODS}"
            ));
        };
        let root =
            format!("{}/https:{pod}:{}/proxy", collection_path("", "v1", Some(namespace), "pods"), endpoint.port);
        let round_trip = match self.reach(&root, endpoint, deadline.min(Instant::now() + CONNECT_TIMEOUT)).await {
            Ok(round_trip) => round_trip,
            Err(outcome) => return outcome,
        };
        let exchange = match exchange {
            Ok(exchange) => exchange,
            Err(reason) => return ReviewOutcome::NotSent(reason.clone()),
        };
        // The path is from the cluster's objects, and must not lead out of the proxy to the API server's own paths.
        if exchange.path.contains("..") || exchange.path.contains('%') {
            return ReviewOutcome::NotSent("its path cannot be sent through the API server".into());
        }
        let request = ApiRequest::new(exchange.method.clone(), format!("{root}{}", exchange.path), exchange.body());
        let send = async {
            let reply = request.send(self.client).await.map_err(|error| ReviewOutcome::NotSent(error.describe()))?;
            let message = reply.message();
            if message.contains(PROXY_FAILURE) && exchange.method == Method::POST {
                return Err(Exchange::broken_off(&message));
            }
            if is_own_refusal(&message) || message.contains(PROXY_FAILURE) {
                return Err(ReviewOutcome::NotSent(format!("{message:.300}")));
            }
            Ok((StatusCode::from_u16(reply.status).unwrap_or_default(), reply.body))
        };
        exchange.judge(webhook, send, round_trip, deadline).await
    }

    /// Asks the pod for `/`, and returns how long that took.
    ///
    /// Any answer tells a pod that is slow with reviews from one that cannot be reached.
    async fn reach(&self, root: &str, endpoint: &Dial, deadline: Instant) -> Result<Duration, ReviewOutcome> {
        let evidence = |what: &str| format!("the API server's proxy to the pod at {endpoint} {what}");
        let (message, took) = match ApiRequest::get(format!("{root}/")).send_by(self.client, deadline).await {
            Ok(reply) => (reply.message(), reply.took),
            Err(NoReply::Failed(reason)) => return Err(ReviewOutcome::NotSent(reason)),
            Err(NoReply::TimedOut(waited)) if waited < MIN_WAIT => {
                return Err(ReviewOutcome::NotSent("the doctor ran out of time".into()));
            }
            Err(timeout) => {
                let evidence = evidence(&format!("got {}", timeout.describe()));
                return Err(ReviewOutcome::Unreachable(Problem::new(Code::ConnectTimeout, evidence)));
            }
        };
        if is_own_refusal(&message) {
            return Err(ReviewOutcome::NotSent(format!("{message:.300}")));
        }
        if !message.contains(PROXY_FAILURE) {
            return Ok(took);
        }
        // The proxy sends neither the name nor the client certificate that the API server sends to a webhook.
        if message.contains("remote error: tls: ") {
            return Err(ReviewOutcome::NotSent(NEEDS_CLIENT_CERTIFICATE.into()));
        }
        let evidence = evidence(&format!("says: {message:.300}"));
        Err(ReviewOutcome::Unreachable(problem_from_message(&message, Code::ConnectRefused, evidence)))
    }
}

/// Whether `message` is the API server's own, from before it dialled the pod. Webhooks can see requests to the proxy.
fn is_own_refusal(message: &str) -> bool {
    ["pods \"", "failed calling webhook", "admission webhook \"", "address not allowed"]
        .iter()
        .any(|text| message.contains(text))
}

const PROXY_FAILURE: &str = "error trying to reach service";
/// How many pods of one webhook are tested.
const MAX_PODS: usize = 10;
/// How long a pod must have been silent to count as unreachable.
const MIN_WAIT: Duration = Duration::from_secs(3);
