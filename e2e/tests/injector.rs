//! The injector, its CA and its registration.

use std::io::{Read, Write};

use hookway_e2e::{
    ApiServer, ApiServerOptions, Hookway, Lab, Pki, eventually, holds, objects, repository_file, test, within,
};
use nix::sys::signal::Signal;
use rustls::{ClientConnection, StreamOwned};
use serde_json::Value;

use crate::support::{assert_has, containers, two_api_servers};

const REGISTRATION: &str = "mutatingwebhookconfiguration hookway-injector";

#[test]
fn a_pod_is_stored_with_its_sidecar() {
    test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        assert_eq!(containers(&api.kubectl, Some("logger")).unwrap(), "app");

        // As an administrator, and in a namespace that does not exist yet.
        lab.write("sidecars/logger.yaml", std::fs::read(repository_file("deploy/sidecars/logger.yaml")).unwrap());
        let flags =
            format!("--kubeconfig {} --sidecar-dir {} --namespace fresh", api.kubectl.kubeconfig, lab.path("sidecars"));
        let hookway = Hookway::start(&api.host, &flags).ready();
        wait_for_injection(&api, "logger", "app logger");
        api.kubectl.run_on("create", &objects::pod("web", Some("logger"))).unwrap();
        let stored = api.kubectl.get("-n demo pod web").unwrap();
        assert_eq!(stored["spec"]["containers"][1]["image"], "busybox:1.37");
        assert_eq!(stored["spec"]["volumes"][1]["name"], "app-logs");
        api.kubectl.must("-n fresh get secret hookway-ca");

        assert_has(
            &containers(&api.kubectl, Some("tracer")).unwrap_err(),
            "not a sidecar definition; there are: logger",
        );
        lab.write(
            "sidecars/tracer.yaml",
            "name: tracer\nserviceAccountName: tracer\ncontainers: [{name: tracer, image: t}]",
        );
        api.kubectl.must("-n demo create serviceaccount tracer");
        wait_for_injection(&api, "logger,tracer", "app logger tracer");

        wait_for_policy(&api, "Fail");
        drop(hookway);
        let refusal =
            eventually("a refusal", || containers(&api.kubectl, Some("logger")).err().ok_or("it was admitted"));
        assert_has(&refusal, "failed calling webhook");
        assert_eq!(containers(&api.kubectl, None).unwrap(), "app", "a pod that asks for nothing is never blocked");
    });
}

#[test]
fn two_hosts_that_start_together_share_one_ca_and_one_registration() {
    test(|lab| {
        let apis = two_api_servers(lab);
        let hookways = apis.each_ref().map(|api| injector(lab, api, "")).map(Hookway::ready);
        let [first, second] = hookways.each_ref().map(|hookway| hookway.status()["certificates"]["ca"].clone());
        assert!(first.is_string() && first == second);
        for api in &apis {
            wait_for_injection(api, "logger", "app logger");
        }
        wait_for_policy(&apis[0], "Fail");

        let kubectl = &apis[0].kubectl;
        let webhooks = kubectl.get(REGISTRATION).unwrap()["webhooks"].clone();
        let remove =
            |path| format!(r#"patch {REGISTRATION} --type json -p [{{"op":"remove","path":"/webhooks/{path}"}}]"#);
        for damage in [
            remove("0/clientConfig/caBundle"),
            remove("0/matchConditions"),
            remove("1"),
            format!("delete {REGISTRATION}"),
        ] {
            kubectl.must(&damage);
            within(5, "the repair", || {
                holds(kubectl.get(REGISTRATION)?, |found| found["webhooks"] == webhooks)
                    .map_err(|found| found.to_string())
            });
        }

        let secret = || kubectl.get("-n hookway-system secret hookway-ca").map(|secret| secret["data"].clone());
        let before = secret().unwrap();
        kubectl.must("-n hookway-system delete secret hookway-ca");
        assert!(eventually("the Secret", secret) == before, "the CA that the hosts use is put back");
        assert_eq!(
            kubectl.get(REGISTRATION).unwrap()["metadata"]["generation"],
            1,
            "the hosts do not rewrite it in turn"
        );
    });
}

#[test]
fn it_fails_open_until_every_api_server_has_an_injector() {
    test(|lab| {
        let [first, second] = two_api_servers(lab);
        let _on_first = injector(lab, &first, "").ready();
        wait_for_injection(&first, "logger", "app logger");
        wait_for_policy(&first, "Ignore");
        assert_eq!(containers(&second.kubectl, Some("logger")).unwrap(), "app");

        eventually("the first host's Lease", || first.kubectl.run("-n hookway-system get lease injector-cp-0"));
        let mut stranger = injector(lab, &second, &format!("--ca-dir {}", lab.path("other-ca")));
        stranger.wait_until_unready("cp-0 has registered another CA");
        stranger.stop();
        wait_for_injection(&first, "logger", "app logger");

        let mut on_second = injector(lab, &second, "").ready();
        wait_for_policy(&first, "Fail");
        on_second.stop();
        assert_eq!(first.kubectl.get(REGISTRATION).unwrap()["webhooks"][0]["failurePolicy"], "Fail");
        assert_eq!(containers(&first.kubectl, Some("logger")).unwrap(), "app logger", "losing a host blocks no other");
    });
}

#[test]
fn it_registers_only_once_it_can_serve_and_never_replaces_a_damaged_ca() {
    test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        api.kubectl.must("-n hookway-system create secret generic hookway-ca --from-literal=ca.crt=precious");
        let hookway = injector(lab, &api, "");
        hookway.wait_until_unready("the CA in the Secret hookway-system/hookway-ca is unusable: ca.key is missing");
        assert!(api.kubectl.get(REGISTRATION).is_err());

        api.kubectl.must("-n hookway-system delete secret hookway-ca");
        let _hookway = hookway.ready();
        wait_for_injection(&api, "logger", "app logger");
    });
}

#[test]
fn a_review_in_flight_is_finished_on_sigterm() {
    test(|lab| {
        let host = lab.control_plane_host(0);
        let flags = format!("--role injector --manifests {} --ca-dir {}", lab.write("none.yaml", ""), lab.path("ca"));
        let mut hookway = Hookway::start(&host, &flags).ready();
        let connect = || {
            let tls =
                ClientConnection::new(Pki::client_trusting(&lab.path("ca/ca.crt")), "127.0.0.1".try_into().unwrap());
            StreamOwned::new(tls.unwrap(), host.connect("127.0.0.1:9443").unwrap())
        };
        assert_eq!(hookway_e2e::exchange(connect(), "POST /mutate", "{}").unwrap().status, 400);
        let send_head = |length: usize| {
            let mut stream = connect();
            let mut status = [0; 25];
            let head = "POST /mutate HTTP/1.1\r\nExpect: 100-continue\r\nContent-Type: application/json";
            write!(stream, "{head}\r\nContent-Length: {length}\r\n\r\n").unwrap();
            stream.read_exact(&mut status).unwrap();
            (stream, String::from_utf8_lossy(&status).into_owned())
        };
        assert_has(&send_head(9 << 20).1, "413");

        let review = r#"{"request": {"uid": "u1", "operation": "CREATE", "resource": {"resource": "pods"}}}"#;
        let (mut stream, status) = send_head(review.len());
        assert_has(&status, "100 Continue");
        hookway.signal(Signal::SIGTERM);
        eventually("the listener to close", || host.connect("127.0.0.1:9443").err().ok_or("it is open"));
        let mut reply = String::new();
        stream.write_all(review.as_bytes()).and_then(|()| stream.read_to_string(&mut reply)).unwrap();
        assert_has(&reply, r#""response":{"allowed":true,"uid":"u1"}"#);
        assert!(hookway.wait().success());
        assert_has(&hookway.log(), "connections_cut=0");
    });
}

fn injector(lab: &Lab, api: &ApiServer, flags: &str) -> Hookway {
    lab.hookway(&api.host, &format!("--role injector --sidecar-dir {} {flags}", repository_file("deploy/sidecars")))
}

#[track_caller]
fn wait_for_injection(api: &ApiServer, sidecars: &str, expected: &str) {
    eventually(expected, || holds(containers(&api.kubectl, Some(sidecars))?, |names| names == expected));
}

#[track_caller]
fn wait_for_policy(api: &ApiServer, expected: &str) {
    let policy = || -> Value { api.kubectl.get(REGISTRATION).unwrap()["webhooks"][0]["failurePolicy"].clone() };
    eventually(expected, || holds(policy(), |policy| policy == expected));
}
