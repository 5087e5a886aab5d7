//! What each release stored opens whole in this tree's binary.

use std::fs;
use std::process::Command;

use hookway_e2e::Inbound::EgressSocket;
use hookway_e2e::{ApiServer, Hookway, Host, Lab, dns, eventually, holds, objects, output};
use serde_json::{Value, json};

use super::compare::{assert_nothing_lost, losses};
use super::fixtures::{Fixtures, create, export, listing};
use super::setups::{self, RELAYED, agent_flags, gateway_flags, state_dir};
use super::version::{OPENING_TIME, Version};
use crate::support::{SERVICE, closed_worker, reach, serve_name, wait_for_mutation};

/// Makes a module of tests for the fixtures of one release, with a test for each function that is listed here.
macro_rules! release {
    ($module:ident, $dir:literal) => {
        release!($module, $dir:
            a_ca_dir_serves_as_it_did,
            the_secrets_and_the_roots_are_taken_up_unchanged,
            a_rotation_that_was_trusting_the_new_ca_is_finished,
            a_rotation_that_was_signing_with_the_new_ca_is_finished,
            the_leases_describe_their_host,
            the_leases_and_the_roots_lead_an_agent_to_its_gateway,
            the_registration_is_taken_over,
            the_snapshot_gives_the_same_answers_with_no_api_server,
            the_copy_of_the_ca_serves_with_no_api_server,
            an_agent_rejoins_by_its_stored_certificate_with_no_api_server,
            an_uninstall_undoes_all_that_the_journal_holds,
            the_installed_configuration_starts_a_gateway,
            needing_1_34_a_relay_takes_over_the_relayed_objects,
            an_uninstall_restores_the_relayed_objects,
            pods_are_injected_as_they_were,
            injected_pods_are_not_injected_again,
        );
    };
    ($module:ident, $dir:literal: $($check:ident,)+) => {
        mod $module {
            $(
                #[test]
                fn $check() {
                    hookway_e2e::test(|lab| super::$check(lab, &super::Fixtures::of($dir)));
                }
            )+
        }
    };
}

release!(b101926, "b101926");

fn a_ca_dir_serves_as_it_did(lab: &Lab, fixtures: &Fixtures) {
    let dir = lab.path("ca");
    fixtures.restore_dir("ca-dir/files", &dir);
    let flags = format!("--manifests {} --ca-dir {dir} --egress-listen 127.0.0.1:8131", lab.write("empty.yaml", ""));
    let gateway = current().start(&lab.control_plane_host(0), &flags).ready();

    assert_eq!(authorities(&gateway.status()), authorities(&fixtures.json("ca-dir/status.json")));
    assert_same_files(&fixtures.path("ca-dir/files"), &dir);
}

fn the_secrets_and_the_roots_are_taken_up_unchanged(lab: &Lab, fixtures: &Fixtures) {
    let api = setups::api_server(lab);
    let secrets = fixtures.json("cluster/secrets.json");
    let roots = fixtures.json("cluster/roots.json");
    create(&api.kubectl, &secrets);
    create(&api.kubectl, &roots);
    let flags = format!("--role proxy --egress-listen 127.0.0.1:8131 {}", gateway_flags(lab, &api.host));
    let gateway = current().start(&api.host, &flags).ready();

    assert_eq!(authorities(&gateway.status()), authorities(&fixtures.json("gateway/status.json")));
    assert_nothing_lost(&secrets, &export(&api.kubectl, "-n hookway-system secrets"));
    assert_nothing_lost(&roots, &export(&api.kubectl, "-n hookway-system configmap hookway-roots"));
}

fn a_rotation_that_was_trusting_the_new_ca_is_finished(lab: &Lab, fixtures: &Fixtures) {
    finish_rotation(lab, fixtures, "trusting-new", "next");
}

fn a_rotation_that_was_signing_with_the_new_ca_is_finished(lab: &Lab, fixtures: &Fixtures) {
    finish_rotation(lab, fixtures, "signing-with-new", "ca");
}

/// Opens a CA rotation that was recorded in `phase`, and finishes it. `successor` is the key under which `hookway certs
/// status` shows the new CA in that phase.
fn finish_rotation(lab: &Lab, fixtures: &Fixtures, phase: &str, successor: &str) {
    let api = setups::api_server(lab);
    create(&api.kubectl, &fixtures.json(&format!("rotation/{phase}/secret.json")));
    let status = || current().json(&api.host, &format!("certs status --kubeconfig {}", api.kubectl.kubeconfig));
    let mut released = fixtures.json(&format!("rotation/{phase}/status.json"));
    released["hosts"] = json!([]);
    assert_nothing_lost(&released, &status());

    // A gateway would first wait for its agents to return.
    let flags = format!("--role injector {}", gateway_flags(lab, &api.host));
    let injector = current().start(&api.host, &flags).ready();
    eventually("the rotation to end", || {
        holds(injector.status(), |status| status["certificates"]["rotation"] == "steady")
    });
    assert_nothing_lost(&released[successor], &status()["ca"]);
}

fn the_leases_describe_their_host(lab: &Lab, fixtures: &Fixtures) {
    let api = setups::api_server(lab);
    create(&api.kubectl, &fixtures.json("cluster/secrets.json"));
    create(&api.kubectl, &fixtures.json("cluster/leases.json"));
    let certs = current().json(&api.host, &format!("certs status --kubeconfig {}", api.kubectl.kubeconfig));
    let up_to_date = ["gateway-cp-0", "injector-cp-0"].map(|lease| json!({"lease": lease, "upToDate": true}));
    assert_nothing_lost(&json!(up_to_date), &certs["hosts"]);

    let flags = format!("--sidecar-dir {} {}", fixtures.path("pods/sidecars"), gateway_flags(lab, &api.host));
    let neighbour = current().start(&lab.control_plane_host(1), &flags).ready();
    let fingerprint = &fixtures.json("gateway/status.json")["injector"]["fingerprint"];
    let expected = json!({
        "gateway": {"host": "cp-0", "address": "10.0.0.10:15443", "live": true},
        "injector": {"host": "cp-0", "fingerprint": fingerprint, "differs": false},
    });
    eventually("cp-0 in the status of cp-1", || {
        let status = neighbour.status();
        let seen = json!({"gateway": status["gateways"][0], "injector": status["injectors"][0]});
        holds(losses(&expected, &seen), Vec::is_empty)
    });
}

fn the_leases_and_the_roots_lead_an_agent_to_its_gateway(lab: &Lab, fixtures: &Fixtures) {
    let api = setups::api_server(lab);
    create(&api.kubectl, &fixtures.json("cluster/roots.json"));
    create(&api.kubectl, &fixtures.json("cluster/leases.json"));
    let worker = closed_worker(lab, 1);
    let gateway = gateway_outside_the_cluster(lab, fixtures, &api.host, &worker);

    let _agent = current().start(&worker, &agent_flags(lab, &api.host)).ready();
    assert_eq!(eventually("a call", || reach(&gateway, EgressSocket, SERVICE)), "pod");
}

fn the_registration_is_taken_over(lab: &Lab, fixtures: &Fixtures) {
    let api = setups::api_server(lab);
    let released = fixtures.json("cluster/registration.json");
    create(&api.kubectl, &fixtures.json("cluster/secrets.json"));
    // Only an injector that takes the registration for its own repairs it.
    let mut damaged = released.clone();
    damaged[0]["webhooks"][0]["rules"] = json!([]);
    create(&api.kubectl, &damaged);

    let _injector = current().start(&api.host, &format!("--role injector {}", gateway_flags(lab, &api.host))).ready();
    eventually("the repair", || {
        let now = export(&api.kubectl, "mutatingwebhookconfiguration hookway-injector");
        let kept = |part: &str| losses(&released[0]["webhooks"][0][part], &now[0]["webhooks"][0][part]);
        holds(["name", "rules", "clientConfig"].map(kept).concat(), Vec::is_empty)
    });
}

fn the_snapshot_gives_the_same_answers_with_no_api_server(lab: &Lab, fixtures: &Fixtures) {
    let host = lab.control_plane_host(0);
    let _worker = setups::snapshot_worker(lab, &host);
    fixtures.restore_dir("gateway/state", &state_dir(&host));
    let gateway = current().start(&host, &format!("--capture webhooks {}", gateway_flags(lab, &host)));
    eventually("the gateway", || gateway.get("/healthz"));

    let released = fixtures.json("gateway/answers.json");
    eventually("the release's answers", || {
        holds(losses(&released, &setups::snapshot_answers(&gateway)), Vec::is_empty)
    });
}

fn the_copy_of_the_ca_serves_with_no_api_server(lab: &Lab, fixtures: &Fixtures) {
    let host = lab.control_plane_host(0);
    fixtures.restore_dir("gateway/state", &state_dir(&host));
    let flags = format!("--role proxy --egress-listen 127.0.0.1:8131 {}", gateway_flags(lab, &host));
    let gateway = current().start(&host, &flags);
    eventually("the gateway", || gateway.get("/healthz"));

    let released = authorities(&fixtures.json("gateway/status.json"));
    eventually("the release's CAs", || holds(authorities(&gateway.status()), |now| *now == released));
}

fn an_agent_rejoins_by_its_stored_certificate_with_no_api_server(lab: &Lab, fixtures: &Fixtures) {
    let host = lab.control_plane_host(0);
    let worker = closed_worker(lab, 1);
    let gateway = gateway_outside_the_cluster(lab, fixtures, &host, &worker);
    fixtures.restore_dir("agent/state", &state_dir(&worker));

    let agent = current().start(&worker, &agent_flags(lab, &host)).ready();
    assert_eq!(eventually("a call", || reach(&gateway, EgressSocket, SERVICE)), "pod");
    // Had it enrolled again, its certificate would expire at another time.
    assert_nothing_lost(&fixtures.json("agent/status.json")["agent"], &agent.status()["agent"]);
}

fn an_uninstall_undoes_all_that_the_journal_holds(lab: &Lab, fixtures: &Fixtures) {
    let root = lab.path("root");
    fixtures.restore_dir("install/after", &root);
    Version::current().run(&lab.control_plane_host(0), &format!("uninstall --host-only --root {root}"));

    assert_eq!(listing(&root), fixtures.text("install/before.listing"));
    assert_same_files(&fixtures.path("install/before"), &root);
}

fn the_installed_configuration_starts_a_gateway(lab: &Lab, fixtures: &Fixtures) {
    let api = setups::api_server(lab);
    let upstream_host = lab.worker(1);
    upstream_host.sh("ip address add 10.0.0.2/24 dev eth0");
    let _upstream = dns::Upstream::start(&upstream_host, "10.0.0.2");
    // Flags replace the two paths under /etc, which the lab's hosts share with the machine.
    let flags = format!(
        "--config {} --sidecar-dir {} {}",
        fixtures.path("install/after/etc/hookway/config.yaml"),
        fixtures.path("pods/sidecars"),
        gateway_flags(lab, &api.host),
    );
    let gateway = Version::current().start(&api.host, &flags).ready();

    assert_eq!(gateway.status()["roles"], json!(["dns", "proxy", "injector"]));
    api.host.sh("nft list table inet hookway");
    assert_eq!(dns::over_udp(&api.host, "example.test.", "A"), "NoError 10.0.0.2");
}

fn needing_1_34_a_relay_takes_over_the_relayed_objects(lab: &Lab, fixtures: &Fixtures) {
    let (api, worker) = setups::managed_cluster(lab);
    let relayed = with_bundle_of(lab, &fixtures.json("relay/after.json"));
    create(&api.kubectl, &relayed);
    create_relay_slices(&api, fixtures);
    create(&api.kubectl, &fixtures.json("relay/leases.json"));

    let relay = setups::start_relay(&Version::current(), &api, &worker);
    eventually("the controller", || holds(relay.metric("hookway_relay_services", &[]), |count| *count == 1.0));
    wait_for_mutation(&api, "hook");
    assert_nothing_lost(&relayed, &export(&api.kubectl, RELAYED));
}

fn an_uninstall_restores_the_relayed_objects(lab: &Lab, fixtures: &Fixtures) {
    let api = setups::api_server(lab);
    create(&api.kubectl, &fixtures.json("relay/after.json"));
    create_relay_slices(&api, fixtures);
    create(&api.kubectl, &fixtures.json("relay/leases.json"));
    Version::current().run(&api.host, &format!("uninstall --relay --kubeconfig {}", api.kubectl.kubeconfig));

    let restored = export(&api.kubectl, RELAYED);
    assert_nothing_lost(&fixtures.json("relay/before.json"), &restored);
    assert!(!restored.to_string().contains("hookway.dev/relayed"), "{restored}");
    assert_eq!(api.kubectl.must("-n demo get endpointslices -o name"), "");
}

fn pods_are_injected_as_they_were(lab: &Lab, fixtures: &Fixtures) {
    assert_nothing_lost(&fixtures.json("pods/injected.json"), &inject(lab, fixtures, "pods/input.json"));
}

fn injected_pods_are_not_injected_again(lab: &Lab, fixtures: &Fixtures) {
    assert_eq!(inject(lab, fixtures, "pods/injected.json"), fixtures.json("pods/injected.json"));
}

/// This tree's binary, on the day of the recording.
fn current() -> Version {
    Version::current().at(OPENING_TIME)
}

/// What a `/status` says of the cluster's CA and of the egress listener's.
fn authorities(status: &Value) -> Value {
    let describe = |part: &Value| json!([part["ca"], part["caExpires"], part["trusts"], part["rotation"]]);
    json!([describe(&status["certificates"]), describe(&status["egressCertificates"])])
}

/// Fails if a file under `released` is missing from `current`, or differs there.
#[track_caller]
fn assert_same_files(released: &str, current: &str) {
    let files = output(Command::new("find").args([released, "-type", "f", "-printf", "%P\\n"])).unwrap();
    for file in files.lines() {
        let read = |dir: &str| fs::read_to_string(format!("{dir}/{file}")).ok();
        assert_eq!(read(current), read(released), "{file}");
    }
}

/// A gateway with the recorded CA that reads manifests, and so tells the cluster nothing of itself.
fn gateway_outside_the_cluster(lab: &Lab, fixtures: &Fixtures, host: &Host, worker: &Host) -> Hookway {
    fixtures.restore_dir("gateway/state", &lab.path("recorded"));
    serve_name(worker, "10.244.1.7:9443", "pod");
    let world = objects::node(worker) + &objects::service_with_pod("hook", "10.96.0.50", "10.244.1.7");
    let flags = format!(
        "--role proxy --manifests {} --ca-dir {} --client-ca-file {}",
        lab.write("world.yaml", world),
        lab.path("recorded/ca-copy"),
        lab.pki.ca_file,
    );
    current().start(host, &flags).ready()
}

/// The relayed objects with this lab's CA as their `caBundle`, in the place of the recording lab's.
fn with_bundle_of(lab: &Lab, relayed: &Value) -> Value {
    let recorded = relayed[1]["webhooks"][0]["clientConfig"]["caBundle"].as_str().unwrap();
    serde_json::from_str(&relayed.to_string().replace(recorded, &lab.pki.bundle())).unwrap()
}

/// Creates the relay's recorded EndpointSlices. Their owner is `demo/hook`, which has another uid in this cluster.
fn create_relay_slices(api: &ApiServer, fixtures: &Fixtures) {
    let mut slices = fixtures.json("relay/slices.json");
    let service = api.kubectl.get("-n demo service hook").unwrap();
    for slice in slices.as_array_mut().unwrap() {
        slice["metadata"]["ownerReferences"][0]["uid"] = service["metadata"]["uid"].clone();
    }
    create(&api.kubectl, &slices);
}

fn inject(lab: &Lab, fixtures: &Fixtures, input: &str) -> Value {
    let host = lab.control_plane_host(0);
    let printed = setups::inject(&Version::current(), &host, &fixtures.path("pods/sidecars"), &fixtures.path(input));
    serde_json::from_str(&printed).unwrap()
}
