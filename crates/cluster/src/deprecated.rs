//! The names that the first release exported and that have since changed. Nothing in the workspace uses them.

#![allow(deprecated)]

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use hookway_base::files::FileError;
use hookway_base::{Health, Shutdown};
use k8s_openapi::api::coordination::v1::Lease;
use tokio::sync::watch;

use crate::api::Connection;
use crate::membership::{LeaseAnnotations, MemberLease, Peer, StaleLeases};
use crate::{
    Call, Cluster, ClusterDomain, Key, Kind, PodId, Port, PortEndpoint, PortEndpoints, Reflector, Snapshot,
    WatchOptions, WatchSpec, well_known,
};

#[deprecated(note = "renamed to `Reflector`")]
pub type Mirror<K> = Reflector<K>;
#[deprecated(note = "renamed to `WatchSpec`")]
pub type Collection = WatchSpec;
#[deprecated(note = "renamed to `PortEndpoint`")]
pub type Backend<'a> = PortEndpoint<'a>;
#[deprecated(note = "renamed to `PortEndpoints`")]
pub type Backends<'a> = PortEndpoints<'a>;

#[deprecated(note = "renamed to `well_known::SERVICE_NAME_LABEL`")]
pub const SERVICE_LABEL: &str = well_known::SERVICE_NAME_LABEL;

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
    #[deprecated(note = "use `from_api`, which takes the cluster's domain; this assumes cluster.local")]
    pub fn watch(connection: &Connection, options: &WatchOptions<'_>, health: &Health) -> Self {
        Self::from_api(connection, options, &ClusterDomain::default(), health)
    }

    #[deprecated(note = "use `from_files`, which takes the cluster's domain; this assumes cluster.local")]
    pub fn from_manifests(roots: &[PathBuf]) -> Result<Self, FileError> {
        Self::from_files(roots, &ClusterDomain::default())
    }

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
    pub use crate::membership::{
        Peer, api_server_host, api_server_hosts, object_name, remove_abandoned, role_of, watch_all, watch_peers,
    };
    use crate::{membership, well_known};

    #[deprecated(note = "renamed to `membership::LeaseAnnotations`")]
    pub type Facts = membership::LeaseAnnotations;
    #[deprecated(note = "renamed to `membership::MemberLease`")]
    pub type Presence = membership::MemberLease;
    #[deprecated(note = "renamed to `membership::StaleLeases`")]
    pub type Unrenewed = membership::StaleLeases;

    #[deprecated(note = "renamed to `well_known::API_SERVER_LEASE_SELECTOR`")]
    pub const API_SERVER_LEASES: &str = well_known::API_SERVER_LEASE_SELECTOR;
    #[deprecated(note = "renamed to `well_known::RELAY_ROLE`")]
    pub const RELAY_ROLE: &str = well_known::RELAY_ROLE;
    #[deprecated(note = "renamed to `well_known::LEASES_RESOURCE`")]
    pub const RESOURCE: &str = well_known::LEASES_RESOURCE;
    #[deprecated(note = "renamed to `well_known::ROLE_LABEL`")]
    pub const ROLE_LABEL: &str = well_known::ROLE_LABEL;
}

#[deprecated(note = "moved to `well_known`")]
pub mod registration {
    use crate::well_known;

    #[deprecated(note = "renamed to `well_known::INJECTOR_REGISTRATION`")]
    pub const NAME: &str = well_known::INJECTOR_REGISTRATION;
    #[deprecated(note = "renamed to `well_known::MUTATING_WEBHOOKS_RESOURCE`")]
    pub const RESOURCE: &str = well_known::MUTATING_WEBHOOKS_RESOURCE;
    #[deprecated(note = "renamed to `well_known::INSTALLED_BY_ANNOTATION`")]
    pub const OWNER_ANNOTATION: &str = well_known::INSTALLED_BY_ANNOTATION;
    #[deprecated(note = "renamed to `well_known::INSTALLED_BY_HOST`")]
    pub const BY_HOST: &str = well_known::INSTALLED_BY_HOST;
    #[deprecated(note = "renamed to `well_known::INSTALLED_BY_CHART`")]
    pub const BY_CHART: &str = well_known::INSTALLED_BY_CHART;
}

#[deprecated(note = "moved to `well_known`")]
pub mod relayed {
    use crate::well_known;

    #[deprecated(note = "renamed to `well_known::RELAY_ANNOTATION`")]
    pub const ANNOTATION: &str = well_known::RELAY_ANNOTATION;
    #[deprecated(note = "renamed to `well_known::RELAY_RECORD_ANNOTATION`")]
    pub const RECORD: &str = well_known::RELAY_RECORD_ANNOTATION;
    #[deprecated(note = "renamed to `well_known::RELAY_PORT_PREFIX`")]
    pub const PORT_PREFIX: &str = well_known::RELAY_PORT_PREFIX;
    #[deprecated(note = "use `well_known::SLICE_MANAGED_BY_LABEL` and `well_known::RELAY_SLICE_MANAGER`")]
    pub const MANAGED_BY: (&str, &str) = (well_known::SLICE_MANAGED_BY_LABEL, well_known::RELAY_SLICE_MANAGER);

    #[deprecated(note = "renamed to `well_known::parse_relay_port_name`")]
    pub fn original_port(name: &str) -> Option<u16> {
        well_known::parse_relay_port_name(name)
    }

    #[deprecated(note = "it also rewrites names that merely contain a mark; use `snapshot_with_relays`")]
    pub fn unmarked(json: &str) -> String {
        json.replace(PORT_PREFIX, "relayed-").replace(MANAGED_BY.1, "relay")
    }
}

/// The deprecated part of [`crate::admission`], which re-exports it.
pub(crate) mod in_admission {
    #[deprecated(note = "renamed to `well_known::NAMESPACE_NAME_LABEL`")]
    pub const NAMESPACE_NAME: &str = crate::well_known::NAMESPACE_NAME_LABEL;
}
