//! Finding the API server's address and the credentials for it.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hookway_base::text::with_causes;
use kube::config::AuthInfo;
use kube::{Client, Config};

use super::connector::{CONNECT_TIMEOUT, Route};
use super::credentials::Credentials;
use super::key_material::KeyPair;
use super::kubeconfig::{self, Kubeconfigs};
use super::{throttling, transport};

/// A client for the API server, with the configuration that it was built from.
#[derive(Clone)]
pub struct Connection {
    pub client: Client,
    /// To build another client from this, use [`Self::with_config`]. kube's own client accepts less than kubectl.
    pub config: Config,
    credentials: Arc<Credentials>,
    choices: Choices,
}

/// What it takes, besides the files, to build a connection again.
#[derive(Clone, Default)]
struct Choices {
    /// The kubeconfig that was given explicitly, if any.
    kubeconfig: Option<PathBuf>,
    context: Option<String>,
    /// The URL that is used in place of the kubeconfig's own server, if any.
    server_override: Option<String>,
    /// Whether the pod's ServiceAccount is used. Its server is inside the cluster, so the proxy variables are ignored.
    is_in_cluster: bool,
    waits_out_throttling: bool,
}

impl Connection {
    /// Builds a client from the first of these that is present: `kubeconfig`, the variable `KUBECONFIG`, the pod's
    /// ServiceAccount, and `~/.kube/config`.
    ///
    /// No request is sent, so this works while the API server is down.
    pub async fn open(kubeconfig: Option<&Path>) -> Result<Self, ConnectError> {
        Self::open_context(kubeconfig, None).await
    }

    /// Builds a client like [`Self::open`], but for `context` in place of the kubeconfig's current context.
    pub async fn open_context(kubeconfig: Option<&Path>, context: Option<&str>) -> Result<Self, ConnectError> {
        let context = context.filter(|name| !name.is_empty());
        let (config, paths) = find_config(kubeconfig, context)?;
        let choices = Choices {
            kubeconfig: kubeconfig.map(Into::into),
            context: context.map(Into::into),
            is_in_cluster: paths.is_empty(),
            ..Choices::default()
        };
        let connection = Self::build(config, choices, None).map_err(|problem| unusable(&paths, problem))?;
        // A plugin may wait for a person to sign in, which would not fit in the timeout of the first call.
        connection.credentials.current().await.map_err(|problem| unusable(&paths, problem))?;
        Ok(connection)
    }

    /// Builds a client for the server at `url`, with the credentials of `existing`, or with none if that is `None`.
    pub fn at(url: &str, existing: Option<Self>) -> Result<Self, ConnectError> {
        let unusable = |problem| ConnectError::Unusable { source_name: format!("the server {url}"), problem };
        let (mut config, mut choices, credentials) = match existing {
            Some(existing) => (existing.config, existing.choices, Some(existing.credentials)),
            None => (Config::new(hyper::Uri::default()), Choices::default(), None),
        };
        kubeconfig::set_server(&mut config, url).map_err(unusable)?;
        choices.server_override = Some(url.into());
        Self::build(config, choices, credentials).map_err(unusable)
    }

    /// Builds a connection like this one from `config`, which is a changed copy of its own.
    ///
    /// If both have a credential plugin, they share its output, so that a person signs in only once.
    pub fn with_config(&self, config: Config) -> Result<Self, ConnectError> {
        let source_name = format!("the server {}", config.cluster_url);
        Self::build(config, self.choices.clone(), Some(self.credentials.clone()))
            .map_err(|problem| ConnectError::Unusable { source_name, problem })
    }

    /// Makes the client wait and try again when the API server answers 429. This is for commands that run once.
    ///
    /// The roles do without it, because they retry by themselves, and report each failure as it happens.
    pub fn waiting_out_throttling(mut self) -> Self {
        self.client = throttling::retrying(self.client);
        self.choices.waits_out_throttling = true;
        self
    }

    /// Builds this connection again from the current contents of its files.
    pub async fn reopen(&self) -> Result<Self, ConnectError> {
        let Choices { kubeconfig, context, server_override, waits_out_throttling, .. } = &self.choices;
        let mut reopened = Self::open_context(kubeconfig.as_deref(), context.as_deref()).await?;
        if *waits_out_throttling {
            reopened = reopened.waiting_out_throttling();
        }
        match server_override {
            Some(url) => Self::at(url, Some(reopened)),
            None => Ok(reopened),
        }
    }

    /// The kubeconfig that was given in place of the default ones, if any.
    pub fn kubeconfig(&self) -> Option<&Path> {
        self.choices.kubeconfig.as_deref()
    }

    /// The context that was asked for in place of the current one, if any.
    pub fn context(&self) -> Option<&str> {
        self.choices.context.as_deref()
    }

    /// The kubeconfig's client certificate and its private key, in that order, as PEM.
    pub fn client_certificate(&self) -> Option<(Vec<u8>, Vec<u8>)> {
        Some(KeyPair::of_user(&self.config.auth_info).ok()??.to_pem())
    }

    /// Builds the client. If its credentials come from a plugin, and `earlier` does too, it takes those.
    fn build(mut config: Config, choices: Choices, earlier: Option<Arc<Credentials>>) -> Result<Self, String> {
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        config.default_retry = false;
        let effective = for_scheme(config.clone());
        let own = Credentials::of(&effective.auth_info)?;
        let shared = earlier.filter(|earlier| earlier.is_from_plugin() && own.is_from_plugin());
        let credentials = shared.unwrap_or_else(|| Arc::new(own));
        let route = Route::new(&effective, !choices.is_in_cluster)?;
        let mut client = transport::client(&effective, route, credentials.clone())?;
        if choices.waits_out_throttling {
            client = throttling::retrying(client);
        }
        Ok(Self { client, config, credentials, choices })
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

/// Finds the configuration, and returns it with the kubeconfigs that it is from. There are none for a ServiceAccount.
fn find_config(given: Option<&Path>, context: Option<&str>) -> Result<(Config, Vec<PathBuf>), ConnectError> {
    let is_in_pod = env::var_os("KUBERNETES_SERVICE_HOST").is_some_and(|host| !host.is_empty());
    // A ServiceAccount has no contexts.
    let in_cluster = || (is_in_pod && given.is_none() && context.is_none()).then(Config::incluster);
    let listed: Vec<_> = match given {
        Some(path) => vec![path.into()],
        None => env::split_paths(&env::var_os("KUBECONFIG").unwrap_or_default())
            .filter(|path| !path.as_os_str().is_empty())
            .collect(),
    };
    if listed.is_empty() {
        let home = env::home_dir().map(|home| home.join(".kube/config")).filter(|path| path.exists());
        return match (in_cluster(), home) {
            (Some(Ok(config)), _) => Ok((config, Vec::new())),
            (_, Some(path)) => choose_context(read(std::slice::from_ref(&path))?, vec![path], context),
            (Some(Err(error)), None) => Err(unusable(&[], with_causes(&error))),
            (None, None) => Err(ConnectError::NoCluster),
        };
    }
    // kubectl skips the files in the list that are missing.
    let (found, missing): (Vec<_>, Vec<_>) = listed.into_iter().partition(|path| path.exists());
    let kubeconfigs = read(&found)?;
    if kubeconfigs.is_empty()
        && let Some(Ok(config)) = in_cluster()
    {
        return Ok((config, Vec::new()));
    }
    if found.is_empty() {
        // This fails with the reason why the first one could not be found.
        return choose_context(read(&missing)?, missing, context);
    }
    choose_context(kubeconfigs, found, context)
}

fn read(paths: &[PathBuf]) -> Result<Kubeconfigs, ConnectError> {
    Kubeconfigs::read(paths).map_err(|error| unusable(&[error.path], error.problem))
}

fn choose_context(
    kubeconfigs: Kubeconfigs,
    paths: Vec<PathBuf>,
    context: Option<&str>,
) -> Result<(Config, Vec<PathBuf>), ConnectError> {
    let config = kubeconfigs.config(context).map_err(|problem| unusable(&paths, problem))?;
    Ok((config, paths))
}

/// Leaves out of `config` what plain HTTP has no use for. Like kubectl, Hookway sends no credentials without TLS.
fn for_scheme(mut config: Config) -> Config {
    if config.cluster_url.scheme_str() != Some("https") {
        let AuthInfo { impersonate, impersonate_uid, impersonate_groups, impersonate_user_extra, .. } =
            config.auth_info;
        config.auth_info = AuthInfo {
            impersonate,
            impersonate_uid,
            impersonate_groups,
            impersonate_user_extra,
            ..AuthInfo::default()
        };
    }
    config
}

/// The error for the kubeconfigs at `paths`, or for the ServiceAccount if there are none.
fn unusable(paths: &[PathBuf], problem: String) -> ConnectError {
    let names: Vec<_> = paths.iter().map(|path| path.display().to_string()).collect();
    let source_name = match names.as_slice() {
        [] => "the pod's ServiceAccount as a kubeconfig".into(),
        _ => format!("the kubeconfig {}", names.join(", ")),
    };
    ConnectError::Unusable { source_name, problem }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_server_url_is_read_like_a_kubeconfigs() {
        for (given, expected) in [("localhost:8080", "http://localhost:8080/"), ("HTTPS://u:p@api/a", "https://api/a")]
        {
            assert_eq!(Connection::at(given, None).unwrap().config.cluster_url, expected);
        }
        for invalid in ["", "/api", "ftp://api", "https://", "https://api:port", "https://a b"] {
            let error = Connection::at(invalid, None).err().unwrap().to_string();
            assert!(error.contains("is not an https:// URL"), "{error}");
        }
    }
}
