use std::sync::Arc;

use anyhow::{Error, Result};
use hookway_certs::Certs;
use hookway_cluster::Cluster;
use hookway_proxy::{Budget, Capture, CaptureOptions, Gateway, GatewayOptions, Guard, TunnelListener};
use tracing::info;

use crate::settings::Role;
use crate::startup::context::Context;
use crate::startup::listeners::{Bound, Listeners};

impl Context<'_> {
    pub(in crate::startup) async fn bind_capture(&self) -> Result<Option<Capture>> {
        let settings = self.settings;
        let Some(scope) = settings.capture_scope().filter(|_| settings.runs(Role::Proxy)) else { return Ok(None) };
        let options = CaptureOptions {
            scope,
            users: settings.capture_users(),
            port: settings.capture_port,
            mark: settings.mark,
            api_server: self.api_server_address(),
            outlive_restart: hookway_base::sockets::are_kept(),
        };
        Ok(Some(Capture::bind(options).await?))
    }

    pub(in crate::startup) async fn start_proxy(
        &self,
        cluster: &Cluster,
        certs: Option<&Certs>,
        egress_certs: &mut Option<Certs>,
        capture: Option<Capture>,
        listeners: &mut Listeners,
        budget: Arc<Budget>,
    ) -> Result<Arc<Gateway>> {
        let settings = self.settings;
        let options = GatewayOptions {
            cluster: cluster.clone(),
            client: self.client(),
            domain: settings.cluster_domain.clone(),
            guard: Guard { allow_loopback_endpoints: !settings.manifests.is_empty(), ..self.guard(&listeners.bound) },
            route: settings.route(),
            budget,
            mark: settings.mark,
            half_close_timeout: settings.half_close_timeout,
            shutdown: self.shutdown.clone(),
        };
        let gateway = Gateway::start_on(options, self.data_path.clone());
        if let Some((listener, certs)) = listeners.tunnel.take().zip(certs.cloned()) {
            let address = listener.local_addr()?;
            let advertise = self.own_name(address).or_port(address.port());
            info!("agents are told to dial {advertise} (see --advertise)");
            let (namespace, service_account) = (settings.namespace.clone(), settings.agent_service_account.clone());
            let client_ca_file = settings.client_ca_file.clone();
            let tunnel = TunnelListener { listener, advertise, certs, namespace, client_ca_file, service_account };
            tunnel.start(&gateway, self.health).map_err(Error::msg)?;
        }
        if let Some(listener) = listeners.egress_listener.take() {
            let hosts = self.own_names(&listener, &settings.egress_name)?;
            let certs = egress_certs.insert(self.start_egress_certs(hosts)?);
            hookway_proxy::serve_egress_listener(listener, certs.clone(), &gateway);
        }
        if let Some(listener) = listeners.relay.take() {
            self.start_relay(listener, &gateway).await?;
        }
        if let Some(egress) = listeners.egress.take() {
            egress.start(&gateway);
        }
        if let Some(capture) = capture {
            capture.start(&gateway, self.health);
        }
        gateway.watch_webhooks(settings.webhook_check_interval.0);
        Ok(gateway)
    }

    pub(in crate::startup) fn guard(&self, bound: &Bound) -> Guard {
        // Behind a Service, the injector is a webhook like any other, and a dial to it cannot loop.
        let is_target = |name: &str| name == "injector" && self.settings.injector_service.is_some();
        let listeners = bound.tcp.iter().filter(|(name, _)| !is_target(name)).map(|(_, address)| *address);
        let listeners = listeners.chain(Capture::addresses(self.settings.capture_port));
        Guard { own_listeners: listeners.collect(), allow_loopback_endpoints: false }
    }
}
