//! Reading the fields of a pod that is held as JSON.
//!
//! Pods are never converted to Kubernetes' types, so that fields newer than this program are not lost.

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

/// The items of a list. A missing field, or any other type of value, has none.
pub(crate) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
