//! `up` compared with the API server's own calls, and `hookway status --cluster`.

use hookway_e2e::{ApiServer, ApiServerOptions, Hookway, Pki, Webhook, eventually, holds, objects, output, test};
use serde_json::{Value, json};

use crate::status::{status, wait_for_status};
use crate::support::{CREATE, assert_has, closed_worker, mutating, start_webhook, wait_for_failure, wait_for_mutation};

#[test]
fn up_agrees_with_the_api_servers_own_call() {
    test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        let worker = closed_worker(lab, 1);
        start_webhook(lab, &worker, "hook", "10.244.1.7:9443");
        let stranger = Pki::new("stranger");
        Webhook::start("stale", worker.listen("10.244.1.8:9443"), &stranger.issue("stale", None, &["hook.demo.svc"]));
        let hook = objects::service_with_pod("hook", "10.96.0.50", "10.244.1.7") + &mutating(lab, "hook");
        api.kubectl.run_on("create", &objects::node(&worker)).unwrap();
        api.kubectl.apply(&hook);
        let mut agent = lab.agent(&worker, &api, "--admin-listen 127.0.0.1:15021");
        // No check is due in this test but the first, so each later one must come from a change.
        let start = |flags| {
            // A webhook that is not in the stored snapshot would count as new, and wait an interval for its check.
            api.host.sh(&format!("rm -f {}/state/snapshot.json", api.host.dir()));
            lab.hookway(&api.host, &format!("--role proxy --webhook-check-interval 1h {flags}")).ready()
        };

        let mut gateway = start("");
        gateway.wait_for_agents(&["node-1"]);
        wait_until_down(&gateway, "not-delivered");
        wait_for_failure(&api, CREATE, "failed calling webhook");
        assert_has(&status(&api.host, "").unwrap(), "do not come to this gateway (capture is off)");
        gateway.stop();

        // As kube-proxy would, this makes the ClusterIP work without Hookway.
        api.host.sh("ip address add 10.96.0.51/32 dev lo");
        Webhook::start("plain", api.host.listen("10.96.0.51:8443"), &lab.pki.issue("plain", None, &["plain.demo.svc"]));
        let plain = objects::service_with_pod("plain", "10.96.0.51", "10.244.1.9").replace(":443,", ":8443,");
        api.kubectl.apply(&(plain + &mutating(lab, "plain").replace(r#""path""#, r#""port":8443,"path""#)));
        let mut gateway = start("");
        wait_for_status(&api.host, &["demo/plain:8443: up; called without Hookway"]);
        wait_for_mutation(&api, "plain");
        gateway.stop();

        api.kubectl.apply(&hook);
        let mut gateway = start("--capture webhooks");
        wait_until_up(&gateway, &api);
        // The stored snapshot has no caBundles, so this start must get them from the API server.
        gateway.stop();
        let gateway = lab.hookway(&api.host, "--role proxy --webhook-check-interval 1h --capture webhooks").ready();
        wait_until_up(&gateway, &api);
        wait_for_status(&worker, &["agent (enrolled as node-1)", "10.0.0.10:15443: connected"]);

        api.kubectl.apply(&mutating(lab, "hook").replace(&lab.pki.bundle(), &stranger.bundle()));
        wait_until_down(&gateway, "certificate-refused");
        wait_for_failure(&api, CREATE, "x509: certificate signed by unknown authority");
        api.kubectl.apply(&hook);
        wait_until_up(&gateway, &api);

        api.kubectl.apply(&objects::slice("hook", &["10.244.1.7", "10.244.1.8"].map(objects::endpoint)));
        wait_for_status(&api.host, &["demo/hook:443: DOWN", "would not trust demo/hook:443 at 10.244.1.8:9443"]);
        api.kubectl.apply(&hook);
        wait_until_up(&gateway, &api);

        agent.kill();
        wait_until_down(&gateway, "unreachable");
        wait_for_failure(&api, CREATE, "failed calling webhook");
    });
}

#[test]
fn the_cluster_is_shown_from_elsewhere_and_is_stale_while_writes_are_refused() {
    test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        let workers = [1, 2].map(|number| closed_worker(lab, number));
        api.kubectl.run_on("create", &workers.each_ref().map(objects::node).concat()).unwrap();
        let laptop = lab.bare_worker(9);
        let flags = format!("--cluster --kubeconfig {}", api.kubectl.kubeconfig);
        assert_has(&status(&laptop, &flags).unwrap(), "none has a Lease in hookway-system");

        let _gateway = lab.hookway(&api.host, "--role proxy").ready();
        let _agent = lab.agent(&workers[0], &api, "").ready();
        let version = env!("CARGO_PKG_VERSION");
        let expected = format!("agents: 1\nagents    node-2: NONE\n          node-1: version {version}");
        let text = eventually("the agents", || holds(status(&laptop, &flags)?, |text| text.ends_with(&expected)));
        assert_has(&text, &format!("current\nrotation  steady\ngateways  cp-0 at 10.0.0.10:15443: version {version};"));
        let list_version = || api.kubectl.get("-n hookway-system lease agents-of-cp-0").unwrap()["metadata"].clone();
        let first_list = list_version();

        // A gateway that never follows holds the rotation in its first phase. This one is of the first release.
        let mut old = api.kubectl.get("-n hookway-system lease gateway-cp-0").unwrap();
        let trusts = old["metadata"]["annotations"]["hookway.dev/trusts"].clone();
        old["metadata"] = json!({"name": "gateway-old", "namespace": "hookway-system",
            "labels": {"hookway.dev/role": "gateway"}, "annotations": {"hookway.dev/trusts": trusts}});
        old["spec"]["holderIdentity"] = "old".into();
        api.kubectl.apply(&objects::document(&old));
        let summary = || serde_json::from_str::<Value>(&status(&laptop, &format!("{flags} -o json")).unwrap()).unwrap();
        assert_eq!(summary()["warnings"], json!(["the agents of old are unknown: its release does not publish them"]));
        assert_eq!(list_version(), first_list, "an unchanged list is not written again");
        let rotate = format!("certs rotate --wait 0s --kubeconfig {}", api.kubectl.kubeconfig);
        output(&mut Hookway::command(&laptop, &rotate)).unwrap();
        eventually("the rotation", || holds(summary(), |summary| summary["rotation"] == "trusting-new"));

        api.kubectl.apply(&objects::webhook_on_everything("*", &objects::by_service(&lab.pki, "gone", "/validate")));
        let text = eventually("stale data", || holds(status(&laptop, &flags)?, |text| text.contains("writes are")));
        assert_has(&text, "data      STALE\n          writes are refused");
        assert_has(&text, "failed calling webhook");
    });
}

/// Waits until `gateway` says that a port of `service` is up, and that its calls arrive by `route`.
#[track_caller]
pub(crate) fn wait_for_route(gateway: &Hookway, service: &str, route: &str) {
    let is_up = |webhook: &Value| webhook["service"] == service && webhook["up"] == true && webhook["calls"] == route;
    let webhooks = || gateway.status()["proxy"]["webhooks"].clone();
    eventually(route, || holds(webhooks(), |all| all.as_array().unwrap().iter().any(is_up)));
}

#[track_caller]
fn wait_until_up(gateway: &Hookway, api: &ApiServer) {
    wait_for_status(&gateway.host, &["demo/hook:443: up; by the agent on node-1"]);
    wait_for_mutation(api, "hook");
}

#[track_caller]
fn wait_until_down(gateway: &Hookway, code: &str) {
    let webhook = || gateway.status()["proxy"]["webhooks"][0].clone();
    eventually(code, || holds(webhook(), |webhook| webhook["up"] == false && webhook["lastError"]["code"] == code));
    assert_has(&gateway.get("/metrics").unwrap().body, "hookway_webhook_up{webhook=\"demo/hook:443\"} 0");
}
