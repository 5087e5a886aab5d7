//! The gateway's end of the tunnel.

mod announce;
mod enrol;
mod handle;
mod listener;
mod registry;
mod session;
mod token;

pub(crate) use self::handle::{StreamPermit, StreamRequest};
pub use self::listener::TunnelListener;
pub(crate) use self::registry::{AgentView, TunnelRegistry};
#[cfg(test)]
pub(crate) use self::session::tests::FakeAgent;
