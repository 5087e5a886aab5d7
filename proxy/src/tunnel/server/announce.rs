//! What a gateway tells the cluster: its address in a Lease, the roots in a ConfigMap, and whether it is ready.

use std::sync::Arc;
use std::time::Duration;

use hookway_base::{Check, Health, Throttle, host, supervisor};
use hookway_certs::published::{self, Standing};
use hookway_certs::rotation::Progress;
use hookway_certs::{CertState, Trust};
use hookway_cluster::Mirror;
use hookway_cluster::api::ApiError;
use hookway_cluster::presence::{self, Facts, Peer, Presence, Unrenewed};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Client;
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::warn;

use super::listener::TunnelServer;
use crate::gateway::attempts::RouteMode;
use crate::tunnel::{ADDRESS_ANNOTATION, GATEWAY_ROLE};

pub(super) fn start(hub: &Arc<TunnelServer>, advertise: String, namespace: String, health: &Health) {
    if hub.gateway.options.route == RouteMode::Tunnel {
        let check = health.check("tunnel", "an agent to connect");
        supervisor::spawn_forever("the check for an agent", require_an_agent(hub.clone(), check));
    }
    let in_cluster = hub.gateway.options.client.clone().map(|client| (client, health.check("published roots", "a CA")));
    let hub = hub.clone();
    supervisor::spawn("the gateway's Lease and roots", async move {
        let (facts, announced) = watch::channel(facts(&advertise, &Progress::default()));
        let Some((client, check)) = in_cluster else { return report(&hub, &advertise, &facts).await };
        // A stop leaves the Lease: after a cold start, a webhook may block writing it until agents have used it.
        let presence =
            Presence { client: client.clone(), namespace: namespace.clone(), role: GATEWAY_ROLE, host: host::name() };
        let publisher = Publisher {
            roots: published::watch(&client, &namespace),
            gateways: presence::watch_peers(&client, &namespace, GATEWAY_ROLE),
            agreed: None,
            unrenewed: Unrenewed::default(),
            client,
            namespace,
        };
        let shutdown = &hub.gateway.options.shutdown;
        tokio::select! {
            () = presence.keep(announced, shutdown) => {}
            () = report(&hub, &advertise, &facts) => {}
            () = publisher.keep(&hub, check) => {}
        }
    });
}

async fn require_an_agent(hub: Arc<TunnelServer>, check: Check) {
    let mut changes = hub.gateway.links.changes();
    while changes.changed().await.is_ok() {
        if hub.gateway.links.is_empty() && !hub.gateway.options.shutdown.is_draining() {
            check.fail("no agent is connected, and --route tunnel allows no other path");
        } else {
            check.pass();
        }
    }
}

async fn report(hub: &TunnelServer, advertise: &str, announced: &watch::Sender<Facts>) {
    loop {
        let links = &hub.gateway.links;
        let state = hub.certs.ready().await;
        let mut progress = links.progress(&state);
        // Agents that are on their way back have not been counted, so a rotation must not go on without them.
        if links.has_just_started() {
            progress.signs = None;
            progress.trusts.retain(|root| *root == state.root.fingerprint);
        }
        announced.send_if_modified(|old| std::mem::replace(old, facts(advertise, &progress)) != *old);
        hub.certs.report(GATEWAY_ROLE, progress);
        sleep(INTERVAL).await;
    }
}

fn facts(advertise: &str, progress: &Progress) -> Facts {
    progress.facts().into_iter().chain([(ADDRESS_ANNOTATION.into(), advertise.into())]).collect()
}

struct Publisher {
    client: Client,
    namespace: String,
    roots: Mirror<ConfigMap>,
    gateways: Mirror<Lease>,
    agreed: Option<Trust>,
    unrenewed: Unrenewed,
}

impl Publisher {
    /// Only another CA makes the gateway unready. Agents that were given the roots need no write.
    async fn keep(mut self, hub: &TunnelServer, check: Check) {
        let complaints = Throttle::once_in(Duration::from_secs(60));
        loop {
            if let Err(error) = self.publish(&*hub.certs.ready().await, &check).await {
                check.pass();
                if complaints.allows(&error.to_string()) {
                    warn!("agents cannot learn the roots from the cluster: {error}");
                }
            }
            sleep(INTERVAL).await;
        }
    }

    async fn publish(&mut self, state: &CertState, check: &Check) -> Result<(), ApiError> {
        let (existing, gateways) = (self.roots.object().await?, self.gateways.objects().await?);
        let others = gateways.values().map(Peer::of).filter(|peer| peer.is_live() && peer.host != host::name());
        let live = others.flat_map(|peer| Progress::of(&peer).trusts).collect();
        let found = existing.as_ref().and_then(published::read);
        let standing = Standing { ours: &state.trust, agreed: self.agreed.as_ref(), live: &live };
        let should_replace = standing.should_replace(found.as_ref());
        check.report(&should_replace);
        match should_replace {
            Ok(true) => published::write(&self.client, &self.namespace, &state.trust, existing).await?,
            Ok(false) => self.agreed = found,
            Err(_) => {}
        }
        presence::remove_abandoned(&self.client, &self.namespace, &self.unrenewed.among(&gateways)).await
    }
}

const INTERVAL: Duration = Duration::from_secs(1);
