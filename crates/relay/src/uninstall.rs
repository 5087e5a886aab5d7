//! Undoing the relay from outside the cluster, with an administrator's credentials. No replica needs to be running.

use std::time::Duration;

use hookway_cluster::api::{self, ApiError};
use hookway_cluster::well_known::{LEASES_RESOURCE, RELAY_ROLE, ROLE_LABEL};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams};
use kube::{Api, Client};
use tokio::time::{sleep, timeout};

use crate::controller::{Controller, RelayScope};
use crate::leader::{LEADER_LEASE, LeaderElection};
use crate::slices::watch_relay_slices;
use crate::writer::ObjectWriter;

/// Restores every relayed object, and then deletes the relay's own objects, which `helm uninstall` leaves in place.
///
/// Returns a message for the operator, or `None` if the cluster has no relay. A dry run changes nothing.
pub async fn restore(client: &Client, namespace: &str, is_dry_run: bool) -> Result<Option<String>, String> {
    let deployments = Api::<Deployment>::namespaced(client.clone(), namespace);
    let deployment = api::call("get", "deployments.apps", deployments.get_metadata_opt(DEPLOYMENT_NAME)).await;
    let has_deployment = deployment.map_err(|error| error.to_string())?.is_some();
    let leases = Api::<Lease>::namespaced(client.clone(), namespace);
    let leader_lease = api::call("get", LEASES_RESOURCE, leases.get_opt(LEADER_LEASE)).await;
    let has_leader_lease = leader_lease.map_err(|error| error.to_string())?.is_some();
    let slices = watch_relay_slices(client).objects().await.map_err(|error| error.to_string())?;

    let is_in_namespace = has_deployment || has_leader_lease;
    if !is_in_namespace {
        if slices.is_empty() {
            return Ok(None);
        }
        if let Some(other) = find_leader_namespace(client).await.map_err(|error| error.to_string())? {
            return Err(format!(
                "the relay runs in the namespace {other}, and would undo this; give --namespace {other}"
            ));
        }
    }
    if is_dry_run {
        let message = "would restore every relayed webhook, CRD, APIService and Service, and remove the relay";
        return Ok(Some(message.into()));
    }

    if is_in_namespace {
        // Taking the Lease stops the running controller, which would otherwise relay the objects again.
        let mut election = LeaderElection::new(client, namespace, "hookway uninstall".into());
        election.acquire_by_force(LEASE_DURATION).await.map_err(|error| error.to_string())?;
    }
    let writer = ObjectWriter::new(client);
    let controller = Controller::start(client, namespace, RelayScope::Nothing);
    if timeout(RESTORE_TIMEOUT, controller.run(&writer)).await.is_err() {
        let message = "some objects could not be restored, for the reasons above, so the relay has been kept; if a \
                       webhook refuses the writes, set its failurePolicy to Ignore, and run this again";
        return Err(message.into());
    }
    sleep(EVENT_FLUSH_DELAY).await;

    // Replicas that the chart did not install have to be stopped by the operator, before the Lease expires.
    if has_leader_lease && !has_deployment {
        let minutes = (LEASE_DURATION - RESTORE_TIMEOUT).as_secs() / 60;
        return Ok(Some(format!(
            "Every relayed object is restored. Stop each relay within {minutes} minutes, or it will relay them again."
        )));
    }
    delete_chart_objects(client, namespace)
        .await
        .map_err(|error| format!("every relayed object is restored, but {error}"))?;
    Ok(Some("Every relayed object is restored, and the relay is removed.".into()))
}

/// Looks for the leader's Lease in all namespaces, and returns the first that has it.
async fn find_leader_namespace(client: &Client) -> Result<Option<String>, ApiError> {
    let params = ListParams::default().fields(&format!("metadata.name={LEADER_LEASE}"));
    let leases = api::call("list", LEASES_RESOURCE, Api::<Lease>::all(client.clone()).list(&params)).await?;
    Ok(leases.into_iter().find_map(|lease| lease.metadata.namespace))
}

/// Deletes the objects that the chart keeps for the relay, and the relay's Leases.
async fn delete_chart_objects(client: &Client, namespace: &str) -> Result<(), ApiError> {
    const RBAC_GROUP: &str = "rbac.authorization.k8s.io";
    let params = DeleteParams::background();
    let delete = async |group: &str, kind: &str, name: &str| {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind));
        let objects: Api<DynamicObject> = match kind {
            "ClusterRole" | "ClusterRoleBinding" => Api::all_with(client.clone(), &resource),
            _ => Api::namespaced_with(client.clone(), namespace, &resource),
        };
        api::delete(&objects, &resource.plural, name, &params).await
    };
    // The bindings go first, so that a pod which is still running can no longer change anything.
    delete(RBAC_GROUP, "ClusterRoleBinding", RBAC_NAME).await?;
    delete(RBAC_GROUP, "RoleBinding", RBAC_NAME).await?;
    delete("apps", "Deployment", DEPLOYMENT_NAME).await?;
    delete("policy", "PodDisruptionBudget", DEPLOYMENT_NAME).await?;
    delete(RBAC_GROUP, "ClusterRole", RBAC_NAME).await?;
    delete(RBAC_GROUP, "Role", RBAC_NAME).await?;
    delete("", "ServiceAccount", RBAC_NAME).await?;
    delete("coordination.k8s.io", "Lease", LEADER_LEASE).await?;

    let leases = Api::<Lease>::namespaced(client.clone(), namespace);
    let of_replicas = ListParams::default().labels(&format!("{ROLE_LABEL}={RELAY_ROLE}"));
    api::call("deletecollection", LEASES_RESOURCE, leases.delete_collection(&params, &of_replicas)).await?;
    Ok(())
}

/// The name of the chart's Deployment and PodDisruptionBudget for the relay.
const DEPLOYMENT_NAME: &str = "hookway-relay";
/// The name of the chart's ServiceAccount, roles and bindings for the relay.
const RBAC_NAME: &str = "hookway-chart-relay";
/// How long the uninstall holds the leader's Lease, which it does not renew.
const LEASE_DURATION: Duration = Duration::from_secs(240);
const RESTORE_TIMEOUT: Duration = Duration::from_secs(120);
/// Events are sent in the background, and the last ones need a moment before the process exits.
const EVENT_FLUSH_DELAY: Duration = Duration::from_secs(1);
