//! What the Hookway on this host says of itself, if there is one.

use std::net::SocketAddr;

use hookway_base::http;
use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;
use serde::de::IgnoredAny;

#[derive(Deserialize)]
pub(crate) struct Instance {
    /// What keeps it from being ready.
    pub(crate) missing: Vec<String>,
    pub(crate) listeners: Listeners,
    pub(crate) proxy: Option<Gateway>,
}

#[derive(Deserialize)]
pub(crate) struct Listeners {
    pub(crate) dns: Option<SocketAddr>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Gateway {
    agents: Vec<IgnoredAny>,
    nodes_without_agent: Vec<String>,
    refusals: Vec<Refusal>,
}

#[derive(Deserialize)]
struct Refusal {
    destination: String,
    reason: String,
    last: String,
}

impl Instance {
    pub(crate) async fn ask(admin: SocketAddr) -> Option<Self> {
        serde_json::from_value(http::get_json(admin, "/status").await.ok()?).ok()
    }
}

impl Gateway {
    /// Why it has just reset a captured connection, which it could not tell the client.
    pub(crate) fn reason_for(&self, destination: &str) -> Option<&str> {
        let is_fresh = |refusal: &Refusal| {
            refusal.last.parse().is_ok_and(|last| Timestamp::now().duration_since(last).as_secs() < 15)
        };
        let found = self.refusals.iter().find(|refusal| refusal.destination == destination && is_fresh(refusal));
        found.map(|refusal| refusal.reason.as_str())
    }

    /// With no agent at all, the cluster is taken to need none.
    pub(crate) fn nodes_left_out(&self) -> &[String] {
        if self.agents.is_empty() { &[] } else { &self.nodes_without_agent }
    }
}
