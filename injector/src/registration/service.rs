//! Registering injectors that run in pods, behind a Service.

use hookway_cluster::api::{self, ApiError};
use hookway_cluster::well_known::SERVICE_NAME_LABEL;
use hookway_cluster::{Key, Reflector, WatchSpec};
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
    /// The name of a ClusterRole to make the registration's owner, so that deleting it also deletes the registration.
    pub owner: Option<String>,
}

impl InjectorService {
    /// The Service's DNS name, which API servers expect the injector's certificate to have as a SAN.
    pub fn host(&self) -> String {
        Key::namespaced(&self.namespace, &self.name).service_dns_name()
    }

    /// Starts a watch of the Service's EndpointSlices.
    pub(super) fn watch_slices(&self, client: &Client) -> Reflector<SliceReadiness> {
        let selector = format!("{SERVICE_NAME_LABEL}={}", self.name);
        Reflector::start(client, WatchSpec::of::<EndpointSlice>().in_namespace(&self.namespace).labelled(&selector))
    }

    /// Whether `registered` has the owner that it should have, if it should have one.
    pub(super) fn is_owner_set(&self, registered: &MutatingWebhookConfiguration) -> bool {
        let Some(owner) = &self.owner else { return true };
        registered.owner_references().iter().any(|reference| reference.name == *owner)
    }

    /// Sets the owner reference in `desired`, if there is to be an owner.
    ///
    /// The ClusterRole is read for every write, so that a pod which outlives it cannot create the registration again.
    pub(super) async fn set_owner(
        &self,
        client: &Client,
        desired: &mut MutatingWebhookConfiguration,
    ) -> Result<(), String> {
        let Some(name) = &self.owner else { return Ok(()) };
        let roles = Api::<ClusterRole>::all(client.clone());
        let found = api::call("get", "clusterroles.rbac.authorization.k8s.io", roles.get_metadata_opt(name)).await;
        let role = found.map_err(|error| error.to_string())?.filter(|role| role.metadata.deletion_timestamp.is_none());
        let Some(reference) = role.and_then(|role| role.owner_ref(&())) else {
            return Err(format!(
                "the ClusterRole {name}, which is to own the registration, is missing or being deleted"
            ));
        };
        desired.metadata.owner_references = Some(vec![reference]);
        Ok(())
    }
}

/// An EndpointSlice, read only as far as the readiness of its endpoints.
#[derive(Clone, Deserialize)]
pub(super) struct SliceReadiness {
    endpoints: Option<Vec<EndpointReadiness>>,
}

pub(super) async fn has_ready_endpoint(slices: &mut Reflector<SliceReadiness>) -> Result<bool, ApiError> {
    let slices = slices.objects().await?;
    let mut endpoints = slices.values().flat_map(|slice| slice.endpoints.iter().flatten());
    // Kubernetes says to treat an endpoint whose readiness is unknown as ready.
    Ok(endpoints.any(|endpoint| endpoint.conditions.as_ref().and_then(|conditions| conditions.ready) != Some(false)))
}

#[derive(Clone, Deserialize)]
struct EndpointReadiness {
    conditions: Option<ReadyCondition>,
}

#[derive(Clone, Deserialize)]
struct ReadyCondition {
    ready: Option<bool>,
}
