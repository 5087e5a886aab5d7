//! Starting the relay, which is the part of the proxy role that `--relay-listen` turns on.
//!
//! The relay has two halves: a controller that points webhooks at this process, and the SNI listener that proxies
//! their calls.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Error, Result};
use hookway_cluster::Key;
use hookway_proxy::{Gateway, SniAssignments, SniListener};
use hookway_relay::{RelayOptions, RelayReplica};
use tokio::net::TcpListener;

use super::advertise::advertised_host;
use super::context::StartupContext;

/// Starts both halves. With no cluster there is no controller, and annotated Services are served as they are.
pub(super) async fn start(context: &StartupContext<'_>, listener: TcpListener, gateway: &Arc<Gateway>) -> Result<()> {
    let mut sni_listener = SniListener { allowed: context.settings.relay_allow.clone(), assignments: None };
    if let Some(client) = context.client() {
        let replica = start_replica(context, client, listener.local_addr()?).await?;
        let (canary_service, canary_address) = replica.canary();
        sni_listener.assignments = Some(Box::new(ReplicaAssignments { replica, canary_service, canary_address }));
    }
    sni_listener.start(listener, gateway).map_err(Error::msg)
}

/// Tells the SNI listener what the controller has decided. The two are in crates that do not know each other.
struct ReplicaAssignments {
    replica: Arc<RelayReplica>,
    canary_service: Key,
    canary_address: SocketAddr,
}

impl SniAssignments for ReplicaAssignments {
    fn assigned_port(&self, service: &Key) -> Option<u16> {
        self.replica.assigned_port(service)
    }

    fn canary_address(&self, service: &Key) -> Option<SocketAddr> {
        if *service == self.canary_service { Some(self.canary_address) } else { None }
    }
}

async fn start_replica(
    context: &StartupContext<'_>,
    client: kube::Client,
    bound: SocketAddr,
) -> Result<Arc<RelayReplica>> {
    let ip = advertised_host(context, bound).host.parse();
    let ip = ip.context("the relay's EndpointSlices cannot hold a name; give --advertise an IP address")?;
    let options = RelayOptions {
        client,
        namespace: context.settings.namespace.clone(),
        address: SocketAddr::new(ip, bound.port()),
        relays_all: context.settings.relay_all,
    };
    RelayReplica::start(options, context.health, context.shutdown).await.map_err(Error::msg)
}
