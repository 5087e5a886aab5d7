//! The settings of a gateway.

use std::sync::Arc;
use std::time::Duration;

use hookway_base::Shutdown;
use hookway_cluster::{Cluster, ClusterDomain};

use crate::io::deny_list::DenyList;
use crate::io::dial::Mark;
use crate::io::stream::TunnelBudget;

/// What a [`Gateway`](super::Gateway) is started with.
pub struct GatewayOptions {
    /// The Services, endpoints and Nodes in which destinations are looked up.
    pub cluster: Cluster,
    /// The client for looking up pods and writing Events. It is `None` when there is no API server.
    pub client: Option<kube::Client>,
    pub domain: ClusterDomain,
    /// The addresses that are never dialled.
    pub guard: DenyList,
    /// The paths that may be used.
    pub route: RouteMode,
    /// The memory for data that has arrived in a tunnel and that its client is not reading.
    pub budget: Arc<TunnelBudget>,
    /// The packet mark on direct dials.
    pub mark: Mark,
    /// How long a half-closed connection may be idle before it is reset.
    pub half_close_timeout: Duration,
    pub shutdown: Shutdown,
}

/// The paths by which a gateway may reach an endpoint.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RouteMode {
    /// Try the agent on the endpoint's node, then another agent, and then a direct dial.
    Auto,
    /// Use only agents.
    Tunnel,
    /// Use only direct dials.
    Direct,
}
