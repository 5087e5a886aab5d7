//! The guide for moving from CoreDNS, with real pods that resolve names throughout.

use hookway_e2e::dns::Upstream;
use hookway_e2e::full::{image_test, pod_spec};
use hookway_e2e::{Lab, eventually, guide_block, holds, objects};
use serde_json::json;

use crate::chart::{Cluster, WORK};

const GUIDE: &str = "docs/guides/coredns.md";

#[test]
#[ignore = "the full tier needs root"]
fn the_move_and_the_way_back_lose_no_query() {
    image_test(|lab| {
        let cluster = Cluster::start(lab, 1);
        let kubectl = &cluster.api.kubectl;
        Upstream::start(&cluster.api.host, "10.0.0.10");
        start_coredns(lab, &cluster);
        let values = json!({"dns": {
            "upstreams": ["10.0.0.10"],
            "hosts": "192.0.2.7 git.corp.test\n",
            "rewrites": ["app.corp.test=web.demo.svc"],
            "queryLog": true,
        }});
        std::fs::write(format!("{WORK}/dns-values.yaml"), values.to_string()).unwrap();

        // No lookup is repeated, so one lost packet shows. Each round ends with a line that says how it went.
        let script =
            "ask() { nslookup -type=a -retry=1 -timeout=3 $1. | grep -q \"Address: $2\" || result=\"lost $1\"; }
            while :; do
                result=ok
                ask web.demo.svc.cluster.local 10.96.0.50; ask app.corp.test 10.96.0.50
                ask git.corp.test 192.0.2.7; ask www.site.test 10.0.0.10
                echo $result; sleep 0.1
            done";
        let mut spec = pod_spec(&["sh", "-c", script]);
        spec["dnsPolicy"] = json!("None");
        spec["dnsConfig"] = json!({"nameservers": ["10.96.0.10"]});
        eventually("CoreDNS", || cluster.resolves_at("10.96.0.10"));
        for name in ["client-1", "client-2"] {
            let metadata = json!({"name": name, "namespace": "demo", "labels": {"app": "client"}});
            kubectl.apply(&objects::document(
                &json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}),
            ));
        }
        kubectl.must("-n demo wait --for condition=Ready pods -l app=client --timeout 90s");
        // This API server cannot reach the kubelet, so the logs are read on the node.
        let logs = |pods: &str| cluster.nodes[0].sh(&format!("cut -d ' ' -f 4- /var/log/pods/{pods}_*/*/0.log"));
        let rounds = || logs("demo_client-*");
        let keeps_resolving = || {
            let before = rounds().lines().count();
            eventually("further rounds", || holds(rounds().lines().count(), |now| *now > before + 20));
        };
        let follow = |heading: &str, index: usize| {
            cluster.sh(&guide_block(GUIDE, heading, index).replace(" --wait", " --wait --timeout 90s")).unwrap();
            keeps_resolving();
        };
        let wait_until_gone = |label: &str| {
            eventually(label, || {
                holds(kubectl.must(&format!("-n kube-system get pods -o name -l {label}")), String::is_empty)
            });
            keeps_resolving();
        };

        keeps_resolving();
        follow("Install beside CoreDNS", 0);
        follow("Take over the address", 0);
        eventually("Hookway to get the queries", || {
            holds(logs("kube-system_hookway-*"), |log| log.contains("www.site.test"))
        });
        follow("Take over the address", 1);
        wait_until_gone("k8s-app=kube-dns");
        follow("Go back", 0);
        follow("Go back", 1);
        wait_until_gone("app.kubernetes.io/name=hookway");

        let rounds = rounds();
        let lost: Vec<_> = rounds.lines().filter(|line| *line != "ok").collect();
        println!("{} of {} queries were lost", lost.len(), rounds.lines().count() * 4);
        assert_eq!(lost, [""; 0]);
    });
}

/// Runs CoreDNS behind the Service `kube-dns`, with the names and the ports that kubeadm gives them.
fn start_coredns(lab: &Lab, cluster: &Cluster) {
    let corefile = ".:53 {
        rewrite name app.corp.test web.demo.svc.cluster.local
        hosts {\n 192.0.2.7 git.corp.test\n fallthrough\n }
        kubernetes cluster.local
        forward . 10.0.0.10
        ready
    }";
    lab.write("coredns/Corefile", corefile);
    cluster.sh(&format!("cp \"$(command -v coredns)\" {}", lab.path("coredns"))).unwrap();
    let mut spec = pod_spec(&["/coredns/coredns", "-conf", "/coredns/Corefile"]);
    spec["automountServiceAccountToken"] = json!(true);
    spec["volumes"] = json!([{"name": "coredns", "hostPath": {"path": lab.path("coredns")}}]);
    spec["containers"][0]["volumeMounts"] = json!([{"name": "coredns", "mountPath": "/coredns"}]);
    spec["containers"][0]["readinessProbe"] = json!({"httpGet": {"path": "/ready", "port": 8181}, "periodSeconds": 1});
    let labels = json!({"k8s-app": "kube-dns"});
    let metadata = |name| json!({"name": name, "namespace": "kube-system"});
    let template = json!({"metadata": {"labels": labels}, "spec": spec});
    let deployment = json!({"selector": {"matchLabels": labels}, "template": template});
    let ports =
        json!([{"name": "dns", "port": 53, "protocol": "UDP"}, {"name": "dns-tcp", "port": 53, "protocol": "TCP"}]);
    let service = json!({"clusterIP": "10.96.0.10", "selector": labels, "ports": ports});
    let kubectl = &cluster.api.kubectl;
    kubectl.apply(&objects::namespace("kube-system"));
    kubectl.must("create clusterrolebinding coredns --clusterrole cluster-admin --serviceaccount kube-system:default");
    for object in [
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata("coredns"), "spec": deployment}),
        json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata("kube-dns"), "spec": service}),
    ] {
        kubectl.apply(&objects::document(&object));
    }
}
