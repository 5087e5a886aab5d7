//! Starting the relay, which is the part of the proxy role that `--relay-listen` turns on.
//!
//! The relay has two halves: a controller that points webhooks at this process, and the SNI listener that proxies
//! their calls.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Error, Result};
use hookway_proxy::{Gateway, RelayEntrance};
use hookway_relay::{RelayOptions, RelayReplica};
use tokio::net::TcpListener;

use super::advertise::advertised_host;
use super::context::StartupContext;

/// Starts both halves. With no cluster there is no controller, and annotated Services are served as they are.
pub(super) async fn start(context: &StartupContext<'_>, listener: TcpListener, gateway: &Arc<Gateway>) -> Result<()> {
    let replica = match context.client() {
        Some(client) => Some(start_replica(context, client, listener.local_addr()?).await?),
        None => None,
    };
    let sni_listener = RelayEntrance {
        allowed: context.settings.relay_allow.clone(),
        canary: replica.as_ref().map(|replica| replica.canary()),
        assigned_port: Box::new(move |service: &_| replica.as_ref()?.assigned_port(service)),
    };
    sni_listener.start(listener, gateway).map_err(Error::msg)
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
