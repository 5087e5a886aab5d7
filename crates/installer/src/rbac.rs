//! Hookway's RBAC objects in the cluster, and the ServiceAccount token of each host.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use hookway_base::{host, yaml};
use hookway_cluster::api::{self, ApiError};
use hookway_cluster::well_known::{DEFAULT_NAMESPACE, MANAGED_BY_LABEL, MANAGER};
use k8s_openapi::api::core::v1::{Secret, ServiceAccount};
use k8s_openapi::jiff::Timestamp;
use kube::api::{DynamicObject, ListParams, PostParams};
use kube::{Client, ResourceExt};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::objects::{self, call_with_short_timeout};

/// The objects that give this host its access to the API.
///
/// All hosts share the objects of `deploy/rbac.yaml`. Each host also has a Secret of its own, to which its token is
/// bound, so that deleting the Secret revokes that one host's token.
pub(crate) struct RbacObjects<'a> {
    pub(crate) namespace: &'a str,
}

impl RbacObjects<'_> {
    /// Names each object that [`Self::apply`] would write.
    pub(crate) fn describe(&self) -> Vec<String> {
        self.shared_objects().iter().chain([&self.token_secret()]).map(objects::describe).collect()
    }

    /// Makes a read that only an administrator may make, so that the wrong kubeconfig is refused before any change.
    pub(crate) async fn ensure_administrator(&self, client: &Client) -> Result<()> {
        match self.other_hosts(client).await {
            Ok(_) => Ok(()),
            Err(error) if error.is_forbidden() => {
                bail!("this kubeconfig may not read Secrets; give an administrator's --kubeconfig")
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Creates or repairs every object. Returns the Secret to which this host's token is bound.
    pub(crate) async fn apply(&self, client: &Client) -> Result<DynamicObject, ApiError> {
        for object in self.shared_objects() {
            objects::apply(client, &object).await?;
        }
        objects::apply(client, &self.token_secret()).await
    }

    /// Gets a token that is valid until `secret` is deleted.
    pub(crate) async fn issue_token(&self, client: &Client, secret: &DynamicObject) -> Result<String> {
        if let Some(token) = self.request_long_lived_token(client, secret).await? {
            return Ok(token);
        }
        // This API server caps the lifetime of a token. The one that the controller manager puts in the Secret never
        // expires, so wait for that.
        let name = secret.name_any();
        let secrets = objects::api::<Secret>(client, Some(self.namespace));
        for _ in 0..50 {
            let secret = call_with_short_timeout("get", "secrets", secrets.get(&name)).await?;
            if let Some(token) = secret.data["data"]["token"].as_str() {
                return Ok(String::from_utf8(BASE64_STANDARD.decode(token)?)?);
            }
            sleep(Duration::from_millis(200)).await;
        }
        bail!(
            "the API server issues only tokens that expire, and no controller has filled in the Secret {name}; \
             start kube-controller-manager with --service-account-private-key-file"
        )
    }

    /// The names of the other hosts that have a token, and so have been installed and not uninstalled.
    pub(crate) async fn other_hosts(&self, client: &Client) -> Result<BTreeSet<String>, ApiError> {
        let secrets = objects::api::<Secret>(client, Some(self.namespace));
        let params = ListParams::default().labels(TOKEN_LABEL);
        let secrets = api::call("list", "secrets", secrets.list_metadata(&params)).await?;
        let hosts = secrets.iter().filter_map(|secret| secret.metadata.annotations.as_ref()?.get(HOST_ANNOTATION));
        Ok(hosts.filter(|name| **name != host::name()).cloned().collect())
    }

    /// Revokes this host's token by deleting its Secret.
    pub(crate) async fn revoke_token(&self, client: &Client) -> Result<(), ApiError> {
        objects::delete(client, &self.token_secret()).await
    }

    /// Deletes the objects that all hosts share, except for the Namespace.
    pub(crate) async fn delete_shared(&self, client: &Client) -> Result<(), ApiError> {
        for object in self.shared_objects().iter().rev().filter(|object| object["kind"] != "Namespace") {
            objects::delete(client, object).await?;
        }
        Ok(())
    }

    /// Makes a TokenRequest for 100 years. Returns `None` if the API server granted less than half of that.
    async fn request_long_lived_token(&self, client: &Client, secret: &DynamicObject) -> Result<Option<String>> {
        let request = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {
            "audiences": [],
            "expirationSeconds": 100 * SECONDS_PER_YEAR,
            "boundObjectRef": {"apiVersion": "v1", "kind": "Secret", "name": secret.name_any(), "uid": secret.uid()},
        }});
        let accounts = objects::api::<ServiceAccount>(client, Some(self.namespace));
        let params = PostParams::default();
        let request = accounts.create_subresource("token", SERVICE_ACCOUNT, &params, &request);
        let issued: Value = call_with_short_timeout("create", "serviceaccounts/token", request).await?;

        let expiry = issued["status"]["expirationTimestamp"].as_str().and_then(|time| time.parse::<Timestamp>().ok());
        let lifetime = expiry.map_or(0, |expiry| expiry.as_second() - Timestamp::now().as_second());
        if lifetime <= 50 * SECONDS_PER_YEAR {
            return Ok(None);
        }
        Ok(issued["status"]["token"].as_str().map(String::from))
    }

    fn shared_objects(&self) -> Vec<Value> {
        // The name is quoted because it can be all digits, which YAML would read as a number.
        let quoted = json!(self.namespace).to_string();
        let text = include_str!("../../../deploy/rbac.yaml").replace(DEFAULT_NAMESPACE, &quoted);
        yaml::parse(&text).unwrap_or_default()
    }

    fn token_secret(&self) -> Value {
        json!({"apiVersion": "v1", "kind": "Secret", "type": "kubernetes.io/service-account-token", "metadata": {
            "name": hookway_cluster::membership::object_name("hookway-host", &host::name()),
            "namespace": self.namespace,
            "labels": {TOKEN_LABEL: "true", MANAGED_BY_LABEL: MANAGER},
            "annotations": {"kubernetes.io/service-account.name": SERVICE_ACCOUNT, HOST_ANNOTATION: host::name()},
        }})
    }
}

const SERVICE_ACCOUNT: &str = "hookway-host";
const TOKEN_LABEL: &str = "hookway.dev/host-token";
const HOST_ANNOTATION: &str = "hookway.dev/host";
const SECONDS_PER_YEAR: i64 = 365 * 24 * 3600;
