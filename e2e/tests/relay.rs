//! The relay, on a network where the API server reaches one port of the nodes and nothing else.

use std::io::{Read, Write};
use std::time::Duration;

use hookway_e2e::full::{KubeNode, image_test, pod_spec, product_image};
use hookway_e2e::objects::{self, by_service, document, service_with_pod};
use hookway_e2e::{
    ApiServer, ApiServerOptions, Hookway, Host, Lab, Pki, dns, eventually, exchange, guide_block, holds,
    repository_file, test, under_load, within,
};
use serde_json::{Value, json};

use crate::status_truth::wait_for_route;
use crate::support::{containers, mutating, start_webhook, wait_for_failure, wait_for_mutation};

const GUIDE: &str = "docs/guides/relay.md";
const MANAGED: ApiServerOptions = ApiServerOptions { egress: hookway_e2e::Egress::Direct, aggregator_routing: true };

#[test]
fn the_listener_passes_opted_in_services_and_closes_everything_else() {
    test(|lab| {
        let client = lab.control_plane_host(0);
        let stranger = lab.control_plane_host(1);
        let worker = lab.worker(1);
        start_webhook(lab, &worker, "hook", "10.244.1.7:9443");
        start_webhook(lab, &worker, "private", "10.244.1.8:9443");
        let opted_in = service_with_pod("hook", "10.96.0.50", "10.244.1.7").replacen(
            r#""metadata":{"#,
            r#""metadata":{"annotations":{"hookway.dev/relay":"true"},"#,
            1,
        );
        let world = lab.write("world.yaml", opted_in + &service_with_pod("private", "10.96.0.51", "10.244.1.8"));
        let relay = Hookway::start(
            &worker,
            &format!("--role proxy --manifests {world} --relay-listen :15444 --relay-allow 10.0.0.10"),
        )
        .ready();

        // The ClientHello goes as records of 40 bytes, in segments of 7.
        let call = |from: &Host, name: &'static str| {
            let mut stream = from.connect("10.0.0.21:15444")?;
            let mut hello = Vec::new();
            let mut tls =
                rustls::ClientConnection::new(Pki::client_trusting(&lab.pki.ca_file), name.try_into().unwrap())
                    .unwrap();
            tls.write_tls(&mut hello)?;
            let records: Vec<_> =
                hello[5..].chunks(40).flat_map(|part| [&[22, 3, 1, 0, part.len() as u8], part].concat()).collect();
            stream.set_nodelay(true)?;
            for segment in records.chunks(7) {
                stream.write_all(segment)?;
                std::thread::sleep(Duration::from_millis(1));
            }
            exchange(rustls::StreamOwned::new(tls, stream), "GET /apis/metrics.lab.test/v1/readings/now", "")
        };
        assert_eq!(call(&client, "hook.demo.svc").unwrap().body, r#"{"servedBy":"hook"}"#);
        for (from, name, reason) in [
            (&client, "private.demo.svc", "demo/private is not a ClusterIP Service that is annotated"),
            (&client, "example.test", "is not the name of a Service"),
            (&stranger, "hook.demo.svc", "outside --relay-allow"),
        ] {
            call(from, name).unwrap_err();
            relay.wait_for_log(reason);
        }
        for (sent, reason) in
            [("", "no whole ClientHello in time"), ("GET / HTTP/1.1\r\n\r\n", "did not begin with a TLS ClientHello")]
        {
            let mut stream = client.connect("10.0.0.21:15444").unwrap();
            stream.write_all(sent.as_bytes()).unwrap();
            assert_eq!(stream.read(&mut [0]).unwrap_or(0), 0);
            relay.wait_for_log(reason);
        }
    });
}

#[test]
fn nothing_changes_until_the_canary_has_been_called() {
    test(|lab| {
        let (api, [worker]) = managed_cluster(lab);
        let by_hand =
            service_with_pod("by-hand", "10.96.0.51", "10.244.1.8") + &objects::api_service(&lab.pki, "by-hand");
        api.kubectl.apply(&(by_hand + &mutating(lab, "hook")));
        api.kubectl.must("-n demo set selector service hook app=hook");
        let before = stored(&api, "service/hook mutatingwebhookconfiguration/configmaps");
        worker.drop_incoming("tcp dport 15444");
        let relay = start_relay(&api, &worker, "--relay-all --webhook-check-interval 1s");
        let why = if has_slice_routing(&api) {
            "cannot call its canary at 10.0.0.21:15444"
        } else {
            "as before Kubernetes 1.34"
        };
        relay.wait_until_unready(why);
        eventually("an Event", || holds(events(&api), |events| events.contains(why)));
        assert_eq!(stored(&api, "service/hook mutatingwebhookconfiguration/configmaps"), before);

        if has_slice_routing(&api) {
            worker.sh("nft delete table inet fault");
            wait_for_mutation(&api, "hook");
            wait_for_route(&relay, "demo/hook", "relay");
            eventually("the canary to be gone", || {
                holds(api.kubectl.must("get services,mutatingwebhookconfigurations -A -o name"), |all| {
                    !all.contains("canary")
                })
            });
            assert!(!api.kubectl.must("-n demo get service by-hand -o yaml").contains("hookway-relay-"));
        }
    });
}

#[test]
fn needing_1_34_a_service_on_two_ports_is_shared_among_the_relays_and_stays_out_of_dns() {
    test(|lab| {
        let (api, workers) = managed_cluster::<2>(lab);
        start_second_port(lab, &api, &workers[0]);
        let mut second = by_service(&lab.pki, "hook", "/validate");
        second["service"]["port"] = 8443.into();
        api.kubectl.apply(&(mutating(lab, "hook") + &objects::admission_webhook("Validating", "secrets", &second)));
        let every_object =
            "service/hook mutatingwebhookconfiguration/configmaps validatingwebhookconfiguration/secrets";
        let before = stored(&api, every_object);

        let _relays = workers.each_ref().map(|worker| start_relay(&api, worker, "--role dns").ready());
        api.kubectl.must("-n demo annotate service hook hookway.dev/relay=true");
        wait_for_mutation(&api, "hook");
        wait_for_failure(&api, "-n demo create secret generic forbidden --dry-run=server", "second says no");
        assert_eq!(dns::over_udp(&workers[0], "hook.demo.svc.", "SRV").matches(':').count(), 2);
        crate::doctor::doctor(&api.host, &api, "--probe").assert(&[]);

        api.kubectl.apply(&objects::api_service(&lab.pki, "hook"));
        eventually("an aggregated API", || api.kubectl.run("get --raw /apis/metrics.lab.test/v1/readings/now"));

        api.kubectl.must("-n demo annotate service hook hookway.dev/relay-");
        eventually("the objects to be as they were", || holds(stored(&api, every_object), |now| *now == before));
        eventually("the slices to go", || {
            holds(api.kubectl.must("-n demo get endpointslices -o name"), |all| !all.contains("hookway"))
        });
    });
}

#[test]
fn needing_1_34_a_webhook_that_gates_hookway_waits_for_its_exemption() {
    test(|lab| {
        let (api, [worker]) = managed_cluster(lab);
        api.kubectl.must("-n demo annotate service hook hookway.dev/relay=true");
        let mut gate: Value =
            serde_json::from_str(&objects::webhook_on_everything("*", &by_service(&lab.pki, "hook", "/validate"))[4..])
                .unwrap();
        gate["webhooks"][0]["rules"][0]["resources"] = json!(["pods", "endpointslices", "secrets"]);
        api.kubectl.apply(&document(&gate));
        let write = "-n demo create secret generic probe --dry-run=server";
        wait_for_failure(&api, write, "failed calling webhook");

        let _relay = start_relay(&api, &worker, "");
        let said = eventually("an Event", || {
            holds(events(&api), |events| events.contains("fails closed on Hookway's own pods and writes"))
        });
        assert!(!api.kubectl.must("-n demo get service hook -o yaml").contains("hookway-relay-"));
        let patch = said.lines().find_map(|line| line.split_once("Exempt them: ")).unwrap().1;
        api.host.sh(&format!("export KUBECONFIG={}; {patch}", api.kubectl.kubeconfig));
        eventually("the webhook to work", || api.kubectl.run(write));
    });
}

#[test]
#[ignore = "the full tier needs root"]
fn real_pods_go_from_failing_to_working_by_the_annotation_and_stay_working() {
    image_test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), MANAGED);
        let kubectl = &api.kubectl;
        let _controllers = lab.controllers_with(&api, &["garbagecollector", "podgc"]);
        let sh = |script: &str| {
            let setup = format!(
                "cd {}; export KUBECONFIG={} PATH={}:$PATH",
                repository_file(""),
                kubectl.kubeconfig,
                Hookway::binary().with_file_name("").display()
            );
            api.host.try_sh(&format!("{setup}\n{script}")).unwrap_or_else(|error| panic!("{script}: {error}"))
        };
        let nodes = start_nodes(lab, &api, [1, 2]);
        let product = product_manifests(lab);
        kubectl.apply(&(objects::namespace("apps") + &product));
        sh("kubectl -n demo rollout status deployment hook --timeout 90s");
        kubectl.run_on("create", "---\n{apiVersion: lab.test/v1, kind: Widget, metadata: {name: one}}").unwrap();
        let calls = [
            ("-n apps run web --image web --dry-run=server", "created"),
            ("get --raw /apis/lab.test/v2/widgets/one", r#""convertedBy":"hook""#),
            ("get --raw /apis/metrics.lab.test/v1/readings/now", r#""servedBy":"hook""#),
        ];
        let call = |(command, expected): &(&str, &str)| {
            holds(kubectl.run(&format!("{command} --request-timeout 5s"))?, |printed| printed.contains(expected))
                .map(drop)
        };
        let every_call = || calls.iter().try_for_each(call);
        std::thread::scope(|scope| calls.iter().for_each(|one| drop(scope.spawn(|| call(one).unwrap_err()))));
        let every_object =
            "service/hook validatingwebhookconfiguration/pods crd/widgets.lab.test apiservice/v1.metrics.lab.test";
        let pods = || kubectl.must("-n demo get pods -o jsonpath={..uid}");
        let before = stored(&api, every_object);
        let old_pods = pods();

        let other_client = || nodes[0].host.connect("10.96.0.50:443").map(drop).map_err(|error| error.to_string());
        eventually("kube-proxy", other_client);
        sh(&format!(
            "{} --timeout 90s --set-file injector.sidecars.logger=deploy/sidecars/logger.yaml",
            guide_block(GUIDE, "Install", 0).trim_end()
        ));
        under_load(other_client, || {
            sh(&guide_block(GUIDE, "Install", 1));
            eventually("every call", every_call);
        });
        assert_eq!(pods(), old_pods);
        eventually("the Event", || {
            holds(sh(&guide_block(GUIDE, "Install", 2)), |said| {
                said.contains("it has a port for the relay: 61443 for 443")
            })
        });
        eventually("the injector", || {
            holds(containers(kubectl, Some("logger")), |names| names.as_deref() == Ok("app logger"))
        })
        .unwrap();

        for (namespace, deployment) in [("demo", "hook"), ("hookway-system", "hookway-relay")] {
            under_load(every_call, || {
                sh(&format!(
                    "kubectl -n {namespace} rollout restart deployment {deployment}
                     kubectl -n {namespace} rollout status deployment {deployment} --timeout 90s"
                ));
                eventually("the old pods to go", || {
                    holds(kubectl.must(&format!("-n {namespace} get pods")), |pods| !pods.contains("Terminating"))
                });
            });
        }
        for command in ["apply --server-side", "apply"] {
            kubectl.run_on(command, &product).unwrap();
            let ports = "get validatingwebhookconfiguration/pods crd/widgets.lab.test apiservice/v1.metrics.lab.test \
                         -o jsonpath={..service.port}";
            within(5, "the drift to be repaired", || holds(kubectl.must(ports), |ports| ports == "61443 61443 61443"));
        }
        eventually("every call", every_call);

        drop(nodes);
        kubectl.must("delete nodes --all");
        kubectl.must("delete pods -A --all --force");
        let _replacements = start_nodes(lab, &api, [3, 4]);
        eventually("every call on the new nodes", every_call);

        let printed = sh(&guide_block(GUIDE, "Undo", 0));
        assert!(
            printed.contains("[Deployment] hookway-relay") && printed.contains("the relay is removed"),
            "{printed}"
        );
        assert_eq!(stored(&api, every_object), before);
        assert_eq!(kubectl.must("-n hookway-system get deployments -o name"), "");
    });
}

/// An API server that dials endpoints, and workers that route to each other's pods. `demo/hook` is on the first.
fn managed_cluster<const N: usize>(lab: &Lab) -> (ApiServer, [Host; N]) {
    let api = lab.api_server(&lab.control_plane_host(0), MANAGED);
    let workers: [Host; N] = std::array::from_fn(|index| lab.worker(index as u8 + 1));
    connect(&workers.each_ref());
    start_webhook(lab, &workers[0], "hook", "10.244.1.7:9443");
    let rbac = std::process::Command::new("helm")
        .args([
            "template",
            &repository_file("deploy/helm/hookway"),
            "--namespace=hookway-system",
            "--set=relay.enabled=true",
        ])
        .output();
    api.kubectl.apply(
        &(service_with_pod("hook", "10.96.0.50", "10.244.1.7") + &String::from_utf8(rbac.unwrap().stdout).unwrap()),
    );
    (api, workers)
}

fn connect(workers: &[&Host]) {
    for worker in workers {
        for other in workers.iter().filter(|other| other.ip != worker.ip) {
            worker.route_to_pods_of(other);
        }
        worker.sh("echo 1 > /proc/sys/net/ipv4/ip_forward
                   nft 'table inet firewall { chain inbound { type filter hook prerouting priority -310; \
                   ip saddr 10.0.0.10 tcp dport != 15444 tcp flags & (syn | ack) == syn drop; }; \
                   chain outbound { type nat hook postrouting priority 90; ip daddr 10.0.0.10 masquerade; }; }'");
    }
}

/// Starts a relay on `worker`, with the chart's ServiceAccount.
fn start_relay(api: &ApiServer, worker: &Host, flags: &str) -> Hookway {
    let mut kubeconfig: Value = serde_json::from_slice(&std::fs::read(&api.kubectl.kubeconfig).unwrap()).unwrap();
    kubeconfig["users"][0]["user"] =
        json!({"token": api.kubectl.must("-n hookway-system create token hookway-chart-relay")});
    let path = format!("{}/relay.kubeconfig", worker.dir());
    std::fs::write(&path, kubeconfig.to_string()).unwrap();
    Hookway::start(worker, &format!("--role proxy --route direct --relay-listen :15444 --kubeconfig {path} {flags}"))
}

/// Gives `demo/hook` the port 8443, at which another webhook answers.
fn start_second_port(lab: &Lab, api: &ApiServer, worker: &Host) {
    hookway_e2e::Webhook::start(
        "second",
        worker.listen("10.244.1.7:9444"),
        &lab.pki.issue("hook", None, &["hook.demo.svc"]),
    );
    for (object, path, port) in [("service/hook", "/spec/ports/-", 8443), ("endpointslice/hook-ipv4", "/ports/-", 9444)]
    {
        api.kubectl.must(&format!(
            "-n demo patch {object} --type json -p {}",
            json!([{"op": "add", "path": path, "value": {"name": "second", "port": port}}])
        ));
    }
}

fn start_nodes(lab: &Lab, api: &ApiServer, numbers: [u8; 2]) -> [KubeNode; 2] {
    let nodes = numbers.map(|number| lab.kube_node(&lab.bare_worker(number), number, api, "nftables"));
    connect(&nodes.each_ref().map(|node| &node.host));
    for node in &nodes {
        node.wait_until_ready(api);
        node.sh(&format!("ctr --namespace k8s.io images import {}", product_image()));
    }
    nodes
}

/// The manifests of a third party's product: two pods behind a Service whose port has no name, and three callers that
/// spell out the port.
fn product_manifests(lab: &Lab) -> String {
    let identity = lab.pki.issue("hook", None, &["hook.demo.svc"]);
    let mut spec = pod_spec(&["/run/lab/bin/examples/webhook", "hook", &identity.certificate_file, &identity.key_file]);
    spec["terminationGracePeriodSeconds"] = 10.into();
    spec["containers"][0]["readinessProbe"] = json!({"tcpSocket": {"port": 9443}, "periodSeconds": 1});
    let labels = json!({"app": "hook"});
    let metadata = json!({"name": "hook", "namespace": "demo"});
    let template = json!({"metadata": {"labels": labels}, "spec": spec});
    let deployment = json!({"replicas": 2, "selector": {"matchLabels": labels}, "template": template});
    let service = json!({"clusterIP": "10.96.0.50", "selector": labels, "ports": [{"port": 443, "targetPort": 9443}]});
    let on_pods = objects::admission_webhook("Validating", "pods", &by_service(&lab.pki, "hook", "/validate"))
        .replace(r#"metadata.name":"demo""#, r#"metadata.name":"apps""#);
    let callers = on_pods
        + &objects::converted_crd(&by_service(&lab.pki, "hook", "/convert"))
        + &objects::api_service(&lab.pki, "hook");
    document(&json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": deployment}))
        + &document(&json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service}))
        + &callers.replace(r#""service":{"#, r#""service":{"port":443,"#)
}

/// The objects as they are stored, without the fields that the API server and kubectl maintain, and without the
/// operator's own annotation.
fn stored(api: &ApiServer, objects: &str) -> Vec<Value> {
    let content = |object: &Value| {
        let annotations =
            object["metadata"]["annotations"].as_object().into_iter().flatten().map(|(key, _)| key.clone());
        let annotations: Vec<_> =
            annotations.filter(|key| key != "hookway.dev/relay" && !key.starts_with("kubectl.")).collect();
        json!([annotations, object["metadata"]["labels"], object["spec"], object["webhooks"]])
    };
    api.kubectl.get(&format!("-n demo {objects}")).unwrap()["items"].as_array().unwrap().iter().map(content).collect()
}

fn events(api: &ApiServer) -> String {
    api.kubectl.must("-n demo get events -o custom-columns=NOTE:message")
}

fn has_slice_routing(api: &ApiServer) -> bool {
    let version: Value = serde_json::from_str(&api.kubectl.must("get --raw /version")).unwrap();
    version["minor"].as_str().unwrap().trim_end_matches('+').parse::<u8>().unwrap() >= 34
}
