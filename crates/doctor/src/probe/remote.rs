//! Having the API server make the call, for when the doctor cannot stand where it does.

use std::time::Duration;

use hookway_base::text::root_cause;
use hookway_cluster::admission::Admission;
use kube::Client;
use kube::api::PostParams;
use kube::core::Request;
use tokio::time::timeout;

use crate::diagnose::{CallResult, Problem};
use crate::finding::Code;
use crate::inventory::Inventory;
use crate::probe::sample::SampleObject;
use crate::source::collection_path;
use crate::symptom::classify;
use crate::webhook::{CrdSpec, Target, Webhook, WebhookType};

pub(crate) async fn test(client: &Client, webhook: &Webhook, inventory: &Inventory) -> CallResult {
    let call = async {
        match &webhook.purpose {
            WebhookType::Admission(admission) => dry_run(client, webhook, admission, inventory).await,
            WebhookType::Conversion(crd) => convert(client, crd).await,
            WebhookType::Aggregation { complaint: Some(complaint) } => Some(failure(complaint, Code::ApiUnavailable)),
            WebhookType::Aggregation { complaint: None } => {
                Some(CallResult::Good("the API server finds it available".into()))
            }
        }
    };
    let reaching = reach_pod(client, webhook);
    tokio::pin!(call, reaching);
    // The real call is the better witness. The other starts beside it only to save time.
    let answer = tokio::select! {
        biased;
        answer = &mut call => if answer.is_some() { answer } else { reaching.await },
        reached = &mut reaching => call.await.or(reached),
    };
    answer
        .unwrap_or_else(|| CallResult::Unknown("no request through the API server could show whether it works".into()))
}

enum Reply {
    Success(String),
    Failure { code: u16, message: String },
    None,
}

async fn dry_run(
    client: &Client,
    webhook: &Webhook,
    admission: &Admission,
    inventory: &Inventory,
) -> Option<CallResult> {
    let sample = SampleObject::seen_by(admission, inventory).filter(|_| admission.allows_dry_run())?;
    let path = collection_path(&sample.group, &sample.version, sample.namespace.as_deref(), &sample.plural);
    let request = Request::new(path)
        .create(&PostParams { dry_run: true, field_manager: None }, sample.object().to_string().into());
    let (what, title) = (format!("a dry-run creation of a {}", sample.kind), webhook.title());
    let called = CallResult::Good(format!("the API server called it for {what}"));
    let is_certain = admission.fails_closed() && !admission.has_conditions();
    match send(client, request.ok()?).await {
        Reply::Failure { message, .. } if message.contains(&format!("failed calling {title}")) => {
            // A handler that panics closes the connection, and so does a pod that serves no TLS.
            let has_hung_up = message.ends_with(": EOF");
            let serves = has_hung_up && matches!(reach_pod(client, webhook).await, Some(CallResult::Unknown(_)));
            Some(if serves { doubt(&message) } else { dry_run_failure(&message) })
        }
        Reply::Failure { message, .. } if message.contains(&format!("{title} denied")) => Some(called),
        // Validation comes after mutation.
        Reply::Failure { code: 422, .. } if is_certain && webhook.kind.starts_with("Mutating") => Some(called),
        Reply::Failure { .. } => None,
        Reply::Success(_) => is_certain.then_some(called),
        Reply::None => {
            let suspects = inventory
                .webhooks
                .iter()
                .filter_map(Webhook::admission)
                .filter(|one| sample.is_seen_by(one, inventory));
            let evidence = format!("{what}, which no other webhook sees, got no answer in {} s", LIMIT.as_secs());
            (suspects.count() == 1).then(|| CallResult::Bad(Problem::new(Code::ConnectTimeout, evidence)))
        }
    }
}

/// Reading an object in a version that it is not stored in.
async fn convert(client: &Client, crd: &CrdSpec) -> Option<CallResult> {
    let version = crd.versions.iter().find(|version| version.served && !version.storage)?;
    match get(client, &format!("{}?limit=1", collection_path(&crd.group, &version.name, None, &crd.names.plural)))
        .await?
    {
        Reply::Failure { message, .. } if message.contains("conversion webhook for") => {
            Some(failure(&message, Code::BadReply))
        }
        Reply::Success(list) if !list.contains(r#""items":[]"#) => {
            Some(CallResult::Good(format!("the API server converted an object to {}", version.name)))
        }
        _ => None,
    }
}

/// The API server's own proxy dials a pod, and does not check its certificate.
async fn reach_pod(client: &Client, webhook: &Webhook) -> Option<CallResult> {
    let Target::Service { key, port } = &webhook.target else { return None };
    let services = collection_path("", "v1", Some(key.namespace()), "services");
    match get(client, &format!("{services}/https:{}:{port}/proxy/", key.name())).await? {
        Reply::Failure { message, .. } if message.contains("error trying to reach service") => {
            Some(proxy_failure(&message))
        }
        Reply::Failure { code: 401 | 403 | 500.., .. } => None,
        Reply::Failure { .. } | Reply::Success(_) => {
            Some(CallResult::Unknown("the API server reaches its pod, but no call to it could be made".into()))
        }
        Reply::None => {
            let evidence = format!("the API server's proxy got no answer from its pod in {} s", LIMIT.as_secs());
            Some(CallResult::Bad(Problem::new(Code::ConnectTimeout, evidence)))
        }
    }
}

fn dry_run_failure(error: &str) -> CallResult {
    let statuses_500_and_400 = ["an error on the server (", "the server rejected our request"];
    if statuses_500_and_400.iter().any(|words| error.contains(words)) {
        doubt(error)
    } else {
        failure(error, Code::BadReply)
    }
}

/// The webhook may object only to the made-up object.
fn doubt(error: &str) -> CallResult {
    CallResult::Bad(Problem::new(Code::BadReply, format!("the API server says: {error:.600}")).as_warning())
}

/// The proxy does not present the certificate that the API server has for webhooks.
fn proxy_failure(error: &str) -> CallResult {
    let alerts = ["certificate required", "bad certificate", "unknown certificate authority"];
    if alerts.iter().any(|alert| error.contains(&format!("remote error: tls: {alert}"))) {
        return CallResult::Unknown("it asks for the API server's client certificate".into());
    }
    failure(error, Code::ConnectRefused)
}

fn failure(error: &str, otherwise: Code) -> CallResult {
    CallResult::Bad(Problem::new(classify(error).unwrap_or(otherwise), format!("the API server says: {error:.600}")))
}

async fn get(client: &Client, path: &str) -> Option<Reply> {
    Some(send(client, hyper::Request::get(path).body(Vec::new()).ok()?).await)
}

async fn send(client: &Client, request: hyper::Request<Vec<u8>>) -> Reply {
    match timeout(LIMIT, client.request_text(request)).await {
        Ok(Ok(body)) => Reply::Success(body),
        Ok(Err(kube::Error::Api(status))) => Reply::Failure { code: status.code, message: status.message },
        Ok(Err(error)) => Reply::Failure { code: 500, message: root_cause(&error) },
        Err(_) => Reply::None,
    }
}

const LIMIT: Duration = Duration::from_secs(6);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::finding::Severity;

    #[test]
    fn what_the_test_itself_may_have_caused_is_no_error() {
        let judged =
            |answer| if let CallResult::Bad(problem) = answer { Some((problem.code, problem.severity)) } else { None };
        let crash = r#"an error on the server ("db: connection refused") has prevented the request from succeeding"#;
        for error in [crash, "failed to call webhook: the server rejected our request for an unknown reason"] {
            assert_eq!(judged(dry_run_failure(error)), Some((Code::BadReply, Severity::Warning)));
        }
        let alert = "remote error: tls: certificate required";
        assert_eq!(judged(proxy_failure(alert)), None);
        assert_eq!(judged(dry_run_failure(alert)), Some((Code::TlsHandshake, Severity::Error)));
    }
}
