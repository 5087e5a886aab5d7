//! Reading and writing Kubernetes objects as untyped JSON.
//!
//! The installer uses only a few fields of each kind. A typed client would add a deserializer for every field of
//! every kind to the binary.

use std::time::Duration;

use hookway_cluster::api::{self, ApiError};
use hookway_cluster::well_known::MANAGER;
use kube::api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, Patch, PatchParams, PostParams};
use kube::{Api, Client, Resource};
use serde_json::{Value, json};

/// An untyped client for the kind `K`, in one namespace or in all of them.
pub(crate) fn api<K: Resource<DynamicType = ()>>(client: &Client, namespace: Option<&str>) -> Api<DynamicObject> {
    api_for(client, namespace, &ApiResource::erase::<K>(&()))
}

/// Creates or repairs `object` by a server-side apply, and returns what the API server stored.
pub(crate) async fn apply(client: &Client, object: &Value) -> Result<DynamicObject, ApiError> {
    let resource = resource_of(object);
    let objects = api_for(client, object["metadata"]["namespace"].as_str(), &resource);
    let params = PatchParams::apply(MANAGER).force();
    let patch = Patch::Apply(object);
    call_with_short_timeout("patch", &resource.plural, objects.patch(name_of(object), &params, &patch)).await
}

/// Deletes the object that has the kind, namespace and name of `object`, if there is one.
pub(crate) async fn delete(client: &Client, object: &Value) -> Result<(), ApiError> {
    let resource = resource_of(object);
    let objects = api_for(client, object["metadata"]["namespace"].as_str(), &resource);
    let params = DeleteParams::default();
    let request = objects.delete(name_of(object), &params);
    api::unless_gone(call_with_short_timeout("delete", &resource.plural, request).await)
}

/// Whether there is an object with the kind, namespace and name of `object`.
pub(crate) async fn exists(client: &Client, object: &Value) -> Result<bool, ApiError> {
    let resource = resource_of(object);
    let objects = api_for(client, object["metadata"]["namespace"].as_str(), &resource);
    Ok(call_with_short_timeout("get", &resource.plural, objects.get_opt(name_of(object))).await?.is_some())
}

/// Has the API server admit the creation of `object`, webhooks included, and store nothing.
pub(crate) async fn create_in_dry_run(client: &Client, object: &Value) -> Result<(), ApiError> {
    let resource = resource_of(object);
    let path = DynamicObject::url_path(&resource, object["metadata"]["namespace"].as_str());
    let params = PostParams { dry_run: true, field_manager: None };
    let request = kube::core::Request::new(path).create(&params, object.to_string().into());
    let send = async { client.request_text(request.map_err(kube::Error::BuildRequest)?).await };
    call_with_short_timeout("create", &resource.plural, send).await.map(drop)
}

/// Just enough of an object to name it.
pub(crate) fn reference(api_version: &str, kind: &str, namespace: &str, name: &str) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"namespace": namespace, "name": name}})
}

/// Names an object for the operator, as `Kind namespace/name` or `Kind name`.
pub(crate) fn describe(object: &Value) -> String {
    let kind = object["kind"].as_str().unwrap_or_default();
    match object["metadata"]["namespace"].as_str() {
        Some(namespace) => format!("{kind} {namespace}/{}", name_of(object)),
        None => format!("{kind} {}", name_of(object)),
    }
}

/// Makes an API call that gives up sooner than the API server gives up on an unreachable webhook.
pub(crate) async fn call_with_short_timeout<T>(
    verb: &'static str,
    resource: &str,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, ApiError> {
    api::call_within(SHORT_TIMEOUT, verb, resource, request).await
}

fn api_for(client: &Client, namespace: Option<&str>, resource: &ApiResource) -> Api<DynamicObject> {
    match namespace {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, resource),
        None => Api::all_with(client.clone(), resource),
    }
}

fn resource_of(object: &Value) -> ApiResource {
    let api_version = object["apiVersion"].as_str().unwrap_or_default();
    let (group, version) = api_version.rsplit_once('/').unwrap_or(("", "v1"));
    ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, object["kind"].as_str().unwrap_or_default()))
}

fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

/// The timeout for a call that is better given up than waited for.
pub(crate) const SHORT_TIMEOUT: Duration = Duration::from_secs(4);
