//! `hookway install` and `hookway uninstall`.
//!
//! Every change to a host goes through a [`Machine`], which records it first, so that a repeat changes nothing and
//! [`Uninstall`] leaves the files as they were. [`Host`] also makes Hookway's objects and identity in the cluster, and
//! gets traffic flowing first where a broken webhook refuses those writes. [`Agent`] needs no write at all.

mod agent;
mod api_endpoints;
mod host;
mod journal;
mod machine;
mod rbac;
mod registration;
mod resolv_conf;
mod resolver;
mod systemd;
mod uninstall;

pub use agent::Agent;
pub use host::{Host, LocalApiServer};
pub use machine::Machine;
pub use uninstall::Uninstall;

pub const DEFAULT_NAMESPACE: &str = "hookway-system";
