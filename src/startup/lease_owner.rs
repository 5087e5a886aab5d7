//! Making this process's pod the owner of its Leases.
//!
//! A host comes back under the same name, so its Leases should stay. A pod never comes back, and while its Leases
//! stayed, agents would go on dialling its address and a CA rotation would wait for it. With an owner reference, the
//! garbage collector deletes them with the pod, however the pod ends.

use std::time::Duration;

use hookway_base::limits::Backoff;
use hookway_base::{host, supervisor};
use hookway_cluster::api::{self, ApiError};
use hookway_cluster::membership::{self, Peer};
use hookway_cluster::well_known::LEASES_RESOURCE;
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;
use tracing::warn;

use super::context::StartupContext;
use crate::settings::OwnPod;

/// Starts the task that adds the owner references, if `--own-pod` was given.
pub(super) fn start(context: &StartupContext) {
    let Some(pod) = context.settings.own_pod.clone() else { return };
    let Some(client) = context.client() else { return };
    let mut reflector = membership::watch_all(&client, &context.settings.namespace);
    let api = Api::namespaced(client, &context.settings.namespace);
    supervisor::spawn_forever("the ownership of Leases", async move {
        let mut backoff = Backoff::up_to(Duration::from_secs(30));
        loop {
            // A failure to list is ignored here, because the roles that keep the Leases report it.
            let leases = reflector.objects().await.unwrap_or_default();
            match set_owner(&api, leases.values(), &pod).await {
                Ok(()) => reflector.changed().await,
                Err(error) => {
                    warn!("this pod's Leases may outlive it: {error}");
                    backoff.wait().await;
                }
            }
        }
    });
}

/// Makes `pod` the owner of each of this process's Leases that has no owner yet.
async fn set_owner(api: &Api<Lease>, leases: impl Iterator<Item = &Lease>, pod: &OwnPod) -> Result<(), ApiError> {
    let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid});
    let patch = Patch::Merge(json!({"metadata": {"ownerReferences": [owner]}}));
    let params = PatchParams::default();
    for lease in leases {
        if Peer::of(lease).host == host::name() && lease.owner_references().is_empty() {
            api::call("patch", LEASES_RESOURCE, api.patch(&lease.name_any(), &params, &patch)).await?;
        }
    }
    Ok(())
}
