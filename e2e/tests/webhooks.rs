//! The main job: each kind of call that an API server makes fails without Hookway, and works with it.

use hookway_e2e::{ApiServer, ApiServerOptions, Inbound, Lab, eventually, holds, objects, test};
use serde_json::json;

use crate::status_truth::wait_for_route;
use crate::support::{
    CREATE, assert_has, cluster_with_webhook, flags, hosts, mutating, options, refusal_events, start_webhook,
    wait_for_failure, wait_for_mutation,
};

const CREATE_SECRET: &str = "-n demo create secret generic forbidden --dry-run=server";
const CONVERT: &str = "get --request-timeout=3s --raw /apis/lab.test/v2/widgets/one";
const AGGREGATED: &str = "get --raw /apis/metrics.lab.test/v1/readings/now";
const AVAILABILITY: &str = "get apiservice v1.metrics.lab.test -o jsonpath={.status.conditions[0].reason}";

#[test]
fn capture_cures_a_default_route_that_drops() {
    test(|lab| every_call_is_cured(lab, Inbound::Capture, true, "context deadline exceeded"));
}

#[test]
fn capture_cures_a_host_with_no_default_route() {
    test(|lab| every_call_is_cured(lab, Inbound::Capture, false, "network is unreachable"));
}

#[test]
fn the_egress_socket_cures_a_default_route_that_drops() {
    test(|lab| every_call_is_cured(lab, Inbound::EgressSocket, true, "egress.sock"));
}

#[test]
fn the_egress_socket_cures_a_host_with_no_default_route() {
    test(|lab| every_call_is_cured(lab, Inbound::EgressSocket, false, "egress.sock"));
}

#[test]
fn under_aggregator_routing_calls_pass_through_capture() {
    test(|lab| calls_pass_through(lab, Inbound::Capture));
}

#[test]
fn under_aggregator_routing_calls_pass_through_the_egress_socket() {
    test(|lab| calls_pass_through(lab, Inbound::EgressSocket));
}

#[test]
fn a_webhook_by_url_needs_both_the_name_and_capture() {
    test(|lab| {
        let (api, _worker) = cluster_with_webhook(lab, ApiServerOptions::default());
        let by_url = json!({"url": "https://hook.demo.svc/mutate", "caBundle": lab.pki.bundle()});
        api.kubectl.apply(&objects::admission_webhook("Mutating", "configmaps", &by_url));
        wait_for_failure(&api, CREATE, "lookup hook.demo.svc");

        api.host.use_nameserver("127.0.0.153");
        let mut names_only = lab.hookway(&api.host, "--role dns").ready();
        assert_has(&api.host.sh("getent hosts hook.demo.svc"), "10.96.0.50");
        wait_for_failure(&api, CREATE, "context deadline exceeded");
        names_only.stop();

        let _hookway = lab.hookway(&api.host, "--capture webhooks").ready();
        assert_eq!(api.kubectl.must(CREATE), "hook");
    });
}

#[test]
fn an_ipv6_webhook_is_cured_with_no_default_route() {
    test(|lab| {
        let (host, worker) = hosts(lab);
        host.remove_default_routes();
        let api = lab.api_server(&host, ApiServerOptions::default());
        start_webhook(lab, &worker, "hook", "[fd00:244:1::7]:9443");
        api.kubectl.apply(&objects::service_with_pod("hook", "fd00:96::50", "fd00:244:1::7"));
        api.kubectl.apply(&mutating(lab, "hook"));
        wait_for_failure(&api, CREATE, "[fd00:96::50]:443: connect: network is unreachable");

        let _hookway = lab.hookway(&host, "--capture webhooks").ready();
        assert_eq!(api.kubectl.must(CREATE), "hook");
    });
}

#[test]
fn kubectl_shows_why_the_egress_socket_refused() {
    test(|lab| {
        let (api, _worker) = cluster_with_webhook(lab, options(Inbound::EgressSocket, false));
        let _hookway = lab.hookway(&api.host, "").ready();
        let unready = ["10.244.1.7", "10.244.1.8"].map(|ip| objects::endpoint_with(ip, json!({"ready": false})));
        for (endpoints, expected) in [
            (&unready[..], "503 hookway: demo/hook:443 has no ready endpoint (2 not ready)"),
            (&[], "503 hookway: demo/hook:443 has no endpoints"),
            (
                &[objects::endpoint("10.244.1.9")],
                "502 hookway: demo/hook:443 is unreachable (10.244.1.9:9443: connection refused)",
            ),
        ] {
            api.kubectl.apply(&(objects::slice("hook", endpoints) + &mutating(lab, "hook")));
            wait_for_failure(&api, CREATE, expected);
        }
    });
}

#[test]
fn an_external_name_is_reached_only_where_it_is_safe() {
    test(|lab| {
        let (api, worker) = cluster_with_webhook(lab, options(Inbound::EgressSocket, false));
        let _hookway = lab.hookway(&api.host, "").ready();
        api.kubectl.apply(&(objects::external_name("away", "localhost") + &mutating(lab, "away")));
        wait_for_failure(
            &api,
            CREATE,
            "403 hookway: demo/away:443 is not allowed: 127.0.0.1:443 is a loopback address",
        );

        start_webhook(lab, &worker, "away", "10.0.0.21:443");
        api.host.sh(&format!("echo 10.0.0.21 hooks.lab.test >> {}/hosts", api.host.dir()));
        api.kubectl.apply(&objects::external_name("away", "hooks.lab.test"));
        assert_eq!(eventually("the call", || api.kubectl.run(CREATE)), "away");
    });
}

#[test]
fn a_captured_refusal_reaches_the_log_the_status_and_an_event() {
    test(|lab| {
        let (api, _worker) = cluster_with_webhook(lab, ApiServerOptions::default());
        api.kubectl.apply(&(objects::slice("hook", &[]) + &mutating(lab, "hook")));
        let hookway = lab.hookway(&api.host, "--capture webhooks").ready();
        for _ in 0..3 {
            wait_for_failure(&api, CREATE, "connection reset");
        }
        let reason = "demo/hook:443 has no endpoints";
        assert_has(&hookway.log(), reason);
        assert_eq!(hookway.status()["proxy"]["refusals"][0]["reason"], reason);
        eventually("the Event", || {
            holds(api.kubectl.must("-n demo describe service hook"), |text| text.contains(reason))
        });
        let events = refusal_events(&api.kubectl);
        assert!(events.len() == 1 && events[0]["series"].is_null(), "one Event a minute: {events:?}");
    });
}

#[test]
fn a_webhook_that_refuses_every_write_does_not_stop_the_start() {
    test(|lab| {
        let (api, _worker) = cluster_with_webhook(lab, ApiServerOptions::default());
        api.kubectl.apply(&objects::webhook_on_everything("*", &objects::by_service(&lab.pki, "hook", "/validate")));
        wait_for_failure(&api, "-n hookway-system create secret generic x --dry-run=server", "failed calling webhook");

        let _hookway = lab.hookway(&api.host, "--capture webhooks").ready();
        api.kubectl.must("-n hookway-system get secret hookway-ca");
    });
}

fn every_call_is_cured(lab: &Lab, inbound: Inbound, default_route: bool, symptom: &str) {
    let (api, _worker) = cluster_with_webhook(lab, options(inbound, false));
    if !default_route {
        api.host.remove_default_routes();
    }
    register_every_call(lab, &api);
    wait_for_failure(&api, CREATE, symptom);
    wait_for_failure(&api, CREATE_SECRET, symptom);
    assert!(api.kubectl.run(CONVERT).is_err());
    wait_for_availability(&api, "FailedDiscoveryCheck");
    assert!(api.kubectl.run(AGGREGATED).is_err());

    let hookway = lab.hookway(&api.host, flags(inbound)).ready();
    assert_eq!(api.kubectl.must(CREATE), "hook");
    assert_has(&api.kubectl.run(CREATE_SECRET).unwrap_err(), "hook says no");
    wait_for_every_call(&api);
    assert!(hookway.connections(inbound) >= 4.0);
    wait_for_route(&hookway, "demo/hook", if inbound == Inbound::Capture { "capture" } else { "egress" });
}

/// This host reaches the endpoint by itself, so only Hookway's count shows which way each call went.
fn calls_pass_through(lab: &Lab, inbound: Inbound) {
    let (api, worker) = cluster_with_webhook(lab, options(inbound, true));
    let hookway = lab.hookway(&api.host, &format!("{} --webhook-check-interval off", flags(inbound))).ready();
    if inbound == Inbound::Capture {
        api.kubectl.must("-n demo annotate service hook hookway.dev/capture=true");
        eventually("the rules", || holds(hookway.metric("hookway_capture_targets", &[]), |count| *count == 2.0));
    }
    worker.sh("nft 'table inet count { chain in { type filter hook input priority 0; \
               tcp dport 9443 tcp flags syn counter; }; }'");
    register_every_call(lab, &api);
    wait_for_every_call(&api);

    eventually("every connection to the pod to be one of Hookway's", || {
        let counted = (worker.sh("nft list table inet count"), hookway.connections(inbound));
        holds(counted, |(arrived, passed_on)| *passed_on >= 4.0 && arrived.contains(&format!("packets {passed_on} ")))
    });
}

fn register_every_call(lab: &Lab, api: &ApiServer) {
    api.kubectl.apply(&objects::converted_crd(&objects::by_service(&lab.pki, "hook", "/convert")));
    let widget = "{apiVersion: lab.test/v1, kind: Widget, metadata: {name: one}}";
    eventually("the CRD to be served", || api.kubectl.run_on("create", &format!("---\n{widget}")));
    let validating =
        objects::admission_webhook("Validating", "secrets", &objects::by_service(&lab.pki, "hook", "/validate"));
    api.kubectl.apply(&(validating + &mutating(lab, "hook") + &objects::api_service(&lab.pki, "hook")));
}

fn wait_for_every_call(api: &ApiServer) {
    wait_for_mutation(api, "hook");
    wait_for_failure(api, CREATE_SECRET, "hook says no");
    assert_has(&eventually("the conversion", || api.kubectl.run(CONVERT)), r#""convertedBy":"hook""#);
    wait_for_availability(api, "Passed");
    assert_has(&eventually("the aggregated API", || api.kubectl.run(AGGREGATED)), r#""servedBy":"hook""#);
}

fn wait_for_availability(api: &ApiServer, reason: &str) {
    eventually(reason, || holds(api.kubectl.run(AVAILABILITY), |found| found.as_deref() == Ok(reason))).unwrap();
}
