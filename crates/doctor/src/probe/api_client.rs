//! Sending one request to an API server, for a reply whose status and text are the result of a test.

use std::time::Duration;

use bytes::Bytes;
use hookway_base::text::root_cause;
use http_body_util::{BodyExt, Limited};
use hyper::Method;
use hyper::header::{ACCEPT, CONTENT_TYPE};
use kube::Client;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

/// A request to an API server. Webhooks that need the same request share it.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(super) struct ApiRequest {
    pub(super) method: Method,
    pub(super) path: String,
    pub(super) body: String,
    /// The media type to ask for.
    pub(super) accept: &'static str,
}

/// An API server's reply, whatever its status.
pub(super) struct ApiReply {
    pub(super) status: u16,
    pub(super) body: Bytes,
    pub(super) took: Duration,
}

/// Why a request got no reply.
pub(super) enum NoReply {
    /// The deadline passed after this time.
    TimedOut(Duration),
    /// The request did not reach the API server, or the connection broke. That says nothing about any webhook.
    Failed(String),
}

impl ApiRequest {
    pub(super) fn get(path: String) -> Self {
        Self::new(Method::GET, path, String::new())
    }

    pub(super) fn new(method: Method, path: String, body: String) -> Self {
        Self { method, path, body, accept: "application/json, */*" }
    }

    /// Sends the request, and gives up at `deadline`.
    pub(super) async fn send_by(&self, client: &Client, deadline: Instant) -> Result<ApiReply, NoReply> {
        let started = Instant::now();
        timeout_at(deadline, self.send(client)).await.unwrap_or_else(|_| Err(NoReply::TimedOut(started.elapsed())))
    }

    /// Sends the request, and waits without a limit.
    ///
    /// It has no `timeout` parameter, because the API server would then cut a slow webhook short and call that a
    /// failure.
    pub(super) async fn send(&self, client: &Client) -> Result<ApiReply, NoReply> {
        let started = Instant::now();
        let content_type =
            if self.method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let request = hyper::Request::builder()
            .method(self.method.clone())
            .uri(&self.path)
            .header(ACCEPT, self.accept)
            .header(CONTENT_TYPE, content_type)
            .body(self.body.clone().into_bytes().into())
            .map_err(|error| NoReply::Failed(error.to_string()))?;
        let response = client.send(request).await.map_err(|error| NoReply::Failed(root_cause(&error)))?;
        let status = response.status().as_u16();
        let body = Limited::new(response.into_body(), MAX_REPLY_BYTES).collect().await;
        let body = body.map_err(|error| NoReply::Failed(root_cause(&*error)))?.to_bytes();
        Ok(ApiReply { status, body, took: started.elapsed() })
    }
}

impl ApiReply {
    pub(super) fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    /// The body as JSON, which is null if it is not JSON.
    pub(super) fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    /// The objects of a list. There are none if the request failed.
    pub(super) fn items(&self) -> Vec<Value> {
        self.json()["items"].as_array().cloned().unwrap_or_default()
    }

    /// What the API server says went wrong. It is empty for a success.
    pub(super) fn message(&self) -> String {
        if self.is_success() {
            return String::new();
        }
        match self.json()["message"].as_str() {
            Some(message) => message.into(),
            None => String::from_utf8_lossy(&self.body).trim().into(),
        }
    }
}

impl NoReply {
    pub(super) fn describe(&self) -> String {
        match self {
            Self::TimedOut(waited) => format!("no answer in {:.0} s", waited.as_secs_f64()),
            Self::Failed(reason) => reason.clone(),
        }
    }
}

/// The largest reply is `/metrics`, which takes tens of megabytes in a cluster with many CRDs.
const MAX_REPLY_BYTES: usize = 128 << 20;
