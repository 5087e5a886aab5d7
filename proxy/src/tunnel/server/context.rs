//! The state that the parts of the tunnel server share.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hookway_base::Shutdown;
use hookway_base::limits::LogThrottle;
use hookway_certs::Certs;
use hookway_cluster::{Cluster, ClusterDomain};
use tokio::runtime::Handle;
use tracing::warn;

use super::registry::TunnelRegistry;
use crate::io::stream::TunnelBudget;

/// What the tunnel server needs from its gateway.
pub(crate) struct ServerContext {
    /// Where the server puts the tunnels that take new connections.
    pub(crate) tunnels: Arc<TunnelRegistry>,
    pub(crate) cluster: Cluster,
    /// The API client. It is `None` when there is no API server.
    pub(crate) client: Option<kube::Client>,
    /// The cluster domain, which is also the trust domain of the agents' SPIFFE IDs.
    pub(crate) domain: ClusterDomain,
    pub(crate) budget: Arc<TunnelBudget>,
    /// Whether agents are the gateway's only path, so that it is not ready without one.
    pub(crate) requires_agent: bool,
    /// The most connections that the listener has open.
    pub(crate) max_connections: usize,
    /// The runtime on which tunnels run.
    pub(crate) data_path: Handle,
    /// The runtime for work that must not delay proxied connections.
    pub(crate) background: Handle,
    pub(crate) shutdown: Shutdown,
}

/// What every handshake and session of one listener shares.
pub(super) struct ServerState {
    pub(super) context: ServerContext,
    pub(super) certs: Certs,
    warnings: LogThrottle,
}

impl ServerState {
    pub(super) fn new(context: ServerContext, certs: Certs) -> Arc<Self> {
        Arc::new(Self { context, certs, warnings: LogThrottle::once_in(Duration::from_secs(10)) })
    }

    pub(super) fn trust_domain(&self) -> &str {
        self.context.domain.as_str()
    }

    /// Logs a warning about `peer`, unless the same one has recently been logged for its IP address.
    pub(super) fn warn_throttled(&self, peer: SocketAddr, message: &str) {
        if self.warnings.allows(&format!("{} {message}", peer.ip())) {
            warn!(%peer, "{message}");
        }
    }
}
