//! Building the document that `/status` serves.

use hookway_base::host;
use hookway_certs::Certs;
use hookway_cluster::status::{CertificateStatus, ClusterStatus, Status};
use hookway_cluster::{Cluster, Kind, data_age};
use hookway_injector::Definitions;

use super::components::Components;
use super::peers::Peers;

/// The status of this host and of `components`. The caller fills in the roles, the listeners and the readiness.
pub(super) fn of_components(components: &Components) -> Status {
    let injector = components.definitions.as_ref().map(Definitions::status);
    let own_fingerprint = injector.as_ref().and_then(|injector| injector.fingerprint.as_deref());
    let data_age_seconds = data_age(components.cluster.as_ref()).as_secs_f64().ceil() as u64;
    Status {
        version: env!("CARGO_PKG_VERSION").into(),
        host: Some(host::name()),
        data_age_seconds,
        cluster: components.cluster.as_ref().map(|cluster| cluster_status(cluster, data_age_seconds)),
        certificates: components.certs.as_ref().and_then(certificate_status),
        egress_certificates: components.egress_certs.as_ref().and_then(certificate_status),
        proxy: components.gateway.as_ref().map(|gateway| gateway.proxy_status()),
        agent: components.agent.as_ref().map(|agent| agent.agent_status()),
        gateways: components.peers.as_ref().and_then(Peers::gateways),
        injectors: components.peers.as_ref().and_then(|peers| peers.injectors(own_fingerprint)),
        injector,
        ..Status::default()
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
