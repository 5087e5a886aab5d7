//! How the API server on a gateway's host makes its calls, as far as the gateway's health checks need to know.

use crate::proxy_env::ProxyEnv;

/// The settings of an API server that decide whether its calls come to the gateway beside it.
#[derive(Clone, Default, PartialEq)]
pub struct ApiServerDialling {
    /// The user that it runs as.
    pub uid: u32,
    /// Whether it dials a Service's endpoints, and not its ClusterIP (`--enable-aggregator-routing`).
    pub dials_endpoints: bool,
    /// Whether it runs in a pod, and so has a `resolv.conf` of its own.
    pub is_in_pod: bool,
    /// How it sends the calls that are configured by a Service reference.
    pub services: Egress,
    /// How it sends the calls that are configured by a URL.
    pub urls: Egress,
    /// Its `HTTPS_PROXY` and `NO_PROXY`.
    pub proxy_env: Option<ProxyEnv>,
}

/// Where an API server's egress configuration sends one kind of call.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Egress {
    /// The API server dials the destination itself.
    #[default]
    Direct,
    /// To this gateway's egress socket or egress listener.
    Gateway,
    /// To the Unix socket with this path, which does not exist.
    MissingSocket(String),
    /// To a proxy that is not known to be this gateway.
    Other,
}
