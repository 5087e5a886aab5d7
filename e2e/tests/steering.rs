//! Reply times, ejection and failing fast, once each. `soak::steering` measures them beside a plain route.

use std::time::Duration;

use hookway_e2e::{Behaviour, Hookway, ReplicaFault, Writers, eventually, holds, output, test};

use crate::loaded::assert_no_failure;
use crate::monitoring::assert_promtool_accepts;
use crate::replicated::{LABEL, Replicated, replying_after, write};
use crate::support::{SERVICE, assert_has};

#[test]
fn a_gateway_times_a_webhook_and_steers_around_its_faults() {
    test(|lab| {
        let cluster = Replicated::start(lab, "");
        a_wrong_certificate_is_ejected_until_it_is_replaced(&cluster);
        a_dead_webhook_is_refused_only_while_its_service_asks_for_that(&cluster);
    });
}

fn a_wrong_certificate_is_ejected_until_it_is_replaced(cluster: &Replicated<'_>) {
    let healthy = replying_after(30);
    let bad = cluster.deploy(2, healthy).remove(0);
    let writers = Writers::start(cluster.lab, &cluster.api.host, &[write(Duration::from_millis(100))]);
    bad.set(Behaviour { fault: Some(ReplicaFault::WrongCertificate), ..healthy });
    let events = eventually("the ejection", || holds(cluster.events("EndpointEjected"), |events| !events.is_empty()));
    assert_has(&events[0], &format!("the pod {} at {}:9443 is ejected", bad.name(), bad.ip));
    assert_has(&events[0], "its certificate is not from a CA in the caBundle");
    writers.take();
    writers.wait_for(15);
    assert_no_failure(&writers);

    let text = output(&mut Hookway::command(&cluster.api.host, "status")).unwrap();
    for expected in ["A POD IS EJECTED", " calls/s; median ", "slowest pod: hook-10-244-1-"] {
        assert_has(&text, expected);
    }
    assert_eq!(cluster.gateway.metric("hookway_webhook_ejected_endpoints", &[LABEL]), 1.0);

    drop(writers);
    // The doctor's own reviews pass the gateway too, so the counts are compared first.
    the_counts_are_the_api_servers(cluster);
    let kubeconfig = &cluster.api.kubectl.kubeconfig;
    let report = output(&mut Hookway::command(&cluster.api.host, &format!("doctor -o json --kubeconfig {kubeconfig}")));
    assert_has(&report.unwrap(), "this host's gateway has ejected that pod");

    let _writers = Writers::start(cluster.lab, &cluster.api.host, &[write(Duration::from_millis(100))]);
    let before = bad.calls();
    bad.set(healthy);
    eventually("calls to the repaired pod", || holds(bad.calls(), |calls| *calls > before));
    eventually("its Event", || holds(cluster.events("EndpointRestored"), |events| events.len() == 1));
}

fn the_counts_are_the_api_servers(cluster: &Replicated<'_>) {
    let theirs = cluster.api_server_histogram();
    let answered = theirs("count", &["rejected=\"false\""]);
    let ours = |name: &str, label| cluster.gateway.metric(&format!("hookway_webhook_{name}"), &[LABEL, label]);
    eventually("the last reply", || holds(ours("calls_total", "\"answered\""), |count| *count == answered));
    assert_eq!(ours("reply_duration_seconds_bucket", "le=\"0.025\""), 0.0);
    let total = ours("reply_duration_seconds_sum", "");
    assert!((0.03 * answered..theirs("sum", &["rejected=\"false\""])).contains(&total), "{total} s for {answered}");
    assert!(ours("calls_total", "\"abandoned\"") > 0.0);
    assert_promtool_accepts(cluster.lab, &cluster.gateway);
}

fn a_dead_webhook_is_refused_only_while_its_service_asks_for_that(cluster: &Replicated<'_>) {
    let dial = || cluster.gateway.dial(hookway_e2e::Inbound::EgressSocket, SERVICE).map(drop);
    let fails_fast = |result: &Result<(), String>| result.as_ref().is_err_and(|error| error.contains("fail-fast"));
    cluster.worker.sh("nft 'table ip dead { chain in { type filter hook input priority 0; \
                       tcp dport 9443 reject with tcp reset; }; }'");
    cluster.api.kubectl.must("-n demo annotate service hook hookway.dev/fail-fast=true");
    eventually("the refusal", || holds(dial(), fails_fast)).unwrap_err();
    assert_eq!(cluster.status()["failingFast"], true);

    cluster.api.kubectl.must("-n demo annotate service hook hookway.dev/fail-fast-");
    eventually("a real dial", || holds(dial(), |result| !fails_fast(result))).unwrap_err();
}
