//! The text form of `hookway status`: titled sections of lines, with faults in capitals.

use hookway_base::text::one_line;
use hookway_cluster::status::{
    CallRoute, ConnectedAgent, GatewayConnection, GatewayMember, LimitStatus, PathKind, RefusedWrite, Status,
    WebhookStatus,
};
use k8s_openapi::jiff::Timestamp;

use super::replicas;
use super::shield;

/// Renders `status`. A section with no lines is left out, as for a role that does not run.
pub(super) fn render(status: &Status, now: Timestamp) -> String {
    let tunnels = status.agent.iter().flat_map(|agent| &agent.gateways);
    let webhooks = status.proxy.iter().flat_map(|proxy| &proxy.webhooks);
    let proxy_limits = status.proxy.iter().flat_map(|proxy| &proxy.at_limit);
    let agent_limits = status.agent.iter().flat_map(|agent| &agent.at_limit);
    let sections = [
        ("hookway", vec![overview_line(status)]),
        ("ready", readiness_lines(status)),
        ("writes", status.refused_writes.iter().map(|write| refused_write_line(write, now)).collect()),
        ("suspended", status.suspensions.iter().flatten().map(ToString::to_string).collect()),
        ("data", data_line(status).into_iter().collect()),
        ("certs", certificate_lines(status, now)),
        ("gateways", status.gateways.iter().flatten().map(gateway_line).collect()),
        ("tunnels", tunnels.map(tunnel_line).collect()),
        ("agents", agent_lines(status)),
        ("webhooks", webhooks.flat_map(|webhook| webhook_lines(webhook, now)).collect()),
        ("shield", shield::lines(status)),
        ("limits", proxy_limits.chain(agent_limits).map(limit_line).collect()),
        ("sidecars", sidecar_lines(status)),
    ];
    layout(sections)
}

/// Puts each section's title in a column before its lines.
pub(super) fn layout(sections: impl IntoIterator<Item = (&'static str, Vec<String>)>) -> String {
    let mut text = String::new();
    for (title, lines) in sections {
        for (index, line) in lines.iter().enumerate() {
            let title = if index == 0 { title } else { "" };
            text += &format!("{title:9} {}\n", one_line(line));
        }
    }
    text
}

fn overview_line(status: &Status) -> String {
    let mut line = status.version.clone();
    if let Some(host) = &status.host {
        line += &format!(" on {host}");
    }
    line += &format!(": {}", status.roles.join(", "));
    if let Some(node) = status.agent.as_ref().and_then(|agent| agent.node.as_ref()) {
        line += &format!(" (enrolled as {node})");
    }
    line
}

/// A process can be ready while the cluster is down, so a plain "yes" is kept for when nothing is known to fail.
fn readiness_lines(status: &Status) -> Vec<String> {
    let webhooks = || status.proxy.iter().flat_map(|proxy| &proxy.webhooks);
    let caveats = [
        (!status.refused_writes.is_empty(), "WRITES ARE REFUSED"),
        (status.suspensions.iter().flatten().any(|suspension| !suspension.undone), "A WEBHOOK IS SUSPENDED"),
        (webhooks().any(|webhook| webhook.up == Some(false)), "A WEBHOOK IS DOWN"),
        (webhooks().flat_map(|webhook| &webhook.pods).any(|pod| pod.ejection.is_some()), "A POD IS EJECTED"),
        (webhooks().any(|webhook| webhook.up.is_none()), "a webhook is not known to be up"),
        (shield::is_any_missing(status), "A SERVICE IS NOT SHIELDED"),
        (status.agent.iter().flat_map(|agent| &agent.gateways).any(|tunnel| !tunnel.connected), "A TUNNEL IS DOWN"),
    ];
    let caveats: Vec<_> = caveats.into_iter().filter_map(|(applies, text)| applies.then_some(text)).collect();
    let verdict = match (status.ready, caveats.is_empty()) {
        (false, _) => "NO".into(),
        (true, true) => "yes".into(),
        (true, false) => format!("yes, but {}", caveats.join(" and ")),
    };
    [&[verdict], &status.missing[..]].concat()
}

fn refused_write_line(write: &RefusedWrite, now: Timestamp) -> String {
    let age = format_seconds(seconds_until(&write.at, now).unwrap_or_default().unsigned_abs());
    let consequence = if write.by_installer { ", so `hookway install host` IS NOT FINISHED" } else { "" };
    format!("REFUSED {age} ago{consequence}: {}", write.reason)
}

fn data_line(status: &Status) -> Option<String> {
    let stale = |seconds| format!("STALE for {}", format_seconds(seconds));
    let Some(cluster) = &status.cluster else {
        // The process may watch nothing at all, so there is something to say only if a watch is failing.
        return if status.data_age_seconds > 0 { Some(stale(status.data_age_seconds)) } else { None };
    };
    let age = if cluster.data_age_seconds > 0 { stale(cluster.data_age_seconds) } else { "current".into() };
    Some(format!(
        "{age}; Services: {}, EndpointSlices: {}, Nodes: {}",
        cluster.services, cluster.endpoint_slices, cluster.nodes
    ))
}

fn certificate_lines(status: &Status, now: Timestamp) -> Vec<String> {
    let mut expiries = Vec::new();
    if let Some(certificates) = &status.certificates {
        expiries.extend([("CA", &certificates.ca_expires), ("leaf", &certificates.leaf_expires)]);
    }
    if let Some(certificates) = &status.egress_certificates {
        expiries.extend([("egress CA", &certificates.ca_expires), ("egress leaf", &certificates.leaf_expires)]);
    }
    if let Some(time) = status.agent.as_ref().and_then(|agent| agent.certificate_expires.as_ref()) {
        expiries.push(("agent", time));
    }
    let line = |(name, time): (&str, &String)| Some(format!("{name} {} ({time})", describe_expiry(time, now)?));
    expiries.into_iter().filter_map(line).collect()
}

fn gateway_line(gateway: &GatewayMember) -> String {
    let address = gateway.address.as_deref().unwrap_or("an unknown address");
    let age = format_seconds(gateway.renewed_seconds_ago);
    let state = if gateway.live { format!("seen {age} ago") } else { format!("SILENT for {age}") };
    format!("{} at {address}: {state}", gateway.host)
}

fn tunnel_line(tunnel: &GatewayConnection) -> String {
    let state = if tunnel.connected { "connected" } else { "NOT CONNECTED" };
    match &tunnel.problem {
        Some(problem) => format!("{}: {state}; {problem}", tunnel.address),
        None => format!("{}: {state}", tunnel.address),
    }
}

fn agent_lines(status: &Status) -> Vec<String> {
    let Some(proxy) = &status.proxy else { return Vec::new() };
    let mut lines = Vec::new();
    for agent in &proxy.agents {
        let ConnectedAgent { node, address, since, streams, version } = agent;
        let version = version.as_deref().unwrap_or("unknown");
        lines.push(format!("{node} from {address} since {since}; streams: {streams}; version {version}"));
    }
    if !proxy.nodes_without_agent.is_empty() {
        lines.push(format!("none on {}", proxy.nodes_without_agent.join(", ")));
    }
    lines
}

fn webhook_lines(webhook: &WebhookStatus, now: Timestamp) -> Vec<String> {
    let state = match webhook.up {
        Some(true) => "up",
        Some(false) => "DOWN",
        None if webhook.unconfirmed.is_some() => "unconfirmed",
        None => "not checked",
    };
    let mut summary = format!("{}:{}: {state}", webhook.service, webhook.port);
    let node = webhook.node.as_deref().unwrap_or("an unknown node");
    match webhook.path {
        _ if webhook.calls == Some(CallRoute::Bypass) => summary += "; called without Hookway",
        Some(PathKind::Direct) => summary += "; direct",
        Some(PathKind::Agent) => summary += &format!("; by the agent on {node}"),
        Some(PathKind::OtherAgent) => summary += &format!("; by another node's agent, on {node}"),
        Some(PathKind::Unknown) | None => {}
    }
    if let Some(expiry) = webhook.certificate_expires.as_ref().and_then(|time| describe_expiry(time, now)) {
        summary += &format!("; certificate {expiry}");
    }

    let mut lines = vec![summary];
    lines.extend(webhook.unconfirmed.iter().map(|doubt| format!("  {doubt}")));
    lines.extend(replicas::lines(webhook).iter().map(|line| format!("  {line}")));
    if let Some(error) = &webhook.last_error
        && let Some(seconds) = seconds_until(&error.at, now)
    {
        lines.push(format!("  last error, {} ago: {}", format_seconds(seconds.unsigned_abs()), error.reason));
    }
    lines
}

fn limit_line(status: &LimitStatus) -> String {
    let LimitStatus { target, held, capacity, limit, .. } = status;
    let line = format!("{target} is AT ITS LIMIT, with {held} of the {capacity} {limit}");
    match &status.node {
        Some(node) => format!("{line} of the tunnel to {node}"),
        None => line,
    }
}

fn sidecar_lines(status: &Status) -> Vec<String> {
    let Some(injector) = &status.injector else { return Vec::new() };
    let mut summary = if injector.definitions.is_empty() { "none".into() } else { injector.definitions.join(", ") };
    if let Some(fingerprint) = &injector.fingerprint {
        summary += &format!(" ({fingerprint})");
    }
    let mut lines = vec![summary];
    lines.extend(injector.problems.iter().map(|problem| format!("PROBLEM: {problem}")));
    for peer in status.injectors.iter().flatten().filter(|peer| Some(&peer.host) != status.host.as_ref()) {
        let comparison = match peer.differs {
            Some(true) => format!("DIFFERENT definitions ({})", peer.fingerprint.as_deref().unwrap_or_default()),
            Some(false) => "the same definitions".into(),
            None => "definitions that cannot be compared".into(),
        };
        lines.push(format!("{} has {comparison}", peer.host));
    }
    lines
}

fn describe_expiry(time: &str, now: Timestamp) -> Option<String> {
    let seconds = seconds_until(time, now)?;
    let span = format_seconds(seconds.unsigned_abs());
    Some(if seconds < 0 { format!("EXPIRED {span} ago") } else { format!("expires in {span}") })
}

/// The seconds from `now` until an RFC 3339 `time`, which are negative if it has passed.
fn seconds_until(time: &str, now: Timestamp) -> Option<i64> {
    // A certificate that never expires says 9999-12-31, which is a day more than a `Timestamp` can hold.
    let time = if time.starts_with("9999-") { Timestamp::MAX } else { time.parse().ok()? };
    Some(time.as_second() - now.as_second())
}

/// Formats a length of time in the largest unit of which it has at least two.
pub(super) fn format_seconds(seconds: u64) -> String {
    let units = [(365 * 86_400, "years"), (86_400, "days"), (3600, "h"), (60, "min")];
    let (length, unit) = units.into_iter().find(|(length, _)| seconds >= 2 * length).unwrap_or((1, "s"));
    format!("{} {unit}", seconds / length)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn render_in_2030(status: Value) -> String {
        render(&serde_json::from_value(status).unwrap(), "2030-01-01T00:00:00Z".parse().unwrap())
    }

    #[test]
    fn stale_data_is_shown_for_a_process_that_keeps_no_snapshot() {
        let injector =
            |age: u64| render_in_2030(json!({"roles": ["injector"], "cluster": null, "dataAgeSeconds": age}));
        assert!(injector(300).ends_with("data      STALE for 5 min\n"), "{}", injector(300));
        assert!(!injector(0).contains("data"));
    }

    #[test]
    fn a_ready_process_whose_writes_are_refused_does_not_just_say_yes() {
        let write = json!({"reason": "cannot create configmaps", "at": "2029-12-31T23:59:55Z"});
        let text = render_in_2030(json!({"ready": true, "refusedWrites": [write]}));
        let expected = "yes, but WRITES ARE REFUSED\nwrites    REFUSED 5 s ago: cannot create configmaps\n";
        assert!(text.ends_with(expected), "{text}");
    }

    #[test]
    fn an_agent_that_lacks_a_tunnel_does_not_just_say_yes() {
        let gateways = json!([{"address": "a:1", "connected": true}, {"address": "b:1", "connected": false}]);
        let text = render_in_2030(json!({"ready": true, "agent": {"gateways": gateways}}));
        assert!(text.contains("yes, but A TUNNEL IS DOWN\n"), "{text}");
    }

    #[test]
    fn faults_stand_out_and_absent_fields_leave_no_row() {
        let status = json!({
            "version": "1", "roles": ["proxy"], "ready": false, "missing": ["tunnel: none"],
            "cluster": {"dataAgeSeconds": 300, "services": 1, "endpointSlices": 2, "nodes": 3},
            "gateways": [{"host": "cp-1", "address": "a:1", "live": false, "renewedSecondsAgo": 7200}],
            "proxy": {"webhooks": [
                {"service": "a/b", "port": 1, "up": true, "path": "other-agent", "node": "n",
                 "certificateExpires": "9999-12-31T23:59:59Z"},
                {"service": "a/c", "port": 2, "up": false, "certificateExpires": "2029-12-29T00:00:00Z",
                 "lastError": {"reason": "no", "at": "2029-12-31T23:59:55Z"}},
            ]},
        });
        let expected = "\
hookway   1: proxy
ready     NO
          tunnel: none
data      STALE for 5 min; Services: 1, EndpointSlices: 2, Nodes: 3
gateways  cp-1 at a:1: SILENT for 2 h
webhooks  a/b:1: up; by another node's agent, on n; certificate expires in 7975 years
          a/c:2: DOWN; certificate EXPIRED 3 days ago
            last error, 5 s ago: no
";
        assert_eq!(render_in_2030(status), expected);
    }
}
