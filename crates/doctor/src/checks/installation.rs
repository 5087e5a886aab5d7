//! Checking for hosts, nodes and pods that Hookway's installation has missed.

use std::net::SocketAddr;
use std::time::Duration;

use hookway_base::host;
use hookway_base::text::shell_word;
use hookway_cluster::membership::{Peer, role_of};
use hookway_cluster::well_known::INJECTOR_REGISTRATION;

use crate::finding::{Code, Finding, Severity};
use crate::fixes::{INSTALL_AGENT, INSTALL_HOST, START_HOST};
use crate::host::local_hookway::UnitState;
use crate::inventory::Inventory;
use crate::inventory::gateways::{GatewayLease, MAX_API_SERVER_LEASE_AGE};
use crate::inventory::pods::UninjectedPod;
use crate::observations::Observations;
use crate::text::short_list;

/// A gateway that was installed beside an API server, and does not run.
pub(crate) struct StoppedGateway {
    pub(crate) host: String,
    pub(crate) address: Option<SocketAddr>,
    /// How long its Lease has gone without a renewal, if it has one.
    pub(crate) silent_for: Option<Duration>,
    pub(crate) evidence: String,
    pub(crate) fix: Vec<String>,
}

/// Lists the stopped gateways, starting with this host's. Of the others, only their Leases tell.
pub(crate) fn stopped_gateways(observations: &Observations<'_>) -> Vec<StoppedGateway> {
    let this_host = host::name();
    let (own, others): (Vec<_>, Vec<_>) =
        observations.inventory.gateways().into_iter().partition(|lease| lease.host == this_host);
    let describe = |GatewayLease { host, address, silent_for, .. }| StoppedGateway {
        evidence: format!("Hookway has stopped on {host}: its Lease is {} s overdue", silent_for.as_secs()),
        fix: vec![
            format!("# On {host}, start it. If it does not stay up, `journalctl -u hookway` says why:"),
            START_HOST.into(),
        ],
        silent_for: Some(silent_for),
        address,
        host,
    };
    let here = stopped_on_this_host(observations, own.first());
    here.into_iter().chain(others.into_iter().filter(GatewayLease::is_stopped).map(describe)).collect()
}

/// Reports each running API server that has no live Hookway on its host.
///
/// This applies only if Hookway has been installed beside some API server, since otherwise none is expected.
pub(super) fn check_gateways(observations: &Observations<'_>) -> Vec<Finding> {
    let inventory = observations.inventory;
    let severity = if injector_on_hosts_fails_closed(inventory) { Severity::Error } else { Severity::Warning };
    let finding = |host: &str, evidence, fix| Finding {
        code: Code::GatewayMissing,
        severity,
        subject: format!("Host/{host}"),
        evidence,
        breaks: "Requests that reach that API server get no injection, and its webhook calls are not proxied".into(),
        fix,
    };
    let mut api_server_hosts = inventory.api_server_hosts();
    let hookways: Vec<_> =
        inventory.hookway_leases.iter().filter(|lease| role_of(lease).is_some()).map(Peer::of).collect();
    let is_expected = hookways.iter().any(|hookway| api_server_hosts.contains_key(&hookway.host));
    let mut findings = Vec::new();
    for StoppedGateway { host, evidence, fix, .. } in stopped_gateways(observations) {
        api_server_hosts.remove(&host);
        findings.push(finding(&host, evidence, fix));
    }
    for (host, lease_age) in api_server_hosts {
        let has_hookway = hookways.iter().any(|hookway| hookway.is_live() && hookway.host == host);
        if is_expected && lease_age < MAX_API_SERVER_LEASE_AGE && !has_hookway {
            let evidence = format!("an API server runs on {host}, and no Hookway there has renewed its Lease");
            findings.push(finding(&host, evidence, vec![format!("# On {host}:"), INSTALL_HOST.into()]));
        }
    }
    findings
}

/// Reports the workers that have no tunnel to this host's gateway, although other nodes have one.
pub(super) fn check_agents(observations: &Observations<'_>) -> Option<Finding> {
    let api_server_hosts = observations.inventory.api_server_hosts();
    let workers: Vec<_> =
        observations.nodes_missing_agent().iter().filter(|node| !api_server_hosts.contains_key(*node)).collect();
    let names = short_list(&workers, ", ");
    let breaks = "Pods there are reached only through other nodes or a direct dial, and kubelets only by a direct dial";
    Some(Finding {
        code: Code::AgentMissing,
        severity: Severity::Warning,
        subject: format!("Node/{}", workers.first()?),
        evidence: format!("other nodes have a tunnel to this host, but not {names}"),
        breaks: breaks.into(),
        fix: vec![format!("# On {names}:"), INSTALL_AGENT.into()],
    })
}

/// Reports a pod that should have a sidecar and lacks it.
pub(super) fn injection_missed(pod: &UninjectedPod) -> Finding {
    let UninjectedPod { namespace, name, sidecar, has_owner } = pod;
    let remedy = if *has_owner { "Delete it, so that its owner replaces it" } else { "Delete it, and create it again" };
    Finding {
        code: Code::InjectionMissed,
        severity: Severity::Warning,
        subject: format!("Pod/{namespace}/{name}"),
        evidence: format!("it should have the sidecar {sidecar:.100}, and was not injected"),
        breaks: "It runs without that sidecar for as long as it lives".into(),
        fix: vec![
            format!(
                "# It was created while the injector was not being called, or was skipped with a warning. {remedy}:"
            ),
            format!("kubectl -n {} delete pod {}", shell_word(namespace), shell_word(name)),
        ],
    }
}

/// Whether each API server calls the injector on its own host, by URL, and refuses pods if that call fails.
fn injector_on_hosts_fails_closed(inventory: &Inventory) -> bool {
    inventory.webhooks.iter().any(|webhook| {
        webhook.object_name == INJECTOR_REGISTRATION
            && webhook.service().is_none()
            && webhook.admission().is_some_and(|admission| admission.fails_closed() && !admission.is_suspended())
    })
}

fn stopped_on_this_host(observations: &Observations<'_>, lease: Option<&GatewayLease>) -> Option<StoppedGateway> {
    let local = &observations.local_hookway;
    let start = |comment: &str, command: &str| vec![format!("# {comment}"), command.into()];
    let has_stopped = "Hookway has stopped on this host";
    let (evidence, fix) = match &local.host_unit {
        _ if observations.gateway().is_some() => return None,
        // This host may belong to another cluster than the one that is examined.
        UnitState::Stopped(_) if lease.is_none() && observations.api_server.is_none() => return None,
        UnitState::Stopped(state) => (
            format!("{has_stopped}: hookway.service is {state}"),
            start("Start it. If it does not stay up, `journalctl -u hookway` says why:", START_HOST),
        ),
        _ if !local.is_tunnel_port_closed => return None,
        UnitState::Running => return None,
        UnitState::NotInstalled => {
            (has_stopped.into(), start("Start it as you did before, or install it as a service:", INSTALL_HOST))
        }
        UnitState::Unknown => (has_stopped.into(), vec!["# Start it as you did before.".into()]),
    };
    Some(StoppedGateway {
        host: host::name(),
        address: lease.and_then(|lease| lease.address),
        silent_for: lease.map(|lease| lease.silent_for),
        evidence,
        fix,
    })
}
