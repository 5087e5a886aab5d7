//! Ejection and failing fast, for replicas whose calls and checks are simulated on a paused clock.

use std::net::{IpAddr, SocketAddr};

use hookway_cluster::status::{DialFailure, EjectionReason};
use hookway_cluster::{Key, snapshot_from_text};
use serde_json::json;
use tokio::time::advance;

use self::Health::{Answers, Dead, Hangs, Misjudged, Untrusted};
use super::*;
use crate::gateway::replicas::call_timer::Outcome;
use crate::gateway::replicas::usable_endpoints;

/// How a simulated replica treats calls and checks.
#[derive(Clone, Copy, PartialEq)]
enum Health {
    /// It replies after so many milliseconds.
    Answers(u64),
    /// It passes checks, and the client abandons each call after a second.
    Hangs,
    /// It fails checks for its certificate, and the client rejects it.
    Untrusted,
    /// It passes checks, but the client rejects it.
    Misjudged,
    /// It accepts no connection.
    Dead,
}

const GOOD: Health = Answers(10);

/// A webhook that gets a new connection for each of 20 calls a second.
struct Simulation {
    webhook: WebhookReplicas,
    endpoints: Vec<RouteEndpoint>,
    health: Vec<Health>,
    random: fastrand::Rng,
    in_flight: Vec<(EndpointId, Call)>,
    changes: Vec<Change>,
    /// How many calls have gone to each replica in the latest run.
    calls: Vec<usize>,
}

impl Simulation {
    /// Starts with `count` good replicas, which have been serving for a while.
    async fn of(count: usize) -> Self {
        let addresses: Vec<_> = (1..=count).map(|number| format!("10.244.1.{number}")).collect();
        Self::at(&addresses, false).await
    }

    async fn at(addresses: &[impl AsRef<str>], fails_fast: bool) -> Self {
        let snapshot = snapshot(addresses, fails_fast);
        let port = ServicePort { service: Key::new("default/hook"), port: 443 };
        let route = |id: EndpointId| RouteEndpoint { address: id.address, node: None, pod: Some(id.pod) };
        let endpoints = usable_endpoints(&snapshot, &port).into_iter().map(route).collect();
        let call = VerifiedCall {
            service: port.service.clone(),
            port: 443,
            url_host: None,
            ca_bundle: None,
            is_aggregated: false,
        };
        let webhook = WebhookReplicas::new(port, &snapshot);
        webhook.follow_calls([call].into());
        let mut simulation = Self {
            webhook,
            endpoints,
            health: Vec::new(),
            random: fastrand::Rng::with_seed(1),
            in_flight: Vec::new(),
            changes: Vec::new(),
            calls: Vec::new(),
        };
        simulation.run(&vec![GOOD; addresses.len()], 5).await;
        simulation
    }

    async fn run(&mut self, health: &[Health], seconds: usize) -> &mut Self {
        self.health = health.into();
        self.calls = vec![0; health.len()];
        for _ in 0..seconds * 20 {
            self.call();
            advance(Duration::from_millis(50)).await;
            self.monitor();
        }
        self
    }

    fn call(&mut self) {
        let mut order = self.endpoints.clone();
        self.random.shuffle(&mut order);
        order.sort_by_key(|endpoint| endpoint.address.is_ipv6());
        self.webhook.steer(&mut order);
        for id in order.iter().filter_map(id_of) {
            let index = self.index_of(id.address);
            let (milliseconds, outcome) = match self.health[index] {
                Answers(milliseconds) => (milliseconds, Outcome::Answered),
                Hangs => (1000, Outcome::Abandoned),
                Untrusted | Misjudged => (2, Outcome::Rejected),
                Dead => {
                    self.webhook.suspect([id].into_iter());
                    continue;
                }
            };
            self.calls[index] += 1;
            let call = Call { began: Instant::now(), duration: Duration::from_millis(milliseconds), outcome };
            return self.in_flight.push((id, call));
        }
    }

    fn monitor(&mut self) {
        let now = Instant::now();
        for (id, call) in self.in_flight.extract_if(.., |(_, call)| call.began + call.duration <= now) {
            self.webhook.record(Some(id), &call);
        }
        self.webhook.sweep(now);
        self.changes.extend(self.webhook.review(true, now));
        for (_, id) in self.webhook.due_checks(Duration::from_secs(60), true, now) {
            let outcome = match self.health[self.index_of(id.address)] {
                Answers(_) | Hangs | Misjudged => CheckOutcome::Passed,
                Untrusted => CheckOutcome::Untrusted("its certificate is wrong".into()),
                Dead => CheckOutcome::Unreachable("no answer".into(), vec![DialFailure::Timeout]),
            };
            self.webhook.finish_check(&self.webhook.start_check(id, now).unwrap(), outcome);
        }
    }

    fn index_of(&self, address: SocketAddr) -> usize {
        self.endpoints.iter().position(|endpoint| endpoint.address == address).unwrap()
    }

    /// The index of each replica that is out of service, with the reason.
    fn ejected(&self) -> Vec<(usize, EjectionReason)> {
        let pods = self.webhook.pods(Instant::now()).into_iter().enumerate();
        pods.filter_map(|(index, pod)| Some((index, pod.ejection?.reason))).collect()
    }

    fn is_refused(&self) -> bool {
        let resolved = ResolvedDestination::Service(self.webhook.port.clone());
        self.webhook.refuse_if_dead(&resolved, &self.endpoints).is_err()
    }
}

fn snapshot(addresses: &[impl AsRef<str>], fails_fast: bool) -> Snapshot {
    let endpoint = |(index, address): (usize, &str)| json!({"addresses": [address], "targetRef": {"name": format!("hook-{index}")}});
    let objects = json!([
        {
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": "hook", "annotations": {"hookway.dev/fail-fast": fails_fast.to_string()}},
            "spec": {"clusterIP": "10.96.0.50", "ports": [{"port": 443}]},
        },
        {
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"name": "hook", "labels": {"kubernetes.io/service-name": "hook"}},
            "ports": [{"port": 9443}],
            "endpoints": addresses.iter().map(AsRef::as_ref).enumerate().map(endpoint).collect::<Vec<_>>(),
        },
    ]);
    snapshot_from_text(&objects.to_string()).unwrap()
}

const FAULTS: [(Health, EjectionReason); 4] = [
    (Hangs, EjectionReason::Hung),
    (Untrusted, EjectionReason::Certificate),
    (Dead, EjectionReason::Unreachable),
    (Answers(200), EjectionReason::Slow),
];

#[tokio::test(start_paused = true)]
async fn one_bad_replica_of_three_is_ejected_within_seconds_and_gets_no_call() {
    for (fault, reason) in FAULTS {
        let mut simulation = Simulation::of(3).await;
        assert_eq!(simulation.run(&[GOOD, fault, GOOD], 5).await.ejected(), [(1, reason)]);
        assert_eq!(simulation.run(&[GOOD, fault, GOOD], 20).await.calls[1], 0);
    }
}

#[tokio::test(start_paused = true)]
async fn an_ejection_names_the_pod_and_the_reason_once() {
    let mut simulation = Simulation::of(2).await;
    let expected = "the pod hook-1 at 10.244.1.2:9443 is ejected: its certificate is wrong";
    assert_eq!(simulation.run(&[GOOD, Untrusted], 100).await.changes, [Change::Ejected(expected.into())]);
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_has_recovered_returns() {
    for (fault, reason) in FAULTS {
        let mut simulation = Simulation::of(3).await;
        simulation.run(&[GOOD, fault, GOOD], 5).await;
        let seconds = if matches!(fault, Untrusted | Dead) { 2 } else { 35 };
        assert_eq!(simulation.run(&[GOOD; 3], seconds).await.ejected(), [], "{reason:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_stays_hung_costs_one_call_for_each_trial_and_trials_grow_rarer() {
    let mut simulation = Simulation::of(3).await;
    simulation.run(&[GOOD, Hangs, GOOD], 5).await;
    // The trials come after 30, 60, 90 and 120 s more.
    assert_eq!(simulation.run(&[GOOD, Hangs, GOOD], 330).await.calls[1], 4);
}

#[tokio::test(start_paused = true)]
async fn a_fault_that_all_replicas_share_ejects_none_as_it_begins_or_ends() {
    for count in [1, 2, 3, 5] {
        for fault in [Hangs, Untrusted, Dead, Answers(200), Answers(3000)] {
            let mut simulation = Simulation::of(count).await;
            simulation.run(&vec![fault; count], 10).await.run(&vec![GOOD; count], 10).await;
            assert_eq!(simulation.changes, []);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn no_more_than_half_are_ejected() {
    for (count, ejected) in [(2, 1), (3, 1), (4, 2), (5, 2)] {
        let mut health = vec![Untrusted; count];
        health[0] = GOOD;
        assert_eq!(Simulation::of(count).await.run(&health, 10).await.ejected().len(), ejected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_fails_calls_takes_the_place_of_one_that_is_only_unreachable() {
    let mut simulation = Simulation::of(3).await;
    simulation.run(&[Dead, GOOD, GOOD], 5).await.run(&[Dead, Hangs, GOOD], 5).await;
    assert_eq!(simulation.ejected(), [(1, EjectionReason::Hung)]);
}

#[tokio::test(start_paused = true)]
async fn a_slow_replica_returns_at_once_if_no_good_one_is_left() {
    let mut simulation = Simulation::of(3).await;
    simulation.run(&[GOOD, Answers(200), GOOD], 5).await.run(&[Hangs, Answers(200), Hangs], 2).await;
    assert!(simulation.ejected().iter().all(|(index, _)| *index != 1));
}

#[tokio::test(start_paused = true)]
async fn an_ejection_ends_if_the_api_server_rejects_the_replica_that_the_checks_prefer() {
    let mut simulation = Simulation::of(2).await;
    simulation.run(&[GOOD, Untrusted], 5).await;
    assert_eq!(simulation.run(&[Misjudged, Untrusted], 1).await.ejected(), []);
}

#[tokio::test(start_paused = true)]
async fn one_quick_sibling_makes_no_replica_slow() {
    assert_eq!(Simulation::of(2).await.run(&[Answers(1), Answers(200)], 20).await.changes, []);
    assert_eq!(Simulation::of(3).await.run(&[Answers(1), Answers(200), Answers(200)], 20).await.changes, []);
}

#[tokio::test(start_paused = true)]
async fn a_short_pause_or_a_few_milliseconds_make_no_replica_slow() {
    let mut simulation = Simulation::of(3).await;
    simulation.run(&[GOOD, Answers(900), GOOD], 1).await.run(&[Answers(1), Answers(9), Answers(1)], 20).await;
    assert_eq!(simulation.changes, []);
}

#[tokio::test(start_paused = true)]
async fn the_two_addresses_of_one_pod_are_not_two_replicas() {
    let mut simulation = Simulation::at(&["10.244.1.1", "fd00::1"], false).await;
    assert_eq!(simulation.run(&[Dead, GOOD], 10).await.changes, []);
}

#[tokio::test(start_paused = true)]
async fn an_ejected_replica_is_still_dialled_when_no_other_answers() {
    let mut simulation = Simulation::of(3).await;
    simulation.run(&[GOOD, Answers(200), GOOD], 5).await;
    assert_eq!(simulation.run(&[Dead, GOOD, Dead], 1).await.calls, [0, 20, 0]);
}

#[tokio::test(start_paused = true)]
async fn failing_fast_needs_every_endpoint_to_be_dead() {
    let mut simulation = Simulation::at(&["10.244.1.1", "10.244.1.2"], true).await;
    for other in [GOOD, Hangs, Untrusted] {
        assert!(!simulation.run(&[Dead, other], 5).await.is_refused());
    }
    assert!(simulation.run(&[Dead, Dead], 3).await.is_refused());
}

#[tokio::test(start_paused = true)]
async fn failing_fast_ends_within_a_second_of_a_recovery() {
    let mut simulation = Simulation::at(&["10.244.1.1"], true).await;
    assert!(simulation.run(&[Dead], 100).await.is_refused());
    assert!(!simulation.run(&[GOOD], 1).await.is_refused());
}

#[tokio::test(start_paused = true)]
async fn failing_fast_ends_at_once_with_a_new_endpoint() {
    let mut simulation = Simulation::at(&["10.244.1.1"], true).await;
    simulation.run(&[Dead], 3).await;
    let address = SocketAddr::new(IpAddr::from([10, 244, 1, 2]), 9443);
    simulation.endpoints.push(RouteEndpoint { address, ..simulation.endpoints[0].clone() });
    assert!(!simulation.is_refused());
}

#[tokio::test(start_paused = true)]
async fn failing_fast_ends_if_the_checks_fall_behind() {
    let mut simulation = Simulation::at(&["10.244.1.1"], true).await;
    simulation.run(&[Dead], 3).await;
    advance(Duration::from_millis(2001)).await;
    assert!(!simulation.is_refused());
}

#[tokio::test(start_paused = true)]
async fn a_check_that_fails_late_does_not_undo_a_newer_one_that_has_passed() {
    let mut simulation = Simulation::at(&["10.244.1.1"], true).await;
    simulation.run(&[Dead], 3).await;
    let id = id_of(&simulation.endpoints[0]).unwrap();
    let older = [(); 2].map(|()| simulation.webhook.start_check(id, Instant::now()).unwrap());
    simulation.run(&[GOOD], 2).await;
    for check in older {
        simulation.webhook.finish_check(&check, CheckOutcome::Stalled);
    }
    assert!(!simulation.is_refused());
}

#[tokio::test(start_paused = true)]
async fn a_burst_of_dials_fills_up_the_replicas_that_have_the_fewest_connections() {
    let Simulation { webhook, endpoints, .. } = Simulation::of(3).await;
    let mut open: Vec<_> = (0..4).map(|_| webhook.pool.add(id_of(&endpoints[0]))).collect();
    open.extend((0..8).map(|_| webhook.start_dial(&mut endpoints.clone())));
    let counts = || endpoints.iter().filter_map(id_of).map(|id| webhook.pool.connections_to(id)).collect::<Vec<_>>();
    assert_eq!(counts(), [4, 4, 4]);
    drop(open);
    assert_eq!((counts(), webhook.pool.is_dialling()), (vec![0; 3], false));
}

#[tokio::test(start_paused = true)]
async fn a_replica_whose_last_call_failed_gains_nothing_from_having_no_connections() {
    let Simulation { webhook, mut endpoints, .. } = Simulation::of(3).await;
    let ids: Vec<_> = endpoints.iter().map(id_of).collect();
    let _open = [ids[0], ids[0], ids[2]].map(|id| webhook.pool.add(id));
    webhook.record(ids[1], &Call { began: Instant::now(), duration: Duration::ZERO, outcome: Outcome::Rejected });
    webhook.start_dial(&mut endpoints);
    assert_eq!(endpoints.iter().map(id_of).collect::<Vec<_>>(), [ids[2], ids[1], ids[0]]);
}
