//! A CA's files in a Secret.

use hookway_cluster::api::{self, ApiError};
use hookway_cluster::{Reflector, WatchSpec};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::PostParams;
use kube::{Api, Client};

use crate::ca_files::CaFiles;

/// The Secret in which a CA is stored. Reads come from a watch, and writes go to the API server.
pub(super) struct CaSecret {
    pub(super) namespace: String,
    pub(super) name: &'static str,
    client: Client,
    reflector: Reflector<Secret>,
}

impl CaSecret {
    /// Starts watching the Secret, which need not exist yet.
    pub(super) fn watch(client: &Client, namespace: &str, name: &'static str) -> Self {
        let reflector = Reflector::start(client, WatchSpec::of::<Secret>().in_namespace(namespace).named(name));
        Self { namespace: namespace.into(), name, client: client.clone(), reflector }
    }

    /// The files that the watch saw last, or `None` if the Secret does not exist.
    pub(super) async fn read(&mut self) -> Result<Option<CaFiles>, ApiError> {
        Ok(self.reflector.object().await?.as_ref().map(files_of))
    }

    /// Creates the Secret with `files`, and returns what is stored. If another host was first, that is its files.
    pub(super) async fn create(&self, files: CaFiles) -> Result<CaFiles, ApiError> {
        let secret = with_files(Secret { metadata: api::own_metadata(self.name), ..Secret::default() }, files);
        let secrets = self.api();
        let params = PostParams::default();
        let created =
            api::create_in(&self.client, &self.namespace, RESOURCE, || secrets.create(&params, &secret)).await;
        let stored = match created {
            Err(error) if error.is_conflict() => api::call("get", RESOURCE, secrets.get(self.name)).await?,
            result => result?,
        };
        Ok(files_of(&stored))
    }

    /// Stores `new` if the Secret still contains `old`. If another host has changed it first, this does nothing.
    pub(super) async fn compare_and_replace(&self, old: &CaFiles, new: CaFiles) -> Result<(), ApiError> {
        let secrets = self.api();
        let stored = api::call("get", RESOURCE, secrets.get(self.name)).await?;
        if files_of(&stored) != *old {
            return Ok(());
        }
        // The update keeps the resourceVersion that was read, so a write in between makes it a conflict.
        let updated = with_files(stored, new);
        match api::call("update", RESOURCE, secrets.replace(self.name, &PostParams::default(), &updated)).await {
            Err(error) if !error.is_conflict() => Err(error),
            _ => Ok(()),
        }
    }

    pub(super) async fn changed(&mut self) {
        self.reflector.changed().await;
    }

    fn api(&self) -> Api<Secret> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }
}

fn files_of(secret: &Secret) -> CaFiles {
    secret.data.iter().flatten().map(|(name, ByteString(content))| (name.clone(), content.clone())).collect()
}

fn with_files(secret: Secret, files: CaFiles) -> Secret {
    let data = files.into_iter().map(|(name, content)| (name, ByteString(content))).collect();
    Secret { data: Some(data), ..secret }
}

const RESOURCE: &str = "secrets";
