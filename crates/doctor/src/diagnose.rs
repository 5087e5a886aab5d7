//! Judging one webhook, from its plan and from what was seen.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::SystemTime;

use hookway_certs::{Validity, rfc3339};
use hookway_cluster::ClusterDomain;
use ipnet::IpNet;

use crate::api_server::ApiServer;
use crate::api_server::egress::Egress;
use crate::certificate::{self, Chain, Expected};
use crate::dial_plan::{Dial, Plan, Routing};
use crate::finding::{Code, Severity, some_of};
use crate::host::resolver::Resolver;
use crate::host::routes::Routes;
use crate::instance::{Gateway, Instance};
use crate::inventory::Inventory;
use crate::probe::review;
use crate::probe::{Fault, Seen};
use crate::report::{Step, Walk};
use crate::symptom::diagnose;
use crate::webhook::{Purpose, Webhook};
use crate::{advice, checks};

/// Everything that was learnt.
pub(crate) struct Scene<'a> {
    pub(crate) inventory: &'a Inventory,
    pub(crate) server: Option<&'a ApiServer>,
    pub(crate) routing: &'a Routing,
    pub(crate) domain: &'a ClusterDomain,
    pub(crate) instance: Option<Instance>,
    pub(crate) seen: BTreeMap<Dial, Seen>,
    pub(crate) routes: Routes,
    pub(crate) resolver: Resolver,
    /// What the API server trusts where there is no caBundle.
    pub(crate) system_roots: Chain,
    pub(crate) now: SystemTime,
}

/// What came of a review, or of a test through the API server.
pub(crate) enum Answer {
    Good(String),
    Bad(Problem),
    Unknown(String),
}

/// A finding, before its consequence and its fix are added.
#[derive(Debug, PartialEq)]
pub(crate) struct Problem {
    pub(crate) code: Code,
    pub(crate) severity: Severity,
    pub(crate) evidence: String,
}

impl Problem {
    pub(crate) fn new(code: Code, evidence: String) -> Self {
        Self { code, severity: if code == Code::TlsExpiring { Severity::Warning } else { Severity::Error }, evidence }
    }

    /// For what need not make a call fail.
    pub(crate) fn doubtful(self) -> Self {
        Self { severity: Severity::Warning, ..self }
    }
}

pub(crate) fn walk(webhook: &Webhook, plan: &Plan, answer: Option<Answer>, scene: &Scene<'_>) -> Walk {
    let mut walker = Walker { webhook, plan, scene, passed: plan.passed.clone(), problems: Vec::new(), untested: None };
    match (checks::flags::plugin_off(webhook, scene), &plan.fault) {
        (Some(problem), _) => walker.problems.push(problem),
        (None, Some((code, evidence))) => walker.problems.push(Problem::new(*code, evidence.clone())),
        (None, None) => walker.judge_call(answer),
    }
    let Walker { passed, mut problems, untested, .. } = walker;
    if let Err(offered) = review::version(webhook) {
        problems.push(Problem::new(
            Code::ReviewVersion,
            format!("it takes reviews in {offered:?}, and the API server knows only v1 and v1beta1"),
        ));
    }
    problems.extend(checks::flags::front_proxy(webhook, scene));
    problems.extend(checks::deadlock::of(webhook, plan, scene.inventory));
    let findings = merged(problems).into_iter().map(|problem| advice::finding(problem, webhook, plan, scene)).collect();
    Walk {
        subject: webhook.subject(),
        title: webhook.title(),
        address: format!("{}:{}", webhook.server_name(), webhook.port()),
        passed,
        findings,
        untested,
    }
}

impl Scene<'_> {
    pub(crate) fn gateway(&self) -> Option<&Gateway> {
        self.instance.as_ref()?.proxy.as_ref()
    }

    pub(crate) fn is_cluster_name(&self, host: &str) -> bool {
        self.domain.service_named(host.trim_end_matches('.')).is_some()
    }

    /// Where Hookway's DNS is, or would be.
    pub(crate) fn dns_address(&self) -> IpAddr {
        let running = self.instance.as_ref().and_then(|instance| instance.listeners.dns).map(|address| address.ip());
        running.filter(|ip| !ip.is_unspecified()).unwrap_or(hookway_base::config::DEFAULT_DNS.ip())
    }
}

struct Walker<'a> {
    webhook: &'a Webhook,
    plan: &'a Plan,
    scene: &'a Scene<'a>,
    passed: Vec<(Step, String)>,
    problems: Vec<Problem>,
    untested: Option<String>,
}

impl Walker<'_> {
    fn judge_call(&mut self, answer: Option<Answer>) {
        let was_dialled = self.plan.dials.iter().all(|dial| self.scene.seen.contains_key(dial));
        if was_dialled {
            self.judge_dials();
        }
        // A review that fails where the dial did too has nothing to add.
        let works = matches!(answer, Some(Answer::Good(_))) && !was_dialled;
        match answer.filter(|_| !self.has_error()) {
            Some(Answer::Good(how)) => self.passed.push((Step::Review, how)),
            Some(Answer::Bad(problem)) => self.problems.push(problem),
            Some(Answer::Unknown(why)) => self.untested = Some(why),
            None => {}
        }
        if !works {
            self.judge_proxy_env();
            self.judge_empty_bundle();
        }
        self.judge_node_network(was_dialled);
        if let (Purpose::Aggregation { complaint: Some(complaint) }, false) = (&self.webhook.purpose, self.has_error())
        {
            let evidence = format!("it can be reached from here, but an API server says: {complaint:.600}");
            self.problems.push(Problem::new(Code::ApiUnavailable, evidence).doubtful());
        }
    }

    fn judge_dials(&mut self) {
        let (plan, scene) = (self.plan, self.scene);
        for dial in &plan.dials {
            let mut problem = self.connection_problem(dial);
            if let Some(problem) =
                problem.as_mut().filter(|problem| problem.code.is_unreachable() && !plan.behind.is_empty())
            {
                let fate = |dial: &Dial| {
                    format!(
                        "{dial}: {}",
                        scene.seen[dial].fault.as_ref().map_or("it answers".into(), ToString::to_string)
                    )
                };
                if matches!(scene.seen[dial].fault, Some(Fault::NoRoute(_) | Fault::Timeout(_))) {
                    problem.evidence += &format!(" (behind it, {})", some_of(plan.behind.iter().map(fate), "; "));
                }
            }
            self.problems.extend(problem);
        }
        // A host may reach a ClusterIP and no pod, so an endpoint's silence counts only if others answer.
        let some_answer = plan.behind.iter().any(|dial| !scene.seen[dial].chain.is_empty());
        for dial in &plan.behind {
            let problem = self.connection_problem(dial).filter(|problem| some_answer || !problem.code.is_unreachable());
            self.problems.extend(problem.map(Problem::doubtful));
        }
        for dial in plan.dials.iter().chain(&plan.behind) {
            self.judge_certificate(dial);
        }

        let Some((dial, seen)) = plan.dials.first().map(|dial| (dial, &scene.seen[dial])) else { return };
        let route = match (dial.egress.place(), dial.host.parse()) {
            _ if dial.by_proxy_env => "by HTTPS_PROXY".into(),
            (Some(place), _) => format!("by {place}"),
            (None, Ok(ip)) => scene.routes.specific(ip).unwrap_or("the default route".into()),
            (None, Err(_)) => format!("by the name {}", dial.host),
        };
        self.passed.extend([(Step::Route, route), (Step::Connect, some_of(&plan.dials, ", "))]);
        if let Some(Ok(validity)) = seen.chain.first().map(Validity::of_der) {
            self.passed.push((Step::Tls, format!("certificate valid until {}", rfc3339(validity.not_after))));
        }
    }

    fn connection_problem(&mut self, dial: &Dial) -> Option<Problem> {
        let (scene, seen) = (self.scene, &self.scene.seen[dial]);
        let told = |who: &str, reason: &str| {
            let lacks_agent = |node: &str| {
                scene.gateway().is_some_and(|gateway| gateway.nodes_left_out().iter().any(|one| one == node))
            };
            let nodes = if dial.node.is_some() { std::slice::from_ref(dial) } else { self.plan.endpoints() };
            let code = match diagnose(reason).unwrap_or(Code::ConnectRefused) {
                code if code.is_unreachable()
                    && nodes.iter().all(|dial| dial.node.as_ref().is_some_and(|node| lacks_agent(node.as_str()))) =>
                {
                    Code::AgentMissing
                }
                code => code,
            };
            Problem::new(code, format!("{who} says: {reason}"))
        };
        let proxy = dial.egress.place().filter(|_| !dial.by_proxy_env).unwrap_or("the proxy".into());
        let Some(fault) = &seen.fault else { return self.stale_resolver(dial) };
        let code = match fault {
            Fault::Untestable(why) => {
                self.untested = Some(why.clone());
                return None;
            }
            Fault::Told(reason) => return Some(told(&proxy, reason)),
            Fault::Closed => match scene.gateway().and_then(|gateway| gateway.reason_for(&dial.authority())) {
                Some(reason) => return Some(told("the Hookway on this host", reason)),
                None => Code::ConnectRefused,
            },
            Fault::EgressDown(why) => {
                let is_ours = dial.egress.is_hookways() && scene.gateway().is_none();
                let code = if is_ours { Code::GatewayMissing } else { Code::ConnectRefused };
                return Some(Problem::new(
                    code,
                    format!("the API server dials through {proxy}, which cannot be used: {why}"),
                ));
            }
            Fault::Lookup(why) => {
                let obstacles = scene
                    .is_cluster_name(&dial.host)
                    .then(|| scene.resolver.obstacles(&dial.host, scene.dns_address()));
                let evidence =
                    Vec::from_iter([why.clone()].into_iter().chain(obstacles.into_iter().flatten())).join("; ");
                return Some(Problem::new(Code::HostDns, evidence));
            }
            Fault::NoRoute(_) => Code::NoRoute,
            Fault::Timeout(_) | Fault::Silent => Code::ConnectTimeout,
            Fault::Refused => Code::ConnectRefused,
            Fault::LargeStalls => Code::MtuBlackHole,
            Fault::Handshake(_) => Code::TlsHandshake,
        };
        let problem = Problem::new(code, format!("connecting to {dial}: {fault}"));
        // It shook hands, so it may only be the doctor's own request that it ignores.
        Some(if *fault == Fault::Silent && !seen.chain.is_empty() { problem.doubtful() } else { problem })
    }

    fn stale_resolver(&self, dial: &Dial) -> Option<Problem> {
        let resolves_here =
            dial.egress == Egress::Direct && !dial.by_proxy_env && self.scene.is_cluster_name(&dial.host);
        let other = self.scene.resolver.other_nameserver().filter(|_| resolves_here)?;
        let evidence = format!(
            "this host resolves {}, but the API server has a resolv.conf of its own, and asks {other}",
            dial.host
        );
        Some(Problem::new(Code::HostDns, evidence).doubtful())
    }

    fn judge_certificate(&mut self, dial: &Dial) {
        let (chain, Some(bundle)) = (&self.scene.seen[dial].chain, &self.webhook.ca_bundle) else { return };
        let own = certificate::roots(bundle);
        let roots = if bundle.is_empty() { &self.scene.system_roots } else { &own };
        let expected =
            Expected { name: &dial.server_name, roots, now: self.scene.now, is_renewed: self.webhook.is_renewed };
        let faults = if chain.is_empty() { Vec::new() } else { certificate::faults(chain, &expected) };
        // Behind a ClusterIP, the endpoint that served it is the more useful name.
        let is_repeat = self.plan.behind.iter().any(|endpoint| {
            endpoint != dial && self.plan.dials.contains(dial) && self.scene.seen[endpoint].chain == *chain
        });
        for (code, evidence) in faults.into_iter().filter(|_| !is_repeat) {
            self.problems.push(match code {
                Code::TlsUnknownCa if own.is_empty() => empty_bundle(bundle),
                code => Problem::new(code, format!("at {dial}, {evidence}")),
            });
        }
    }

    /// No public CA signs a `.svc` name, so this holds even where no certificate was seen.
    fn judge_empty_bundle(&mut self) {
        let saw_certificate =
            self.plan.dials.iter().any(|dial| self.scene.seen.get(dial).is_some_and(|seen| !seen.chain.is_empty()));
        let empty = self.webhook.ca_bundle.as_ref().filter(|bundle| certificate::roots(bundle).is_empty());
        if let Some(bundle) = empty.filter(|_| !saw_certificate && self.is_in_cluster()) {
            self.problems.retain(|problem| problem.code != Code::TlsUnknownCa);
            self.problems.push(empty_bundle(bundle));
        }
    }

    /// Whatever goes wrong behind a proxy that should not have been asked, the proxy is the cause.
    fn judge_proxy_env(&mut self) {
        let Some(proxy) = &self.scene.routing.proxy else { return };
        let Some(dial) = self.plan.dials.iter().find(|dial| dial.by_proxy_env) else { return };
        let fault = self.scene.seen.get(dial).and_then(|seen| seen.fault.as_ref());
        let stops_at_it = dial.egress == Egress::Direct && matches!(fault, Some(Fault::EgressDown(_) | Fault::Told(_)));
        if stops_at_it || (self.is_in_cluster() && (self.has_error() || self.untested.take().is_some())) {
            let result =
                self.problems.first().map(|problem| format!(", and then {}", problem.evidence)).unwrap_or_default();
            let evidence = format!(
                "NO_PROXY ({:?}) does not exempt {}, so the call goes to HTTPS_PROXY, {}{result}",
                proxy.no_proxy,
                dial.host,
                proxy.address()
            );
            (self.problems, self.untested) = (vec![Problem::new(Code::ProxyEnv, evidence)], None);
        }
    }

    fn judge_node_network(&mut self, was_dialled: bool) {
        let Scene { inventory, routes, routing, .. } = self.scene;
        let is_unreachable =
            self.problems.iter().any(|problem| problem.code.is_unreachable() && problem.severity == Severity::Error);
        let dials_pods = self
            .plan
            .dials
            .iter()
            .all(|dial| !was_dialled || (routing.dials_endpoints == Some(true) && dial.egress == Egress::Direct));
        let nodes = Vec::from_iter(
            inventory.node_addresses().filter_map(|ip| IpNet::new(ip, if ip.is_ipv4() { 16 } else { 64 }).ok()),
        );
        let is_outside = |dial: &&Dial| {
            let has_route = |ip| was_dialled && routes.specific(ip).is_some();
            dial.host.parse::<IpAddr>().is_ok_and(|ip| !nodes.iter().any(|range| range.contains(&ip)) && !has_route(ip))
        };
        let outside = Vec::from_iter(self.plan.endpoints().iter().filter(is_outside));
        if is_unreachable && dials_pods && self.webhook.service().is_some() && !nodes.is_empty() && !outside.is_empty()
        {
            let ranges = some_of(IpNet::aggregate(&nodes), ", ");
            let evidence = format!(
                "{} is outside the nodes' network ({ranges}), so an API server that can dial only nodes cannot reach it",
                some_of(outside, ", ")
            );
            // From afar it is a guess, unless the API server has said so itself.
            let is_known = was_dialled || self.problems.iter().any(|problem| problem.code == Code::OutsideNodeNetwork);
            let problem = Problem::new(Code::OutsideNodeNetwork, evidence);
            self.problems.push(if is_known { problem } else { problem.doubtful() });
        }
    }

    fn is_in_cluster(&self) -> bool {
        self.webhook.service().is_some() || self.scene.is_cluster_name(&self.webhook.server_name())
    }

    fn has_error(&self) -> bool {
        self.problems.iter().any(|problem| problem.severity == Severity::Error)
    }
}

fn empty_bundle(bundle: &[u8]) -> Problem {
    let evidence = if bundle.is_empty() {
        "its caBundle is empty, so only the host's public CAs are trusted"
    } else {
        "its caBundle holds no certificate"
    };
    Problem::new(Code::CaBundleEmpty, evidence.into())
}

/// One problem for each code, the worst first.
fn merged(mut problems: Vec<Problem>) -> Vec<Problem> {
    problems.sort_by_key(|problem| problem.severity);
    let mut by_code = Vec::<(Code, Severity, Vec<String>)>::new();
    for Problem { code, severity, evidence } in problems {
        match by_code.iter_mut().find(|(known, ..)| *known == code) {
            Some((_, worst, all)) if *worst == severity && !all.contains(&evidence) => all.push(evidence),
            Some(_) => {}
            None => by_code.push((code, severity, vec![evidence])),
        }
    }
    by_code.into_iter().map(|(code, severity, all)| Problem { code, severity, evidence: some_of(all, "; ") }).collect()
}
