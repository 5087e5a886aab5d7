//! The settings of capture.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use crate::io::dial::Mark;

/// The settings of the capture listener and of its rules.
pub struct CaptureOptions {
    pub scope: CaptureScope,
    pub users: CaptureUsers,
    /// The loopback port that connections are redirected to. It should be below 1024, so that no ordinary user can
    /// listen on it after a crash has left the rules behind.
    pub port: u16,
    /// The firewall mark on Hookway's own dials, which exempts them from capture.
    pub mark: Mark,
    /// The address at which this process reaches the API server. It is never captured, because the process would then
    /// depend on itself.
    pub api_server: Option<SocketAddr>,
    /// Whether to leave the rules in place for a while after a stop, in case a supervisor is restarting the process.
    pub outlive_restart: bool,
}

/// Which destinations are captured.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CaptureScope {
    /// The Services that the API server calls or that are annotated for capture, and their endpoints.
    Webhooks,
    /// The destinations that `Webhooks` captures, and every other ClusterIP.
    All,
}

/// Which users' connections are captured.
#[derive(Clone, Debug, PartialEq)]
pub enum CaptureUsers {
    /// Root, and whichever user the API server is found to run as.
    RootAndApiServer,
    /// The users with these UIDs.
    Only(BTreeSet<u32>),
    Any,
}

impl CaptureUsers {
    /// Returns the UIDs to capture until the API server's own has been found. `None` means every user.
    pub(super) fn initial_uids(&self) -> Option<BTreeSet<u32>> {
        match self {
            Self::RootAndApiServer => Some([0].into()),
            Self::Only(uids) => Some(uids.clone()),
            Self::Any => None,
        }
    }
}
