use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context as _, Error, Result};
use hookway_proxy::{Gateway, RelayEntrance};
use hookway_relay::{Relay, RelayOptions};
use tokio::net::TcpListener;

use crate::startup::context::Context;

impl Context<'_> {
    /// With no cluster there is no controller, and annotated Services are relayed as they are.
    pub(super) async fn start_relay(&self, listener: TcpListener, gateway: &Arc<Gateway>) -> Result<()> {
        let (settings, bound) = (self.settings, listener.local_addr()?);
        let relay = match self.client() {
            Some(client) => {
                let ip = self
                    .own_name(bound)
                    .host
                    .parse()
                    .context("the relay is listed by its address; give --advertise an IP address")?;
                let options = RelayOptions {
                    client,
                    namespace: settings.namespace.clone(),
                    address: SocketAddr::new(ip, bound.port()),
                    relays_all: settings.relay_all,
                };
                Some(Relay::start(options, self.health, self.shutdown).await.map_err(Error::msg)?)
            }
            None => None,
        };
        let canary = relay.as_ref().map(|relay| relay.canary());
        let assigned_port = Box::new(move |service: &_| relay.as_ref()?.assigned_port(service));
        RelayEntrance { allowed: settings.relay_allow.clone(), assigned_port, canary }
            .start(listener, gateway)
            .map_err(Error::msg)
    }
}
