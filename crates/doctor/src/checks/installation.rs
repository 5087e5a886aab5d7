//! Gaps in Hookway's own installation, and in what the doctor may read.

use std::collections::BTreeSet;
use std::time::Duration;

use hookway_base::host;
use hookway_cluster::api::ApiError;
use hookway_cluster::presence::Peer;
use hookway_cluster::registration;

use crate::advice::{INSTALL_AGENT, INSTALL_HOST};
use crate::diagnose::Observations;
use crate::finding::{Code, Finding, Severity, some_of};
use crate::inventory::Inventory;
use crate::webhook::Webhook;

pub(crate) fn findings(observations: &Observations<'_>) -> Vec<Finding> {
    let mut findings = gateways_missing(observations.inventory);
    findings.extend(agents_missing(observations));
    findings.extend(hookway_is_forbidden(observations));
    findings
}

/// For reads of the doctor's own that were forbidden.
pub(crate) fn doctor_is_forbidden(errors: &[ApiError], severity: Severity) -> Option<Finding> {
    let forbidden = BTreeSet::from_iter(errors.iter().filter(|error| error.is_forbidden()).map(ToString::to_string));
    let reads = forbidden.iter().filter_map(|error| error.split(':').next());
    (!forbidden.is_empty()).then(|| Finding {
        code: Code::RbacMissing,
        severity,
        subject: "kubeconfig".into(),
        evidence: format!("the doctor's user {}", Vec::from_iter(BTreeSet::from_iter(reads)).join(", ")),
        breaks: "The checks that need those were left out".into(),
        fix: vec![
            "# Run it as an administrator:".into(),
            "sudo hookway doctor --kubeconfig /etc/kubernetes/admin.conf".into(),
        ],
    })
}

/// Only where Hookway is installed beside some API server: elsewhere, none is expected.
fn gateways_missing(inventory: &Inventory) -> Vec<Finding> {
    let (servers, peers) =
        (inventory.api_server_hosts(), Vec::from_iter(inventory.hookway_leases.iter().map(Peer::of)));
    if !peers.iter().any(|peer| servers.contains_key(&peer.host)) {
        return Vec::new();
    }
    let is_ours = |webhook: &&Webhook| webhook.object == registration::NAME && webhook.service().is_none();
    let blocks_pods =
        inventory.webhooks.iter().filter(is_ours).filter_map(Webhook::admission).any(|one| one.fails_closed());
    let running = servers.into_iter().filter(|(_, age)| *age < API_SERVER_SILENCE).map(|(host, _)| host);
    let finding = |host: String| Finding {
        code: Code::GatewayMissing,
        severity: if blocks_pods { Severity::Error } else { Severity::Warning },
        subject: format!("Host/{host}"),
        evidence: format!("an API server runs on {host}, and no Hookway there has renewed its Lease"),
        breaks: "Requests that reach that API server get no injection, and its webhook calls are not carried".into(),
        fix: vec![format!("# On {host}:"), INSTALL_HOST.into()],
    };
    running.filter(|host| !peers.iter().any(|peer| peer.is_live() && peer.host == *host)).map(finding).collect()
}

fn agents_missing(observations: &Observations<'_>) -> Option<Finding> {
    let servers = observations.inventory.api_server_hosts();
    let nodes =
        Vec::from_iter(observations.gateway()?.nodes_left_out().iter().filter(|node| !servers.contains_key(*node)));
    Some(Finding {
        code: Code::AgentMissing,
        severity: Severity::Warning,
        subject: format!("Node/{}", nodes.first()?),
        evidence: format!("other nodes have a tunnel to this host, but not {}", some_of(&nodes, ", ")),
        breaks:
            "Pods there are reached only by way of other nodes or a direct dial, and kubelets only by a direct dial"
                .into(),
        fix: vec![format!("# On {}:", some_of(&nodes, ", ")), INSTALL_AGENT.into()],
    })
}

fn hookway_is_forbidden(observations: &Observations<'_>) -> Option<Finding> {
    let refused =
        Vec::from_iter(observations.instance.as_ref()?.missing.iter().filter(|line| line.contains(ApiError::GRANT)));
    (!refused.is_empty()).then(|| Finding {
        code: Code::RbacMissing,
        severity: Severity::Error,
        subject: format!("Host/{}", host::name()),
        evidence: format!("the Hookway on this host is waiting for permissions: {}", some_of(refused, "; ")),
        breaks: "It is not ready until they are granted".into(),
        fix: vec!["# This grants them again, as does `kubectl apply -f deploy/rbac.yaml`:".into(), INSTALL_HOST.into()],
    })
}

/// An API server renews its Lease every ten seconds, and a dead one's stays for an hour.
const API_SERVER_SILENCE: Duration = Duration::from_secs(180);
