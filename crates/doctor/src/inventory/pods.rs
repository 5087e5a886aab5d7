//! Searching all of the cluster's pods for those whose sidecars are missing or out of date.

use std::time::Duration;

use hookway_cluster::api::ApiError;
use hookway_cluster::membership::{Peer, role_of};
use hookway_cluster::well_known::{DEFINITIONS_ANNOTATION, INJECTOR_ROLE};
use hookway_injector::{Catalog, Policy, SidecarAudit, SidecarState};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::Inventory;
use super::objects::PartialMetadata;
use crate::source::{ListQuery, ObjectSource};

pub(crate) struct PodSearch {
    pub(crate) pods: Vec<UninjectedPod>,
    /// Sentences for the report, such as why the list may be incomplete.
    pub(crate) notes: Vec<String>,
}

/// A pod that should have a sidecar and was not injected with it.
pub(crate) struct UninjectedPod {
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) sidecar: String,
    /// Whether the pod has an owner, which will replace it if it is deleted.
    pub(crate) has_owner: bool,
}

/// What the running injectors have published of their definitions.
pub(crate) struct RunningDefinitions {
    pub(crate) catalog: Option<Catalog>,
    /// A sentence that says whose definitions those are, if other injectors have different ones.
    pub(crate) disagreement: Option<String>,
}

impl RunningDefinitions {
    pub(crate) fn from_leases(leases: &[Lease]) -> Self {
        let injectors = leases.iter().filter(|lease| role_of(lease) == Some(INJECTOR_ROLE));
        let live: Vec<_> = injectors.map(Peer::of).filter(Peer::is_live).collect();
        let Some((first, catalog)) = live.iter().find_map(|peer| Some((peer, SidecarAudit::catalog_of(peer)?))) else {
            return Self { catalog: None, disagreement: None };
        };
        let differs =
            |peer: &&Peer| peer.annotation(DEFINITIONS_ANNOTATION) != first.annotation(DEFINITIONS_ANNOTATION);
        let disagreement = live.iter().find(differs).map(|other| {
            format!("Pods were compared with the definitions on {}. Those on {} differ.", first.host, other.host)
        });
        Self { catalog: Some(catalog), disagreement }
    }
}

/// Searches the pods that have not finished. If the search fails or times out, the pods found so far are returned.
pub(crate) async fn find_uninjected_pods(source: &ObjectSource, inventory: &Inventory, policy: &Policy) -> PodSearch {
    let as_object = |PartialMetadata { name, labels, annotations, .. }: &PartialMetadata| json!({"metadata": {"name": name, "labels": labels, "annotations": annotations}});
    let catalog = RunningDefinitions::from_leases(&inventory.hookway_leases).catalog;
    let audit = SidecarAudit::new(catalog, inventory.namespaces.iter().map(as_object), policy.clone());

    let mut pods = Vec::new();
    let mut outdated = 0;
    let mut visit = |pod: &Value| {
        let sidecars = audit.examine(pod).sidecars;
        outdated +=
            usize::from(sidecars.iter().any(|(_, state)| matches!(state, SidecarState::Stale | SidecarState::Deleted)));
        let missing: Vec<_> =
            sidecars.into_iter().filter(|(_, state)| *state == SidecarState::Missing).map(|(name, _)| name).collect();
        let metadata = &pod["metadata"];
        if !missing.is_empty() && pods.len() < MAX_PODS {
            pods.push(UninjectedPod {
                namespace: metadata["namespace"].as_str().unwrap_or("default").into(),
                name: metadata["name"].as_str().unwrap_or_default().into(),
                sidecar: missing.join(","),
                has_owner: !metadata["ownerReferences"].is_null(),
            });
        }
    };
    let result = timeout(SEARCH_TIMEOUT, for_each_pod(source, unfinished_pods().metadata_only(), &mut visit)).await;
    let mut notes = Vec::from_iter(match result {
        Ok(Ok(())) if pods.len() < MAX_PODS => None,
        Ok(Ok(())) => Some(format!("Only the first {MAX_PODS} pods that lack a sidecar are listed.")),
        Ok(Err(error)) => Some(format!("Pods were not checked for missing sidecars: {error}.")),
        Err(_) => Some("There was no time to check every pod for missing sidecars.".into()),
    });
    if outdated > 0 {
        notes.push(format!("Pods whose sidecars are out of date: {outdated}. `hookway sidecars` lists them."));
    }
    PodSearch { pods, notes }
}

pub(crate) fn unfinished_pods() -> ListQuery {
    ListQuery::of::<Pod>().with_field_selector("status.phase!=Succeeded,status.phase!=Failed")
}

/// Passes each pod that is not being deleted to `visit`. Only one page of them is in memory at a time.
pub(crate) async fn for_each_pod(
    source: &ObjectSource,
    query: ListQuery,
    visit: &mut (dyn FnMut(&Value) + Send),
) -> Result<(), ApiError> {
    let mut parse = |json: &str| {
        let pod: Value = serde_json::from_str(json)?;
        if pod["metadata"]["deletionTimestamp"].is_null() {
            visit(&pod);
        }
        Ok(())
    };
    source.for_each(query, &mut parse).await
}

const MAX_PODS: usize = 100;
const SEARCH_TIMEOUT: Duration = Duration::from_secs(6);
