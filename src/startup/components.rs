//! The order in which the roles, and the state that they share, are started.

use std::time::Duration;

use anyhow::{Result, ensure};
use hookway_base::net::{handover, socket_store};
use hookway_cluster::{Cluster, Kind};
use hookway_proxy::{Capture, TunnelBudget};
use tokio::time::timeout;

use super::certificates::{self, TlsListeners};
use super::context::StartupContext;
use super::listeners::RoleListeners;
use super::roles::injector::PreparedInjector;
use super::roles::{agent, dns, proxy};
use super::{cluster, lease_owner};
use crate::admin::{Components, Peers, Suspensions};
use crate::settings::Role;

/// Starts everything that the settings ask for, and gives each role its listeners.
///
/// The steps that can fail come before capture's rules are installed and the injector is registered.
/// `has_queued_clients` says that listeners were inherited from systemd, so that clients may be waiting on them.
pub(super) async fn start(
    context: &StartupContext<'_>,
    listeners: RoleListeners,
    has_queued_clients: bool,
) -> Result<Components> {
    let settings = context.settings;
    let runs_proxy = listeners.proxy.is_some();
    let runs_dns = listeners.dns.is_some();
    let runs_injector = listeners.injector.is_some();
    let runs_agent = settings.runs(Role::Agent);
    let has_listeners = runs_proxy || runs_dns || runs_injector;

    // Capture binds the last listener, so any inherited socket that is still unclaimed after it is not wanted.
    let capture = proxy::bind_capture(context, listeners.proxy.as_ref()).await?;
    socket_store::release_unused();
    ensure!(
        has_listeners || runs_agent,
        "every listener of the chosen roles is off; turn one on, or choose another --role"
    );

    // Load what the roles share: sidecar definitions, the cluster's objects, and certificates.
    let injector = listeners.injector.map(|listener| PreparedInjector::new(context, listener)).transpose()?;
    let kinds: &[Kind] = if runs_proxy {
        &Kind::ALL
    } else if runs_dns {
        &Kind::SERVICES
    } else {
        &[]
    };
    let cluster = cluster::start(context, kinds)?;
    let tls_listeners = TlsListeners {
        has_tunnel: listeners.proxy.as_ref().is_some_and(|proxy| proxy.tunnel.is_some()),
        dns_tls: listeners.dns.as_ref().and_then(|dns| dns.tls.as_ref()),
        injector: injector.as_ref().map(|injector| injector.local_address),
    };
    let certs = certificates::start(context, &tls_listeners)?;
    let tunnel_budget = TunnelBudget::of_bytes(usize::from(settings.tunnel_buffer) << 20);

    let agent = if runs_agent { Some(agent::start(context, tunnel_budget.clone()).await?) } else { None };
    // An agent by itself leaves the rules alone, because it may share its host with a gateway that is restarting.
    if capture.is_none() && has_listeners {
        Capture::remove_abandoned_rules().await;
    }

    let mut started_proxy = None;
    if let Some(cluster) = &cluster {
        wait_for_fresh_data(cluster, kinds, has_queued_clients).await;
        if let Some(listeners) = listeners.dns {
            dns::start(context, listeners, cluster, certs.as_ref())?;
        }
        if let Some(listeners) = listeners.proxy {
            started_proxy =
                Some(proxy::start(context, listeners, capture, cluster, certs.as_ref(), tunnel_budget).await?);
        }
    }

    // Other roles may lack the permission to watch Leases, and a watch from every node would add load for little gain.
    let watches_peers = runs_proxy || (runs_injector && settings.injector_registration);
    let peers = match context.client() {
        Some(client) if watches_peers => Some(Peers::watch(&client, &settings.namespace)),
        _ => None,
    };
    let suspensions = context.client().filter(|_| runs_proxy).map(|client| Suspensions::watch(&client, settings));
    lease_owner::start(context);
    let definitions = injector.map(|injector| injector.start(context, certs.clone()));

    // An agent that replaces another should have a tunnel before the old one closes its own.
    if let Some(agent) = &agent
        && !runs_proxy
    {
        while_predecessor_serves(agent.has_tunnel()).await;
    }

    let egress_certs = started_proxy.as_ref().and_then(|proxy| proxy.egress_certs.clone());
    let gateway = started_proxy.map(|proxy| proxy.gateway);
    Ok(Components { cluster, gateway, certs, egress_certs, definitions, agent, peers, suspensions })
}

/// On a restart, gives the watches a moment to replace the data that the last run left on disk.
async fn wait_for_fresh_data(cluster: &Cluster, kinds: &[Kind], has_queued_clients: bool) {
    if handover::has_predecessor() {
        let catch_up = async {
            let _ = timeout(OVERLAP_SYNC_TIMEOUT, cluster.wait_until_current()).await;
            cluster.wait_for_sync(kinds).await;
        };
        while_predecessor_serves(catch_up).await;
    } else if has_queued_clients {
        let _ = timeout(QUEUED_SYNC_TIMEOUT, cluster.wait_until_current()).await;
    }
}

/// Waits for `ready`, but only for as long as the process that this one replaces goes on serving.
async fn while_predecessor_serves(ready: impl Future<Output = ()>) {
    tokio::select! {
        () = ready => {}
        () = handover::predecessor_draining() => {}
    }
}

/// How long to wait for fresh data while clients are queued. A short delay is better for them than stale data.
const QUEUED_SYNC_TIMEOUT: Duration = Duration::from_secs(1);
/// How long to wait for fresh data while a predecessor serves, after which the data on disk will do. This leaves the
/// predecessor some of its `--drain-timeout` for finishing its calls.
const OVERLAP_SYNC_TIMEOUT: Duration = Duration::from_secs(3);
