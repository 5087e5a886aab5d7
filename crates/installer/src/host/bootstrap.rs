//! Starting the host's unit, also on a cluster where an unreachable webhook blocks every write.
//!
//! The unit should run with a token of its own and the CA in the cluster's Secret. Both take writes, and on a broken
//! cluster those work only once Hookway is running. So the unit starts with what is at hand, which may be a copy of the
//! administrator's credentials and a CA on disk, and is restarted with the proper ones as soon as a write succeeds.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Error, Result, bail};
use futures_util::future::select_ok;
use hookway_certs::{CaKind, CertStore, published};
use hookway_cluster::api::ApiError;
use kube::api::DynamicObject;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::instructions;
use super::options::HostInstall;
use crate::api_endpoints::{ApiEndpoint, ApiEndpoints};
use crate::binary::Binary;
use crate::kubeconfig::{self, InstalledKubeconfig};
use crate::machine::Machine;
use crate::paths::{FIRST_CA_DIR, KUBECONFIG};
use crate::rbac::RbacObjects;
use crate::resolver;
use crate::settings::HostSettings;
use crate::systemd::HOST_UNIT;

/// The part of an install that writes to the cluster and starts the unit.
pub(super) struct Bootstrap<'a> {
    pub(super) install: &'a HostInstall,
    pub(super) machine: &'a mut Machine,
    pub(super) endpoints: &'a ApiEndpoints,
    pub(super) settings: &'a HostSettings,
    /// The absolute path of the configured `ca-dir`.
    pub(super) ca_dir: Option<&'a str>,
    /// Whether the unit's files have changed since it last started.
    pub(super) files_changed: bool,
}

/// The result of one [`Bootstrap::reconcile`]. The unit is running in either case.
enum Reconciled {
    Finished,
    /// The administrator's own endpoint refused a write, with this error.
    WritesRefused(ApiError),
}

/// RBAC objects that have been written.
struct AppliedRbac<'a> {
    /// The endpoint that accepted the writes.
    endpoint: &'a ApiEndpoint,
    /// The Secret to which this host's token is bound.
    token_secret: DynamicObject,
}

/// Which CA the unit runs with.
#[derive(PartialEq)]
enum CaChoice {
    /// The one that its settings lead to: the operator's own, or that in the cluster's Secret.
    Configured,
    /// The one in [`FIRST_CA_DIR`], because the Secret does not exist and cannot be written yet.
    First,
}

impl<'a> Bootstrap<'a> {
    /// Starts the unit, and keeps trying until the cluster accepts writes or `--wait` has passed.
    pub(super) async fn run(mut self, host_ip: Option<IpAddr>) -> Result<()> {
        if self.machine.is_dry_run {
            for object in self.rbac().describe() {
                self.machine.announce_step(format_args!("apply {object}"));
            }
            self.machine.announce_step(format_args!("write {KUBECONFIG}"));
            return HOST_UNIT.ensure_running(self.machine, self.files_changed).await;
        }
        let deadline = Instant::now() + self.install.wait;
        let mut failures = 0;
        while let Reconciled::WritesRefused(error) = self.reconcile().await? {
            failures += 1;
            if failures == 1 {
                self.machine.say(format_args!("Writes are refused, so Hookway starts without them: {error}"));
            } else if failures == 2 {
                // Hookway is running and writes still fail, so it may need agents to reach the webhook.
                let gateway = host_ip.map(|ip| SocketAddr::new(ip, self.install.tunnel_port));
                let roots = self.local_trust_bundle().await;
                let binary = Binary::running(self.machine);
                self.machine.say(instructions::while_writes_fail(&self.settings.namespace, gateway, roots, binary));
            }
            // Under `--root` nothing has been started, so waiting would not help.
            if self.machine.has_alternate_root() || (failures > 1 && Instant::now() > deadline) {
                bail!(
                    "writes are still refused ({error}). Hookway is installed, but the install is not finished, and \
                     {KUBECONFIG} may hold the administrator's credentials; run this again once writes work"
                );
            }
            sleep(Duration::from_secs(1)).await;
        }
        Ok(())
    }

    /// Writes what the cluster accepts, and runs the unit with the best credentials and CA that this yields.
    async fn reconcile(&mut self) -> Result<Reconciled> {
        let endpoints = self.endpoints;
        let installed = InstalledKubeconfig::read(self.machine);
        let own_token = installed.token().filter(|token| !self.is_admin_token(token));
        let fallback_in_use = endpoints.fallbacks.iter().find(|endpoint| installed.server() == Some(&endpoint.url()));

        let (applied, outcome) = match self.apply_rbac(&endpoints.primary).await {
            Ok(applied) => (Some(applied), Reconciled::Finished),
            Err(error) if error.is_forbidden() => bail!("{error}; give an administrator's --kubeconfig"),
            Err(error) => (self.apply_rbac_by_fallback(fallback_in_use).await, Reconciled::WritesRefused(error)),
        };
        let endpoint = match (&applied, fallback_in_use, own_token) {
            (Some(applied), _, _) => applied.endpoint,
            (None, Some(endpoint), Some(token)) if endpoint.accepts_token(token).await == Some(true) => endpoint,
            (None, _, _) => &endpoints.primary,
        };
        let user = match (own_token, &applied) {
            (Some(token), _) if endpoint.accepts_token(token).await != Some(false) => json!({"token": token}),
            (_, Some(applied)) => {
                json!({"token": self.rbac().issue_token(&endpoint.client, &applied.token_secret).await?})
            }
            (_, None) => kubeconfig::admin_user(&self.install.admin)?,
        };
        let can_write = applied.is_some();
        let ca = self.reconcile_ca(endpoint, can_write).await?;
        self.run_unit(&kubeconfig::render(endpoint, &user), ca).await?;
        Ok(outcome)
    }

    async fn apply_rbac(&self, endpoint: &'a ApiEndpoint) -> Result<AppliedRbac<'a>, ApiError> {
        let token_secret = self.rbac().apply(&endpoint.client).await?;
        Ok(AppliedRbac { endpoint, token_secret })
    }

    /// Tries the individual API servers, all at once. A change of endpoint restarts the unit, so the one that it uses
    /// already is first tried alone.
    async fn apply_rbac_by_fallback(&self, in_use: Option<&'a ApiEndpoint>) -> Option<AppliedRbac<'a>> {
        if let Some(endpoint) = in_use
            && let Ok(applied) = self.apply_rbac(endpoint).await
        {
            return Some(applied);
        }
        if self.endpoints.fallbacks.is_empty() {
            return None;
        }
        let attempts = self.endpoints.fallbacks.iter().map(|endpoint| Box::pin(self.apply_rbac(endpoint)));
        let (applied, _unfinished) = select_ok(attempts).await.ok()?;
        Some(applied)
    }

    /// Chooses the unit's CA. If the cluster has none, this creates one on disk while writes fail, and publishes that
    /// one once they work, so that the agents which already trust it stay connected.
    async fn reconcile_ca(&self, endpoint: &ApiEndpoint, can_write: bool) -> Result<CaChoice> {
        let namespace = &self.settings.namespace;
        let state_dir = self.machine.locate(HOST_UNIT.state_dir);
        let mut on_disk = CertStore::dir(&self.machine.locate(FIRST_CA_DIR), CaKind::Cluster);
        let mut in_cluster = CertStore::secret(&endpoint.client, namespace, &state_dir, CaKind::Cluster);
        if self.settings.has_own_ca || in_cluster.read_authority().await.map_err(Error::msg)?.is_some() {
            return Ok(CaChoice::Configured);
        }
        if !can_write {
            on_disk.read_or_create_authority().await.map_err(Error::msg)?;
            return Ok(CaChoice::First);
        }
        // With no CA on disk either, the unit creates the Secret itself.
        let Some(first_ca) = on_disk.read_authority().await.map_err(Error::msg)? else {
            return Ok(CaChoice::Configured);
        };

        let config_map = published::watch(&endpoint.client, namespace).object().await?;
        let published_roots = config_map.as_ref().and_then(published::read);
        if published_roots.is_none_or(|roots| roots.is_related_to(&first_ca.trust())) {
            self.machine.announce_step(format_args!("publish this host's CA as {in_cluster}"));
            in_cluster.import_if_absent(&mut on_disk).await.map_err(Error::msg)?;
            return Ok(CaChoice::Configured);
        }
        // Another host also began with a CA on disk, and published its roots first. Wait for it to write the Secret.
        for _ in 0..60 {
            if in_cluster.read_authority().await.map_err(Error::msg)?.is_some() {
                return Ok(CaChoice::Configured);
            }
            sleep(Duration::from_millis(500)).await;
        }
        bail!(
            "the ConfigMap {} names another host's CA, which is not in {in_cluster}; \
             finish that host's install, and then run this again",
            published::NAME
        )
    }

    /// Gives the unit `kubeconfig` and `ca`, and restarts it if that changes anything.
    async fn run_unit(&mut self, kubeconfig: &str, ca: CaChoice) -> Result<()> {
        let ca_dir = if ca == CaChoice::First { Some(FIRST_CA_DIR) } else { None };
        self.machine.mark_restart_due(HOST_UNIT.name)?;
        self.files_changed |= self.machine.write(KUBECONFIG, kubeconfig, 0o600)?;
        self.files_changed |= HOST_UNIT.set_variable(self.machine, "HOOKWAY_CA_DIR", ca_dir)?;
        if let Err(error) = HOST_UNIT.ensure_running(self.machine, self.files_changed).await {
            // An earlier install may have pointed the resolver at Hookway, which is now down.
            resolver::restore(self.machine).await?;
            return Err(error);
        }
        self.files_changed = false;

        let first_ca_dir = self.machine.locate(FIRST_CA_DIR);
        if ca == CaChoice::Configured && first_ca_dir.exists() {
            std::fs::remove_dir_all(first_ca_dir)?;
        }
        Ok(())
    }

    /// The roots of the CA on this host's disk, in PEM. Agents must be given them while the cluster does not have them.
    async fn local_trust_bundle(&self) -> Option<String> {
        let dir = self.machine.locate(self.ca_dir.unwrap_or(FIRST_CA_DIR));
        let ca = CertStore::dir(&dir, CaKind::Cluster).read_authority().await.ok()??;
        Some(ca.trust().pem())
    }

    /// Whether `token` is the administrator's, which an earlier try borrowed.
    fn is_admin_token(&self, token: &str) -> bool {
        kubeconfig::admin_user(&self.install.admin).is_ok_and(|user| user["token"] == token)
    }

    fn rbac(&self) -> RbacObjects<'a> {
        RbacObjects { namespace: &self.settings.namespace }
    }
}
