//! The agent, which runs on a worker. It keeps a tunnel open to every gateway, and dials the pods and kubelets that the
//! gateways ask for.
//!
//! `discovery` finds the gateways, and starts a `connector` for each. A connector uses `dialer` to enrol and to open a
//! tunnel by some `route`, and opens another when that one ends. A `session` serves one tunnel. It passes each CONNECT
//! request to `forward`, and each request for a further connection to `dedicated`. `credentials` holds the agent's
//! certificate and roots, which `state` keeps on disk. `shield` keeps other pods away from the endpoints that the
//! gateways name.

mod connector;
mod context;
mod credentials;
mod dedicated;
mod dialer;
mod discovery;
mod error;
mod forward;
mod gateways;
mod options;
mod route;
mod session;
mod shield;
mod state;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use hookway_base::{Health, supervisor};
use hookway_certs::{Validity, rfc3339};
use hookway_cluster::status::AgentStatus;
use tokio::runtime::Handle;

use self::context::AgentContext;
pub use self::options::{AgentOptions, Proof};
pub use self::state::introduce_gateways;
use crate::io::data_path::DataPath;

/// A running agent. It is ready while at least one gateway is using a tunnel to it.
pub struct Agent {
    context: Arc<AgentContext>,
}

impl Agent {
    /// Starts an agent that does everything on the current runtime.
    ///
    /// It fails only if the agent's own files are unusable. Gateways that cannot be reached show in `health`.
    pub async fn start(options: AgentOptions, health: &Health) -> Result<Arc<Self>, String> {
        Self::start_on(options, health, &DataPath::new(Handle::current(), [])).await
    }

    /// Starts an agent that serves its tunnels and connections on `data_path`, and does everything else on the current
    /// runtime. It fails only if the agent's own files are unusable.
    pub async fn start_on(options: AgentOptions, health: &Health, data_path: &DataPath) -> Result<Arc<Self>, String> {
        let context = Arc::new(AgentContext::new(options, health, data_path).await?);
        supervisor::spawn("the discovery of gateways", discovery::run(context.clone()));
        let shielding = context.clone();
        supervisor::spawn_forever("the shield", async move { shielding.shield.run(shielding.options.mark).await });
        Ok(Arc::new(Self { context }))
    }

    /// Returns the agent's part of `/status`.
    pub fn agent_status(&self) -> AgentStatus {
        let credentials = &self.context.credentials;
        let identity = credentials.identity();
        AgentStatus {
            node: identity.as_ref().and_then(credentials::node_of).map(Into::into),
            certificate_expires: identity.as_ref().map(|identity| rfc3339(identity.validity.not_after)),
            trusts: credentials.trust_bundle().fingerprints().into_iter().collect(),
            at_limit: self.context.connection_limiter.status(),
            gateways: self.context.gateways.status(),
        }
    }

    /// Completes once some gateway is using a tunnel to this agent.
    pub async fn has_tunnel(&self) {
        self.context.gateways.wait_until_connected().await;
    }

    /// Returns the validity period of the agent's own certificate, or `None` if it has none yet.
    pub fn validity(&self) -> Option<Validity> {
        self.context.credentials.identity().map(|identity| identity.validity)
    }
}
