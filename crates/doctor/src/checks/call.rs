//! Checking the call itself: the route, the connection, the certificates and the reply.
//!
//! These checks run in a fixed order and share their results, because a later one can explain or replace a problem that
//! an earlier one found.

use std::collections::BTreeSet;
use std::net::IpAddr;

use hookway_certs::{Validity, rfc3339};
use hookway_cluster::callers::CallKind;
use ipnet::IpNet;

use super::timing::{self, Timings};
use super::{connection, ejection, verdict};
use crate::api_server::egress::EgressTransport;
use crate::call_stage::{CallStage, PassedStage};
use crate::certificate::{self, VerifyOptions};
use crate::dial_plan::{Dial, DialPlan, ServiceDialling};
use crate::finding::Code;
use crate::observations::Observations;
use crate::probe::{CallResult, ProbeError, ProbeResult};
use crate::problem::Problem;
use crate::text::short_list;
use crate::webhook::Webhook;

/// What the checks of one webhook found.
#[derive(Default)]
pub(crate) struct CheckOutcome {
    pub(crate) passed: Vec<PassedStage>,
    pub(crate) problems: Vec<Problem>,
    /// Why it is not known whether calls work. It is `None` if they were seen to work, or if an error says they fail.
    pub(crate) untested: Option<String>,
    /// Whether the call of every API server that was asked worked.
    pub(crate) works: bool,
    /// Whether the API servers' metrics show calls that failed before this run.
    pub(crate) has_failed_before: bool,
    pub(crate) timings: Timings,
}

impl CheckOutcome {
    pub(super) fn has_error(&self) -> bool {
        self.problems.iter().any(Problem::is_error)
    }
}

/// Checks the results of the dials in `plan`, if they were made, and the result of the call, if there was one.
pub(super) fn check_call(
    webhook: &Webhook,
    plan: &DialPlan,
    call: Option<CallResult>,
    observations: &Observations<'_>,
) -> CheckOutcome {
    let call = call.unwrap_or_default();
    let was_dialled = !plan.dials.is_empty() && plan.dials.iter().all(|dial| observations.probes.contains_key(dial));
    let outcome = CheckOutcome {
        passed: plan.passed.clone(),
        works: verdict::works(&call),
        timings: Timings::of(&call),
        ..CheckOutcome::default()
    };
    let mut checker = CallChecker { webhook, plan, observations, was_dialled, faulty: BTreeSet::new(), outcome };
    if was_dialled {
        checker.check_connections();
        for dial in plan.all_dials() {
            checker.check_certificate(dial);
        }
        checker.record_passed_stages();
    }
    let dials = verdict::OwnDials {
        were_made: was_dialled,
        pods_differ: (1..plan.endpoints().len()).contains(&checker.faulty_endpoints()),
    };
    let is_dial_untested = checker.outcome.untested.is_some();
    verdict::decide(&mut checker.outcome, &call, dials);
    // These checks only infer a problem from settings, so a real call that worked overrules them.
    if !checker.outcome.works {
        checker.check_proxy_env(is_dial_untested);
        checker.check_empty_ca_bundle();
    }
    checker.check_node_network();
    checker.check_availability();

    let mut outcome = checker.outcome;
    ejection::allow_for_ejected_pods(&mut outcome, plan, observations);
    if outcome.has_error() {
        outcome.untested = None;
    } else {
        outcome.problems.extend(timing::check(webhook, &call));
    }
    outcome
}

struct CallChecker<'a> {
    webhook: &'a Webhook,
    plan: &'a DialPlan,
    observations: &'a Observations<'a>,
    /// Whether the doctor made the plan's dials itself, as opposed to testing through the API server.
    was_dialled: bool,
    /// The dials at which the connection or the certificate is known to be bad.
    faulty: BTreeSet<Dial>,
    outcome: CheckOutcome,
}

impl<'a> CallChecker<'a> {
    fn check_connections(&mut self) {
        let endpoints = &self.plan.behind_cluster_ip;
        for dial in &self.plan.dials {
            let Some(mut problem) = self.check_connection(dial) else { continue };
            // How the endpoints fare tells a host that lacks kube-proxy from one that cannot reach pods at all.
            if !endpoints.is_empty()
                && matches!(self.probe(dial).error, Some(ProbeError::NoRoute(_) | ProbeError::Timeout(_)))
            {
                let results = endpoints.iter().map(|endpoint| match &self.probe(endpoint).error {
                    Some(error) => format!("{endpoint}: {error}"),
                    None => format!("{endpoint}: it answers"),
                });
                problem.evidence += &format!(" (behind it, {})", short_list(results, "; "));
            }
            self.outcome.problems.push(problem);
        }

        // A host may reach a ClusterIP and yet no pod, so an unreachable endpoint counts only if another one answers.
        let any_endpoint_answers = endpoints.iter().any(|endpoint| self.probe(endpoint).has_certificate());
        // kube-proxy sends its share of new connections to a dead pod, whereas a gateway tries another.
        let fails_some_calls = any_endpoint_answers && self.observations.gateway().is_none();
        for endpoint in endpoints {
            if let Some(problem) = self.check_connection(endpoint)
                && (any_endpoint_answers || !problem.code.is_unreachable())
            {
                let is_direct = endpoint.egress == EgressTransport::Direct;
                self.outcome.problems.push(if fails_some_calls && is_direct {
                    problem
                } else {
                    problem.into_warning()
                });
            }
        }
    }

    fn check_connection(&mut self, dial: &Dial) -> Option<Problem> {
        let probe = self.probe(dial);
        if let Some(ProbeError::Untestable(reason)) = &probe.error {
            self.outcome.untested = Some(reason.clone());
        }
        let problem = connection::check(dial, probe, self.plan, self.observations);
        if problem.as_ref().is_some_and(Problem::is_error) {
            self.faulty.insert(dial.clone());
        }
        problem
    }

    fn faulty_endpoints(&self) -> usize {
        self.plan.endpoints().iter().filter(|endpoint| self.faulty.contains(endpoint)).count()
    }

    fn check_certificate(&mut self, dial: &Dial) {
        let chain = &self.probe(dial).chain;
        let Some(bundle) = &self.webhook.call.ca_bundle else { return };
        // A chain that came through a ClusterIP is reported at the endpoint that served it, which says more.
        let is_reported_at_endpoint = self.plan.dials.contains(dial)
            && self.plan.behind_cluster_ip.iter().any(|other| other != dial && self.probe(other).chain == *chain);
        if chain.is_empty() || is_reported_at_endpoint {
            return;
        }
        let bundle_roots = certificate::parse_bundle(bundle);
        let options = VerifyOptions {
            name: &dial.server_name,
            roots: if bundle.is_empty() { &self.observations.system_roots } else { &bundle_roots },
            now: self.observations.now,
            is_auto_renewed: self.webhook.is_auto_renewed,
        };
        for problem in certificate::verify(chain, &options) {
            if problem.is_error() {
                self.faulty.insert(dial.clone());
            }
            self.outcome.problems.push(if problem.code == Code::TlsUnknownCa && bundle_roots.is_empty() {
                empty_ca_bundle(bundle)
            } else {
                Problem { evidence: format!("at {dial}, {}", problem.evidence), ..problem }
            });
        }
    }

    /// Describes the route, the connection and the certificate. The report hides the stages from the first error on.
    fn record_passed_stages(&mut self) {
        let Some(dial) = self.plan.dials.first() else { return };
        let route = if dial.uses_proxy_env {
            "by HTTPS_PROXY".into()
        } else if let Some(proxy) = dial.egress.proxy_name() {
            format!("by {proxy}")
        } else if let Ok(ip) = dial.host.parse() {
            self.observations.routes.specific_route(ip).unwrap_or("the default route".into())
        } else {
            format!("by the name {}", dial.host)
        };
        self.outcome.passed.push(CallStage::Route.passed(route));
        self.outcome.passed.push(CallStage::Connect.passed(short_list(&self.plan.dials, ", ")));
        if let Some(leaf) = self.probe(dial).chain.first()
            && let Ok(validity) = Validity::parse("its certificate", leaf)
        {
            let detail = format!("certificate valid until {}", rfc3339(validity.not_after));
            self.outcome.passed.push(CallStage::Tls.passed(detail));
        }
    }

    /// If the call should not have gone to `HTTPS_PROXY`, that is the real cause, and it replaces all other problems.
    fn check_proxy_env(&mut self, is_dial_untested: bool) {
        let Some(env) = &self.observations.dial_settings.proxy_env else { return };
        let Some(dial) = self.plan.dials.iter().find(|dial| dial.uses_proxy_env) else { return };
        let error = self.observations.probes.get(dial).and_then(|probe| probe.error.as_ref());
        let fails_at_proxy = dial.egress == EgressTransport::Direct
            && matches!(error, Some(ProbeError::ProxyUnavailable(_) | ProbeError::ProxyRefused(_)));
        // Such a proxy seldom reaches Services, so it is blamed unless the call is known to work.
        let may_fail = self.outcome.has_error() || is_dial_untested;
        let is_to_blame = fails_at_proxy || (may_fail && self.observations.is_in_cluster(self.webhook));
        if !is_to_blame {
            return;
        }
        let mut evidence = format!(
            "NO_PROXY ({:?}) does not exempt {}, so the call goes to HTTPS_PROXY, {}",
            env.no_proxy, dial.host, env.proxy
        );
        if let Some(consequence) = self.outcome.problems.first() {
            evidence += &format!(", and then {}", consequence.evidence);
        }
        self.outcome.problems = vec![Problem::new(Code::ProxyEnv, evidence)];
    }

    /// Reports an empty `caBundle` even though no certificate was seen. No public CA signs a `.svc` name.
    fn check_empty_ca_bundle(&mut self) {
        let Some(bundle) = &self.webhook.call.ca_bundle else { return };
        let mut probes = self.plan.dials.iter().filter_map(|dial| self.observations.probes.get(dial));
        if certificate::parse_bundle(bundle).is_empty()
            && !probes.any(ProbeResult::has_certificate)
            && self.observations.is_in_cluster(self.webhook)
        {
            self.outcome.problems.retain(|problem| problem.code != Code::TlsUnknownCa);
            self.outcome.problems.push(empty_ca_bundle(bundle));
        }
    }

    /// Explains unreachable pods whose addresses are on an overlay network, outside the network of the nodes.
    fn check_node_network(&mut self) {
        let Observations { inventory, routes, dial_settings, .. } = self.observations;
        let problems = &self.outcome.problems;
        let is_unreachable = problems
            .iter()
            .any(|problem| problem.code.is_unreachable() && problem.is_error() && problem.only_from.is_none());
        let dials_pods_directly = dial_settings.service_dialling == ServiceDialling::Endpoints
            && self.plan.dials.iter().all(|dial| dial.egress == EgressTransport::Direct);
        if !is_unreachable || self.webhook.service().is_none() || (self.was_dialled && !dials_pods_directly) {
            return;
        }

        // Nodes do not state their network, so it is taken to be the /16 or /64 around each of their addresses.
        let range_around = |ip: IpAddr| IpNet::new(ip, if ip.is_ipv4() { 16 } else { 64 }).ok();
        let node_ranges: Vec<_> = inventory.node_addresses().filter_map(range_around).collect();
        let is_outside = |dial: &&Dial| {
            let Ok(ip) = dial.host.parse::<IpAddr>() else { return false };
            let has_route = self.was_dialled && routes.specific_route(ip).is_some();
            !has_route && !node_ranges.iter().any(|range| range.contains(&ip))
        };
        let outside: Vec<_> = self.plan.endpoints().iter().filter(is_outside).collect();
        if node_ranges.is_empty() || outside.is_empty() {
            return;
        }

        let evidence = format!(
            "{} is outside the nodes' network ({}), so an API server that can dial only nodes cannot reach it",
            short_list(outside, ", "),
            short_list(IpNet::aggregate(&node_ranges), ", ")
        );
        let problem = Problem::new(Code::OutsideNodeNetwork, evidence);
        // Without a dial from the API server's host this is a guess, unless the API server has said so itself.
        let is_certain = self.was_dialled || problems.iter().any(|problem| problem.code == Code::OutsideNodeNetwork);
        self.outcome.problems.push(if is_certain { problem } else { problem.into_warning() });
    }

    /// Reports an APIService that an API server finds unavailable, if nothing else explains that.
    fn check_availability(&mut self) {
        if let CallKind::Aggregation { unavailable_message: Some(message) } = &self.webhook.call.kind
            && !self.outcome.has_error()
        {
            let evidence = format!("it can be reached from here, but an API server says: {message:.600}");
            self.outcome.problems.push(Problem::new(Code::ApiUnavailable, evidence).into_warning());
        }
    }

    /// The result of one of the plan's dials. This may be called only if `was_dialled` is true.
    fn probe(&self, dial: &Dial) -> &'a ProbeResult {
        &self.observations.probes[dial]
    }
}

fn empty_ca_bundle(bundle: &[u8]) -> Problem {
    let evidence = if bundle.is_empty() {
        "its caBundle is empty, so only the host's public CAs are trusted"
    } else {
        "its caBundle holds no certificate"
    };
    Problem::new(Code::CaBundleEmpty, evidence.into())
}
