//! The gateway's end of the tunnel.
//!
//! [`listener`] accepts an agent's connection, and [`handshake`] either enrols the agent ([`enrol`], [`token`]) or
//! verifies its certificate. A [`session`] then runs the tunnel, and keeps a [`handle`] to it in the [`registry`],
//! where the gateway's dials find it. A dial opens a [`stream`], either in the tunnel or on a connection from the
//! tunnel's [`dedicated`] pool. [`announce`] tells the cluster where the listener is.

mod announce;
mod context;
mod dedicated;
mod enrol;
mod handle;
mod handshake;
mod listener;
mod registry;
mod roster;
mod session;
mod stream;
mod token;

pub(crate) use self::context::ServerContext;
pub(crate) use self::handle::ShieldAnswer;
pub use self::listener::TunnelListener;
pub(crate) use self::registry::TunnelRegistry;
#[cfg(test)]
pub(crate) use self::session::tests::FakeAgent;
pub(crate) use self::stream::{AgentStream, Carrier, EarlyBytes, StreamRequest, TrafficKind};
