//! Everything that the doctor has learnt. The checks and the advice look at nothing else.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::SystemTime;

use hookway_base::config::DEFAULT_DNS;
use hookway_cluster::ClusterDomain;
use hookway_cluster::status::{ProxyStatus, RecentRefusal, Status};
use k8s_openapi::jiff::Timestamp;

use crate::api_server::ApiServer;
use crate::certificate::Certificates;
use crate::dial_plan::{Dial, DialSettings};
use crate::host::local_hookway::LocalHookway;
use crate::host::resolver::ResolverConfig;
use crate::host::routes::RoutingTable;
use crate::inventory::Inventory;
use crate::inventory::pods::UninjectedPod;
use crate::probe::ProbeResult;
use crate::webhook::Webhook;

/// What the doctor read from the cluster and from this host, and what its dials showed.
pub(crate) struct Observations<'a> {
    pub(crate) inventory: &'a Inventory,
    pub(crate) uninjected_pods: Vec<UninjectedPod>,
    pub(crate) domain: &'a ClusterDomain,
    /// The API server's settings, if they are known.
    pub(crate) api_server: Option<&'a ApiServer>,
    pub(crate) dial_settings: &'a DialSettings,
    /// The result of each dial that was made from this host.
    pub(crate) probes: BTreeMap<Dial, ProbeResult>,
    /// The `/status` of the Hookway on this host, if one answered.
    pub(crate) hookway_status: Option<Status>,
    pub(crate) local_hookway: LocalHookway,
    /// Whether the API servers' own calls to some webhook show that they have a way to the pod network.
    pub(crate) calls_reach_pods: bool,
    pub(crate) routes: RoutingTable,
    pub(crate) resolver: ResolverConfig,
    /// The roots that the API server trusts for a webhook that has no `caBundle`.
    pub(crate) system_roots: Certificates,
    pub(crate) now: SystemTime,
}

impl Observations<'_> {
    /// The status of the gateway on this host, if there is one.
    pub(crate) fn gateway(&self) -> Option<&ProxyStatus> {
        self.hookway_status.as_ref()?.proxy.as_ref()
    }

    /// The entry in this host's `/status` that says why its gateway has just refused `dial`, if it did.
    pub(crate) fn recent_refusal(&self, dial: &Dial) -> Option<&RecentRefusal> {
        let now = Timestamp::try_from(self.now).ok()?;
        let is_fresh = |refusal: &RecentRefusal| {
            refusal.last.parse().is_ok_and(|last| now.duration_since(last).as_secs() < MAX_REFUSAL_AGE_SECONDS)
        };
        let destination = dial.authority();
        self.gateway()?.refusals.iter().find(|refusal| refusal.destination == destination && is_fresh(refusal))
    }

    /// The nodes that have no tunnel to this host's gateway. If no node has one, the cluster is taken to need none.
    pub(crate) fn nodes_missing_agent(&self) -> &[String] {
        match self.gateway() {
            Some(gateway) if !gateway.agents.is_empty() => &gateway.nodes_without_agent,
            _ => &[],
        }
    }

    /// Whether `host` is the DNS name of a Service in this cluster's domain.
    pub(crate) fn is_cluster_name(&self, host: &str) -> bool {
        self.domain.service_named(host.trim_end_matches('.')).is_some()
    }

    /// Whether `webhook` is served behind a Service, which it names either by a reference or in its URL.
    pub(crate) fn is_in_cluster(&self, webhook: &Webhook) -> bool {
        webhook.service().is_some() || self.is_cluster_name(&webhook.server_name())
    }

    /// The address at which this host's Hookway answers DNS, or would answer once it is installed.
    pub(crate) fn dns_address(&self) -> IpAddr {
        match self.hookway_status.as_ref().and_then(Status::dns_address) {
            Some(address) if !address.ip().is_unspecified() => address.ip(),
            _ => DEFAULT_DNS.ip(),
        }
    }
}

/// An older refusal cannot have come from one of the doctor's own dials.
const MAX_REFUSAL_AGE_SECONDS: i64 = 15;
