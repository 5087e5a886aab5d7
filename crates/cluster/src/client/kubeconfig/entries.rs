//! Turning a kubeconfig's `cluster` and `user` into kube's configuration.

use std::collections::HashMap;

use hyper::Uri;
use kube::Config;
use kube::config::{AuthInfo, AuthProviderConfig, ExecAuthCluster, ExecConfig, ExecInteractiveMode};

use super::fields::Field;
use crate::client::key_material::{self, NO_CERTIFICATE};
use crate::client::proxy_env::{decode_user_info, port_or};

/// The configuration for `user` at `cluster`. Without a user, requests are anonymous.
pub(super) fn config(cluster: Field<'_>, user: Option<Field<'_>>) -> Result<Config, String> {
    let mut config = Config::new(Uri::default());
    if let Some(user) = user {
        config.auth_info = auth_info(user, cluster)?;
    }
    set_server(&mut config, &cluster.get("server").text()?.ok_or("the cluster has no server")?)?;
    config.tls_server_name = cluster.get("tls-server-name").text()?;
    config.accept_invalid_certs = cluster.get("insecure-skip-tls-verify").flag()?;
    config.proxy_url = cluster.get("proxy-url").text()?.as_deref().map(parse_proxy_url).transpose()?;
    if let Some(pem) = certificate_authority(cluster)? {
        let roots: Vec<_> = key_material::certificates(&pem).iter().map(|der| der.to_vec()).collect();
        if roots.is_empty() && !config.accept_invalid_certs && config.cluster_url.scheme_str() == Some("https") {
            return Err(format!("the certificate authority {NO_CERTIFICATE}"));
        }
        config.root_cert = Some(roots);
        if cluster.get("certificate-authority-data").text()?.is_none() {
            config.root_cert_file = cluster.get("certificate-authority").path()?.map(Into::into);
        }
    }
    Ok(config)
}

/// Points `config` at `server`. As in kubectl, a bare `host:port` is plain HTTP, and `user:password@` is a credential.
pub(in crate::client) fn set_server(config: &mut Config, server: &str) -> Result<(), String> {
    let (scheme, rest) = server.trim().split_once("://").unwrap_or(("http", server.trim()));
    let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let (user_info, address) = authority.rsplit_once('@').unwrap_or(("", authority));
    let url = format!("{}://{address}{path}", scheme.to_lowercase());
    let is_usable = |url: &Uri| {
        matches!(url.scheme_str(), Some("http" | "https")) && url.authority().and_then(|own| port_or(own, 0)).is_some()
    };
    config.cluster_url =
        url.parse().ok().filter(is_usable).ok_or_else(|| format!("the server {url:?} is not an https:// URL"))?;
    if !user_info.is_empty() {
        let (name, password) = decode_user_info(user_info);
        config.auth_info.username = Some(name);
        config.auth_info.password = Some(password.into());
    }
    Ok(())
}

fn parse_proxy_url(url: &str) -> Result<Uri, String> {
    let is_supported = |url: &Uri| {
        url.scheme_str().is_some_and(|scheme| ["http", "https", "socks5", "socks5h"].contains(&&*scheme.to_lowercase()))
    };
    url.parse().ok().filter(is_supported).ok_or("proxy-url is not an http://, https:// or socks5:// URL".into())
}

fn certificate_authority(cluster: Field<'_>) -> Result<Option<Vec<u8>>, String> {
    let inline = cluster.get("certificate-authority-data").text()?;
    let path = cluster.get("certificate-authority").path()?;
    key_material::read_field("certificate-authority", inline.as_deref(), path.as_deref())
}

fn auth_info(user: Field<'_>, cluster: Field<'_>) -> Result<AuthInfo, String> {
    let secret = |name| user.get(name).text().map(|text| text.map(Into::into));
    Ok(AuthInfo {
        client_certificate: user.get("client-certificate").path()?,
        client_certificate_data: user.get("client-certificate-data").text()?,
        client_key: user.get("client-key").path()?,
        client_key_data: secret("client-key-data")?,
        token: secret("token")?,
        token_file: user.get("tokenFile").path()?,
        username: user.get("username").text()?,
        password: secret("password")?,
        impersonate: user.get("as").text()?,
        impersonate_uid: user.get("as-uid").text()?,
        impersonate_groups: Some(user.get("as-groups").texts()?).filter(|groups| !groups.is_empty()),
        impersonate_user_extra: Some(user.get("as-user-extra").entries(Field::texts)?)
            .filter(|extra: &HashMap<_, _>| !extra.is_empty()),
        auth_provider: user.get("auth-provider").mapping()?.map(auth_provider).transpose()?,
        exec: user.get("exec").mapping()?.map(|exec| exec_config(exec, cluster)).transpose()?,
        ..AuthInfo::default()
    })
}

fn auth_provider(provider: Field<'_>) -> Result<AuthProviderConfig, String> {
    Ok(AuthProviderConfig {
        name: provider.get("name").text_or_empty()?,
        config: provider.get("config").entries(Field::text_or_empty)?,
        ..AuthProviderConfig::default()
    })
}

fn exec_config(exec: Field<'_>, cluster: Field<'_>) -> Result<ExecConfig, String> {
    let command = exec.get("command");
    let variable = |entry: Field<'_>| -> Result<HashMap<_, _>, String> {
        ["name", "value"].into_iter().map(|key| Ok((key.into(), entry.get(key).text_or_empty()?))).collect()
    };
    let interactive_mode = match exec.get("interactiveMode").text()?.as_deref() {
        None | Some("IfAvailable") => ExecInteractiveMode::IfAvailable,
        Some("Never") => ExecInteractiveMode::Never,
        Some("Always") => ExecInteractiveMode::Always,
        Some(_) => return Err("interactiveMode must be Never, IfAvailable or Always".into()),
    };
    let provide_cluster_info = exec.get("provideClusterInfo").flag()?;
    Ok(ExecConfig {
        api_version: exec.get("apiVersion").text()?,
        // A bare name is looked up in PATH.
        command: if command.text_or_empty()?.contains('/') { command.path()? } else { command.text()? },
        args: Some(exec.get("args").texts()?),
        env: Some(exec.get("env").items()?.into_iter().map(variable).collect::<Result<_, _>>()?),
        install_hint: exec.get("installHint").text()?,
        interactive_mode: Some(interactive_mode),
        provide_cluster_info,
        cluster: if provide_cluster_info { Some(cluster_info(cluster)?) } else { None },
        ..ExecConfig::default()
    })
}

/// What a plugin is told about the cluster under `provideClusterInfo`.
fn cluster_info(cluster: Field<'_>) -> Result<ExecAuthCluster, String> {
    let extensions = cluster.get("extensions").items()?;
    let extension = extensions.iter().find(|entry| entry.get("name").value() == "client.authentication.k8s.io/exec");
    Ok(ExecAuthCluster {
        server: cluster.get("server").text()?,
        tls_server_name: cluster.get("tls-server-name").text()?,
        insecure_skip_tls_verify: cluster.get("insecure-skip-tls-verify").flag()?.then_some(true),
        certificate_authority_data: certificate_authority(cluster)?,
        proxy_url: cluster.get("proxy-url").text()?,
        config: extension.map(|entry| entry.get("extension").value().clone()),
    })
}
