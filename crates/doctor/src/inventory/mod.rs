//! What the doctor reads from the cluster, in the form in which the checks use it.
//!
//! `objects` declares the fields that are decoded, and `read` and `read_workloads` make the requests. `pods` is
//! separate because listing every pod is slow, so it runs while the webhooks are being probed.

pub(crate) mod gateways;
pub(crate) mod objects;
pub(crate) mod pods;

mod read;
mod read_workloads;
mod workload;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use hookway_cluster::admission::Labels;
use hookway_cluster::api::ApiError;
use hookway_cluster::callers::CustomResource;
use hookway_cluster::membership::{Peer, api_server_host};
use hookway_cluster::well_known::{KUBERNETES_SERVICE, NAMESPACE_NAME_LABEL};
use hookway_cluster::{Key, Snapshot};
use k8s_openapi::api::coordination::v1::Lease;

use self::objects::{PartialMetadata, PodController};
pub(crate) use self::read::read_inventory;
pub(crate) use self::workload::{Controller, Workload, WorkloadFault};
use crate::api_server::version::ServerVersion;
use crate::webhook::Webhook;

/// Everything that the doctor reads from the cluster before it probes.
pub(crate) struct Inventory {
    pub(crate) server_version: Option<ServerVersion>,
    pub(crate) webhooks: Vec<Webhook>,
    /// The resource of every CRD, whether or not it has a conversion webhook.
    pub(crate) custom_resources: Vec<CustomResource>,
    /// Every Node, and the Services that are called and `default/kubernetes`, with their endpoints.
    pub(crate) snapshot: Snapshot,
    /// The pods behind each of those Services that has any.
    pub(crate) workloads: BTreeMap<Key, Workload>,
    pub(crate) ca_injector: CaInjector,
    /// Whether the Nodes' labels show that a cloud provider runs the control plane.
    pub(crate) is_managed: bool,
    /// The `podCIDRs` of all Nodes.
    pub(crate) pod_cidrs: BTreeSet<String>,
    /// They are sorted by name.
    pub(crate) namespaces: Vec<PartialMetadata>,
    pub(crate) daemon_sets: Vec<PodController>,
    pub(crate) api_server_leases: Vec<Lease>,
    /// The Leases in Hookway's namespace: those of its processes, and the gateways' lists of agents.
    pub(crate) hookway_leases: Vec<Lease>,
    /// The data of the ConfigMap in which the API server publishes its front-proxy settings for aggregated APIs.
    pub(crate) authentication_config: Option<BTreeMap<String, String>>,
    /// The errors of reads that only some checks need. Those checks see no objects of that kind.
    pub(crate) failed_reads: Vec<ApiError>,
}

/// The state of cert-manager's cainjector, which fills in the `caBundle` of the objects that ask for that.
pub(crate) enum CaInjector {
    /// No object asks for it, or Deployments cannot be listed.
    Unknown,
    Missing,
    /// It has no ready pod.
    Down(Workload),
    Running(Workload),
}

impl CaInjector {
    pub(crate) fn workload(&self) -> Option<&Workload> {
        match self {
            Self::Down(workload) | Self::Running(workload) => Some(workload),
            Self::Unknown | Self::Missing => None,
        }
    }
}

impl Inventory {
    /// The labels of a namespace. If the namespace was not read, that is only the label with its name.
    pub(crate) fn namespace_labels(&self, name: &str) -> Labels {
        let index = self.namespaces.binary_search_by(|namespace| namespace.name.as_str().cmp(name));
        let mut labels = index.map(|index| self.namespaces[index].labels.clone()).unwrap_or_default();
        labels.insert(NAMESPACE_NAME_LABEL.into(), name.into());
        labels
    }

    pub(crate) fn node_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let nodes = self.snapshot.node_names().filter_map(|name| self.snapshot.node(name.as_str()));
        nodes.flat_map(|node| node.ips.iter().copied())
    }

    /// The names of the API servers' hosts, each with the time since an API server there last renewed a Lease.
    pub(crate) fn api_server_hosts(&self) -> BTreeMap<String, Duration> {
        let mut hosts = BTreeMap::new();
        for lease in &self.api_server_leases {
            let Some(host) = api_server_host(lease) else { continue };
            let age = Peer::of(lease).age;
            let youngest = hosts.entry(host).or_insert(age);
            *youngest = age.min(*youngest);
        }
        hosts
    }

    /// The addresses that the API servers advertise as the endpoints of `default/kubernetes`.
    pub(crate) fn api_server_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let slices = self.snapshot.slices_of(KUBERNETES_SERVICE);
        slices.iter().flat_map(|slice| &slice.endpoints).map(|endpoint| endpoint.ip)
    }
}

/// The label that cert-manager's chart and manifests put on the cainjector's Deployment.
pub(crate) const CAINJECTOR_LABEL: (&str, &str) = ("app.kubernetes.io/component", "cainjector");
