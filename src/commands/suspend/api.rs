//! The requests that `hookway suspend` and `hookway resume` make.
//!
//! The API server calls no registered webhook for a write to a webhook configuration, so a broken one cannot block them.

use std::time::Duration;

use anyhow::{Error, Result, anyhow, bail};
use hookway_base::text::shell_word;
use hookway_cluster::Kind;
use hookway_cluster::api::{self, ApiError};
use hookway_cluster::suspension::Suspension;
use kube::Client;
use kube::api::{GetParams, ListParams, Patch, PatchParams, PostParams};
use kube::core::Request;
use serde_json::{Value, json};

use super::configuration::{Configuration, items};
use super::target::{Target, TypedName};

/// A client for the cluster's webhook configurations.
pub(super) struct ConfigurationApi {
    pub(super) client: Client,
    /// Whether the API server only validates each patch, and does not store it.
    pub(super) is_dry_run: bool,
}

/// Lists the cluster's suspensions, including those that were undone.
pub(in crate::commands) async fn list_suspensions(client: &Client) -> Result<Vec<Suspension>> {
    let api = ConfigurationApi { client: client.clone(), is_dry_run: false };
    let mut suspensions = Vec::new();
    for kind in KINDS {
        for configuration in api.list(kind).await? {
            let webhooks = configuration.webhooks().iter();
            suspensions.extend(webhooks.filter_map(|webhook| configuration.suspension_of(webhook)));
        }
    }
    Ok(suspensions)
}

impl ConfigurationApi {
    /// Finds what each of `names` stands for. Of several candidates, it takes the only one that `is_preferred`, if any.
    pub(super) async fn find(&self, names: &[String], is_preferred: fn(&Target) -> bool) -> Result<Vec<Target>> {
        let typed: Vec<_> = names.iter().map(|name| TypedName::parse(name)).collect();
        let mut configurations = Vec::new();
        for kind in KINDS {
            if typed.iter().any(|name| name.kind.is_none_or(|given| given == kind)) {
                configurations.extend(self.list(kind).await?);
            }
        }

        let mut targets = Vec::new();
        for (name, typed) in names.iter().zip(&typed) {
            let mut candidates = typed.candidates(&configurations);
            if candidates.iter().any(is_preferred) {
                candidates.retain(is_preferred);
            }
            if candidates.len() > 1 {
                let full_names: Vec<_> = candidates.iter().map(|target| shell_word(&target.full_name())).collect();
                bail!("{name} is ambiguous, so nothing was changed; give one or more of {}", full_names.join(" "));
            }
            match candidates.pop() {
                Some(target) => targets.push(target),
                None => return Err(self.explain_unknown(name, typed).await),
            }
        }
        Ok(targets)
    }

    /// Reads `configuration` again. Returns `None` if it has been deleted.
    pub(super) async fn reread(&self, configuration: &Configuration) -> Result<Option<Configuration>> {
        let kind = configuration.kind;
        match self.send("get", kind, requests(kind).get(configuration.name(), &GetParams::default())).await {
            Ok(object) => Ok(Some(Configuration { kind, object })),
            Err(error) if error.is_not_found() => Ok(None),
            Err(error) => Err(explain(error)),
        }
    }

    /// Sends the patch that `plan` makes for `target`, and returns the result, or `None` if there is no patch.
    ///
    /// If someone else has changed the configuration, this reads it into `target` again and makes a new patch. `target`
    /// is thus left as it was just before the patch.
    pub(super) async fn patch(
        &self,
        target: &mut Target,
        plan: impl Fn(&Target) -> Option<Value>,
    ) -> Result<Option<Configuration>> {
        let kind = target.configuration.kind;
        let params =
            PatchParams { dry_run: self.is_dry_run, field_manager: Some(FIELD_MANAGER.into()), ..Default::default() };
        for _ in 0..MAX_ATTEMPTS {
            let Some(patch) = plan(target) else { return Ok(None) };
            let request = requests(kind).patch(target.configuration.name(), &params, &Patch::Merge(patch));
            match self.send("patch", kind, request).await {
                Ok(object) => return Ok(Some(Configuration { kind, object })),
                Err(error) if error.is_conflict() => match self.reread(&target.configuration).await? {
                    Some(current) => target.configuration = current,
                    None => bail!("{} has just been deleted", target.configuration.subject()),
                },
                Err(error) => return Err(explain(error)),
            }
        }
        bail!("something else keeps changing {}, so it was not patched; try again", target.configuration.subject())
    }

    /// Asks the API server for the name of the kubeconfig's user. A webhook can block this request, hence `timeout`.
    pub(super) async fn user_name(&self, timeout: Duration) -> Option<String> {
        let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"});
        let reviews = Request::new("/apis/authentication.k8s.io/v1/selfsubjectreviews");
        let request = reviews.create(&PostParams::default(), review.to_string().into_bytes()).ok()?;
        let reply = tokio::time::timeout(timeout, self.client.request::<Value>(request)).await.ok()?.ok()?;
        reply["status"]["userInfo"]["username"].as_str().map(Into::into)
    }

    async fn list(&self, kind: Kind) -> Result<Vec<Configuration>> {
        let list = self.send("list", kind, requests(kind).list(&ListParams::default())).await.map_err(explain)?;
        Ok(items(&list["items"]).iter().map(|object| Configuration { kind, object: object.clone() }).collect())
    }

    /// The error for a name that stands for no admission webhook. It may be that of something else that is called.
    async fn explain_unknown(&self, name: &str, typed: &TypedName<'_>) -> Error {
        let is_object_name =
            !typed.path.is_empty() && typed.path.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '.' | '-'));
        for (kind, reason) in NOT_SUSPENDABLE {
            let exists = async {
                let request = requests(kind).get_metadata(typed.path, &GetParams::default());
                self.send("get", kind, request).await.is_ok()
            };
            if typed.kind == Some(kind) || (typed.kind.is_none() && is_object_name && exists.await) {
                return anyhow!("{name} {reason}; only admission webhooks can be suspended, so run `hookway doctor`");
            }
        }
        anyhow!("no admission webhook or webhook configuration is named {name:?}; `hookway doctor` shows their names")
    }

    async fn send(
        &self,
        verb: &'static str,
        kind: Kind,
        request: Result<hyper::Request<Vec<u8>>, kube::core::request::Error>,
    ) -> Result<Value, ApiError> {
        let resource = kind.api_resource();
        let reply = async { self.client.request(request.map_err(kube::Error::BuildRequest)?).await };
        api::call(verb, &format!("{}.{}", resource.plural, resource.group), reply).await
    }
}

fn requests(kind: Kind) -> Request {
    let resource = kind.api_resource();
    Request::new(format!("/apis/{}/{}", resource.api_version, resource.plural))
}

/// Replaces the usual advice for a refusal by RBAC, which is about the permissions of a running Hookway.
fn explain(error: ApiError) -> Error {
    if !error.is_forbidden() {
        return error.into();
    }
    anyhow!("the kubeconfig's user may not {} {}; give a --kubeconfig whose user may", error.verb(), error.resource())
}

const KINDS: [Kind; 2] = [Kind::MutatingWebhookConfiguration, Kind::ValidatingWebhookConfiguration];
/// The other kinds of object that make the API server call something, each with the reason why it cannot skip the call.
const NOT_SUSPENDABLE: [(Kind, &str); 2] = [
    (
        Kind::CustomResourceDefinition,
        "is a CustomResourceDefinition, whose objects would be read and stored wrongly without their conversion",
    ),
    (Kind::ApiService, "is an APIService, whose requests nothing but its own server can answer"),
];
const FIELD_MANAGER: &str = "hookway-suspend";
const MAX_ATTEMPTS: usize = 20;
