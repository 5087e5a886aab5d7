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

use super::dedicated::DedicatedPools;
use super::registry::TunnelRegistry;
use crate::io::data_path::ThreadBalancer;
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
    /// Spreads the tunnels over the data path.
    pub(crate) tunnel_threads: ThreadBalancer,
    /// Spreads the connections that do not run on a tunnel's thread.
    pub(crate) connection_threads: ThreadBalancer,
    /// How long a half-closed connection may be idle.
    pub(crate) half_close_timeout: Duration,
    /// The runtime for work that must not delay proxied connections.
    pub(crate) background: Handle,
    pub(crate) shutdown: Shutdown,
}

/// What every handshake and session of one listener shares.
pub(super) struct ServerState {
    pub(super) context: ServerContext,
    pub(super) certs: Certs,
    pub(super) dedicated: Arc<DedicatedPools>,
    warnings: LogThrottle,
}

impl ServerState {
    pub(super) fn new(context: ServerContext, certs: Certs) -> Arc<Self> {
        let dedicated = DedicatedPools::new(
            context.connection_threads.clone(),
            context.half_close_timeout,
            context.shutdown.clone(),
        );
        Arc::new(Self { context, certs, dedicated, warnings: LogThrottle::once_in(Duration::from_secs(10)) })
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
