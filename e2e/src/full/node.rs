//! A real Kubernetes node on a host of the lab.

use std::process::Command;

use serde_json::{Value, json};

use super::image;
use crate::control_plane::ApiServer;
use crate::hookway::Hookway;
use crate::host::Host;
use crate::lab::Lab;
use crate::process::{Process, output};
use crate::programs::cni_dir;
use crate::wait::{eventually, holds};

/// containerd, kubelet and kube-proxy on a host, in PID and mount namespaces of their own.
pub struct KubeNode {
    pub host: Host,
    command: Command,
    process: Process,
}

impl Lab {
    /// Makes `host` a Node whose pods are in 10.244.`number`.0/24. `proxy_mode` is `nftables` or `iptables`.
    pub fn kube_node(&self, host: &Host, number: u8, api: &ApiServer, proxy_mode: &str) -> KubeNode {
        image::build_once();
        let name = &host.name;
        let dir = host.dir();
        self.write(&format!("{name}/cni/pods.conflist"), pod_network(number).to_string());
        let containerd = containerd_config(image::NAME, &format!("{dir}/cni"));
        let containerd = self.write(&format!("{name}/containerd.toml"), containerd);
        let kubelet = self.write(&format!("{name}/kubelet.json"), self.kubelet_config(&dir));
        let credentials = self.kubelet_kubeconfig(api, name);
        let admin = &api.kubectl.kubeconfig;

        let script = format!(
            "mkdir -p {dir}/lib /run/containerd /run/netns
            mount --bind \"$1\" /run/lab/bin
            mount --bind {dir}/lib /var/lib
            for dir in /var/log /run/containerd /run/netns; do mount -t tmpfs tmpfs $dir; done
            for dir in kernel vm; do mount --bind -o ro /proc/sys/$dir /proc/sys/$dir; done
            {FAKE_KUBELET_SYSCTLS}
            mount --make-rshared /
            containerd --config {containerd} &
            ctr --connect-timeout 60s version
            # The image outlasts a power cut, and importing it into a containerd that is recovering from one can hang.
            [ -e /var/lib/imported ] || ctr -n k8s.io images import {archive}
            touch /var/lib/imported
            kubelet --config {kubelet} --kubeconfig {credentials} --node-ip {ip} &
            kube-proxy --kubeconfig {admin} --proxy-mode {proxy_mode} --cluster-cidr 10.244.0.0/16 --oom-score-adj 0 \
                --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0 &
            wait",
            archive = image::ARCHIVE,
            ip = host.ip,
        );
        let mut command = host.command("unshare");
        command
            .args(["--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-ec", &script, "sh"])
            .arg(Hookway::binary().with_file_name(""));
        KubeNode { host: host.clone(), process: Process::spawn(&format!("kubelet-{name}"), &mut command), command }
    }

    fn kubelet_config(&self, dir: &str) -> String {
        let mut config = kubelet_config();
        config["authentication"] = json!({"x509": {"clientCAFile": self.pki.ca_file}});
        config["containerRuntimeEndpoint"] = json!("unix:///run/containerd/containerd.sock");
        config["resolvConf"] = json!("");
        config["clusterDNS"] = json!(["10.0.0.10"]);
        config["clusterDomain"] = json!("cluster.local");
        config["volumePluginDir"] = json!(format!("{dir}/volume-plugins"));
        config.to_string()
    }
}

impl KubeNode {
    #[track_caller]
    pub fn wait_until_ready(&self, api: &ApiServer) {
        eventually("the Node to be ready", || holds(self.readiness(api), |status| status == "True"));
    }

    /// Runs a script that must succeed in the node's mount namespace, where it can reach containerd.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        // `unshare` is itself in the node's mount namespace.
        let mut command = Command::new("nsenter");
        command.args(["--target", &self.process.id().to_string(), "--net", "--uts", "--mount", "sh", "-ec", script]);
        output(&mut command).unwrap_or_else(|error| panic!("on {}, `{script}` failed: {error}", self.host.name))
    }

    /// The status of the Node's Ready condition.
    pub fn readiness(&self, api: &ApiServer) -> String {
        let condition = r#"-o jsonpath={.status.conditions[?(@.type=="Ready")].status}"#;
        api.kubectl.run(&format!("get node {} {condition}", self.host.name)).unwrap_or_else(|error| error)
    }

    /// Simulates a power cut: every container dies, and only `/var/lib` survives.
    pub fn power_off(&mut self) {
        self.process.kill();
        // Cgroups are the one thing that namespaces do not take with them. Each can go once its processes have.
        let script = format!(
            "for id in $(ls {}/lib/containerd/io.containerd.runtime.v2.task/k8s.io); do
                for cgroup in /sys/fs/cgroup/k8s.io/$id /sys/fs/cgroup/*/k8s.io/$id; do
                    [ ! -d $cgroup ] || rmdir $cgroup
                done
            done
            ! ss -Hltn | grep :10250",
            self.host.dir()
        );
        eventually("the node's processes to be gone", || self.host.try_sh(&script));
    }

    pub fn power_on(&mut self) {
        self.process = Process::spawn(&format!("kubelet-{}", self.host.name), &mut self.command);
    }
}

impl Drop for KubeNode {
    fn drop(&mut self) {
        self.power_off();
    }
}

/// The settings without which a kubelet does not run in the lab, or would manage the real machine's resources.
pub(crate) fn kubelet_config() -> Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "cgroupsPerQOS": false,
        // kubeadm would drop an empty list.
        "enforceNodeAllocatable": ["none"],
        "failSwapOn": false,
        "oomScoreAdj": 0,
        "evictionHard": {"memory.available": "0%"},
        "imageGCHighThresholdPercent": 100,
        "nodeStatusUpdateFrequency": "2s",
        "featureGates": {"KubeletInUserNamespace": true},
    })
}

/// The CNI configuration of a node whose pods are in 10.244.`number`.0/24.
pub(crate) fn pod_network(number: u8) -> Value {
    json!({"cniVersion": "0.4.0", "name": "pods", "plugins": [{
        "type": "bridge",
        "bridge": "cni0",
        "isGateway": true,
        "ipam": {"type": "host-local", "subnet": format!("10.244.{number}.0/24"), "routes": [{"dst": "0.0.0.0/0"}]},
    }]})
}

/// containerd's configuration. It ends in the table of the CRI plugin, so that more of its keys can be appended.
pub(crate) fn containerd_config(sandbox_image: &str, cni_config_dir: &str) -> String {
    format!(
        r#"version = 2
        disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{sandbox_image}"
        restrict_oom_score_adj = true
        disable_apparmor = true
        disable_hugetlb_controller = true
        cni = {{ bin_dir = "{cni}", conf_dir = "{cni_config_dir}" }}"#,
        cni = cni_dir().unwrap(),
    )
}

/// A script that shows a kubelet the values that it wants for three sysctls. It would otherwise set them, and they
/// belong to the whole kernel.
pub(crate) const FAKE_KUBELET_SYSCTLS: &str = "
    for setting in kernel/panic:10 kernel/panic_on_oops:1 vm/overcommit_memory:1; do
        file=$(mktemp -p /var/log); echo ${setting#*:} > $file; mount --bind $file /proc/sys/${setting%:*}
    done";
