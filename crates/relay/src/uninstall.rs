//! Undoing the relay from outside, with an administrator's credentials. No relay need be running.

use std::time::Duration;

use hookway_cluster::api::{self, ApiError};
use hookway_cluster::well_known::{LEASES_RESOURCE, RELAY_ROLE, ROLE_LABEL};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams};
use kube::{Api, Client};
use tokio::time::{sleep, timeout};

use crate::controller::{Controller, RelayScope};
use crate::leader::{self, LeaderElection};
use crate::writer::{ObjectWriter, PROPAGATION_DELAY};

/// Restores every relayed object, and then deletes the relay that a chart has kept. Returns what to tell the operator,
/// or `None` if the cluster has no relay.
pub async fn restore(client: &Client, namespace: &str, is_dry_run: bool) -> Result<Option<String>, String> {
    let (leases, deployments) =
        (Api::<Lease>::namespaced(client.clone(), namespace), Api::<Deployment>::namespaced(client.clone(), namespace));
    let found = async {
        let is_charts = api::call("get", "deployments.apps", deployments.get_metadata_opt(DEPLOYMENT)).await?.is_some();
        let has_lease = api::call("get", LEASES_RESOURCE, leases.get_metadata_opt(leader::NAME)).await?.is_some();
        Ok::<_, ApiError>((
            is_charts,
            has_lease,
            !crate::controller::watch_own_slices(client).objects().await?.is_empty(),
        ))
    };
    let (is_charts, has_lease, has_slices) = found.await.map_err(|error| error.to_string())?;
    if !is_charts && !has_lease && !has_slices {
        return Ok(None);
    }
    if !is_charts && !has_lease {
        let (all, named) = (
            Api::<Lease>::all(client.clone()),
            ListParams::default().fields(&format!("metadata.name={}", leader::NAME)),
        );
        let found =
            api::call("list", LEASES_RESOURCE, all.list_metadata(&named)).await.map_err(|error| error.to_string())?;
        if let Some(other) = found.iter().find_map(|lease| lease.metadata.namespace.as_ref()) {
            return Err(format!(
                "the relay runs in the namespace {other}, and would undo this; give --namespace {other}"
            ));
        }
    }
    if is_dry_run {
        return Ok(Some(
            "would restore every relayed webhook, CRD, APIService and Service, and remove the relay".into(),
        ));
    }
    if is_charts || has_lease {
        LeaderElection::new(client, namespace, "hookway uninstall".into())
            .seize(TERM)
            .await
            .map_err(|error| error.to_string())?;
    }
    let writer = ObjectWriter::new(client);
    timeout(TERM / 2, Controller::start(client, namespace, RelayScope::None).run(&writer)).await.map_err(
        |_| "some objects could not be restored, for the reasons above, so the relay has been kept; if a webhook refuses the writes, set its failurePolicy to Ignore, and run this again",
    )?;
    // For the last Events.
    sleep(PROPAGATION_DELAY).await;
    if has_lease && !is_charts {
        return Ok(Some(format!(
            "Every relayed object is restored. Stop each relay within {} minutes, or it will relay them again.",
            TERM.as_secs() / 120
        )));
    }
    remove_chart_objects(client, namespace)
        .await
        .map_err(|error| format!("every relayed object is restored, but {error}"))?;
    Ok(Some("Every relayed object is restored, and the relay is removed.".into()))
}

/// The bindings go first, so that a pod which is still running can change nothing.
async fn remove_chart_objects(client: &Client, namespace: &str) -> Result<(), ApiError> {
    const RBAC: &str = "rbac.authorization.k8s.io";
    let kinds = [
        (RBAC, "ClusterRoleBinding", ACCOUNT),
        (RBAC, "RoleBinding", ACCOUNT),
        ("apps", "Deployment", DEPLOYMENT),
        ("policy", "PodDisruptionBudget", DEPLOYMENT),
        (RBAC, "ClusterRole", ACCOUNT),
        (RBAC, "Role", ACCOUNT),
        ("", "ServiceAccount", ACCOUNT),
        ("coordination.k8s.io", "Lease", leader::NAME),
    ];
    let params = DeleteParams::background();
    for (group, kind, name) in kinds {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind));
        let api: Api<DynamicObject> = if kind.starts_with("Cluster") {
            Api::all_with(client.clone(), &resource)
        } else {
            Api::namespaced_with(client.clone(), namespace, &resource)
        };
        api::delete(&api, &resource.plural, name, &params).await?;
    }
    let (leases, relays) = (
        Api::<Lease>::namespaced(client.clone(), namespace),
        ListParams::default().labels(&format!("{ROLE_LABEL}={RELAY_ROLE}")),
    );
    api::call("deletecollection", LEASES_RESOURCE, leases.delete_collection(&params, &relays)).await.map(drop)
}

const DEPLOYMENT: &str = "hookway-relay";
const ACCOUNT: &str = "hookway-chart-relay";
const TERM: Duration = Duration::from_secs(240);
