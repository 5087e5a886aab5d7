//! The two egress listeners, a Unix socket and a TCP port with mutual TLS. Both speak HTTP CONNECT, as the API server's
//! egress selector does. Unlike capture, they can tell the client why a connection is refused.

pub(crate) mod request;

mod connection;
mod listener;
mod socket;

pub use self::listener::serve_egress_listener;
pub use self::socket::EgressSocket;
