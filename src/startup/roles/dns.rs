use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::Result;
use hookway_certs::Certs;
use hookway_cluster::Cluster;
use hookway_dns::{Forwarder, Responder, Server, Upstreams, ZoneOptions};

use crate::settings::Listen;
use crate::startup::context::Context;
use crate::startup::listeners::Listeners;

impl Context<'_> {
    pub(in crate::startup) fn start_dns(
        &self,
        cluster: &Cluster,
        certs: Option<&Certs>,
        listeners: &mut Listeners,
    ) -> Result<()> {
        let settings = self.settings;
        let (plain, tls) = (listeners.dns.take(), listeners.dns_tls.take());
        let own = plain.iter().map(|sockets| &sockets.tcp).chain(&tls).map(|listener| listener.local_addr());
        let own = own.collect::<Result<Vec<SocketAddr>, _>>()?;
        let Some(first) = own.first() else { return Ok(()) };

        let own_address = Some(first.ip())
            .filter(|ip| !ip.is_unspecified())
            .or_else(|| self.own_name(*first).host.parse::<IpAddr>().ok());
        let zones = ZoneOptions {
            domain: settings.cluster_domain.clone(),
            own_addresses: own_address.into_iter().collect(),
            pod_records: settings.dns_pod_records,
        };
        let given = settings
            .dns_upstream
            .iter()
            .filter_map(|upstream| if let Listen::At(one) = upstream { Some(one.clone()) } else { None });
        let resolv_conf = (!settings.dns_upstream.contains(&Listen::Off)).then(|| "/etc/resolv.conf".into());
        let server = Arc::new(Server {
            responder: Responder::new(zones),
            forwarder: Forwarder::start(Upstreams { given: given.collect(), resolv_conf }, own),
            cluster: cluster.clone(),
            allowed: settings.dns_allow.clone(),
        });
        plain.map(|sockets| server.serve_until_cut(sockets, self.shutdown)).transpose()?;
        if let Some((listener, certs)) = tls.zip(certs.cloned()) {
            server.serve_tls(listener, certs);
        }
        Ok(())
    }
}
