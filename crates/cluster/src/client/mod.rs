//! The client side of the Kubernetes API: the connection, single calls, watches and Events.

pub mod api;
mod connection;
mod error;
pub(crate) mod events;
pub(crate) mod reflector;
mod renewal;
mod transport;
pub(crate) mod watch;
