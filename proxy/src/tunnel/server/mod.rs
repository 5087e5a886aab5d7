//! The gateway's end of the tunnel.

mod announce;
mod enrol;
mod handle;
mod listener;
mod registry;
mod session;
mod token;

pub(crate) use self::handle::{Place, StreamRequest};
pub use self::listener::TunnelListener;
pub(crate) use self::registry::{Links, Present};
#[cfg(test)]
pub(crate) use self::session::tests::FakeAgent;
