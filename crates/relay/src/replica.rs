//! One replica of the relay, and its three background tasks.

use std::collections::HashMap;
use std::future::pending;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use hookway_base::limits::{Backoff, LogThrottle};
use hookway_base::{Check, Health, Shutdown, host, supervisor};
use hookway_cluster::Key;
use hookway_cluster::membership::{LeaseAnnotations, MemberLease};
use hookway_cluster::well_known::RELAY_ROLE;
use kube::Client;
use metrics::gauge;
use tokio::sync::watch;
use tracing::{info, warn};

use crate::canary::Canary;
use crate::controller::{Controller, RelayScope};
use crate::leader::LeaderElection;
use crate::members;
use crate::slices::{RelaySlice, watch_relay_slices};
use crate::writer::ObjectWriter;

/// The settings of a [`RelayReplica`].
pub struct RelayOptions {
    pub client: Client,
    /// Hookway's own namespace, which holds the Leases and the canary's objects.
    pub namespace: String,
    /// The address at which API servers reach this replica's SNI listener.
    pub address: SocketAddr,
    /// Whether to relay every Service that the API server calls, and not only those that are annotated.
    pub relays_all: bool,
}

/// This process's part in the relay.
///
/// It proves that the API server can reach it, publishes its address, tracks which ports it has been assigned, and runs
/// the controller whenever it is the leader.
pub struct RelayReplica {
    options: RelayOptions,
    canary: Canary,
    /// The original port that this replica serves for each relayed Service.
    assigned_ports: ArcSwap<HashMap<Key, u16>>,
}

impl RelayReplica {
    /// Starts the replica's tasks, and adds a readiness check that passes once the API server has called its canary.
    pub async fn start(options: RelayOptions, health: &Health, shutdown: &Shutdown) -> Result<Arc<Self>, String> {
        let canary = Canary::start(&options.namespace, options.address).await?;
        let replica = Arc::new(Self { options, canary, assigned_ports: ArcSwap::default() });
        let check = health.check("relay", "the API server to call its canary");
        supervisor::spawn_forever("the relay's assignments", replica.clone().track_assigned_ports());
        shutdown.spawn_with_cleanup(replica.clone().maintain_lease(check, shutdown.clone()));
        shutdown.spawn_with_cleanup(replica.clone().run_for_leader(shutdown.clone()));
        Ok(replica)
    }

    /// The port of `service` to which this replica forwards connections, if the controller has assigned it one.
    ///
    /// The SNI names only the Service, so each replica serves just one of its ports.
    pub fn assigned_port(&self, service: &Key) -> Option<u16> {
        self.assigned_ports.load().get(service).copied()
    }

    /// The canary's Service, and the loopback address to which the SNI listener must forward connections for it.
    pub fn canary(&self) -> (Key, SocketAddr) {
        (self.canary.service.clone(), self.canary.local_address)
    }

    /// Keeps `assigned_ports` up to date with the controller's EndpointSlices.
    async fn track_assigned_ports(self: Arc<Self>) {
        let mut reflector = watch_relay_slices(&self.options.client);
        loop {
            let slices = reflector.objects().await.unwrap_or_default();
            let previous = self.assigned_ports.load_full();
            let mut ports = HashMap::new();
            for (service, slice) in slices.values().filter_map(RelaySlice::read) {
                let Some(port) = slice.original_port else { continue };
                // API servers go on dialling a replica for a moment after it has been taken off a port. So it keeps
                // serving that port until it is assigned another.
                let keeps_previous = previous.get(&service) == Some(&port) && !ports.contains_key(&service);
                if slice.replicas.contains(&self.options.address) || keeps_previous {
                    ports.insert(service, port);
                }
            }
            self.assigned_ports.store(ports.into());
            reflector.changed().await;
        }
    }

    /// Renews this replica's Lease until the drain, with the latest result of the canary in it.
    async fn maintain_lease(self: Arc<Self>, check: Check, shutdown: Shutdown) {
        let RelayOptions { client, namespace, .. } = &self.options;
        let lease =
            MemberLease { client: client.clone(), namespace: namespace.clone(), role: RELAY_ROLE, host: host::name() };
        let (sender, receiver) = watch::channel(LeaseAnnotations::new());
        let probing = async {
            self.probe_until_reachable(&check, &sender).await;
            pending().await
        };
        tokio::select! {
            () = probing => {}
            () = lease.keep_renewed(receiver, &shutdown) => {}
        }
        lease.release().await;
        self.canary.delete_objects(client).await;
    }

    async fn probe_until_reachable(&self, check: &Check, lease_annotations: &watch::Sender<LeaseAnnotations>) {
        let RelayOptions { client, address, .. } = &self.options;
        let mut backoff = Backoff::up_to(MAX_CANARY_BACKOFF);
        loop {
            let result = self.canary.probe(client).await;
            check.report(&result);
            lease_annotations.send_replace(members::lease_annotations(*address, &result));
            self.canary.delete_objects(client).await;
            if result.is_ok() {
                info!("the API server reaches this relay at {address}");
                return;
            }
            backoff.wait().await;
        }
    }

    /// Takes part in the leader election until the drain, and then hands over to a successor.
    async fn run_for_leader(self: Arc<Self>, shutdown: Shutdown) {
        let RelayOptions { client, namespace, address, .. } = &self.options;
        let mut election = LeaderElection::new(client, namespace, format!("{} {address}", host::name()));
        tokio::select! {
            () = self.lead_whenever_elected(&mut election) => {}
            () = shutdown.draining() => {}
        }
        election.release().await;
    }

    async fn lead_whenever_elected(&self, election: &mut LeaderElection) {
        let RelayOptions { client, namespace, relays_all, .. } = &self.options;
        let scope = if *relays_all { RelayScope::All } else { RelayScope::Annotated };
        let writer = ObjectWriter::new(client);
        let mut backoff = Backoff::up_to(Duration::from_secs(2));
        let log_throttle = LogThrottle::once_in(Duration::from_secs(60));
        loop {
            gauge!(LEADER_METRIC).set(0);
            match election.acquire().await {
                Ok(()) => {
                    info!("this relay now runs the controller");
                    gauge!(LEADER_METRIC).set(1);
                    tokio::select! {
                        error = election.renew_until_lost() => {
                            warn!("this relay no longer runs the controller: {error}");
                        }
                        () = members::remove_abandoned_leases(client, namespace) => {}
                        () = Controller::start(client, namespace, scope).run(&writer) => {}
                    }
                }
                // Another replica won the election.
                Err(error) if error.is_conflict() => {}
                Err(error) => {
                    if log_throttle.allows(&error.throttle_key()) {
                        warn!("this relay cannot run the controller: {error}");
                    }
                }
            }
            backoff.wait().await;
        }
    }
}

const LEADER_METRIC: &str = "hookway_relay_leader";
const MAX_CANARY_BACKOFF: Duration = Duration::from_secs(20);
