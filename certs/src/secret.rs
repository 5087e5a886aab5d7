//! The CA's files in a Secret.

use hookway_cluster::api::{self, ApiError};
use hookway_cluster::{Collection, Mirror};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::PostParams;
use kube::{Api, Client};

use crate::authority::Files;

pub(crate) const NAME: &str = "hookway-ca";

pub(crate) struct CaSecret {
    client: Client,
    pub(crate) namespace: String,
    mirror: Mirror<Secret>,
}

impl CaSecret {
    pub(crate) fn watch(client: &Client, namespace: &str) -> Self {
        let mirror = Mirror::start(client, Collection::of::<Secret>().in_namespace(namespace).named(NAME));
        Self { client: client.clone(), namespace: namespace.into(), mirror }
    }

    pub(crate) async fn read(&mut self) -> Result<Option<Files>, ApiError> {
        Ok(self.mirror.object().await?.map(files_of))
    }

    /// Stores `files` unless another host has just stored its own. Returns what is stored.
    pub(crate) async fn create(&self, files: Files) -> Result<Files, ApiError> {
        let data = files.into_iter().map(|(name, content)| (name, ByteString(content))).collect();
        let secret = Secret { metadata: api::own_metadata(NAME), data: Some(data), ..Secret::default() };
        let (secrets, params) = (Api::namespaced(self.client.clone(), &self.namespace), PostParams::default());
        match api::create_in(&self.client, &self.namespace, "secrets", || secrets.create(&params, &secret)).await {
            Err(error) if error.is_conflict() => api::call("get", "secrets", secrets.get(NAME)).await.map(files_of),
            result => result.map(files_of),
        }
    }

    pub(crate) async fn changed(&mut self) {
        self.mirror.changed().await;
    }
}

fn files_of(secret: Secret) -> Files {
    secret.data.into_iter().flatten().map(|(name, content)| (name, content.0)).collect()
}
