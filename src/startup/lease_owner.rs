//! Tying this process's Leases to its pod.
//!
//! A host comes back under its name, so its Leases stay. A pod never does: agents would go on dialling its address, and
//! a rotation would wait for it. As the pod's dependents they are deleted with it, however it ends.

use std::time::Duration;

use hookway_base::{Backoff, host, supervisor};
use hookway_cluster::api::{self, ApiError};
use hookway_cluster::presence::{self, Peer};
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;
use tracing::warn;

use crate::settings::OwnPod;
use crate::startup::context::Context;

impl Context<'_> {
    pub(super) fn give_leases_to_pod(&self) {
        let Some((client, pod)) = self.client().zip(self.settings.own_pod.clone()) else { return };
        let mut watched = presence::watch_all(&client, &self.settings.namespace);
        let leases = Api::namespaced(client, &self.settings.namespace);
        supervisor::spawn_forever("the ownership of Leases", async move {
            let mut backoff = Backoff::up_to(Duration::from_secs(30));
            loop {
                // The roles that keep Leases say so if they cannot be listed.
                let all = watched.objects().await.unwrap_or_default();
                match give(&leases, all.values(), &pod).await {
                    Ok(()) => watched.changed().await,
                    Err(error) => {
                        warn!("this pod's Leases may outlive it: {error}");
                        backoff.wait().await;
                    }
                }
            }
        });
    }
}

async fn give(leases: &Api<Lease>, all: impl Iterator<Item = &Lease>, pod: &OwnPod) -> Result<(), ApiError> {
    let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid});
    let (patch, params) = (Patch::Merge(json!({"metadata": {"ownerReferences": [owner]}})), PatchParams::default());
    for lease in all {
        if Peer::of(lease).host == host::name() && lease.owner_references().is_empty() {
            api::call("patch", presence::RESOURCE, leases.patch(&lease.name_any(), &params, &patch)).await?;
        }
    }
    Ok(())
}
