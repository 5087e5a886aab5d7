//! The addresses at which the installer can call a cluster's API.

use std::net::{IpAddr, SocketAddr};

use hookway_cluster::api::{self, ApiError, Connection};
use hookway_cluster::well_known::SERVICE_NAME_LABEL;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::ListParams;
use kube::config::AuthInfo;
use kube::{Client, Config};
use serde_json::Value;
use tokio::time::timeout;

use crate::objects::{self, SHORT_TIMEOUT};

/// Every known endpoint of one cluster's API.
///
/// The installer needs more than one because a webhook that blocks writes on one API server may be reachable from
/// another, on whose host Hookway already runs.
pub(crate) struct ApiEndpoints {
    /// The server that the administrator's kubeconfig names.
    pub(crate) primary: ApiEndpoint,
    /// The individual API servers, each by its IP address.
    pub(crate) fallbacks: Vec<ApiEndpoint>,
    /// The ClusterIP of the Service `default/kubernetes`.
    pub(crate) cluster_ip: Option<IpAddr>,
    /// The addresses that the API servers advertise.
    pub(crate) addresses: Vec<SocketAddr>,
}

/// One API server, or the load balancer in front of them, with a client that has the administrator's credentials.
pub(crate) struct ApiEndpoint {
    pub(crate) client: Client,
    pub(crate) config: Config,
    /// What clients with other credentials are made from.
    connection: Connection,
}

impl ApiEndpoints {
    /// Finds the API servers in the EndpointSlices of the Service `default/kubernetes`.
    pub(crate) async fn discover(admin: &Connection) -> Result<Self, ApiError> {
        let services = objects::api::<Service>(&admin.client, Some("default"));
        let service = api::call("get", "services", services.get_opt("kubernetes")).await?;
        let cluster_ip = service.and_then(|service| service.data["spec"]["clusterIP"].as_str()?.parse().ok());

        let slices = objects::api::<EndpointSlice>(&admin.client, Some("default"));
        let params = ListParams::default().labels(&format!("{SERVICE_NAME_LABEL}=kubernetes"));
        let slices = api::call("list", "endpointslices.discovery.k8s.io", slices.list(&params)).await?;
        let addresses: Vec<_> = slices.iter().flat_map(|slice| endpoint_addresses(&slice.data)).collect();

        let primary = ApiEndpoint::new(admin.clone());
        let fallbacks = addresses.iter().filter_map(|address| ApiEndpoint::at(*address, admin));
        let fallbacks = fallbacks.filter(|fallback| fallback.url() != primary.url()).take(MAX_FALLBACKS).collect();
        Ok(Self { primary, fallbacks, cluster_ip, addresses })
    }
}

impl ApiEndpoint {
    /// The URL of the endpoint, in the form that a kubeconfig has it.
    pub(crate) fn url(&self) -> String {
        self.config.cluster_url.to_string().trim_end_matches('/').into()
    }

    /// Whether `token` may list Services, which is the first thing that Hookway does. Returns `None` if the API server
    /// gave no clear answer.
    pub(crate) async fn accepts_token(&self, token: &str) -> Option<bool> {
        let services = objects::api::<Service>(&self.client_with_token(token).ok()?, None);
        let reply = timeout(SHORT_TIMEOUT, services.list(&ListParams::default().limit(1))).await.ok()?;
        is_authorized(reply)
    }

    /// A client for this endpoint that has `token` in place of the administrator's credentials.
    pub(crate) fn client_with_token(&self, token: &str) -> anyhow::Result<Client> {
        let mut config = self.config.clone();
        config.auth_info = AuthInfo { token: Some(token.into()), ..AuthInfo::default() };
        Ok(self.connection.with_config(config)?.client)
    }

    fn at(address: SocketAddr, admin: &Connection) -> Option<Self> {
        let mut config = admin.config.clone();
        config.cluster_url = format!("https://{address}").parse().ok()?;
        config.tls_server_name = Some(SERVER_NAME.into());
        admin.with_config(config).ok().map(Self::new)
    }

    fn new(connection: Connection) -> Self {
        Self { client: connection.client.clone(), config: connection.config.clone(), connection }
    }
}

/// The first address of each endpoint in an EndpointSlice, with the slice's first port.
fn endpoint_addresses(slice: &Value) -> Vec<SocketAddr> {
    let items = |key: &str| slice[key].as_array().into_iter().flatten();
    let Some(port) = items("ports").find_map(|port| u16::try_from(port["port"].as_u64()?).ok()) else {
        return Vec::new();
    };
    let ips = items("endpoints").filter_map(|endpoint| endpoint["addresses"][0].as_str()?.parse().ok());
    ips.map(|ip| SocketAddr::new(ip, port)).collect()
}

fn is_authorized<T>(reply: kube::Result<T>) -> Option<bool> {
    match reply {
        Ok(_) => Some(true),
        Err(kube::Error::Api(status)) if matches!(status.code, 401 | 403) => Some(false),
        Err(_) => None,
    }
}

/// The name against which an individual API server is verified. Its certificate need not have its own address, and
/// that of Kubernetes the Hard Way lacks the ClusterIP too.
const SERVER_NAME: &str = "kubernetes.default.svc";
const MAX_FALLBACKS: usize = 16;

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_refusal_counts_against_a_token() {
        let status = |code: u16| serde_json::from_value(json!({"code": code})).unwrap();
        let verdicts = [401, 403, 429, 500].map(|code| is_authorized::<()>(Err(kube::Error::Api(status(code)))));
        assert_eq!(verdicts, [Some(false), Some(false), None, None]);
    }

    #[test]
    fn an_api_server_is_found_at_its_first_address_and_the_slices_port() {
        let endpoints = json!([{"addresses": ["10.0.0.10", "10.0.0.99"]}, {"addresses": []}, {"addresses": ["::1"]}]);
        let slice = json!({"ports": [{"name": "none"}, {"port": 6443}], "endpoints": endpoints});
        assert_eq!(endpoint_addresses(&slice), ["10.0.0.10:6443".parse().unwrap(), "[::1]:6443".parse().unwrap()]);
        assert_eq!(endpoint_addresses(&json!({"ports": null, "endpoints": endpoints})), []);
    }
}
