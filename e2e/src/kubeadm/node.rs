//! A machine as it is before kubeadm runs there: systemd-resolved, containerd, a CNI network and the kubelet's unit.

use serde_json::json;

use crate::full::node::{FAKE_KUBELET_SYSCTLS, containerd_config, pod_network};
use crate::{Hookway, Host, Lab, Machine};

/// Boots `host` and prepares it for kubeadm. Its pods will be in 10.244.`number`.0/24.
pub(super) fn boot(lab: &Lab, host: Host, number: u8, nameserver: &str, pause_image: &str) -> Machine {
    let machine = Machine::boot(lab, host);
    isolate(&machine);
    // systemd-resolved would take the nameserver of this file as a further one, until its first restart.
    machine.sh("rm /etc/resolv.conf");
    machine.start_resolved(&[nameserver]);
    machine.allow_packages();

    let write = |path: &str, content: &str| {
        machine.sh(&format!("install -D -m 644 {} {path}", lab.write("staged", content)));
    };
    write("/etc/cni/net.d/pods.conflist", &pod_network(number).to_string());
    // The machine's cgroup has no controllers, so a container's limits could not be set.
    let containerd = containerd_config(pause_image, "/etc/cni/net.d") + "\ndisable_cgroup = true\n";
    write("/etc/containerd/config.toml", &containerd);
    write("/etc/systemd/system/containerd.service", CONTAINERD_UNIT);
    write("/etc/systemd/system/kubelet.service", KUBELET_UNIT);
    write("/etc/systemd/system/kubelet.service.d/10-kubeadm.conf", KUBELET_DROP_IN);
    machine.sh(&format!(
        r#"for program in containerd kubelet; do
            path=$(command -v $program); [ "$path" = /usr/local/bin/$program ] || ln -s "$path" /usr/local/bin/
        done
        mount --bind "$(dirname {hookway})" /run/lab/bin
        echo 1 > /proc/sys/net/ipv4/ip_forward
        systemctl daemon-reload; systemctl start containerd"#,
        hookway = json!(Hookway::binary()),
    ));
    machine
}

/// Keeps what the kubelet and its pods change away from the real machine.
///
/// Pods' volumes create directories under `/usr`. Of the sysctls, only those of the machine's own network become
/// writable.
fn isolate(machine: &Machine) {
    machine.sh(&format!(
        "for path in /usr/lib /usr/libexec; do
            mkdir -p {own}/upper$path {own}/work$path
            mount -t overlay -o lowerdir=$path,upperdir={own}/upper$path,workdir={own}/work$path overlay $path
        done
        mount --bind /proc/sys/net /proc/sys/net; mount -o remount,bind,rw /proc/sys/net
        {FAKE_KUBELET_SYSCTLS}
        mount --make-rshared /",
        own = machine.host.dir(),
    ));
}

const CONTAINERD_UNIT: &str = "\
[Service]
Type=notify
ExecStart=/usr/local/bin/containerd
Delegate=yes
KillMode=process
";

const KUBELET_UNIT: &str = "\
[Unit]
StartLimitIntervalSec=0

[Service]
ExecStart=/usr/local/bin/kubelet
Restart=always
RestartSec=1
";

/// The settings that kubeadm's package adds to the kubelet's unit. kubeadm writes the files that they name.
const KUBELET_DROP_IN: &str = "\
[Service]
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
ExecStart=
ExecStart=/usr/local/bin/kubelet --config=/var/lib/kubelet/config.yaml --kubeconfig=/etc/kubernetes/kubelet.conf \\
  --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf $KUBELET_KUBEADM_ARGS
";
