//! A run of the doctor on a worker, where the cluster cannot be read.

use std::net::SocketAddr;

use crate::checks::agent;
use crate::finding::Severity;
use crate::host::local_hookway::LocalHookway;
use crate::report::Report;

/// Examines the agent on this machine, which takes no kubeconfig. It returns `None` if the machine has no agent.
///
/// The agent is looked for at the admin server's address `admin`, and at that of an installed agent.
pub async fn examine_agent(admin: Option<SocketAddr>) -> Option<Report> {
    let local = LocalHookway::read(admin, None).await;
    let mut report = report_on_agent(&local);
    report.cluster_findings.push(agent::no_kubeconfig());
    local.has_agent().then_some(report)
}

/// With no calls to go by, an agent that carries nothing is an error.
pub(crate) fn report_on_agent(local: &LocalHookway) -> Report {
    Report {
        notes: agent::note(local).into_iter().collect(),
        cluster_findings: agent::check(local, Severity::Error).into_iter().collect(),
        ..Report::default()
    }
}
