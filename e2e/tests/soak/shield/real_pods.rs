//! The shield with real pods on two nodes, and with the chart's DaemonSet as its agents.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use hookway_e2e::full::{KubeNode, pod_spec};
use hookway_e2e::{ApiServer, ApiServerOptions, Lab, eventually, full_test, holds, objects, under_load};
use nix::sched::{CloneFlags, setns};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::chart::render;
use crate::shield::{
    self, GATEWAY_FLAGS, connects, follow, service_with_selector, status, wait_for_problem, wait_until_shielded,
};
use crate::support::SERVICE;

#[test]
#[ignore = "run by `make soak`, and the full tier needs root"]
fn pods_are_refused_and_the_api_server_and_probes_are_not_through_a_rollout_and_agent_restarts() {
    full_test(|lab| {
        let api = lab.api_server(&lab.control_plane_host(0), ApiServerOptions::default());
        let _controllers = lab.controllers_with(&api, &["garbagecollector"]);
        let nodes = start_nodes(lab, &api);
        let kubectl = &api.kubectl;
        let gateway = lab.hookway(&api.host, GATEWAY_FLAGS).ready();
        kubectl.apply(&(agents(false) + &service_with_selector() + &webhook_pods(lab) + &stranger_pods()));
        wait_for_rollout(&api, "-n demo deployment/hook");
        let strangers = eventually("a stranger on each node", || holds(processes(STRANGER), |found| found.len() == 2));
        gateway.wait_for_agents(&["node-1", "node-2"]);
        kubectl.apply(&shield::webhook(lab));
        eventually("a call", || shield::call(&api));

        let by_address = || pods(&api).iter().map(address_of).collect::<Vec<_>>();
        let cluster_ip = vec![SERVICE.parse().unwrap()];
        let every_address = || [by_address(), cluster_ip.clone()].concat();
        // Runs `disturb` while the API server calls and the strangers dial. No call may fail.
        let phase = |name: &str, addresses: Vec<SocketAddr>, disturb: &dyn Fn()| {
            let [calls, dials, connected] = [0; 3].map(AtomicUsize::new);
            let call = || shield::call(&api).map(|()| _ = calls.fetch_add(1, Relaxed));
            let intrude = || {
                let results = dial_from(&strangers, &addresses);
                dials.fetch_add(results.len(), Relaxed);
                connected.fetch_add(results.iter().filter(|got_in| **got_in).count(), Relaxed);
                thread::sleep(std::time::Duration::from_millis(50));
                Ok(())
            };
            let started = Instant::now();
            under_load(call, || under_load(intrude, disturb));
            let seconds = started.elapsed().as_secs();
            println!("{name}: {seconds} s, {calls:?} calls and none failed, {connected:?} of {dials:?} dials got in");
            (connected.into_inner(), dials.into_inner())
        };
        let some_calls = || (0..10).for_each(|_| shield::call(&api).unwrap());

        eventually("kube-proxy", || holds(dial_from(&strangers, &every_address()), |all| !all.contains(&false)));
        let (connected, dials) = phase("a plain route", every_address(), &some_calls);
        assert_eq!(connected, dials);

        follow(&api, "Turn it on");
        wait_for_problem(&gateway, "the agent lacks CAP_NET_ADMIN");
        under_load(
            || shield::call(&api),
            || {
                kubectl.apply(&agents(true));
                wait_for_rollout(&api, AGENTS);
                wait_until_shielded(&gateway);
            },
        );
        assert_eq!(phase("shielded", every_address(), &some_calls).0, 0);

        let set_bridge_hooks = |value: u8| {
            for node in &nodes {
                node.host.sh(&format!("echo {value} > /proc/sys/net/bridge/bridge-nf-call-iptables"));
            }
        };
        set_bridge_hooks(0);
        assert_eq!(phase("without bridge-nf-call-iptables", every_address(), &some_calls).0, 0);
        set_bridge_hooks(1);

        let replace_agents = || {
            kubectl.must(&format!("rollout restart {AGENTS}"));
            wait_for_rollout(&api, AGENTS);
            eventually("the old agents to exit", || holds(processes(AGENT), |agents| agents.len() == 2));
        };
        assert_eq!(phase("a rollout of the agents", every_address(), &replace_agents).0, 0);
        assert_probes_have_passed(&api);

        let old = by_address();
        let replace_pods = || {
            kubectl.must("-n demo rollout restart deployment/hook");
            wait_for_rollout(&api, "-n demo deployment/hook");
            let are_new = |now: &Vec<SocketAddr>| now.iter().all(|address| !old.contains(address));
            eventually("the old pods to go", || holds(by_address(), are_new));
            wait_until_shielded(&gateway);
        };
        assert_eq!(phase("a rollout of the webhook", cluster_ip.clone(), &replace_pods).0, 0);
        assert_eq!(phase("after the rollout", every_address(), &some_calls).0, 0);

        // The other node's agent stands in, so the rules must go at once. Strangers get in until the agent is back.
        let crash = || {
            let crashed = Instant::now();
            kill(processes(AGENT)[0], Signal::SIGKILL).unwrap();
            eventually("the status", || holds(status(&gateway), |status| status["shielded"] == false));
            wait_until_shielded(&gateway);
            println!("shielded again {:.1} s after the crash", crashed.elapsed().as_secs_f32());
        };
        phase("a crash of one agent", every_address(), &crash);
        assert_eq!(phase("after the crash", every_address(), &some_calls).0, 0);
        assert_probes_have_passed(&api);

        kubectl.must(&format!("delete {AGENTS}"));
        eventually("the uninstall to lift the shield", || {
            holds(dial_from(&strangers, &every_address()), |all| !all.contains(&false))
        });
        eventually("the agents to exit", || holds(processes(AGENT), Vec::is_empty));
        assert!(nodes.iter().all(|node| !node.host.sh("nft list tables").contains("hookway")));
    });
}

/// Two nodes whose pods reach each other, and which the control-plane host cannot reach.
fn start_nodes(lab: &Lab, api: &ApiServer) -> [KubeNode; 2] {
    let nodes = [1, 2].map(|number| lab.kube_node(&lab.bare_worker(number), number, api, "nftables"));
    for (node, other) in [(&nodes[0], &nodes[1]), (&nodes[1], &nodes[0])] {
        node.host.refuse_inbound();
        node.host.route_to_pods_of(&other.host);
        node.wait_until_ready(api);
    }
    nodes
}

/// The chart's agents, which run this tree's binary in the lab's image.
fn agents(shield: bool) -> String {
    let values = format!("--set=agent.shield={shield},image.repository=lab.test/tools,image.pullPolicy=Never");
    let rendered = render(&["agents"], &[&values, "--set-string=image.tag=1"]).unwrap();
    let mount = "volumeMounts:\n            - {name: bin, mountPath: /usr/local/bin}";
    let volume = "volumes:\n        - {name: bin, hostPath: {path: /run/lab/bin}}";
    rendered.replace("volumeMounts:", mount).replace("volumes:", volume) + "\n"
}

/// A Deployment with a webhook on each node. Its kubelet probes the guarded port, and one failure would show.
fn webhook_pods(lab: &Lab) -> String {
    let identity = lab.pki.issue("hook", None, &["hook.demo.svc"]);
    let mut spec = pod_spec(&["/run/lab/bin/examples/webhook", "hook", &identity.certificate_file, &identity.key_file]);
    let probe =
        json!({"tcpSocket": {"port": 9443}, "periodSeconds": 1, "failureThreshold": 1, "initialDelaySeconds": 3});
    spec["containers"][0]["readinessProbe"] = probe.clone();
    spec["containers"][0]["livenessProbe"] = probe;
    spec["terminationGracePeriodSeconds"] = json!(10);
    spec["topologySpreadConstraints"] = json!([{
        "maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {"matchLabels": {"app": "hook"}}, "matchLabelKeys": ["pod-template-hash"],
    }]);
    let mut deployment = workload("Deployment", "hook", spec);
    deployment["spec"]["replicas"] = json!(2);
    objects::document(&deployment)
}

fn stranger_pods() -> String {
    objects::document(&workload("DaemonSet", "stranger", pod_spec(&["sleep", STRANGER])))
}

fn workload(kind: &str, name: &str, pod: Value) -> Value {
    let labels = json!({"app": name});
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name, "namespace": "demo"}, "spec": spec})
}

fn wait_for_rollout(api: &ApiServer, workload: &str) {
    api.kubectl.must(&format!("rollout status {workload} --timeout 180s"));
}

fn pods(api: &ApiServer) -> Vec<Value> {
    api.kubectl.get("-n demo pods -l app=hook").unwrap()["items"].as_array().unwrap().clone()
}

fn address_of(pod: &Value) -> SocketAddr {
    SocketAddr::new(pod["status"]["podIP"].as_str().unwrap().parse().unwrap(), 9443)
}

/// Asserts that there is a webhook on each node, and that none has been restarted for a failed probe.
fn assert_probes_have_passed(api: &ApiServer) {
    let describe = |pod: &Value| {
        let container = &pod["status"]["containerStatuses"][0];
        format!("{} {} {}", pod["spec"]["nodeName"].as_str().unwrap(), container["ready"], container["restartCount"])
    };
    let mut described: Vec<_> = pods(api).iter().map(describe).collect();
    described.sort();
    assert_eq!(described, ["node-1 true 0", "node-2 true 0"]);
}

/// The lab's processes that have `argument`. The lab has a PID namespace of its own, so it sees no others.
fn processes(argument: &str) -> Vec<Pid> {
    let has_argument = |pid: &Pid| {
        let command = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        command.split('\0').any(|word| word == argument)
    };
    let names = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
    names.filter_map(|name| name.to_str()?.parse().ok()).map(Pid::from_raw).filter(has_argument).collect()
}

/// Dials each of `addresses` from the network of each of the processes `from`, all at once. True means connected.
fn dial_from(from: &[Pid], addresses: &[SocketAddr]) -> Vec<bool> {
    let dial = |pid: Pid, address: SocketAddr| {
        thread::spawn(move || {
            setns(File::open(format!("/proc/{pid}/ns/net")).unwrap(), CloneFlags::CLONE_NEWNET).unwrap();
            connects(address)
        })
    };
    let dials: Vec<_> = from.iter().flat_map(|pid| addresses.iter().map(|address| dial(*pid, *address))).collect();
    dials.into_iter().map(|dial| dial.join().unwrap()).collect()
}

const AGENTS: &str = "-n hookway-system daemonset/hookway-agent";
/// Arguments by which the processes of the agents, and those of the pods that should be refused, are found.
const AGENT: &str = "--role=agent";
const STRANGER: &str = "86401";
