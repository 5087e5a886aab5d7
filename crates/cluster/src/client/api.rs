//! Single calls to the API server. Each has a timeout, and fails with an [`ApiError`] that says what to do.

use std::time::Duration;

use futures_util::future::BoxFuture;
use kube::api::{DeleteParams, ObjectMeta, PostParams};
use kube::{Api, Client};
use serde_json::json;
use tracing::info;

pub use super::connection::{ConnectError, Connection};
pub use super::error::{ApiError, ApiErrorKind};
use super::throttling;
use crate::status;
use crate::well_known::{MANAGED_BY_LABEL, MANAGER};

/// Awaits a call made with kube, for at most 15 seconds, plus any time for which it waits out a 429.
///
/// `verb` and `resource` describe the call as an RBAC rule would, for the error and for `/status`.
pub async fn call<T>(
    verb: &'static str,
    resource: &str,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, ApiError> {
    call_within(CALL_TIMEOUT, verb, resource, request).await
}

/// Awaits a call made with kube, for at most `timeout`. The other parameters are those of [`call`].
pub async fn call_within<T>(
    timeout: Duration,
    verb: &'static str,
    resource: &str,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, ApiError> {
    let result = await_reply(timeout, verb, resource, request).await;
    status::record_call(verb, resource, result.as_ref().err());
    result
}

/// Like [`call`], for a write that is meant to be refused, and that `/status` should therefore not report.
pub async fn call_expecting_refusal<T>(
    verb: &'static str,
    resource: &str,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, ApiError> {
    await_reply(CALL_TIMEOUT, verb, resource, request).await
}

/// Deletes the object `name`. It is not an error if the object does not exist.
pub async fn delete<K>(api: &Api<K>, resource: &str, name: &str, params: &DeleteParams) -> Result<(), ApiError>
where
    K: Clone + serde::de::DeserializeOwned + std::fmt::Debug,
{
    unless_gone(call("delete", resource, api.delete(name, params)).await)
}

/// Takes the result of a deletion, and turns the error for an object that does not exist into success.
pub fn unless_gone<T>(deleted: Result<T, ApiError>) -> Result<(), ApiError> {
    match deleted {
        Err(error) if !error.is_not_found() => Err(error),
        _ => Ok(()),
    }
}

/// Calls `create` to create an object in `namespace`. If the namespace is missing, creates it and tries again.
pub async fn create_in<T, F>(
    client: &Client,
    namespace: &str,
    resource: &str,
    create: impl Fn() -> F,
) -> Result<T, ApiError>
where
    F: Future<Output = kube::Result<T>>,
{
    match call("create", resource, create()).await {
        Err(error) if error.is_not_found() => {}
        result => return result,
    }
    create_namespace(client, namespace).await?;
    call("create", resource, create()).await
}

/// The metadata for a new object of Hookway's own: its name, and the label that says that Hookway manages it.
pub fn own_metadata(name: &str) -> ObjectMeta {
    let labels = [(MANAGED_BY_LABEL.into(), MANAGER.into())];
    ObjectMeta { name: Some(name.into()), labels: Some(labels.into()), ..ObjectMeta::default() }
}

/// Sends a write and discards the object in the response, so that no deserializer for it has to be compiled.
pub(crate) async fn send_write(
    client: &Client,
    request: Result<hyper::Request<Vec<u8>>, kube::core::request::Error>,
) -> kube::Result<()> {
    client.request_text(request.map_err(kube::Error::BuildRequest)?).await?;
    Ok(())
}

async fn await_reply<T>(
    timeout: Duration,
    verb: &'static str,
    resource: &str,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, ApiError> {
    match throttling::timeout(timeout, request).await {
        Some(result) => result.map_err(|error| ApiError::new(verb, resource, &error)),
        None => Err(ApiError::unanswered(verb, resource, "timed out")),
    }
}

/// Creates a namespace unless it exists. The future is boxed so that each use of [`create_in`] does not embed a copy.
fn create_namespace<'a>(client: &'a Client, name: &'a str) -> BoxFuture<'a, Result<(), ApiError>> {
    Box::pin(async move {
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}});
        let namespaces = kube::core::Request::new("/api/v1/namespaces");
        let request = namespaces.create(&PostParams::default(), namespace.to_string().into_bytes());
        match call("create", "namespaces", send_write(client, request)).await {
            Ok(()) => info!("created the namespace {name}"),
            Err(error) if error.is_conflict() => {}
            Err(error) => return Err(error.suggesting_command(&format!("kubectl create namespace {name}"))),
        }
        Ok(())
    })
}

/// The timeout of [`call`]. It is longer than a webhook's default timeout, so that a write that an unreachable webhook
/// blocks fails with the API server's own explanation.
const CALL_TIMEOUT: Duration = Duration::from_secs(15);
