//! Finding an administrator's kubeconfig, for the subcommands that need one.

use hookway_cluster::api::{ConnectError, Connection};

use crate::settings::Settings;

/// Connects as `--kubeconfig` or its defaults say. Under sudo on a control-plane host there is seldom a
/// `~/.kube/config`, so the usual places for an administrator's kubeconfig are tried last.
pub(super) async fn connect_as_administrator(settings: &Settings) -> Result<Connection, ConnectError> {
    let result = Connection::open(settings.kubeconfig.as_deref()).await;
    if matches!(result, Err(ConnectError::NoCluster))
        && let Some(path) = hookway_installer::find_admin_kubeconfig()
    {
        return Connection::open(Some(path)).await;
    }
    result
}
