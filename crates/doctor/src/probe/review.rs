//! Sending a webhook a dry-run review from this host, and checking the reply as an API server does.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use hookway_base::net::http;
use hookway_cluster::Kind;
use hookway_cluster::admission::Admission;
use hookway_cluster::callers::CallKind;
use hyper::StatusCode;
use hyper::header::{ACCEPT, CONTENT_TYPE, HOST, USER_AGENT};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::connect::Dialer;
use super::result::{CallResult, NEEDS_CLIENT_CERTIFICATE};
use super::sample::SampleObject;
use super::tls::connect_tls;
use crate::dial_plan::Dial;
use crate::finding::Code;
use crate::inventory::Inventory;
use crate::problem::Problem;
use crate::text::authority;
use crate::webhook::Webhook;

/// Sends a review over `dial`. It returns `None` if there is no review to send, as for an aggregated API.
pub(super) async fn send(
    webhook: &Webhook,
    dial: &Dial,
    dialer: &Dialer<'_>,
    inventory: &Inventory,
) -> Option<CallResult> {
    if webhook.admission().is_some_and(|admission| !admission.allows_dry_run()) {
        return Some(CallResult::Inconclusive("it has side effects, so it was sent no review".into()));
    }
    let review = build_review(webhook, inventory)?;
    let api_server_timeout = webhook.admission().map_or(MAX_REVIEW_TIMEOUT, Admission::timeout);
    let own_timeout = api_server_timeout.min(MAX_REVIEW_TIMEOUT);
    let exchange = async {
        let request = hyper::Request::post(format!("{}?timeout={}s", webhook.call.path, api_server_timeout.as_secs()))
            .header(HOST, authority(&dial.server_name, dial.port))
            .header(USER_AGENT, CLIENT_NAME)
            .header(CONTENT_TYPE, "application/json")
            .header(ACCEPT, "application/json, */*")
            .body(review.to_string().into())
            .map_err(|error| error.to_string())?;
        let stream = connect_tls(dialer, dial).await.map_err(|error| error.to_string())?;
        http::exchange(stream, request).await
    };
    let no_reply = |detail: String| Problem::new(Code::BadReply, format!("a dry-run review got no reply{detail}"));
    Some(match timeout(own_timeout, exchange).await {
        Ok(Ok(reply)) => match check_reply(webhook, &review, reply.status(), reply.body()) {
            Ok(()) => CallResult::Succeeded("it answers a dry-run review".into()),
            Err(problem) => CallResult::Failed(problem),
        },
        // In TLS 1.3 this alert arrives after the handshake, so it is seen only in the text of rustls's error.
        Ok(Err(error)) if error.contains("CertificateRequired") => {
            CallResult::Inconclusive(NEEDS_CLIENT_CERTIFICATE.into())
        }
        Ok(Err(error)) => CallResult::Failed(no_reply(format!(": {error}")).into_warning()),
        Err(_) => {
            let problem = no_reply(format!(" in {} s", own_timeout.as_secs()));
            // If the API server waits longer than the doctor did, it may still get a reply.
            CallResult::Failed(if api_server_timeout > own_timeout { problem.into_warning() } else { problem })
        }
    })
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
            let sample = SampleObject::matching(admission, inventory).unwrap_or_else(SampleObject::fallback);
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
                    "name": SampleObject::NAME,
                    "namespace": sample.namespace,
                    "operation": "CREATE",
                    "userInfo": {"username": CLIENT_NAME},
                    "object": sample.to_json(),
                    "dryRun": true,
                    "options": {"apiVersion": "meta.k8s.io/v1", "kind": "CreateOptions", "dryRun": ["All"]},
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
const MAX_REVIEW_TIMEOUT: Duration = Duration::from_secs(6);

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
