//! The agent: it dials every gateway, and makes the connections that they ask for.

mod connector;
mod credentials;
mod dialer;
mod discovery;
mod session;
mod state;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hookway_base::{Check, Health, Shutdown, lock, supervisor};
use hookway_certs::{Validity, rfc3339};
use hookway_cluster::api::Connection;
use hookway_cluster::status::{AgentStatus, GatewayConnection};
use metrics::{Counter, counter, gauge};
use tokio::runtime::Handle;
use tokio::sync::watch;

use self::credentials::Credentials;
pub use self::credentials::Proof;
pub use self::state::introduce_gateways;
use crate::io::access_log::ConnectionMetrics;
use crate::io::deny_list::DenyList;
use crate::io::dial::Mark;
use crate::io::limiter::FairLimiter;
use crate::io::stream::TunnelBudget;

pub struct AgentOptions {
    /// For finding gateways and their roots. `None` if `servers` and `ca_file` are all there is.
    pub api: Option<Connection>,
    pub namespace: String,
    /// Each `host:port`. If there are any, the API is not asked for more.
    pub servers: Vec<String>,
    pub ca_file: Option<PathBuf>,
    pub proof: Proof,
    /// A check on the proof, which alone decides.
    pub node_name: Option<String>,
    pub state_dir: PathBuf,
    /// The one port that may be dialled on loopback.
    pub kubelet_port: u16,
    pub streams: u32,
    pub guard: DenyList,
    pub mark: Mark,
    pub half_close_timeout: Duration,
    pub budget: Arc<TunnelBudget>,
    pub shutdown: Shutdown,
}

pub struct Agent {
    options: AgentOptions,
    credentials: Credentials,
    /// The runtime that carries tunnels and connections.
    data_path: Handle,
    connections: Arc<FairLimiter>,
    gateways: Mutex<BTreeMap<String, Standing>>,
    is_connected: watch::Sender<bool>,
    check: Check,
    totals: ConnectionMetrics,
    connected: Counter,
    failed: Counter,
}

/// How things stand with one gateway.
#[derive(Default)]
struct Standing {
    tunnels: usize,
    problem: Option<String>,
}

impl Agent {
    /// Starts an agent that does everything on the current runtime. An error is a fault in the agent's own files.
    pub async fn start(options: AgentOptions, health: &Health) -> Result<Arc<Self>, String> {
        Self::start_on(options, health, Handle::current()).await
    }

    /// The same, but the agent carries its tunnels and connections on `data_path`.
    pub async fn start_on(options: AgentOptions, health: &Health, data_path: Handle) -> Result<Arc<Self>, String> {
        let credentials = Credentials::open(&options).await?;
        let check = health.check("tunnel", "a gateway to connect to");
        let totals = ConnectionMetrics::named("hookway_agent_open_connections", "hookway_agent_bytes_total");
        let [connected, failed] =
            ["connected", "failed"].map(|result| counter!("hookway_agent_connections_total", "result" => result));
        let agent = Arc::new(Self {
            options,
            credentials,
            data_path,
            connections: FairLimiter::for_connections(MAX_CONNECTIONS),
            gateways: Mutex::default(),
            is_connected: watch::Sender::default(),
            check,
            totals,
            connected,
            failed,
        });
        // So that its gauges exist before it has found a gateway.
        agent.update(|_| {});
        supervisor::spawn("the discovery of gateways", discovery::run(agent.clone()));
        Ok(agent)
    }

    /// Returns the agent's part of `/status`.
    pub fn agent_status(&self) -> AgentStatus {
        let pair = self.credentials.pair();
        let gateway = |(address, standing): (&String, &Standing)| GatewayConnection {
            address: address.clone(),
            connected: standing.tunnels > 0,
            problem: standing.problem.clone(),
        };
        AgentStatus {
            node: pair.as_ref().and_then(|pair| pair.subject.agent()).map(|(_, node)| node.into()),
            certificate_expires: pair.as_ref().map(|pair| rfc3339(pair.validity.not_after)),
            trusts: self.credentials.trust().fingerprints().into_iter().collect(),
            at_limit: self.connections.status(),
            gateways: lock(&self.gateways).iter().map(gateway).collect(),
        }
    }

    /// Completes once some gateway is using a tunnel to this agent.
    pub async fn has_tunnel(&self) {
        let _ = self.is_connected.subscribe().wait_for(|is_connected| *is_connected).await;
    }

    /// That of its own certificate, once it has one.
    pub fn validity(&self) -> Option<Validity> {
        self.credentials.pair().map(|pair| pair.validity)
    }

    /// Edits what is known of the gateways. The agent is ready while it has a tunnel to any.
    fn update(&self, edit: impl FnOnce(&mut BTreeMap<String, Standing>)) {
        let mut gateways = lock(&self.gateways);
        edit(&mut gateways);
        let connected = gateways.values().filter(|standing| standing.tunnels > 0).count();
        gauge!("hookway_agent_gateways").set(connected as f64);
        gauge!("hookway_agent_known_gateways").set(gateways.len() as f64);
        let describe =
            |(address, standing): (&String, &Standing)| Some(format!("{address}: {}", standing.problem.as_ref()?));
        let problems: Vec<_> = gateways.iter().filter_map(describe).collect();
        self.is_connected.send_replace(connected > 0);
        if connected > 0 {
            self.check.pass();
        } else if !problems.is_empty() && !self.options.shutdown.is_stopping() {
            self.check.fail(format!("no gateway is connected ({})", problems.join("; ")));
        }
    }
}

/// Enough for the most gateways that an agent dials, each with a full tunnel.
const MAX_CONNECTIONS: usize = discovery::MAX_GATEWAYS * crate::MAX_STREAMS as usize;
