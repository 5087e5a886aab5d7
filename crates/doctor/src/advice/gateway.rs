//! The advice for calls that depend on Hookway: a gateway that has stopped, has no agents, or refuses the call.

use std::time::Duration;

use hookway_base::host;
use hookway_base::text::shell_word;
use hookway_cluster::admission::Labels;
use hookway_cluster::roster::Roster;
use hookway_cluster::status::RefusalCode;
use hookway_cluster::well_known::{DEFAULT_EGRESS_SOCKET, INJECTOR_REGISTRATION};

use super::{Advisor, Cause};
use crate::checks::installation::{StoppedGateway, stopped_gateways};
use crate::finding::Code;
use crate::fixes::{INSTALL_AGENT, INSTALL_HOST, START_HOST};
use crate::probe::ProbeResult;
use crate::problem::{Problem, ProxyCause};
use crate::text::short_list;

impl Advisor<'_> {
    /// Explains a call that a gateway would have carried, or a name that it would have resolved, had it been running.
    pub(super) fn stopped_gateway(&self, problem: &Problem) -> Option<Cause> {
        let code = Some(Code::GatewayMissing);
        let dials_our_socket = problem.code == Code::GatewayMissing
            || problem.evidence.contains(&format!("dial unix {DEFAULT_EGRESS_SOCKET}"));
        let Some(stopped) = self.stopped_gateway_in_the_way(problem) else {
            return (dials_our_socket && problem.code != Code::GatewayMissing).then(|| Cause {
                code,
                evidence: "so no gateway runs on that API server's host".into(),
                fix: vec!["# This starts it, or installs it. On each control-plane host:".into(), INSTALL_HOST.into()],
            });
        };
        let is_injector = self.webhook.object_name == INJECTOR_REGISTRATION && self.webhook.service().is_none();
        let needs_gateway =
            self.observations.is_in_cluster(self.webhook) && (problem.only_from.is_some() || !self.reaches_a_service());
        let is_explained = match problem.code {
            _ if dials_our_socket => true,
            _ if problem.proxy_cause.is_some() => false,
            _ if problem.only_from.is_none() && self.own_probes().any(ProbeResult::has_certificate) => false,
            Code::ConnectRefused if is_injector => true,
            Code::ConnectRefused => needs_gateway && stopped.silent_for.is_none_or(|time| time < CAPTURE_RULES_LINGER),
            Code::HostDns => self.observations.is_in_cluster(self.webhook),
            other => needs_gateway && (other.is_unreachable() || other == Code::CallFailed),
        };
        is_explained.then_some(Cause { code, evidence: stopped.evidence, fix: stopped.fix })
    }

    /// Explains a call that fails while the Leases of the gateways have expired together with the API servers' own.
    ///
    /// That is what a webhook does which takes Leases, whether it is the gateways or the agents that have stopped.
    pub(super) fn silent_gateways(&self, problem: &Problem) -> Option<Cause> {
        let gateways = self.observations.inventory.gateways();
        if gateways.is_empty()
            || gateways.iter().any(|gateway| gateway.is_live)
            || !(problem.code.is_unreachable() || problem.code == Code::ConnectRefused)
            || problem.proxy_cause.is_some()
            || self.own_probes().next().is_some()
            || !self.observations.is_in_cluster(self.webhook)
            || self.reaches_a_service()
        {
            return None;
        }
        let hosts = short_list(gateways.iter().map(|gateway| &gateway.host), ", ");
        Some(Cause {
            code: None,
            evidence: format!(
                "Hookway may have stopped on {hosts}: its Lease has expired, but so has the API server's"
            ),
            fix: vec![
                format!("# On {hosts}, start it unless it runs, and look for any other cause from there:"),
                START_HOST.into(),
                "sudo hookway doctor".into(),
            ],
        })
    }

    /// Explains pods that a gateway cannot reach while it has no agent at all, or none on their nodes.
    pub(super) fn no_agents(&self, problem: &Problem) -> Option<Cause> {
        let is_reported_by_gateway = problem.proxy_cause == Some(ProxyCause::Hookway(RefusalCode::Unreachable));
        // The API server sees only a reset when a gateway gives up on a captured connection.
        let may_be_reset_by_gateway = problem.code == Code::ConnectRefused
            && problem.proxy_cause.is_none()
            && !problem.evidence.contains("connection refused");
        if !(problem.code.is_unreachable() || may_be_reset_by_gateway)
            || problem.only_from.is_some()
            || !self.observations.is_in_cluster(self.webhook)
        {
            return None;
        }
        let (has_no_agent, lacks_these_nodes) = match self.observations.gateway() {
            // On the gateway's host, the check of the connection has already named a node that lacks an agent.
            Some(gateway) => (is_reported_by_gateway && self.accepts_tunnels() && gateway.agents.is_empty(), false),
            None => {
                let gateways = self.observations.inventory.gateways();
                let rosters: Vec<_> = gateways.into_iter().map(|gateway| gateway.roster).collect::<Option<_>>()?;
                let lacks_agent = |node: &str| rosters.iter().all(|roster| roster.agent_on(node).is_none());
                let has_agents = !rosters.iter().all(Roster::is_empty);
                let mut nodes = self.plan.endpoints().iter().map(|dial| dial.node.as_ref().map(|node| node.as_str()));
                let lacks_these_nodes = nodes.len() > 0 && nodes.all(|node| node.is_some_and(lacks_agent));
                (!rosters.is_empty() && !has_agents, has_agents && lacks_these_nodes)
            }
        };
        let evidence = if lacks_these_nodes {
            format!("no gateway has an agent on {}", self.endpoint_nodes())
        } else if has_no_agent && !self.reaches_a_service() {
            "no agent is connected to the gateway".into()
        } else {
            return None;
        };
        let mut fix = self.fix_missing_agent();
        fix.push(self.open_port_comment("# If those nodes need no agent, let"));
        let code = (is_reported_by_gateway && problem.code.is_unreachable()).then_some(Code::AgentMissing);
        Some(Cause { code, evidence, fix })
    }

    pub(super) fn fix_missing_agent(&self) -> Vec<String> {
        let mut daemon_sets = self.observations.inventory.daemon_sets.iter();
        let is_agents = |labels: &Labels| {
            AGENT_LABELS.iter().all(|(key, value)| labels.get(*key).is_some_and(|found| found == value))
        };
        match daemon_sets.find(|set| is_agents(&set.metadata.labels)) {
            Some(set) => {
                let namespace = shell_word(&set.metadata.namespace);
                let selector = AGENT_LABELS.map(|(key, value)| format!("{key}={value}")).join(",");
                vec![
                    format!("# The agents are a DaemonSet. See why it has no ready pod on {}:", self.endpoint_nodes()),
                    format!("kubectl -n {namespace} describe daemonsets,pods -l {selector}"),
                ]
            }
            // This also starts an agent that is installed and stopped.
            None => vec![format!("# On {}:", self.endpoint_nodes()), INSTALL_AGENT.into()],
        }
    }

    /// The fix for a call that a gateway refused. `code` is the code of the finding.
    pub(super) fn fix_for_refusal(&self, refusal: RefusalCode, code: Code) -> Vec<String> {
        let kubectl = &self.kubectl;
        // The doctor dials a Service only if it found it in order, so where the gateway disagrees, its data may be old.
        let or_stale = |mut fix: Vec<String>| {
            fix.push("# If that is in order, the gateway's copy of the cluster is out of date. On its host:".into());
            fix.push(HOOKWAY_STATUS.into());
            fix
        };
        match refusal {
            RefusalCode::NotSynced => vec![
                "# The gateway has not yet read the cluster. If that lasts, see on its host what it is waiting for:"
                    .into(),
                HOOKWAY_STATUS.into(),
            ],
            RefusalCode::ServiceMissing => or_stale(vec![
                "# Create that Service, or correct the name that is called:".into(),
                kubectl.on_service("describe"),
            ]),
            RefusalCode::PortMissing => or_stale(vec![
                "# Add that port to the Service, or call one that it has:".into(),
                kubectl.on_service("describe"),
            ]),
            RefusalCode::NoEndpoints | RefusalCode::NoneReady => or_stale(self.fix_for_code(code)),
            RefusalCode::Unreachable => match code {
                Code::NoRoute | Code::ConnectTimeout => self.fix_unreachable_from_gateway(),
                Code::AgentMissing => self.fix_for_code(code),
                _ => vec![
                    "# Check that it listens on the Service's targetPort, on every address and not on loopback alone:"
                        .into(),
                    kubectl.on_service("describe"),
                    kubectl.on_pods("logs"),
                ],
            },
            RefusalCode::Overloaded => vec![
                "# It has used its share of a connection limit, which usually means that it hangs. Read its log:"
                    .into(),
                kubectl.on_pods("logs"),
                "# On the gateway's host, this shows the limit (see docs/reference/limits.md):".into(),
                HOOKWAY_STATUS.into(),
            ],
            RefusalCode::AgentMissing => self.fix_for_code(code),
            RefusalCode::NotATarget if self.observations.is_in_cluster(self.webhook) => or_stale(vec![
                "# Hookway proxies only to Services, endpoints, pods and kubelets. Check what the Service leads to:"
                    .into(),
                kubectl.on_service("describe"),
            ]),
            RefusalCode::NotATarget => vec![
                "# Hookway proxies only to Services, endpoints, pods and kubelets. Call the webhook by `service`,"
                    .into(),
                "# or set the `controlplane` selection in the API server's egress configuration to Direct.".into(),
            ],
            RefusalCode::Forbidden => vec![
                "# Hookway never dials that destination, for the reason above (see docs/reference/proxy.md).".into(),
                "# Make the Service lead to the pods' own addresses:".into(),
                kubectl.on_service("describe"),
            ],
            RefusalCode::LookupFailed => vec![
                "# The gateway could not ask the API server about that address. Check on its host that it is".into(),
                "# connected, and that it may list pods, which deploy/rbac.yaml and the chart allow:".into(),
                HOOKWAY_STATUS.into(),
            ],
            RefusalCode::Unknown => vec![
                "# The gateway gave a reason that is newer than this doctor. See its state on its host:".into(),
                HOOKWAY_STATUS.into(),
            ],
        }
    }

    /// Whether a gateway runs on this host or, where the doctor dials nothing itself, beside any API server.
    pub(super) fn has_gateway(&self) -> bool {
        let is_running_elsewhere = || self.observations.inventory.gateways().iter().any(|lease| !lease.is_stopped());
        self.observations.gateway().is_some() || (self.own_probes().next().is_none() && is_running_elsewhere())
    }

    /// The stopped gateway beside an API server whose call fails. That of another host explains nothing.
    fn stopped_gateway_in_the_way(&self, problem: &Problem) -> Option<StoppedGateway> {
        let mut stopped = stopped_gateways(self.observations);
        if self.own_probes().next().is_some() {
            let fails_here = !self.own_probes().any(ProbeResult::has_certificate);
            stopped.retain(|gateway| (gateway.host == host::name()) == fails_here);
        }
        let is_there = |gateway: &StoppedGateway| gateway.address.is_some_and(|at| Some(at.ip()) == problem.only_from);
        stopped.into_iter().min_by_key(|gateway| !is_there(gateway))
    }

    /// Whether the gateway on this host can have agents, which it cannot with `--route direct`.
    fn accepts_tunnels(&self) -> bool {
        self.observations.hookway_status.as_ref().is_some_and(|status| status.listeners.contains_key("tunnel"))
    }
}

const HOOKWAY_STATUS: &str = "hookway status";
/// The labels of the chart's DaemonSet of agents.
const AGENT_LABELS: [(&str, &str); 2] =
    [("app.kubernetes.io/name", "hookway"), ("app.kubernetes.io/component", "agent")];
/// For 30 s after a stop, the capture rules send connections to a closed port. This adds the Lease's own delay.
const CAPTURE_RULES_LINGER: Duration = Duration::from_secs(60);
