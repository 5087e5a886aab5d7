//! Moving pooled connections under load, with small and large reviews in one pool. The results are in
//! docs/reference/performance.md. The sleeps are how long the pods take.

use std::thread::sleep;
use std::time::{Duration, Instant};

use hookway_e2e::objects::{service, slice};
use hookway_e2e::{Behaviour, Replica, Write, WriteResults, Writers, eventually, full_test, holds, setting, test};
use serde_json::{Value, json};

use crate::loaded::{configuration, webhook};
use crate::replicated::{Replicated, keeping_alive};

#[test]
#[ignore = "run by `make soak`"]
fn a_rolling_update_whose_pods_exit_after_a_second_fails_no_call() {
    full_test(|lab| {
        let cluster = Replicated::start(lab, "").with_plain_route();
        let results = [3, 1].map(|replicas| roll_out(&cluster, replicas, Replica::exit));
        for [ours, plain] in results {
            assert!(ours.failures.is_empty() && !plain.failures.is_empty(), "{ours:?}");
        }
    });
}

/// Here a plain route loses little or nothing, so this shows what the moves themselves cost.
#[test]
#[ignore = "run by `make soak`"]
fn a_rolling_update_whose_pods_finish_their_calls_fails_no_more_than_on_a_plain_route() {
    full_test(|lab| {
        let cluster = Replicated::start(lab, "").with_plain_route();
        let [ours, plain] = roll_out(&cluster, 3, Replica::shut_down);
        assert!(ours.failures.len() <= plain.failures.len(), "{ours:?}");
    });
}

#[test]
#[ignore = "run by `make soak`"]
fn a_scale_up_gets_the_calls_of_pooled_connections_only_with_spreading() {
    full_test(|lab| {
        let cluster = Replicated::start(lab, "--spread-connections").with_plain_route();
        let mut replicas = cluster.deploy(1, ROLLED);
        let load = [Write { hook: "hook", bytes: 0, pause: Duration::ZERO }; 10];
        // Both pools are filled before the scale-up. Each side then runs alone, so that the pods' counts are its own.
        cluster.writers_side_by_side(&load).iter().for_each(|writers| writers.wait_for(20));
        replicas.extend((0..4).map(|_| cluster.start_replica(ROLLED)));
        cluster.select(&replicas.iter().map(Replica::endpoint).collect::<Vec<_>>());
        let shares = cluster.api_servers().map(|api| {
            let writers = Writers::start(lab, &api.host, &load);
            sleep(Duration::from_secs(5));
            let before: Vec<_> = replicas.iter().map(Replica::calls).collect();
            writers.wait_for(50);
            let calls: Vec<_> = replicas.iter().zip(before).map(|(replica, before)| replica.calls() - before).collect();
            println!("calls to each pod after a scale-up, from {}: {calls:?}", api.host.ip);
            calls[0] as f64 / calls.iter().sum::<usize>() as f64
        });
        let shares: Vec<_> = shares.collect();
        assert!(shares[0] < 0.35 && shares[1] > 0.75, "the first pod's shares: {shares:?}");
    });
}

/// Scales several Services from one pod to five again and again. Spreading may be on by default only if this loses none.
#[test]
#[ignore = "run by `make soak`"]
fn ten_thousand_moves_fail_few_calls() {
    test(|lab| {
        let cluster = Replicated::start(lab, "--spread-connections");
        let replicas =
            [(); 5].map(|()| Replica::start(&cluster.worker, &cluster.new_pod_ip(), &lab.pki, "*.demo.svc", SPREAD));
        let select = |ready: usize| {
            let mut endpoints: Vec<Value> = replicas.iter().map(Replica::endpoint).collect();
            endpoints[ready..].iter_mut().for_each(|endpoint| endpoint["conditions"] = json!({"ready": false}));
            cluster.api.kubectl.apply(&SERVICES.map(|name| slice(name, &endpoints)).concat());
        };
        let services = SERVICES.iter().zip(60..).map(|(name, host)| service(name, &[&format!("10.96.0.{host}")]));
        let webhooks = SERVICES.map(|name| webhook(lab, name, name, "/validate"));
        cluster.api.kubectl.apply(&(services.collect::<String>() + &configuration("spread", webhooks.into())));
        select(1);
        let load = SERVICES.map(|hook| [0, LARGE].map(|bytes| [Write { hook, bytes, pause: Duration::ZERO }; 16]));
        let writers = Writers::start(lab, &cluster.api.host, load.as_flattened().as_flattened());
        eventually("every call to work", || holds(writers.take(), |results| results.failures.is_empty()));

        // The lab's time limit grows with the length of the soak, and 10,000 moves take about six minutes.
        let began = Instant::now();
        let time = Duration::from_secs(setting("LAB_SOAK_SECONDS").unwrap_or(0) + 200);
        while cluster.moves("spread") < setting("LAB_MOVES").unwrap_or(10_000) && began.elapsed() < time {
            let before = cluster.moves("spread");
            replicas.iter().for_each(|replica| replica.set(SPREAD));
            select(replicas.len());
            eventually("the moves", || holds(cluster.moves("spread"), |moves| *moves > before + 20 * SERVICES.len()));
            // The connections return to the first pod without a move, because the others ask their client to close.
            select(1);
            replicas[1..].iter().for_each(|replica| replica.set(Behaviour { keeps_alive: false, ..SPREAD }));
            writers.wait_for(2);
        }
        let (WriteResults { writes, failures, .. }, moves) = (writers.take(), cluster.moves("spread"));
        println!(
            "{moves} moves in {:.0?}, during {writes} writes, of which these failed: {failures:#?}",
            began.elapsed()
        );
        assert!(failures.len() * 200 < moves);
    });
}

/// Replaces one of so many `replicas` after another. Each is stopped a second after it has turned terminating.
fn roll_out(cluster: &Replicated<'_>, replicas: usize, stop: fn(&Replica)) -> [WriteResults; 2] {
    let mut pods = cluster.deploy(replicas, ROLLED);
    let load = [0, LARGE].map(|bytes| [Write { hook: "hook", bytes, pause: Duration::from_millis(100) }; 4]);
    let writers = cluster.writers_side_by_side(load.as_flattened());
    writers.iter().for_each(|writers| drop(writers.take()));
    let before = cluster.moves("terminating");
    for _ in 0..REPLACED_PODS {
        let old = pods.remove(0);
        pods.push(cluster.start_replica(ROLLED));
        cluster.select(&pods.iter().map(Replica::endpoint).chain([old.terminating()]).collect::<Vec<_>>());
        sleep(Duration::from_secs(1));
        stop(&old);
        // kube-proxy waits a second between two syncs, and must not be behind when the next pod goes.
        sleep(Duration::from_millis(500));
    }
    let [ours, plain] = writers.each_ref().map(Writers::take);
    println!(
        "{REPLACED_PODS} pods replaced, {replicas} at a time in service: Hookway made {} moves and lost {} of {} calls, \
         the plain route lost {} of {}",
        cluster.moves("terminating") - before,
        ours.failures.len(),
        ours.writes,
        plain.failures.len(),
        plain.writes
    );
    // On the plain route, the pooled connections would stay on these pods and never reach the next ones.
    drop(writers);
    pods.iter().for_each(stop);
    [ours, plain]
}

const REPLACED_PODS: usize = 30;
const ROLLED: Behaviour = keeping_alive(50);
const SPREAD: Behaviour = keeping_alive(400);
const SERVICES: [&str; 4] = ["a", "b", "c", "d"];
/// The size of a ConfigMap whose review overflows the write buffer of Go's client.
const LARGE: usize = 8000;
