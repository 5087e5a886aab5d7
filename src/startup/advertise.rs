//! What other hosts call this one.

use std::io;
use std::net::SocketAddr;

use hookway_base::host;
use tokio::net::TcpListener;

use crate::settings::HostPort;
use crate::startup::context::Context;

impl Context<'_> {
    /// Everything that a client might call `listener` by, for its certificate.
    pub(super) fn own_names(&self, listener: &TcpListener, more: &[String]) -> io::Result<Vec<String>> {
        let names = [self.own_name(listener.local_addr()?).host, host::name(), "localhost".into()];
        Ok(names.into_iter().chain(host::addresses()?.iter().map(ToString::to_string)).chain(more.to_vec()).collect())
    }

    pub(super) fn api_server_address(&self) -> Option<SocketAddr> {
        let url = &self.api.as_ref()?.config.cluster_url;
        format!("{}:{}", url.host()?, url.port_u16().unwrap_or(443)).parse().ok()
    }

    /// What other hosts reach `listener` by: its own address, else the one that faces the API server, else the first.
    pub(super) fn own_name(&self, listener: SocketAddr) -> HostPort {
        let guess = || host::reachable_address(self.api_server_address(), listener.is_ipv6());
        let ip = Some(listener.ip()).filter(|ip| !ip.is_unspecified()).or_else(guess);
        self.settings.advertise.clone().unwrap_or_else(|| ip.unwrap_or([127, 0, 0, 1].into()).into())
    }
}
