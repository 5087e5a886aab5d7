//! Sending a dry-run review, and checking the reply as an API server does.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use hookway_base::http;
use hyper::StatusCode;
use hyper::header::{ACCEPT, CONTENT_TYPE, HOST, USER_AGENT};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::diagnose::{CallResult, Problem};
use crate::dial_plan::{Dial, authority};
use crate::finding::Code;
use crate::inventory::Inventory;
use crate::probe::Dialer;
use crate::probe::sample::SampleObject;
use crate::webhook::{Webhook, WebhookType};

/// `None` for what takes no reviews.
pub(crate) async fn probe(
    webhook: &Webhook,
    dial: &Dial,
    network: &Dialer<'_>,
    inventory: &Inventory,
) -> Option<CallResult> {
    if webhook.admission().is_some_and(|admission| !admission.allows_dry_run()) {
        return Some(CallResult::Unknown("it has side effects, so it was sent no review".into()));
    }
    let review = review(webhook, inventory)?;
    let patience = webhook.admission().map_or(LIMIT, |admission| admission.timeout());
    let request = hyper::Request::post(format!("{}?timeout={}s", webhook.path, patience.as_secs()))
        .header(HOST, authority(&dial.server_name, dial.port))
        .header(USER_AGENT, "hookway-doctor")
        .header(CONTENT_TYPE, "application/json")
        .header(ACCEPT, "application/json, */*");
    let sending = async {
        let request = request.body(review.to_string().into()).map_err(|error| error.to_string())?;
        http::exchange(network.open(dial).await.map_err(|fault| fault.to_string())?, request).await
    };
    Some(match timeout(patience.min(LIMIT), sending).await {
        Ok(Ok(reply)) => check(webhook, &review, reply.status(), reply.body())
            .map_or_else(CallResult::Bad, |()| CallResult::Good("it answers a dry-run review".into())),
        Ok(Err(error)) if error.contains("CertificateRequired") => {
            CallResult::Unknown("it asks for the API server's client certificate".into())
        }
        Ok(Err(error)) => CallResult::Bad(
            Problem::new(Code::BadReply, format!("a dry-run review got no reply: {error}")).as_warning(),
        ),
        Err(_) => {
            let problem = Problem::new(
                Code::BadReply,
                format!("a dry-run review got no reply in {} s", patience.min(LIMIT).as_secs()),
            );
            CallResult::Bad(if patience > LIMIT { problem.as_warning() } else { problem })
        }
    })
}

/// The version that the API server would send: the first that it knows. An error is what was offered instead.
pub(crate) fn version(webhook: &Webhook) -> Result<String, Vec<String>> {
    let offered = match &webhook.purpose {
        WebhookType::Admission(admission) => admission.admission_review_versions.clone(),
        WebhookType::Conversion(crd) => {
            serde_json::from_value(crd.conversion["webhook"]["conversionReviewVersions"].clone()).ok()
        }
        WebhookType::Aggregation { .. } => None,
    };
    let offered = offered.unwrap_or_else(|| vec!["v1".into()]);
    offered.iter().find(|version| ["v1", "v1beta1"].contains(&version.as_str())).cloned().ok_or(offered)
}

fn review(webhook: &Webhook, inventory: &Inventory) -> Option<Value> {
    let (version, uid) = (version(webhook).ok()?, format!("hookway-doctor-{:016x}", fastrand::u64(..)));
    match &webhook.purpose {
        WebhookType::Aggregation { .. } => None,
        WebhookType::Conversion(crd) => Some(json!({
            "apiVersion": format!("apiextensions.k8s.io/{version}"),
            "kind": "ConversionReview",
            "request": {"uid": uid, "desiredAPIVersion": format!("{}/{}", crd.group, crd.versions.first()?.name), "objects": []},
        })),
        WebhookType::Admission(admission) => {
            let sample = SampleObject::seen_by(admission, inventory).unwrap_or_else(SampleObject::any);
            let kind = json!({"group": sample.group, "version": sample.version, "kind": sample.kind});
            let resource = json!({"group": sample.group, "version": sample.version, "resource": sample.plural});
            let request = json!({
                "uid": uid,
                "kind": kind,
                "resource": resource,
                "requestKind": kind,
                "requestResource": resource,
                "name": SampleObject::NAME,
                "namespace": sample.namespace,
                "operation": "CREATE",
                "userInfo": {"username": "hookway-doctor"},
                "object": sample.object(),
                "dryRun": true,
                "options": {"apiVersion": "meta.k8s.io/v1", "kind": "CreateOptions", "dryRun": ["All"]},
            });
            Some(
                json!({"apiVersion": format!("admission.k8s.io/{version}"), "kind": "AdmissionReview", "request": request}),
            )
        }
    }
}

/// A denial is a good reply. The body is never quoted, since it can hold anything.
fn check(webhook: &Webhook, review: &Value, status: StatusCode, body: &[u8]) -> Result<(), Problem> {
    let bad = |what: &str| Problem::new(Code::BadReply, format!("a dry-run review to {} got {what}", webhook.path));
    match status.as_u16() {
        200..=206 => {}
        404 | 405 => return Err(bad(&status.to_string())),
        // It may be the made-up request, or the made-up caller, that it objects to.
        _ => return Err(bad(&status.to_string()).as_warning()),
    }
    let reply: Value = serde_json::from_slice(body).map_err(|_| bad("a reply that is not JSON"))?;
    let response = reply
        .get("response")
        .filter(|response| response.is_object())
        .ok_or_else(|| bad("a reply with no `response`"))?;
    if review["apiVersion"].as_str().is_some_and(|version| version.ends_with("beta1")) {
        return Ok(());
    }
    let wrong = |what: String| {
        Err(Problem::new(
            Code::ReviewVersion,
            format!("it is sent {} reviews, and its reply {what}", review["apiVersion"]),
        ))
    };
    if let Some(field) = ["apiVersion", "kind"].into_iter().find(|field| reply[field] != review[field]) {
        return wrong(
            reply[field].as_str().map_or(format!("has no {field}"), |found| format!("has the {field} \"{found:.60}\"")),
        );
    }
    if response["uid"] != review["request"]["uid"] {
        return wrong("does not echo the request's uid".into());
    }
    let patch = response["patch"].as_str().filter(|patch| !patch.is_empty());
    let is_list = |patch: &str| {
        BASE64_STANDARD.decode(patch).is_ok_and(|json| serde_json::from_slice::<Option<Vec<Value>>>(&json).is_ok())
    };
    match (patch, response["patchType"].as_str()) {
        (None, None) => Ok(()),
        _ if webhook.kind.starts_with("Validating") => Err(bad("a patch, which a validating webhook may not send")),
        (Some(patch), Some("JSONPatch")) if is_list(patch) => Ok(()),
        (Some(_), Some(_)) => Err(bad("a patch that is not a JSONPatch in base64")),
        _ => wrong("has only one of patch and patchType".into()),
    }
}

const LIMIT: Duration = Duration::from_secs(6);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::webhook::Configuration;

    #[test]
    fn replies_are_held_to_the_rules_of_their_version() {
        let configuration = json!({"metadata": {"name": "a"}, "webhooks": [{"clientConfig": {"url": "https://a/b"}}]});
        let configuration: Configuration = serde_json::from_value(configuration).unwrap();
        let webhook = configuration.webhooks("MutatingWebhookConfiguration").next().unwrap();
        let code = |version: &str, reply: &Value| {
            let review = json!({"apiVersion": version, "kind": "AdmissionReview", "request": {"uid": "1"}});
            check(&webhook, &review, StatusCode::OK, reply.to_string().as_bytes()).err().map(|problem| problem.code)
        };
        let v1 = |response: Value| json!({"apiVersion": "v1", "kind": "AdmissionReview", "response": response});
        let bare = json!({"response": {"allowed": true}});
        assert_eq!(code("v1beta1", &bare), None);
        assert_eq!(code("v1", &bare), Some(Code::ReviewVersion));
        for (response, expected) in [
            (json!({"uid": "1", "allowed": false}), None),
            (json!({"uid": "1", "patch": "W10=", "patchType": "JSONPatch"}), None),
            (json!({"uid": "2"}), Some(Code::ReviewVersion)),
            (json!({"uid": "1", "patch": "W10="}), Some(Code::ReviewVersion)),
            (json!({"uid": "1", "patch": "[]", "patchType": "JSONPatch"}), Some(Code::BadReply)),
            (json!(null), Some(Code::BadReply)),
        ] {
            assert_eq!(code("v1", &v1(response.clone())), expected, "{response}");
        }
    }
}
