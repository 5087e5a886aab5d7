//! Decodes the status line with which a gateway refuses a CONNECT.
//!
//! The API server quotes that line in its own errors, and drops the rest of the reply. The line is therefore a wire
//! format, which every release must keep. A test beside the gateway's refusals checks that each one decodes.

use super::RefusalCode;

/// What stands between the status and the reason in a gateway's status line.
pub const STATUS_LINE_MARKER: &str = " hookway: ";

impl RefusalCode {
    /// Recovers the code from a status line such as `404 hookway: there is no Service demo/hook`, anywhere in
    /// `message`. Returns `None` if the message quotes no refusal of a gateway.
    pub fn from_status_line(message: &str) -> Option<Self> {
        let (before, reason) = message.split_once(STATUS_LINE_MARKER)?;
        let status = before.rsplit(' ').next()?;
        let says = |words| reason.contains(words);
        Some(match status {
            "403" if says(" is not allowed: ") => Self::Forbidden,
            "403" => Self::NotATarget,
            "404" if says(" has no TCP port ") => Self::PortMissing,
            "404" => Self::ServiceMissing,
            "502" => Self::Unreachable,
            // These two quote other errors, which could hold any of the words below.
            "503" if says("cannot tell whether ") => Self::LookupFailed,
            "503" if says(" has too many connections open") => Self::Overloaded,
            "503" if says("the cluster has not been read") => Self::NotSynced,
            "503" if says(" needs an agent") => Self::AgentMissing,
            "503" if says(" has no endpoints") => Self::NoEndpoints,
            "503" if says(" has no ready endpoint") => Self::NoneReady,
            "503" => Self::Unknown,
            _ => return None,
        })
    }
}
