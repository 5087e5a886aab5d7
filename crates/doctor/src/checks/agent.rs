//! Checking the agent on the machine that the doctor runs on.

use hookway_base::host;
use hookway_cluster::status::{GatewayConnection, Status};

use crate::finding::{Code, Finding, Severity};
use crate::fixes::{INSTALL_HOST, START_HOST};
use crate::host::local_hookway::{LocalHookway, UnitState};
use crate::text::short_list;

/// Reports an agent that is stopped, or that lacks a tunnel to a gateway.
///
/// `if_useless` is the severity for an agent that has no tunnel at all. Calls may work even so, by another path.
pub(crate) fn check(local: &LocalHookway, if_useless: Severity) -> Option<Finding> {
    let subject = format!("Node/{}", node_name(local));
    let breaks =
        "API servers reach this node's pods only through other nodes or directly, and its kubelet only directly";
    let Some(status) = &local.agent else {
        let UnitState::Stopped(state) = &local.agent_unit else { return None };
        return Some(Finding {
            code: Code::AgentMissing,
            severity: if_useless,
            subject,
            evidence: format!("hookway-agent.service is installed on this node, and is {state}"),
            breaks: breaks.into(),
            fix: vec![
                "# Start it. If it does not stay up, `journalctl -u hookway-agent` says why:".into(),
                "sudo systemctl start hookway-agent".into(),
            ],
        });
    };

    let (connected, lost) = gateways(status);
    if !connected.is_empty() && lost.is_empty() {
        return None;
    }
    let describe = |gateway: &&GatewayConnection| match &gateway.problem {
        Some(problem) => format!("{} ({problem})", gateway.address),
        None => gateway.address.clone(),
    };
    let evidence = if lost.is_empty() {
        format!("the agent on this node knows of no gateway: {}", short_list(&status.missing, "; "))
    } else {
        format!("the agent on this node has no tunnel to {}", short_list(lost.iter().map(describe), ", "))
    };
    Some(Finding {
        code: Code::AgentDisconnected,
        severity: if connected.is_empty() { if_useless } else { Severity::Warning },
        subject,
        evidence,
        breaks: if connected.is_empty() { breaks.into() } else { format!("Where there is no tunnel, {breaks}") },
        fix: fix_lost_tunnel(lost.first().copied()),
    })
}

/// A sentence for the report about an agent that runs on this machine, unless a finding says it all.
pub(crate) fn note(local: &LocalHookway) -> Option<String> {
    let Some(status) = &local.agent else {
        let unanswered = "hookway-agent.service runs, but was not examined. Give its --admin-listen.";
        return (local.agent_unit == UnitState::Running).then(|| unanswered.into());
    };
    let addresses: Vec<_> = gateways(status).0.iter().map(|gateway| &gateway.address).collect();
    let node = node_name(local);
    (!addresses.is_empty()).then(|| format!("The agent on {node} has a tunnel to {}.", short_list(addresses, ", ")))
}

/// The finding for a run that examined only the agent.
pub(crate) fn no_kubeconfig() -> Finding {
    Finding {
        code: Code::RbacMissing,
        severity: Severity::Warning,
        subject: "kubeconfig".into(),
        evidence: "there is no kubeconfig here, so only this node's agent was examined".into(),
        breaks: "No webhook was tested".into(),
        fix: vec!["# On a control-plane host:".into(), "sudo hookway doctor".into()],
    }
}

fn fix_lost_tunnel(gateway: Option<&GatewayConnection>) -> Vec<String> {
    let Some(GatewayConnection { address, problem, .. }) = gateway else {
        return vec!["# Unless it has been done, run this on each control-plane host:".into(), INSTALL_HOST.into()];
    };
    let problem = problem.as_deref().unwrap_or_default().to_lowercase();
    if problem.contains("connection refused") {
        vec![format!("# No gateway listens at {address}. On its host:"), START_HOST.into()]
    } else if ["timed out", "no answer", "no route", "unreachable"].iter().any(|words| problem.contains(words)) {
        vec![
            format!("# Let this node reach {address} by TCP: check routes and firewalls."),
            "# If that host is gone for good, delete its Lease (see docs/reference/tunnel.md).".into(),
        ]
    } else {
        vec![
            format!("# The gateway at {address} logs why it refuses an agent. On its host:"),
            "journalctl -u hookway -e".into(),
        ]
    }
}

/// The gateways to which the agent has a tunnel, and then those to which it has none.
fn gateways(status: &Status) -> (Vec<&GatewayConnection>, Vec<&GatewayConnection>) {
    status.agent.iter().flat_map(|agent| &agent.gateways).partition(|gateway| gateway.connected)
}

fn node_name(local: &LocalHookway) -> String {
    local.agent.as_ref().and_then(|status| status.agent.as_ref()?.node.clone()).unwrap_or_else(host::name)
}
