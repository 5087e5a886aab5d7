//! What the operator is asked to do. Hookway never edits an API server's unit or manifest.

use std::net::SocketAddr;

use super::{EGRESS_FILE, LocalApiServer};
use crate::DEFAULT_NAMESPACE;

pub(super) const RESTART_STATIC_POD: &str = "
The API server's pod keeps the resolv.conf that it started with. For webhooks with a url of *.svc, restart it, one host at a time:

  sudo crictl stopp $(sudo crictl pods --quiet --state ready --name kube-apiserver)";

/// `host_flags` are those that every host needs, each after a space.
pub(super) fn next_steps(namespace: &str, host_flags: &str, has_own_ca: bool) -> String {
    let flag = namespace_flag(namespace);
    let ca = if has_own_ca { " and the CA" } else { "" };
    format!(
        "
Copy this binary{ca} to each other control-plane host, and run there:

  sudo ./hookway install host{flag}{host_flags}

If these hosts have no route to pods, copy it to each worker too, and run there:

  sudo ./hookway install agent{flag}
"
    )
}

/// `roots` is the CA, as PEM, if agents cannot learn it from the cluster.
pub(super) fn while_blocked(namespace: &str, gateway: Option<SocketAddr>, roots: Option<String>) -> String {
    let gateway = gateway.map_or("THIS-HOST".into(), |address| address.to_string());
    let told =
        roots.map(|roots| format!(" --server {gateway} --ca-file /dev/stdin <<EOF\n{roots}EOF")).unwrap_or_default();
    format!(
        "
Waiting for writes to work. If this host has no route to the webhook's pods, leave this running, copy this binary
to each worker, and run there:

sudo ./hookway install agent{}{told}
",
        namespace_flag(namespace)
    )
}

pub(super) fn egress(server: Option<&LocalApiServer>) -> String {
    let place = server
        .and_then(|server| server.definition.as_ref())
        .map(|path| format!(" ({})", path.display()))
        .unwrap_or_default();
    let replacing = server
        .and_then(|server| server.egress_file.as_ref())
        .map(|path| format!(", in place of the one that names {}", path.display()));
    let (replacing, is_pod) = (
        replacing.unwrap_or_default(),
        server.and_then(|server| server.definition.as_ref().map(|_| server.is_static_pod)),
    );
    let unit = format!(
        "
To send the API server's cluster traffic through Hookway, add this flag to ExecStart in its unit{place}{replacing}:

  --egress-selector-config-file={EGRESS_FILE}

and run: sudo systemctl daemon-reload && sudo systemctl restart kube-apiserver
"
    );
    let pod = format!(
        "
To send the API server's cluster traffic through Hookway, add these to its static pod{place}{replacing}. The kubelet then restarts it.

  command:
    - --egress-selector-config-file={EGRESS_FILE}
  volumeMounts:
    - {{name: hookway-egress, mountPath: {EGRESS_FILE}, readOnly: true}}
    - {{name: hookway-socket, mountPath: /run/hookway}}
  volumes:
    - {{name: hookway-egress, hostPath: {{path: {EGRESS_FILE}, type: File}}}}
    - {{name: hookway-socket, hostPath: {{path: /run/hookway, type: DirectoryOrCreate}}}}

`kubeadm upgrade` writes that manifest anew, so add them to apiServer.extraArgs and extraVolumes in the ConfigMap
kube-system/kubeadm-config too, once every host has Hookway.
"
    );
    match is_pod {
        _ if server.is_some_and(|server| server.uses_our_socket) => {
            "The API server uses the egress socket already.".into()
        }
        Some(true) => pod,
        Some(false) => unit,
        None => unit + &pod,
    }
}

fn namespace_flag(namespace: &str) -> String {
    if namespace == DEFAULT_NAMESPACE { String::new() } else { format!(" --namespace {namespace}") }
}
