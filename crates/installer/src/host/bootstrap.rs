//! Taking the service from whatever works now to its own identity and the cluster's CA.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Error, Result, bail};
use futures_util::future::select_ok;
use hookway_certs::{Purpose, Source, published};
use hookway_cluster::api::ApiError;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::config::Settings;
use super::{Host, KUBECONFIG, instructions};
use crate::api_endpoints::{self, ApiEndpoint, ApiEndpoints};
use crate::machine::Machine;
use crate::rbac::RbacObjects;
use crate::resolver;
use crate::systemd::HOST;

pub(super) struct Bootstrap<'a> {
    pub(super) host: &'a Host,
    pub(super) machine: &'a mut Machine,
    pub(super) endpoints: &'a ApiEndpoints,
    pub(super) settings: &'a Settings,
    pub(super) is_changed: bool,
}

impl Bootstrap<'_> {
    pub(super) async fn until_writes_work(&mut self, address: Option<IpAddr>) -> Result<()> {
        let (identity, deadline) =
            (RbacObjects { namespace: &self.settings.namespace }, Instant::now() + self.host.wait);
        if self.machine.is_dry_run {
            identity
                .describe()
                .iter()
                .for_each(|object| _ = self.machine.announce_step(format_args!("apply {object}")));
            self.machine.announce_step(format_args!("write {KUBECONFIG}"));
            return HOST.run(self.machine, self.is_changed).await;
        }
        for round in 0.. {
            let Some(refusal) = self.advance(&identity).await? else { break };
            match round {
                0 => self.machine.say(format_args!("Writes are refused, so Hookway starts without them: {refusal}")),
                1 => self.machine.say(instructions::while_blocked(
                    &self.settings.namespace,
                    address.map(|ip| SocketAddr::new(ip, self.host.tunnel_port)),
                    self.first_roots().await,
                )),
                _ => {}
            }
            if self.machine.has_own_root() || (round > 0 && Instant::now() > deadline) {
                bail!(
                    "writes are still refused ({refusal}). Hookway is installed, but the install is not finished, and {KUBECONFIG} may hold \
                     the administrator's credentials; run this again once writes work"
                );
            }
            sleep(Duration::from_secs(1)).await;
        }
        Ok(())
    }

    /// Goes as far as the cluster allows. Returns what keeps it from the end.
    async fn advance(&mut self, identity: &RbacObjects<'_>) -> Result<Option<ApiError>> {
        let enter = async |endpoint| {
            identity.apply(&ApiEndpoint::clone(endpoint).client).await.map(|secret| (endpoint, secret))
        };
        let stored = self.machine.read(KUBECONFIG).and_then(|text| serde_json::from_str::<Value>(&text).ok());
        let stored = stored.unwrap_or_default();
        let token = stored["users"][0]["user"]["token"].as_str().filter(|token| !self.is_administrators(token));
        // Each change of endpoint restarts Hookway, so the one that has worked comes before the others.
        let former = self
            .endpoints
            .others
            .iter()
            .find(|endpoint| stored["clusters"][0]["cluster"]["server"] == endpoint.server());
        let (mut entered, refusal) = match enter(&self.endpoints.own).await {
            Ok(entered) => (Some(entered), None),
            Err(error) if error.is_forbidden() => bail!("{error}; give an administrator's --kubeconfig"),
            Err(error) => (None, Some(error)),
        };
        for endpoints in [former.map(std::slice::from_ref).unwrap_or_default(), &self.endpoints.others] {
            if entered.is_none() && !endpoints.is_empty() {
                let first = select_ok(endpoints.iter().map(|endpoint| Box::pin(enter(endpoint)))).await;
                entered = first.ok().map(|(entered, _)| entered);
            }
        }
        let endpoint = match (&entered, former.zip(token)) {
            (Some((endpoint, _)), _) => *endpoint,
            (None, Some((endpoint, token))) if endpoint.accepts_token(token).await == Some(true) => endpoint,
            (None, _) => &self.endpoints.own,
        };
        let user = match (token, &entered) {
            (Some(token), _) if endpoint.accepts_token(token).await != Some(false) => json!({"token": token}),
            (_, Some((_, secret))) => json!({"token": identity.token(&endpoint.client, secret).await?}),
            (_, None) => api_endpoints::credentials_of(&self.host.admin)?,
        };
        let first_ca = self.settle_ca(endpoint, entered.is_some()).await?.then_some(FIRST_CA);
        self.machine.expect_restart(HOST.name)?;
        self.is_changed |= self.machine.write(KUBECONFIG, endpoint.kubeconfig(user), 0o600)?;
        self.is_changed |= HOST.set_variable(self.machine, "HOOKWAY_CA_DIR", first_ca)?;
        if let Err(error) = HOST.run(self.machine, std::mem::take(&mut self.is_changed)).await {
            // An earlier install may have had this host ask a server that is now down.
            resolver::restore(self.machine).await?;
            return Err(error);
        }
        if first_ca.is_none() && self.machine.locate(FIRST_CA).exists() {
            std::fs::remove_dir_all(self.machine.locate(FIRST_CA))?;
        }
        Ok(refusal)
    }

    fn is_administrators(&self, token: &str) -> bool {
        api_endpoints::credentials_of(&self.host.admin).is_ok_and(|user| user["token"] == token)
    }

    /// Publishes the CA that this host made while writes were refused, or makes one. Returns whether to use that one.
    async fn settle_ca(&self, endpoint: &ApiEndpoint, can_write: bool) -> Result<bool> {
        let namespace = &self.settings.namespace;
        let mut first = Source::folder(&self.machine.locate(FIRST_CA), Purpose::Cluster);
        let mut shared =
            Source::secret(&endpoint.client, namespace, &self.machine.locate(HOST.state_dir), Purpose::Cluster);
        if self.settings.has_own_ca || shared.inspect().await.map_err(Error::msg)?.is_some() {
            return Ok(false);
        }
        if !can_write {
            return first.authority().await.map(|_| true).map_err(Error::msg);
        }
        let Some(ours) = first.inspect().await.map_err(Error::msg)? else { return Ok(false) };
        let roots = published::watch(&endpoint.client, namespace).object().await?.as_ref().and_then(published::read);
        if roots.is_none_or(|roots| roots.is_related_to(&ours.trust())) {
            self.machine.announce_step(format_args!("publish this host's CA as {shared}"));
            return shared.adopt(&mut first).await.map(|()| false).map_err(Error::msg);
        }
        // Another host began in the same way, and was the first to tell agents of its CA.
        for _ in 0..60 {
            if shared.inspect().await.map_err(Error::msg)?.is_some() {
                return Ok(false);
            }
            sleep(Duration::from_millis(500)).await;
        }
        bail!(
            "the ConfigMap {} names another host's CA, which is not in {shared}; finish that host's install, and then run this again",
            published::NAME
        )
    }

    /// What agents must be told to trust, as PEM, while they cannot learn it from the cluster.
    async fn first_roots(&self) -> Option<String> {
        let folder = self.settings.ca_dir.as_deref().unwrap_or(FIRST_CA);
        let mut source = Source::folder(&self.machine.locate(folder), Purpose::Cluster);
        Some(source.inspect().await.ok()??.trust().pem())
    }
}

const FIRST_CA: &str = "/var/lib/hookway/first-ca";
