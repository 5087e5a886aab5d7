//! Starting the chosen roles on the state that they share.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use hookway_base::{Health, Shutdown, handover, sockets};
use hookway_certs::Certs;
use hookway_cluster::api::{ConnectError, Connection};
use hookway_cluster::{Cluster, Kind, WatchOptions};
use hookway_injector::Definitions;
use hookway_proxy::{Agent, Budget, Gateway};
use tokio::runtime::Handle;

use crate::admin::peers::Peers;
use crate::settings::{Role, Settings};
use crate::startup::listeners::Listeners;

/// What is running, for the admin server to report on.
#[derive(Default)]
pub(crate) struct Running {
    pub(crate) cluster: Option<Cluster>,
    pub(crate) gateway: Option<Arc<Gateway>>,
    pub(crate) certs: Option<Certs>,
    pub(crate) egress_certs: Option<Certs>,
    pub(crate) definitions: Option<Definitions>,
    pub(crate) agent: Option<Arc<Agent>>,
    pub(crate) peers: Option<Peers>,
}

pub(crate) struct Context<'a> {
    pub(crate) settings: &'a Settings,
    pub(crate) api: Option<Connection>,
    pub(crate) health: &'a Health,
    pub(crate) shutdown: &'a Shutdown,
    /// The thread for proxied connections.
    pub(crate) data_path: &'a Handle,
}

/// `None` under `--manifests`, and for an agent that has been given all that it would ask the cluster for.
pub(crate) async fn connect(settings: &Settings) -> Result<Option<Connection>> {
    if !settings.manifests.is_empty() {
        return Ok(None);
    }
    let is_told_all = settings.role_names() == ["agent"] && !settings.server.is_empty() && settings.ca_file.is_some();
    let needs_no_kubeconfig = is_told_all && (settings.token_file.is_some() || settings.tls_cert_file.is_some());
    let connection = match (Connection::open(settings.kubeconfig.as_deref()).await, &settings.master_url) {
        (result @ (Ok(_) | Err(ConnectError::NoCluster)), Some(url)) => Connection::at(url, result.ok())?,
        (Err(ConnectError::NoCluster), None) if needs_no_kubeconfig => return Ok(None),
        (result, _) => result?,
    };
    Ok(Some(connection.following_renewals()))
}

impl Context<'_> {
    /// Everything that can fail comes before anything that changes the host or the cluster's webhooks.
    pub(crate) async fn start(&self, listeners: &mut Listeners, has_queued_clients: bool) -> Result<Running> {
        let settings = self.settings;
        let capture = self.bind_capture().await?;
        sockets::release_unused();
        let proxies = listeners.has_entrance(settings);
        let resolves = listeners.dns.is_some() || listeners.dns_tls.is_some();
        ensure!(
            proxies || resolves || listeners.injector.is_some() || settings.runs(Role::Agent),
            "every listener of the chosen roles is off; turn one on, or choose another --role"
        );
        let kinds: &[Kind] = match (proxies, resolves) {
            (true, _) => &Kind::ALL,
            (false, true) => &Kind::SERVICES,
            (false, false) => &[],
        };
        let injector = listeners.injector.take().map(|listener| self.prepare_injector(listener)).transpose()?;
        let budget = Budget::of_bytes(usize::from(settings.tunnel_buffer) << 20);
        let mut running = Running {
            cluster: self.cluster(kinds)?,
            definitions: injector.as_ref().map(|injector| injector.definitions.clone()),
            certs: self.start_certs(injector.as_ref().map(|injector| injector.address), listeners)?,
            ..Running::default()
        };

        if settings.runs(Role::Agent) {
            running.agent = Some(self.start_agent(&listeners.bound, &budget).await?);
        }
        // An agent alone may share its host with a gateway that is between two starts.
        if capture.is_none() && (proxies || resolves || injector.is_some()) {
            hookway_proxy::Capture::remove_abandoned_rules().await;
        }
        if let Some(cluster) = &running.cluster {
            if handover::has_predecessor() {
                let catching_up = async {
                    let _ = tokio::time::timeout(OVERLAP_CATCH_UP, cluster.current()).await;
                    cluster.known(kinds).await;
                };
                while_predecessor_serves(catching_up).await;
            } else if has_queued_clients {
                // Clients are queued on the sockets. A moment more is better for them than the data of the last run.
                let _ = tokio::time::timeout(CATCH_UP, cluster.current()).await;
            }
            self.start_dns(cluster, running.certs.as_ref(), listeners)?;
            if proxies {
                let (certs, egress_certs) = (running.certs.as_ref(), &mut running.egress_certs);
                running.gateway =
                    Some(self.start_proxy(cluster, certs, egress_certs, capture, listeners, budget).await?);
            }
        }
        // Other roles may lack the permission, and a watch from every node would be a load for little gain.
        if proxies || (injector.is_some() && settings.injector_registration) {
            running.peers = self.client().map(|client| Peers::watch(&client, &settings.namespace));
        }
        self.give_leases_to_pod();
        if let Some(injector) = injector {
            self.start_injector(injector, running.certs.clone());
        }
        if let Some(agent) = &running.agent
            && !proxies
        {
            while_predecessor_serves(agent.has_tunnel()).await;
        }
        Ok(running)
    }

    fn client(&self) -> Option<kube::Client> {
        self.api.as_ref().map(|api| api.client.clone())
    }

    fn cluster(&self, kinds: &[Kind]) -> Result<Option<Cluster>> {
        let Settings { manifests, relist_interval, .. } = self.settings;
        if !manifests.is_empty() {
            return Cluster::from_manifests(manifests).map(Some).map_err(|error| anyhow!("--manifests {error}"));
        }
        let options = WatchOptions { kinds, relist_interval: *relist_interval, state_dir: &self.settings.state_dir() };
        Ok(self.api.as_ref().filter(|_| !kinds.is_empty()).map(|api| Cluster::watch(api, &options, self.health)))
    }
}

/// Waits for `ready`, but only for as long as a process that is stopping goes on serving in this one's place.
async fn while_predecessor_serves(ready: impl Future<Output = ()>) {
    tokio::select! {
        () = ready => {}
        () = handover::predecessor_draining() => {}
    }
}

const CATCH_UP: Duration = Duration::from_secs(1);
/// After this, stored data will do. It leaves the predecessor some of its `--drain-timeout` for finishing its calls.
const OVERLAP_CATCH_UP: Duration = Duration::from_secs(3);
