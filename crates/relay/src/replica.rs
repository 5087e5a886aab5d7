//! One relay: it proves itself, announces itself, learns which ports are its own, and stands by to lead.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use hookway_base::{Check, Health, Shutdown, host, limits::Backoff, limits::LogThrottle};
use hookway_cluster::membership::{self, LeaseAnnotations, MemberLease, Peer, StaleLeases};
use hookway_cluster::well_known::RELAY_ROLE;
use hookway_cluster::{Key, Reflector};
use k8s_openapi::api::coordination::v1::Lease;
use kube::Client;
use metrics::gauge;
use tokio::sync::watch;
use tracing::{info, warn};

use crate::canary::Canary;
use crate::controller::{self, Controller, RelayScope};
use crate::leader::LeaderElection;
use crate::objects::RelaySlice;
use crate::writer::ObjectWriter;

pub struct RelayOptions {
    pub client: Client,
    pub namespace: String,
    /// Where API servers reach this relay's entrance.
    pub address: SocketAddr,
    /// Relay every Service that is called, and not only those that are annotated.
    pub relays_all: bool,
}

pub struct RelayReplica {
    options: RelayOptions,
    canary: Canary,
    ports: ArcSwap<HashMap<Key, u16>>,
}

impl RelayReplica {
    pub async fn start(options: RelayOptions, health: &Health, shutdown: &Shutdown) -> Result<Arc<Self>, String> {
        let canary = Canary::start(&options.namespace, options.address).await?;
        let relay = Arc::new(Self { options, canary, ports: ArcSwap::default() });
        let check = health.check("relay", "the API server to call its canary");
        hookway_base::supervisor::spawn_forever("the relay's assignments", relay.clone().follow_assignments());
        shutdown.spawn_with_cleanup(relay.clone().announce(check, shutdown.clone()));
        shutdown.spawn_with_cleanup(relay.clone().lead(shutdown.clone()));
        Ok(relay)
    }

    /// The port of `service` that connections to this relay are for.
    pub fn assigned_port(&self, service: &Key) -> Option<u16> {
        self.ports.load().get(service).copied()
    }

    /// The Service that stands for the canary, and where that listens.
    pub fn canary(&self) -> (Key, SocketAddr) {
        (self.canary.service.clone(), self.canary.address)
    }

    async fn follow_assignments(self: Arc<Self>) {
        let mut slices = controller::watch_own_slices(&self.options.client);
        loop {
            let (all, before) = (slices.objects().await.unwrap_or_default(), self.ports.load_full());
            let mut ports = HashMap::new();
            for (key, RelaySlice { original, relays, .. }) in all.values().filter_map(RelaySlice::of) {
                let Some(original) = original else { continue };
                // API servers go on dialling for a moment after this relay has been taken off a port.
                if relays.contains(&self.options.address)
                    || (before.get(&key) == Some(&original) && !ports.contains_key(&key))
                {
                    ports.insert(key, original);
                }
            }
            self.ports.store(ports.into());
            slices.changed().await;
        }
    }

    async fn announce(self: Arc<Self>, check: Check, shutdown: Shutdown) {
        let RelayOptions { client, namespace, address, .. } = &self.options;
        let presence =
            MemberLease { client: client.clone(), namespace: namespace.clone(), role: RELAY_ROLE, host: host::name() };
        let (facts, announced) = watch::channel(LeaseAnnotations::new());
        let proving = async {
            let mut backoff = Backoff::up_to(LONGEST_BACKOFF);
            loop {
                let result = self.canary.prove(client, *address).await;
                check.report(&result);
                facts.send_replace(
                    [result.clone().map_or_else(
                        |problem| (PROBLEM_FACT.into(), problem),
                        |()| (ADDRESS_FACT.into(), address.to_string()),
                    )]
                    .into(),
                );
                self.canary.clean_up(client, *address).await;
                match result {
                    Ok(()) => break info!("the API server reaches this relay at {address}"),
                    Err(_) => backoff.wait().await,
                }
            }
            std::future::pending().await
        };
        tokio::select! {
            () = proving => {}
            () = presence.keep_renewed(announced, &shutdown) => {}
        }
        presence.release().await;
        self.canary.clean_up(client, *address).await;
    }

    async fn lead(self: Arc<Self>, shutdown: Shutdown) {
        let RelayOptions { client, namespace, address, relays_all } = &self.options;
        let (mut leadership, writer) =
            (LeaderElection::new(client, namespace, format!("{} {address}", host::name())), ObjectWriter::new(client));
        let (mut backoff, complaints) =
            (Backoff::up_to(Duration::from_secs(2)), LogThrottle::once_in(Duration::from_secs(60)));
        let campaigning = async {
            loop {
                gauge!("hookway_relay_leader").set(0);
                match leadership.acquire().await {
                    Ok(()) => {
                        info!("this relay now runs the controller");
                        gauge!("hookway_relay_leader").set(1);
                        let choice = if *relays_all { RelayScope::All } else { RelayScope::Annotated };
                        tokio::select! {
                            error = leadership.hold() => warn!("this relay no longer runs the controller: {error}"),
                            () = remove_abandoned(client, namespace) => {}
                            () = Controller::start(client, namespace, choice).run(&writer) => {}
                        }
                    }
                    Err(error) if !error.is_conflict() && complaints.allows(&error.to_string()) => {
                        warn!("this relay cannot run the controller: {error}")
                    }
                    Err(_) => {}
                }
                backoff.wait().await;
            }
        };
        tokio::select! {
            () = campaigning => {}
            () = shutdown.draining() => {}
        }
        leadership.release().await;
    }
}

/// A relay whose node dies leaves its Lease behind.
async fn remove_abandoned(client: &Client, namespace: &str) {
    let (relays, mut unrenewed) = (watch_relays(client, namespace), StaleLeases::default());
    loop {
        tokio::time::sleep(Duration::from_secs(60)).await;
        let idle = unrenewed.observe(&relays.latest().unwrap_or_default());
        if let Err(error) = membership::remove_abandoned(client, namespace, &idle).await {
            warn!("{error}");
        }
    }
}

pub(crate) fn watch_relays(client: &Client, namespace: &str) -> Reflector<Lease> {
    membership::watch_peers(client, namespace, RELAY_ROLE)
}

/// The addresses of the live relays that have passed their canary, in order. An error says why there is none.
pub(crate) fn proven(leases: &BTreeMap<String, Lease>) -> Result<Vec<SocketAddr>, String> {
    let live = Vec::from_iter(leases.values().map(Peer::of).filter(|peer| peer.age < SILENCE_LIMIT));
    let mut addresses =
        Vec::from_iter(live.iter().filter_map(|peer| peer.annotation(ADDRESS_FACT)?.parse::<SocketAddr>().ok()));
    addresses.sort();
    addresses.dedup();
    // A slice has one family and one port. While those are being changed, the relays of the larger kind serve.
    let kind = |address: &SocketAddr| (address.is_ipv4(), address.port());
    let Some(commonest) =
        addresses.iter().map(kind).max_by_key(|one| addresses.iter().filter(|other| kind(other) == *one).count())
    else {
        let problem =
            live.iter().find_map(|peer| Some(format!(": on {}, {}", peer.host, peer.annotation(PROBLEM_FACT)?)));
        return Err(format!("no relay has passed its canary{}", problem.unwrap_or(" yet".into())));
    };
    Ok(addresses.into_iter().filter(|address| kind(address) == commonest).take(MAX_RELAYS).collect())
}

const ADDRESS_FACT: &str = "hookway.dev/address";
const PROBLEM_FACT: &str = "hookway.dev/problem";
/// Two renewals of its Lease have been missed.
const SILENCE_LIMIT: Duration = Duration::from_secs(25);
const LONGEST_BACKOFF: Duration = Duration::from_secs(20);
const MAX_RELAYS: usize = 100;
