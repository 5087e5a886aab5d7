//! The state that all of an agent's tasks share.

use std::sync::Arc;

use hookway_base::Health;
use metrics::{Counter, counter};
use tokio::runtime::Handle;

use super::credentials::AgentCredentials;
use super::gateways::{GatewayTable, MAX_GATEWAYS};
use super::options::AgentOptions;
use super::shield::Shield;
use crate::io::access_log::ConnectionMetrics;
use crate::io::data_path::{DataPath, ThreadBalancer};
use crate::io::limiter::FairLimiter;
use crate::tunnel::MAX_STREAMS;

/// An agent's settings, credentials, limits and metrics.
pub(super) struct AgentContext {
    pub(super) options: AgentOptions,
    pub(super) credentials: AgentCredentials,
    pub(super) gateways: GatewayTable,
    pub(super) shield: Shield,
    /// Spreads the tunnels over the data path. The connections in a tunnel run on its thread.
    pub(super) tunnel_threads: ThreadBalancer,
    pub(super) dedicated_threads: ThreadBalancer,
    /// The runtime for work that must not delay proxied connections, such as TLS handshakes.
    pub(super) background: Handle,
    /// Limits the proxied connections of all tunnels together, and keeps any one address from using them all.
    pub(super) connection_limiter: Arc<FairLimiter>,
    pub(super) connection_metrics: ConnectionMetrics,
    pub(super) successful_dials: Counter,
    pub(super) failed_dials: Counter,
}

impl AgentContext {
    /// Loads the credentials, and registers the agent's readiness check and metrics.
    pub(super) async fn new(options: AgentOptions, health: &Health, data_path: &DataPath) -> Result<Self, String> {
        Ok(Self {
            credentials: AgentCredentials::load(&options).await?,
            gateways: GatewayTable::new(health, options.shutdown.clone()),
            shield: Shield::default(),
            options,
            tunnel_threads: data_path.balancer(),
            dedicated_threads: data_path.balancer(),
            background: Handle::current(),
            connection_limiter: FairLimiter::for_connections(MAX_CONNECTIONS),
            connection_metrics: ConnectionMetrics::named("hookway_agent_open_connections", "hookway_agent_bytes_total"),
            successful_dials: counter!("hookway_agent_connections_total", "result" => "connected"),
            failed_dials: counter!("hookway_agent_connections_total", "result" => "failed"),
        })
    }
}

/// The most proxied connections. It is enough for a full tunnel to every gateway that an agent can dial.
const MAX_CONNECTIONS: usize = MAX_GATEWAYS * MAX_STREAMS as usize;
