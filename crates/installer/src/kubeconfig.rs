//! The kubeconfig that the host's unit uses. It is JSON, and refers to no other file.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use hookway_base::files;
use hookway_certs::TrustBundle;
use hookway_cluster::api::Connection;
use kube::config::AuthInfo;
use secrecy::ExposeSecret;
use serde_json::{Value, json};

use crate::api_endpoints::ApiEndpoint;
use crate::machine::Machine;
use crate::paths::KUBECONFIG;

/// The kubeconfig that an earlier install wrote. If there is none, or it is not JSON, it has no server and no token.
pub(crate) struct InstalledKubeconfig(Value);

impl InstalledKubeconfig {
    pub(crate) fn read(machine: &Machine) -> Self {
        let text = machine.read(KUBECONFIG).unwrap_or_default();
        Self(serde_json::from_str(&text).unwrap_or_default())
    }

    /// The URL of the API endpoint.
    pub(crate) fn server(&self) -> Option<&str> {
        self.cluster()["server"].as_str()
    }

    pub(crate) fn token(&self) -> Option<&str> {
        self.0["users"][0]["user"]["token"].as_str()
    }

    /// Fails if `endpoint` has no CA in common with the cluster that this host was installed for.
    ///
    /// Root's current context may be that of another cluster, where an install or an uninstall would do great harm.
    pub(crate) fn ensure_same_cluster(&self, endpoint: &ApiEndpoint) -> Result<()> {
        if let Some(installed) = ca_fingerprints(self.cluster())
            && let Some(given) = ca_fingerprints(&cluster_entry(endpoint))
        {
            ensure!(
                !installed.is_disjoint(&given),
                "{} has another CA than the cluster that this host was installed for; give that one's --kubeconfig, \
                 or to change clusters, delete {KUBECONFIG}",
                endpoint.url()
            );
        }
        Ok(())
    }

    fn cluster(&self) -> &Value {
        &self.0["clusters"][0]["cluster"]
    }
}

/// The text of a kubeconfig for `endpoint`, with `user` as its credentials.
pub(crate) fn render(endpoint: &ApiEndpoint, user: &Value) -> String {
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "hookway",
        "contexts": [{"name": "hookway", "context": {"cluster": "cluster", "user": "hookway"}}],
        "clusters": [{"name": "cluster", "cluster": cluster_entry(endpoint)}],
        "users": [{"name": "hookway", "user": user}],
    });
    format!("{kubeconfig:#}\n")
}

/// The administrator's own client certificate and token, as the `user` of a kubeconfig.
pub(crate) fn admin_user(admin: &Connection) -> Result<Value> {
    let original = &admin.config.auth_info;
    let from_file = original.token_file.as_ref().and_then(|path| files::read_text(Path::new(path)).ok());
    let token = from_file.as_deref().map(str::trim).filter(|token| !token.is_empty());
    let token = token.or(original.token.as_ref().map(|token| token.expose_secret().trim()));
    let (certificate, key) = admin.client_certificate().unzip();
    ensure!(
        certificate.is_some() || token.is_some(),
        "Hookway must borrow the administrator's credentials until writes work, and cannot run a credential plugin; \
         give a --kubeconfig that holds a certificate or a token"
    );
    let user = AuthInfo {
        client_certificate_data: certificate.map(|pem| BASE64_STANDARD.encode(pem)),
        client_key_data: key.map(|pem| BASE64_STANDARD.encode(pem).into()),
        token: token.map(Into::into),
        impersonate: original.impersonate.clone(),
        impersonate_uid: original.impersonate_uid.clone(),
        impersonate_groups: original.impersonate_groups.clone(),
        impersonate_user_extra: original.impersonate_user_extra.clone(),
        ..AuthInfo::default()
    };
    Ok(serde_json::to_value(user)?)
}

/// The `cluster` of a kubeconfig for `endpoint`.
fn cluster_entry(endpoint: &ApiEndpoint) -> Value {
    let config = &endpoint.config;
    let mut cluster = json!({"server": endpoint.url()});
    let roots = config.root_cert.iter().flatten();
    let roots: String = roots.map(|der| pem::encode(&pem::Pem::new("CERTIFICATE", der.clone()))).collect();
    if !roots.is_empty() {
        cluster["certificate-authority-data"] = BASE64_STANDARD.encode(roots).into();
    }
    if let Some(name) = &config.tls_server_name {
        cluster["tls-server-name"] = name.as_str().into();
    }
    if let Some(proxy) = &config.proxy_url {
        cluster["proxy-url"] = proxy.to_string().into();
    }
    if config.accept_invalid_certs {
        cluster["insecure-skip-tls-verify"] = true.into();
    }
    cluster
}

fn ca_fingerprints(cluster: &Value) -> Option<BTreeSet<String>> {
    let pem = BASE64_STANDARD.decode(cluster["certificate-authority-data"].as_str()?).ok()?;
    Some(TrustBundle::parse(KUBECONFIG, &pem).ok()?.fingerprints())
}
