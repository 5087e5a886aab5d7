//! Removing a host's objects from the cluster, and the shared objects that no other host needs.

use std::collections::BTreeSet;

use anyhow::Result;
use futures_util::future::select_ok;
use hookway_base::host;
use hookway_certs::{CaKind, published};
use hookway_cluster::api::ApiError;
use hookway_cluster::membership::{self, Peer};
use hookway_cluster::roster::Roster;
use hookway_cluster::well_known::{GATEWAY_ROLE, INJECTOR_ROLE};
use kube::Client;

use crate::api_endpoints::ApiEndpoints;
use crate::machine::Machine;
use crate::rbac::RbacObjects;
use crate::systemd::{HOST_UNIT, REGISTRATION_VARIABLE};
use crate::{objects, registration};

/// The removal of this host from the cluster. It begins before the host's unit is stopped, and finishes afterwards.
pub(super) struct ClusterCleanup {
    endpoints: ApiEndpoints,
    namespace: String,
    purge: bool,
    /// Whether no other host was serving at the beginning.
    was_last_host: bool,
}

impl ClusterCleanup {
    /// Deletes the objects. Call it while Hookway still runs, because the API server may need it to reach the webhooks
    /// that admit these writes.
    pub(super) async fn begin(
        machine: &mut Machine,
        endpoints: ApiEndpoints,
        namespace: String,
        purge: bool,
    ) -> Result<Self> {
        let others = OtherHosts::find(&endpoints.primary.client, &namespace).await?;
        let cleanup = Self { endpoints, namespace, purge, was_last_host: others.serving.is_empty() };
        if cleanup.was_last_host {
            stop_registering(machine).await?;
            registration::remove(machine, cleanup.client()).await?;
        } else {
            let hosts: Vec<_> = others.serving.iter().map(String::as_str).collect();
            machine.say(format_args!(
                "Hookway stays on {}, so the injector stays registered. \
                 Pods that ask for a sidecar will fail on this host's API server.",
                hosts.join(", ")
            ));
        }
        cleanup.remove_objects(machine, &others).await;
        Ok(cleanup)
    }

    /// Deletes what has appeared, or has become unused, since [`Self::begin`]. Call it once the unit has stopped.
    pub(super) async fn finish(self, machine: &Machine) {
        // The unit may have renewed its Leases before it stopped. If no endpoint accepts the deletion, the other
        // gateways delete them after a day.
        let endpoints = std::iter::once(&self.endpoints.primary).chain(&self.endpoints.fallbacks);
        let _ = select_ok(endpoints.map(|endpoint| Box::pin(self.delete_leases(&endpoint.client)))).await;

        if !self.was_last_host
            && let Err(error) = self.remove_shared_if_now_last(machine).await
        {
            machine.say(format_args!("warning: cannot tell whether this has become the last host: {error}"));
        }
    }

    /// Hosts that are uninstalled at the same time all see each other at first, so each looks again at the end.
    async fn remove_shared_if_now_last(&self, machine: &Machine) -> Result<(), ApiError> {
        let others = OtherHosts::find(self.client(), &self.namespace).await?;
        if others.serving.is_empty() {
            machine.say("The other hosts have left meanwhile.");
            registration::remove(machine, self.client()).await?;
            self.remove_objects(machine, &others).await;
        }
        Ok(())
    }

    /// Deletes every object except the registration. A failure is only a warning.
    async fn remove_objects(&self, machine: &Machine, others: &OtherHosts) {
        let permissions = if others.installed.is_empty() { ", and remove Hookway's permissions" } else { "" };
        if machine.announce_step(format_args!("revoke this host's token{permissions}"))
            && let Err(error) = self.try_remove_objects(machine, others).await
        {
            machine.say(format_args!("warning: some objects are left in {}: {error}", self.namespace));
        }
    }

    async fn try_remove_objects(&self, machine: &Machine, others: &OtherHosts) -> Result<(), ApiError> {
        let namespace = &self.namespace;
        let rbac = RbacObjects { namespace };
        rbac.revoke_token(self.client()).await?;
        if others.installed.is_empty() {
            rbac.delete_shared(self.client()).await?;
        }
        self.delete_leases(self.client()).await?;

        if self.purge && others.installed.is_empty() && !others.is_any_running {
            let ca_objects = [
                ("Secret", CaKind::Cluster.secret_name()),
                ("Secret", CaKind::Egress.secret_name()),
                ("ConfigMap", published::NAME),
            ];
            for (kind, name) in ca_objects {
                machine.announce_step(format_args!("delete the {kind} {namespace}/{name}"));
                objects::delete(self.client(), &objects::reference("v1", kind, namespace, name)).await?;
            }
        }
        Ok(())
    }

    async fn delete_leases(&self, client: &Client) -> Result<(), ApiError> {
        let memberships = [GATEWAY_ROLE, INJECTOR_ROLE].map(|role| membership::object_name(role, &host::name()));
        for name in memberships.into_iter().chain([Roster::lease_name(&host::name())]) {
            let lease = objects::reference("coordination.k8s.io/v1", "Lease", &self.namespace, &name);
            objects::delete(client, &lease).await?;
        }
        Ok(())
    }

    fn client(&self) -> &Client {
        &self.endpoints.primary.client
    }
}

/// Restarts the unit with its registration turned off, because a running injector would put a deleted one back.
async fn stop_registering(machine: &mut Machine) -> Result<()> {
    machine.mark_restart_due(HOST_UNIT.name)?;
    HOST_UNIT.set_variable(machine, REGISTRATION_VARIABLE, Some("off"))?;
    if let Err(error) = HOST_UNIT.ensure_running(machine, true).await {
        machine.say(format_args!("warning: {error:#}"));
        HOST_UNIT.stop(machine).await?;
    }
    Ok(())
}

/// The other hosts that still need some of Hookway's objects in the cluster.
struct OtherHosts {
    /// The hosts on which Hookway is running, and which therefore need the registration. A host on which Hookway is
    /// stopped creates the registration again when it starts.
    serving: BTreeSet<String>,
    /// The hosts that need the RBAC objects. On some, Hookway may be stopped, or in a role that keeps no Lease.
    installed: BTreeSet<String>,
    /// Whether Hookway is running anywhere else, even in a pod, and so needs the CA.
    is_any_running: bool,
}

impl OtherHosts {
    async fn find(client: &Client, namespace: &str) -> Result<Self, ApiError> {
        let leases = membership::watch_all(client, namespace).objects().await?;
        let members = leases.values().map(Peer::of).filter(|member| member.is_live() && member.host != host::name());
        let running = members.map(|member| member.host).collect();
        let with_token = RbacObjects { namespace }.other_hosts(client).await?;
        let with_api_server = membership::api_server_hosts(client).await?;
        Ok(Self::classify(&with_token, &running, &with_api_server))
    }

    /// A token alone does not make a host count, because a host that no longer exists leaves its token behind. Nor does
    /// a Lease alone, because it may be that of a pod.
    fn classify(with_token: &BTreeSet<String>, running: &BTreeSet<String>, with_api_server: &BTreeSet<String>) -> Self {
        let is_host = |name: &&String| with_token.contains(*name) || with_api_server.contains(*name);
        let serving: BTreeSet<_> = running.iter().filter(is_host).cloned().collect();
        let installed = with_token.intersection(with_api_server).chain(&serving).cloned().collect();
        Self { serving, installed, is_any_running: !running.is_empty() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_that_is_gone_holds_nothing_in_the_cluster() {
        let set = |names: &str| names.split(' ').map(String::from).collect::<BTreeSet<_>>();
        let with_token = set("gone stopped up");
        let running = set("up by-hand pod");
        let with_api_server = set("stopped up by-hand bare");
        let others = OtherHosts::classify(&with_token, &running, &with_api_server);
        assert_eq!(others.serving, set("up by-hand"));
        assert_eq!(others.installed, set("up by-hand stopped"));
    }
}
