//! Starting the DNS role.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::Result;
use hookway_certs::Certs;
use hookway_cluster::Cluster;
use hookway_dns::{Forwarder, Responder, Server, Upstreams, ZoneOptions};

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
    let server = Arc::new(Server {
        responder: Responder::new(zones),
        forwarder: Forwarder::start(upstreams(settings), bound),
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

/// Where other names are forwarded. `off` among the values of `--dns-upstream` stops the use of resolv.conf.
fn upstreams(settings: &Settings) -> Upstreams {
    let given = settings.dns_upstream.iter().filter_map(OrOff::value).cloned().collect();
    let resolv_conf = if settings.dns_upstream.contains(&OrOff::Off) { None } else { Some("/etc/resolv.conf".into()) };
    Upstreams { given, resolv_conf }
}
