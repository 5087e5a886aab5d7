//! The credentials that a request is sent with, chosen among a kubeconfig's in kubectl's order, and kept fresh.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use hookway_base::files;
use hyper::header::HeaderValue;
use kube::config::{AuthInfo, AuthProviderConfig, ExecConfig};
use rustls::sign::CertifiedKey;
use secrecy::ExposeSecret;
use serde_json::Value;
use tokio::sync::Mutex;

use super::exec_plugin;
use super::key_material::KeyPair;
use super::proxy_env::basic_authorization;

/// One user's credentials over time.
pub(super) struct Credentials {
    source: Source,
    /// The lock is held during a refresh, so that many requests cause only one run of a plugin.
    latest: Mutex<Arc<Credential>>,
}

/// What a request is sent with. It may have a header, a certificate, both or neither.
#[derive(Default)]
pub(super) struct Credential {
    pub(super) authorization: Option<HeaderValue>,
    pub(super) identity: Option<Arc<CertifiedKey>>,
    /// When to get a new credential. With `None`, this one is used until it is rejected.
    refresh_at: Option<SystemTime>,
    is_rejected: AtomicBool,
}

/// Where a new credential comes from.
enum Source {
    Fixed,
    TokenFile(PathBuf),
    Plugin(Box<ExecConfig>),
}

impl Credentials {
    /// Reads the credentials of `user`. A plugin is not run until [`Self::current`] is called.
    pub(super) fn of(user: &AuthInfo) -> Result<Self, String> {
        let identity = KeyPair::of_user(user)?.map(KeyPair::certified).transpose()?.map(Arc::new);
        let mut first = Credential { identity, ..Credential::default() };
        let mut source = Source::Fixed;
        let token = user.token.as_ref().map(|token| bearer(token.expose_secret()));
        if let Some(name) = &user.username {
            let password = user.password.as_ref().map_or("", ExposeSecret::expose_secret);
            first.authorization = Some(secret_header(basic_authorization(name, password))?);
        } else if let Some(path) = &user.token_file {
            first.authorization = Some(read_token(Path::new(path)).or_else(|error| token.unwrap_or(Err(error)))?);
            first.refresh_at = Some(SystemTime::now() + TOKEN_FILE_INTERVAL);
            source = Source::TokenFile(path.into());
        } else if let Some(token) = token {
            first.authorization = Some(token?);
        } else if let Some(provider) = user.auth_provider.as_ref().filter(|provider| provider.name == "oidc") {
            first.authorization = Some(bearer(oidc_token(provider)?)?);
        } else if let (Some(plugin), None) = (&user.exec, &first.identity) {
            first.refresh_at = Some(SystemTime::UNIX_EPOCH);
            source = Source::Plugin(Box::new(plugin.clone()));
        }
        Ok(Self { source, latest: Mutex::new(Arc::new(first)) })
    }

    pub(super) fn is_from_plugin(&self) -> bool {
        matches!(self.source, Source::Plugin(_))
    }

    /// The credential to send now. It is refreshed first if it is due, or has been rejected.
    pub(super) async fn current(&self) -> Result<Arc<Credential>, String> {
        let mut latest = self.latest.lock().await;
        let now = SystemTime::now();
        if !latest.is_rejected.load(Ordering::Relaxed) && latest.refresh_at.is_none_or(|due| now < due) {
            return Ok(latest.clone());
        }
        match &self.source {
            Source::Fixed => {}
            Source::TokenFile(path) => {
                *latest = Arc::new(Credential {
                    // A file that cannot be read just now does not make the last token invalid.
                    authorization: read_token(path).ok().or(latest.authorization.clone()),
                    identity: latest.identity.clone(),
                    refresh_at: Some(now + TOKEN_FILE_INTERVAL),
                    ..Credential::default()
                });
            }
            Source::Plugin(plugin) => {
                let output = exec_plugin::run(plugin).await?;
                *latest = Arc::new(Credential {
                    authorization: output.token.as_deref().map(bearer).transpose()?,
                    identity: output.key_pair.map(KeyPair::certified).transpose()?.map(Arc::new),
                    refresh_at: output.expires.map(|expiry| expiry - EXPIRY_MARGIN),
                    ..Credential::default()
                });
            }
        }
        Ok(latest.clone())
    }
}

impl Credential {
    /// Records that the API server answered 401, so that the next request gets a new credential if there can be one.
    pub(super) fn mark_as_rejected(&self) {
        self.is_rejected.store(true, Ordering::Relaxed);
    }
}

fn read_token(path: &Path) -> Result<HeaderValue, String> {
    let token = files::read_text(path).map_err(|error| format!("tokenFile {error}"))?;
    if token.trim().is_empty() {
        return Err(format!("tokenFile {} is empty", path.display()));
    }
    bearer(&token)
}

/// The ID token that kubectl has saved. It is not refreshed here, because that can revoke kubectl's refresh token.
fn oidc_token(provider: &AuthProviderConfig) -> Result<&str, String> {
    let expiry = |token: &str| {
        let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
        let seconds = serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_u64()?;
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds))
    };
    match provider.config.get("id-token") {
        Some(token) if !token.is_empty() && expiry(token).is_none_or(|end| SystemTime::now() < end) => Ok(token),
        _ => Err("the oidc auth-provider has no current id-token; `kubectl auth whoami` saves a new one".into()),
    }
}

fn bearer(token: &str) -> Result<HeaderValue, String> {
    secret_header(format!("Bearer {}", token.trim()))
}

fn secret_header(value: String) -> Result<HeaderValue, String> {
    let mut header = HeaderValue::try_from(value).map_err(|_| "the token has a line break or a control character")?;
    header.set_sensitive(true);
    Ok(header)
}

const TOKEN_FILE_INTERVAL: Duration = Duration::from_secs(50);
/// How long before its expiry a plugin's credential is replaced, so that it does not expire on its way to the server.
const EXPIRY_MARGIN: Duration = Duration::from_secs(10);

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn credentials(user: Value) -> Credentials {
        Credentials::of(&serde_json::from_value(user).unwrap()).unwrap()
    }

    /// A plugin whose token is the number of times that it has run.
    fn counting_plugin(dir: &Path, expiry: &str) -> Credentials {
        let script = r#"echo >>"$0"; echo "{status: {token: '$(wc -l <"$0")', expirationTimestamp: $1}}""#;
        credentials(json!({"exec": {"command": "sh", "args": ["-c", script, dir.join("runs"), expiry]}}))
    }

    async fn header(credentials: &Credentials) -> HeaderValue {
        credentials.current().await.unwrap().authorization.clone().unwrap()
    }

    #[tokio::test]
    async fn a_plugin_runs_once_until_its_token_is_rejected() {
        let dir = tempfile::tempdir().unwrap();
        let plugin = counting_plugin(dir.path(), "null");
        assert_eq!(<[_; 2]>::from(tokio::join!(header(&plugin), header(&plugin))), ["Bearer 1"; 2]);
        plugin.current().await.unwrap().mark_as_rejected();
        assert_eq!([header(&plugin).await, header(&plugin).await], ["Bearer 2"; 2]);
    }

    #[tokio::test]
    async fn a_plugin_runs_again_once_its_token_has_expired() {
        for (expiry, second) in [("2020-01-01T00:00:00Z", "Bearer 2"), ("2200-01-01T02:00:00.5+02:00", "Bearer 1")] {
            let dir = tempfile::tempdir().unwrap();
            let plugin = counting_plugin(dir.path(), expiry);
            assert_eq!([header(&plugin).await, header(&plugin).await], ["Bearer 1", second]);
        }
    }

    #[tokio::test]
    async fn a_token_file_is_read_again_unless_it_is_empty() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(file.path(), "old\n").unwrap();
        let user = credentials(json!({"tokenFile": file.path()}));
        for (content, expected) in [("", "Bearer old"), ("new\r\n", "Bearer new")] {
            std::fs::write(file.path(), content).unwrap();
            user.current().await.unwrap().mark_as_rejected();
            assert_eq!(header(&user).await, expected);
        }
    }
}
