//! Sending the request of a list or a watch. kube's own calls would drop the `Retry-After` header.

use std::time::Duration;

use hookway_base::limits::Backoff;
use http_body_util::{BodyExt, Limited};
use hyper::header::RETRY_AFTER;
use hyper::{Request, Response};
use kube::Client;
use kube::client::Body;
use kube::core::Status;

use crate::api::ApiError;

/// A failed request, and how long the API server asked to be left alone.
#[derive(Debug)]
pub(super) struct Failure {
    pub(super) error: ApiError,
    retry_after: Duration,
}

impl Failure {
    pub(super) fn of_status(verb: &'static str, resource: &str, status: Status) -> Self {
        let seconds = status.details.as_ref().map_or(0, |details| details.retry_after_seconds);
        Self {
            error: ApiError::new(verb, resource, &kube::Error::Api(status.boxed())),
            retry_after: Duration::from_secs(seconds.into()),
        }
    }

    /// Waits until the request may be sent again. The backoff's jitter keeps refused clients from returning in step.
    pub(super) async fn wait(&self, backoff: &mut Backoff) {
        tokio::time::sleep(self.retry_after.min(LONGEST_RETRY_AFTER)).await;
        backoff.wait().await;
    }
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        Self { error, retry_after: Duration::ZERO }
    }
}

/// Sends `request`, and returns the response if it is a success. The caller sets the deadline.
pub(super) async fn send(
    client: &Client,
    verb: &'static str,
    resource: &str,
    request: Result<Request<Vec<u8>>, kube::core::request::Error>,
) -> Result<Response<Body>, Failure> {
    let explain = |error| ApiError::new(verb, resource, &error);
    let request = request.map_err(kube::Error::BuildRequest).map_err(explain)?;
    let response = client.send(request.map(Body::from)).await.map_err(explain)?;
    if response.status().is_success() {
        return Ok(response);
    }
    let (head, body) = response.into_parts();
    let body = Limited::new(body, MAX_ERROR_BYTES).collect().await.map(|body| body.to_bytes()).unwrap_or_default();
    // A load balancer's refusal is not a Status, and neither is that of API Priority and Fairness.
    let mut status: Status = serde_json::from_slice(&body).unwrap_or_default();
    status.code = head.status.as_u16();
    if status.message.is_empty() {
        status.message = format!("{}: {:.200}", head.status, String::from_utf8_lossy(&body));
    }
    let mut failure = Failure::of_status(verb, resource, status);
    if let Some(seconds) = head.headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok()) {
        failure.retry_after = Duration::from_secs(seconds);
    }
    Err(failure)
}

const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(30);
const MAX_ERROR_BYTES: usize = 64 << 10;
