//! Finds the gateways and their roots, and starts a connector for each gateway.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use hookway_base::supervisor;
use hookway_certs::published;
use hookway_cluster::Reflector;
use hookway_cluster::api::{ApiError, Connection};
use hookway_cluster::membership::{self, Peer};
use hookway_cluster::well_known::{ADDRESS_ANNOTATION, GATEWAY_ROLE, SERVER_NAME_ANNOTATION};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tracing::warn;

use super::connector;
use super::context::AgentContext;
use super::dialer::TlsDialer;
use super::gateways::MAX_GATEWAYS;
use super::state::TrustSource;

/// Keeps a connector running for each known gateway, and polls the agent's own files, until the agent is stopping.
///
/// The gateways are those of `--server`. Without any, they are the stored ones until their Leases have been read.
pub(super) async fn run(context: Arc<AgentContext>) {
    let options = &context.options;
    let initial_gateways = if options.servers.is_empty() {
        context.credentials.stored_gateways()
    } else {
        options.servers.iter().cloned().collect()
    };
    let (sender, mut known_gateways) = watch::channel(initial_gateways);
    if let Some(api) = options.api.clone() {
        supervisor::spawn_forever("the watch of gateways", watch_cluster(context.clone(), api, sender.clone()));
    }
    let mut connectors = HashMap::<String, JoinHandle<()>>::new();
    while !options.shutdown.is_stopping() {
        context.credentials.reload_files();
        connectors.retain(|_, task| !task.is_finished());
        let addresses = known_gateways.borrow_and_update().clone();
        for address in addresses {
            if connectors.contains_key(&address) {
                continue;
            }
            let dialer = TlsDialer { context: context.clone(), address: address.clone() };
            let connector = connector::run(context.clone(), address.clone(), dialer, known_gateways.clone());
            connectors.insert(address, tokio::spawn(supervisor::supervised("the connection to a gateway", connector)));
        }
        let _ = timeout(POLL_INTERVAL, known_gateways.changed()).await;
    }
}

/// Watches the ConfigMap with the gateways' roots, and their Leases unless `--server` is given. It never returns.
async fn watch_cluster(context: Arc<AgentContext>, api: Connection, known_gateways: watch::Sender<BTreeSet<String>>) {
    let options = &context.options;
    let mut roots = published::watch(&api.client, &options.namespace);
    let mut leases = if options.servers.is_empty() {
        Some(membership::watch_peers(&api.client, &options.namespace, GATEWAY_ROLE))
    } else {
        None
    };
    let mut last_error = None;
    loop {
        let read = async {
            if let Some(bundle) = roots.object().await?.as_ref().and_then(published::read) {
                context.credentials.update_trust(TrustSource::Cluster, bundle);
            }
            if let Some(leases) = &mut leases {
                let addresses = advertised_addresses(leases.objects().await?.values().map(Peer::of).collect());
                // An empty list is ignored, because a webhook that needs this agent's tunnel can keep every gateway
                // from writing its Lease.
                if !addresses.is_empty() {
                    context.credentials.store_gateways(&addresses);
                    if *known_gateways.borrow() != addresses {
                        known_gateways.send_replace(addresses);
                    }
                }
            }
            Ok::<_, ApiError>(())
        };
        let error = read.await.err();
        if let Some(error) = &error {
            if known_gateways.borrow().is_empty() {
                context.gateways.report_discovery_error(error);
            } else if last_error.as_ref() != Some(error) {
                warn!("{error}; using the gateways and roots already known");
            }
        }
        last_error = error;
        tokio::select! {
            () = roots.changed() => {}
            Some(()) = OptionFuture::from(leases.as_mut().map(Reflector::changed)) => {}
        }
    }
}

/// Returns the addresses in the most recently renewed Leases. An expired Lease still counts, because a gateway may be
/// unable to renew it until an agent has connected.
fn advertised_addresses(mut gateways: Vec<Peer>) -> BTreeSet<String> {
    gateways.sort_by_key(|gateway| gateway.age);
    let address = |gateway: &Peer| {
        let address = gateway.annotation(ADDRESS_ANNOTATION)?;
        Some(
            gateway
                .annotation(SERVER_NAME_ANNOTATION)
                .map_or_else(|| address.into(), |name| format!("{name}@{address}")),
        )
    };
    gateways.iter().filter_map(address).take(MAX_GATEWAYS).collect()
}

/// How often the agent's files are read again, and connectors that have ended are noticed.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
