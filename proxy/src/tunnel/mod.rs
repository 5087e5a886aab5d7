//! The tunnel between an agent and a gateway: its protocol, its transport, and the gateway's end of it.
//!
//! An agent dials a gateway with TLS 1.3, and ALPN says what it wants.
//!
//! - To enrol, the agent sends one CSR and gets a certificate.
//! - For a tunnel, the agent presents that certificate and gets a verdict. Then the roles are reversed, and the gateway
//!   is the HTTP/2 client. Its first stream is the control stream, which has the gateway's probes and the agent's
//!   echoes. Each further stream is a CONNECT for one proxied connection, or a request for a dedicated connection.
//! - For a dedicated connection, the agent presents its certificate and that request's token, and gets a verdict. The
//!   frames of [`DedicatedConnection`](crate::io::stream::DedicatedConnection) follow.
//!
//! The agent's end is in [`crate::agent`].

pub(crate) mod protocol;
pub(crate) mod server;
pub(crate) mod shield;
pub(crate) mod transport;

/// The most proxied connections that one tunnel has at once. A single endpoint can get 1,024 of them.
pub const MAX_STREAMS: u32 = 1365;
