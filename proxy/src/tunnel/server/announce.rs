//! What a gateway publishes: its address and its agents in Leases, the trust bundle in a ConfigMap, and its readiness.

use std::sync::Arc;
use std::time::Duration;

use hookway_base::limits::LogThrottle;
use hookway_base::{Check, Health, host, supervisor};
use hookway_certs::published::{self, PublishContext};
use hookway_certs::rotation::RotationProgress;
use hookway_certs::{CertState, Certs, TrustBundle};
use hookway_cluster::Reflector;
use hookway_cluster::api::ApiError;
use hookway_cluster::membership::{self, LeaseAnnotations, MemberLease, Peer, StaleLeases};
use hookway_cluster::roster::{PROBLEM_ANNOTATION, ROTATION_ANNOTATION};
use hookway_cluster::well_known::{ADDRESS_ANNOTATION, GATEWAY_ROLE, SERVER_NAME_ANNOTATION};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Client;
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::warn;

use super::context::{ServerContext, ServerState};
use super::roster::{JUST_STARTED, RosterPublisher};
use crate::tunnel::protocol::split_server_name;

/// Starts the tasks that publish the gateway's address, its trust bundle and its readiness.
pub(super) fn start(server: &Arc<ServerState>, advertise: String, namespace: String, health: &Health) {
    if server.context.requires_agent {
        let check = health.check("tunnel", "an agent to connect");
        supervisor::spawn_forever("the check for an agent", require_an_agent(server.clone(), check));
    }
    let server = server.clone();
    let (problem, roster_problem) = watch::channel(Some(JUST_STARTED.into()));
    let (annotations, lease_annotations) =
        watch::channel(annotations_for(&advertise, &RotationProgress::default(), &roster_problem));
    let Some(client) = server.context.client.clone() else {
        supervisor::spawn(TASK_NAME, async move {
            report_progress(&server, &advertise, &roster_problem, &annotations).await
        });
        return;
    };
    let check = health.check("published roots", "a CA");
    supervisor::spawn(TASK_NAME, async move {
        // The Lease is not released at a shutdown. After a cold start, a webhook may block writing it, and that webhook
        // is unreachable until the agents have found this gateway through the Lease.
        let lease = MemberLease {
            client: client.clone(),
            namespace: namespace.clone(),
            role: GATEWAY_ROLE,
            host: host::name(),
        };
        let gateways = membership::watch_peers(&client, &namespace, GATEWAY_ROLE);
        let roster = RosterPublisher {
            server: server.clone(),
            client: client.clone(),
            namespace: namespace.clone(),
            gateways: gateways.clone(),
            problem,
        };
        let publisher = TrustPublisher {
            config_map: published::watch(&client, &namespace),
            gateways,
            agreed: None,
            stale_leases: StaleLeases::default(),
            client,
            namespace,
        };
        tokio::select! {
            () = lease.keep_renewed(lease_annotations, &server.context.shutdown) => {}
            () = report_progress(&server, &advertise, &roster_problem, &annotations) => {}
            () = publisher.run(&server.certs, check) => {}
            () = roster.run() => {}
        }
    });
}

/// Fails `check` whenever no agent is connected, except during the drain.
async fn require_an_agent(server: Arc<ServerState>, check: Check) {
    let ServerContext { tunnels, shutdown, .. } = &server.context;
    let mut changes = tunnels.changes();
    while changes.changed().await.is_ok() {
        if tunnels.is_empty() && !shutdown.is_draining() {
            check.fail("no agent is connected, and --route tunnel allows no other path");
        } else {
            check.pass();
        }
    }
}

/// Keeps reporting how far this gateway and its agents are in a CA rotation, both to `certs` and for the Lease.
async fn report_progress(
    server: &ServerState,
    advertise: &str,
    roster_problem: &watch::Receiver<Option<String>>,
    annotations: &watch::Sender<LeaseAnnotations>,
) {
    let tunnels = &server.context.tunnels;
    loop {
        let certs = server.certs.ready().await;
        let mut progress = tunnels.rotation_progress(&certs);
        // Agents that are still reconnecting have not been counted, and a rotation must not go on without them.
        if tunnels.has_just_started() {
            progress.signs = None;
            progress.trusts.retain(|root| *root == certs.root.fingerprint);
        }
        let mut latest = annotations_for(advertise, &progress, roster_problem);
        latest.extend(certs.certificate_status().rotation.map(|phase| (ROTATION_ANNOTATION.into(), phase)));
        if *annotations.borrow() != latest {
            annotations.send_replace(latest);
        }
        server.certs.report(GATEWAY_ROLE, progress);
        sleep(UPDATE_INTERVAL).await;
    }
}

fn annotations_for(
    advertise: &str,
    progress: &RotationProgress,
    roster_problem: &watch::Receiver<Option<String>>,
) -> LeaseAnnotations {
    let mut annotations = progress.to_annotations();
    // They are kept apart, because an agent of the first release reads only the address.
    let (server_name, address) = split_server_name(advertise);
    annotations.insert(ADDRESS_ANNOTATION.into(), address.into());
    annotations.extend(server_name.map(|name| (SERVER_NAME_ANNOTATION.into(), name.into())));
    annotations.extend(roster_problem.borrow().clone().map(|problem| (PROBLEM_ANNOTATION.into(), problem)));
    annotations
}

/// Keeps the trust bundle in the ConfigMap that agents read, and deletes the Leases of gateways that are long gone.
struct TrustPublisher {
    client: Client,
    namespace: String,
    config_map: Reflector<ConfigMap>,
    gateways: Reflector<Lease>,
    /// The published bundle that this gateway last found no need to replace.
    agreed: Option<TrustBundle>,
    stale_leases: StaleLeases,
}

impl TrustPublisher {
    /// Reconciles at every interval. `check` fails only if a different CA is published.
    async fn run(mut self, certs: &Certs, check: Check) {
        let warnings = LogThrottle::once_in(Duration::from_secs(60));
        loop {
            if let Err(error) = self.reconcile(&*certs.ready().await, &check).await {
                // The gateway stays ready, because agents that were given the roots by other means need no write.
                check.pass();
                if warnings.allows(&error.throttle_key()) {
                    warn!("agents cannot learn the roots from the cluster: {error}");
                }
            }
            sleep(UPDATE_INTERVAL).await;
        }
    }

    async fn reconcile(&mut self, certs: &CertState, check: &Check) -> Result<(), ApiError> {
        let existing = self.config_map.object().await?;
        let gateways = self.gateways.objects().await?;
        let others = gateways.values().map(Peer::of).filter(|peer| peer.is_live() && peer.host != host::name());
        let live_roots = others.flat_map(|peer| RotationProgress::from_peer(&peer).trusts).collect();
        let found = existing.as_ref().and_then(published::read);
        let context = PublishContext { ours: &certs.trust, agreed: self.agreed.as_ref(), live: &live_roots };
        let should_replace = context.should_replace(found.as_ref());
        check.report(&should_replace);
        match should_replace {
            Ok(true) => published::write(&self.client, &self.namespace, &certs.trust, existing).await?,
            Ok(false) => self.agreed = found,
            Err(_) => {}
        }
        let stale = self.stale_leases.observe(&gateways);
        membership::remove_abandoned(&self.client, &self.namespace, &stale).await
    }
}

const TASK_NAME: &str = "the gateway's Lease and roots";
const UPDATE_INTERVAL: Duration = Duration::from_secs(1);
