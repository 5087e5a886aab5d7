//! Having an API server call a conversion webhook or an aggregated API.

use futures_util::future::join_all;
use hookway_cluster::callers::{CallKind, CustomResource};
use kube::Client;
use tokio::time::Instant;

use super::dry_run::DryRun;
use super::metrics::{Callee, Metrics};
use super::{failed_with, worked};
use crate::finding::Code;
use crate::probe::api_client::{ApiReply, ApiRequest, NoReply};
use crate::probe::result::CallOutcome;
use crate::probe::sample::SampleWrite;
use crate::problem::Problem;
use crate::source::collection_path;
use crate::webhook::Webhook;

/// Makes the API server convert one custom object. If there is none, a made-up one is created in a dry run.
pub(super) async fn convert(client: &Client, resource: &CustomResource, deadline: Instant) -> CallOutcome {
    let mut served: Vec<_> = resource.versions.iter().filter(|version| version.served).collect();
    served.sort_by_key(|version| !version.storage);
    let (Some(first), Some(last)) = (served.first(), served.last().filter(|version| !version.storage)) else {
        return CallOutcome::Untested("only the stored version is served, so no request needs a conversion".into());
    };
    let path = |version: &str, namespace| collection_path(&resource.group, version, namespace, &resource.plural);
    let list = ApiRequest::get(format!("{}?limit=1", path(&first.name, None))).send_by(client, deadline).await;
    let objects = match list {
        Ok(reply) if reply.is_success() => reply.items(),
        failure => return conversion_outcome(failure, "a list of its objects", false),
    };
    let Some(metadata) = objects.first().map(|object| &object["metadata"]) else {
        let sample = SampleWrite::of_custom_resource(resource, &last.name);
        let dry_run = DryRun::creating(&sample, &sample.to_json());
        return conversion_outcome(dry_run.request.send_by(client, deadline).await, &dry_run.description, true);
    };

    // A list can come from a cache of converted objects, but a read of one object does not. The object may be stored
    // in either version, so it is read in both.
    let name = metadata["name"].as_str().unwrap_or_default();
    let reads = [last, first].map(async |version| {
        let read = ApiRequest::get(format!("{}/{name}", path(&version.name, metadata["namespace"].as_str())));
        conversion_outcome(read.send_by(client, deadline).await, &format!("a read in {}", version.name), false)
    });
    let mut outcomes = join_all(reads).await;
    let worst = outcomes.iter().position(|outcome| !matches!(outcome, CallOutcome::Worked { .. }));
    outcomes.swap_remove(worst.unwrap_or(0))
}

/// Reads an aggregated API's discovery document through the API server.
///
/// The APIService's `Available` condition is no proof, because most versions test it without the `caBundle`.
/// `may_discover` says whether the API server lets this user read such documents at all.
pub(super) async fn discover(client: &Client, webhook: &Webhook, may_discover: bool, deadline: Instant) -> CallOutcome {
    let path = webhook.discovery_path();
    let reply = match ApiRequest::get(path.clone()).send_by(client, deadline).await {
        Ok(reply) => reply,
        Err(error) => return no_reply(error, &format!("a read of {path}")),
    };
    let message = reply.message();
    match (reply.status, &webhook.call.kind) {
        (200..300, _) => worked(format!("the API server passed a read of {path} to it"), Some(reply.took)),
        (401 | 403, _) if !may_discover => CallOutcome::Untested(format!("the doctor's user may not read {path}")),
        (429, _) => CallOutcome::Untested(format!("a read of {path} was throttled")),
        // The API server does not try an API that it finds unavailable, and the reason is in the condition.
        (503, CallKind::Aggregation { unavailable_message: Some(reason) }) if message == "service unavailable" => {
            failed_with(reason, Code::ApiUnavailable, false)
        }
        (500.., _) => failed_with(&message, Code::ApiUnavailable, false),
        (status, _) => {
            let evidence = format!("a read of {path} through the API server got {status}: {message:.300}");
            CallOutcome::Failed(Problem::new(Code::BadReply, evidence))
        }
    }
}

/// Adds to the outcome for a conversion webhook what the `change` in the API server's metrics shows.
pub(super) fn with_metrics(outcome: CallOutcome, webhook: &Webhook, change: Option<&Metrics>) -> CallOutcome {
    let (CallKind::Conversion { .. }, Some(change)) = (&webhook.call.kind, change) else { return outcome };
    let counts = change.counts(&Callee::Conversion(webhook.object_name.clone()), true);
    match outcome {
        CallOutcome::Untested(_) | CallOutcome::Unanswered { .. } if counts.failed > 0 => {
            let evidence = "the API server's metrics show a conversion that failed just now";
            CallOutcome::Failed(Problem::new(Code::CallFailed, evidence.into()))
        }
        CallOutcome::Worked { detail, .. } if counts.answered > 0 => {
            CallOutcome::Worked { detail, took: counts.mean_time(), is_timed_by_api_server: true }
        }
        outcome => outcome,
    }
}

fn conversion_outcome(reply: Result<ApiReply, NoReply>, request: &str, is_made_up: bool) -> CallOutcome {
    let reply = match reply {
        Ok(reply) if reply.is_success() => {
            return worked(format!("the API server converted an object for {request}"), Some(reply.took));
        }
        Ok(reply) => reply,
        // A write passes admission webhooks too, and may be waiting for one of those.
        Err(error) if is_made_up => return CallOutcome::Untested(format!("{request} failed: {}", error.describe())),
        Err(error) => return no_reply(error, request),
    };
    let message = reply.message();
    if !message.contains("conversion webhook for") {
        return CallOutcome::Untested(format!("{request} did not show that it works: {message:.300}"));
    }
    let is_wrong_path = message.contains("could not find the requested resource");
    match failed_with(&message, Code::BadReply, is_made_up) {
        // A webhook may rightly decline to convert an object that has no content.
        CallOutcome::Failed(problem) if is_made_up && problem.code == Code::BadReply && !is_wrong_path => {
            CallOutcome::Failed(problem.into_warning())
        }
        outcome => outcome,
    }
}

fn no_reply(error: NoReply, request: &str) -> CallOutcome {
    match error {
        NoReply::TimedOut(waited) => CallOutcome::Unanswered { waited, is_in_flight: false },
        NoReply::Failed(reason) => CallOutcome::Untested(format!("{request} could not be made: {reason}")),
    }
}
