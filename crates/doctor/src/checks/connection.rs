//! Turning the result of one dial into a problem.

use hookway_cluster::status::STATUS_LINE_MARKER;

use crate::api_server::egress::EgressTransport;
use crate::dial_plan::{Dial, DialPlan};
use crate::finding::Code;
use crate::observations::Observations;
use crate::probe::{ProbeError, ProbeResult};
use crate::problem::Problem;
use crate::{refusal, symptom};

/// Reports what went wrong with `dial`, which is one of the dials of `plan`. Certificates are checked elsewhere.
pub(super) fn check(
    dial: &Dial,
    probe: &ProbeResult,
    plan: &DialPlan,
    observations: &Observations<'_>,
) -> Option<Problem> {
    let Some(error) = &probe.error else { return check_api_server_resolver(dial, observations) };
    let failed = |code| Problem::new(code, format!("connecting to {dial}: {error}"));
    Some(match error {
        ProbeError::Untestable(_) => return None,
        ProbeError::Lookup(reason) => lookup_failed(dial, reason, observations),
        ProbeError::NoRoute(_) => failed(Code::NoRoute),
        // The handshake completed, so the server may ignore only the doctor's own request.
        ProbeError::NoResponse(_) if probe.has_certificate() => failed(Code::ConnectTimeout).into_warning(),
        ProbeError::Timeout(_) | ProbeError::NoResponse(_) => failed(Code::ConnectTimeout),
        ProbeError::Refused => failed(Code::ConnectRefused),
        ProbeError::LargePacketsDropped => failed(Code::MtuBlackHole),
        ProbeError::Handshake(_) => failed(Code::TlsHandshake),
        ProbeError::ProxyUnavailable(reason) => proxy_unavailable(dial, reason, observations),
        ProbeError::ProxyRefused(status) => {
            blame_missing_agent(proxy_refused(dial, status, observations), dial, plan, observations)
        }
        // A gateway refuses a captured connection by resetting it.
        ProbeError::Closed => match observations.recent_refusal(dial) {
            Some(recent) => {
                let evidence = format!("the Hookway on this host says: {}", recent.reason);
                blame_missing_agent(refusal::problem_from_status(recent, evidence), dial, plan, observations)
            }
            None => failed(Code::ConnectRefused),
        },
    })
}

/// Warns that the doctor's successful lookup of a cluster name proves nothing if the API server asks another server.
fn check_api_server_resolver(dial: &Dial, observations: &Observations<'_>) -> Option<Problem> {
    let is_resolved_on_this_host = dial.egress == EgressTransport::Direct && !dial.uses_proxy_env;
    if !is_resolved_on_this_host || !observations.is_cluster_name(&dial.host) {
        return None;
    }
    let nameserver = observations.resolver.differing_api_server_nameserver()?;
    let evidence = format!(
        "this host resolves {}, but the API server has a resolv.conf of its own, and asks {nameserver}",
        dial.host
    );
    Some(Problem::new(Code::HostDns, evidence).into_warning())
}

fn lookup_failed(dial: &Dial, reason: &str, observations: &Observations<'_>) -> Problem {
    let mut evidence = vec![reason.to_owned()];
    if observations.is_cluster_name(&dial.host) {
        evidence.extend(observations.resolver.obstacles(&dial.host, observations.dns_address()));
    }
    Problem::new(Code::HostDns, evidence.join("; "))
}

fn proxy_unavailable(dial: &Dial, reason: &str, observations: &Observations<'_>) -> Problem {
    let is_gateway_missing = dial.egress.is_hookways_socket() && observations.gateway().is_none();
    let code = if is_gateway_missing { Code::GatewayMissing } else { Code::ConnectRefused };
    Problem::new(code, format!("the API server dials through {}, which cannot be used: {reason}", proxy_name(dial)))
}

fn proxy_refused(dial: &Dial, status: &str, observations: &Observations<'_>) -> Problem {
    let evidence = format!("{} says: {status}", proxy_name(dial));
    match observations.recent_refusal(dial) {
        // Without the marker, the reply came from another proxy.
        Some(recent) if status.contains(STATUS_LINE_MARKER) => refusal::problem_from_status(recent, evidence),
        _ => symptom::problem_from_message(status, Code::ConnectRefused, evidence),
    }
}

/// Changes the code to `agent-missing` if a proxy cannot reach the endpoints, and none of their nodes has an agent.
fn blame_missing_agent(problem: Problem, dial: &Dial, plan: &DialPlan, observations: &Observations<'_>) -> Problem {
    let endpoints = if dial.node.is_some() { std::slice::from_ref(dial) } else { plan.endpoints() };
    let lacks_agent = |endpoint: &Dial| {
        let Some(node) = &endpoint.node else { return false };
        observations.nodes_missing_agent().iter().any(|name| name == node.as_str())
    };
    if problem.code.is_unreachable() && endpoints.iter().all(lacks_agent) {
        Problem { code: Code::AgentMissing, ..problem }
    } else {
        problem
    }
}

fn proxy_name(dial: &Dial) -> String {
    match dial.egress.proxy_name() {
        Some(name) if !dial.uses_proxy_env => name,
        _ => "the proxy".into(),
    }
}
