//! `hookway uninstall`.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, anyhow};
use hookway_base::host;
use hookway_certs::{Purpose, published};
use hookway_cluster::api::{ApiError, ConnectError, Connection};
use hookway_cluster::presence::{self, Peer};
use kube::Client;
use serde_json::{Value, json};

use crate::api_endpoints::ApiEndpoints;
use crate::host::{CONFIG, EGRESS_FILE, LocalApiServer, REGISTRATION_VARIABLE};
use crate::machine::Machine;
use crate::rbac::{self, RbacObjects};
use crate::systemd::{AGENT, HOST, systemctl};
use crate::{registration, resolver};

pub struct Uninstall {
    /// `None` leaves the cluster alone.
    pub admin: Option<Result<Connection, ConnectError>>,
    pub api_server: Option<LocalApiServer>,
    /// Also remove the CA, and an edited configuration.
    pub purge: bool,
}

impl Uninstall {
    pub async fn run(mut self, machine: &mut Machine) -> Result<()> {
        if machine.has_no_install() {
            if self.purge && !machine.journal.undo.is_empty() {
                return machine.restore_all(true);
            }
            machine.say("Hookway is not installed on this host. To undo the relay, use --relay.");
            return Ok(());
        }
        let needs_cluster = |error: &dyn std::fmt::Display| {
            anyhow!("{error}. This host is unchanged; to restore it and leave the cluster alone, use --host-only")
        };
        let mut left = None;
        if let Some((namespace, admin)) = machine.journal.namespace.clone().zip(self.admin.take()) {
            let endpoints = ApiEndpoints::find(&admin.map_err(|error| needs_cluster(&error))?)
                .await
                .map_err(|error| needs_cluster(&error))?;
            endpoints.own.check_is_cluster_of(machine)?;
            let was_last = self.leave_cluster(machine, &endpoints.own.client, &namespace).await?;
            left = Some((endpoints, namespace, was_last));
        }

        resolver::restore(machine).await?;
        for service in [HOST, AGENT].iter().filter(|service| machine.journal.services.contains(service.name)) {
            service.stop(machine).await?;
        }
        if machine.journal.services.contains(HOST.name)
            && !machine.has_own_root()
            && machine.announce_step("remove the nftables table and the routes")
        {
            hookway_proxy::Capture::remove_abandoned_rules().await;
            let _ = std::fs::remove_file("/run/hookway/egress.sock");
        }
        if let Some((endpoints, namespace, was_last)) = left.filter(|_| !machine.is_dry_run) {
            // It may have renewed its Lease since. Failing that, the other gateways delete it after a day.
            let delete = |endpoint| Box::pin(delete_leases(endpoint, &namespace));
            let _ = futures_util::future::select_ok(
                [&endpoints.own].into_iter().chain(&endpoints.others).map(|endpoint| delete(&endpoint.client)),
            )
            .await;
            if !was_last && let Err(error) = self.finish_if_last(machine, &endpoints.own.client, &namespace).await {
                machine.say(format_args!("warning: cannot tell whether this has become the last host: {error}"));
            }
        }
        self.keep_egress_file(machine);
        machine.keep_if_edited(CONFIG);
        machine.restore_all(self.purge)?;
        if machine.is_live() {
            systemctl(&["daemon-reload"]).await?;
        }
        Ok(())
    }

    /// Comes while Hookway still carries the API server's calls, since these writes may need them. Returns whether no
    /// other host serves.
    async fn leave_cluster(&self, machine: &mut Machine, client: &Client, namespace: &str) -> Result<bool> {
        let others = OtherHosts::find(client, namespace).await?;
        let serving = &others.serving;
        if serving.is_empty() {
            // A running injector would put its registration back.
            machine.expect_restart(HOST.name)?;
            HOST.set_variable(machine, REGISTRATION_VARIABLE, Some("off"))?;
            if let Err(error) = HOST.run(machine, true).await {
                machine.say(format_args!("warning: {error:#}"));
                HOST.stop(machine).await?;
            }
            registration::remove(machine, client).await?;
        } else {
            machine.say(format_args!(
                "Hookway stays on {}, so the injector stays registered. Pods that ask for a sidecar will fail on this host's API server.",
                Vec::from_iter(serving.iter().map(String::as_str)).join(", ")
            ));
        }
        self.remove_objects(machine, client, namespace, &others).await;
        Ok(serving.is_empty())
    }

    /// Hosts that are uninstalled at the same time each see the others at first.
    async fn finish_if_last(&self, machine: &Machine, client: &Client, namespace: &str) -> Result<(), ApiError> {
        let others = OtherHosts::find(client, namespace).await?;
        if others.serving.is_empty() {
            machine.say("The other hosts have left meanwhile.");
            registration::remove(machine, client).await?;
            self.remove_objects(machine, client, namespace, &others).await;
        }
        Ok(())
    }

    async fn remove_objects(&self, machine: &Machine, client: &Client, namespace: &str, others: &OtherHosts) {
        let is_last = others.present.is_empty();
        let permissions = if is_last { ", and remove Hookway's permissions" } else { "" };
        if !machine.announce_step(format_args!("revoke this host's token{permissions}")) {
            return;
        }
        let removing = async {
            RbacObjects { namespace }.remove(client, is_last).await?;
            delete_leases(client, namespace).await?;
            let ca = [
                ("Secret", Purpose::Cluster.secret_name()),
                ("Secret", Purpose::Egress.secret_name()),
                ("ConfigMap", published::NAME),
            ];
            for (kind, name) in ca.into_iter().filter(|_| self.purge && is_last && !others.is_any_running) {
                machine.announce_step(format_args!("delete the {kind} {namespace}/{name}"));
                rbac::delete(client, &reference("v1", kind, namespace, name)).await?;
            }
            Ok::<_, ApiError>(())
        };
        if let Err(error) = removing.await {
            machine.say(format_args!("warning: some objects are left in {namespace}: {error}"));
        }
    }

    /// Without that file, the API server would not start again.
    fn keep_egress_file(&self, machine: &mut Machine) {
        let Some(server) = &self.api_server else { return };
        let mounts_it =
            |text: String| text.lines().any(|line| !line.trim_start().starts_with('#') && line.contains(EGRESS_FILE));
        let is_named = [&server.egress_file, &server.next_egress_file]
            .iter()
            .any(|file| file.as_deref() == Some(Path::new(EGRESS_FILE)))
            || server.definition.as_ref().is_some_and(|path| std::fs::read_to_string(path).is_ok_and(mounts_it));
        let volumes = if server.is_static_pod { ", and the volumes hookway-egress and hookway-socket," } else { "" };
        let remedy = format!("Remove its --egress-selector-config-file{volumes} and restart it.");
        if server.uses_our_socket {
            machine.say(format_args!(
                "warning: the API server still points at Hookway's egress socket, so its calls to webhooks and kubelets fail. {remedy}"
            ));
        } else if is_named {
            machine.say(format_args!("warning: the API server still names {EGRESS_FILE}. {remedy}"));
        }
        if is_named {
            machine.journal.undo.remove(Path::new(EGRESS_FILE));
            machine.say(format_args!("keep {EGRESS_FILE}, without which the API server would not start"));
        }
    }
}

/// The other hosts that still need something of Hookway's in the cluster.
struct OtherHosts {
    /// These need the registration. One that comes back makes it again.
    serving: BTreeSet<String>,
    /// These need the permissions. Hookway may be stopped there, or in a role that keeps no Lease.
    present: BTreeSet<String>,
    /// Also in a pod, which needs the CA.
    is_any_running: bool,
}

impl OtherHosts {
    async fn find(client: &Client, namespace: &str) -> Result<Self, ApiError> {
        let leases = presence::watch_all(client, namespace).objects().await?;
        let live = leases.values().map(Peer::of).filter(|peer| peer.is_live() && peer.host != host::name());
        let with_token = RbacObjects { namespace }.other_hosts(client).await?;
        Ok(Self::of(&with_token, &live.map(|peer| peer.host).collect(), &presence::api_server_hosts(client).await?))
    }

    /// A token alone counts for nothing, since a host that is gone leaves its own behind.
    fn of(with_token: &BTreeSet<String>, running: &BTreeSet<String>, api_servers: &BTreeSet<String>) -> Self {
        let serving = running & &(with_token | api_servers);
        Self { present: &serving | &(with_token & api_servers), serving, is_any_running: !running.is_empty() }
    }
}

async fn delete_leases(client: &Client, namespace: &str) -> Result<(), ApiError> {
    for role in ["gateway", "injector"] {
        rbac::delete(
            client,
            &reference("coordination.k8s.io/v1", "Lease", namespace, &presence::object_name(role, &host::name())),
        )
        .await?;
    }
    Ok(())
}

fn reference(api_version: &str, kind: &str, namespace: &str, name: &str) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"namespace": namespace, "name": name}})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_that_is_gone_holds_nothing_in_the_cluster() {
        let set = |names: &str| BTreeSet::from_iter(names.split(' ').map(String::from));
        let others = OtherHosts::of(&set("gone stopped up"), &set("up by-hand pod"), &set("stopped up by-hand bare"));
        assert_eq!((others.serving, others.present), (set("up by-hand"), set("up by-hand stopped")));
    }

    #[test]
    fn the_egress_file_stays_while_anything_names_it() {
        let volume = format!("hostPath: {{path: {EGRESS_FILE}, type: File}}");
        for (manifest, next, stays) in [
            (volume.clone(), None, true),
            (String::new(), Some(EGRESS_FILE), true),
            (format!("# {volume}"), None, false),
        ] {
            let root = tempfile::tempdir().unwrap();
            let mut machine = Machine::open(Some(root.path()), false).unwrap();
            machine.write(EGRESS_FILE, "", 0o644).unwrap();
            std::fs::write(machine.locate("manifest"), &manifest).unwrap();
            let server = LocalApiServer {
                definition: Some(machine.locate("manifest")),
                is_static_pod: true,
                uid: 0,
                egress_file: None,
                next_egress_file: next.map(Into::into),
                uses_our_socket: false,
            };
            Uninstall { admin: None, api_server: Some(server), purge: true }.keep_egress_file(&mut machine);
            machine.restore_all(true).unwrap();
            assert_eq!(machine.locate(EGRESS_FILE).exists(), stays, "{manifest}");
        }
    }
}
