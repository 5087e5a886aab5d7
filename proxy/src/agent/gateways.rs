//! Tracks which gateways an agent is connected to, for its readiness, its metrics, its log and `/status`.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Mutex;

use hookway_base::{Check, Health, Shutdown, lock};
use hookway_cluster::status::GatewayConnection;
use metrics::gauge;
use tokio::sync::watch;
use tracing::{info, warn};

/// The most gateways that an agent takes from their Leases, and whose roots it keeps.
pub(super) const MAX_GATEWAYS: usize = 64;

/// The status of the agent's connection to each gateway that it knows of.
pub(super) struct GatewayTable {
    by_address: Mutex<BTreeMap<String, ConnectionStatus>>,
    is_connected: watch::Sender<bool>,
    /// The readiness check, which passes while any gateway is connected.
    check: Check,
    shutdown: Shutdown,
}

#[derive(Default)]
struct ConnectionStatus {
    /// How many tunnels the gateway is using. There are two while one replaces the other.
    tunnels: usize,
    /// Why the latest tunnel ended, or why the latest try to enrol or connect failed.
    problem: Option<String>,
}

impl GatewayTable {
    pub(super) fn new(health: &Health, shutdown: Shutdown) -> Self {
        let check = health.check("tunnel", "a gateway to connect to");
        let table = Self { by_address: Mutex::default(), is_connected: watch::Sender::default(), check, shutdown };
        // The gauges must exist before any gateway has been found.
        table.publish(&BTreeMap::new());
        table
    }

    /// Records that the gateway at `address` has started to use a tunnel.
    pub(super) fn add_tunnel(&self, address: &str) {
        let mut gateways = lock(&self.by_address);
        let gateway = gateways.entry(address.into()).or_default();
        gateway.tunnels += 1;
        if gateway.tunnels == 1 {
            info!(gateway = address, "connected");
        }
        self.publish(&gateways);
    }

    /// Records that the gateway at `address` has stopped using a tunnel, and why.
    pub(super) fn remove_tunnel(&self, address: &str, reason: &impl Display) {
        let mut gateways = lock(&self.by_address);
        let gateway = gateways.entry(address.into()).or_default();
        gateway.tunnels = gateway.tunnels.saturating_sub(1);
        if gateway.tunnels == 0 {
            info!(gateway = address, "disconnected: {reason}");
            gateway.problem = Some(reason.to_string());
        }
        self.publish(&gateways);
    }

    /// Records how the latest try to enrol or connect at `address` failed, or with `None` that nothing is wrong.
    pub(super) fn set_problem(&self, address: &str, problem: Option<String>) {
        let mut gateways = lock(&self.by_address);
        let is_ready = gateways.values().any(ConnectionStatus::is_connected);
        let gateway = gateways.entry(address.into()).or_default();
        // While no gateway is connected, the readiness check reports the problem instead.
        let is_worth_logging = is_ready && gateway.problem != problem;
        if is_worth_logging && let Some(problem) = &problem {
            warn!("the gateway {address}: {problem}");
        }
        gateway.problem = problem;
        self.publish(&gateways);
    }

    /// Forgets a gateway that is no longer dialled.
    pub(super) fn remove(&self, address: &str) {
        let mut gateways = lock(&self.by_address);
        gateways.remove(address);
        self.publish(&gateways);
    }

    /// Fails the readiness check, because no gateway is known and `error` keeps the agent from finding one.
    pub(super) fn report_discovery_error(&self, error: &impl Display) {
        self.check.fail(format!("cannot find a gateway: {error}"));
    }

    /// Completes once any gateway is connected.
    pub(super) async fn wait_until_connected(&self) {
        let _ = self.is_connected.subscribe().wait_for(|is_connected| *is_connected).await;
    }

    /// Returns one entry of `/status` for each gateway, in the order of their addresses.
    pub(super) fn status(&self) -> Vec<GatewayConnection> {
        let entry = |(address, gateway): (&String, &ConnectionStatus)| GatewayConnection {
            address: address.clone(),
            connected: gateway.is_connected(),
            problem: gateway.problem.clone(),
        };
        lock(&self.by_address).iter().map(entry).collect()
    }

    /// Brings the gauges and the readiness check up to date with `gateways`.
    fn publish(&self, gateways: &BTreeMap<String, ConnectionStatus>) {
        let connected = gateways.values().filter(|gateway| gateway.is_connected()).count();
        gauge!("hookway_agent_gateways").set(connected as f64);
        gauge!("hookway_agent_known_gateways").set(gateways.len() as f64);
        self.is_connected.send_replace(connected > 0);
        if connected > 0 {
            self.check.pass();
            return;
        }
        let problems: Vec<_> = gateways
            .iter()
            .filter_map(|(address, gateway)| gateway.problem.as_ref().map(|problem| format!("{address}: {problem}")))
            .collect();
        if !problems.is_empty() && !self.shutdown.is_stopping() {
            self.check.fail(format!("no gateway is connected ({})", problems.join("; ")));
        }
    }
}

impl ConnectionStatus {
    fn is_connected(&self) -> bool {
        self.tunnels > 0
    }
}
