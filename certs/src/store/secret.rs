//! The CA's files in a Secret.

use hookway_cluster::api::{self, ApiError};
use hookway_cluster::{Collection, Mirror};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::PostParams;
use kube::{Api, Client};

use crate::authority::Files;

pub(crate) struct CaSecret {
    client: Client,
    pub(crate) namespace: String,
    pub(crate) name: &'static str,
    mirror: Mirror<Secret>,
}

impl CaSecret {
    pub(crate) fn watch(client: &Client, namespace: &str, name: &'static str) -> Self {
        let mirror = Mirror::start(client, Collection::of::<Secret>().in_namespace(namespace).named(name));
        Self { client: client.clone(), namespace: namespace.into(), name, mirror }
    }

    pub(crate) async fn read(&mut self) -> Result<Option<Files>, ApiError> {
        Ok(self.mirror.object().await?.as_ref().map(files_of))
    }

    /// Stores `files` unless another host has just stored its own. Returns what is stored.
    pub(crate) async fn create(&self, files: Files) -> Result<Files, ApiError> {
        let secret = with_files(Secret { metadata: api::own_metadata(self.name), ..Secret::default() }, files);
        let (secrets, params) = (self.api(), PostParams::default());
        let stored =
            match api::create_in(&self.client, &self.namespace, RESOURCE, || secrets.create(&params, &secret)).await {
                Err(error) if error.is_conflict() => api::call("get", RESOURCE, secrets.get(self.name)).await,
                result => result,
            };
        Ok(files_of(&stored?))
    }

    /// Stores `new`, unless someone else has changed `old` first.
    pub(crate) async fn replace(&self, old: &Files, new: Files) -> Result<(), ApiError> {
        let secrets = self.api();
        let stored = api::call("get", RESOURCE, secrets.get(self.name)).await?;
        if files_of(&stored) != *old {
            return Ok(());
        }
        match api::call(
            "update",
            RESOURCE,
            secrets.replace(self.name, &PostParams::default(), &with_files(stored, new)),
        )
        .await
        {
            Err(error) if !error.is_conflict() => Err(error),
            _ => Ok(()),
        }
    }

    pub(crate) async fn changed(&mut self) {
        self.mirror.changed().await;
    }

    fn api(&self) -> Api<Secret> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }
}

fn files_of(secret: &Secret) -> Files {
    secret.data.iter().flatten().map(|(name, content)| (name.clone(), content.0.clone())).collect()
}

fn with_files(secret: Secret, files: Files) -> Secret {
    Secret { data: Some(files.into_iter().map(|(name, content)| (name, ByteString(content))).collect()), ..secret }
}

const RESOURCE: &str = "secrets";
