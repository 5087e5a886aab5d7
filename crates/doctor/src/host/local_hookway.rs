//! Finding out whether Hookway is installed on this machine, and whether it runs.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use hookway_base::net::http;
use hookway_cluster::status::Status;
use hookway_cluster::well_known::AGENT_ADMIN_PORT;
use tokio::net::TcpStream;
use tokio::process::Command;
use tokio::time::timeout;

/// The state of Hookway's processes on this machine, apart from what a running gateway says in `/status`.
#[derive(Default)]
pub(crate) struct LocalHookway {
    /// The state of `hookway.service`.
    pub(crate) host_unit: UnitState,
    /// The state of `hookway-agent.service`.
    pub(crate) agent_unit: UnitState,
    /// The `/status` of the agent, if one answered.
    pub(crate) agent: Option<Status>,
    /// Whether a gateway on this host has published an address at which nothing listens now.
    pub(crate) is_tunnel_port_closed: bool,
}

/// What systemd says about a unit.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum UnitState {
    /// systemd does not run here, or did not answer.
    #[default]
    Unknown,
    NotInstalled,
    Running,
    /// The unit is in this `ActiveState`, such as `inactive` or `failed`.
    Stopped(String),
}

impl LocalHookway {
    /// Looks at this machine. `admin` is the admin server's address from the settings, and `tunnel_address` is the
    /// address in the Lease of this host's gateway.
    pub(crate) async fn read(admin: Option<SocketAddr>, tunnel_address: Option<SocketAddr>) -> Self {
        let (host_unit, agent_unit, agent, is_tunnel_port_closed) = tokio::join!(
            UnitState::of("hookway.service"),
            UnitState::of("hookway-agent.service"),
            fetch_agent_status(admin),
            is_closed(tunnel_address),
        );
        Self { host_unit, agent_unit, agent, is_tunnel_port_closed }
    }

    /// Whether an agent runs on this machine, or is installed on it.
    pub(crate) fn has_agent(&self) -> bool {
        self.agent.is_some() || matches!(self.agent_unit, UnitState::Running | UnitState::Stopped(_))
    }
}

impl UnitState {
    async fn of(unit: &str) -> Self {
        if !Path::new("/run/systemd/system").exists() {
            return Self::Unknown;
        }
        let mut systemctl = Command::new("systemctl");
        systemctl.args(["show", "--property=LoadState,ActiveState", unit]).kill_on_drop(true);
        match timeout(TIMEOUT, systemctl.output()).await {
            Ok(Ok(output)) => Self::parse(&String::from_utf8_lossy(&output.stdout)),
            _ => Self::Unknown,
        }
    }

    fn parse(properties: &str) -> Self {
        let value = |prefix| properties.lines().find_map(|line| line.strip_prefix(prefix));
        match (value("LoadState="), value("ActiveState=")) {
            (Some("not-found"), _) => Self::NotInstalled,
            (_, Some("active" | "reloading")) => Self::Running,
            (_, Some(state)) => Self::Stopped(state.into()),
            (_, None) => Self::Unknown,
        }
    }
}

async fn fetch_agent_status(admin: Option<SocketAddr>) -> Option<Status> {
    let fetch = async |address| {
        let reply = timeout(TIMEOUT, http::get_json(address, "/status")).await.ok()?.ok()?;
        serde_json::from_value::<Status>(reply).ok().filter(|status| status.agent.is_some())
    };
    let (given, installed) = tokio::join!(fetch(admin?), fetch((Ipv4Addr::LOCALHOST, AGENT_ADMIN_PORT).into()));
    given.or(installed)
}

async fn is_closed(address: Option<SocketAddr>) -> bool {
    let Some(address) = address else { return false };
    let result = timeout(TIMEOUT, TcpStream::connect(address)).await;
    matches!(result, Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused)
}

const TIMEOUT: Duration = Duration::from_secs(2);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_unit_that_is_not_installed_is_not_taken_for_stopped() {
        assert_eq!(UnitState::parse("LoadState=not-found\nActiveState=inactive\n"), UnitState::NotInstalled);
        assert_eq!(UnitState::parse("LoadState=loaded\nActiveState=failed\n"), UnitState::Stopped("failed".into()));
    }
}
