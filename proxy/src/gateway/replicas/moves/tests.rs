use hookway_cluster::snapshot_from_text;
use serde_json::json;

use super::*;
use crate::gateway::replicas::check_history::CheckOutcome;
use crate::gateway::replicas::replica::{Ejection, Fault};

const DEFAULTS: MoveOptions = MoveOptions { drains: true, spreads: false };
const SPREADING: MoveOptions = MoveOptions { drains: true, spreads: true };

fn id(number: u8) -> EndpointId {
    let ip = [10, 244, 1, number].into();
    let slice = json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": "s", "labels": {"kubernetes.io/service-name": "hook"}},
        "endpoints": [{"addresses": [ip]}],
    });
    let pod = snapshot_from_text(&slice.to_string()).unwrap().endpoints_at(ip).next().unwrap().pod;
    EndpointId { pod, address: (ip, 9443).into() }
}

fn checked(number: u8, outcome: CheckOutcome) -> Replica {
    let mut replica = Replica::new(id(number), Instant::now());
    replica.checks.finish(Instant::now(), outcome);
    replica
}

fn good(number: u8) -> Replica {
    checked(number, CheckOutcome::Passed)
}

fn ejected(number: u8, reason: EjectionReason, recovery: Recovery) -> Replica {
    let (fault, now) = (Fault { reason, detail: String::new() }, Instant::now());
    Replica { ejection: Some(Ejection { fault, since: now, until: now, recovery }), ..good(number) }
}

fn connection(number: u8) -> Candidate {
    Candidate { endpoint: id(number), is_steered: true, is_terminating: Some(false), moving_for: None }
}

fn terminating() -> Candidate {
    Candidate { is_terminating: Some(true), ..connection(1) }
}

fn urgency(options: MoveOptions, replicas: &[Replica], connection: Candidate, is_large: bool) -> Option<Urgency> {
    MovePlanner::default().plan(options, replicas, &[connection], is_large, Instant::now())[0].map(|one| one.urgency)
}

/// Plans again and again, and has each moved connection go to `redial`. Returns the number of moves.
fn spread(replicas: &[Replica], connections: &mut [Candidate], redial: impl Fn(&[Candidate]) -> u8) -> usize {
    let mut planner = MovePlanner::default();
    let mut count = 0;
    for _ in 0..100 {
        let moves = planner.plan(SPREADING, replicas, connections, false, Instant::now());
        for (index, _) in moves.iter().enumerate().filter(|(_, planned)| planned.is_some()) {
            connections[index] = connection(redial(connections));
            count += 1;
        }
    }
    count
}

fn count_at(connections: &[Candidate], number: u8) -> usize {
    connections.iter().filter(|connection| connection.endpoint == id(number)).count()
}

#[test]
fn a_terminating_pod_loses_its_connections_whatever_the_size_of_their_requests() {
    assert_eq!(urgency(DEFAULTS, &[good(2)], terminating(), true), Some(Urgency::BetweenCalls));
}

#[test]
fn a_terminating_pod_keeps_its_connections_until_another_is_known_to_be_good() {
    let unchecked = Replica::new(id(2), Instant::now());
    let refusing = checked(2, CheckOutcome::Unreachable(String::new(), Vec::new()));
    let untrusted = checked(2, CheckOutcome::Untrusted(String::new()));
    for replicas in [vec![], vec![good(1)], vec![unchecked], vec![refusing], vec![untrusted]] {
        assert_eq!(urgency(DEFAULTS, &replicas, terminating(), false), None);
    }
}

#[test]
fn a_single_successor_is_checked_only_while_a_connection_waits_for_it() {
    let mut planner = MovePlanner::default();
    for (connection, expected) in [(terminating(), true), (connection(2), false)] {
        planner.plan(DEFAULTS, &[Replica::new(id(2), Instant::now())], &[connection], false, Instant::now());
        assert_eq!(planner.needs_checks(), expected);
    }
}

#[test]
fn a_move_goes_on_when_the_terminating_pod_leaves_its_slice() {
    let unlisted = Candidate { is_terminating: None, ..connection(1) };
    assert_eq!(urgency(DEFAULTS, &[good(2)], unlisted, false), None);
    let moving = Candidate { moving_for: Some(MoveReason::Terminating), ..unlisted };
    assert_eq!(urgency(DEFAULTS, &[good(2)], moving, false), Some(Urgency::BetweenCalls));
}

#[test]
fn a_pod_that_is_only_unready_keeps_its_connections() {
    assert_eq!(urgency(SPREADING, &[good(2)], connection(1), false), None);
}

#[test]
fn nothing_is_moved_with_the_flag_off() {
    assert_eq!(urgency(MoveOptions { drains: false, spreads: false }, &[good(2)], terminating(), false), None);
}

#[test]
fn leaving_an_ejected_pod_risks_a_large_request_only_if_it_hangs_or_spreading_is_on() {
    use EjectionReason::{Certificate, Hung, Slow};
    for (options, reason, recovery, is_large, expected) in [
        (DEFAULTS, Slow, Recovery::AwaitingTrial, false, Urgency::IfHarmless),
        (DEFAULTS, Slow, Recovery::AwaitingTrial, true, Urgency::WhenUnused),
        (DEFAULTS, Certificate, Recovery::ByCheck, true, Urgency::WhenUnused),
        (DEFAULTS, Hung, Recovery::ByCheck, true, Urgency::WhenUnused),
        (DEFAULTS, Hung, Recovery::AwaitingTrial, true, Urgency::BetweenCalls),
        (SPREADING, Slow, Recovery::AwaitingTrial, true, Urgency::BetweenCalls),
    ] {
        let replicas = [ejected(1, reason, recovery), good(2)];
        assert_eq!(urgency(options, &replicas, connection(1), is_large), Some(expected));
    }
}

#[test]
fn an_ejected_pod_keeps_a_connection_whose_successor_could_reach_a_bad_one() {
    let bad = || ejected(1, EjectionReason::Certificate, Recovery::ByCheck);
    let untrusted = checked(3, CheckOutcome::Untrusted(String::new()));
    assert_eq!(urgency(DEFAULTS, &[bad(), good(2), untrusted], connection(1), false), None);
    assert_eq!(urgency(DEFAULTS, &[bad(), good(2)], Candidate { is_steered: false, ..connection(1) }, false), None);
}

#[test]
fn a_pod_on_trial_keeps_its_connection() {
    let on_trial = ejected(1, EjectionReason::Slow, Recovery::OnTrial { since: Instant::now(), admitted_at: None });
    assert_eq!(urgency(SPREADING, &[on_trial, good(2)], connection(1), false), None);
}

#[test]
fn a_scale_up_is_evened_out_by_the_fewest_moves() {
    let mut connections = [connection(1); 25];
    let fewest = |connections: &[Candidate]| (1..=5).min_by_key(|number| count_at(connections, *number)).unwrap();
    assert_eq!(spread(&[1, 2, 3, 4, 5].map(good), &mut connections, fewest), 20);
    assert_eq!([1, 2, 3, 4, 5].map(|number| count_at(&connections, number)), [5; 5]);
}

#[test]
fn spreading_gives_up_if_the_connections_keep_coming_back() {
    assert_eq!(spread(&[good(1), good(2)], &mut [connection(1); 4], |_| 1), 4 * MOVES_PER_CONNECTION);
}

#[test]
fn nothing_is_spread_while_a_replica_is_not_known_to_be_good() {
    let replicas = [good(1), good(2), checked(3, CheckOutcome::Stalled)];
    assert_eq!(spread(&replicas, &mut [connection(1); 4], |_| 2), 0);
}

#[test]
fn moves_that_are_under_way_count_as_done() {
    let moving = Candidate { moving_for: Some(MoveReason::Spread), ..connection(1) };
    let connections = [moving, moving, connection(1), connection(1)];
    let moves = MovePlanner::default().plan(SPREADING, &[good(1), good(2)], &connections, false, Instant::now());
    assert_eq!(moves.iter().map(Option::is_some).collect::<Vec<_>>(), [true, true, false, false]);
}

#[test]
fn connections_that_become_uneven_long_after_a_scale_up_stay() {
    let (replicas, now) = ([good(1), good(2)], Instant::now());
    let mut planner = MovePlanner::default();
    planner.plan(SPREADING, &replicas, &[connection(1), connection(2)], false, now);
    assert_eq!(planner.plan(SPREADING, &replicas, &[connection(1); 2], false, now + SPREAD_PERIOD), [None; 2]);
}
