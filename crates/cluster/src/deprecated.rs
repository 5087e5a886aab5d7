//! The names that the first release exported and that have since changed. Nothing in the workspace uses them.

#![allow(deprecated)]

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use hookway_base::Shutdown;
use k8s_openapi::api::coordination::v1::Lease;
use tokio::sync::watch;

use crate::membership::{LeaseAnnotations, MemberLease, Peer, StaleLeases};
use crate::{Call, Cluster, Key, Kind, PodId, Port, PortEndpoint, PortEndpoints, Reflector, Snapshot, WatchSpec};

#[deprecated(note = "renamed to `Reflector`")]
pub type Mirror<K> = Reflector<K>;
#[deprecated(note = "renamed to `WatchSpec`")]
pub type Collection = WatchSpec;
#[deprecated(note = "renamed to `PortEndpoint`")]
pub type Backend<'a> = PortEndpoint<'a>;
#[deprecated(note = "renamed to `PortEndpoints`")]
pub type Backends<'a> = PortEndpoints<'a>;

#[deprecated(note = "use `data_age(None)`")]
pub fn mirrors_age() -> Duration {
    crate::data_age(None)
}

impl Snapshot {
    #[deprecated(note = "renamed to `has_synced`")]
    pub fn knows(&self, kinds: &[Kind]) -> bool {
        self.has_synced(kinds)
    }

    #[deprecated(note = "renamed to `endpoints_for_port`")]
    pub fn backends(&self, service: &Key, port: &Port) -> PortEndpoints<'_> {
        self.endpoints_for_port(service, port)
    }

    #[deprecated(note = "renamed to `pod_has_ip`")]
    pub fn pod_holds(&self, pod: PodId, ip: IpAddr) -> bool {
        self.pod_has_ip(pod, ip)
    }

    #[deprecated(note = "renamed to `api_service_call`")]
    pub fn call_of_api(&self, name: &str) -> Option<&Call> {
        self.api_service_call(name)
    }
}

impl Cluster {
    #[deprecated(note = "renamed to `wait_for_sync`")]
    pub async fn known(&self, kinds: &[Kind]) {
        self.wait_for_sync(kinds).await;
    }

    #[deprecated(note = "renamed to `wait_until_current`")]
    pub async fn current(&self) {
        self.wait_until_current().await;
    }
}

impl MemberLease {
    #[deprecated(note = "renamed to `keep_renewed`")]
    pub async fn keep(&self, facts: watch::Receiver<LeaseAnnotations>, shutdown: &Shutdown) {
        self.keep_renewed(facts, shutdown).await;
    }

    #[deprecated(note = "renamed to `release`")]
    pub async fn withdraw(&self) {
        self.release().await;
    }
}

impl StaleLeases {
    #[deprecated(note = "renamed to `observe`")]
    pub fn among(&mut self, leases: &BTreeMap<String, Lease>) -> BTreeMap<String, Lease> {
        self.observe(leases)
    }
}

impl Peer {
    #[deprecated(note = "renamed to `annotation`")]
    pub fn fact(&self, name: &str) -> Option<&str> {
        self.annotation(name)
    }
}

#[deprecated(note = "renamed to `membership`")]
pub mod presence {
    use crate::membership;
    pub use crate::membership::{
        Peer, api_server_host, api_server_hosts, object_name, remove_abandoned, role_of, watch_all, watch_peers,
    };

    #[deprecated(note = "renamed to `membership::LeaseAnnotations`")]
    pub type Facts = membership::LeaseAnnotations;
    #[deprecated(note = "renamed to `membership::MemberLease`")]
    pub type Presence = membership::MemberLease;
    #[deprecated(note = "renamed to `membership::StaleLeases`")]
    pub type Unrenewed = membership::StaleLeases;
    pub use crate::membership::{API_SERVER_LEASES, RELAY_ROLE, RESOURCE, ROLE_LABEL};
}
