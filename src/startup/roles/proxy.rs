//! Starting the proxy role, which makes this process a gateway.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Error, Result};
use hookway_base::net::socket_store;
use hookway_certs::Certs;
use hookway_cluster::Cluster;
use hookway_doctor::ApiServer;
use hookway_proxy::{
    Capture, CaptureOptions, DenyList, Gateway, GatewayOptions, MoveOptions, TunnelBudget, TunnelListener,
};
use tokio::net::TcpListener;
use tracing::info;

use crate::startup::advertise::advertised_host;
use crate::startup::context::StartupContext;
use crate::startup::listeners::ProxyListeners;
use crate::startup::{certificates, relay};

/// The parts of a running proxy on which the admin server reports.
pub(in crate::startup) struct StartedProxy {
    pub(in crate::startup) gateway: Arc<Gateway>,
    /// The certificates of the egress listener, if that is on.
    pub(in crate::startup) egress_certs: Option<Certs>,
}

/// Binds the capture listener, if capture is on. Nothing is redirected to it until [`start`].
pub(in crate::startup) async fn bind_capture(
    context: &StartupContext<'_>,
    listeners: Option<&ProxyListeners>,
) -> Result<Option<Capture>> {
    let Some(scope) = listeners.and_then(|listeners| listeners.capture_scope) else { return Ok(None) };
    let settings = context.settings;
    let options = CaptureOptions {
        scope,
        users: settings.capture_users(),
        port: settings.capture_port,
        mark: settings.mark,
        api_server: context.api_server_address(),
        outlive_restart: socket_store::is_available(),
    };
    Ok(Some(Capture::bind(options).await?))
}

/// Starts the gateway, and then each of its listeners. `certs` are those for the tunnel listener.
pub(in crate::startup) async fn start(
    context: &StartupContext<'_>,
    listeners: ProxyListeners,
    capture: Option<Capture>,
    cluster: &Cluster,
    certs: Option<&Certs>,
    budget: Arc<TunnelBudget>,
) -> Result<StartedProxy> {
    let settings = context.settings;
    let options = GatewayOptions {
        cluster: cluster.clone(),
        client: context.client(),
        domain: settings.cluster_domain.clone(),
        guard: DenyList { allow_loopback_endpoints: !settings.manifests.is_empty(), ..context.deny_list() },
        route: settings.route(),
        budget,
        mark: settings.mark,
        half_close_timeout: settings.half_close_timeout,
        shutdown: context.shutdown.clone(),
    };
    let gateway = Gateway::start_on(options, context.data_path.clone());

    if let Some(listener) = listeners.tunnel
        && let Some(certs) = certs
    {
        start_tunnel_listener(context, listener, certs, &gateway)?;
    }
    let egress_address = listeners.egress_tcp.as_ref().map(TcpListener::local_addr).transpose()?;
    let mut egress_certs = None;
    if let Some(listener) = listeners.egress_tcp {
        let certs = certificates::start_for_egress(context, &listener)?;
        hookway_proxy::serve_egress_listener(listener, certs.clone(), &gateway);
        egress_certs = Some(certs);
    }
    if let Some(listener) = listeners.sni {
        relay::start(context, listener, &gateway).await?;
    }
    if let Some(socket) = listeners.egress_socket {
        socket.start(&gateway);
    }
    // Capture changes the host's nftables rules, so it comes after everything that can fail.
    if let Some(capture) = capture {
        capture.start(&gateway, context.health);
    }
    let egress_socket = context.addresses.egress_socket.clone();
    let check_interval = settings.webhook_check_interval.value().map(|interval| interval.0);
    let moves = MoveOptions { drains: settings.move_connections, spreads: settings.spread_connections };
    gateway.watch_replicas(check_interval, settings.ejection, moves);
    gateway.watch_webhooks_beside(check_interval, move || {
        Some(ApiServer::find(Path::new("/"))?.dialling(egress_socket.as_deref(), egress_address))
    });
    Ok(StartedProxy { gateway, egress_certs })
}

fn start_tunnel_listener(
    context: &StartupContext,
    listener: TcpListener,
    certs: &Certs,
    gateway: &Arc<Gateway>,
) -> Result<()> {
    let settings = context.settings;
    let bound = listener.local_addr()?;
    let advertise = match &settings.advertise {
        Some(advertise) => advertise.with_default_port(bound.port()),
        None => advertised_host(context, bound).with_default_port(bound.port()),
    };
    info!("agents are told to dial {advertise} (see --advertise)");
    let tunnel_listener = TunnelListener {
        listener,
        advertise,
        certs: certs.clone(),
        namespace: settings.namespace.clone(),
        client_ca_file: settings.client_ca_file.clone(),
        service_account: settings.agent_service_account.clone(),
    };
    tunnel_listener.start(gateway, context.health).map_err(Error::msg)
}
