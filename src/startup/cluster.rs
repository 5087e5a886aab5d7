//! Connecting to the API server, and loading the cluster's objects from it or from `--manifests`.

use anyhow::{Result, anyhow};
use hookway_cluster::api::{ConnectError, Connection};
use hookway_cluster::{Cluster, Kind, WatchOptions};

use super::context::StartupContext;
use crate::settings::Settings;

/// Opens the connection to the API server. Returns `None` under `--manifests`, and for an agent that has no kubeconfig
/// and needs none.
pub(super) async fn connect(settings: &Settings) -> Result<Option<Connection>> {
    if !settings.manifests.is_empty() {
        return Ok(None);
    }
    let opened = Connection::open_context(settings.kubeconfig.as_deref(), settings.context.as_deref()).await;
    let connection = match (opened, &settings.master_url) {
        (Ok(connection), None) => connection,
        (Ok(connection), Some(url)) => Connection::at(url, Some(connection))?,
        (Err(ConnectError::NoCluster), Some(url)) => Connection::at(url, None)?,
        (Err(ConnectError::NoCluster), None) if is_self_sufficient_agent(settings) => return Ok(None),
        (Err(error), _) => return Err(error.into()),
    };
    Ok(Some(connection.following_renewals()))
}

/// Starts to follow the objects in `--manifests`, or else those of `kinds` in the cluster. Returns `None` if there is
/// nothing to follow.
pub(super) fn start(context: &StartupContext, kinds: &[Kind]) -> Result<Option<Cluster>> {
    let settings = context.settings;
    if !settings.manifests.is_empty() {
        let cluster = Cluster::from_files(&settings.manifests, &settings.cluster_domain);
        return Ok(Some(cluster.map_err(|error| anyhow!("--manifests {error}"))?));
    }
    let Some(api) = &context.api else { return Ok(None) };
    if kinds.is_empty() {
        return Ok(None);
    }
    let options = WatchOptions { kinds, relist_interval: settings.relist_interval, state_dir: &settings.state_dir() };
    Ok(Some(Cluster::from_api(api, &options, &settings.cluster_domain, context.health)))
}

/// Whether the only role is the agent, and its flags give it everything that it would otherwise ask the cluster for.
fn is_self_sufficient_agent(settings: &Settings) -> bool {
    let knows_gateways = !settings.server.is_empty() && settings.ca_file.is_some();
    let has_credential = settings.token_file.is_some() || settings.tls_cert_file.is_some();
    settings.role_names() == ["agent"] && knows_gateways && has_credential
}
