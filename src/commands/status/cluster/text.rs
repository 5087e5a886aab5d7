//! The text form of `hookway status --cluster`.

use super::summary::{Agent, ClusterSummary, Member};
use crate::commands::status::text::{format_seconds, layout};

/// Renders `summary`, which was read from `namespace`.
pub(in crate::commands::status) fn render(summary: &ClusterSummary, namespace: &str) -> String {
    let data = if summary.stale { "STALE" } else { "current" };
    let suspended = ("suspended", summary.suspensions.iter().flatten().map(ToString::to_string).collect());
    if summary.gateways.is_empty() && summary.relays.is_empty() {
        let none = format!("none has a Lease in {namespace} (see --namespace); one with no tunnel listener keeps none");
        return layout([("gateways", vec![none]), suspended, ("warnings", summary.warnings.clone())]);
    }
    let rotation = summary.rotation.as_deref().unwrap_or(UNKNOWN);
    let has_gateways = |lines| if summary.gateways.is_empty() { Vec::new() } else { lines };
    layout([
        ("data", [&[data.into()], &summary.warnings[..]].concat()),
        suspended,
        ("rotation", has_gateways(vec![rotation.into()])),
        ("gateways", summary.gateways.iter().map(|gateway| gateway_line(gateway, summary)).collect()),
        ("relays", summary.relays.iter().map(member_line).collect()),
        ("agents", has_gateways(agent_lines(summary))),
    ])
}

fn member_line(member: &Member) -> String {
    let address = member.address.as_deref().unwrap_or("an unknown address");
    let version = member.version.as_deref().unwrap_or(UNKNOWN);
    let age = format_seconds(member.renewed_seconds_ago);
    let state = if member.stale { format!("SILENT for {age}") } else { format!("seen {age} ago") };
    format!("{} at {address}: version {version}; {state}", member.host)
}

fn gateway_line(gateway: &Member, summary: &ClusterSummary) -> String {
    let agents = gateway.agents.map_or(UNKNOWN.into(), |count| count.to_string());
    let line = format!("{}; agents: {agents}", member_line(gateway));
    match &gateway.rotation {
        Some(phase) if gateway.rotation != summary.rotation => format!("{line}; rotation: {phase}"),
        _ => line,
    }
}

fn agent_lines(summary: &ClusterSummary) -> Vec<String> {
    let Some(agents) = &summary.agents else { return vec![UNKNOWN.into()] };
    let without = summary.nodes_without_agent.iter().flatten().map(|node| format!("{node}: NONE"));
    without.chain(agents.iter().map(agent_line)).collect()
}

fn agent_line(agent: &Agent) -> String {
    let mut line = format!("{}: version {}", agent.node, agent.version.as_deref().unwrap_or(UNKNOWN));
    if !agent.missing_gateways.is_empty() {
        line += &format!("; NO TUNNEL to {}", agent.missing_gateways.join(", "));
    }
    if agent.behind_rotation {
        line += "; behind in the rotation";
    }
    line
}

const UNKNOWN: &str = "unknown";
