//! `hookway status`.

use std::io::Write;
use std::net::{Ipv4Addr, Ipv6Addr};

use anyhow::{Result, anyhow, bail, ensure};
use clap::Args;
use hookway_base::http::get_json;
use hookway_base::text::one_line;
use k8s_openapi::jiff::Timestamp;
use serde_json::Value;

use super::Output;
use crate::settings::{Address, Listen, Settings};

#[derive(Debug, Args)]
pub(crate) struct StatusCommand {
    /// text, or the JSON of /status
    #[arg(short, long, value_name = "FORMAT", default_value = "text", hide_possible_values = true)]
    output: Output,
}

impl StatusCommand {
    pub(crate) async fn run(&self, settings: &Settings) -> Result<()> {
        let Listen::At(Address(mut address)) = settings.admin_listen else {
            bail!("the status comes from the admin server, which is off; give its address with --admin-listen");
        };
        if address.ip().is_unspecified() {
            address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
        }
        let remedy = "start Hookway on this host, or give the --admin-listen or --config that it runs with";
        let status = get_json(address, "/status").await;
        let status = status.map_err(|problem| anyhow!("no status from {address}: {problem}; {remedy}"))?;
        ensure!(status["roles"].is_array(), "what listens on {address} is not Hookway; {remedy}");
        let text = match self.output {
            Output::Text => render(&status, Timestamp::now()),
            Output::Json => safe_json(&status) + "\n",
        };
        Ok(std::io::stdout().write_all(text.as_bytes())?)
    }
}

/// A field that is absent, as from an older release, leaves its row out.
fn render(status: &Value, now: Timestamp) -> String {
    let sections = [
        ("hookway", overview(status)),
        ("ready", readiness(status)),
        ("data", Vec::from_iter(data(&status["cluster"]))),
        ("certs", certificates(status, now)),
        ("gateways", items(&status["gateways"]).map(gateway).collect()),
        ("tunnels", items(&status["agent"]["gateways"]).map(tunnel).collect()),
        ("agents", agents(&status["proxy"])),
        ("webhooks", items(&status["proxy"]["webhooks"]).flat_map(|one| webhook(one, now)).collect()),
        ("limits", items(&status["proxy"]["atLimit"]).chain(items(&status["agent"]["atLimit"])).map(limit).collect()),
        ("sidecars", sidecars(status)),
    ];
    let rows = sections.iter().flat_map(|(title, lines)| {
        let titles = std::iter::once(*title).chain(std::iter::repeat(""));
        titles.zip(lines).map(|(title, line)| format!("{title:9} {}\n", one_line(line)))
    });
    rows.collect()
}

fn overview(status: &Value) -> Vec<String> {
    let host = status["host"].as_str().map(|host| format!(" on {host}")).unwrap_or_default();
    let node = status["agent"]["node"].as_str().map(|node| format!(" (enrolled as {node})")).unwrap_or_default();
    vec![format!("{}{host}: {}{node}", text(&status["version"]), list(&status["roles"]))]
}

fn readiness(status: &Value) -> Vec<String> {
    let verdict = if status["ready"] == true { "yes" } else { "NO" };
    std::iter::once(verdict.into()).chain(items(&status["missing"]).map(text)).collect()
}

fn data(cluster: &Value) -> Option<String> {
    let age = match cluster["dataAgeSeconds"].as_u64()? {
        0 => "current".into(),
        seconds => format!("STALE for {}", span(seconds)),
    };
    let [services, slices, nodes] = ["services", "endpointSlices", "nodes"].map(|kind| &cluster[kind]);
    Some(format!("{age}; Services: {services}, EndpointSlices: {slices}, Nodes: {nodes}"))
}

fn certificates(status: &Value, now: Timestamp) -> Vec<String> {
    let all = [
        ("CA", &status["certificates"]["caExpires"]),
        ("leaf", &status["certificates"]["leafExpires"]),
        ("egress CA", &status["egressCertificates"]["caExpires"]),
        ("egress leaf", &status["egressCertificates"]["leafExpires"]),
        ("agent", &status["agent"]["certificateExpires"]),
    ];
    all.into_iter().filter_map(|(name, time)| Some(format!("{name} {} ({})", expiry(time, now)?, text(time)))).collect()
}

fn gateway(gateway: &Value) -> String {
    let silence = span(gateway["renewedSecondsAgo"].as_u64().unwrap_or_default());
    let standing =
        if gateway["live"] == true { format!("seen {silence} ago") } else { format!("SILENT for {silence}") };
    format!("{} at {}: {standing}", text(&gateway["host"]), text(&gateway["address"]))
}

fn tunnel(tunnel: &Value) -> String {
    let standing = if tunnel["connected"] == true { "connected" } else { "NOT CONNECTED" };
    let problem = tunnel["problem"].as_str().map(|problem| format!("; {problem}")).unwrap_or_default();
    format!("{}: {standing}{problem}", text(&tunnel["address"]))
}

fn agents(proxy: &Value) -> Vec<String> {
    let describe = |agent: &Value| {
        let [node, address, since, streams] = ["node", "address", "since", "streams"].map(|key| text(&agent[key]));
        format!("{node} from {address} since {since}; streams: {streams}")
    };
    let without = Some(list(&proxy["nodesWithoutAgent"])).filter(|nodes| !nodes.is_empty());
    items(&proxy["agents"]).map(describe).chain(without.map(|nodes| format!("none on {nodes}"))).collect()
}

fn webhook(webhook: &Value, now: Timestamp) -> Vec<String> {
    let standing = match webhook["up"].as_bool() {
        Some(true) => "up",
        Some(false) => "DOWN",
        None => "not checked",
    };
    let path = webhook["path"].as_str().map(|path| match path {
        "agent" => format!("by the agent on {}", text(&webhook["node"])),
        "other-agent" => format!("by another node's agent, on {}", text(&webhook["node"])),
        other => other.into(),
    });
    let certificate = expiry(&webhook["certificateExpires"], now).map(|expiry| format!("certificate {expiry}"));
    let facts: Vec<_> = [Some(standing.into()), path, certificate].into_iter().flatten().collect();
    let error = &webhook["lastError"];
    let error = seconds_until(&error["at"], now)
        .map(|until| format!("  last error, {} ago: {}", span(until.unsigned_abs()), text(&error["reason"])));
    let name = format!("{}:{}", text(&webhook["service"]), webhook["port"]);
    std::iter::once(format!("{name}: {}", facts.join("; "))).chain(error).collect()
}

fn limit(holder: &Value) -> String {
    let [target, held, capacity, limit] = ["target", "held", "capacity", "limit"].map(|key| text(&holder[key]));
    let tunnel = holder["node"].as_str().map(|node| format!(" of the tunnel to {node}")).unwrap_or_default();
    format!("{target} is AT ITS LIMIT, with {held} of the {capacity} {limit}{tunnel}")
}

fn sidecars(status: &Value) -> Vec<String> {
    let injector = &status["injector"];
    if injector.is_null() {
        return Vec::new();
    }
    let names = Some(list(&injector["definitions"])).filter(|names| !names.is_empty()).unwrap_or("none".into());
    let fingerprint = injector["fingerprint"].as_str().map(|found| format!(" ({found})")).unwrap_or_default();
    let others = items(&status["injectors"]).filter(|peer| peer["host"] != status["host"]).map(|peer| {
        let standing = match peer["differs"].as_bool() {
            Some(true) => format!("DIFFERENT definitions ({})", text(&peer["fingerprint"])),
            Some(false) => "the same definitions".into(),
            None => "definitions that cannot be compared".into(),
        };
        format!("{} has {standing}", text(&peer["host"]))
    });
    let problems = items(&injector["problems"]).map(|problem| format!("PROBLEM: {}", text(problem)));
    std::iter::once(names + &fingerprint).chain(problems).chain(others).collect()
}

fn expiry(time: &Value, now: Timestamp) -> Option<String> {
    let left = seconds_until(time, now)?;
    let span = span(left.unsigned_abs());
    Some(if left < 0 { format!("EXPIRED {span} ago") } else { format!("expires in {span}") })
}

/// A certificate that never expires says 9999-12-31, which is a day beyond a `Timestamp`.
fn seconds_until(time: &Value, now: Timestamp) -> Option<i64> {
    let time = time.as_str()?;
    let time = if time.starts_with("9999-") { Timestamp::MAX } else { time.parse().ok()? };
    Some(time.as_second() - now.as_second())
}

/// In the largest unit of which there are at least two.
fn span(seconds: u64) -> String {
    let units = [(365 * 86_400, "years"), (86_400, "days"), (3600, "h"), (60, "min")];
    let (length, unit) = units.into_iter().find(|(length, _)| seconds >= 2 * length).unwrap_or((1, "s"));
    format!("{} {unit}", seconds / length)
}

/// JSON itself escapes only the first 32 control characters.
fn safe_json(value: &Value) -> String {
    let escape = |c: char| match c.to_string() {
        plain if one_line(&plain) == plain => plain,
        _ => format!("\\u{:04x}", u32::from(c)),
    };
    value.to_string().chars().map(escape).collect()
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn list(value: &Value) -> String {
    items(value).map(text).collect::<Vec<_>>().join(", ")
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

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
        assert_eq!(render(&status, "2030-01-01T00:00:00Z".parse().unwrap()), expected);
    }

    #[test]
    fn control_characters_are_escaped_in_both_forms() {
        let status = json!({"proxy": {"nodesWithoutAgent": ["é\n\x1b[2J\u{9b}\u{202e}"]}});
        assert!(render(&status, Timestamp::UNIX_EPOCH).ends_with("none on é\\n\\u{1b}[2J\\u{9b}\\u{202e}\n"));
        let json = safe_json(&status);
        assert_eq!(one_line(&json), json);
        assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), status);
    }
}
