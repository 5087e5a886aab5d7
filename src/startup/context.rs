//! What every step of the start needs.

use std::net::SocketAddr;

use hookway_base::{Health, Shutdown};
use hookway_cluster::api::Connection;
use hookway_proxy::DataPath;
use hookway_proxy::{Capture, DenyList};

use super::listeners::BoundAddresses;
use crate::settings::Settings;

/// The settings and the shared services from which the roles are started. It does not change during the start.
pub(super) struct StartupContext<'a> {
    pub(super) settings: &'a Settings,
    /// The connection to the API server, or `None` if the process runs without a cluster.
    pub(super) api: Option<Connection>,
    pub(super) addresses: &'a BoundAddresses,
    pub(super) health: &'a Health,
    pub(super) shutdown: &'a Shutdown,
    /// The thread for proxied connections.
    pub(super) data_path: &'a DataPath,
}

impl StartupContext<'_> {
    /// A client for the API server, if there is one.
    pub(super) fn client(&self) -> Option<kube::Client> {
        self.api.as_ref().map(|api| api.client.clone())
    }

    /// The address of the API server, if its URL has an IP address rather than a name.
    pub(super) fn api_server_address(&self) -> Option<SocketAddr> {
        let url = &self.api.as_ref()?.config.cluster_url;
        format!("{}:{}", url.host()?, url.port_u16().unwrap_or(443)).parse().ok()
    }

    /// What a gateway or an agent must never dial. That includes this process's listeners, where a dial could loop.
    pub(super) fn deny_list(&self) -> DenyList {
        let mut own_listeners = Vec::new();
        for (name, address) in &self.addresses.tcp {
            // Behind a Service, the injector is a webhook like any other, and a dial to it cannot loop.
            let is_webhook = *name == "injector" && self.settings.injector_service.is_some();
            if !is_webhook {
                own_listeners.push(*address);
            }
        }
        own_listeners.extend(Capture::addresses(self.settings.capture_port));
        DenyList { own_listeners, allow_loopback_endpoints: false }
    }
}
