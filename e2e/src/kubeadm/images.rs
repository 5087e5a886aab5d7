//! The images that kubeadm's manifests name, packed from the lab's own programs.

use std::process::Command;

use serde_json::json;

use crate::full::image;
use crate::lab::Lab;
use crate::process::output;

/// The archives of the images that a kubeadm cluster runs.
pub(super) struct Images {
    /// The name of the image of pod sandboxes, which containerd has to be told.
    pub(super) pause: String,
    /// What every node needs.
    pub(super) for_all: Vec<String>,
    /// What only the control-plane host needs.
    pub(super) for_control_plane: Vec<String>,
}

impl Images {
    /// Packs each image under the name that kubeadm has for it in Kubernetes `version`.
    pub(super) fn pack(lab: &Lab, version: &str) -> Self {
        let listed =
            output(Command::new("kubeadm").args(["config", "images", "list", "--kubernetes-version", version]));
        let listed = listed.unwrap();
        let name_of = |component: &str| listed.lines().find(|name| name.contains(&format!("/{component}:"))).unwrap();
        let pack = |component: &str, fill: &str, entrypoint: &[&str]| {
            let archive = lab.path(&format!("{component}.tar"));
            image::pack(name_of(component), fill, json!({"Entrypoint": entrypoint}), &archive);
            archive
        };

        image::build_once();
        let for_all = vec![
            image::ARCHIVE.into(),
            pack("pause", "add_programs busybox", &["busybox", "sleep", "86400"]),
            pack("kube-proxy", KUBE_PROXY, &["kube-proxy"]),
        ];
        let for_control_plane = ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "coredns"]
            .map(|program| pack(program, &format!("add_programs {program}"), &[program]));
        Self { pause: name_of("pause").into(), for_all, for_control_plane: for_control_plane.into() }
    }
}

/// kube-proxy runs iptables, which loads a library for each kind of match and target.
const KUBE_PROXY: &str = "add_programs kube-proxy iptables iptables-save iptables-restore
    add_programs ip6tables ip6tables-save ip6tables-restore
    cp -rL --parents $(find /usr/lib /usr/lib64 -maxdepth 2 -name xtables) /etc/protocols .
    add_libraries $(find usr -path '*/xtables/*')";
