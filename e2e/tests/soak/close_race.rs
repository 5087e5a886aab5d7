//! Measures how often closing a connection between two calls still fails a call, in the worst case.

use std::time::Duration;

use hookway_e2e::objects::endpoint;
use hookway_e2e::{Inbound, Lab, Write, WriteResults, Writers, test};

use crate::loaded::{BLUE, GREEN, Loaded, Order};

#[test]
#[ignore = "run by `make soak`"]
fn switches_of_a_selector_fail_no_call_on_a_saturated_machine() {
    test(|lab| {
        let (ended, failed) = measure(lab, "evicted", |cluster| {
            for pod in [GREEN, BLUE].into_iter().cycle().take(EVENTS) {
                cluster.select(&[endpoint(pod)]);
                std::thread::sleep(Duration::from_secs(2));
            }
        });
        assert!(ended > EVENTS * 4 && failed == 0);
    });
}

#[test]
#[ignore = "run by `make soak`"]
fn restarts_fail_few_calls_on_a_saturated_machine() {
    test(|lab| {
        let (ended, failed) = measure(lab, "cut", |cluster| {
            for _ in 0..EVENTS {
                cluster.restart_gateway(Order::DuringTheDrain);
                std::thread::sleep(Duration::from_secs(1));
            }
        });
        assert!(ended > EVENTS * 4 && failed * 50 < ended);
    });
}

/// Returns how many connections the access log shows with `result` after `events`, and how many calls failed.
///
/// With so many writers and no pause, the API server gives a connection to its next request in the instant that a reply
/// has been read, and the machine has no idle core.
fn measure(lab: &Lab, result: &str, events: impl FnOnce(&mut Loaded<'_>)) -> (usize, usize) {
    let mut cluster = Loaded::start(lab, Inbound::Capture, "--access-log --drain-timeout 2s");
    drop(cluster.writers());
    let writes =
        [("quick", 0), ("quick-large", 8000)].map(|(hook, bytes)| [Write { hook, bytes, pause: Duration::ZERO }; 16]);
    let writers = Writers::start(lab, &cluster.api.host, writes.as_flattened());
    events(&mut cluster);
    let WriteResults { writes, failures, .. } = writers.take();
    let count = format!("cat {}/*-hookway-cp-0 | grep -c 'result=\"{result}\"'", lab.path("logs"));
    let ended = cluster.api.host.sh(&count).parse().unwrap();
    println!("{ended} connections were {result} during {writes} writes, of which these failed: {failures:#?}");
    (ended, failures.len())
}

const EVENTS: usize = 30;
