//! The old names of exports that have been renamed since the first release.

use hookway_cluster::well_known;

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
