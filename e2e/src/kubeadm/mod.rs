//! A cluster made by the real `kubeadm init` and `kubeadm join`, on machines that boot systemd.
//!
//! The certificates, kubeconfigs, static pods, kube-proxy and CoreDNS are kubeadm's own. The cluster differs from a
//! stock one only where the lab forces it to, and each such setting has its reason beside it.

mod images;
mod node;

use std::thread;

use serde_json::json;

use self::images::Images;
use crate::control_plane::ETCD;
use crate::full::node::kubelet_config;
use crate::objects::document;
use crate::{Host, Kubectl, Lab, Machine, dns, eventually, holds};

/// A control-plane host and one worker, which reach each other and each other's pods.
pub struct KubeadmCluster {
    /// `cp-0`, whose pods are in 10.244.0.0/24.
    pub control_plane: Machine,
    /// `node-1`, whose pods are in 10.244.1.0/24.
    pub worker: Machine,
    /// kubectl on the control-plane host, with a copy of kubeadm's `admin.conf`.
    pub kubectl: Kubectl,
    /// The host of the site's nameserver, which answers every name with its own address.
    pub nameserver: Host,
}

impl KubeadmCluster {
    /// Makes the cluster, and waits until both nodes, kube-proxy and CoreDNS are ready.
    pub fn start(lab: &Lab) -> Self {
        let nameserver = lab.bare_worker(9);
        let nameserver_ip = nameserver.ip.to_string();
        dns::Upstream::start(&nameserver, &nameserver_ip);
        lab.restart_etcd();
        // Without a version, kubeadm would ask the internet for the latest.
        let version = nameserver.sh("kubeadm version --output short");
        let images = Images::pack(lab, &version);

        let control_plane = node::boot(lab, lab.control_plane_host(0), 0, &nameserver_ip, &images.pause);
        let worker = node::boot(lab, lab.bare_worker(1), 1, &nameserver_ip, &images.pause);
        for host in [&worker.host, &nameserver] {
            host.sh(&format!("ip route add 10.244.0.0/24 via {}", control_plane.host.ip));
        }
        for host in [&control_plane.host, &nameserver] {
            host.route_to_pods_of(&worker.host);
        }
        import(&control_plane, &[&images.for_all[..], &images.for_control_plane].concat());

        let config = lab.write("kubeadm.yaml", configuration(&version));
        thread::scope(|scope| {
            scope.spawn(|| import(&worker, &images.for_all));
            // The preflight checks would load kernel modules, and refuse the lab's cgroups and its old etcd.
            control_plane.sh(&format!("kubeadm init --config {config} --skip-phases preflight,addon/coredns"));
        });
        let kubectl = Kubectl::new(&control_plane.host, format!("{}/.kube/config", control_plane.host.dir()));
        control_plane.sh(&format!("install -D -m 600 /etc/kubernetes/admin.conf {}", kubectl.kubeconfig));

        // A CoreDNS that starts before kube-proxy has written its rules waits 30 s for its first connection.
        eventually("kube-proxy", || control_plane.host.connect("10.96.0.1:443"));
        // The lab's CoreDNS is older than the cache's option `disable`.
        control_plane.sh(&format!(
            "kubeadm init phase addon coredns --config {config} --print-manifest |
                 sed -E '/disable (success|denial)/d' | kubectl apply --validate=false -f -"
        ));
        // As in a stock cluster, both of its pods go to the first node, before a worker joins.
        eventually("CoreDNS's pods to be scheduled", || {
            let nodes = "-n kube-system get pods -l k8s-app=kube-dns -o jsonpath={.items[*].spec.nodeName}";
            holds(kubectl.run(nodes)?, |nodes| nodes == "cp-0 cp-0")
        });

        let join = control_plane.sh("kubeadm token create --print-join-command");
        worker.sh(&format!("{join} --skip-phases preflight"));
        kubectl.must("wait --for condition=Ready --timeout 90s node/cp-0 node/node-1");
        kubectl.must("-n kube-system rollout status --timeout 90s daemonset/kube-proxy deployment/coredns");
        // A kubelet may create its Lease some seconds after its Node is ready.
        eventually("the nodes' Leases", || kubectl.run("-n kube-node-lease get leases cp-0 node-1"));
        Self { control_plane, worker, kubectl, nameserver }
    }

    /// Runs `change`, which edits the API server's manifest, and waits until the kubelet has replaced the API server.
    pub fn restarting_api_server<T>(&self, change: impl FnOnce() -> T) -> T {
        let machine = &self.control_plane;
        let old = machine.sh("grep -lsx kube-apiserver /proc/[0-9]*/comm | cut -d/ -f3");
        let result = change();
        eventually("the kubelet to stop the API server", || {
            holds(machine.sh("ss -Hltnp sport 6443"), |listeners| !listeners.contains(&format!("pid={old},")))
        });
        // It has stopped listening, but would serve its open watches until the kubelet kills it 30 s later.
        machine.sh(&format!("kill -KILL {old} || true"));
        eventually("the API server to be ready", || self.kubectl.run("get --raw /readyz"));
        result
    }
}

fn import(machine: &Machine, archives: &[String]) {
    for archive in archives {
        machine.sh(&format!("ctr -n k8s.io images import {archive}"));
    }
}

/// The file for `kubeadm init --config`.
fn configuration(version: &str) -> String {
    // On busy cores, or while the only API server restarts, these two would lose their Leases and exit.
    let without_election = json!({"extraArgs": [{"name": "leader-elect", "value": "false"}]});
    let cluster = json!({
        "apiVersion": "kubeadm.k8s.io/v1beta4",
        "kind": "ClusterConfiguration",
        "kubernetesVersion": version,
        "networking": {"podSubnet": "10.244.0.0/16"},
        // The lab's etcd is older than the flags in kubeadm's manifest for it.
        "etcd": {"external": {"endpoints": [ETCD]}},
        "controllerManager": without_election,
        "scheduler": without_election,
    });
    let mut kubelet = kubelet_config();
    kubelet["cgroupDriver"] = json!("cgroupfs");
    let kube_proxy = json!({
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        // The size of the conntrack table belongs to the whole kernel.
        "conntrack": {"maxPerCore": 0},
    });
    [cluster, kubelet, kube_proxy].iter().map(document).collect()
}
