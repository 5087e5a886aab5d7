//! The kinds of listener through which a client can reach a gateway.

/// The listener that accepted a connection.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ListenerKind {
    /// The loopback port to which nftables redirects the API server's dials.
    Capture,
    /// The Unix socket that serves HTTP CONNECT.
    EgressSocket,
    /// The TCP port that serves HTTP CONNECT inside mutual TLS.
    EgressListener,
    /// The relay's TCP port, which routes by SNI.
    Sni,
}

impl ListenerKind {
    /// Every kind, in the order of the discriminants.
    pub(super) const ALL: [Self; 4] = [Self::Capture, Self::EgressSocket, Self::EgressListener, Self::Sni];

    /// The value of `entrance` in metrics and in the log.
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Capture => "capture",
            Self::EgressSocket => "egress-socket",
            Self::EgressListener => "egress-listener",
            Self::Sni => "relay",
        }
    }
}
