//! The advice for pods that do not run: a webhook's own, or those of cert-manager's cainjector.

use hookway_base::text::shell_word;

use super::{Advisor, Cause};
use crate::finding::Code;
use crate::inventory::{CAINJECTOR_LABEL, CaInjector, Workload, WorkloadFault};
use crate::problem::Problem;

impl Advisor<'_> {
    /// Explains a Service that has no pod to call.
    pub(super) fn pods_not_running(&self, problem: &Problem) -> Option<Cause> {
        // A Service with `publishNotReadyAddresses` lists pods that do not run, and those refuse connections.
        if !matches!(problem.code, Code::NoEndpoints | Code::NoneReady | Code::ConnectRefused) {
            return None;
        }
        let workload = self.kubectl.workload?;
        let fault = workload.fault.as_ref()?;
        Some(Cause { code: None, evidence: fault.to_string(), fix: fix_fault(fault, workload) })
    }

    /// Explains a `caBundle` that cert-manager should have filled in.
    pub(super) fn ca_injector_not_running(&self, problem: &Problem) -> Option<Cause> {
        if !matches!(problem.code, Code::CaBundleEmpty | Code::TlsUnknownCa) || !self.webhook.has_injected_ca() {
            return None;
        }
        let (state, fix) = match &self.observations.inventory.ca_injector {
            CaInjector::Unknown => return None,
            CaInjector::Missing => {
                let (key, value) = CAINJECTOR_LABEL;
                let comment = "# Install cert-manager with its cainjector. Until then, with the issuing CA in ca.crt:";
                (format!("is missing: no Deployment has the label {key}={value}"), vec![comment.into(), self.add_ca()])
            }
            CaInjector::Down(workload) => match &workload.fault {
                Some(fault) => (format!("is down: {fault}"), fix_fault(fault, workload)),
                None => ("has no ready pod".into(), vec!["# See why:".into(), on_pods("describe pods", workload)]),
            },
            CaInjector::Running(workload) => {
                let comment = "# It would undo a change by hand. See whether it finds the Certificate and its Secret:";
                let restart = "# If the caBundle is up to date, a pod still serves an old certificate:";
                let logs = on_pods("logs --tail 50", workload);
                ("runs".into(), vec![comment.into(), logs, restart.into(), format!("#   {}", self.kubectl.restart())])
            }
        };
        let evidence = format!("the caBundle is left to cert-manager's cainjector, which {state}");
        Some(Cause { code: None, evidence, fix })
    }
}

fn fix_fault(fault: &WorkloadFault, workload: &Workload) -> Vec<String> {
    let step = |comment: &str, arguments: &[&str]| {
        let arguments: Vec<_> = arguments.iter().map(|word| shell_word(word)).collect();
        vec![format!("# {comment}:"), format!("kubectl -n {} {}", shell_word(&workload.namespace), arguments.join(" "))]
    };
    match fault {
        WorkloadFault::ScaledToZero { controller } => step("Start it", &["scale", controller, "--replicas=1"]),
        WorkloadFault::OutOfMemory { pod, container, limit } => {
            match (workload.controllers.as_slice(), limit.as_deref().and_then(doubled)) {
                ([controller], Some(limit)) => step(
                    "Give it more memory, here and in the chart that it came from",
                    &[
                        "set",
                        "resources",
                        &controller.to_string(),
                        "-c",
                        container,
                        &format!("--limits=memory={limit}"),
                    ],
                ),
                _ => step(
                    "Raise its memory limit or, if it has none, free memory on its node",
                    &["describe", "pod", pod],
                ),
            }
        }
        WorkloadFault::CrashLoop { pod, container, .. } => {
            step("See why it exits", &["logs", pod, "-c", container, "--previous"])
        }
        WorkloadFault::CannotStart { pod, .. } => step("The pod's Events say more", &["describe", "pod", pod]),
        WorkloadFault::CannotCreate { controller, .. } => {
            step("Remove that obstacle, and then have it try again", &["rollout", "restart", controller])
        }
    }
}

fn on_pods(command: &str, workload: &Workload) -> String {
    format!("kubectl -n {} {command} -l {}", shell_word(&workload.namespace), shell_word(&workload.selector_text()))
}

/// Twice a Kubernetes quantity, in the same unit.
fn doubled(quantity: &str) -> Option<String> {
    let number = quantity.trim_end_matches(char::is_alphabetic);
    Some(format!("{}{}", number.parse::<f64>().ok()? * 2.0, &quantity[number.len()..]))
}
