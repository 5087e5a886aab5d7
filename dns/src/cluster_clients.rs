//! The addresses of the cluster's own pods and nodes, for which names are forwarded even if they are not private.
//!
//! Most clusters have only private addresses, and a watch of every pod is costly. So nothing is read until
//! the server listens on a public address, or a client with one asks for a name outside the cluster.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use hookway_base::files::{self, Listing};
use hookway_base::{supervisor, yaml};
use hookway_cluster::{Reflector, WatchSpec};
use ipnet::IpNet;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::Client;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use crate::network::is_private;

/// The public addresses of a cluster's pods and nodes.
pub struct ClusterClients {
    source: ClientSource,
    started_at: OnceLock<Instant>,
    /// Sorted, and without overlaps. It is `None` until the first read has ended.
    ranges: Arc<ArcSwapOption<Vec<IpNet>>>,
}

enum ClientSource {
    Api(Client),
    Manifests(Vec<PathBuf>),
}

impl ClusterClients {
    /// Will watch the cluster's Nodes and Pods.
    pub fn from_api(client: Client) -> Self {
        Self::new(ClientSource::Api(client))
    }

    /// Will follow the Nodes and Pods in the manifests under `roots`.
    pub fn from_manifests(roots: Vec<PathBuf>) -> Self {
        Self::new(ClientSource::Manifests(roots))
    }

    /// Starts to read the addresses now if this host has a public one, since the cluster's pods then probably do too.
    ///
    /// The first query of such a pod would otherwise get no reply.
    pub fn prepare_for(&self, own_addresses: &[IpAddr]) {
        if own_addresses.iter().any(|ip| !is_private(*ip)) {
            self.start_reading();
        }
    }

    pub(crate) fn contains(&self, ip: IpAddr) -> bool {
        self.ranges.load().as_ref().is_some_and(|ranges| {
            let after = ranges.partition_point(|range| range.network() <= ip);
            after > 0 && ranges[after - 1].contains(&ip)
        })
    }

    /// Starts to read the addresses if that has not been done, and returns whether they may be known in a moment.
    pub(crate) fn start_reading(&self) -> bool {
        let started_at = self.started_at.get_or_init(|| {
            info!("reading the public addresses of the cluster's pods and nodes, so that they may use DNS");
            let ranges = self.ranges.clone();
            match &self.source {
                ClientSource::Api(client) => {
                    supervisor::spawn_forever("the watch of DNS clients", watch(client.clone(), ranges))
                }
                ClientSource::Manifests(roots) => {
                    let roots = roots.clone();
                    tokio::task::spawn_blocking(move || follow(roots, ranges));
                }
            }
            Instant::now()
        });
        self.ranges.load().is_none() && started_at.elapsed() < FIRST_READ_TIMEOUT
    }

    fn new(source: ClientSource) -> Self {
        Self { source, started_at: OnceLock::new(), ranges: Arc::default() }
    }
}

async fn watch(client: Client, ranges: Arc<ArcSwapOption<Vec<IpNet>>>) {
    let start = |spec| Reflector::<PublicRanges>::start(&client, spec);
    let [mut nodes, mut pods] = [WatchSpec::of::<Node>(), WatchSpec::of::<Pod>()].map(start);
    loop {
        // A watch logs its own failure. The other kind's addresses are of use without it.
        let objects = [nodes.objects().await, pods.objects().await].into_iter().flatten();
        let found: Vec<_> =
            objects.flat_map(|all| all.values().flat_map(|one| one.0.clone()).collect::<Vec<_>>()).collect();
        ranges.store(Some(sorted(&found)));
        sleep(UPDATE_INTERVAL).await;
        tokio::select! {
            () = nodes.changed() => {}
            () = pods.changed() => {}
        }
    }
}

fn follow(roots: Vec<PathBuf>, ranges: Arc<ArcSwapOption<Vec<IpNet>>>) {
    let load = move |listing: &Listing| {
        // The snapshot is read from the same files, and reports what is wrong with them.
        let texts = listing.paths().filter_map(|path| files::read_text(path).ok());
        let documents: Vec<_> = texts.filter_map(|text| yaml::parse(&text).ok()).flatten().collect();
        let objects = documents.iter().flat_map(|one| one["items"].as_array().into_iter().flatten().chain([one]));
        let clients = objects.filter(|object| matches!(object["kind"].as_str(), Some("Node" | "Pod")));
        ranges.store(Some(sorted(&clients.flat_map(|object| PublicRanges::from(object.clone()).0).collect())));
    };
    match Listing::of(&roots) {
        Ok(listing) => {
            load(&listing);
            files::follow(roots, listing, move |listing| listing.into_iter().for_each(&load));
        }
        Err(error) => warn!("{error}"),
    }
}

fn sorted(ranges: &Vec<IpNet>) -> Arc<Vec<IpNet>> {
    let mut merged = IpNet::aggregate(ranges);
    merged.sort();
    merged.into()
}

/// The addresses and pod ranges of one Node or Pod that are not private.
#[derive(Clone, Deserialize)]
#[serde(from = "Value")]
struct PublicRanges(Vec<IpNet>);

impl From<Value> for PublicRanges {
    fn from(object: Value) -> Self {
        let (spec, status) = (&object["spec"], &object["status"]);
        // A pod that has finished keeps its address in its status, though that may have gone to someone else.
        if matches!(status["phase"].as_str(), Some("Succeeded" | "Failed")) {
            return Self(Vec::new());
        }
        let cidrs = spec["podCIDRs"].as_array().into_iter().flatten().chain([&spec["podCIDR"]]);
        let cidrs = cidrs.filter_map(|cidr| cidr.as_str()?.parse::<IpNet>().ok());
        let listed = [("addresses", "address"), ("podIPs", "ip")].into_iter().flat_map(|(list, field)| {
            status[list]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(move |item| item[field].as_str()?.parse::<IpAddr>().ok())
        });
        Self(cidrs.chain(listed.map(IpNet::from)).filter(|range| !is_private(range.network())).collect())
    }
}

const FIRST_READ_TIMEOUT: Duration = Duration::from_secs(10);
/// The shortest time between two updates, each of which visits every pod.
const UPDATE_INTERVAL: Duration = Duration::from_millis(200);
