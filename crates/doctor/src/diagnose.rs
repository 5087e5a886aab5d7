//! Judging one webhook, from its plan and from what was seen.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::SystemTime;

use hookway_certs::{Validity, rfc3339};
use hookway_cluster::ClusterDomain;
use ipnet::IpNet;

use crate::api_server::ApiServer;
use crate::api_server::egress::EgressTransport;
use crate::certificate::{self, Chain, VerifyOptions};
use crate::dial_plan::{Dial, DialPlan, DialSettings};
use crate::finding::{Code, Severity, some_of};
use crate::host::resolver::Resolver;
use crate::host::routes::Routes;
use crate::instance::{Gateway, Instance};
use crate::inventory::Inventory;
use crate::probe::review;
use crate::probe::{ProbeError, ProbeResult};
use crate::report::{CallStage, Diagnosis};
use crate::symptom::classify;
use crate::webhook::{Webhook, WebhookType};
use crate::{advice, checks};

/// Everything that was learnt.
pub(crate) struct Observations<'a> {
    pub(crate) inventory: &'a Inventory,
    pub(crate) server: Option<&'a ApiServer>,
    pub(crate) routing: &'a DialSettings,
    pub(crate) domain: &'a ClusterDomain,
    pub(crate) instance: Option<Instance>,
    pub(crate) seen: BTreeMap<Dial, ProbeResult>,
    pub(crate) routes: Routes,
    pub(crate) resolver: Resolver,
    /// What the API server trusts where there is no caBundle.
    pub(crate) system_roots: Chain,
    pub(crate) now: SystemTime,
}

/// What came of a review, or of a test through the API server.
pub(crate) enum CallResult {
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
    pub(crate) fn as_warning(self) -> Self {
        Self { severity: Severity::Warning, ..self }
    }
}

pub(crate) fn diagnose(
    webhook: &Webhook,
    plan: &DialPlan,
    answer: Option<CallResult>,
    observations: &Observations<'_>,
) -> Diagnosis {
    let mut walker =
        CallCheck { webhook, plan, observations, passed: plan.passed.clone(), problems: Vec::new(), untested: None };
    match (checks::flags::plugin_off(webhook, observations), &plan.fault) {
        (Some(problem), _) => walker.problems.push(problem),
        (None, Some((code, evidence))) => walker.problems.push(Problem::new(*code, evidence.clone())),
        (None, None) => walker.judge_call(answer),
    }
    let CallCheck { passed, mut problems, untested, .. } = walker;
    if let Err(offered) = review::version(webhook) {
        problems.push(Problem::new(
            Code::ReviewVersion,
            format!("it takes reviews in {offered:?}, and the API server knows only v1 and v1beta1"),
        ));
    }
    problems.extend(checks::flags::front_proxy(webhook, observations));
    problems.extend(checks::deadlock::of(webhook, plan, observations.inventory));
    let findings =
        merged(problems).into_iter().map(|problem| advice::finding(problem, webhook, plan, observations)).collect();
    Diagnosis {
        subject: webhook.subject(),
        title: webhook.title(),
        address: format!("{}:{}", webhook.server_name(), webhook.port()),
        passed,
        findings,
        untested,
    }
}

impl Observations<'_> {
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

struct CallCheck<'a> {
    webhook: &'a Webhook,
    plan: &'a DialPlan,
    observations: &'a Observations<'a>,
    passed: Vec<(CallStage, String)>,
    problems: Vec<Problem>,
    untested: Option<String>,
}

impl CallCheck<'_> {
    fn judge_call(&mut self, answer: Option<CallResult>) {
        let was_dialled = self.plan.dials.iter().all(|dial| self.observations.seen.contains_key(dial));
        if was_dialled {
            self.judge_dials();
        }
        // A review that fails where the dial did too has nothing to add.
        let works = matches!(answer, Some(CallResult::Good(_))) && !was_dialled;
        match answer.filter(|_| !self.has_error()) {
            Some(CallResult::Good(how)) => self.passed.push((CallStage::Review, how)),
            Some(CallResult::Bad(problem)) => self.problems.push(problem),
            Some(CallResult::Unknown(why)) => self.untested = Some(why),
            None => {}
        }
        if !works {
            self.judge_proxy_env();
            self.judge_empty_bundle();
        }
        self.judge_node_network(was_dialled);
        if let (WebhookType::Aggregation { complaint: Some(complaint) }, false) =
            (&self.webhook.purpose, self.has_error())
        {
            let evidence = format!("it can be reached from here, but an API server says: {complaint:.600}");
            self.problems.push(Problem::new(Code::ApiUnavailable, evidence).as_warning());
        }
    }

    fn judge_dials(&mut self) {
        let (plan, observations) = (self.plan, self.observations);
        for dial in &plan.dials {
            let mut problem = self.connection_problem(dial);
            if let Some(problem) =
                problem.as_mut().filter(|problem| problem.code.is_unreachable() && !plan.behind.is_empty())
            {
                let fate = |dial: &Dial| {
                    format!(
                        "{dial}: {}",
                        observations.seen[dial].fault.as_ref().map_or("it answers".into(), ToString::to_string)
                    )
                };
                if matches!(observations.seen[dial].fault, Some(ProbeError::NoRoute(_) | ProbeError::Timeout(_))) {
                    problem.evidence += &format!(" (behind it, {})", some_of(plan.behind.iter().map(fate), "; "));
                }
            }
            self.problems.extend(problem);
        }
        // A host may reach a ClusterIP and no pod, so an endpoint's silence counts only if others answer.
        let some_answer = plan.behind.iter().any(|dial| !observations.seen[dial].chain.is_empty());
        for dial in &plan.behind {
            let problem = self.connection_problem(dial).filter(|problem| some_answer || !problem.code.is_unreachable());
            self.problems.extend(problem.map(Problem::as_warning));
        }
        for dial in plan.dials.iter().chain(&plan.behind) {
            self.judge_certificate(dial);
        }

        let Some((dial, seen)) = plan.dials.first().map(|dial| (dial, &observations.seen[dial])) else { return };
        let route = match (dial.egress.place(), dial.host.parse()) {
            _ if dial.by_proxy_env => "by HTTPS_PROXY".into(),
            (Some(place), _) => format!("by {place}"),
            (None, Ok(ip)) => observations.routes.specific(ip).unwrap_or("the default route".into()),
            (None, Err(_)) => format!("by the name {}", dial.host),
        };
        self.passed.extend([(CallStage::Route, route), (CallStage::Connect, some_of(&plan.dials, ", "))]);
        if let Some(Ok(validity)) = seen.chain.first().map(Validity::of_der) {
            self.passed.push((CallStage::Tls, format!("certificate valid until {}", rfc3339(validity.not_after))));
        }
    }

    fn connection_problem(&mut self, dial: &Dial) -> Option<Problem> {
        let (observations, seen) = (self.observations, &self.observations.seen[dial]);
        let told = |who: &str, reason: &str| {
            let lacks_agent = |node: &str| {
                observations.gateway().is_some_and(|gateway| gateway.nodes_left_out().iter().any(|one| one == node))
            };
            let nodes = if dial.node.is_some() { std::slice::from_ref(dial) } else { self.plan.endpoints() };
            let code = match classify(reason).unwrap_or(Code::ConnectRefused) {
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
            ProbeError::Untestable(why) => {
                self.untested = Some(why.clone());
                return None;
            }
            ProbeError::ProxyRefused(reason) => return Some(told(&proxy, reason)),
            ProbeError::Closed => {
                match observations.gateway().and_then(|gateway| gateway.reason_for(&dial.authority())) {
                    Some(reason) => return Some(told("the Hookway on this host", reason)),
                    None => Code::ConnectRefused,
                }
            }
            ProbeError::EgressDown(why) => {
                let is_ours = dial.egress.is_hookways() && observations.gateway().is_none();
                let code = if is_ours { Code::GatewayMissing } else { Code::ConnectRefused };
                return Some(Problem::new(
                    code,
                    format!("the API server dials through {proxy}, which cannot be used: {why}"),
                ));
            }
            ProbeError::Lookup(why) => {
                let obstacles = observations
                    .is_cluster_name(&dial.host)
                    .then(|| observations.resolver.obstacles(&dial.host, observations.dns_address()));
                let evidence =
                    Vec::from_iter([why.clone()].into_iter().chain(obstacles.into_iter().flatten())).join("; ");
                return Some(Problem::new(Code::HostDns, evidence));
            }
            ProbeError::NoRoute(_) => Code::NoRoute,
            ProbeError::Timeout(_) | ProbeError::Silent => Code::ConnectTimeout,
            ProbeError::Refused => Code::ConnectRefused,
            ProbeError::LargeStalls => Code::MtuBlackHole,
            ProbeError::Handshake(_) => Code::TlsHandshake,
        };
        let problem = Problem::new(code, format!("connecting to {dial}: {fault}"));
        // It shook hands, so it may only be the doctor's own request that it ignores.
        Some(if *fault == ProbeError::Silent && !seen.chain.is_empty() { problem.as_warning() } else { problem })
    }

    fn stale_resolver(&self, dial: &Dial) -> Option<Problem> {
        let resolves_here = dial.egress == EgressTransport::Direct
            && !dial.by_proxy_env
            && self.observations.is_cluster_name(&dial.host);
        let other = self.observations.resolver.other_nameserver().filter(|_| resolves_here)?;
        let evidence = format!(
            "this host resolves {}, but the API server has a resolv.conf of its own, and asks {other}",
            dial.host
        );
        Some(Problem::new(Code::HostDns, evidence).as_warning())
    }

    fn judge_certificate(&mut self, dial: &Dial) {
        let (chain, Some(bundle)) = (&self.observations.seen[dial].chain, &self.webhook.ca_bundle) else { return };
        let own = certificate::roots(bundle);
        let roots = if bundle.is_empty() { &self.observations.system_roots } else { &own };
        let expected = VerifyOptions {
            name: &dial.server_name,
            roots,
            now: self.observations.now,
            is_renewed: self.webhook.is_renewed,
        };
        let faults = if chain.is_empty() { Vec::new() } else { certificate::faults(chain, &expected) };
        // Behind a ClusterIP, the endpoint that served it is the more useful name.
        let is_repeat = self.plan.behind.iter().any(|endpoint| {
            endpoint != dial && self.plan.dials.contains(dial) && self.observations.seen[endpoint].chain == *chain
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
        let saw_certificate = self
            .plan
            .dials
            .iter()
            .any(|dial| self.observations.seen.get(dial).is_some_and(|seen| !seen.chain.is_empty()));
        let empty = self.webhook.ca_bundle.as_ref().filter(|bundle| certificate::roots(bundle).is_empty());
        if let Some(bundle) = empty.filter(|_| !saw_certificate && self.is_in_cluster()) {
            self.problems.retain(|problem| problem.code != Code::TlsUnknownCa);
            self.problems.push(empty_bundle(bundle));
        }
    }

    /// Whatever goes wrong behind a proxy that should not have been asked, the proxy is the cause.
    fn judge_proxy_env(&mut self) {
        let Some(proxy) = &self.observations.routing.proxy else { return };
        let Some(dial) = self.plan.dials.iter().find(|dial| dial.by_proxy_env) else { return };
        let fault = self.observations.seen.get(dial).and_then(|seen| seen.fault.as_ref());
        let stops_at_it = dial.egress == EgressTransport::Direct
            && matches!(fault, Some(ProbeError::EgressDown(_) | ProbeError::ProxyRefused(_)));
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
        let Observations { inventory, routes, routing, .. } = self.observations;
        let is_unreachable =
            self.problems.iter().any(|problem| problem.code.is_unreachable() && problem.severity == Severity::Error);
        let dials_pods = self.plan.dials.iter().all(|dial| {
            !was_dialled || (routing.dials_endpoints == Some(true) && dial.egress == EgressTransport::Direct)
        });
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
            self.problems.push(if is_known { problem } else { problem.as_warning() });
        }
    }

    fn is_in_cluster(&self) -> bool {
        self.webhook.service().is_some() || self.observations.is_cluster_name(&self.webhook.server_name())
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
