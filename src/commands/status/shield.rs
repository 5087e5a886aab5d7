//! The lines of `hookway status` about the shield.

use hookway_cluster::status::{ShieldStatus, Status};

/// The lines for every Service that asks for the shield.
pub(super) fn lines(status: &Status) -> Vec<String> {
    shields(status).flat_map(service_lines).collect()
}

/// Whether some Service asks for the shield and does not have it.
pub(super) fn is_any_missing(status: &Status) -> bool {
    shields(status).any(|shield| !shield.shielded)
}

fn shields(status: &Status) -> impl Iterator<Item = &ShieldStatus> {
    status.proxy.iter().flat_map(|proxy| &proxy.shields)
}

fn service_lines(shield: &ShieldStatus) -> Vec<String> {
    let ShieldStatus { service, guarded, endpoints, .. } = shield;
    let state = if shield.shielded { "shielded, but not from each pod's own node" } else { "NOT SHIELDED" };
    let mut lines = vec![format!("{service}: {state}; endpoints guarded: {guarded} of {endpoints}")];
    lines.extend(shield.problems.iter().map(|problem| format!("  {problem}")));
    if let Some(policy) = &shield.network_policy {
        lines
            .push("  if your CNI enforces NetworkPolicies, this one does the job, even while an agent is down:".into());
        lines.extend(policy.lines().map(|line| format!("    {line}")));
    }
    lines
}
