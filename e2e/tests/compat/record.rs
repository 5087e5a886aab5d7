//! Recording what a release's binary writes, for `make fixtures`.

use std::fs;

use hookway_e2e::{Lab, eventually, holds, test};
use serde_json::{Value, json};

use super::fixtures::{self, Fixtures, export};
use super::setups::{self, ActiveCluster, RELAYED, agent_flags, gateway_flags, state_dir};
use super::surface::{self, Names};
use super::version::{RECORDING_TIME, Version, release_name};

#[test]
#[ignore = "run by `make fixtures`"]
fn names_that_need_no_cluster() {
    record(|lab, fixtures| {
        let version = Version::released();
        save_names(fixtures, "flags", &surface::flags(&version));
        save_names(fixtures, "settings", &surface::settings(lab, &version));
        save_names(fixtures, "exit-codes", &surface::exit_codes(lab, &version));
        save_names(fixtures, "chart-values", &surface::chart_values(&version));
        fixtures.save("chart/values.yaml", fs::read(version.file("deploy/helm/hookway/values.yaml")).unwrap());
    });
}

#[test]
#[ignore = "run by `make fixtures`"]
fn routes() {
    record(|lab, fixtures| save_names(fixtures, "routes", &surface::routes(lab, &Version::released())));
}

#[test]
#[ignore = "run by `make fixtures`"]
fn metrics_and_json_keys() {
    record(|lab, fixtures| {
        let version = Version::released();
        let cluster = ActiveCluster::start(lab, &version);
        let tumblr = surface::active_tumblr(lab, &version, &cluster);
        save_names(fixtures, "metrics", &surface::metrics_of_roles(&cluster, &tumblr));
        save_names(fixtures, "json-keys", &surface::json_keys(&version, &cluster));
    });
}

#[test]
#[ignore = "run by `make fixtures`"]
fn a_gateway_and_its_agent() {
    record(|lab, fixtures| {
        let version = Version::released().at(RECORDING_TIME);
        let api = setups::api_server(lab);
        let worker = setups::snapshot_worker(lab, &api.host);
        api.kubectl.run_on("create", &setups::snapshot_objects(lab, &worker)).unwrap();
        let flags = format!(
            "{} --capture webhooks --egress-listen 127.0.0.1:8131 --sidecar-dir {}",
            gateway_flags(lab, &api.host),
            version.file("deploy/sidecars"),
        );
        let gateway = version.start(&api.host, &flags).ready();
        let agent = version.start(&worker, &agent_flags(lab, &api.host)).ready();
        let registration = "mutatingwebhookconfiguration hookway-injector";
        eventually("the registration", || api.kubectl.get(registration));
        eventually("both Leases to name the CA", || {
            let status = version.json(&api.host, &format!("certs status --kubeconfig {}", api.kubectl.kubeconfig));
            holds(status["hosts"].clone(), |hosts| hosts[0]["upToDate"] == true && hosts[1]["upToDate"] == true)
        });
        eventually("the snapshot", || fs::metadata(format!("{}/snapshot.json", state_dir(&api.host))));
        eventually("the agent's certificate", || {
            let stored = fs::read_to_string(format!("{}/agent.json", state_dir(&worker))).unwrap_or_default();
            holds(stored, |stored| stored.contains("PRIVATE KEY"))
        });

        fixtures.save_json("gateway/answers.json", &setups::snapshot_answers(&gateway));
        fixtures.save_json("gateway/status.json", &gateway.status());
        fixtures.save_dir("gateway/state", &state_dir(&api.host));
        fixtures.save_json("agent/status.json", &agent.status());
        fixtures.save_dir("agent/state", &state_dir(&worker));
        fixtures.save_json("cluster/secrets.json", &export(&api.kubectl, "-n hookway-system secrets"));
        fixtures.save_json("cluster/roots.json", &export(&api.kubectl, "-n hookway-system configmap hookway-roots"));
        fixtures.save_json("cluster/leases.json", &export(&api.kubectl, "-n hookway-system leases"));
        fixtures.save_json("cluster/registration.json", &export(&api.kubectl, registration));
    });
}

#[test]
#[ignore = "run by `make fixtures`"]
fn a_secret_in_each_phase_of_a_rotation() {
    record(|lab, fixtures| {
        let version = Version::released().at(RECORDING_TIME);
        let api = setups::api_server(lab);
        let _gateway = version.start(&api.host, &format!("--role proxy {}", gateway_flags(lab, &api.host))).ready();
        let as_admin = format!("--kubeconfig {}", api.kubectl.kubeconfig);
        let save_phase = |phase: &str| {
            let status = eventually(phase, || {
                holds(version.json(&api.host, &format!("certs status {as_admin}")), |status| {
                    status["rotation"] == phase
                })
            });
            let secret = export(&api.kubectl, "-n hookway-system secret hookway-ca");
            fixtures.save_json(&format!("rotation/{phase}/secret.json"), &secret);
            fixtures.save_json(&format!("rotation/{phase}/status.json"), &status);
            status
        };

        // The Lease of a host that does not run holds the rotation in each phase.
        eventually("the Lease", || api.kubectl.get("-n hookway-system lease gateway-cp-0"));
        let mut laggard = export(&api.kubectl, "-n hookway-system lease gateway-cp-0");
        laggard[0]["metadata"]["name"] = "gateway-cp-9".into();
        laggard[0]["spec"]["holderIdentity"] = "cp-9".into();
        fixtures::create(&api.kubectl, &laggard);
        version.run(&api.host, &format!("certs rotate --wait 0s {as_admin}"));
        let status = save_phase("trusting-new");

        let both = ["ca", "next"].map(|root| status[root]["fingerprint"].as_str().unwrap()).join(",");
        api.kubectl
            .must(&format!("-n hookway-system annotate --overwrite lease gateway-cp-9 hookway.dev/trusts={both}"));
        save_phase("signing-with-new");
    });
}

#[test]
#[ignore = "run by `make fixtures`"]
fn a_ca_dir_that_has_been_rotated() {
    record(|lab, fixtures| {
        let version = Version::released().at(RECORDING_TIME);
        let host = lab.control_plane_host(0);
        let source = format!("--manifests {} --ca-dir {}", lab.write("empty.yaml", ""), lab.path("ca"));
        let gateway = version.start(&host, &format!("{source} --egress-listen 127.0.0.1:8131")).ready();
        version.run(&host, &format!("certs rotate {source}"));
        let status = eventually("the gateway to follow", || {
            holds(gateway.status(), |status| status["certificates"]["rotation"] == "steady")
        });
        fixtures.save_json("ca-dir/status.json", &status);
        fixtures.save_dir("ca-dir/files", &lab.path("ca"));
    });
}

#[test]
#[ignore = "run by `make fixtures`"]
fn an_installed_host_and_agent() {
    record(|lab, fixtures| {
        let version = Version::released();
        let api = setups::api_server(lab);
        let root = lab.path("root");
        lab.write("root/etc/resolv.conf", "search lab.test\nnameserver 10.0.0.2\n");
        lab.write("root/etc/systemd/system/hookway.service", "# A unit that was here before.\n");
        fixtures.save_dir("install/before", &root);

        let admin = &api.kubectl.kubeconfig;
        version.run(&api.host, &format!("install host --capture webhooks --egress --kubeconfig {admin} --root {root}"));
        let kubelet = lab.kubelet_kubeconfig(&api, "node-1");
        version.run(&api.host, &format!("install agent --kubeconfig {kubelet} --root {root}"));
        fs::write(format!("{root}/usr/local/bin/hookway"), "The release's binary was here.\n").unwrap();
        fixtures.save_dir("install/after", &root);
    });
}

#[test]
#[ignore = "run by `make fixtures`"]
fn relayed_objects() {
    record(|lab, fixtures| {
        let (api, worker) = setups::managed_cluster(lab);
        setups::relay_callers(lab, &api);
        fixtures.save_json("relay/before.json", &export(&api.kubectl, RELAYED));
        let relay = setups::active_relay(&Version::released(), &api, &worker);
        let slices = "-n demo endpointslices -l endpointslice.kubernetes.io/managed-by=relay.hookway.dev";
        fixtures.save_json("relay/after.json", &export(&api.kubectl, RELAYED));
        fixtures.save_json("relay/slices.json", &export(&api.kubectl, slices));
        fixtures.save_json("relay/leases.json", &export(&api.kubectl, "-n hookway-system leases"));
        save_names(fixtures, "relay-metrics", &surface::metrics("relay", &relay));
    });
}

#[test]
#[ignore = "run by `make fixtures`"]
fn injected_pods() {
    record(|lab, fixtures| {
        let version = Version::released();
        for entry in fs::read_dir(version.file("deploy/sidecars")).unwrap().map(Result::unwrap) {
            fixtures.save(&format!("pods/sidecars/{}", entry.file_name().display()), fs::read(entry.path()).unwrap());
        }
        fixtures.save_json("pods/input.json", &pods());
        let host = lab.control_plane_host(0);
        let injected =
            setups::inject(&version, &host, &fixtures.path("pods/sidecars"), &fixtures.path("pods/input.json"));
        fixtures.save("pods/injected.json", injected);
    });
}

/// A pod for each way of asking for sidecars, or of declining them.
fn pods() -> Value {
    let pod = |namespace: &str, name: &str, annotations: Value| {
        let metadata = json!({"name": name, "namespace": namespace, "annotations": annotations});
        let spec = json!({"containers": [{"name": "app", "image": "app", "ports": [{"containerPort": 8080}]}]});
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    };
    let with_default = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {
        "name": "logged",
        "labels": {"hookway.dev/injection": "enabled"},
        "annotations": {"hookway.dev/inject": "logger"},
    }});
    let tuned = json!({
        "hookway.dev/inject": "mesh-proxy",
        "mesh.example/intercept": "transparent",
        "mesh.example/skip-ports": "22, 25",
        "mesh.example/memory": "64Mi",
    });
    json!({"apiVersion": "v1", "kind": "List", "items": [
        pod("demo", "plain", json!({"hookway.dev/inject": "logger"})),
        pod("demo", "native", json!({"hookway.dev/inject": "logger", "hookway.dev/native": "true"})),
        pod("demo", "several", json!({"hookway.dev/inject": "logger,mesh-proxy,hookway-dns"})),
        pod("demo", "template", tuned),
        pod("demo", "tumblr", json!({"injector.tumblr.com/request": "logger"})),
        with_default,
        pod("logged", "by-default", json!({})),
        pod("logged", "declined", json!({"hookway.dev/inject": "false"})),
    ]})
}

fn record(body: impl FnOnce(&Lab, &Fixtures)) {
    test(|lab| body(lab, &Fixtures::of(&release_name())));
}

fn save_names(fixtures: &Fixtures, list: &str, names: &Names) {
    fixtures.save(&format!("names/{list}.txt"), names.iter().map(|name| format!("{name}\n")).collect::<String>());
}
