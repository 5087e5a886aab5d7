//! Starting the chosen roles on the state that they share.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use anyhow::{Error, Result, anyhow, ensure};
use hookway_base::{Health, Shutdown};
use hookway_certs::{Certs, Source, Wanted};
use hookway_cluster::api::Connection;
use hookway_cluster::{Cluster, Kind, WatchOptions};
use hookway_injector::{Definitions, Injector, Registration};
use hookway_proxy::{Capture, CaptureOptions, EgressSocket, Gateway, GatewayOptions, Guard};
use tokio::net::TcpListener;

use crate::listeners::{Bound, Listeners};
use crate::settings::{Role, Settings};

/// What is running, for the admin server to report on.
#[derive(Default)]
pub(crate) struct Running {
    pub(crate) cluster: Option<Cluster>,
    pub(crate) gateway: Option<Arc<Gateway>>,
    pub(crate) certs: Option<Certs>,
    pub(crate) definitions: Option<Definitions>,
}

pub(crate) struct Context<'a> {
    pub(crate) settings: &'a Settings,
    /// `None` under `--manifests`.
    pub(crate) api: Option<Connection>,
    pub(crate) health: &'a Health,
    pub(crate) shutdown: &'a Shutdown,
}

impl Context<'_> {
    /// Everything that can fail comes before anything that changes the host or the cluster's webhooks.
    pub(crate) async fn start(&self, listeners: &mut Listeners) -> Result<Running> {
        let settings = self.settings;
        let capture = self.bind_capture().await?;
        let proxies = capture.is_some() || listeners.egress.is_some();
        ensure!(
            proxies || listeners.dns.is_some() || listeners.injector.is_some(),
            "every listener of the chosen roles is off; turn one on, or choose another --role"
        );
        let kinds: &[Kind] = match (proxies, &listeners.dns) {
            (true, _) => &Kind::ALL,
            (false, Some(_)) => &Kind::SERVICES,
            (false, None) => &[],
        };
        let mut running = Running { cluster: self.cluster(kinds)?, ..Running::default() };

        if let Some(listener) = listeners.injector.take() {
            (running.certs, running.definitions) = Some(self.start_injector(listener)?).unzip();
        }
        if let Some(cluster) = &running.cluster {
            if let Some(sockets) = listeners.dns.take() {
                hookway_dns::start(sockets, &settings.cluster_domain, cluster);
            }
            if proxies {
                running.gateway =
                    Some(self.start_proxy(cluster, capture, listeners.egress.take(), &listeners.bound).await);
            }
        }
        Ok(running)
    }

    fn cluster(&self, kinds: &[Kind]) -> Result<Option<Cluster>> {
        let Settings { manifests, relist_interval, .. } = self.settings;
        let Some(api) = &self.api else {
            return Cluster::from_manifests(manifests).map(Some).map_err(|error| anyhow!("--manifests {error}"));
        };
        let options = WatchOptions { kinds, relist_interval: *relist_interval, state_dir: &self.settings.state_dir() };
        Ok((!kinds.is_empty()).then(|| Cluster::watch(api, &options, self.health)))
    }

    async fn bind_capture(&self) -> Result<Option<Capture>> {
        let settings = self.settings;
        let Some(scope) = settings.capture_scope().filter(|_| settings.runs(Role::Proxy)) else { return Ok(None) };
        let url = self.api.as_ref().map(|api| &api.config.cluster_url);
        let options = CaptureOptions {
            scope,
            users: settings.capture_users(),
            port: settings.capture_port,
            mark: settings.mark,
            api_server: url.and_then(|url| format!("{}:{}", url.host()?, url.port_u16().unwrap_or(443)).parse().ok()),
            outlive_restart: std::env::var_os("NOTIFY_SOCKET").is_some(),
        };
        Ok(Some(Capture::bind(options).await?))
    }

    async fn start_proxy(
        &self,
        cluster: &Cluster,
        capture: Option<Capture>,
        egress: Option<EgressSocket>,
        bound: &Bound,
    ) -> Arc<Gateway> {
        let settings = self.settings;
        let own_listeners =
            bound.tcp.iter().map(|(_, address)| *address).chain(Capture::addresses(settings.capture_port));
        let gateway = Gateway::start(GatewayOptions {
            cluster: cluster.clone(),
            client: self.api.as_ref().map(|api| api.client.clone()),
            domain: settings.cluster_domain.clone(),
            guard: Guard { own_listeners: own_listeners.collect(), allow_loopback_endpoints: self.api.is_none() },
            mark: settings.mark,
            half_close_timeout: settings.half_close_timeout,
            shutdown: self.shutdown.clone(),
        });
        match capture {
            Some(capture) => capture.start(&gateway, self.health),
            None => Capture::remove_abandoned_rules().await,
        }
        if let Some(egress) = egress {
            egress.start(&gateway);
        }
        gateway
    }

    fn start_injector(&self, listener: TcpListener) -> Result<(Certs, Definitions)> {
        let Settings { namespace, sidecar_dir, injector_registration, .. } = self.settings;
        let definitions = sidecar_dir.as_deref().map(Definitions::from_folder).transpose();
        let definitions = definitions.map_err(|error| anyhow!("--sidecar-dir {error}"))?.unwrap_or_default();
        let address = as_dialled(listener.local_addr()?);
        let registers_with = self.api.as_ref().filter(|_| *injector_registration);
        ensure!(
            registers_with.is_none() || address.ip().is_loopback(),
            "the injector is registered by a loopback URL, which cannot reach {address}; \
             set --injector-listen to a loopback or wildcard address, or use --injector-registration off"
        );

        let certs = self.start_certs(Wanted { injector_hosts: vec![address.ip().to_string(), "localhost".into()] })?;
        Injector { definitions: definitions.clone(), certs: certs.clone(), namespace: namespace.clone() }
            .start(listener, self.shutdown);
        if let Some(api) = registers_with {
            Registration { client: api.client.clone(), namespace: namespace.clone(), certs: certs.clone(), address }
                .start(self.health, self.shutdown);
        }
        Ok((certs, definitions))
    }

    fn start_certs(&self, wanted: Wanted) -> Result<Certs> {
        let state_dir = self.settings.state_dir();
        let source = match (&self.settings.ca_dir, &self.api) {
            (Some(folder), _) => Source::folder(folder),
            (None, Some(api)) => Source::secret(&api.client, &self.settings.namespace, &state_dir),
            (None, None) => Source::folder(&state_dir.join("ca")),
        };
        Certs::start(source, wanted, self.health).map_err(Error::msg)
    }
}

/// How a client on this host reaches a listener.
fn as_dialled(listener: SocketAddr) -> SocketAddr {
    match listener.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => (Ipv4Addr::LOCALHOST, listener.port()).into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => (Ipv6Addr::LOCALHOST, listener.port()).into(),
        _ => listener,
    }
}
