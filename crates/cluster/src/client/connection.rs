//! Finding the API server's address and the credentials for it.

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use hookway_base::text::with_causes;
use hookway_base::{files, yaml};
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use kube::{Client, Config};
use secrecy::ExposeSecret;

use super::transport;

/// A client for the API server, with the configuration that it was built from.
#[derive(Clone)]
pub struct Connection {
    pub client: Client,
    pub config: Config,
    /// The kubeconfig that was given explicitly, if any.
    kubeconfig: Option<PathBuf>,
    /// The URL that is used in place of the kubeconfig's own server, if any.
    server_override: Option<String>,
}

impl Connection {
    /// Builds a client from the first of these that is present: `kubeconfig`, the variable `KUBECONFIG`, the pod's
    /// ServiceAccount, and `~/.kube/config`.
    ///
    /// No request is sent, so this works while the API server is down.
    pub async fn open(kubeconfig: Option<&Path>) -> Result<Self, ConnectError> {
        let paths = kubeconfig.map_or_else(default_kubeconfigs, |path| vec![path.into()]);
        let unusable = |problem| ConnectError::Unusable { source_name: describe_source(&paths), problem };
        let mut config = if !paths.is_empty() {
            load_kubeconfigs(&paths).await.map_err(unusable)?
        } else if is_in_cluster() {
            Config::incluster().map_err(|error| unusable(with_causes(&error)))?
        } else {
            return Err(ConnectError::NoCluster);
        };
        let client = build_client(&mut config).map_err(unusable)?;
        Ok(Self { client, config, kubeconfig: kubeconfig.map(Into::into), server_override: None })
    }

    /// Builds a client for the server at `url`, with the credentials of `existing`, or with none if that is `None`.
    pub fn at(url: &str, existing: Option<Self>) -> Result<Self, ConnectError> {
        let unusable = |problem| ConnectError::Unusable { source_name: format!("the server {url}"), problem };
        let cluster_url: hyper::Uri = url.parse().map_err(|_| unusable("it is not a URL".into()))?;
        let kubeconfig = existing.as_ref().and_then(|existing| existing.kubeconfig.clone());
        let mut config = existing.map_or_else(|| Config::new(cluster_url.clone()), |existing| existing.config);
        config.cluster_url = cluster_url;
        let client = build_client(&mut config).map_err(unusable)?;
        Ok(Self { client, config, kubeconfig, server_override: Some(url.into()) })
    }

    /// Builds this connection again from the current contents of its files.
    pub async fn reopen(&self) -> Result<Self, ConnectError> {
        let reopened = Self::open(self.kubeconfig.as_deref()).await?;
        match &self.server_override {
            Some(url) => Self::at(url, Some(reopened)),
            None => Ok(reopened),
        }
    }

    /// The kubeconfig's client certificate and its private key, in that order, as PEM.
    pub fn client_certificate(&self) -> Option<(Vec<u8>, Vec<u8>)> {
        let read = |inline: Option<&str>, path: &Option<String>| match inline {
            Some(base64) => BASE64_STANDARD.decode(base64.split_whitespace().collect::<String>()).ok(),
            None => std::fs::read(path.as_ref()?).ok(),
        };
        let user = &self.config.auth_info;
        let certificate = read(user.client_certificate_data.as_deref(), &user.client_certificate)?;
        let key = read(user.client_key_data.as_ref().map(ExposeSecret::expose_secret), &user.client_key)?;
        Some((certificate, key))
    }
}

/// Why no client could be built.
#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    /// There is no kubeconfig, and the process is not in a pod.
    #[error("no cluster to connect to; give --kubeconfig FILE, or --manifests PATH to run without one")]
    NoCluster,
    /// A kubeconfig, the ServiceAccount or a server's URL was found, but cannot be read or is invalid.
    #[error("cannot use {source_name}: {problem}; give a working one with --kubeconfig")]
    Unusable { source_name: String, problem: String },
}

/// Sets Hookway's connect timeout and retry policy in `config`, and builds a client from it.
fn build_client(config: &mut Config) -> Result<Client, String> {
    // kube accepts such a URL here, and then panics at the first call.
    if config.cluster_url.scheme().is_none() || config.cluster_url.host().is_none() {
        return Err(format!("the server {:?} is not an https:// URL", config.cluster_url.to_string()));
    }
    config.connect_timeout = Some(CONNECT_TIMEOUT);
    // Callers retry by themselves, and report each failure as it happens.
    config.default_retry = false;
    transport::client(config.clone()).map_err(|error| with_causes(&error))
}

/// The kubeconfigs to use when none is given. There are none in a pod, unless `KUBECONFIG` is set.
fn default_kubeconfigs() -> Vec<PathBuf> {
    if let Some(list) = env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        let (found, missing): (Vec<_>, _) = env::split_paths(&list).partition(|path| path.exists());
        // kubectl skips the files in the list that are missing. If all are, return them so that the error names them.
        return if found.is_empty() { missing } else { found };
    }
    if is_in_cluster() {
        return Vec::new();
    }
    env::home_dir().map(|home| home.join(".kube/config")).filter(|path| path.exists()).into_iter().collect()
}

fn is_in_cluster() -> bool {
    env::var_os("KUBERNETES_SERVICE_HOST").is_some()
}

/// Merges the kubeconfigs at `paths`, and returns the configuration of the current context.
async fn load_kubeconfigs(paths: &[PathBuf]) -> Result<Config, String> {
    let mut merged = Kubeconfig::default();
    for path in paths {
        // Opening the file first gives the system's plain error, where kube's would repeat the path.
        std::fs::File::open(path).map_err(|error| error.to_string())?;
        merged = Kubeconfig::read_from(path).and_then(|next| merged.merge(next)).map_err(|error| match error {
            KubeconfigError::Parse(_) => explain_parse_error(path),
            other => with_causes(&other),
        })?;
    }
    Config::from_custom_kubeconfig(merged, &KubeConfigOptions::default()).await.map_err(|error| with_causes(&error))
}

/// Says why a kubeconfig cannot be parsed. kube's own message quotes the lines around the fault, which can hold a key.
fn explain_parse_error(path: &Path) -> String {
    let text = match files::read_text(path) {
        Ok(text) => text,
        Err(error) => return error.problem,
    };
    match yaml::parse(&text) {
        Ok(_) => "it is not a kubeconfig".into(),
        Err(error) => error.into(),
    }
}

fn describe_source(paths: &[PathBuf]) -> String {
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
    async fn a_server_url_gets_the_same_check_and_settings_as_a_kubeconfig() {
        let error = Connection::at("localhost:8080", None).err().unwrap().to_string();
        assert!(error.contains("is not an https:// URL"), "{error}");
        let config = Connection::at("http://localhost:8080", None).unwrap().config;
        assert_eq!(config.connect_timeout, Some(CONNECT_TIMEOUT));
        assert!(!config.default_retry);
    }
}
