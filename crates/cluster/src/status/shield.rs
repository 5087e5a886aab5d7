//! The part of `/status` that describes the shield.

use serde::{Deserialize, Serialize};

/// The state of one Service that is annotated `hookway.dev/shield: "true"`, as one gateway sees it.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ShieldStatus {
    /// The Service, as `namespace/name`.
    pub service: String,
    /// Whether every endpoint has rules that have just been shown to work.
    pub shielded: bool,
    /// How many pairs of a pod's address and a called port there are.
    pub endpoints: usize,
    /// How many of those have rules that have just been shown to work.
    pub guarded: usize,
    /// Why it is not shielded, in words. Only the first few endpoints are listed.
    pub problems: Vec<String>,
    /// The YAML of a NetworkPolicy to use instead, if the only problem is that the rules do not work on some node.
    pub network_policy: Option<String>,
}
