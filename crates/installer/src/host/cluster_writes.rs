//! The writes that a host needs the cluster to accept: the installer's own, and the first ones of the unit.

use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hookway_base::host;
use hookway_base::text::one_line;
use hookway_certs::{CaKind, published};
use hookway_cluster::api::{self, ApiError, ApiErrorKind};
use hookway_cluster::membership::object_name;
use hookway_cluster::well_known::{GATEWAY_ROLE, INJECTOR_REGISTRATION, INJECTOR_ROLE};
use kube::Client;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::api_endpoints::{ApiEndpoint, ApiEndpoints};
use crate::objects;
use crate::rbac::RbacObjects;
use crate::settings::HostSettings;

/// The writes for a host with these settings.
pub(super) struct ClusterWrites<'a> {
    pub(super) settings: &'a HostSettings,
}

/// How far the writes got at one endpoint.
pub(super) struct WriteAttempt<'a> {
    pub(super) endpoint: &'a ApiEndpoint,
    /// This host's own token, if the writes got as far as one.
    pub(super) token: Option<String>,
    /// The write that failed, if any did.
    failure: Option<ApiError>,
}

/// A write that the administrator's own endpoint did not accept.
pub(super) struct Refusal {
    pub(super) error: ApiError,
    /// One line for each API server that was tried, with its URL and its answer.
    pub(super) servers: Vec<String>,
}

impl ClusterWrites<'_> {
    /// One step for each change that the install makes to the cluster, whether by itself or through the unit.
    pub(super) fn describe(&self) -> Vec<String> {
        let mut kept: Vec<_> = self.needed_by_agents().iter().map(objects::describe).collect();
        if self.settings.registers_injector {
            kept.push(objects::describe(&self.lease(INJECTOR_ROLE)));
            kept.push(format!("MutatingWebhookConfiguration {INJECTOR_REGISTRATION}"));
        }
        let applied = self.rbac().describe().into_iter().map(|object| format!("apply {object}"));
        applied.chain(kept.into_iter().map(|object| format!("have Hookway maintain {object}"))).collect()
    }

    /// Tries the writes at the primary endpoint, and if that refuses one, at the individual API servers. Returns the
    /// attempt that got furthest, and the primary endpoint's refusal.
    pub(super) async fn attempt_anywhere<'a>(
        &self,
        endpoints: &'a ApiEndpoints,
        fallback_in_use: Option<&'a ApiEndpoint>,
        installed_token: Option<&str>,
    ) -> Result<(WriteAttempt<'a>, Option<Refusal>)> {
        let mut best = self.attempt(&endpoints.primary, installed_token).await?;
        let Some(error) = best.failure.clone() else { return Ok((best, None)) };
        let answer = |endpoint: &ApiEndpoint, text: &str| format!("{}: {}", endpoint.url(), one_line(text));
        let mut servers = vec![answer(&endpoints.primary, &error.to_string())];

        // A change of endpoint restarts the unit, so the one that it uses already is first tried alone.
        let is_in_use = |endpoint: &&ApiEndpoint| fallback_in_use.is_some_and(|used| used.url() == endpoint.url());
        let (in_use, others): (Vec<_>, Vec<_>) = endpoints.fallbacks.iter().partition(is_in_use);
        for group in [in_use, others] {
            let attempt = async |endpoint| (endpoint, self.attempt(endpoint, installed_token).await);
            let mut attempts: FuturesUnordered<_> = group.into_iter().map(attempt).collect();
            while best.failure.is_some()
                && let Some((endpoint, result)) = attempts.next().await
            {
                let text = match result.as_ref().map(|attempt| &attempt.failure) {
                    Ok(None) => "accepts the writes, so Hookway uses it for now".into(),
                    Ok(Some(error)) => error.to_string(),
                    Err(error) => error.to_string(),
                };
                servers.push(answer(endpoint, &text));
                if let Ok(attempt) = result
                    && attempt.progress() > best.progress()
                {
                    best = attempt;
                }
            }
        }
        Ok((best, Some(Refusal { error, servers })))
    }

    /// Applies the RBAC objects, gets a token unless `installed_token` still works, and tests the unit's first writes.
    ///
    /// A write that may work later is a part of the result. Only a failure that waiting cannot cure is an error.
    async fn attempt<'a>(&self, endpoint: &'a ApiEndpoint, installed_token: Option<&str>) -> Result<WriteAttempt<'a>> {
        match self.token(endpoint, installed_token).await {
            Ok(token) => {
                let failure = self.try_first_writes(endpoint, &endpoint.client_with_token(&token)?).await.err();
                Ok(WriteAttempt { endpoint, token: Some(token), failure })
            }
            Err(error) => match error.downcast::<ApiError>()? {
                error if error.is_forbidden() => bail!("{error}; give an administrator's --kubeconfig"),
                error => Ok(WriteAttempt { endpoint, token: None, failure: Some(error) }),
            },
        }
    }

    async fn token(&self, endpoint: &ApiEndpoint, installed_token: Option<&str>) -> Result<String> {
        let token_secret = self.rbac().apply(&endpoint.client).await?;
        match installed_token {
            Some(token) if endpoint.accepts_token(token).await != Some(false) => Ok(token.into()),
            _ => self.rbac().issue_token(&endpoint.client, &token_secret).await,
        }
    }

    /// Creates, in a dry run, each object that agents need and that the cluster lacks. `unit` has the unit's own token,
    /// because a webhook may exempt administrators.
    async fn try_first_writes(&self, endpoint: &ApiEndpoint, unit: &Client) -> Result<(), ApiError> {
        let deadline = Instant::now() + RBAC_DELAY;
        for object in self.needed_by_agents() {
            if objects::exists(&endpoint.client, &object).await? {
                continue;
            }
            while let Err(error) = objects::create_in_dry_run(unit, &object).await {
                match error.kind() {
                    ApiErrorKind::Conflict => break,
                    ApiErrorKind::Forbidden | ApiErrorKind::Unauthorized if Instant::now() < deadline => {
                        sleep(Duration::from_millis(100)).await;
                    }
                    _ => return Err(error),
                }
            }
        }
        Ok(())
    }

    /// The objects that the unit creates, and without which no agent can find or verify it. A webhook that refuses one
    /// of them may itself need an agent, so the unit could never get past it alone.
    fn needed_by_agents(&self) -> Vec<Value> {
        let settings = self.settings;
        let mut needed = Vec::new();
        if !settings.has_own_ca && (settings.accepts_agents || settings.registers_injector) {
            needed.push(self.object("v1", "Secret", CaKind::Cluster.secret_name()));
        }
        if settings.accepts_agents {
            needed.extend([self.object("v1", "ConfigMap", published::NAME), self.lease(GATEWAY_ROLE)]);
        }
        needed
    }

    fn lease(&self, role: &str) -> Value {
        self.object("coordination.k8s.io/v1", "Lease", &object_name(role, &host::name()))
    }

    /// An empty object with Hookway's label, by which a webhook may select it.
    fn object(&self, api_version: &str, kind: &str, name: &str) -> Value {
        let mut object = objects::reference(api_version, kind, &self.settings.namespace, name);
        object["metadata"]["labels"] = json!(api::own_metadata(name).labels);
        object
    }

    fn rbac(&self) -> RbacObjects<'_> {
        RbacObjects { namespace: &self.settings.namespace }
    }
}

impl WriteAttempt<'_> {
    /// Whether the endpoint would accept the Secret that holds the CA.
    pub(super) fn can_store_ca(&self) -> bool {
        self.token.is_some() && self.failure.as_ref().is_none_or(|error| error.resource() != "secrets")
    }

    /// A value that is greater for an attempt that got further.
    fn progress(&self) -> (bool, bool) {
        (self.token.is_some(), self.failure.is_none())
    }
}

/// How long an API server may take to act on a new ServiceAccount and its RoleBindings.
const RBAC_DELAY: Duration = Duration::from_secs(5);
