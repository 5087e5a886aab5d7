//! The names that an earlier release exported.

use crate::{AgentInstall, HostInstall};

#[deprecated(note = "moved to `hookway_cluster::well_known`")]
pub const DEFAULT_NAMESPACE: &str = hookway_cluster::well_known::DEFAULT_NAMESPACE;

#[deprecated(note = "renamed to `AgentInstall`")]
pub type Agent = AgentInstall;

#[deprecated(note = "renamed to `HostInstall`")]
pub type Host = HostInstall;
