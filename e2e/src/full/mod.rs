//! The full tier: real pods, under a real kubelet, containerd, kube-proxy, controller manager and scheduler.

pub(crate) mod image;
pub(crate) mod node;
mod product;

use serde_json::{Value, json};

pub use self::node::KubeNode;
pub use self::product::{image_test, product_image};
use crate::control_plane::ApiServer;
use crate::lab::Lab;
use crate::process::Process;

/// The controller manager and the scheduler, which stop on drop.
pub struct Controllers {
    _processes: [Process; 2],
}

impl Lab {
    /// Starts the scheduler, and a controller manager with only the controllers that pods need.
    pub fn controllers(&self, api: &ApiServer) -> Controllers {
        self.controllers_with(api, &[])
    }

    /// Starts the scheduler and the controller manager, with further controllers such as `garbagecollector`.
    pub fn controllers_with(&self, api: &ApiServer, more: &[&str]) -> Controllers {
        let start = |program: &str, flags: &[String]| {
            let mut command = api.host.command(program);
            command.args(["--kubeconfig", &api.kubectl.kubeconfig, "--leader-elect=false", "--secure-port=0"]);
            Process::spawn(program, command.args(flags))
        };
        let manager = [
            format!("--root-ca-file={}", self.pki.ca_file),
            format!("--flex-volume-plugin-dir={}", self.path("volume-plugins")),
            // The others start one by one, and nothing here needs them.
            format!("--controllers={}", [&[CONTROLLERS], more].concat().join(",")),
        ];
        Controllers { _processes: [start("kube-controller-manager", &manager), start("kube-scheduler", &[])] }
    }
}

/// The spec of a pod that runs `command`. The pod has busybox, Cargo's output in `/run/lab/bin`, and the lab's
/// certificates in `/run/lab/pki`.
pub fn pod_spec(command: &[&str]) -> Value {
    json!({
        "automountServiceAccountToken": false,
        "terminationGracePeriodSeconds": 0,
        "dnsPolicy": "Default",
        "containers": [{
            "name": "main",
            "image": image::NAME,
            "imagePullPolicy": "Never",
            "command": command,
            "volumeMounts": [
                {"name": "bin", "mountPath": "/run/lab/bin", "readOnly": true},
                {"name": "pki", "mountPath": "/run/lab/pki", "readOnly": true},
            ],
        }],
        "volumes": [
            {"name": "bin", "hostPath": {"path": "/run/lab/bin"}},
            {"name": "pki", "hostPath": {"path": "/run/lab/pki"}},
        ],
    })
}

const CONTROLLERS: &str =
    "daemonset,deployment,job,replicaset,endpointslice,nodelifecycle,serviceaccount,root-ca-cert-publisher";
