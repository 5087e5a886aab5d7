//! The injector's MutatingWebhookConfiguration. All hosts share one, but it may belong to the Helm chart instead.

use hookway_base::host;
use hookway_cluster::api::{self, ApiError};
use hookway_cluster::membership::{self, Peer};
use hookway_cluster::well_known::{
    INJECTOR_REGISTRATION, INJECTOR_ROLE, INSTALLED_BY_ANNOTATION, INSTALLED_BY_HOST, MUTATING_WEBHOOKS_RESOURCE,
};
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use kube::api::{DeleteParams, DynamicObject};
use kube::{Api, Client, ResourceExt};

use crate::machine::Machine;

/// Who created the registration.
#[derive(PartialEq)]
pub(crate) enum RegistrationOwner {
    /// A Hookway on a control-plane host.
    Hosts,
    /// The chart's injector, or something other than Hookway. A host must leave that registration alone.
    Other,
}

/// The owner of the registration, or `None` if there is no registration.
pub(crate) async fn owner(client: &Client) -> Result<Option<RegistrationOwner>, ApiError> {
    let registration =
        api::call("get", MUTATING_WEBHOOKS_RESOURCE, configurations(client).get_opt(INJECTOR_REGISTRATION)).await?;
    Ok(registration.map(|registration| match registration.annotations().get(INSTALLED_BY_ANNOTATION) {
        Some(owner) if owner == INSTALLED_BY_HOST => RegistrationOwner::Hosts,
        _ => RegistrationOwner::Other,
    }))
}

/// Deletes the registration if it is the hosts'. No webhook can block this, because the API server calls no webhook
/// for a write to a webhook configuration.
pub(crate) async fn remove(machine: &Machine, client: &Client) -> Result<(), ApiError> {
    if owner(client).await? == Some(RegistrationOwner::Hosts)
        && machine.announce_step(format_args!("delete the MutatingWebhookConfiguration {INJECTOR_REGISTRATION}"))
    {
        let params = DeleteParams::default();
        api::delete(&configurations(client), MUTATING_WEBHOOKS_RESOURCE, INJECTOR_REGISTRATION, &params).await?;
    }
    Ok(())
}

/// Deals with the registration once this host's injector is gone. It is deleted unless another host's injector runs.
pub(crate) async fn withdraw(machine: &Machine, client: &Client, namespace: &str) -> Result<(), ApiError> {
    if owner(client).await? != Some(RegistrationOwner::Hosts) {
        return Ok(());
    }
    let leases = membership::watch_peers(client, namespace, INJECTOR_ROLE).objects().await?;
    let others = leases.values().map(Peer::of).filter(|peer| peer.is_live() && peer.host != host::name());
    let hosts: Vec<_> = others.map(|peer| peer.host).collect();
    if hosts.is_empty() {
        return remove(machine, client).await;
    }
    machine.say(format_args!(
        "warning: the injector stays registered for {}. This host runs none, so its API server cannot add sidecars.",
        hosts.join(", ")
    ));
    Ok(())
}

fn configurations(client: &Client) -> Api<DynamicObject> {
    crate::objects::api::<MutatingWebhookConfiguration>(client, None)
}
