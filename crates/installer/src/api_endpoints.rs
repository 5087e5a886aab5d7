//! The ways to a cluster's API, and kubeconfigs for them.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use hookway_certs::Trust;
use hookway_cluster::SERVICE_LABEL;
use hookway_cluster::api::{self, ApiError, Connection};
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::ListParams;
use kube::{Api, Client, Config};
use secrecy::ExposeSecret;
use serde_json::{Value, json};

use crate::host::KUBECONFIG;
use crate::machine::Machine;

/// One API server, or the balancer in front of them, with the administrator's credentials.
#[derive(Clone)]
pub(crate) struct ApiEndpoint {
    pub(crate) client: Client,
    config: Config,
}

/// The kubeconfig's own server, and then each API server by its address.
///
/// A webhook that one API server cannot reach may be reachable from another, beside which Hookway already runs.
pub(crate) struct ApiEndpoints {
    pub(crate) own: ApiEndpoint,
    pub(crate) others: Vec<ApiEndpoint>,
    /// Of the Service `default/kubernetes`.
    pub(crate) cluster_ip: Option<IpAddr>,
    pub(crate) addresses: Vec<SocketAddr>,
}

impl ApiEndpoints {
    pub(crate) async fn find(admin: &Connection) -> Result<Self, ApiError> {
        let (services, slices) = (
            Api::<Service>::namespaced(admin.client.clone(), "default"),
            Api::<EndpointSlice>::namespaced(admin.client.clone(), "default"),
        );
        let service = api::call("get", "services", services.get_opt("kubernetes")).await?;
        let params = ListParams::default().labels(&format!("{SERVICE_LABEL}=kubernetes"));
        let slices = api::call("list", "endpointslices.discovery.k8s.io", slices.list(&params)).await?;
        let cluster_ip = service.and_then(|service| service.spec?.cluster_ip?.parse::<IpAddr>().ok());
        let addresses = Vec::from_iter(slices.iter().flat_map(|slice| {
            let port = slice.ports.iter().flatten().find_map(|port| u16::try_from(port.port?).ok());
            slice
                .endpoints
                .iter()
                .filter_map(move |endpoint| Some(SocketAddr::new(endpoint.addresses.first()?.parse().ok()?, port?)))
        }));
        let endpoint = |address: &SocketAddr| {
            let mut config = admin.config.clone();
            // Every API server's certificate has this address, whatever else it has.
            (config.cluster_url, config.tls_server_name) =
                (format!("https://{address}").parse().ok()?, Some(cluster_ip?.to_string()));
            Some(ApiEndpoint { client: config.clone().try_into().ok()?, config })
        };
        let own = ApiEndpoint { client: admin.client.clone(), config: admin.config.clone() };
        Ok(Self {
            own,
            others: addresses.iter().filter_map(endpoint).take(MAX_ENDPOINTS).collect(),
            cluster_ip,
            addresses,
        })
    }
}

impl ApiEndpoint {
    /// A kubeconfig that needs no other file.
    pub(crate) fn kubeconfig(&self, user: Value) -> String {
        let roots =
            self.config.root_cert.iter().flatten().map(|der| pem::encode(&pem::Pem::new("CERTIFICATE", der.clone())));
        let roots = Some(String::from_iter(roots)).filter(|roots| !roots.is_empty());
        let mut cluster = json!({
            "server": self.server(),
            "certificate-authority-data": roots.map(|roots| BASE64_STANDARD.encode(roots)),
            "tls-server-name": self.config.tls_server_name,
            "insecure-skip-tls-verify": self.config.accept_invalid_certs.then_some(true),
        });
        cluster.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "hookway",
            "contexts": [{"name": "hookway", "context": {"cluster": "cluster", "user": "hookway"}}],
            "clusters": [{"name": "cluster", "cluster": cluster}],
            "users": [{"name": "hookway", "user": user}],
        });
        format!("{kubeconfig:#}\n")
    }

    /// Root's current context may be another cluster's, and there an install or an uninstall would do great harm.
    pub(crate) fn check_is_cluster_of(&self, machine: &Machine) -> Result<()> {
        let keys = |kubeconfig: &str| {
            let kubeconfig: Value = serde_json::from_str(kubeconfig).ok()?;
            let roots = kubeconfig["clusters"][0]["cluster"]["certificate-authority-data"].as_str()?;
            Some(Trust::from_pem(&BASE64_STANDARD.decode(roots).ok()?).ok()?.fingerprints())
        };
        let both = machine.read(KUBECONFIG).as_deref().and_then(keys).zip(keys(&self.kubeconfig(Value::Null)));
        ensure!(
            both.is_none_or(|(installed, given)| !installed.is_disjoint(&given)),
            "{} has another CA than the cluster that this host was installed for; give that one's --kubeconfig, or to change \
             clusters, delete {KUBECONFIG}",
            self.server()
        );
        Ok(())
    }

    /// Whether `token` may read what Hookway needs first. `None` if the API server did not say.
    pub(crate) async fn accepts_token(&self, token: &str) -> Option<bool> {
        let mut config = self.config.clone();
        config.auth_info = kube::config::AuthInfo { token: Some(token.into()), ..Default::default() };
        let services = Api::<Service>::all(Client::try_from(config).ok()?);
        verdict(tokio::time::timeout(SHORT_TIMEOUT, services.list(&ListParams::default().limit(1))).await.ok()?)
    }

    pub(crate) fn server(&self) -> String {
        self.config.cluster_url.to_string().trim_end_matches('/').into()
    }
}

/// The administrator's own credentials, as a kubeconfig's `user`.
pub(crate) fn credentials_of(admin: &Connection) -> Result<Value> {
    let user = &admin.config.auth_info;
    let by_certificate = admin.client_certificate().map(|(certificate, key)| {
        json!({"client-certificate-data": BASE64_STANDARD.encode(certificate), "client-key-data": BASE64_STANDARD.encode(key)})
    });
    let token = user
        .token
        .as_ref()
        .map(|token| token.expose_secret().to_owned())
        .or_else(|| std::fs::read_to_string(user.token_file.as_ref()?).ok());
    by_certificate.or(token.map(|token| json!({"token": token.trim()}))).context(
        "Hookway must borrow the administrator's credentials until writes work, and cannot run a credential plugin; \
         give a --kubeconfig that holds a certificate or a token",
    )
}

/// A call that does not wait out the timeout of a webhook that cannot be reached.
pub(crate) async fn call_with_short_timeout<T>(
    verb: &'static str,
    resource: &str,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, ApiError> {
    api::call_within(SHORT_TIMEOUT, verb, resource, request).await
}

fn verdict<T>(reply: kube::Result<T>) -> Option<bool> {
    match reply {
        Ok(_) => Some(true),
        Err(kube::Error::Api(status)) if matches!(status.code, 401 | 403) => Some(false),
        Err(_) => None,
    }
}

const SHORT_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_ENDPOINTS: usize = 16;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_refusal_counts_against_a_token() {
        let status = |code: u16| serde_json::from_value(json!({"code": code})).unwrap();
        let verdicts = [401, 403, 429, 500].map(|code| verdict::<()>(Err(kube::Error::Api(status(code)))));
        assert_eq!(verdicts, [Some(false), Some(false), None, None]);
    }
}
