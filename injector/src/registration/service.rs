//! What registering by a Service needs from the cluster: whether it serves, and the owner to name.

use hookway_cluster::api::{self, ApiError};
use hookway_cluster::{Reflector, WatchSpec};
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::rbac::v1::ClusterRole;
use kube::{Api, Client, Resource, ResourceExt};
use serde::Deserialize;

/// The Service in front of injectors that run in pods. API servers call its port 443.
#[derive(Clone)]
pub struct InjectorService {
    pub name: String,
    pub namespace: String,
    /// A ClusterRole whose deletion takes the registration with it.
    pub owner: Option<String>,
}

impl InjectorService {
    /// The name that API servers check the certificate against.
    pub fn host(&self) -> String {
        format!("{}.{}.svc", self.name, self.namespace)
    }

    pub(super) fn watch_slices(&self, client: &Client) -> Reflector<SliceReadiness> {
        let ours = format!("kubernetes.io/service-name={}", self.name);
        Reflector::start(client, WatchSpec::of::<EndpointSlice>().in_namespace(&self.namespace).labelled(&ours))
    }

    pub(super) fn is_owner_of(&self, registered: &MutatingWebhookConfiguration) -> bool {
        self.owner.iter().all(|owner| registered.owner_references().iter().any(|found| found.name == *owner))
    }

    /// Names the owner in `wanted`. It is read anew, so that a pod that outlives it registers nothing.
    pub(super) async fn adopt(&self, client: &Client, wanted: &mut MutatingWebhookConfiguration) -> Result<(), String> {
        let Some(name) = &self.owner else { return Ok(()) };
        let roles = Api::<ClusterRole>::all(client.clone());
        let found = api::call("get", "clusterroles.rbac.authorization.k8s.io", roles.get_metadata_opt(name)).await;
        let owner = found.map_err(|error| error.to_string())?.filter(|role| role.metadata.deletion_timestamp.is_none());
        let reference = owner.and_then(|role| role.owner_ref(&())).ok_or_else(|| {
            format!("the ClusterRole {name}, which is to own the registration, is missing or being deleted")
        })?;
        wanted.metadata.owner_references = Some(vec![reference]);
        Ok(())
    }
}

/// An EndpointSlice, read only as far as the readiness of its endpoints.
#[derive(Clone, Deserialize)]
pub(super) struct SliceReadiness {
    endpoints: Option<Vec<EndpointReadiness>>,
}

#[derive(Clone, Deserialize)]
struct EndpointReadiness {
    conditions: Option<Conditions>,
}

#[derive(Clone, Deserialize)]
struct Conditions {
    ready: Option<bool>,
}

pub(super) async fn has_ready_endpoint(slices: &mut Reflector<SliceReadiness>) -> Result<bool, ApiError> {
    let slices = slices.objects().await?;
    let mut endpoints = slices.values().flat_map(|slice| slice.endpoints.iter().flatten());
    Ok(endpoints.any(|endpoint| endpoint.conditions.as_ref().and_then(|conditions| conditions.ready) != Some(false)))
}
