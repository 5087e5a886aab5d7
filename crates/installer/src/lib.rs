//! The work of `hookway install` and `hookway uninstall`.
//!
//! Every change to a host goes through a [`Machine`], which records the change in a journal before it makes it. As a
//! result, a repeated install changes nothing, and [`Uninstall`] can leave the files as they were.
//!
//! [`HostInstall`] sets up a control-plane host. It also creates Hookway's RBAC objects and a token in the cluster. If
//! an unreachable webhook blocks those writes, it starts Hookway first, so that the webhook becomes reachable.
//! [`AgentInstall`] sets up a worker, and writes nothing to the cluster.

mod agent;
mod api_endpoints;
mod binary;
mod deprecated;
mod distributions;
mod dns_upstream;
mod host;
mod journal;
mod kubeconfig;
mod machine;
mod objects;
mod paths;
mod rbac;
mod readiness;
mod registration;
mod resolv_conf;
mod resolved;
mod resolver;
mod sandbox;
mod settings;
mod systemd;
mod uninstall;

pub use agent::{AgentInstall, AgentOptions};
pub use deprecated::*;
pub use distributions::find_admin_kubeconfig;
pub use host::{HostInstall, HostOptions, LocalApiServer};
pub use machine::Machine;
pub use settings::{AdminAddresses, HostSettings, ProcessCommand, SettingsParser};
pub use uninstall::Uninstall;
