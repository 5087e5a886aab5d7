//! Asking the API server whether an address is a pod's.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hookway_base::lock;
use hookway_cluster::{Key, api};
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use kube::{Api, Client};
use tokio::sync::OnceCell;
use tokio::time::Instant;

use crate::gateway::route::RouteEndpoint;

/// Answers are kept briefly, and at most [`MAX_CACHED`] at once. That one bound also limits the rate of look-ups.
pub(crate) struct PodLookup {
    api: Api<Pod>,
    cache: Mutex<HashMap<IpAddr, Lookup>>,
}

/// When it was asked, and the answer that all who wait for it share.
type Lookup = (Instant, Arc<OnceCell<Answer>>);
type Answer = Result<Vec<Found>, String>;

struct Found {
    node: Option<Key>,
    /// For a pod on the host network, whose address also has the node's own services on it.
    only_ports: Option<Vec<i32>>,
}

impl PodLookup {
    pub(crate) fn new(client: Client) -> Self {
        Self { api: Api::all(client), cache: Mutex::default() }
    }

    pub(crate) async fn find(&self, address: SocketAddr) -> Result<Option<RouteEndpoint>, String> {
        let answer = {
            let mut cache = lock(&self.cache);
            cache.retain(|_, (asked, _)| asked.elapsed() < LIFETIME);
            if cache.len() >= MAX_CACHED && !cache.contains_key(&address.ip()) {
                return Err("too many unknown addresses at once; try again shortly".into());
            }
            cache.entry(address.ip()).or_insert_with(|| (Instant::now(), Arc::default())).1.clone()
        };
        let pods = answer.get_or_init(|| self.ask(address.ip())).await.as_ref()?;
        let listens = |pod: &&Found| pod.only_ports.as_ref().is_none_or(|ports| ports.contains(&address.port().into()));
        Ok(pods.iter().find(listens).map(|pod| RouteEndpoint::at(address, pod.node.clone())))
    }

    async fn ask(&self, ip: IpAddr) -> Answer {
        // A finished pod keeps its address in its status after another pod has been given it.
        let selector = format!("status.podIP={ip},status.phase!=Succeeded,status.phase!=Failed");
        // Version 0 is answered from the API server's memory, without reading every pod from etcd.
        let params = ListParams::default().fields(&selector).match_any();
        let pods = api::call("list", "pods", self.api.list(&params)).await.map_err(|error| error.to_string())?;
        let found = pods.into_iter().filter_map(|pod| pod.spec).map(|spec| {
            let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
            let ports =
                containers.flat_map(|container| container.ports.iter().flatten()).map(|port| port.container_port);
            Found {
                only_ports: (spec.host_network == Some(true)).then(|| ports.collect()),
                node: spec.node_name.as_deref().map(Key::global),
            }
        });
        Ok(found.collect())
    }
}

const LIFETIME: Duration = Duration::from_secs(5);
const MAX_CACHED: usize = 100;
