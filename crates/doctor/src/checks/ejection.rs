//! Allowing for the replicas that this host's gateway has ejected, and to which it therefore sends no calls.

use super::call::CheckOutcome;
use crate::dial_plan::{DialPlan, ServiceDialling};
use crate::observations::Observations;

/// Turns the errors about an ejected pod into warnings, if the real calls worked.
///
/// The webhook is then untested and not `ok`, because each gateway decides by itself, and a trial can fail a call.
pub(super) fn allow_for_ejected_pods(outcome: &mut CheckOutcome, plan: &DialPlan, observations: &Observations<'_>) {
    // An API server that picks an endpoint itself is not steered.
    let is_steered = observations.dial_settings.service_dialling != ServiceDialling::Endpoints;
    let Some(gateway) = observations.gateway().filter(|_| outcome.works && is_steered) else { return };
    let pods = gateway.webhooks.iter().flat_map(|webhook| &webhook.pods);
    for pod in pods.filter(|pod| pod.ejection.is_some()) {
        let Some(endpoint) = plan.endpoints().iter().find(|endpoint| endpoint.authority() == pod.address) else {
            continue;
        };
        let name = endpoint.to_string();
        for problem in outcome.problems.iter_mut().filter(|one| one.is_error() && one.evidence.contains(&name)) {
            *problem = problem.clone().into_warning();
            problem.evidence += "; this host's gateway has ejected that pod";
            outcome.untested = Some("a call worked, but only a gateway's ejection keeps calls from a bad pod".into());
        }
    }
}
