//! Connecting a subcommand to the cluster.

use std::path::Path;

use hookway_cluster::api::{ConnectError, Connection};

use crate::settings::Settings;

/// Connects as `--kubeconfig` and `--context`, or their defaults, say.
pub(super) async fn connect(settings: &Settings) -> Result<Connection, ConnectError> {
    open(settings.kubeconfig.as_deref(), settings).await
}

/// Connects as `--kubeconfig` or its defaults say. Under sudo on a control-plane host there is seldom a
/// `~/.kube/config`, so the usual places for an administrator's kubeconfig are tried last.
pub(super) async fn connect_as_administrator(settings: &Settings) -> Result<Connection, ConnectError> {
    let result = connect(settings).await;
    if matches!(result, Err(ConnectError::NoCluster))
        && let Some(path) = hookway_installer::find_admin_kubeconfig()
    {
        return open(Some(path), settings).await;
    }
    result
}

async fn open(kubeconfig: Option<&Path>, settings: &Settings) -> Result<Connection, ConnectError> {
    Ok(Connection::open_context(kubeconfig, settings.context.as_deref()).await?.waiting_out_throttling())
}
