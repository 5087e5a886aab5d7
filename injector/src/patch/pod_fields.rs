//! Applying a sidecar's `pod` to the fields of the pod's `spec`.

use serde_json::Value;

use super::{NamedSidecar, PatchEditor};
use crate::pod::{includes, items};

/// Sets each field. Where the pod has chosen another value it keeps that, with a warning.
pub(super) fn apply(pod: &mut PatchEditor, added: &NamedSidecar<'_>, warnings: &mut Vec<String>) {
    let definition = &added.definition.name;
    let mut set = |pod: &mut PatchEditor, parent: &str, key: &str, wanted: &Value| match &pod.get(parent)[key] {
        own if includes(own, wanted) => {}
        Value::Null => pod.set(parent, key, wanted.clone()),
        _ => {
            let path = parent[1..].replace('/', ".");
            warnings.push(format!("the pod keeps its own {path}.{key}, where {definition} asks for {wanted}"));
        }
    };
    for (field, wanted) in &added.sidecar.pod {
        let pointer = format!("/spec/{field}");
        match field.as_str() {
            // The API server rejects a pod that has both, and the host's processes include the pod's own.
            "shareProcessNamespace" if *pod.get("/spec/hostPID") == true => {}
            "tolerations" | "readinessGates" => add_missing(pod, &pointer, wanted),
            "securityContext" | "nodeSelector" => {
                for (key, value) in wanted.as_object().into_iter().flatten() {
                    match (field.as_str(), key.as_str()) {
                        ("securityContext", "supplementalGroups") => {
                            add_missing(pod, &format!("{pointer}/{key}"), value)
                        }
                        _ => set(pod, &pointer, key, value),
                    }
                }
            }
            // The API server has already filled in the default, so a pod's choice cannot be told from it.
            "terminationGracePeriodSeconds" => {
                if wanted.as_i64() > pod.get(&pointer).as_i64().or(Some(DEFAULT_GRACE_PERIOD_SECONDS)) {
                    pod.set("/spec", field, wanted.clone());
                }
            }
            _ => set(pod, "/spec", field, wanted),
        }
    }
}

/// Appends each item of `wanted` that the list at `pointer` lacks.
fn add_missing(pod: &mut PatchEditor, pointer: &str, wanted: &Value) {
    for item in items(wanted) {
        if !pod.items(pointer).contains(item) {
            pod.push(pointer, item);
        }
    }
}

const DEFAULT_GRACE_PERIOD_SECONDS: i64 = 30;
