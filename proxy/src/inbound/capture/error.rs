//! The errors of capture.

use std::io;
use std::net::SocketAddr;

use hookway_base::net::handover::StillRunning;

/// Why capture cannot start, or cannot keep its rules in place.
#[derive(Debug, thiserror::Error)]
pub enum CaptureError {
    #[error("capture needs the nft program; install the nftables package, or use --capture off")]
    NftMissing,
    /// The process may not bind the capture port, or may not change nftables.
    #[error("capture needs root, or CAP_NET_ADMIN and CAP_NET_BIND_SERVICE; run it with those, or use --capture off")]
    Unprivileged,
    /// The capture port cannot be bound, or another process is already capturing.
    #[error("{}", describe_listen_error(.0, .1))]
    Listen(SocketAddr, io::Error),
    /// Changing or watching the nftables table failed.
    #[error("nft failed: {0}")]
    Nft(String),
    /// Reading or changing the host's addresses and routes failed.
    #[error("cannot change routes: {0}")]
    Routes(String),
}

/// The cause of a [`CaptureError::Listen`] when the table redirects to a port on which another process is listening.
#[derive(Debug, thiserror::Error)]
#[error("the nftables table inet hookway redirects to port {port}, and {owner}")]
pub(super) struct TableInUse {
    pub(super) port: u16,
    /// A clause that says what is known about the other process.
    pub(super) owner: String,
}

impl CaptureError {
    pub(super) fn routes(error: impl ToString) -> Self {
        Self::Routes(error.to_string())
    }
}

fn describe_listen_error(address: &SocketAddr, error: &io::Error) -> String {
    const ONLY_ONE: &str = "only one process on a host can capture, so stop that one first, or use --capture off";
    match error.get_ref() {
        Some(cause) if cause.is::<StillRunning>() => format!("cannot capture on {address}: {cause}; {ONLY_ONE}"),
        Some(cause) if cause.is::<TableInUse>() => format!("cannot capture: {cause}; {ONLY_ONE}"),
        _ => format!(
            "cannot listen on {address} for capture: {error}; stop what holds it, or choose another --capture-port"
        ),
    }
}
