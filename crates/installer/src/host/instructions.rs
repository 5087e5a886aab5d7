//! The instructions that an install prints. Hookway never edits an API server's unit or manifest itself.

use std::net::SocketAddr;

use hookway_base::text::shell_word;
use hookway_cluster::ClusterDomain;
use hookway_cluster::well_known::{DEFAULT_NAMESPACE, RUNTIME_DIR};

use super::options::{HostInstall, HostOptions, LocalApiServer};
use crate::binary::Binary;
use crate::paths::EGRESS_FILE;
use crate::settings::HostSettings;

/// How to make an API server in a static pod see a changed resolver.
pub(super) const RESTART_STATIC_POD: &str = "
The API server's pod keeps the resolv.conf that it started with. For webhooks with a url of *.svc, restart it, \
one host at a time:

  sudo crictl stopp $(sudo crictl pods --quiet --state ready --name kube-apiserver)";

/// The warning for a machine that is not a control-plane host.
pub(super) const NO_API_SERVER: &str = "\
warning: no API server was found on this host, and Hookway helps only an API server on its own host. \
On a worker, use `hookway install agent`. For a managed control plane, see docs/guides/relay.md.";

/// The explanation of a write that got no answer. The installer gives up before the API server would name the webhook.
pub(super) const WRITE_TIMED_OUT: &str =
    "A write that times out is usually waiting for a webhook that cannot be reached. `hookway doctor` names it.";

/// How to install the other control-plane hosts like this one, and the workers.
pub(super) fn for_other_hosts(
    install: &HostInstall,
    options: &HostOptions,
    settings: &HostSettings,
    ca_dir: Option<&str>,
    binary: Binary,
) -> String {
    let mut host_flags = String::new();
    if let Some(kubeconfig) = &install.kubeconfig {
        host_flags += &flag("kubeconfig", &kubeconfig.to_string_lossy());
    }
    if let Some(context) = install.admin.context() {
        host_flags += &flag("context", context);
    }
    if settings.cluster_domain != ClusterDomain::default().as_str() {
        host_flags += &flag("cluster-domain", &settings.cluster_domain);
    }
    if let Some(ca_dir) = ca_dir {
        host_flags += &flag("ca-dir", ca_dir);
    }
    if let Some(roles) = &options.roles {
        host_flags += &flag("role", roles);
    }
    if let Some(capture) = &install.capture {
        host_flags += &flag("capture", capture);
    }
    if install.egress {
        host_flags += " --egress";
    }
    let namespace_flag = namespace_flag(&settings.namespace);
    let and_the_ca = if settings.has_own_ca { ", copy the CA there" } else { "" };
    let bring = binary.how_to_bring();
    let hookway = binary.command();
    let for_hosts = format!(
        "
Next, {bring} each other control-plane host{and_the_ca}, and run there:

  sudo {hookway} install host{namespace_flag}{host_flags}
"
    );
    if !settings.accepts_agents {
        return for_hosts;
    }
    format!(
        "{for_hosts}
If these hosts have no route to pods, {bring} each worker too, and run there:

  sudo {hookway} install agent{namespace_flag} --wait 1m
"
    )
}

/// How to install agents while the cluster refuses writes.
///
/// `roots` is the trust bundle in PEM, if it could be read. Agents may be unable to find it in the cluster.
pub(super) fn while_writes_fail(
    settings: &HostSettings,
    gateway: Option<SocketAddr>,
    roots: Option<String>,
    binary: Binary,
) -> String {
    if !settings.accepts_agents {
        return "Waiting for writes to work. This host accepts no agents, so they cannot help. \
                `hookway doctor` names the webhook and the remedy."
            .into();
    }
    let bring = binary.how_to_bring();
    let hookway = binary.command();
    let namespace_flag = namespace_flag(&settings.namespace);
    let gateway = gateway.map_or("THIS-HOST".into(), |address| address.to_string());
    let gateway_flags = match roots {
        Some(roots) => format!(" --server {gateway} --ca-file /dev/stdin <<EOF\n{roots}EOF"),
        None => String::new(),
    };
    format!(
        "
Waiting for writes to work. If this host has no route to the webhook's pods, leave this running,
{bring} each worker, and run there:

sudo {hookway} install agent{namespace_flag} --wait 1m{gateway_flags}
"
    )
}

/// How to make the API server use the egress socket. If it is not known how the server is started, both ways are given.
pub(super) fn for_egress(server: Option<&LocalApiServer>) -> String {
    let Some(server) = server else { return egress_for_unit("") + &egress_for_static_pod("") };
    if server.uses_our_socket {
        return "The API server uses the egress socket already.".into();
    }
    let mut details = String::new();
    if let Some(definition) = &server.definition {
        details += &format!(" ({})", definition.display());
    }
    if let Some(egress_file) = &server.egress_file {
        details += &format!(", in place of the one that names {}", egress_file.display());
    }
    if server.definition.is_none() {
        egress_for_unit(&details) + &egress_for_static_pod(&details)
    } else if server.is_static_pod {
        egress_for_static_pod(&details)
    } else {
        egress_for_unit(&details)
    }
}

fn egress_for_unit(details: &str) -> String {
    format!(
        "
To send the API server's cluster traffic through Hookway, add this flag to ExecStart in its unit{details}:

  --egress-selector-config-file={EGRESS_FILE}

and run: sudo systemctl daemon-reload && sudo systemctl restart kube-apiserver
"
    )
}

fn egress_for_static_pod(details: &str) -> String {
    format!(
        "
To send the API server's cluster traffic through Hookway, add these to its static pod{details}. \
The kubelet then restarts it.

  command:
    - --egress-selector-config-file={EGRESS_FILE}
  volumeMounts:
    - {{name: hookway-egress, mountPath: {EGRESS_FILE}, readOnly: true}}
    - {{name: hookway-socket, mountPath: {RUNTIME_DIR}}}
  volumes:
    - {{name: hookway-egress, hostPath: {{path: {EGRESS_FILE}, type: File}}}}
    - {{name: hookway-socket, hostPath: {{path: {RUNTIME_DIR}, type: DirectoryOrCreate}}}}

`kubeadm upgrade` writes that manifest anew, so add them to apiServer.extraArgs and extraVolumes in the ConfigMap
kube-system/kubeadm-config too, once every host has Hookway.
"
    )
}

fn namespace_flag(namespace: &str) -> String {
    if namespace == DEFAULT_NAMESPACE { String::new() } else { flag("namespace", namespace) }
}

/// A flag and its value as they are typed in a shell, with a space in front.
fn flag(name: &str, value: &str) -> String {
    format!(" --{name} {}", shell_word(value))
}
