//! The names that an earlier release exported.

use crate::{AgentInstall, HostInstall};

#[deprecated(note = "renamed to `AgentInstall`")]
pub type Agent = AgentInstall;

#[deprecated(note = "renamed to `HostInstall`")]
pub type Host = HostInstall;
