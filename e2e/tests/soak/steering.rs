//! Bad replicas and a dead webhook, for an API server behind Hookway and for one with a plain route at the same time.
//! Each case prints its row of the table in docs/reference/performance.md. The sleeps are how long the cases last.

use std::thread::sleep;
use std::time::{Duration, Instant};

use hookway_e2e::{
    Behaviour, Replica, ReplicaFault, Write, WriteRecord, Writers, eventually, full_test, holds, test, within,
};

use crate::replicated::{LABEL, Replicated, replying_after, write};

#[test]
#[ignore = "run by `make soak`"]
fn a_replica_that_fails_its_calls_loses_under_one_percent() {
    full_test(|lab| {
        let cluster = Replicated::start(lab, "").with_plain_route();
        for (fault, reason) in [
            (ReplicaFault::Hangs, "hung"),
            (ReplicaFault::Freezes, "hung"),
            (ReplicaFault::WrongCertificate, "certificate"),
        ] {
            let bad = cluster.deploy(3, HEALTHY).remove(0);
            let writers = cluster.writers_side_by_side(&LOAD);
            let [ours, plain] =
                after_the_first_ten_seconds(&writers, || bad.set(Behaviour { fault: Some(fault), ..HEALTHY }));
            println!("{fault:?}: Hookway lost {}, the plain route {}", losses(&ours), losses(&plain));
            assert_eq!(cluster.ejected(), [(bad.name(), reason.into())]);
            assert!(failed_share(&ours) < 0.01 && (0.2..0.5).contains(&failed_share(&plain)));

            bad.set(HEALTHY);
            eventually("the repaired replica to return", || holds(cluster.ejected(), Vec::is_empty));
        }
    });
}

#[test]
#[ignore = "run by `make soak`"]
fn a_slow_replica_leaves_the_p99_within_twice_the_healthy_one() {
    full_test(|lab| {
        let cluster = Replicated::start(lab, "").with_plain_route();
        let slow = cluster.deploy(3, HEALTHY).remove(0);
        let writers = cluster.writers_side_by_side(&LOAD);
        let healthy = after_the_first_ten_seconds(&writers, || ()).map(|log| quantile(&log, 0.99));
        let logs =
            after_the_first_ten_seconds(&writers, || slow.set(Behaviour { delay: 20 * HEALTHY.delay, ..HEALTHY }));
        let [ours, plain] = logs.each_ref().map(|log| quantile(log, 0.99));
        println!(
            "p99: Hookway {:.0?} then {ours:.0?}, the plain route {:.0?} then {plain:.0?}",
            healthy[0], healthy[1]
        );
        assert_eq!(cluster.ejected(), [(slow.name(), "slow".into())]);
        assert!(ours <= 2 * healthy[0] && plain >= 20 * HEALTHY.delay);
        assert_eq!(failed_share(&logs[0]), 0.0);
    });
}

#[test]
#[ignore = "run by `make soak`"]
fn nothing_is_ejected_if_all_are_slow_alike_or_there_is_only_one() {
    full_test(|lab| {
        let cluster = Replicated::start(lab, "").with_plain_route();
        for (count, milliseconds) in [(3, 400), (3, 2000), (1, 2000)] {
            let replicas = cluster.deploy(count, HEALTHY);
            let writers = cluster.writers_side_by_side(&LOAD);
            for (behaviour, seconds) in [(HEALTHY, 3), (replying_after(milliseconds), 12), (HEALTHY, 4)] {
                replicas.iter().for_each(|replica| replica.set(behaviour));
                sleep(Duration::from_secs(seconds));
            }
            let [ours, plain] = writers.each_ref().map(|writers| writers.take().log);
            println!(
                "{count} at {milliseconds} ms: Hookway lost {}, the plain route {}",
                losses(&ours),
                losses(&plain)
            );
            assert_eq!(failed_share(&ours), 0.0);
        }
        assert!(!cluster.gateway.log().contains("is ejected"));
    });
}

#[test]
#[ignore = "run by `make soak`"]
fn with_the_flag_off_nothing_is_ejected() {
    test(|lab| {
        let cluster = Replicated::start(lab, "--ejection off");
        cluster.deploy(3, HEALTHY)[0].set(Behaviour { fault: Some(ReplicaFault::WrongCertificate), ..HEALTHY });
        let writers = Writers::start(lab, &cluster.api.host, &LOAD);
        writers.wait_for(40);
        let log = writers.take().log;
        println!("with --ejection off, Hookway lost {}", losses(&log));
        assert!((0.2..0.5).contains(&failed_share(&log)) && cluster.ejected().is_empty());
    });
}

#[test]
#[ignore = "run by `make soak`"]
fn a_dead_webhook_that_fails_fast_adds_at_most_50_ms() {
    full_test(|lab| {
        let cluster = Replicated::start(lab, "").with_plain_route();
        cluster.register("Ignore", 10);
        let replicas = cluster.deploy(2, HEALTHY);
        cluster.worker.drop_incoming("tcp dport 9443");
        let medians = |writers: &[Writers; 2]| writers.each_ref().map(|writers| quantile(&writers.take().log, 0.5));
        let [without, plain] = medians(&cluster.writers_side_by_side(&LOAD[..1]));
        println!("a write past a dead webhook: Hookway {without:.0?}, the plain route {plain:.0?}");

        let annotated = Instant::now();
        cluster.api.kubectl.must("-n demo annotate service hook hookway.dev/fail-fast=true");
        eventually("failing fast", || holds(cluster.status(), |status| status["failingFast"] == true));
        println!("it failed fast {:.1?} after the annotation", annotated.elapsed());
        let unhooked = Write { hook: "none", ..LOAD[0] };
        let writers = [LOAD[0], unhooked].map(|write| Writers::start(lab, &cluster.api.host, &[write; 2]));
        sleep(Duration::from_secs(20));
        let logs = writers.each_ref().map(|writers| writers.take().log);
        for share in [0.5, 0.99] {
            let [with, floor] = logs.each_ref().map(|log| quantile(log, share));
            println!("quantile {share}: {with:.1?} with fail-fast, {floor:.1?} with no webhook");
            assert!(with <= floor + Duration::from_millis(50));
        }
        assert_eq!(failed_share(&logs[0]), 0.0);

        let calls = || replicas.iter().map(Replica::calls).sum::<usize>();
        let before = calls();
        cluster.worker.stop_dropping();
        let revived = Instant::now();
        within(2, "a call to the webhook", || holds(calls(), |calls| *calls > before));
        println!("calls reached it {:.1?} after its return", revived.elapsed());
    });
}

#[test]
#[ignore = "run by `make soak`"]
fn the_histogram_agrees_with_the_api_servers() {
    test(|lab| {
        let cluster = Replicated::start(lab, "");
        cluster.register("Fail", 1);
        let identity = lab.pki.issue("hook", None, &["hook.demo.svc"]);
        let with_openssl =
            |tickets| Replica::start_with_openssl(&cluster.worker, &cluster.new_pod_ip(), &identity, tickets, HEALTHY);
        for (name, replica, keeps_alive) in [
            ("new connections", cluster.start_replica(HEALTHY), false),
            ("new connections, OpenSSL, 2 tickets", with_openssl(2), false),
            ("new connections, OpenSSL, 1 ticket", with_openssl(1), false),
            ("a pooled connection", cluster.start_replica(HEALTHY), true),
        ] {
            cluster.switch_to(std::slice::from_ref(&replica));
            let before = histograms(&cluster);
            let writers = Writers::start(lab, &cluster.api.host, &[write(Duration::from_millis(10))]);
            for (milliseconds, fault, calls) in
                [(30, None, 60), (150, None, 20), (0, Some(ReplicaFault::Hangs), 3), (600, None, 5)]
            {
                replica.set(Behaviour { keeps_alive, fault, ..replying_after(milliseconds) });
                writers.wait_for(calls);
            }
            drop(writers);
            let after = histograms(&cluster);
            let [ours, theirs] = [0, 1].map(|side| after[side].since(&before[side]));
            println!("{name}:\n  Hookway    {ours:.4?}\n  API server {theirs:.4?}");

            assert_eq!((ours.answered, ours.abandoned), (theirs.answered, theirs.abandoned));
            // The API server's times also hold the dial, the handshake and its own work, so a few are a bucket higher.
            for (ours, theirs) in ours.buckets.iter().zip(theirs.buckets) {
                assert!((0.0..=10.0).contains(&(ours - theirs)));
            }
            assert!((0.8..=1.0).contains(&(ours.seconds / theirs.seconds)));
        }
    });
}

/// What one histogram of the webhook's calls holds.
#[derive(Debug)]
struct Histogram {
    answered: f64,
    abandoned: f64,
    seconds: f64,
    /// The counts up to each of [`BOUNDS`].
    buckets: [f64; BOUNDS.len()],
}

impl Histogram {
    fn since(&self, earlier: &Self) -> Self {
        Self {
            answered: self.answered - earlier.answered,
            abandoned: self.abandoned - earlier.abandoned,
            seconds: self.seconds - earlier.seconds,
            buckets: std::array::from_fn(|index| self.buckets[index] - earlier.buckets[index]),
        }
    }
}

/// Reads Hookway's histogram and the API server's, once Hookway has seen the end of the last reply.
fn histograms(cluster: &Replicated<'_>) -> [Histogram; 2] {
    sleep(Duration::from_millis(1500));
    let bucket = |bound| format!("le=\"{bound}\"");
    let ours = |name: &str, label: &str| cluster.gateway.metric(&format!("hookway_webhook_{name}"), &[LABEL, label]);
    let theirs = cluster.api_server_histogram();
    let allowed = "rejected=\"false\"";
    [
        Histogram {
            answered: ours("calls_total", "\"answered\""),
            abandoned: ours("calls_total", "\"abandoned\""),
            seconds: ours("reply_duration_seconds_sum", ""),
            buckets: BOUNDS.map(|bound| ours("reply_duration_seconds_bucket", &bucket(bound))),
        },
        Histogram {
            answered: theirs("count", &[allowed]),
            abandoned: theirs("count", &["rejected=\"true\""]),
            seconds: theirs("sum", &[allowed]),
            buckets: BOUNDS.map(|bound| theirs("bucket", &[allowed, &bucket(bound)])),
        },
    ]
}

/// Causes `event`, and returns each side's writes that began from 10 to 50 s after it. That includes a first trial.
fn after_the_first_ten_seconds(writers: &[Writers; 2], event: impl FnOnce()) -> [Vec<WriteRecord>; 2] {
    writers.iter().for_each(|writers| writers.wait_for(5));
    event();
    let began = Instant::now();
    let period = began + Duration::from_secs(10)..began + Duration::from_secs(50);
    sleep(period.end - began);
    writers
        .each_ref()
        .map(|writers| writers.take().log.into_iter().filter(|write| period.contains(&write.began)).collect())
}

fn failed_share(log: &[WriteRecord]) -> f64 {
    log.iter().filter(|write| !write.is_ok).count() as f64 / log.len() as f64
}

fn losses(log: &[WriteRecord]) -> String {
    let failed = log.iter().filter(|write| !write.is_ok).count();
    format!("{failed} of {} ({:.2}%)", log.len(), 100.0 * failed_share(log))
}

fn quantile(log: &[WriteRecord], share: f64) -> Duration {
    let mut times: Vec<_> = log.iter().map(|write| write.duration).collect();
    times.sort();
    times[((times.len() - 1) as f64 * share).round() as usize]
}

const HEALTHY: Behaviour = replying_after(20);
const LOAD: [Write; 8] = [write(Duration::from_millis(300)); 8];
/// The bounds of the API server's buckets, up to the webhook's timeout.
const BOUNDS: [f64; 5] = [0.005, 0.025, 0.1, 0.5, 1.0];
