//! `hookway uninstall`: removing Hookway from a host, and the host from the cluster.

mod cluster;
mod dependence;

use std::fmt::Display;
use std::path::Path;

use anyhow::{Result, anyhow};
use hookway_cluster::api::{ConnectError, Connection};
use hookway_cluster::well_known::DEFAULT_EGRESS_SOCKET;

use self::cluster::ClusterCleanup;
use crate::api_endpoints::ApiEndpoints;
use crate::host::LocalApiServer;
use crate::kubeconfig::InstalledKubeconfig;
use crate::machine::Machine;
use crate::paths::{CONFIG, EGRESS_FILE};
use crate::resolver;
use crate::systemd::{AGENT_UNIT, HOST_UNIT, systemctl};

/// The choices for an uninstall.
pub struct Uninstall {
    /// The result of connecting to the cluster as an administrator. An error matters only if this host has objects
    /// there, which a worker has not. `None` leaves the cluster alone.
    pub admin: Option<Result<Connection, ConnectError>>,
    /// The API server on this host, if one was found.
    pub api_server: Option<LocalApiServer>,
    /// Whether to remove the CA and edited files too.
    pub purge: bool,
}

impl Uninstall {
    /// Removes this host's objects from the cluster, stops its units, and restores its files.
    pub async fn run(self, machine: &mut Machine) -> Result<()> {
        if machine.has_no_install() {
            if self.purge && !machine.journal.undo.is_empty() {
                return machine.restore_all(true);
            }
            machine.say("Hookway is not installed on this host. To undo the relay, use --relay.");
            return Ok(());
        }

        let mut cleanup = None;
        if let Some(namespace) = machine.journal.namespace.clone()
            && let Some(admin) = self.admin
        {
            let admin = admin.map_err(cluster_unreachable)?;
            let endpoints = ApiEndpoints::discover(&admin).await.map_err(cluster_unreachable)?;
            InstalledKubeconfig::read(machine).ensure_same_cluster(&endpoints.primary)?;
            cleanup = Some(ClusterCleanup::begin(machine, endpoints, namespace, self.purge).await?);
        }
        stop_units(machine).await?;
        if let Some(cleanup) = cleanup
            && !machine.is_dry_run
        {
            cleanup.finish(machine).await;
        }

        if let Some(server) = &self.api_server {
            keep_egress_file_if_used(machine, server);
        }
        machine.keep_if_edited(CONFIG);
        machine.restore_all(self.purge)?;
        if machine.is_live() {
            systemctl(&["daemon-reload"]).await?;
        }
        Ok(())
    }
}

fn cluster_unreachable(error: impl Display) -> anyhow::Error {
    anyhow!("{error}. This host is unchanged; to restore it and leave the cluster alone, use --host-only")
}

/// Restores the resolver, stops the installed units, and removes what the host's unit leaves for its next start.
async fn stop_units(machine: &mut Machine) -> Result<()> {
    resolver::restore(machine).await?;
    for unit in [HOST_UNIT, AGENT_UNIT] {
        if machine.journal.services.contains(unit.name) {
            unit.stop(machine).await?;
        }
    }
    if machine.journal.services.contains(HOST_UNIT.name)
        && !machine.has_alternate_root()
        && machine.announce_step("remove the nftables table and the routes")
    {
        hookway_proxy::Capture::remove_abandoned_rules().await;
        let _ = std::fs::remove_file(DEFAULT_EGRESS_SOCKET);
    }
    Ok(())
}

/// Warns if the API server still uses Hookway's egress configuration. If it names the file, the file is kept, because
/// the API server would not start without it.
fn keep_egress_file_if_used(machine: &mut Machine, server: &LocalApiServer) {
    let is_egress_file = |path: Option<&Path>| path == Some(Path::new(EGRESS_FILE));
    let definition = server.definition.as_ref().and_then(|path| std::fs::read_to_string(path).ok()).unwrap_or_default();
    // A static pod that has lost the flag may still mount the file.
    let is_in_definition =
        definition.lines().any(|line| !line.trim_start().starts_with('#') && line.contains(EGRESS_FILE));
    let is_named = is_egress_file(server.egress_file.as_deref())
        || is_egress_file(server.next_egress_file.as_deref())
        || is_in_definition;

    let volumes = if server.is_static_pod { ", and the volumes hookway-egress and hookway-socket," } else { "" };
    let remedy = format!("Remove its --egress-selector-config-file{volumes} and restart it.");
    if server.uses_our_socket {
        machine.say(format_args!(
            "warning: the API server still points at Hookway's egress socket, \
             so its calls to webhooks and kubelets fail. {remedy}"
        ));
    } else if is_named {
        machine.say(format_args!("warning: the API server still names {EGRESS_FILE}. {remedy}"));
    }
    if is_named {
        machine.journal.undo.remove(Path::new(EGRESS_FILE));
        machine.say(format_args!("keep {EGRESS_FILE}, without which the API server would not start"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a purge keeps the egress file, for an API server with this manifest and this flag in it.
    fn keeps_egress_file(manifest: &str, next_egress_file: Option<&str>) -> bool {
        let root = tempfile::tempdir().unwrap();
        let mut machine = Machine::open(Some(root.path()), false).unwrap();
        machine.write(EGRESS_FILE, "", 0o644).unwrap();
        std::fs::write(machine.locate("manifest"), manifest).unwrap();
        let server = LocalApiServer {
            definition: Some(machine.locate("manifest")),
            is_static_pod: true,
            uid: 0,
            egress_file: None,
            next_egress_file: next_egress_file.map(Into::into),
            uses_our_socket: false,
        };
        keep_egress_file_if_used(&mut machine, &server);
        machine.restore_all(true).unwrap();
        machine.locate(EGRESS_FILE).exists()
    }

    #[test]
    fn the_egress_file_stays_while_anything_names_it() {
        let volume = format!("hostPath: {{path: {EGRESS_FILE}, type: File}}");
        assert!(keeps_egress_file(&volume, None));
        assert!(keeps_egress_file("", Some(EGRESS_FILE)));
        assert!(!keeps_egress_file(&format!("# {volume}"), None));
    }
}
