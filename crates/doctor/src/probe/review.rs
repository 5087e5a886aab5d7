//! The doctor's own dry-run review to one pod, whose reply it checks as an API server does.
//!
//! The API server keeps using a connection that works, so its own call says nothing about a webhook's other pods.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use hookway_base::net::http;
use hookway_cluster::Kind;
use hookway_cluster::callers::CallKind;
use hyper::header::{ACCEPT, CONTENT_TYPE, HOST, USER_AGENT};
use hyper::{Method, StatusCode};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use super::connect::Dialer;
use super::result::{NEEDS_CLIENT_CERTIFICATE, ReviewOutcome};
use super::sample::{Operation, SampleWrite};
use super::tls::connect_tls;
use crate::dial_plan::Dial;
use crate::finding::Code;
use crate::inventory::Inventory;
use crate::problem::Problem;
use crate::text::authority;
use crate::webhook::Webhook;

/// The request that each pod of a webhook is sent.
pub(super) struct Exchange {
    pub(super) method: Method,
    pub(super) path: String,
    /// The review. An aggregated API has none, and is asked for its discovery document.
    review: Option<Value>,
}

impl Exchange {
    /// Makes the request for `webhook`. The error says why there is none.
    pub(super) fn for_webhook(webhook: &Webhook, inventory: &Inventory) -> Result<Self, String> {
        if webhook.is_aggregated_api() {
            return Ok(Self { method: Method::GET, path: webhook.discovery_path(), review: None });
        }
        if webhook.admission().is_some_and(|admission| !admission.allows_dry_run()) {
            return Err("it has side effects, so it was sent no review".into());
        }
        let review = build_review(webhook, inventory).ok_or("the doctor cannot make up a review that it takes")?;
        Ok(Self { method: Method::POST, path: webhook.call.path.clone(), review: Some(review) })
    }

    pub(super) fn body(&self) -> String {
        self.review.as_ref().map(Value::to_string).unwrap_or_default()
    }

    /// Sends the request from this host, on a new connection.
    pub(super) async fn send(
        &self,
        webhook: &Webhook,
        dial: &Dial,
        dialer: &Dialer<'_>,
        deadline: Instant,
    ) -> ReviewOutcome {
        // A dial that fails is reported by its own probe.
        let stream = match timeout_at(deadline.min(Instant::now() + CONNECT_TIMEOUT), connect_tls(dialer, dial)).await {
            Ok(Ok(stream)) => stream,
            Ok(Err(error)) => return ReviewOutcome::NotSent(error.to_string()),
            Err(_) => return ReviewOutcome::NotSent("no connection was made in time".into()),
        };
        let send = async {
            let request = hyper::Request::builder()
                .method(self.method.clone())
                .uri(format!("{}?timeout={}s", self.path, webhook.timeout().as_secs()))
                .header(HOST, authority(&dial.server_name, webhook.port()))
                .header(USER_AGENT, CLIENT_NAME)
                .header(CONTENT_TYPE, "application/json")
                .header(ACCEPT, "application/json, */*")
                .body(self.body().into())
                .map_err(|error| ReviewOutcome::NotSent(error.to_string()))?;
            match http::exchange(stream, request).await {
                Ok(reply) => Ok((reply.status(), reply.into_body())),
                // In TLS 1.3 the alert arrives after the handshake, so it is seen only in the text of rustls's error.
                Err(error) if error.contains("received fatal alert") => {
                    Err(ReviewOutcome::NotSent(NEEDS_CLIENT_CERTIFICATE.into()))
                }
                Err(error) => Err(Self::broken_off(&error)),
            }
        };
        self.judge(webhook, send, Duration::ZERO, deadline).await
    }

    /// Waits for the status and the body that `send` gives, and checks them.
    ///
    /// `detour` is the time that the doctor's way to the pod adds to the webhook's timeout.
    pub(super) async fn judge(
        &self,
        webhook: &Webhook,
        send: impl Future<Output = Result<(StatusCode, Bytes), ReviewOutcome>>,
        detour: Duration,
        deadline: Instant,
    ) -> ReviewOutcome {
        let started = Instant::now();
        let own_timeout = started + webhook.timeout() + detour;
        let (status, body) = match timeout_at(deadline.min(own_timeout), send).await {
            Ok(Ok(reply)) => reply,
            Ok(Err(outcome)) => return outcome,
            Err(_) if deadline < own_timeout => return ReviewOutcome::Unanswered(started.elapsed()),
            Err(_) => {
                let seconds = webhook.timeout().as_secs();
                let evidence =
                    format!("it can be reached, but gave a review no reply within its timeout of {seconds} s");
                return ReviewOutcome::Failed(Problem::new(Code::CallTimeout, evidence));
            }
        };
        let result = match &self.review {
            Some(review) => check_reply(webhook, review, status, &body),
            None if status.is_server_error() => {
                Err(Problem::new(Code::BadReply, format!("a read of {} got {status}", self.path)).into_warning())
            }
            // An aggregated API does not know who the doctor is, so a refusal is an answer too.
            None => Ok(()),
        };
        match result {
            Ok(()) => ReviewOutcome::Answered(started.elapsed()),
            Err(problem) if matches!(status.as_u16(), 400 | 500) => ReviewOutcome::Choked(problem),
            Err(problem) => ReviewOutcome::Failed(problem),
        }
    }

    /// The outcome when the connection ends with `error` before the reply.
    pub(super) fn broken_off(error: &str) -> ReviewOutcome {
        let evidence = format!("a dry-run review got no reply: {error:.300}");
        ReviewOutcome::Choked(Problem::new(Code::BadReply, evidence).into_warning())
    }
}

/// Builds an AdmissionReview of a sample object, or a ConversionReview of no objects.
fn build_review(webhook: &Webhook, inventory: &Inventory) -> Option<Value> {
    let version = webhook.review_version()?;
    let uid = format!("{CLIENT_NAME}-{:016x}", fastrand::u64(..));
    match &webhook.call.kind {
        CallKind::Aggregation { .. } => None,
        CallKind::Conversion { resource, .. } => {
            let desired_version = format!("{}/{}", resource.group, resource.versions.first()?.name);
            Some(json!({
                "apiVersion": format!("apiextensions.k8s.io/{version}"),
                "kind": "ConversionReview",
                "request": {"uid": uid, "desiredAPIVersion": desired_version, "objects": []},
            }))
        }
        CallKind::Admission(admission) => {
            // The request of `scale` is about another kind than its resource, and is not made up.
            let samples = SampleWrite::matching(admission, inventory).into_iter();
            let samples = samples.filter(|sample| sample.operation != Operation::UpdateScale);
            // This is the kind of the dry run too, where that is a built-in one, so that the two can be compared.
            let sample = samples
                .min_by_key(|sample| (sample.operation, sample.is_custom, sample.obstacles(webhook, inventory)))?;
            let (has_object, has_old_object, options) = match sample.operation {
                Operation::Create => (true, false, "CreateOptions"),
                Operation::Delete => (false, true, "DeleteOptions"),
                _ => (true, true, "UpdateOptions"),
            };
            let kind = json!({"group": sample.group, "version": sample.version, "kind": sample.kind});
            let resource = json!({"group": sample.group, "version": sample.version, "resource": sample.plural});
            Some(json!({
                "apiVersion": format!("admission.k8s.io/{version}"),
                "kind": "AdmissionReview",
                "request": {
                    "uid": uid,
                    "kind": kind,
                    "resource": resource,
                    "requestKind": kind,
                    "requestResource": resource,
                    "subResource": sample.operation.subresource(),
                    "requestSubResource": sample.operation.subresource(),
                    "name": sample.name,
                    "namespace": sample.namespace,
                    "operation": sample.operation.name(),
                    "userInfo": {"username": CLIENT_NAME},
                    "object": has_object.then(|| sample.to_json()),
                    "oldObject": has_old_object.then(|| sample.to_json()),
                    "dryRun": true,
                    "options": {"apiVersion": "meta.k8s.io/v1", "kind": options, "dryRun": ["All"]},
                },
            }))
        }
    }
}

/// Checks that the API server would accept the reply to `review`. A denial is an acceptable reply.
///
/// The evidence never quotes the body, because it could hold anything.
fn check_reply(webhook: &Webhook, review: &Value, status: StatusCode, body: &[u8]) -> Result<(), Problem> {
    let bad_reply =
        |what: &str| Problem::new(Code::BadReply, format!("a dry-run review to {} got {what}", webhook.call.path));
    let wrong_version = |defect: &str| {
        let evidence = format!("it is sent {} reviews, and its reply {defect}", review["apiVersion"]);
        Problem::new(Code::ReviewVersion, evidence)
    };
    match status.as_u16() {
        200..=206 => {}
        404 | 405 => return Err(bad_reply(&status.to_string())),
        // The webhook may object only to the sample object, or to a client that is not the API server.
        _ => return Err(bad_reply(&status.to_string()).into_warning()),
    }
    let reply: Value = serde_json::from_slice(body).map_err(|_| bad_reply("a reply that is not JSON"))?;
    let response = &reply["response"];
    if !response.is_object() {
        return Err(bad_reply("a reply with no `response`"));
    }

    // Of a v1beta1 reply, the API server checks neither the apiVersion, the kind, the uid nor the patchType.
    if review["apiVersion"].as_str().is_some_and(|version| version.ends_with("beta1")) {
        return Ok(());
    }
    if let Some(field) = ["apiVersion", "kind"].into_iter().find(|field| reply[field] != review[field]) {
        return Err(wrong_version(&match reply[field].as_str() {
            Some(found) => format!("has the {field} \"{found:.60}\""),
            None => format!("has no {field}"),
        }));
    }
    if response["uid"] != review["request"]["uid"] {
        return Err(wrong_version("does not echo the request's uid"));
    }
    let patch = response["patch"].as_str().filter(|patch| !patch.is_empty());
    match (patch, response["patchType"].as_str()) {
        (None, None) => Ok(()),
        _ if webhook.object_kind == Kind::ValidatingWebhookConfiguration => {
            Err(bad_reply("a patch, which a validating webhook may not send"))
        }
        (Some(patch), Some("JSONPatch")) if is_base64_json_patch(patch) => Ok(()),
        (Some(_), Some(_)) => Err(bad_reply("a patch that is not a JSONPatch in base64")),
        _ => Err(wrong_version("has only one of patch and patchType")),
    }
}

/// Whether `patch` decodes to a list of operations. Go writes an empty list as `null`.
fn is_base64_json_patch(patch: &str) -> bool {
    let Ok(json) = BASE64_STANDARD.decode(patch) else { return false };
    matches!(serde_json::from_slice(&json), Ok(Value::Array(_) | Value::Null))
}

/// The name by which a webhook's own log can tell the doctor's reviews from real ones.
const CLIENT_NAME: &str = "hookway-doctor";
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replies_are_held_to_the_rules_of_their_version() {
        let configuration = json!({"metadata": {"name": "a"}, "webhooks": [{"clientConfig": {"url": "https://a/b"}}]});
        let configuration = serde_json::from_value(configuration).unwrap();
        let webhook = Webhook::all_in(Kind::MutatingWebhookConfiguration, configuration).next().unwrap();
        let code_for = |version: &str, reply: &Value| {
            let review = json!({"apiVersion": version, "kind": "AdmissionReview", "request": {"uid": "1"}});
            let result = check_reply(&webhook, &review, StatusCode::OK, reply.to_string().as_bytes());
            result.err().map(|problem| problem.code)
        };

        let bare_reply = json!({"response": {"allowed": true}});
        assert_eq!(code_for("v1beta1", &bare_reply), None);
        assert_eq!(code_for("v1", &bare_reply), Some(Code::ReviewVersion));
        for (response, expected) in [
            (json!({"uid": "1", "allowed": false}), None),
            (json!({"uid": "1", "patch": "W10=", "patchType": "JSONPatch"}), None),
            (json!({"uid": "2"}), Some(Code::ReviewVersion)),
            (json!({"uid": "1", "patch": "W10="}), Some(Code::ReviewVersion)),
            (json!({"uid": "1", "patch": "[]", "patchType": "JSONPatch"}), Some(Code::BadReply)),
            (json!(null), Some(Code::BadReply)),
        ] {
            let reply = json!({"apiVersion": "v1", "kind": "AdmissionReview", "response": response});
            assert_eq!(code_for("v1", &reply), expected, "{response}");
        }
    }
}
