//! Asking the API server whether an address belongs to a pod. Pods are not watched, so the snapshot cannot say.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hookway_base::lock;
use hookway_cluster::{Key, api};
use kube::Client;
use kube::api::{ListParams, Request};
use serde::Deserialize;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::route::RouteEndpoint;

/// Finds pods by their address.
///
/// It caches each answer for [`CACHE_TTL`], and at most [`MAX_CACHED`] at once. While the cache is full it refuses new
/// addresses, so that bound also limits the rate of API calls.
pub(super) struct PodLookup {
    client: Client,
    cache: Mutex<HashMap<IpAddr, CachedLookup>>,
}

impl PodLookup {
    pub(super) fn new(client: Client) -> Self {
        Self { client, cache: Mutex::default() }
    }

    /// Returns `address` as an endpoint if it belongs to a pod that has not finished.
    pub(super) async fn find(&self, address: SocketAddr) -> Result<Option<RouteEndpoint>, String> {
        let result = self.cache_entry(address.ip())?;
        let pods = result.get_or_init(|| self.list_pods(address.ip())).await.as_ref()?;
        let pod = pods.iter().find(|pod| pod.owns_port(address.port()));
        Ok(pod.map(|pod| RouteEndpoint::new(address, pod.node_name.as_deref().map(Key::global))))
    }

    fn cache_entry(&self, ip: IpAddr) -> Result<Arc<OnceCell<LookupResult>>, String> {
        let mut cache = lock(&self.cache);
        cache.retain(|_, lookup| lookup.started.elapsed() < CACHE_TTL);
        if cache.len() >= MAX_CACHED && !cache.contains_key(&ip) {
            return Err("too many unknown addresses at once; try again shortly".into());
        }
        let lookup =
            cache.entry(ip).or_insert_with(|| CachedLookup { started: Instant::now(), result: Arc::default() });
        Ok(lookup.result.clone())
    }

    async fn list_pods(&self, ip: IpAddr) -> LookupResult {
        // A finished pod keeps its address in its status after another pod has been given that address.
        let selector = format!("status.podIP={ip},status.phase!=Succeeded,status.phase!=Failed");
        // The API server answers a list at resourceVersion 0 from its cache, without reading every pod from etcd.
        let params = ListParams::default().fields(&selector).match_any();
        let request = Request::new("/api/v1/pods").list(&params).map_err(|error| error.to_string())?;
        let list: PodNetworkList =
            api::call("list", "pods", self.client.request(request)).await.map_err(|error| error.to_string())?;
        Ok(list.items.into_iter().flatten().filter_map(|pod| pod.spec).collect())
    }
}

struct CachedLookup {
    started: Instant,
    /// All dials of the address share this, and so share one API call.
    result: Arc<OnceCell<LookupResult>>,
}

type LookupResult = Result<Vec<PodNetworkSpec>, String>;

/// The fields of a PodList that a look-up reads.
#[derive(Deserialize)]
struct PodNetworkList {
    items: Option<Vec<PodNetwork>>,
}

#[derive(Deserialize)]
struct PodNetwork {
    spec: Option<PodNetworkSpec>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PodNetworkSpec {
    node_name: Option<String>,
    host_network: Option<bool>,
    containers: Option<Vec<ContainerPorts>>,
    init_containers: Option<Vec<ContainerPorts>>,
}

#[derive(Deserialize)]
struct ContainerPorts {
    ports: Option<Vec<DeclaredPort>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct DeclaredPort {
    #[serde(default)]
    container_port: i32,
}

impl PodNetworkSpec {
    /// Whether `port` at the pod's address is the pod's own.
    ///
    /// A pod on the host network shares its address with the node's services, so it has only the ports it declares.
    fn owns_port(&self, port: u16) -> bool {
        if self.host_network != Some(true) {
            return true;
        }
        let containers = self.containers.iter().chain(&self.init_containers).flatten();
        containers
            .flat_map(|container| container.ports.iter().flatten())
            .any(|declared| declared.container_port == i32::from(port))
    }
}

const CACHE_TTL: Duration = Duration::from_secs(5);
const MAX_CACHED: usize = 100;

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_on_the_host_network_owns_only_the_ports_that_it_declares() {
        let spec = |host_network| {
            PodNetworkSpec::deserialize(json!({
                "hostNetwork": host_network,
                "containers": [{"name": "a", "ports": [{"containerPort": 8080}]}, {"name": "b"}],
                "initContainers": [{"name": "sidecar", "ports": [{"containerPort": 9090}]}],
            }))
            .unwrap()
        };
        assert_eq!([8080, 9090, 22].map(|port| spec(true).owns_port(port)), [true, true, false]);
        assert!(spec(false).owns_port(22));
    }
}
