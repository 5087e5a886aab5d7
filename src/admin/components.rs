//! The running parts of the process, and the status that the admin server reports for them.

use std::sync::Arc;

use hookway_base::host;
use hookway_certs::Certs;
use hookway_cluster::status::{CertificateStatus, ClusterStatus, Status};
use hookway_cluster::{Cluster, Kind, data_age};
use hookway_injector::Definitions;
use hookway_proxy::{Agent, Gateway};

use super::peers::Peers;
use super::suspensions::Suspensions;

/// Handles to what has been started. A field is `None` if no role of this process uses it.
pub(crate) struct Components {
    pub(crate) cluster: Option<Cluster>,
    pub(crate) gateway: Option<Arc<Gateway>>,
    /// The certificates of the tunnel, the injector and DNS over TLS.
    pub(crate) certs: Option<Certs>,
    /// The certificates of the egress listener.
    pub(crate) egress_certs: Option<Certs>,
    /// The injector's sidecar definitions.
    pub(crate) definitions: Option<Definitions>,
    pub(crate) agent: Option<Arc<Agent>>,
    pub(crate) peers: Option<Peers>,
    pub(crate) suspensions: Option<Suspensions>,
}

impl Components {
    /// The document for `/status`. The caller fills in what belongs to the process as a whole.
    pub(super) fn status(&self) -> Status {
        let injector = self.definitions.as_ref().map(Definitions::status);
        let own_fingerprint = injector.as_ref().and_then(|injector| injector.fingerprint.as_deref());
        let data_age_seconds = data_age(self.cluster.as_ref()).as_secs_f64().ceil() as u64;
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            host: Some(host::name()),
            data_age_seconds,
            cluster: self.cluster.as_ref().map(|cluster| cluster_status(cluster, data_age_seconds)),
            certificates: self.certs.as_ref().and_then(certificate_status),
            egress_certificates: self.egress_certs.as_ref().and_then(certificate_status),
            proxy: self.gateway.as_ref().map(|gateway| gateway.proxy_status()),
            agent: self.agent.as_ref().map(|agent| agent.agent_status()),
            gateways: self.peers.as_ref().and_then(Peers::gateways),
            injectors: self.peers.as_ref().and_then(|peers| peers.injectors(own_fingerprint)),
            injector,
            suspensions: self.suspensions.as_ref().and_then(Suspensions::current),
            ..Status::default()
        }
    }
}

fn cluster_status(cluster: &Cluster, data_age_seconds: u64) -> ClusterStatus {
    let snapshot = cluster.load();
    ClusterStatus {
        data_age_seconds,
        services: snapshot.count(Kind::Service),
        endpoint_slices: snapshot.count(Kind::EndpointSlice),
        nodes: snapshot.count(Kind::Node),
    }
}

fn certificate_status(certs: &Certs) -> Option<CertificateStatus> {
    Some(certs.state()?.certificate_status())
}
