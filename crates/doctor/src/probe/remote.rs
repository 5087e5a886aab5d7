//! Having the API server call a webhook, for when the doctor cannot dial as the API server does.
//!
//! The API server reports a failed call only as a message, so this module has to match on the API server's wording.

use std::time::Duration;

use hookway_base::text::root_cause;
use hookway_cluster::Kind;
use hookway_cluster::admission::Admission;
use hookway_cluster::callers::{CallKind, CustomResource};
use kube::Client;
use kube::api::PostParams;
use kube::core::Request;
use tokio::time::timeout;

use super::result::{CallResult, NEEDS_CLIENT_CERTIFICATE};
use super::sample::SampleObject;
use crate::finding::Code;
use crate::inventory::Inventory;
use crate::problem::Problem;
use crate::source::collection_path;
use crate::symptom::problem_from_message;
use crate::webhook::Webhook;

/// Makes a request that causes the API server to call `webhook`, and that changes nothing.
///
/// If no such request shows anything, this falls back on testing whether the API server reaches the webhook's pod.
pub(super) async fn call_through_api_server(client: &Client, webhook: &Webhook, inventory: &Inventory) -> CallResult {
    let real_call = async {
        match &webhook.call.kind {
            CallKind::Admission(admission) => create_dry_run(client, webhook, admission, inventory).await,
            CallKind::Conversion { resource, .. } => read_converted(client, resource).await,
            CallKind::Aggregation { unavailable_message: Some(message) } => {
                Some(classify_failure(message, Code::ApiUnavailable))
            }
            CallKind::Aggregation { unavailable_message: None } => {
                Some(CallResult::Succeeded("the API server finds it available".into()))
            }
        }
    };
    let fallback = reach_pod(client, webhook);
    tokio::pin!(real_call, fallback);
    // The result of the real call always wins. The fallback starts beside it only to save time.
    let result = tokio::select! {
        biased;
        result = &mut real_call => if result.is_some() { result } else { fallback.await },
        fallback_result = &mut fallback => real_call.await.or(fallback_result),
    };
    result.unwrap_or_else(|| {
        CallResult::Inconclusive("no request through the API server could show whether it works".into())
    })
}

enum ApiReply {
    Success { body: String },
    Failure { status: u16, message: String },
    TimedOut,
}

/// Creates a sample object in a dry run. It returns `None` if the reply does not show whether the webhook was called.
async fn create_dry_run(
    client: &Client,
    webhook: &Webhook,
    admission: &Admission,
    inventory: &Inventory,
) -> Option<CallResult> {
    if !admission.allows_dry_run() {
        return None;
    }
    let sample = SampleObject::matching(admission, inventory)?;
    let path = collection_path(&sample.group, &sample.version, sample.namespace.as_deref(), &sample.plural);
    let params = PostParams { dry_run: true, field_manager: None };
    let request = Request::new(path).create(&params, sample.to_json().to_string().into()).ok()?;

    let title = webhook.title();
    let creation = format!("a dry-run creation of a {}", sample.kind);
    let was_called = CallResult::Succeeded(format!("the API server called it for {creation}"));
    // The API server ignores the failure of a webhook that fails open, and may skip one that has matchConditions.
    let cannot_be_bypassed = admission.fails_closed() && !admission.has_conditions();
    let is_mutating = webhook.object_kind == Kind::MutatingWebhookConfiguration;
    match send(client, request).await {
        ApiReply::Failure { message, .. } if message.contains(&format!("failed calling {title}")) => {
            // An EOF comes from a handler that panics, or from a pod that serves no TLS. If `services/proxy` gets a
            // reply from the pod, it serves TLS.
            let has_panicked = message.ends_with(": EOF")
                && matches!(reach_pod(client, webhook).await, Some(CallResult::Inconclusive(_)));
            Some(if has_panicked { sample_may_be_at_fault(&message) } else { classify_dry_run_failure(&message) })
        }
        ApiReply::Failure { message, .. } if message.contains(&format!("{title} denied")) => Some(was_called),
        // The object was found invalid, and validation comes after mutation.
        ApiReply::Failure { status: 422, .. } if cannot_be_bypassed && is_mutating => Some(was_called),
        ApiReply::Success { .. } if cannot_be_bypassed => Some(was_called),
        ApiReply::Failure { .. } | ApiReply::Success { .. } => None,
        ApiReply::TimedOut => {
            let admissions = inventory.webhooks.iter().filter_map(Webhook::admission);
            if admissions.filter(|other| sample.is_matched_by(other, inventory)).count() != 1 {
                return None;
            }
            let seconds = REQUEST_TIMEOUT.as_secs();
            let evidence = format!("{creation}, which no other webhook sees, got no answer in {seconds} s");
            Some(CallResult::Failed(Problem::new(Code::ConnectTimeout, evidence)))
        }
    }
}

/// Reads one custom object in a version that it is not stored in, which makes the API server convert it.
async fn read_converted(client: &Client, resource: &CustomResource) -> Option<CallResult> {
    let version = &resource.versions.iter().find(|version| version.served && !version.storage)?.name;
    let path = collection_path(&resource.group, version, None, &resource.plural);
    match get(client, &format!("{path}?limit=1")).await? {
        ApiReply::Failure { message, .. } if message.contains("conversion webhook for") => {
            Some(classify_failure(&message, Code::BadReply))
        }
        ApiReply::Success { body } if !body.contains(r#""items":[]"#) => {
            Some(CallResult::Succeeded(format!("the API server converted an object to {version}")))
        }
        _ => None,
    }
}

/// Has the API server dial one of the webhook's pods, through the `services/proxy` subresource.
///
/// That does not verify the pod's certificate or call the webhook, so the best possible result is `Inconclusive`.
async fn reach_pod(client: &Client, webhook: &Webhook) -> Option<CallResult> {
    let service = webhook.service()?;
    let services = collection_path("", "v1", Some(service.namespace()), "services");
    match get(client, &format!("{services}/https:{}:{}/proxy/", service.name(), webhook.port())).await? {
        ApiReply::Failure { message, .. } if message.contains("error trying to reach service") => {
            Some(classify_service_proxy_failure(&message))
        }
        // These may come from the API server itself, and so say nothing about the pod.
        ApiReply::Failure { status: 401 | 403 | 500.., .. } => None,
        ApiReply::Failure { .. } | ApiReply::Success { .. } => {
            Some(CallResult::Inconclusive("the API server reaches its pod, but no call to it could be made".into()))
        }
        ApiReply::TimedOut => {
            let seconds = REQUEST_TIMEOUT.as_secs();
            let evidence = format!("the API server's proxy got no answer from its pod in {seconds} s");
            Some(CallResult::Failed(Problem::new(Code::ConnectTimeout, evidence)))
        }
    }
}

fn classify_dry_run_failure(message: &str) -> CallResult {
    // These are client-go's words for a status 500 and a status 400 from the webhook.
    if message.contains("an error on the server (") || message.contains("the server rejected our request") {
        sample_may_be_at_fault(message)
    } else {
        classify_failure(message, Code::BadReply)
    }
}

/// Reports a failure as a warning, because the webhook may fail only on the sample object.
fn sample_may_be_at_fault(message: &str) -> CallResult {
    CallResult::Failed(Problem::new(Code::BadReply, quote_api_server(message)).into_warning())
}

fn classify_service_proxy_failure(message: &str) -> CallResult {
    // `services/proxy` does not present the client certificate that the API server has for webhooks.
    let alerts = ["certificate required", "bad certificate", "unknown certificate authority"];
    if alerts.iter().any(|alert| message.contains(&format!("remote error: tls: {alert}"))) {
        return CallResult::Inconclusive(NEEDS_CLIENT_CERTIFICATE.into());
    }
    classify_failure(message, Code::ConnectRefused)
}

fn classify_failure(message: &str, default_code: Code) -> CallResult {
    CallResult::Failed(problem_from_message(message, default_code, quote_api_server(message)))
}

fn quote_api_server(message: &str) -> String {
    format!("the API server says: {message:.600}")
}

/// Sends a GET. It returns `None` if `path`, which holds names from the cluster's objects, is not a valid URI.
async fn get(client: &Client, path: &str) -> Option<ApiReply> {
    let request = hyper::Request::get(path).body(Vec::new()).ok()?;
    Some(send(client, request).await)
}

async fn send(client: &Client, request: hyper::Request<Vec<u8>>) -> ApiReply {
    match timeout(REQUEST_TIMEOUT, client.request_text(request)).await {
        Ok(Ok(body)) => ApiReply::Success { body },
        Ok(Err(kube::Error::Api(status))) => ApiReply::Failure { status: status.code, message: status.message },
        Ok(Err(error)) => ApiReply::Failure { status: 500, message: root_cause(&error) },
        Err(_) => ApiReply::TimedOut,
    }
}

const REQUEST_TIMEOUT: Duration = Duration::from_secs(6);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::finding::Severity;

    fn code_and_severity(result: CallResult) -> Option<(Code, Severity)> {
        match result {
            CallResult::Failed(problem) => Some((problem.code, problem.severity)),
            CallResult::Succeeded(_) | CallResult::Inconclusive(_) => None,
        }
    }

    #[test]
    fn what_the_test_itself_may_have_caused_is_no_error() {
        for message in [
            r#"an error on the server ("db: connection refused") has prevented the request from succeeding"#,
            "failed to call webhook: the server rejected our request for an unknown reason",
        ] {
            assert_eq!(code_and_severity(classify_dry_run_failure(message)), Some((Code::BadReply, Severity::Warning)));
        }
        let alert = "remote error: tls: certificate required";
        assert_eq!(code_and_severity(classify_service_proxy_failure(alert)), None);
        assert_eq!(code_and_severity(classify_dry_run_failure(alert)), Some((Code::TlsHandshake, Severity::Error)));
    }
}
