//! Turning a webhook's problem into a finding, by adding its cause, what it breaks and how to fix it.
//!
//! A fix is a list of commands and comments for a shell, whose first command is the first thing to do.
//! `Advisor::fix_for_code` has the usual fix for each code, and the other files have the advice on one subject each.
//! Write a command as if nothing stood in its way: [`finish`] later adds `--kubeconfig`, and suspends a broken webhook
//! that would refuse it.

pub(crate) mod special_webhooks;

mod blocked;
mod certificates;
mod configuration;
mod consequence;
mod gateway;
mod kubectl;
mod network;
mod suspension;
mod target;
mod workload;

use hookway_cluster::status::RefusalCode;

use self::kubectl::KubectlCommands;
pub(crate) use self::network::calls_reach_pods;
use self::target::CommandTarget;
use crate::dial_plan::DialPlan;
use crate::finding::{Code, Finding};
use crate::fixes::{INSTALL_HOST, api_server_definition, extend_no_proxy};
use crate::observations::Observations;
use crate::problem::{Problem, ProxyCause};
use crate::report::Report;
use crate::source::ObjectSource;
use crate::text::short_list;
use crate::webhook::Webhook;

/// Makes the finding for one problem of `webhook`.
pub(crate) fn advise(problem: Problem, webhook: &Webhook, plan: &DialPlan, observations: &Observations<'_>) -> Finding {
    let workload = webhook.service().and_then(|key| observations.inventory.workloads.get(key));
    let advisor = Advisor { webhook, plan, observations, kubectl: KubectlCommands { webhook, workload } };
    let mut code = problem.code;
    let mut evidence = problem.evidence.clone();
    let fix = match advisor.find_cause(&problem) {
        Some(cause) => {
            code = cause.code.unwrap_or(code);
            evidence += &format!("; {}", cause.evidence);
            cause.fix
        }
        None => advisor.usual_fix(&problem),
    };
    if let Some(workload) = workload
        && !workload.ingress_policies.is_empty()
        && code != Code::GatewayMissing
        && could_be_network_policy(&problem)
    {
        evidence += "; these NetworkPolicies limit who may connect to its pods: ";
        evidence += &short_list(&workload.ingress_policies, ", ");
    }
    let breaks = consequence::describe(&problem, webhook);
    Finding { code, severity: problem.severity, subject: webhook.subject(), evidence, breaks, fix }
}

/// Makes every fix in `report` work when it is pasted. That takes knowing which of the webhooks are broken.
///
/// `namespace` is that of Hookway's own objects.
pub(crate) fn finish(report: &mut Report, observations: &Observations<'_>, source: &ObjectSource, namespace: &str) {
    let inventory = observations.inventory;
    let blockers = blocked::blocking_webhooks(&report.diagnoses, inventory);
    for diagnosis in &mut report.diagnoses {
        for finding in &mut diagnosis.findings {
            blocked::unblock(&mut finding.fix, &blockers, inventory);
        }
        blocked::offer_suspension(diagnosis, &blockers);
    }
    for finding in &mut report.cluster_findings {
        blocked::unblock(&mut finding.fix, &blockers, inventory);
    }
    let Some(connection) = source.connection() else { return };
    let target = CommandTarget::of(connection, namespace, inventory);
    let of_webhooks = report.diagnoses.iter_mut().flat_map(|diagnosis| &mut diagnosis.findings);
    for finding in of_webhooks.chain(&mut report.cluster_findings) {
        finding.fix = finding.fix.iter().map(|line| target.apply_to(line)).collect();
    }
}

struct Advisor<'a> {
    webhook: &'a Webhook,
    plan: &'a DialPlan,
    observations: &'a Observations<'a>,
    kubectl: KubectlCommands<'a>,
}

/// What lies behind a problem, where the cluster or this host shows more than the failed call does.
struct Cause {
    /// The code that replaces the problem's own, if the cause is certain and has a code.
    code: Option<Code>,
    /// A clause to add to the problem's evidence.
    evidence: String,
    fix: Vec<String>,
}

impl Advisor<'_> {
    fn find_cause(&self, problem: &Problem) -> Option<Cause> {
        self.stopped_gateway(problem)
            .or_else(|| self.silent_gateways(problem))
            .or_else(|| self.no_agents(problem))
            .or_else(|| self.no_kube_proxy(problem))
            .or_else(|| self.pods_not_running(problem))
            .or_else(|| self.stale_replicas(problem))
            .or_else(|| self.ca_injector_not_running(problem))
    }

    fn usual_fix(&self, problem: &Problem) -> Vec<String> {
        match problem.proxy_cause {
            Some(ProxyCause::Hookway(refusal)) => self.fix_for_refusal(refusal, problem.code),
            Some(ProxyCause::NoKonnectivityAgent) => vec![
                "# Konnectivity's server has no agent. Check that its agents run, and that they reach it:".into(),
                "kubectl -n kube-system describe pods -l k8s-app=konnectivity-agent".into(),
            ],
            None if problem.code == Code::TlsHandshake => self.fix_handshake(&problem.evidence),
            None => network::fix_on_other_host(problem).unwrap_or_else(|| self.fix_for_code(problem.code)),
        }
    }

    fn fix_for_code(&self, code: Code) -> Vec<String> {
        let kubectl = &self.kubectl;
        match code {
            Code::ServiceMissing => self.fix_missing_service(),
            Code::PortMissing => self.fix_missing_port(),
            Code::NoEndpoints => vec![
                "# Start its pods, and check that the Service's selector and targetPort match them:".into(),
                kubectl.on_service("describe"),
                kubectl.on_pods("get pods"),
            ],
            Code::NoneReady => vec!["# See why its pods are not ready:".into(), kubectl.on_pods("describe pods")],
            Code::ServiceType => vec![
                "# Make it an ordinary ClusterIP Service, which works with and without that flag. \
                 Or give the webhook a url."
                    .into(),
                kubectl.on_service("get -o yaml"),
            ],
            Code::NoRoute | Code::ConnectTimeout => self.fix_unreachable(),
            Code::OutsideNodeNetwork => self.fix_outside_node_network(),
            Code::AgentMissing => self.fix_missing_agent(),
            Code::GatewayMissing => vec!["# On this host:".into(), INSTALL_HOST.into()],
            Code::ConnectRefused => self.fix_refused(),
            Code::TlsHandshake => self.fix_handshake(""),
            Code::MtuBlackHole => self.fix_mtu(),
            Code::ProxyEnv => extend_no_proxy(self.observations, &self.plan.dials),
            Code::HostDns => self.fix_host_dns(),
            Code::CaBundleEmpty | Code::TlsUnknownCa => self.fix_ca_bundle(),
            Code::TlsWrongName => {
                let name = self.webhook.server_name();
                vec![
                    format!("# Issue its certificate again with the subjectAltName {name}, and then restart it:"),
                    kubectl.restart(),
                ]
            }
            Code::TlsExpired | Code::TlsExpiring => vec![
                "# Renew the certificate. If that has been done, restart its pods so that they read the new one:"
                    .into(),
                kubectl.restart(),
            ],
            Code::TlsNotYetValid => vec![
                "# Correct the clock on this host, or on the one that issued the certificate:".into(),
                "timedatectl status".into(),
            ],
            Code::ReviewVersion => self.fix_review_version(),
            Code::BadReply | Code::ApiUnavailable => vec![
                format!("# Read its log, and check that {} is the path that it serves:", self.webhook.call.path),
                kubectl.on_pods("logs"),
            ],
            Code::CallTimeout | Code::SlowReply => vec![
                "# See in its log what it is waiting for. If a pod is stuck, restart it:".into(),
                kubectl.on_pods("logs"),
                kubectl.restart(),
            ],
            Code::CallFailed => vec![
                "# The API server's log has the cause, after `Failed calling webhook`. On its host, this looks for it:"
                    .into(),
                "sudo hookway doctor".into(),
            ],
            Code::SelfDeadlock => self.fix_deadlock(),
            Code::AggregationFlags => self.fix_front_proxy(),
            Code::AdmissionPluginOff => {
                let definition = api_server_definition(self.observations);
                vec![format!("# In {definition}, turn that admission plugin on, and restart the API server.")]
            }
            Code::Suspended => suspension::fix_suspended(self.webhook),
            Code::SuspensionUndone => suspension::fix_undone(self.webhook),
            // These are never about a webhook. The checks that report them give their own fixes.
            Code::RbacMissing | Code::InjectionMissed | Code::AgentDisconnected => Vec::new(),
            Code::ApiServerUntested | Code::ApiServerStalled | Code::KubeletUnreachable => Vec::new(),
        }
    }
}

fn could_be_network_policy(problem: &Problem) -> bool {
    // A policy can keep a gateway or an agent from connecting, but explains none of the other refusals.
    if let Some(ProxyCause::Hookway(refusal)) = problem.proxy_cause
        && !matches!(refusal, RefusalCode::Unreachable | RefusalCode::AgentMissing)
    {
        return false;
    }
    matches!(problem.code, Code::ConnectTimeout | Code::ConnectRefused | Code::AgentMissing)
}

#[cfg(test)]
mod tests;
