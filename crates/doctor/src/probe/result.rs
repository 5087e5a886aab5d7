//! What a probe can show.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use crate::certificate::Certificates;
use crate::dial_plan::Dial;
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

/// What the calls to one webhook showed.
#[derive(Default)]
pub(crate) struct CallResult {
    /// The call of each API server that was asked. There are none if the objects come from files.
    pub(crate) real_calls: Vec<RealCall>,
    /// The API servers that could not be asked, although others could be asked at their own addresses.
    pub(crate) unasked: Vec<SocketAddr>,
    /// The doctor's own review to each of the webhook's pods.
    pub(crate) reviews: Vec<PodReview>,
}

/// One API server's own call to a webhook.
pub(crate) struct RealCall {
    /// The API server's own address. It is `None` for the server in the kubeconfig, if that is not one of several.
    pub(crate) api_server: Option<SocketAddr>,
    pub(crate) outcome: CallOutcome,
    pub(crate) history: History,
}

/// An API server's calls to a webhook from its start until the test. It is empty if the metrics do not show them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct History {
    pub(crate) calls: u64,
    pub(crate) failed: u64,
    /// Whether some calls failed, and some lasted about as long as the webhook's timeout.
    pub(crate) has_timed_out: bool,
}

pub(crate) enum CallOutcome {
    Worked {
        /// What was tested.
        detail: String,
        took: Option<Duration>,
        /// Whether `took` is the time of the call alone, as opposed to that of the doctor's whole request.
        is_timed_by_api_server: bool,
    },
    /// The problem is only a warning if the doctor's made-up object may be what caused it.
    Failed(Problem),
    /// It failed in a way that may be a broken connection, or a handler that crashed on the made-up object.
    FailedUnclearly(Problem),
    /// The call was still within its timeout when the doctor stopped waiting.
    Unanswered {
        waited: Duration,
        /// Whether the metrics show that the API server had begun the call, and had not ended any.
        is_in_flight: bool,
    },
    /// Nothing shows whether the webhook works, for the given reason.
    Untested(String),
}

/// An API server that the doctor could not ask at its own address.
pub(crate) struct UnreachedApiServer {
    pub(crate) address: SocketAddr,
    pub(crate) reason: String,
}

/// The doctor's own review to one pod, or to a webhook's URL.
pub(crate) struct PodReview {
    pub(crate) endpoint: Dial,
    pub(crate) outcome: ReviewOutcome,
}

pub(crate) enum ReviewOutcome {
    /// It gave a valid reply in this time.
    Answered(Duration),
    /// Its reply was invalid or too late. The problem is only a warning if a real call might fare better.
    Failed(Problem),
    /// It failed in the way that a handler does which cannot cope with the made-up object.
    Choked(Problem),
    /// It had not answered after this time, which is within its timeout.
    Unanswered(Duration),
    /// The API server's proxy could not connect to the pod.
    Unreachable(Problem),
    /// No review was sent, for the given reason.
    NotSent(String),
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
