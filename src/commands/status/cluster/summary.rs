//! The document that `hookway status --cluster` prints, and how it follows from the cluster's objects.

use hookway_certs::rotation::{Phase, RotationProgress};
use hookway_cluster::membership::{self, Peer};
use hookway_cluster::roster::{GatewayReport, PROBLEM_ANNOTATION, ROTATION_ANNOTATION, Roster};
use hookway_cluster::suspension::Suspension;
use hookway_cluster::well_known::{ADDRESS_ANNOTATION, GATEWAY_ROLE, RELAY_ROLE, VERSION_ANNOTATION};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::jiff::Timestamp;
use serde::Serialize;

/// What was read from the cluster.
pub(super) struct Observed {
    /// Every Lease in Hookway's namespace.
    pub(super) leases: Vec<Lease>,
    /// The names of the Nodes, or why they could not be listed.
    pub(super) nodes: Result<Vec<String>, String>,
    /// The suspensions of webhooks, or why the webhook configurations could not be listed.
    pub(super) suspensions: Result<Vec<Suspension>, String>,
    pub(super) writes: Writes,
    pub(super) now: Timestamp,
}

/// What became of a dry run that wrote a Lease.
pub(super) enum Writes {
    Accepted,
    /// The user may not write Leases, or their namespace does not exist.
    Untested,
    Refused(String),
}

/// Hookway's state in a whole cluster. Its JSON keys may only be added to, and `None` means that nothing tells.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(in crate::commands) struct ClusterSummary {
    /// Whether any of this may be out of date. `warnings` then says why.
    pub(super) stale: bool,
    pub(super) warnings: Vec<String>,
    /// The phase of the CA's rotation, or `in-progress` if only gateways that do not tell the phase show one.
    pub(super) rotation: Option<String>,
    pub(super) gateways: Vec<Member>,
    pub(super) relays: Vec<Member>,
    pub(super) agents: Option<Vec<Agent>>,
    pub(super) nodes_without_agent: Option<Vec<String>>,
    pub(super) suspensions: Option<Vec<Suspension>>,
}

/// A gateway or a relay.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Member {
    pub(super) host: String,
    pub(super) address: Option<String>,
    pub(super) version: Option<String>,
    pub(super) renewed_seconds_ago: u64,
    pub(super) stale: bool,
    /// How many nodes have a tunnel to it.
    pub(super) agents: Option<usize>,
    /// The phase that it has reached in a rotation.
    pub(super) rotation: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Agent {
    pub(super) node: String,
    pub(super) version: Option<String>,
    /// The gateways that list their agents, and do not list this one.
    pub(super) missing_gateways: Vec<String>,
    pub(super) behind_rotation: bool,
}

impl ClusterSummary {
    pub(super) fn of(observed: &Observed) -> Self {
        let with_role = |role| observed.leases.iter().filter(move |lease| membership::role_of(lease) == Some(role));
        let reports = GatewayReport::all_in(&observed.leases);
        let gateways: Vec<_> = with_role(GATEWAY_ROLE)
            .zip(&reports)
            .map(|(lease, report)| Member::of(lease, report.roster.as_ref(), observed.now))
            .collect();
        let relays: Vec<_> = with_role(RELAY_ROLE).map(|lease| Member::of(lease, None, observed.now)).collect();

        // What a silent gateway last said is used only if no other says anything.
        let are_all_stale = gateways.iter().all(|gateway| gateway.stale);
        let believed = || gateways.iter().zip(&reports).filter(|(gateway, _)| are_all_stale || !gateway.stale);
        let rosters: Vec<_> =
            believed().filter_map(|(gateway, report)| Some((gateway.host.as_str(), report.roster.as_ref()?))).collect();
        let nodes = observed.nodes.as_ref().ok().filter(|_| !rosters.is_empty());
        let without_agent = |node: &&String| rosters.iter().all(|(_, roster)| roster.agent_on(node).is_none());
        let phases: Vec<_> = believed().filter_map(|(gateway, _)| gateway.rotation.as_deref()).collect();

        let mut warnings = staleness_warnings(&observed.writes, gateways.iter().chain(&relays));
        let stale = !warnings.is_empty();
        warnings.extend(believed().filter_map(|(_, report)| why_no_agents(report)));
        warnings.extend(observed.nodes.as_ref().err().map(|error| format!("the agents cannot be named: {error}")));
        let unlisted = observed.suspensions.as_ref().err();
        warnings.extend(unlisted.map(|error| format!("whether a webhook is suspended is unknown: {error}")));
        Self {
            stale,
            suspensions: observed.suspensions.clone().ok(),
            warnings,
            rotation: PHASES.into_iter().find(|phase| phases.contains(phase)).map(Into::into),
            agents: nodes.map(|nodes| nodes.iter().filter_map(|node| Agent::on(node, &rosters)).collect()),
            nodes_without_agent: nodes.map(|nodes| nodes.iter().filter(without_agent).cloned().collect()),
            gateways,
            relays,
        }
    }
}

impl Member {
    fn of(lease: &Lease, roster: Option<&Roster>, now: Timestamp) -> Self {
        let peer = Peer::of(lease);
        let renewed_at = lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref()).map_or(0, |at| at.0.as_second());
        let renewed_seconds_ago = (now.as_second() - renewed_at).try_into().unwrap_or(0);
        let annotation = |name| peer.annotation(name).map(String::from);
        // The first release does not tell its phase, but it trusts two roots only during a rotation.
        let rotation = match (annotation(VERSION_ANNOTATION), RotationProgress::from_peer(&peer).trusts.len()) {
            (Some(_), _) | (None, 0) => annotation(ROTATION_ANNOTATION),
            (None, 1) => Some(Phase::Steady.name().into()),
            (None, _) => Some(IN_PROGRESS.into()),
        };
        Self {
            host: peer.host.clone(),
            address: annotation(ADDRESS_ANNOTATION),
            version: annotation(VERSION_ANNOTATION),
            renewed_seconds_ago,
            stale: renewed_seconds_ago > STALE_AFTER_SECONDS,
            agents: roster.map(Roster::len),
            rotation,
        }
    }
}

impl Agent {
    /// The agent on `node`, if it is in any of the `rosters`, which are given with their gateways' hosts.
    fn on(node: &str, rosters: &[(&str, &Roster)]) -> Option<Self> {
        let facts: Vec<_> = rosters.iter().filter_map(|(_, roster)| roster.agent_on(node)).collect();
        let missing = rosters.iter().filter(|(_, roster)| roster.agent_on(node).is_none());
        Some(Self {
            node: node.into(),
            version: facts.first()?.version.clone(),
            missing_gateways: missing.map(|(host, _)| (*host).into()).collect(),
            behind_rotation: facts.iter().any(|facts| facts.behind_rotation),
        })
    }
}

fn staleness_warnings<'a>(writes: &Writes, members: impl Iterator<Item = &'a Member>) -> Vec<String> {
    let cause = match writes {
        Writes::Refused(error) => {
            return vec![format!("writes are refused, so Hookway cannot update what is shown here: {error}")];
        }
        Writes::Accepted => "it has stopped, or cannot write to the cluster",
        Writes::Untested => "it has stopped, or writes are refused",
    };
    let silent = members.filter(|member| member.stale);
    silent.map(|member| format!("{} has not renewed its Lease: {cause}", member.host)).collect()
}

fn why_no_agents(GatewayReport { peer, roster }: &GatewayReport) -> Option<String> {
    let reason = match peer.annotation(VERSION_ANNOTATION) {
        Some(_) => peer.annotation(PROBLEM_ANNOTATION).unwrap_or("its list of them is missing"),
        None => "its release does not publish them",
    };
    roster.is_none().then(|| format!("the agents of {} are unknown: {reason}", peer.host))
}

const IN_PROGRESS: &str = "in-progress";
/// The phases that a gateway can show. The cluster's is the first of these that any gateway shows.
const PHASES: [&str; 4] = ["signing-with-new", "trusting-new", IN_PROGRESS, "steady"];
/// A Lease is renewed every ten seconds, so at this age three renewals are missing.
const STALE_AFTER_SECONDS: u64 = 35;

#[cfg(test)]
mod tests {
    use hookway_cluster::roster::AgentFacts;
    use serde_json::{Value, json};

    use super::*;

    /// The two Leases of a current gateway, which last renewed its own `age` seconds ago.
    fn gateway(host: &str, age: i64, phase: &str, nodes: &[&str]) -> Vec<Lease> {
        let annotations = json!({VERSION_ANNOTATION: "2", ROTATION_ANNOTATION: phase});
        let membership: Lease = serde_json::from_value(json!({
            "metadata": {"name": host, "labels": {"hookway.dev/role": "gateway"}, "annotations": annotations},
            "spec": {"holderIdentity": host, "renewTime": format!("{:.6}", Timestamp::from_second(NOW - age).unwrap())},
        }))
        .unwrap();
        let facts = AgentFacts { version: Some("2".into()), behind_rotation: false };
        vec![Roster::of(nodes.iter().map(|node| (*node, facts.clone()))).unwrap().to_lease(&membership), membership]
    }

    fn summary(leases: Vec<Lease>, writes: Writes) -> Value {
        let nodes = Ok(["a", "b", "c"].map(String::from).into());
        json!(ClusterSummary::of(&Observed {
            leases,
            nodes,
            suspensions: Ok(Vec::new()),
            writes,
            now: Timestamp::from_second(NOW).unwrap()
        }))
    }

    #[test]
    fn an_agent_that_reaches_only_some_gateways_names_the_others() {
        let leases = [gateway("cp-0", 1, "steady", &["a", "b"]), gateway("cp-1", 1, "steady", &["a"])].concat();
        let summary = summary(leases, Writes::Accepted);
        assert_eq!(summary["agents"][0]["missingGateways"], json!([]));
        assert_eq!(summary["agents"][1]["missingGateways"], json!(["cp-1"]));
        assert_eq!(summary["nodesWithoutAgent"], json!(["c"]));
        assert_eq!(summary["stale"], false);
    }

    #[test]
    fn a_silent_gateway_is_stale_and_is_not_believed_over_one_that_runs() {
        let leases = [gateway("cp-0", 1, "steady", &["a"]), gateway("cp-1", 90, "trusting-new", &["b"])].concat();
        let summary = summary(leases, Writes::Untested);
        assert_eq!(
            summary["warnings"],
            json!(["cp-1 has not renewed its Lease: it has stopped, or writes are refused"])
        );
        assert_eq!([&summary["stale"], &summary["rotation"]], [&json!(true), &json!("steady")]);
        assert_eq!(summary["nodesWithoutAgent"], json!(["b", "c"]));
    }

    #[test]
    fn a_rotation_shows_as_soon_as_one_gateway_is_in_it() {
        let leases = [gateway("cp-0", 1, "steady", &[]), gateway("cp-1", 1, "trusting-new", &[])].concat();
        assert_eq!(summary(leases, Writes::Accepted)["rotation"], "trusting-new");
    }

    #[test]
    fn what_a_gateway_of_the_first_release_does_not_tell_is_unknown() {
        let stored = std::fs::read_to_string("e2e/fixtures/b101926/cluster/leases.json").unwrap();
        let stored: Value = serde_json::from_str(&stored).unwrap();
        let items = stored.get("items").unwrap_or(&stored).clone();
        let summary = summary(serde_json::from_value(items).unwrap(), Writes::Accepted);
        assert_eq!(summary["gateways"][0]["address"], "10.0.0.10:15443");
        for unknown in [&summary["gateways"][0]["version"], &summary["agents"], &summary["nodesWithoutAgent"]] {
            assert_eq!(*unknown, Value::Null);
        }
    }

    const NOW: i64 = 2_000_000_000;
}
