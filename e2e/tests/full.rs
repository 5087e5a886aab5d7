//! Real pods, on workers that the control-plane host cannot reach and that refuse its connections.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use hookway_e2e::full::{Controllers, KubeNode, pod_spec};
use hookway_e2e::{
    ApiServer, ApiServerOptions, Hookway, Inbound, Lab, Process, eventually, exchange, full_test, holds, objects,
};
use serde_json::{Value, json};

use crate::support::{
    CREATE, INBOUNDS, assert_has, beside, containers, flags, mutating, options, payload, wait_for_failure,
    wait_for_mutation,
};

const WRITE: &str = "-n demo create configmap any --dry-run=server";

#[test]
#[ignore = "the full tier needs root"]
fn a_webhook_in_a_pod_answers_through_each_listener_with_either_routing() {
    full_test(|lab| {
        let cluster = Cluster::start(lab, ApiServerOptions::default());
        run_webhook(lab, &cluster.api, json!({"nodeName": "node-2"}));
        cluster.api.kubectl.apply(&mutating(lab, "hook"));
        let _agents = cluster.agents(lab);

        // One API server for each combination, each with its own gateway.
        let [capture, socket] = INBOUNDS;
        for (number, (inbound, routing)) in
            (1..).zip([(capture, false), (capture, true), (socket, false), (socket, true)])
        {
            let api = lab.api_server(&lab.control_plane_host(number), options(inbound, routing));
            wait_for_failure(&api, CREATE, "failed calling webhook");
            let gateway = lab.hookway(&api.host, &format!("--role proxy {}", flags(inbound))).ready();
            gateway.wait_for_agents(&["node-1", "node-2"]);
            assert_eq!(api.kubectl.must(CREATE), "hook");
            assert!(gateway.connections(inbound) > 0.0);
            assert_eq!(gateway.metric("hookway_proxy_paths_total", &["\"agent\""]), gateway.connections(inbound));
        }
    });
}

#[test]
#[ignore = "the full tier needs root"]
fn logs_exec_cp_port_forward_and_proxy_work_through_the_egress_socket() {
    full_test(|lab| {
        let cluster = Cluster::start(lab, options(Inbound::EgressSocket, false));
        let kubectl = &cluster.api.kubectl;
        let script = "echo page > /tmp/index.html; httpd -p 8080 -h /tmp; \
                      mkfifo /lines; echo first; while :; do cat /lines; done";
        run_pod(&cluster.api, "shell", merged(pod_spec(&["sh", "-c", script]), json!({"nodeName": "node-1"})));
        wait_for_failure(&cluster.api, "-n demo logs shell", "egress.sock");

        let gateway = lab.hookway(&cluster.api.host, "--role proxy --route tunnel");
        let _agents = cluster.agents(lab);
        gateway.wait_for_agents(&["node-1", "node-2"]);

        let mut following = kubectl.command("-n demo logs -f shell").stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(following.stdout.take().unwrap()).lines().map(Result::unwrap);
        assert_eq!(lines.next().unwrap(), "first");
        hookway_e2e::output(kubectl.command("-n demo exec shell -- sh -c").arg("echo second > /lines")).unwrap();
        assert_eq!(lines.next().unwrap(), "second");
        following.kill().and_then(|()| following.wait()).unwrap();

        kubectl.must(&format!("-n demo cp {} shell:/tmp/copy", lab.write("sent", payload(5 << 20))));
        kubectl.must(&format!("-n demo cp shell:/tmp/copy {}", lab.path("returned")));
        assert!(std::fs::read(lab.path("returned")).unwrap() == payload(5 << 20));

        let _forwarding = Process::spawn("port-forward", &mut kubectl.command("-n demo port-forward shell 7000:8080"));
        let forwarded = eventually("the port", || cluster.api.host.connect("127.0.0.1:7000"));
        assert_eq!(exchange(forwarded, "GET /index.html", "").unwrap().body, "page\n");

        assert_eq!(kubectl.must("get --raw /api/v1/namespaces/demo/pods/shell:8080/proxy/index.html"), "page");
    });
}

#[test]
#[ignore = "the full tier needs root"]
fn a_cold_start_under_a_webhook_on_every_resource_recovers_with_tokens() {
    full_test(|lab| {
        recovers_from_cold(lab, "*", |cluster| {
            cluster.api.kubectl.apply(&agent_daemon_set());
            Vec::new()
        });
    });
}

#[test]
#[ignore = "the full tier needs root"]
fn a_cold_start_under_a_webhook_on_subresources_too_recovers_with_kubelet_certificates() {
    full_test(|lab| recovers_from_cold(lab, "*/*", |cluster| cluster.agents(lab)));
}

#[test]
#[ignore = "the full tier needs root"]
fn a_control_plane_node_with_nftables_kube_proxy_is_unharmed() {
    full_test(|lab| control_plane_node_is_unharmed(lab, "nftables"));
}

#[test]
#[ignore = "the full tier needs root"]
fn a_control_plane_node_with_iptables_kube_proxy_is_unharmed() {
    full_test(|lab| control_plane_node_is_unharmed(lab, "iptables"));
}

#[test]
#[ignore = "the full tier needs root"]
fn a_deployment_runs_with_its_sidecar_and_a_job_with_a_native_one_completes() {
    full_test(|lab| {
        let cluster = Cluster::start(lab, ApiServerOptions::default());
        let kubectl = &cluster.api.kubectl;
        let mut container = pod_spec(&["sh", "-c", "touch /shared/up; sleep 600"])["containers"][0].take();
        container = merged(container, json!({"name": "side", "volumeMounts": []}));
        let shared = json!({
            "volumes": [{"name": "shared", "emptyDir": {}}],
            "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
        });
        lab.write(
            "sidecars/side.json",
            merged(shared, json!({"name": "side", "native": true, "containers": [container]})).to_string(),
        );
        let _injector =
            lab.hookway(&cluster.api.host, &format!("--role injector --sidecar-dir {}", lab.path("sidecars"))).ready();
        eventually("the injector", || containers(kubectl, Some("none")).err().ok_or("it was not called"));

        let workload = |api_version: &str, kind: &str, native: &str, then: &str, spec: Value, pod: Value| {
            let annotations = json!({"hookway.dev/inject": "side", "hookway.dev/native": native});
            let pod =
                merged(pod_spec(&["sh", "-c", &format!("until [ -e /shared/up ]; do sleep 0.1; done; {then}")]), pod);
            let template = json!({"metadata": {"labels": {"app": kind}, "annotations": annotations}, "spec": pod});
            let metadata = json!({"name": "work", "namespace": "demo"});
            let spec = merged(spec, json!({"template": template}));
            kubectl.apply(&objects::document(
                &json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}),
            ));
        };
        let two = json!({"replicas": 2, "selector": {"matchLabels": {"app": "Deployment"}}});
        workload("apps/v1", "Deployment", "false", "sleep 600", two, json!({}));
        workload("batch/v1", "Job", "true", "exit 0", json!({}), json!({"restartPolicy": "Never"}));

        kubectl.must("-n demo wait --for condition=Complete job/work --timeout 90s");
        kubectl.must("-n demo rollout status deployment/work --timeout 90s");
        let running = "-n demo get pods -l app=Deployment \
                       -o jsonpath={.items[*].status.containerStatuses[?(@.ready==true)].name}";
        assert_eq!(kubectl.must(running), "main side main side");
    });
}

#[test]
#[ignore = "the full tier needs root"]
fn a_pod_whose_cluster_dns_is_hookway_resolves_short_and_full_names() {
    full_test(|lab| {
        let cluster = Cluster::start(lab, ApiServerOptions::default());
        let api = &cluster.api;
        let worker = &cluster.nodes[0].host;
        api.host.route_to_pods_of(worker);
        api.kubectl.apply(&objects::service("hook", &["10.96.0.50"]));
        let _dns = lab.hookway(&api.host, "--role dns --dns-listen 0.0.0.0:53").ready();

        // ping names the address that the C library found, whether or not anything is there.
        let names = "hook hook.demo hook.demo.svc hook.demo.svc. hook.demo.svc.cluster.local";
        let script =
            format!("for name in {names}; do ping -c 1 -W 1 $name 2>&1 | grep -q '(10.96.0.50)' || exit 1; done");
        let mut spec = merged(pod_spec(&["sleep", "600"]), json!({"nodeName": "node-1", "dnsPolicy": "ClusterFirst"}));
        spec["containers"][0]["readinessProbe"] =
            json!({"exec": {"command": ["sh", "-c", script]}, "timeoutSeconds": 30, "periodSeconds": 1});
        run_pod(api, "client", spec);
    });
}

/// Checks that the cluster recovers from a power cut under a webhook on `resources`. `start_agents` returns the agents
/// that it runs outside the cluster, which are started again after the outage.
fn recovers_from_cold(lab: &Lab, resources: &str, start_agents: impl Fn(&Cluster) -> Vec<Hookway>) {
    let mut cluster = Cluster::start(lab, ApiServerOptions::default());
    let start_gateway = |api: &ApiServer| lab.hookway(&api.host, "--role proxy --capture webhooks --route tunnel");
    // Under this webhook Kubernetes cannot record a new address for its pod, so the pod keeps its node's.
    run_webhook(lab, &cluster.api, json!({"nodeName": "node-1", "hostNetwork": true}));
    let gateway = start_gateway(&cluster.api);
    let agents = start_agents(&cluster);
    gateway.wait_for_agents(&["node-1", "node-2"]);
    cluster
        .api
        .kubectl
        .apply(&objects::webhook_on_everything(resources, &objects::by_service(&lab.pki, "hook", "/validate")));
    wait_for_failure(&cluster.api, "-n demo create configmap forbidden --dry-run=server", "hook says no");

    let were_outside = !agents.is_empty();
    drop((gateway, agents, cluster.controllers.take()));
    cluster.api.kill();
    for node in &mut cluster.nodes {
        node.power_off();
    }
    // With no stored certificate or list, each agent must find the gateway and enrol under the webhook.
    cluster.api.host.sh(&format!("rm -rf {}", lab.path("*/state")));

    lab.restart_etcd();
    cluster.api.restart();
    wait_for_failure(&cluster.api, WRITE, "failed calling webhook");
    cluster.controllers = Some(lab.controllers(&cluster.api));
    for node in &mut cluster.nodes {
        node.power_on();
    }
    let gateway = start_gateway(&cluster.api);
    let _agents = were_outside.then(|| start_agents(&cluster));

    gateway.wait_for_agents(&["node-1", "node-2"]);
    assert_has(&gateway.log(), "issued an agent's certificate");
    eventually("a write", || cluster.api.kubectl.run(WRITE));
    run_pod(&cluster.api, "afterwards", pod_spec(&["sleep", "600"]));
}

/// Checks Hookway on a control-plane node as kubeadm sets one up: the API server, a kubelet, kube-proxy, an agent and a
/// webhook's pod, all on one host.
fn control_plane_node_is_unharmed(lab: &Lab, proxy_mode: &str) {
    let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
    let _controllers = lab.controllers(&api);
    let node = lab.kube_node(&api.host, 0, &api, proxy_mode);
    node.wait_until_ready(&api);
    let mut gateway = lab.hookway(&api.host, "--role proxy --capture all --route tunnel");
    let _agent = lab.agent(&api.host, &api, &beside(lab, 1)).ready();
    run_webhook(lab, &api, json!({}));
    api.kubectl.apply(&mutating(lab, "hook"));
    wait_for_mutation(&api, "hook");
    eventually("kube-proxy", || api.host.connect("10.96.0.1:443"));

    // The kubelet probes the pod every second. Nothing should happen, so there is no condition to wait for.
    let several_probes = || thread::sleep(Duration::from_secs(5));
    let captured = gateway.connections(Inbound::Capture);
    several_probes();
    assert!((1.0..=3.0).contains(&captured), "{captured} connections for one webhook");
    assert_eq!(gateway.connections(Inbound::Capture), captured);

    gateway.kill();
    several_probes();
    let status = &api.kubectl.get("-n demo pod hook").unwrap()["status"]["containerStatuses"][0];
    assert_eq!((&status["ready"], &status["restartCount"]), (&json!(true), &json!(0)));
    assert_eq!(node.readiness(&api), "True");
    api.host.connect("10.96.0.1:443").unwrap();
    run_pod(&api, "afterwards", pod_spec(&["sleep", "600"]));
}

struct Cluster {
    api: ApiServer,
    controllers: Option<Controllers>,
    nodes: Vec<KubeNode>,
}

impl Cluster {
    fn start(lab: &Lab, options: ApiServerOptions) -> Self {
        let api = lab.api_server(&lab.control_plane_host(0), options);
        let controllers = Some(lab.controllers(&api));
        let start = |number| {
            let worker = lab.bare_worker(number);
            worker.refuse_inbound();
            lab.kube_node(&worker, number, &api, "nftables")
        };
        let nodes: Vec<_> = (1..=2).map(start).collect();
        for node in &nodes {
            node.wait_until_ready(&api);
        }
        Self { api, controllers, nodes }
    }

    fn agents(&self, lab: &Lab) -> Vec<Hookway> {
        self.nodes.iter().map(|node| lab.agent(&node.host, &self.api, "")).collect()
    }
}

/// The pod and Service `demo/hook`. The controller manager makes its EndpointSlice.
fn run_webhook(lab: &Lab, api: &ApiServer, placement: Value) {
    let identity = lab.pki.issue("hook", None, &["hook.demo.svc"]);
    let mut spec = pod_spec(&["/run/lab/bin/examples/webhook", "hook", &identity.certificate_file, &identity.key_file]);
    spec["containers"][0]["readinessProbe"] = json!({"tcpSocket": {"port": 9443}, "periodSeconds": 1});
    spec["containers"][0]["livenessProbe"] =
        json!({"tcpSocket": {"port": 9443}, "periodSeconds": 1, "initialDelaySeconds": 2});
    let selecting = r#""spec":{"selector":{"app":"hook"},"publishNotReadyAddresses":true,"#;
    api.kubectl.apply(&objects::service("hook", &["10.96.0.50"]).replace(r#""spec":{"#, selecting));
    run_pod(api, "hook", merged(spec, placement));
}

fn run_pod(api: &ApiServer, name: &str, spec: Value) {
    let metadata = json!({"name": name, "namespace": "demo", "labels": {"app": name}});
    api.kubectl
        .apply(&objects::document(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})));
    eventually("the pod to be ready", || {
        let pod = api.kubectl.get(&format!("-n demo pod {name}")).unwrap_or_default();
        holds(pod["status"].clone(), |status| status["containerStatuses"][0]["ready"] == true)
            .map_err(|status| status.to_string())
    });
}

/// A DaemonSet of agents. They use the host's network, so they need no CNI and no cluster DNS. Their state is in
/// memory, and is lost with the node.
fn agent_daemon_set() -> String {
    let mut spec =
        pod_spec(&["/run/lab/bin/hookway", "--role=agent", "--token-file=/token/token", "--state-dir=/state"]);
    spec = merged(
        spec,
        json!({"hostNetwork": true, "serviceAccountName": "hookway-agent", "automountServiceAccountToken": true}),
    );
    let token = json!({"sources": [{"serviceAccountToken": {"audience": "hookway", "path": "token"}}]});
    for (name, source) in [("token", json!({"projected": token})), ("state", json!({"emptyDir": {"medium": "Memory"}}))]
    {
        spec["volumes"].as_array_mut().unwrap().push(merged(source, json!({"name": name})));
        spec["containers"][0]["volumeMounts"]
            .as_array_mut()
            .unwrap()
            .push(json!({"name": name, "mountPath": format!("/{name}")}));
    }
    let labels = json!({"app": "hookway-agent"});
    objects::document(&json!({
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": "hookway-agent", "namespace": "hookway-system"},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}},
    }))
}

fn merged(mut object: Value, more: Value) -> Value {
    object.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    object
}
