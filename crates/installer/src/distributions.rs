//! Where each Kubernetes distribution keeps its kubeconfigs, when its data directory is the default one.
//!
//! docs/reference/distributions.md lists the same paths, and says which of them were tested.

use std::path::Path;

use crate::machine::Machine;

/// The administrator's kubeconfig that this host's distribution wrote, if there is one.
pub fn find_admin_kubeconfig() -> Option<&'static Path> {
    ADMIN_KUBECONFIGS.iter().map(Path::new).find(|path| path.exists())
}

/// The kubeconfig of the kubelet on `machine`, if it is in one of the usual places.
pub(crate) fn find_kubelet_kubeconfig(machine: &Machine) -> Option<&'static str> {
    KUBELET_KUBECONFIGS.into_iter().find(|path| machine.locate(path).exists())
}

/// Whether `machine` runs a kubelet, or is about to.
pub(crate) fn has_kubelet(machine: &Machine) -> bool {
    let has_dir = KUBELET_DIRS.iter().any(|path| machine.locate(path).exists());
    has_dir || find_kubelet_kubeconfig(machine).is_some()
}

/// In order: kubeadm, Kubernetes the Hard Way, k3s, RKE2, k0s and MicroK8s.
pub(crate) const KUBELET_KUBECONFIGS: [&str; 6] = [
    "/etc/kubernetes/kubelet.conf",
    "/var/lib/kubelet/kubeconfig",
    "/var/lib/rancher/k3s/agent/kubelet.kubeconfig",
    "/var/lib/rancher/rke2/agent/kubelet.kubeconfig",
    "/var/lib/k0s/kubelet.conf",
    "/var/snap/microk8s/current/credentials/kubelet.config",
];
/// In the same order.
const ADMIN_KUBECONFIGS: [&str; 6] = [
    "/etc/kubernetes/admin.conf",
    "/root/admin.kubeconfig",
    "/etc/rancher/k3s/k3s.yaml",
    "/etc/rancher/rke2/rke2.yaml",
    "/var/lib/k0s/pki/admin.conf",
    "/var/snap/microk8s/current/credentials/client.config",
];
/// Directories that a kubelet has before it has joined a cluster, or when its kubeconfig is somewhere else.
const KUBELET_DIRS: [&str; 3] = ["/var/lib/kubelet", "/etc/kubernetes/manifests", "/var/lib/k0s/kubelet"];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_k0s_controller_has_a_kubelet_only_if_it_is_a_worker_too() {
        let root = tempfile::tempdir().unwrap();
        let mut machine = Machine::open(Some(root.path()), false).unwrap();
        machine.write("/var/lib/k0s/pki/admin.conf", "", 0o600).unwrap();
        assert!(!has_kubelet(&machine));
        machine.write("/var/lib/k0s/kubelet.conf", "", 0o600).unwrap();
        assert!(has_kubelet(&machine));
    }
}
