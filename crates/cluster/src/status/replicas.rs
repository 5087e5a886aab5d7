//! The parts of `/status` that describe a webhook's calls and its replicas.

use serde::{Deserialize, Serialize};

/// The calls to a webhook, or to one of its pods, as a gateway has timed them.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ReplyStatus {
    /// How many calls have had a reply, of whatever HTTP status.
    pub answered: u64,
    /// How many calls have ended without one.
    pub abandoned: u64,
    /// The sum of the answered calls' times.
    pub total_seconds: f64,
    /// Pairs of a time in seconds, and the number of answered calls that took no longer.
    pub buckets: Vec<(f64, u64)>,
    /// The rate of all calls in the last one to two minutes.
    pub calls_per_second: f64,
    /// The median reply time in that period. It is `None` if there was no reply.
    pub median_seconds: Option<f64>,
    pub p99_seconds: Option<f64>,
}

/// One endpoint of a webhook.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct PodStatus {
    /// The pod's name, if its EndpointSlice gives one.
    pub name: Option<String>,
    pub address: String,
    pub replies: ReplyStatus,
    /// It is `None` while the endpoint is in service.
    pub ejection: Option<EjectionStatus>,
}

/// Why an endpoint is out of service.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EjectionStatus {
    pub reason: EjectionReason,
    /// The reason in words, for people.
    pub detail: String,
    pub seconds_ago: u64,
    /// Whether the endpoint now gets one connection at a time, to show whether it has recovered.
    pub on_trial: bool,
}

/// The fault for which an endpoint was ejected.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum EjectionReason {
    /// It refuses connections, or does not answer a dial.
    Unreachable,
    /// It accepts connections, and answers no handshake or no call.
    Hung,
    /// It is far slower than its siblings.
    Slow,
    /// The API server would not trust its certificate.
    Certificate,
    /// A reason of a later release. A gateway of this release never gives it.
    #[default]
    #[serde(other)]
    Unknown,
}
