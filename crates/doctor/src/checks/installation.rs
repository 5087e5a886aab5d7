//! Checking for hosts, nodes and pods that Hookway's installation has missed.

use std::time::Duration;

use hookway_base::text::shell_word;
use hookway_cluster::membership::Peer;
use hookway_cluster::well_known::INJECTOR_REGISTRATION;

use crate::finding::{Code, Finding, Severity};
use crate::fixes::{INSTALL_AGENT, INSTALL_HOST};
use crate::inventory::Inventory;
use crate::inventory::pods::UninjectedPod;
use crate::observations::Observations;
use crate::text::short_list;

/// Reports each running API server that has no live Hookway on its host.
///
/// This applies only if Hookway has been installed beside some API server, since otherwise none is expected.
pub(super) fn check_gateways(inventory: &Inventory) -> Vec<Finding> {
    let api_server_hosts = inventory.api_server_hosts();
    let hookways: Vec<_> = inventory.hookway_leases.iter().map(Peer::of).collect();
    if !hookways.iter().any(|hookway| api_server_hosts.contains_key(&hookway.host)) {
        return Vec::new();
    }
    let severity = if injector_on_hosts_fails_closed(inventory) { Severity::Error } else { Severity::Warning };
    let mut findings = Vec::new();
    for (host, lease_age) in api_server_hosts {
        let has_hookway = hookways.iter().any(|hookway| hookway.is_live() && hookway.host == host);
        if lease_age < MAX_API_SERVER_LEASE_AGE && !has_hookway {
            findings.push(Finding {
                code: Code::GatewayMissing,
                severity,
                subject: format!("Host/{host}"),
                evidence: format!("an API server runs on {host}, and no Hookway there has renewed its Lease"),
                breaks: "Requests that reach that API server get no injection, and its webhook calls are not proxied"
                    .into(),
                fix: vec![format!("# On {host}:"), INSTALL_HOST.into()],
            });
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

/// Reports a pod that asked for a sidecar and has none.
pub(super) fn injection_missed(pod: &UninjectedPod) -> Finding {
    let UninjectedPod { namespace, name, sidecar, has_owner } = pod;
    let remedy = if *has_owner { "Delete it, so that its owner replaces it" } else { "Delete it, and create it again" };
    Finding {
        code: Code::InjectionMissed,
        severity: Severity::Warning,
        subject: format!("Pod/{namespace}/{name}"),
        evidence: format!("it asks for the sidecar {sidecar:.100}, and was not injected"),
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
            && webhook.admission().is_some_and(|admission| admission.fails_closed())
    })
}

/// The age of its Lease at which an API server is taken to have stopped. An API server renews its Lease every ten
/// seconds, but the Lease of one that has stopped stays for an hour.
const MAX_API_SERVER_LEASE_AGE: Duration = Duration::from_secs(180);
