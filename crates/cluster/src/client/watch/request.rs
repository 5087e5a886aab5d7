//! Sending a list or watch request. This does not use kube's own calls, because they drop the `Retry-After` header.

use std::time::Duration;

use hookway_base::limits::Backoff;
use http_body_util::{BodyExt, Limited};
use hyper::header::RETRY_AFTER;
use hyper::{Request, Response};
use kube::Client;
use kube::client::Body;
use kube::core::Status;

use crate::client::error::ApiError;

/// The longest backoff between two attempts at a list or a watch.
pub(super) const MAX_BACKOFF: Duration = Duration::from_secs(5);

/// A failed request, with the time for which the API server asked the client to wait before retrying.
#[derive(Debug)]
pub(super) struct RequestFailure {
    pub(super) error: ApiError,
    retry_after: Duration,
}

impl RequestFailure {
    /// The failure that a `Status` describes, whether it came as an error response or as a watch's `ERROR` event.
    pub(super) fn from_status(verb: &'static str, resource: &str, status: Status) -> Self {
        let seconds = status.details.as_ref().map_or(0, |details| details.retry_after_seconds);
        Self {
            error: ApiError::new(verb, resource, &kube::Error::Api(status.boxed())),
            retry_after: Duration::from_secs(seconds.into()),
        }
    }

    /// Waits until the request may be sent again. The backoff's jitter keeps clients from all retrying at once.
    pub(super) async fn wait(&self, backoff: &mut Backoff) {
        tokio::time::sleep(self.retry_after.min(MAX_RETRY_AFTER)).await;
        backoff.wait().await;
    }
}

impl From<ApiError> for RequestFailure {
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
) -> Result<Response<Body>, RequestFailure> {
    let to_api_error = |error| ApiError::new(verb, resource, &error);
    let request = request.map_err(kube::Error::BuildRequest).map_err(to_api_error)?;
    let response = client.send(request.map(Body::from)).await.map_err(to_api_error)?;
    if response.status().is_success() {
        return Ok(response);
    }
    let (head, body) = response.into_parts();
    let body = Limited::new(body, MAX_ERROR_BYTES).collect().await.map(|body| body.to_bytes()).unwrap_or_default();
    // The body is not a Status if the error is from a load balancer, or from API Priority and Fairness.
    let mut status: Status = serde_json::from_slice(&body).unwrap_or_default();
    status.code = head.status.as_u16();
    if status.message.is_empty() {
        status.message = format!("{}: {:.200}", head.status, String::from_utf8_lossy(&body));
    }
    let mut failure = RequestFailure::from_status(verb, resource, status);
    if let Some(seconds) = head.headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok()) {
        failure.retry_after = Duration::from_secs(seconds);
    }
    Err(failure)
}

const MAX_RETRY_AFTER: Duration = Duration::from_secs(30);
const MAX_ERROR_BYTES: usize = 64 << 10;
