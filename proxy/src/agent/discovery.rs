//! Finding the gateways and their roots, and starting a keeper for each gateway.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use hookway_base::supervisor;
use hookway_certs::published;
use hookway_cluster::Mirror;
use hookway_cluster::api::{ApiError, Connection};
use hookway_cluster::presence::{self, Peer};
use hookway_cluster::well_known::{ADDRESS_ANNOTATION, GATEWAY_ROLE};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tracing::warn;

use super::dialer::TlsConnector;
use super::state::Teller;
use super::{Agent, connector};

pub(super) async fn run(agent: Arc<Agent>) {
    let options = &agent.options;
    let given = BTreeSet::from_iter(options.servers.iter().cloned());
    let (sender, mut wanted) =
        watch::channel(if given.is_empty() { agent.credentials.stored_gateways() } else { given });
    if let Some(api) = options.api.clone() {
        supervisor::spawn_forever("the watch of gateways", follow_cluster(agent.clone(), api, sender.clone()));
    }
    let mut keepers = HashMap::<String, JoinHandle<()>>::new();
    while !options.shutdown.is_stopping() {
        agent.credentials.follow_files();
        keepers.retain(|_, keeper| !keeper.is_finished());
        let addresses = wanted.borrow_and_update().clone();
        for address in addresses {
            let start = |address: &String| {
                let connector = TlsConnector { agent: agent.clone(), address: address.clone() };
                let keeping = connector::run(agent.clone(), address.clone(), connector, wanted.clone());
                tokio::spawn(supervisor::supervised("the connection to a gateway", keeping))
            };
            keepers.entry(address).or_insert_with_key(start);
        }
        let _ = timeout(Duration::from_secs(1), wanted.changed()).await;
    }
}

async fn follow_cluster(agent: Arc<Agent>, api: Connection, wanted: watch::Sender<BTreeSet<String>>) {
    let (options, mut last_error) = (&agent.options, None);
    let mut roots = published::watch(&api.client, &options.namespace);
    let mut gateways =
        options.servers.is_empty().then(|| presence::watch_peers(&api.client, &options.namespace, GATEWAY_ROLE));
    loop {
        let read = async {
            if let Some(trust) = roots.object().await?.as_ref().and_then(published::read) {
                agent.credentials.remember(|memory| memory.learn(Teller::Cluster, trust));
            }
            if let Some(gateways) = &mut gateways {
                let addresses = addresses(gateways.objects().await?.values().map(Peer::of).collect());
                // A webhook that awaits this agent's tunnel can keep every gateway from writing its Lease.
                if !addresses.is_empty() {
                    agent.credentials.remember(|memory| memory.gateways.clone_from(&addresses));
                    wanted.send_if_modified(|wanted| std::mem::replace(wanted, addresses) != *wanted);
                }
            }
            Ok::<_, ApiError>(())
        };
        let error = read.await.err();
        match &error {
            Some(error) if wanted.borrow().is_empty() => agent.check.fail(format!("cannot find a gateway: {error}")),
            Some(error) if last_error.as_ref() != Some(error) => {
                warn!("{error}; using the gateways and roots already known")
            }
            _ => {}
        }
        last_error = error;
        tokio::select! {
            () = roots.changed() => {}
            Some(()) = OptionFuture::from(gateways.as_mut().map(Mirror::changed)) => {}
        }
    }
}

/// An expired Lease still counts: a gateway may be unable to renew it until an agent has connected.
fn addresses(mut gateways: Vec<Peer>) -> BTreeSet<String> {
    gateways.sort_by_key(|gateway| gateway.age);
    gateways.iter().filter_map(|gateway| gateway.fact(ADDRESS_ANNOTATION)).take(MAX_GATEWAYS).map(Into::into).collect()
}

pub(super) const MAX_GATEWAYS: usize = 64;
