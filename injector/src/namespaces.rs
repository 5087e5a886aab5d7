//! Namespace defaults: the sidecars that a namespace gives to pods which do not ask for any.
//!
//! A namespace has a default if it has the label [`INJECTION_LABEL`]. Its `hookway.dev/inject` annotation then lists
//! the definitions.

use hookway_cluster::api::{self, ApiError};
use hookway_cluster::well_known::INJECT_ANNOTATION;
use hookway_cluster::{Reflector, WatchSpec};
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

/// The label that turns on a namespace's default, when its value is [`INJECTION_ENABLED`].
pub(crate) const INJECTION_LABEL: &str = "hookway.dev/injection";
pub(crate) const INJECTION_ENABLED: &str = "enabled";

/// Returns the default of a Namespace object, as a list of definitions separated by commas.
///
/// It is `None` if the Namespace is not labelled for injection, and empty if it is labelled but names no definition.
pub fn namespace_default(namespace: &Value) -> Option<String> {
    let metadata = &namespace["metadata"];
    let list = metadata["annotations"][INJECT_ANNOTATION].as_str().unwrap_or_default();
    (metadata["labels"][INJECTION_LABEL] == INJECTION_ENABLED).then(|| list.into())
}

/// The defaults of the cluster's namespaces, from a watch of those that are labelled for injection.
pub(crate) struct NamespaceDefaults {
    api: Api<Namespace>,
    labelled: Reflector<Value>,
}

impl NamespaceDefaults {
    pub(crate) fn watch(client: &Client) -> Self {
        let spec = WatchSpec::of::<Namespace>().labelled(&format!("{INJECTION_LABEL}={INJECTION_ENABLED}"));
        Self { api: Api::all(client.clone()), labelled: Reflector::start(client, spec) }
    }

    /// Returns the default of the namespace `name` as the watch last saw it.
    pub(crate) fn cached(&self, name: &str) -> Option<String> {
        namespace_default(self.labelled.latest()?.get(name)?)
    }

    /// Returns the default of a namespace which, according to the API server or to a pod, has one.
    ///
    /// Either of them can be ahead of the watch. So if the watch has no default, this asks the API server.
    pub(crate) async fn cached_or_fetch(&self, name: &str) -> Result<Option<String>, ApiError> {
        if let Some(default) = self.cached(name)
            && !default.is_empty()
        {
            return Ok(Some(default));
        }
        Ok(namespace_default(&self.fetch(name).await?))
    }

    /// Reads a Namespace's labels and annotations from the API server.
    ///
    /// A watch could be behind the API server, which has already matched its own copy against the registration.
    pub(crate) async fn fetch(&self, name: &str) -> Result<Value, ApiError> {
        let namespace = api::call("get", "namespaces", self.api.get_metadata(name)).await?;
        Ok(json!({"metadata": {"labels": namespace.labels(), "annotations": namespace.annotations()}}))
    }
}
