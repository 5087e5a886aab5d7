//! Hookway's objects in the cluster: its permissions, and a token for each host.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, bail};
use hookway_base::{host, yaml};
use hookway_cluster::api::{self, ApiError};
use k8s_openapi::api::authentication::v1::TokenRequest;
use k8s_openapi::api::core::v1::{Secret, ServiceAccount};
use k8s_openapi::jiff::Timestamp;
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams, PostParams,
};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::api_endpoints::call_with_short_timeout;

pub(crate) struct RbacObjects<'a> {
    pub(crate) namespace: &'a str,
}

impl RbacObjects<'_> {
    /// Each as `Kind namespace/name`.
    pub(crate) fn describe(&self) -> Vec<String> {
        let name = |object: &Value| {
            Vec::from_iter(["namespace", "name"].iter().filter_map(|field| object["metadata"][field].as_str()))
                .join("/")
        };
        self.shared()
            .iter()
            .chain([&self.secret()])
            .map(|object| format!("{} {}", object["kind"].as_str().unwrap_or_default(), name(object)))
            .collect()
    }

    /// A read that only an administrator may make, so that the wrong kubeconfig is refused before anything changes.
    pub(crate) async fn check_rights(&self, client: &Client) -> Result<()> {
        match self.other_hosts(client).await {
            Err(error) if error.is_forbidden() => {
                bail!("this kubeconfig may not read Secrets; give an administrator's --kubeconfig")
            }
            result => Ok(result.map(drop)?),
        }
    }

    /// Creates or repairs every object. Returns the Secret to which this host's token is bound.
    pub(crate) async fn apply(&self, client: &Client) -> Result<DynamicObject, ApiError> {
        let apply = async |object: &Value| {
            let (api, resource, name) = api_for(client, object);
            call_with_short_timeout(
                "patch",
                &resource,
                api.patch(name, &PatchParams::apply("hookway").force(), &Patch::Apply(object)),
            )
            .await
        };
        for object in self.shared() {
            apply(&object).await?;
        }
        apply(&self.secret()).await
    }

    /// A token that lasts until its Secret is deleted.
    pub(crate) async fn token(&self, client: &Client, secret: &DynamicObject) -> Result<String> {
        let request = json!({"spec": {
            "audiences": [],
            "expirationSeconds": 100 * YEAR,
            "boundObjectRef": {"apiVersion": "v1", "kind": "Secret", "name": secret.name_any(), "uid": secret.uid()},
        }});
        let (accounts, request) = (
            Api::<ServiceAccount>::namespaced(client.clone(), self.namespace),
            serde_json::from_value::<TokenRequest>(request)?,
        );
        let issued = call_with_short_timeout(
            "create",
            "serviceaccounts/token",
            accounts.create_token_request(ACCOUNT, &PostParams::default(), &request),
        )
        .await?;
        let issued = serde_json::to_value(issued.status)?;
        let expires = issued["expirationTimestamp"].as_str().and_then(|time| time.parse::<Timestamp>().ok());
        if let Some(token) = issued["token"]
            .as_str()
            .filter(|_| expires.is_some_and(|time| time.as_second() - Timestamp::now().as_second() > 50 * YEAR))
        {
            return Ok(token.into());
        }
        // The API server caps a token's life. The one that the controller manager puts in the Secret has no end.
        for _ in 0..50 {
            let filled =
                call_with_short_timeout("get", "secrets", self.secrets(client).get(&secret.name_any())).await?;
            if let Some(token) = filled.data.and_then(|mut data| data.remove("token")) {
                return Ok(String::from_utf8(token.0)?);
            }
            sleep(Duration::from_millis(200)).await;
        }
        bail!(
            "the API server issues only tokens that expire, and no controller has filled in the Secret {}; start kube-controller-manager with --service-account-private-key-file",
            secret.name_any()
        )
    }

    /// The other hosts that have been installed, and not uninstalled.
    pub(crate) async fn other_hosts(&self, client: &Client) -> Result<BTreeSet<String>, ApiError> {
        let secrets = api::call(
            "list",
            "secrets",
            self.secrets(client).list_metadata(&ListParams::default().labels(TOKEN_LABEL)),
        )
        .await?;
        Ok(secrets
            .iter()
            .filter_map(|secret| secret.annotations().get(HOST_ANNOTATION).cloned())
            .filter(|name| *name != host::name())
            .collect())
    }

    /// Revokes this host's token. On the last host, also removes the permissions.
    pub(crate) async fn remove(&self, client: &Client, is_last: bool) -> Result<(), ApiError> {
        let shared = self.shared().into_iter().rev().filter(|object| is_last && object["kind"] != "Namespace");
        for object in [self.secret()].into_iter().chain(shared) {
            delete(client, &object).await?;
        }
        Ok(())
    }

    fn shared(&self) -> Vec<Value> {
        // A namespace's name can be all digits.
        let text =
            include_str!("../../../deploy/rbac.yaml").replace("hookway-system", &json!(self.namespace).to_string());
        yaml::documents(&text).unwrap_or_default()
    }

    fn secret(&self) -> Value {
        json!({"apiVersion": "v1", "kind": "Secret", "type": "kubernetes.io/service-account-token", "metadata": {
            "name": hookway_cluster::presence::object_name("hookway-host", &host::name()),
            "namespace": self.namespace,
            "labels": {TOKEN_LABEL: "true", "app.kubernetes.io/managed-by": "hookway"},
            "annotations": {"kubernetes.io/service-account.name": ACCOUNT, HOST_ANNOTATION: host::name()},
        }})
    }

    fn secrets(&self, client: &Client) -> Api<Secret> {
        Api::namespaced(client.clone(), self.namespace)
    }
}

/// Deletes the object that `object` names, if it exists.
pub(crate) async fn delete(client: &Client, object: &Value) -> Result<(), ApiError> {
    let (api, resource, name) = api_for(client, object);
    api::unless_gone(call_with_short_timeout("delete", &resource, api.delete(name, &DeleteParams::default())).await)
}

fn api_for<'a>(client: &Client, object: &'a Value) -> (Api<DynamicObject>, String, &'a str) {
    let text = |value: &'a Value| value.as_str().unwrap_or_default();
    let (group, version) = text(&object["apiVersion"]).rsplit_once('/').unwrap_or(("", "v1"));
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, text(&object["kind"])));
    let api = match object["metadata"]["namespace"].as_str() {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, &resource),
        None => Api::all_with(client.clone(), &resource),
    };
    (api, resource.plural, text(&object["metadata"]["name"]))
}

const ACCOUNT: &str = "hookway-host";
const TOKEN_LABEL: &str = "hookway.dev/host-token";
const HOST_ANNOTATION: &str = "hookway.dev/host";
const YEAR: i64 = 365 * 24 * 3600;
