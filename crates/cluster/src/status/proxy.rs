//! The parts of `/status` that describe a gateway and an agent.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::codes::{CallRoute, DialFailure, FailureCode, PathKind, RefusalCode};
use super::replicas::{PodStatus, ReplyStatus};
use super::shield::ShieldStatus;

/// The state of a gateway, which is a process in the proxy role.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ProxyStatus {
    /// One entry for each tunnel that an agent has open to this gateway.
    pub agents: Vec<ConnectedAgent>,
    /// The Nodes from which there is no tunnel, in alphabetical order.
    pub nodes_without_agent: Vec<String>,
    /// What has recently been dialled directly, and so outside the tunnel's TLS.
    pub reached_directly: Vec<String>,
    /// The latest refusal for each destination, newest first.
    pub refusals: Vec<RecentRefusal>,
    pub at_limit: Vec<LimitStatus>,
    /// One entry for each Service port that the API server calls.
    pub webhooks: Vec<WebhookStatus>,
    /// One entry for each Service that asks for the shield. The first release does not send this key.
    pub shields: Vec<ShieldStatus>,
}

/// A tunnel, as the gateway sees it.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct ConnectedAgent {
    pub node: String,
    /// The agent's version. An agent of the first release does not tell it.
    pub version: Option<String>,
    /// The address from which the agent connected.
    pub address: String,
    /// When the tunnel was opened.
    pub since: String,
    /// How many proxied connections are in the tunnel now.
    pub streams: usize,
}

/// The latest connection to one destination that the gateway refused.
///
/// A captured client sees only a reset, so this is where the doctor finds the reason.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RecentRefusal {
    /// The `host:port` that the client asked for.
    pub destination: String,
    pub code: RefusalCode,
    /// The refusal in words, for people.
    pub reason: String,
    /// How each attempt failed, if the code is `unreachable`. The first release does not send this.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub dial_failures: Vec<DialFailure>,
    /// How many connections to this destination have been refused, for any reason.
    pub count: u64,
    /// When the latest was refused.
    pub last: String,
}

/// A Service, node or address that has used up its share of a limit, so that its next connection would be refused.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct LimitStatus {
    /// What the limit counts, in words.
    pub limit: String,
    /// The Service, node or address whose connections are counted together.
    pub target: String,
    /// The target's endpoint, if the limit is kept for each endpoint.
    pub endpoint: Option<SocketAddr>,
    /// How much of the limit the target is using.
    pub held: usize,
    /// The size of the limit, for all targets together.
    pub capacity: usize,
    /// The node at the other end, if the limit is that of one tunnel.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
}

/// What real calls and health checks have shown about one Service port that the API server calls.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WebhookStatus {
    /// The Service, as `namespace/name`.
    pub service: String,
    pub port: u16,
    /// Whether the API server can connect to it, and would trust its certificate. It is `None` if that is not known.
    pub up: Option<bool>,
    /// Why `up` is `None` although there has been a health check.
    pub unconfirmed: Option<String>,
    /// How the API server's calls get there, if that is known.
    pub calls: Option<CallRoute>,
    pub checked_seconds_ago: Option<u64>,
    /// The path that the latest connection took.
    pub path: Option<PathKind>,
    /// The node of the agent on that path.
    pub node: Option<String>,
    /// The endpoint that the latest connection reached.
    #[serde(rename = "backend")]
    pub endpoint: Option<SocketAddr>,
    /// When the certificate that the webhook last presented expires.
    pub certificate_expires: Option<String>,
    /// The latest failure. It is kept after a recovery, for whoever investigates later.
    pub last_error: Option<WebhookFailure>,
    /// The figures of its calls. It is `None` if they are not timed, as for an aggregated API.
    pub replies: Option<ReplyStatus>,
    /// The endpoints of an admission or conversion webhook.
    pub pods: Vec<PodStatus>,
    /// Whether connections are being refused at once, because the Service asks for that and all its endpoints are dead.
    pub failing_fast: bool,
}

/// A failed call to a webhook, or a failed health check of it.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct WebhookFailure {
    pub code: FailureCode,
    /// The failure in words, for people.
    pub reason: String,
    pub at: String,
}

/// The state of an agent.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AgentStatus {
    /// The node that the agent's certificate names. It is `None` until the agent has enrolled.
    pub node: Option<String>,
    pub certificate_expires: Option<String>,
    /// The fingerprints of the roots by which the agent verifies gateways.
    pub trusts: Vec<String>,
    pub at_limit: Vec<LimitStatus>,
    /// One entry for each gateway that the agent knows of.
    pub gateways: Vec<GatewayConnection>,
}

/// An agent's connection to one gateway.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct GatewayConnection {
    pub address: String,
    /// Whether a tunnel is open.
    pub connected: bool,
    /// Why the latest attempt to connect failed.
    pub problem: Option<String>,
}
