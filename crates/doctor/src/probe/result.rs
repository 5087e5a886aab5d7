//! What a probe can show.

use std::fmt;
use std::time::Duration;

use crate::certificate::Certificates;
use crate::problem::Problem;

/// The result of testing one dial from this host.
pub(crate) struct ProbeResult {
    /// The server's certificate chain. It is empty unless the TLS handshake completed.
    pub(crate) chain: Certificates,
    pub(crate) error: Option<ProbeError>,
}

/// How the test of a dial failed.
#[derive(Clone)]
pub(crate) enum ProbeError {
    /// The host name was not resolved.
    Lookup(String),
    /// The TCP connection failed for a reason other than an RST or a timeout.
    NoRoute(String),
    /// No connection was made within this time.
    Timeout(Duration),
    /// The SYN was answered with an RST.
    Refused,
    /// The egress proxy, or the proxy in `HTTPS_PROXY`, cannot be used at all.
    ProxyUnavailable(String),
    /// A proxy refused the CONNECT, with this status and reason phrase.
    ProxyRefused(String),
    /// The connection was made, and then closed or reset before the TLS handshake.
    Closed,
    /// The connection was made, and then nothing was received within this time.
    NoResponse(Duration),
    /// A message that fits in one packet is answered, but a larger one is not.
    LargePacketsDropped,
    Handshake(String),
    /// The doctor cannot connect as the API server does, for the given reason. That says nothing about the webhook.
    Untestable(String),
}

/// The result of really calling a webhook, either with a dry-run review or through the API server.
pub(crate) enum CallResult {
    /// The call worked. The text says what was tested.
    Succeeded(String),
    Failed(Problem),
    /// The call does not show whether the webhook works, for the given reason.
    Inconclusive(String),
}

/// Why a webhook that requires mutual TLS cannot be tested.
pub(super) const NEEDS_CLIENT_CERTIFICATE: &str = "it asks for the API server's client certificate";

impl ProbeResult {
    /// Whether the TLS handshake completed.
    pub(crate) fn has_certificate(&self) -> bool {
        !self.chain.is_empty()
    }

    /// Whether the failure suggests that a proxy accepted the connection, and then could not reach the endpoint.
    pub(crate) fn failed_behind_proxy(&self) -> bool {
        matches!(self.error, Some(ProbeError::ProxyRefused(_) | ProbeError::Closed))
    }
}

impl From<ProbeError> for ProbeResult {
    fn from(error: ProbeError) -> Self {
        Self { chain: Vec::new(), error: Some(error) }
    }
}

impl fmt::Display for ProbeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Timeout(timeout) => write!(f, "no answer in {} s", timeout.as_secs()),
            Self::Refused => f.write_str("connection refused"),
            Self::Closed => f.write_str("it connects, and is closed before the TLS handshake"),
            Self::NoResponse(timeout) => write!(f, "it connects, and then gets no answer in {} s", timeout.as_secs()),
            Self::LargePacketsDropped => {
                f.write_str("it connects and small messages pass, but large payloads stall; suspect MTU")
            }
            Self::Lookup(text)
            | Self::NoRoute(text)
            | Self::ProxyUnavailable(text)
            | Self::ProxyRefused(text)
            | Self::Handshake(text)
            | Self::Untestable(text) => f.write_str(text),
        }
    }
}
