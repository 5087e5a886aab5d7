//! Starting the host's unit, also on a cluster where an unreachable webhook blocks some or all writes.
//!
//! The unit should run with a token of its own and the CA in the cluster's Secret. Both take writes, and on a broken
//! cluster those work only once Hookway is running. So the unit starts with what is at hand, which may be a copy of the
//! administrator's credentials and a CA on disk, and is restarted with the proper ones as soon as a write succeeds.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Error, Result, bail};
use hookway_base::files::write_atomically;
use hookway_certs::{CaKind, CertStore, TrustBundle, published};
use hookway_cluster::api::ApiErrorKind;
use hookway_cluster::status::RefusedWrite;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::cluster_writes::{ClusterWrites, Refusal};
use super::instructions;
use super::options::HostInstall;
use crate::api_endpoints::{ApiEndpoint, ApiEndpoints};
use crate::binary::Binary;
use crate::kubeconfig::{self, InstalledKubeconfig};
use crate::machine::Machine;
use crate::paths::{FIRST_CA_DIR, KUBECONFIG};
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

/// Which CA the unit runs with.
#[derive(PartialEq)]
enum CaChoice {
    /// The one that its settings lead to: the operator's own, or that in the cluster's Secret.
    Configured,
    /// The one in [`FIRST_CA_DIR`], because the Secret does not exist and cannot be written yet.
    First,
}

impl<'a> Bootstrap<'a> {
    /// Starts the unit, and keeps trying until the cluster accepts its writes or `--wait` has passed.
    pub(super) async fn run(mut self, host_ip: Option<IpAddr>) -> Result<()> {
        for step in self.writes().describe() {
            self.machine.announce_step(step);
        }
        if self.machine.is_dry_run {
            self.machine.announce_step(format_args!("write {KUBECONFIG}"));
            return HOST_UNIT.ensure_running(self.machine, self.files_changed).await;
        }
        let start = Instant::now();
        let mut failures = 0;
        while let Some(Refusal { error, servers }) = self.reconcile().await? {
            failures += 1;
            if failures == 1 {
                self.machine.say(format_args!(
                    "Writes are refused, so Hookway starts without them. These API servers were tried:\n  {}",
                    servers.join("\n  ")
                ));
                if error.kind() == ApiErrorKind::Unanswered {
                    self.machine.say(instructions::WRITE_TIMED_OUT);
                }
            } else if failures == 2 {
                // Hookway is running and writes still fail, so it may need agents to reach the webhook.
                let gateway = host_ip.map(|ip| SocketAddr::new(ip, self.install.tunnel_port));
                let roots = self.trust_bundle().await;
                let binary = Binary::running(self.machine);
                self.machine.say(instructions::while_writes_fail(self.settings, gateway, roots, binary));
            }
            // Under `--root` nothing has been started, so waiting would not help.
            if self.machine.has_alternate_root() || (failures > 1 && start.elapsed() > self.install.wait) {
                bail!(
                    "writes are still refused ({error}). Hookway is installed, but the install is not finished, and \
                     {KUBECONFIG} may hold the administrator's credentials; run this again once writes work"
                );
            }
            sleep(Duration::from_secs(1)).await;
        }
        Ok(())
    }

    /// Writes what the cluster accepts, and runs the unit with the best credentials and CA that this yields. The unit
    /// is running even if the result is a refusal.
    async fn reconcile(&mut self) -> Result<Option<Refusal>> {
        let endpoints = self.endpoints;
        let primary = &endpoints.primary;
        let installed = InstalledKubeconfig::read(self.machine);
        let own_token = installed.token().filter(|token| !self.is_admin_token(token));
        let fallback_in_use = endpoints.fallbacks.iter().find(|endpoint| installed.server() == Some(&endpoint.url()));

        let (best, refusal) = self.writes().attempt_anywhere(endpoints, fallback_in_use, own_token).await?;
        let (endpoint, token) = match (best.token.as_deref(), fallback_in_use, own_token) {
            (Some(token), _, _) => (best.endpoint, Some(token)),
            (None, Some(fallback), Some(token)) if fallback.accepts_token(token).await == Some(true) => {
                (fallback, Some(token))
            }
            (None, _, Some(token)) if primary.accepts_token(token).await != Some(false) => (primary, Some(token)),
            (None, _, _) => (primary, None),
        };
        let user = match token {
            Some(token) => json!({"token": token}),
            None => kubeconfig::admin_user(&self.install.admin)?,
        };
        let ca = self.reconcile_ca(endpoint, best.can_store_ca()).await?;

        // If only the unit's own writes are left, it reports them itself, and needs no second install to make them.
        let is_left_to_unit = best.token.is_some() && endpoint.url() == primary.url() && ca == CaChoice::Configured;
        self.record_for_status(refusal.as_ref().filter(|_| !is_left_to_unit))?;
        self.run_unit(&kubeconfig::render(endpoint, &user), ca).await?;
        Ok(refusal)
    }

    /// Leaves `refusal` where the unit finds it for `/status`, or removes an earlier one.
    fn record_for_status(&self, refusal: Option<&Refusal>) -> Result<()> {
        let path = RefusedWrite::installer_file(&self.machine.locate(HOST_UNIT.state_dir));
        let result = match refusal {
            Some(refusal) => {
                write_atomically(&path, &serde_json::to_vec(&RefusedWrite::of_installer(&refusal.error))?, 0o600)
            }
            None if path.exists() => std::fs::remove_file(&path),
            None => Ok(()),
        };
        result.with_context(|| format!("cannot change {}", path.display()))
    }

    /// Chooses the unit's CA. If the cluster has none, this creates one on disk while writes fail, and publishes that
    /// one once they work, so that the agents which already trust it stay connected.
    async fn reconcile_ca(&self, endpoint: &ApiEndpoint, can_write: bool) -> Result<CaChoice> {
        let namespace = &self.settings.namespace;
        let mut on_disk = CertStore::dir(&self.machine.locate(FIRST_CA_DIR), CaKind::Cluster);
        let mut in_cluster = self.ca_secret(endpoint);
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

    /// The roots of the unit's CA, in PEM. Agents must be given them while they cannot read them from the cluster.
    async fn trust_bundle(&self) -> Option<String> {
        if let Some(ca_file) = &self.settings.ca_file {
            let pem = std::fs::read(self.machine.locate(Path::new("/").join(ca_file))).ok()?;
            return Some(TrustBundle::parse("ca-file", &pem).ok()?.pem());
        }
        let dir = self.machine.locate(self.ca_dir.unwrap_or(FIRST_CA_DIR));
        let mut store =
            if dir.exists() { CertStore::dir(&dir, CaKind::Cluster) } else { self.ca_secret(&self.endpoints.primary) };
        // A unit that has just started may not have created its CA yet.
        for _ in 0..20 {
            if let Some(ca) = store.read_authority().await.ok()? {
                return Some(ca.trust().pem());
            }
            sleep(Duration::from_millis(500)).await;
        }
        None
    }

    fn ca_secret(&self, endpoint: &ApiEndpoint) -> CertStore {
        let state_dir = self.machine.locate(HOST_UNIT.state_dir);
        CertStore::secret(&endpoint.client, &self.settings.namespace, &state_dir, CaKind::Cluster)
    }

    /// Whether `token` is the administrator's, which an earlier try borrowed.
    fn is_admin_token(&self, token: &str) -> bool {
        kubeconfig::admin_user(&self.install.admin).is_ok_and(|user| user["token"] == token)
    }

    fn writes(&self) -> ClusterWrites<'a> {
        ClusterWrites { settings: self.settings }
    }
}
