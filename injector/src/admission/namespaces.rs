//! What a namespace gives to pods that ask for nothing.

use hookway_cluster::{Reflector, WatchSpec, api};
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client, ResourceExt};
use serde_json::Value;

use crate::{INJECT_ANNOTATION, NAMESPACE_LABEL};

pub(crate) struct Namespaces {
    api: Api<Namespace>,
    labelled: Reflector<Value>,
}

impl Namespaces {
    pub(crate) fn watch(client: &Client) -> Self {
        let labelled = WatchSpec::of::<Namespace>().labelled(&format!("{NAMESPACE_LABEL}=enabled"));
        Self { api: Api::all(client.clone()), labelled: Reflector::start(client, labelled) }
    }

    /// `is_labelled` is the API server's word for it, or the pod's. It can be ahead of our watch, so a miss is then looked up.
    pub(crate) async fn default_of(&self, name: &str, is_labelled: bool) -> Result<Option<String>, String> {
        let watched = self.labelled.latest().and_then(|all| default_in(all.get(name)?));
        if !is_labelled || watched.as_ref().is_some_and(|names| !names.is_empty()) {
            return Ok(watched);
        }
        let namespace =
            api::call("get", "namespaces", self.api.get_metadata(name)).await.map_err(|error| error.to_string())?;
        let label = namespace.labels().get(NAMESPACE_LABEL).map(String::as_str);
        let annotation = namespace.annotations().get(INJECT_ANNOTATION).map(String::as_str);
        Ok(default_from(label, annotation))
    }
}

/// `None` unless the Namespace is labelled for injection, and empty if it then names nothing.
pub fn default_in(namespace: &Value) -> Option<String> {
    let metadata = &namespace["metadata"];
    default_from(metadata["labels"][NAMESPACE_LABEL].as_str(), metadata["annotations"][INJECT_ANNOTATION].as_str())
}

fn default_from(label: Option<&str>, annotation: Option<&str>) -> Option<String> {
    if label == Some("enabled") { Some(annotation.unwrap_or_default().into()) } else { None }
}
