//! The checks, which look for problems in the [`Observations`]. None of them does any I/O.
//!
//! To add a check, write it as a function in this directory, and call it from one of the two functions below:
//!
//! - A check of **one webhook** returns a `Problem`, and is called from [`check_webhook`]. The fix for its code comes
//!   from `advice/mod.rs`. See `deadlock.rs` for an example.
//! - A check of **the cluster or a host** returns a [`Finding`] that includes the fix, and is called from
//!   [`check_cluster`]. See `installation.rs` for examples.
//!
//! The codes are in `finding.rs`. If the check needs objects that are not read yet, add them in `inventory/`.
//! `diagnose/tests.rs` shows how to test a check without a cluster. CONTRIBUTING.md lists every step.

pub(crate) mod agent;
pub(crate) mod api_servers;
pub(crate) mod deadlock;
pub(crate) mod flags;
pub(crate) mod installation;
pub(crate) mod permissions;
pub(crate) mod selectors;
pub(crate) mod timing;

mod call;
mod connection;
mod ejection;
mod suspension;
mod verdict;

use self::call::{CheckOutcome, check_call};
use crate::dial_plan::DialPlan;
use crate::finding::{Code, Finding, Severity};
use crate::inventory::WorkloadFault;
use crate::observations::Observations;
use crate::probe::CallResult;
use crate::problem::Problem;
use crate::webhook::Webhook;

/// Runs every check of one webhook. `call` is the result of calling the webhook, if it was called.
pub(crate) fn check_webhook(
    webhook: &Webhook,
    plan: &DialPlan,
    call: Option<CallResult>,
    observations: &Observations<'_>,
) -> CheckOutcome {
    // If the API server never gets as far as dialling, what a dial would show does not matter.
    let mut outcome = match flags::check_admission_plugin(webhook, observations).or_else(|| plan.problem.clone()) {
        Some(problem) => {
            CheckOutcome { passed: plan.passed.clone(), problems: vec![problem], ..CheckOutcome::default() }
        }
        None => check_call(webhook, plan, call, observations),
    };
    outcome.problems.extend(check_review_version(webhook));
    outcome.problems.extend(flags::check_front_proxy(webhook, observations));
    if let Some(problem) = deadlock::check(webhook, plan, observations.inventory) {
        // No pod can be started until the deadlock is broken, so that comes first, unless the pods have a fault too.
        let fault = webhook.service().and_then(|key| observations.inventory.workloads.get(key)?.fault.as_ref());
        let is_first = problem.is_error() && matches!(fault, None | Some(WorkloadFault::CannotCreate { .. }));
        outcome.problems.insert(if is_first { 0 } else { outcome.problems.len() }, problem);
    }
    suspension::check(webhook, &mut outcome);
    outcome
}

/// Runs every check that is not about one webhook.
pub(crate) fn check_cluster(observations: &Observations<'_>) -> Vec<Finding> {
    let mut findings = installation::check_gateways(observations);
    findings.extend(agent::check(&observations.local_hookway, Severity::Warning));
    findings.extend(installation::check_agents(observations));
    findings.extend(permissions::check_hookway(observations));
    findings.extend(flags::check_proxy_env(observations));
    findings.extend(observations.uninjected_pods.iter().map(installation::injection_missed));
    findings.extend(permissions::check_doctor(&observations.inventory.failed_reads, Severity::Info));
    findings
}

/// Reports a webhook that lists neither `v1` nor `v1beta1`.
fn check_review_version(webhook: &Webhook) -> Option<Problem> {
    if webhook.review_version().is_some() {
        return None;
    }
    let listed = webhook.listed_review_versions()?;
    let evidence = format!("it takes reviews in {listed:?}, and the API server knows only v1 and v1beta1");
    Some(Problem::new(Code::ReviewVersion, evidence))
}
