//! The EndpointSlices that the controller writes.

use std::net::{IpAddr, SocketAddr};

use hookway_cluster::well_known::{
    RELAY_SLICE_MANAGER, SERVICE_NAME_LABEL, SLICE_MANAGED_BY_LABEL, parse_relay_port_name,
};
use hookway_cluster::{Key, Reflector, WatchSpec};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::{Client, ResourceExt};
use serde_json::{Value, json};

/// An EndpointSlice that the controller has written.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RelaySlice {
    pub(crate) name: String,
    /// The Service's original port that the slice relays. It is `None` for a temporary slice that lists the Service's
    /// pods while its port is being renamed.
    pub(crate) original_port: Option<u16>,
    /// The addresses of the replicas that serve that port.
    pub(crate) replicas: Vec<SocketAddr>,
}

impl RelaySlice {
    /// Reads `slice`, and returns it with the key of its Service. It is `None` if the slice names no Service.
    pub(crate) fn read(slice: &EndpointSlice) -> Option<(Key, Self)> {
        let service = Key::namespaced(&slice.namespace()?, slice.labels().get(SERVICE_NAME_LABEL)?);
        let port = slice.ports.iter().flatten().next();
        let original_port = port.and_then(|port| parse_relay_port_name(port.name.as_ref()?));
        let port_number = port.and_then(|port| u16::try_from(port.port?).ok());
        let replicas = slice.endpoints.iter().filter_map(|endpoint| {
            let ip: IpAddr = endpoint.addresses.first()?.parse().ok()?;
            Some(SocketAddr::new(ip, port_number?))
        });
        Some((service, Self { name: slice.name_any(), original_port, replicas: replicas.collect() }))
    }
}

/// Starts a watch of the controller's EndpointSlices in all namespaces.
pub(crate) fn watch_relay_slices(client: &Client) -> Reflector<EndpointSlice> {
    let selector = format!("{SLICE_MANAGED_BY_LABEL}={RELAY_SLICE_MANAGER}");
    Reflector::start(client, WatchSpec::of::<EndpointSlice>().labelled(&selector))
}

/// Builds the fields of an EndpointSlice that lists `replicas`, which must share one address family and one port.
pub(crate) fn slice_of_replicas(port_name: &str, replicas: &[SocketAddr]) -> Value {
    let endpoint = |replica: &SocketAddr| json!({"addresses": [replica.ip()], "conditions": {"ready": true}});
    json!({
        "addressType": if replicas.iter().all(SocketAddr::is_ipv4) { "IPv4" } else { "IPv6" },
        "ports": [{"name": port_name, "port": replicas.first().map(SocketAddr::port), "protocol": "TCP"}],
        "endpoints": replicas.iter().map(endpoint).collect::<Value>(),
    })
}
