//! The tunnel's protocol, and its gateway end.
//!
//! An agent dials a gateway with TLS 1.3, and ALPN says what for. To enrol, it sends one request and gets a
//! certificate. For a tunnel it gets one verdict, and then the roles turn: the gateway is the HTTP/2 client. Its first
//! stream carries probes and their echoes, and each further one is a CONNECT that carries one connection.

pub(crate) mod protocol;
pub(crate) mod server;
pub(crate) mod transport;

/// The most connections that one tunnel carries at once. One endpoint's share of them is 1,024.
pub const MAX_STREAMS: u32 = 1365;

/// Each gateway keeps a Lease of this role, with this annotation.
pub const GATEWAY_ROLE: &str = "gateway";
pub const ADDRESS_ANNOTATION: &str = "hookway.dev/address";
