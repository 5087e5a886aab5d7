//! Finding the API server, and the credentials for it.

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use hookway_base::text::with_causes;
use hookway_base::{files, yaml};
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use kube::{Client, Config};
use secrecy::ExposeSecret;

/// A client, and the settings that it was made from.
#[derive(Clone)]
pub struct Connection {
    pub client: Client,
    pub config: Config,
    kubeconfig: Option<PathBuf>,
    /// In place of the kubeconfig's own.
    server: Option<String>,
}

impl Connection {
    /// Uses `kubeconfig`, else `KUBECONFIG`, else the pod's ServiceAccount, else `~/.kube/config`.
    ///
    /// Nothing is sent yet, so this works while the API server is down.
    pub async fn open(kubeconfig: Option<&Path>) -> Result<Self, ConnectError> {
        let paths = kubeconfig.map_or_else(default_kubeconfigs, |path| vec![path.into()]);
        let unusable = |problem| ConnectError::Unusable { source_name: describe(&paths), problem };
        let mut config = if !paths.is_empty() {
            from_files(&paths).await.map_err(unusable)?
        } else if in_cluster() {
            Config::incluster().map_err(|error| unusable(with_causes(&error)))?
        } else {
            return Err(ConnectError::NoCluster);
        };
        let client = client_for(&mut config).map_err(unusable)?;
        Ok(Self { client, config, kubeconfig: kubeconfig.map(Into::into), server: None })
    }

    /// The same credentials at another server, or no credentials if there was no kubeconfig.
    pub fn at(url: &str, existing: Option<Self>) -> Result<Self, ConnectError> {
        let unusable = |problem| ConnectError::Unusable { source_name: format!("the server {url}"), problem };
        let cluster_url: hyper::Uri = url.parse().map_err(|_| unusable("it is not a URL".into()))?;
        let kubeconfig = existing.as_ref().and_then(|existing| existing.kubeconfig.clone());
        let mut config = existing.map_or_else(|| Config::new(cluster_url.clone()), |existing| existing.config);
        config.cluster_url = cluster_url;
        let client = client_for(&mut config).map_err(unusable)?;
        Ok(Self { client, config, kubeconfig, server: Some(url.into()) })
    }

    /// The same connection, from its files as they are now.
    pub async fn reopen(&self) -> Result<Self, ConnectError> {
        let opened = Self::open(self.kubeconfig.as_deref()).await?;
        match &self.server {
            Some(url) => Self::at(url, Some(opened)),
            None => Ok(opened),
        }
    }

    /// The kubeconfig's client certificate and its key, as PEM.
    pub fn client_certificate(&self) -> Option<(Vec<u8>, Vec<u8>)> {
        let read = |data: Option<&str>, path: &Option<String>| match data {
            Some(data) => BASE64_STANDARD.decode(data.split_whitespace().collect::<String>()).ok(),
            None => std::fs::read(path.as_ref()?).ok(),
        };
        let user = &self.config.auth_info;
        let key_data = user.client_key_data.as_ref().map(ExposeSecret::expose_secret);
        read(user.client_certificate_data.as_deref(), &user.client_certificate).zip(read(key_data, &user.client_key))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("no cluster to connect to; give --kubeconfig FILE, or --manifests PATH to run without one")]
    NoCluster,
    #[error("cannot use {source_name}: {problem}; give a working one with --kubeconfig")]
    Unusable { source_name: String, problem: String },
}

/// First gives `config` our own timeout and retries.
fn client_for(config: &mut Config) -> Result<Client, String> {
    // kube would panic at the first call.
    if config.cluster_url.scheme().is_none() || config.cluster_url.host().is_none() {
        return Err(format!("the server {:?} is not an https:// URL", config.cluster_url.to_string()));
    }
    config.connect_timeout = Some(CONNECT_TIMEOUT);
    // Callers retry by themselves, and report each failure as it happens.
    config.default_retry = false;
    super::transport::client(config.clone()).map_err(|error| with_causes(&error))
}

fn default_kubeconfigs() -> Vec<PathBuf> {
    if let Some(list) = env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        let (found, missing): (Vec<_>, _) = env::split_paths(&list).partition(|path| path.exists());
        // kubectl passes over missing files in the list. With none left, the error should name them.
        return if found.is_empty() { missing } else { found };
    }
    let home = env::home_dir().filter(|_| !in_cluster());
    home.map(|home| home.join(".kube/config")).filter(|path| path.exists()).into_iter().collect()
}

fn in_cluster() -> bool {
    env::var_os("KUBERNETES_SERVICE_HOST").is_some()
}

async fn from_files(paths: &[PathBuf]) -> Result<Config, String> {
    let mut merged = Kubeconfig::default();
    for path in paths {
        std::fs::File::open(path).map_err(|error| error.to_string())?;
        merged = Kubeconfig::read_from(path).and_then(|next| merged.merge(next)).map_err(|error| match error {
            // The parser's own message quotes the lines around the fault, and those can hold a key.
            KubeconfigError::Parse(_) => files::read_text(path)
                .map_err(|error| error.problem)
                .and_then(|text| yaml::parse(&text).map_err(String::from))
                .map_or_else(|problem| problem, |_| "it is not a kubeconfig".into()),
            other => with_causes(&other),
        })?;
    }
    Config::from_custom_kubeconfig(merged, &KubeConfigOptions::default()).await.map_err(|error| with_causes(&error))
}

fn describe(paths: &[PathBuf]) -> String {
    if paths.is_empty() {
        return "the pod's ServiceAccount as a kubeconfig".into();
    }
    let names: Vec<_> = paths.iter().map(|path| path.display().to_string()).collect();
    format!("the kubeconfig {}", names.join(", "))
}

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_server_given_by_itself_is_checked_like_a_kubeconfigs() {
        let error = Connection::at("localhost:8080", None).err().unwrap().to_string();
        assert!(error.contains("is not an https:// URL"), "{error}");
        let config = Connection::at("http://localhost:8080", None).unwrap().config;
        assert_eq!((config.connect_timeout, config.default_retry), (Some(CONNECT_TIMEOUT), false));
    }
}
