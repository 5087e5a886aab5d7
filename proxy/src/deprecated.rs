//! The old names of exports that have been renamed since the first release.

use std::net::SocketAddr;
use std::sync::Arc;

use hookway_cluster::{Key, well_known};
use ipnet::IpNet;
use tokio::net::TcpListener;

use crate::inbound::sni::{PortRule, SniAssignments, SniListener};

/// The old name of [`DenyList`](crate::DenyList).
#[deprecated(note = "renamed to `DenyList`")]
pub type Guard = crate::DenyList;

/// The old name of [`TunnelBudget`](crate::TunnelBudget).
#[deprecated(note = "renamed to `TunnelBudget`")]
pub type Budget = crate::TunnelBudget;

/// The annotation in which a gateway's Lease gives its address.
#[deprecated(note = "renamed to `hookway_cluster::well_known::ADDRESS_ANNOTATION`")]
pub const ADDRESS_FACT: &str = well_known::ADDRESS_ANNOTATION;

/// The role of a gateway's Lease.
#[deprecated(note = "moved to `hookway_cluster::well_known::GATEWAY_ROLE`")]
pub const GATEWAY_ROLE: &str = well_known::GATEWAY_ROLE;

impl crate::Gateway {
    /// Returns [`Self::proxy_status`] as JSON.
    #[deprecated(note = "use `proxy_status`, which is typed")]
    pub fn status(&self) -> serde_json::Value {
        serde_json::json!(self.proxy_status())
    }
}

impl crate::Agent {
    /// Returns [`Self::agent_status`] as JSON.
    #[deprecated(note = "use `agent_status`, which is typed")]
    pub fn status(&self) -> serde_json::Value {
        serde_json::json!(self.agent_status())
    }
}

/// The released form of [`SniListener`].
#[deprecated(note = "use `SniListener`")]
pub struct RelayEntrance {
    /// The source addresses that may connect. If it is empty, any may.
    pub allowed: Vec<IpNet>,
    /// Returns the port that the relay's controller has assigned to this listener for a Service.
    pub assigned_port: Box<AssignedPort>,
    /// The Service that stands for this process's canary webhook, and the address on which that listens.
    pub canary: Option<(Key, SocketAddr)>,
}

type AssignedPort = dyn Fn(&Key) -> Option<u16> + Send + Sync;

#[allow(deprecated)]
impl RelayEntrance {
    /// Starts an [`SniListener`] with these settings.
    pub fn start(self, listener: TcpListener, gateway: &Arc<crate::Gateway>) -> Result<(), String> {
        let Self { allowed, assigned_port, canary } = self;
        // Only a process with an API server has a canary.
        let port_rule = if canary.is_some() { PortRule::CalledOnly } else { PortRule::CalledOrDeclared };
        let assignments = Box::new(EntranceAssignments { assigned_port, canary });
        SniListener { allowed, assignments: Some(assignments) }.start_with_port_rule(listener, gateway, port_rule)
    }
}

struct EntranceAssignments {
    assigned_port: Box<AssignedPort>,
    canary: Option<(Key, SocketAddr)>,
}

impl SniAssignments for EntranceAssignments {
    fn assigned_port(&self, service: &Key) -> Option<u16> {
        (self.assigned_port)(service)
    }

    fn canary_address(&self, service: &Key) -> Option<SocketAddr> {
        let (canary_service, address) = self.canary.as_ref()?;
        if canary_service == service { Some(*address) } else { None }
    }
}
