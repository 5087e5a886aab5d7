//! Finds out whether a case's calls work, by having the real API servers make them. It uses nothing of Hookway's.

use std::time::Duration;

use hookway_e2e::ApiClient;
use serde_json::Value;

use super::fixture::Fixture;
use super::in_parallel;
use super::setup::Caller;

/// What happened to a real request.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Outcome {
    /// The reply shows that the call was made and answered.
    Answered,
    /// The write passed, and the fail-closed webhook was not called for it.
    NotCalled,
    Failed(String),
}

impl Outcome {
    pub(super) fn is_failure(&self) -> bool {
        matches!(self, Self::Failed(_))
    }
}

/// The worst outcome of requests through each of `apis`, of which there are enough to reach every replica.
pub(super) fn call(fixture: &Fixture, apis: &[ApiClient]) -> Outcome {
    let calls_each = if fixture.ready_addresses().len() > 1 { 20 } else { 1 };
    let requests = apis.iter().flat_map(|api| std::iter::repeat_n(api, calls_each));
    let outcomes = in_parallel(requests, |api| call_once(fixture, api));
    outcomes.into_iter().max_by_key(|outcome| (outcome.is_failure(), *outcome == Outcome::NotCalled)).unwrap()
}

fn call_once(fixture: &Fixture, api: &ApiClient) -> Outcome {
    let setup = &fixture.setup;
    let group = setup.group();
    match setup.caller {
        Caller::Validating => write(fixture, api, "says no"),
        Caller::Mutating => write(fixture, api, "mutated-by"),
        // Unlike a list, this is never answered from the API server's cache.
        Caller::Conversion => read(api, &format!("/apis/{group}/v2/widgets/one"), "convertedBy"),
        Caller::Aggregation => read(api, &format!("/apis/{group}/v1/readings/now"), "servedBy"),
        Caller::Kubelet => read(api, &format!("{}/log", fixture.pod_path()), "servedBy"),
    }
}

/// Makes a dry run. `proof` is text that only the webhook can have put in the reply.
fn write(fixture: &Fixture, api: &ApiClient, proof: &str) -> Outcome {
    let setup = &fixture.setup;
    let object = &setup.object;
    let (request, body) = match setup.operation() {
        "UPDATE" => (format!("PUT {}", ApiClient::path_of(object)), object),
        "DELETE" => (format!("DELETE {}", ApiClient::path_of(object)), &Value::Null),
        _ => (format!("POST {}", ApiClient::collection_of(object)), object),
    };
    let reply = api.send(&format!("{request}?dryRun=All"), body, Duration::from_secs(60)).unwrap();
    if reply.body.contains(proof) {
        Outcome::Answered
    } else if reply.status >= 300 {
        assert!(reply.body.contains("failed calling webhook"), "{} failed by itself: {}", setup.name, reply.body);
        failure(&reply.body)
    } else if setup.webhook["failurePolicy"] == "Ignore" {
        Outcome::Failed("the write passed without the webhook".into())
    } else {
        Outcome::NotCalled
    }
}

fn read(api: &ApiClient, path: &str, proof: &str) -> Outcome {
    match api.send(&format!("GET {path}"), &Value::Null, READ_TIMEOUT) {
        Ok(reply) if reply.body.contains(proof) => Outcome::Answered,
        Ok(reply) => failure(&reply.body),
        Err(error) => Outcome::Failed(format!("no reply in {READ_TIMEOUT:?}: {error}")),
    }
}

fn failure(body: &str) -> Outcome {
    let status: Value = serde_json::from_str(body).unwrap_or_default();
    Outcome::Failed(format!("{:.300}", status["message"].as_str().unwrap_or(body).trim()))
}

/// The API server would wait 30 s for an address that never answers. No server that these reads reach is slow.
const READ_TIMEOUT: Duration = Duration::from_secs(10);
