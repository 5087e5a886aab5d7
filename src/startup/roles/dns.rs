//! Starting the DNS role.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::{Error, Result, anyhow};
use hookway_base::host;
use hookway_certs::Certs;
use hookway_cluster::Cluster;
use hookway_dns::{
    ClusterClients, Forwarder, ForwarderOptions, Responder, Server, TlsRoots, Upstream, Upstreams, ZoneOptions,
};
use tracing::warn;

use crate::settings::{OrOff, Settings};
use crate::startup::advertise::advertised_host;
use crate::startup::context::StartupContext;
use crate::startup::listeners::DnsListeners;

/// Starts to answer queries on `listeners`. `certs` are those for DNS over TLS.
pub(in crate::startup) fn start(
    context: &StartupContext,
    listeners: DnsListeners,
    cluster: &Cluster,
    certs: Option<&Certs>,
) -> Result<()> {
    let settings = context.settings;
    let mut bound = Vec::new();
    if let Some(sockets) = &listeners.udp_and_tcp {
        bound.push(sockets.tcp.local_addr()?);
    }
    if let Some(listener) = &listeners.tls {
        bound.push(listener.local_addr()?);
    }
    let zones = ZoneOptions {
        domain: settings.cluster_domain.clone(),
        own_addresses: bound.first().and_then(|address| nameserver_ip(context, *address)).into_iter().collect(),
        pod_records: settings.dns_pod_records,
    };
    let mut local_names = settings.dns_local_names().map_err(Error::msg)?;
    if let Some(path) = &settings.dns_hosts {
        local_names = local_names.with_hosts_file(path).map_err(|error| anyhow!("--dns-hosts {error}"))?;
    }
    if listeners.tls.is_none() && !settings.dns_tls_name.is_empty() {
        warn!("--dns-tls-name has no effect without --dns-tls-listen");
    }
    let options = forwarder_options(context, &bound)?;
    let server = Arc::new(Server {
        responder: Responder::new(zones).with_local_names(local_names),
        forwarder: Forwarder::start_with(upstreams(settings), bound, options),
        cluster: cluster.clone(),
        allowed: settings.dns_allow.clone(),
    });
    if let Some(sockets) = listeners.udp_and_tcp {
        server.serve_udp_and_tcp(sockets, context.shutdown)?;
    }
    if let Some(listener) = listeners.tls
        && let Some(certs) = certs
    {
        server.serve_tls(listener, certs.clone());
    }
    Ok(())
}

/// The address that the zone gives for its own nameserver, which listens at `bound`.
fn nameserver_ip(context: &StartupContext, bound: SocketAddr) -> Option<IpAddr> {
    if bound.ip().is_unspecified() { advertised_host(context, bound).host.parse().ok() } else { Some(bound.ip()) }
}

fn forwarder_options(context: &StartupContext, bound: &[SocketAddr]) -> Result<ForwarderOptions> {
    let settings = context.settings;
    let mut options = ForwarderOptions::default();
    if settings.dns_upstreams().iter().any(Upstream::is_tls) {
        let roots = TlsRoots::load(settings.dns_upstream_ca.as_deref());
        options.tls_roots = Some(roots.map_err(|problem| anyhow!("--dns-upstream-ca: {problem}"))?);
    }
    if !settings.dns_allow.is_empty() {
        return Ok(options);
    }
    let clients = match context.client() {
        Some(client) => ClusterClients::from_api(client),
        None => ClusterClients::from_manifests(settings.manifests.clone()),
    };
    let addresses_of = |ip: IpAddr| if ip.is_unspecified() { host::addresses().unwrap_or_default() } else { vec![ip] };
    clients.prepare_for(&bound.iter().flat_map(|address| addresses_of(address.ip())).collect::<Vec<_>>());
    options.cluster_clients = Some(clients);
    Ok(options)
}

/// Where other names are forwarded. `off` among the values of `--dns-upstream` stops the use of resolv.conf.
fn upstreams(settings: &Settings) -> Upstreams {
    let given = settings.dns_upstreams();
    let resolv_conf = if settings.dns_upstream.contains(&OrOff::Off) { None } else { Some("/etc/resolv.conf".into()) };
    Upstreams { given, resolv_conf }
}
