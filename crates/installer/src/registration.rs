//! The injector's registration, which hosts share, and which may be a chart's instead.

use hookway_cluster::api::{self, ApiError};
use hookway_cluster::registration::{BY_HOST, NAME, OWNER_ANNOTATION, RESOURCE};
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use kube::api::DeleteParams;
use kube::{Api, Client, ResourceExt};

use crate::machine::Machine;

/// Whether there is one that a host must leave alone.
pub(crate) async fn is_foreign(client: &Client) -> Result<bool, ApiError> {
    Ok(owner(client).await?.is_some_and(|owner| owner != BY_HOST))
}

/// No webhook can refuse this write.
pub(crate) async fn remove(machine: &Machine, client: &Client) -> Result<(), ApiError> {
    if owner(client).await?.as_deref() == Some(BY_HOST)
        && machine.announce_step(format_args!("delete the MutatingWebhookConfiguration {NAME}"))
    {
        api::delete(&configurations(client), RESOURCE, NAME, &DeleteParams::default()).await?;
    }
    Ok(())
}

/// Who made it, if it exists. Empty if that was not Hookway.
async fn owner(client: &Client) -> Result<Option<String>, ApiError> {
    let found = api::call("get", RESOURCE, configurations(client).get_opt(NAME)).await?;
    Ok(found.map(|found| found.annotations().get(OWNER_ANNOTATION).cloned().unwrap_or_default()))
}

fn configurations(client: &Client) -> Api<MutatingWebhookConfiguration> {
    Api::all(client.clone())
}
