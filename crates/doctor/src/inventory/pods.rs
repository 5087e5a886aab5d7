//! Searching all of the cluster's pods for those that asked for a sidecar and have none.

use std::collections::BTreeMap;
use std::time::Duration;

use hookway_injector::{PodNamespace, Policy, lacks_sidecar, namespace_default};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::objects::PartialMetadata;
use crate::source::{ListQuery, ObjectSource};

pub(crate) struct PodSearch {
    pub(crate) pods: Vec<UninjectedPod>,
    /// A sentence for the report that says why the list may be incomplete, if it may.
    pub(crate) note: Option<String>,
}

/// A pod that asked for a sidecar and was not injected.
pub(crate) struct UninjectedPod {
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) sidecar: String,
    /// Whether the pod has an owner, which will replace it if it is deleted.
    pub(crate) has_owner: bool,
}

/// Searches the pods that have not finished. If the search fails or times out, the pods found so far are returned.
pub(crate) async fn find_uninjected_pods(
    source: &ObjectSource,
    namespaces: &[PartialMetadata],
    policy: &Policy,
) -> PodSearch {
    let mut default_sidecars = BTreeMap::new();
    for namespace in namespaces {
        let object = json!({"metadata": {"labels": namespace.labels, "annotations": namespace.annotations}});
        if let Some(sidecar) = namespace_default(&object) {
            default_sidecars.insert(namespace.name.as_str(), sidecar);
        }
    }

    let mut pods = Vec::new();
    let mut visit = |json: &str| {
        if pods.len() < MAX_PODS {
            pods.extend(as_uninjected(&serde_json::from_str(json)?, &default_sidecars, policy));
        }
        Ok(())
    };
    let unfinished =
        ListQuery::of::<Pod>().metadata_only().with_field_selector("status.phase!=Succeeded,status.phase!=Failed");
    let result = timeout(SEARCH_TIMEOUT, source.for_each(unfinished, &mut visit)).await;
    let note = match result {
        Ok(Ok(())) if pods.len() < MAX_PODS => None,
        Ok(Ok(())) => Some(format!("Only the first {MAX_PODS} pods that lack a sidecar are listed.")),
        Ok(Err(error)) => Some(format!("Pods were not checked for missing sidecars: {error}.")),
        Err(_) => Some("There was no time to check every pod for missing sidecars.".into()),
    };
    PodSearch { pods, note }
}

fn as_uninjected(pod: &Value, default_sidecars: &BTreeMap<&str, String>, policy: &Policy) -> Option<UninjectedPod> {
    let metadata = &pod["metadata"];
    if !metadata["deletionTimestamp"].is_null() {
        return None;
    }
    let namespace = metadata["namespace"].as_str().unwrap_or("default");
    let default = default_sidecars.get(namespace).map(String::as_str);
    let sidecar = lacks_sidecar(pod, PodNamespace { namespace, default }, policy)?;
    Some(UninjectedPod {
        namespace: namespace.into(),
        name: metadata["name"].as_str()?.into(),
        sidecar,
        has_owner: !metadata["ownerReferences"].is_null(),
    })
}

const MAX_PODS: usize = 100;
const SEARCH_TIMEOUT: Duration = Duration::from_secs(6);
