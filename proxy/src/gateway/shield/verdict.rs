//! Deciding whether a Service may be called shielded, from what its agents report. It does no I/O.

use hookway_base::text::printable_ascii;
use hookway_cluster::status::ShieldStatus;

use super::network_policy;
use super::targets::{ShieldedService, Target};
use crate::tunnel::server::ShieldAnswer;
use crate::tunnel::shield::{GuardState, MAX_REASON_BYTES};

/// What has become of one endpoint.
#[derive(Debug, PartialEq)]
pub(super) enum Finding {
    Guarded,
    /// Its pod is terminating, and has already lost its network interface.
    Gone,
    /// Every API server reaches it through its node, but the rules cannot be shown to work there, for this reason.
    Unsupported(String),
    /// It is not guarded, for this reason, and a NetworkPolicy might fail the API server's calls.
    Off(String),
}

/// The result of dialling a guarded endpoint from another node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum OutsideTest {
    Pending,
    /// No connection was made, or no other node has an agent to try.
    Passed,
    Connected,
}

/// Judges `target` by the `answers` of its node's tunnels, of which there are two while one agent replaces another.
pub(super) fn of_endpoint(
    target: &Target,
    answers: &[ShieldAnswer],
    outside_test: impl FnOnce() -> OutsideTest,
) -> Finding {
    let reports = answers.iter().filter_map(|answer| match answer {
        ShieldAnswer::Reported(report) if report.pod == target.pod => Some(report),
        _ => None,
    });
    let Some(report) = reports.max_by_key(|report| report.state == GuardState::Guarded) else {
        let is_old = answers.iter().all(|answer| *answer == ShieldAnswer::CannotShield);
        let reason =
            if is_old { "the agent is too old to shield; upgrade it" } else { "the agent has not reported on it" };
        return Finding::Off(reason.into());
    };
    let reason = printable_ascii(&report.reason, MAX_REASON_BYTES);
    match report.state {
        GuardState::Guarded => match outside_test() {
            OutsideTest::Passed => Finding::Guarded,
            OutsideTest::Pending => Finding::Off("its rules are still being tested from another node".into()),
            OutsideTest::Connected => Finding::Unsupported("a connection from another node got past the rules".into()),
        },
        GuardState::Gone if target.readiness.is_terminating() => Finding::Gone,
        GuardState::Unsupported => Finding::Unsupported(reason),
        GuardState::Gone | GuardState::Off => Finding::Off(reason),
    }
}

/// The status of a Service whose targets have these `findings`. It is shielded only if every pod is guarded.
pub(super) fn of_service(service: &ShieldedService<'_>, findings: &[Finding]) -> ShieldStatus {
    let mut problems = Vec::new();
    for (target, finding) in service.targets.iter().zip(findings) {
        let (Finding::Unsupported(reason) | Finding::Off(reason)) = finding else { continue };
        let place = target.node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
        problems.push(format!("{}{place}: {reason}", target.address));
    }
    let count = |is_wanted: fn(&Finding) -> bool| findings.iter().filter(|finding| is_wanted(finding)).count();
    let guarded = count(|finding| *finding == Finding::Guarded);
    if problems.is_empty() && guarded == 0 {
        problems.push("all its pods have gone".into());
    }
    // A policy applies to every pod, so it is offered only if no call to any of them needs another path.
    let is_policy_safe = count(|finding| matches!(finding, Finding::Unsupported(_))) == problems.len();
    let needs_policy = !problems.is_empty() && is_policy_safe;
    problems.truncate(MAX_PROBLEMS);
    ShieldStatus {
        service: service.service.key.to_string(),
        shielded: problems.is_empty(),
        endpoints: findings.len() - count(|finding| *finding == Finding::Gone),
        guarded,
        problems,
        network_policy: if needs_policy { network_policy::for_service(service) } else { None },
    }
}

/// The status of a Service of which no endpoint is guarded, because of `obstacle`.
pub(super) fn held_back(service: &ShieldedService<'_>, obstacle: String) -> ShieldStatus {
    ShieldStatus {
        service: service.service.key.to_string(),
        endpoints: service.targets.len(),
        problems: vec![obstacle],
        ..ShieldStatus::default()
    }
}

const MAX_PROBLEMS: usize = 10;

#[cfg(test)]
mod tests {
    use hookway_cluster::snapshot_from_text;

    use super::super::targets::shielded_services;
    use super::super::targets::tests::WORLD;
    use super::*;
    use crate::tunnel::shield::EndpointReport;

    /// Runs `check` on a Service with a ready and a terminating pod.
    fn with_service(check: impl FnOnce(&ShieldedService<'_>, &Target, &Target)) {
        let snapshot = snapshot_from_text(WORLD).unwrap();
        let service = &shielded_services(&snapshot)[0];
        check(service, &service.targets[0], &service.targets[1]);
    }

    fn report(about: &Target, state: GuardState) -> ShieldAnswer {
        ShieldAnswer::Reported(EndpointReport { pod: about.pod, state, reason: "why".into() })
    }

    fn finding(target: &Target, answers: &[ShieldAnswer]) -> Finding {
        of_endpoint(target, answers, || OutsideTest::Passed)
    }

    #[test]
    fn an_agent_of_the_first_release_is_reported_as_not_shielding() {
        with_service(|_, pod, _| {
            let too_old = Finding::Off("the agent is too old to shield; upgrade it".into());
            assert_eq!(finding(pod, &[ShieldAnswer::CannotShield]), too_old);
            let replaced = [report(pod, GuardState::Guarded), ShieldAnswer::CannotShield];
            assert_eq!(finding(pod, &replaced), Finding::Guarded);
        });
    }

    #[test]
    fn a_report_about_an_earlier_pod_at_the_address_does_not_count() {
        with_service(|_, pod, other| {
            assert!(matches!(finding(pod, &[report(other, GuardState::Guarded)]), Finding::Off(_)));
        });
    }

    #[test]
    fn the_agents_word_is_not_enough_without_the_test_from_another_node() {
        with_service(|_, pod, _| {
            for result in [OutsideTest::Pending, OutsideTest::Connected] {
                assert_ne!(of_endpoint(pod, &[report(pod, GuardState::Guarded)], || result), Finding::Guarded);
            }
        });
    }

    #[test]
    fn a_lost_interface_is_a_problem_unless_the_pod_is_terminating() {
        with_service(|_, ready, terminating| {
            assert_eq!(finding(ready, &[report(ready, GuardState::Gone)]), Finding::Off("why".into()));
            assert_eq!(finding(terminating, &[report(terminating, GuardState::Gone)]), Finding::Gone);
        });
    }

    #[test]
    fn one_unguarded_pod_keeps_the_service_from_being_shielded() {
        with_service(|service, _, _| {
            assert!(of_service(service, &[Finding::Guarded, Finding::Gone]).shielded);
            let status = of_service(service, &[Finding::Guarded, Finding::Off("why".into())]);
            assert_eq!((status.shielded, status.problems), (false, vec!["10.244.2.7:9443 on node-2: why".into()]));
        });
    }

    #[test]
    fn a_policy_is_offered_only_if_it_would_fail_no_call() {
        with_service(|service, _, _| {
            let has_policy = |other| of_service(service, &[Finding::Unsupported("eBPF".into()), other]).network_policy;
            assert!(has_policy(Finding::Guarded).is_some());
            assert_eq!(has_policy(Finding::Off("no tunnel".into())), None);
        });
    }
}
