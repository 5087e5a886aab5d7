//! Reading the fields of a pod that is held as JSON.
//!
//! Pods are never converted to Kubernetes' types, so that fields newer than this program are not lost.

use hookway_cluster::admission::Labels;
use serde_json::Value;

/// The annotation that the kubelet puts on the mirror pod of a static pod.
pub(crate) const MIRROR_POD_ANNOTATION: &str = "kubernetes.io/config.mirror";

pub(crate) fn annotation<'a>(pod: &'a Value, key: &str) -> Option<&'a str> {
    pod["metadata"]["annotations"][key].as_str()
}

/// Whether the pod has a container or an init container called `name`.
pub(crate) fn has_container(pod: &Value, name: &Value) -> bool {
    let spec = &pod["spec"];
    items(&spec["initContainers"]).iter().chain(items(&spec["containers"])).any(|container| container["name"] == *name)
}

/// The ServiceAccount of a pod's `spec`. A manifest may still use the deprecated field `serviceAccount`.
pub(crate) fn service_account(spec: &Value) -> &str {
    let non_empty = |field| spec[field].as_str().filter(|name| !name.is_empty());
    non_empty("serviceAccountName").or_else(|| non_empty("serviceAccount")).unwrap_or("default")
}

/// The labels in the `metadata` of a pod or a namespace.
pub(crate) fn labels(metadata: &Value) -> Labels {
    let entries = metadata["labels"].as_object().into_iter().flatten();
    entries.map(|(key, value)| (key.clone(), value.as_str().unwrap_or_default().into())).collect()
}

/// Whether `own` has all that `wanted` has. It may have more fields, such as those that the API server fills in.
pub(crate) fn includes(own: &Value, wanted: &Value) -> bool {
    match (own, wanted) {
        (Value::Object(_), Value::Object(fields)) => fields.iter().all(|(key, value)| includes(&own[key], value)),
        (Value::Array(own), Value::Array(wanted)) => {
            own.len() == wanted.len() && own.iter().zip(wanted).all(|(own, wanted)| includes(own, wanted))
        }
        // The API server leaves out an empty string.
        _ => own == wanted || wanted.is_null() || (own.is_null() && wanted == ""),
    }
}

/// The items of a list. A missing field, or any other type of value, has none.
pub(crate) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
