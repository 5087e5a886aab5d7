//! The ways in which an agent's connection to a gateway can fail.

use std::io;
use std::time::Duration;

use hookway_base::net::happy_eyeballs::RaceError;
use hookway_base::text::describe_io_error;
use hookway_certs::tls;

/// Why an agent could not enrol at a gateway or open a tunnel to it, or why a tunnel ended.
///
/// A message is always shown after the gateway's address, so "it" in a message is that gateway.
#[derive(Debug, thiserror::Error)]
pub(super) enum TunnelError {
    /// The agent's own proof, key, certificate or roots are unusable.
    #[error("{0}")]
    Credentials(String),
    /// The gateway's name could not be resolved.
    #[error(transparent)]
    Resolve(io::Error),
    /// The gateway was given by its IP address, and the TCP connection failed.
    #[error("{}", describe_io_error(.0))]
    Connect(io::Error),
    /// The gateway was given by its IP address, and did not answer the SYN within this time.
    #[error("no answer in {} s", .0.as_secs())]
    ConnectTimeout(Duration),
    /// The gateway was given by name, and none of its addresses could be reached. The message lists them.
    #[error(transparent)]
    Unreachable(RaceError),
    #[error("{}", tls::handshake_failure(.0))]
    Handshake(io::Error),
    #[error("it accepts connections, but the handshake stalls; suspect the MTU, or a gateway with no CA yet")]
    HandshakeTimeout,
    /// The proxy was reached, and did not connect to the gateway.
    #[error("{0}")]
    Proxy(String),
    #[error("through the proxy {proxy}, which HTTPS_PROXY names: {cause}")]
    ThroughProxy { proxy: String, cause: Box<Self> },
    #[error("directly: {direct}; {proxied}")]
    EveryRoute { direct: Box<Self>, proxied: Box<Self> },
    /// The socket could not be set up, or be moved to the data path.
    #[error(transparent)]
    Socket(io::Error),
    #[error("it refused to enrol this agent: {0}")]
    EnrolmentRefused(String),
    #[error("it refused this agent: {0}")]
    Refused(String),
    #[error("it did not start to use the tunnel")]
    NeverUsed,
    #[error("it stopped using the tunnel")]
    NoLongerUsed,
    #[error("it closed the tunnel")]
    Closed,
    #[error("the tunnel broke: {0}")]
    Broken(io::Error),
}

impl TunnelError {
    pub(super) fn credentials(error: impl ToString) -> Self {
        Self::Credentials(error.to_string())
    }
}
