//! What the caller of `hookway install host` has chosen, and what it has found out about the API server.

use std::path::PathBuf;
use std::time::Duration;

use hookway_cluster::ClusterDomain;
use hookway_cluster::api::Connection;

/// The choices for an install or an upgrade on a control-plane host.
///
/// `namespace`, `domain` and `ca_dir` go into the first configuration file. After that, the file decides them.
pub struct HostInstall {
    /// A connection to the cluster with an administrator's credentials.
    pub admin: Connection,
    /// The `--kubeconfig` of `admin`, if one was given. It is only repeated in the instructions for other hosts.
    pub kubeconfig: Option<PathBuf>,
    /// The namespace of Hookway's own objects.
    pub namespace: String,
    /// The cluster's DNS domain.
    pub domain: ClusterDomain,
    /// The directory of the operator's own CA. Such a CA is never published in a Secret.
    pub ca_dir: Option<PathBuf>,
    /// The value of `--capture`. `None` keeps the configured value, or on a first install lets the installer choose.
    pub capture: Option<String>,
    /// Whether the API server already reaches the Services that it calls. It is `None` if no webhook shows that.
    pub reaches_services: Option<bool>,
    /// The API server on this host, if one was found.
    pub api_server: Option<LocalApiServer>,
    /// Whether to write an egress configuration for the API server too.
    pub egress: bool,
    /// How long to wait for the cluster to accept writes.
    pub wait: Duration,
    /// The port to which agents connect, for the instructions.
    pub tunnel_port: u16,
}

/// The further choices for [`HostInstall::run`].
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct HostOptions {
    /// The value of `--role`, with commas. `None` keeps the configured roles, or on a first install takes all of them.
    pub roles: Option<String>,
}

impl HostOptions {
    /// Whether `--role` was given, and does not include `role`.
    pub(super) fn leaves_out(&self, role: &str) -> bool {
        self.roles.as_ref().is_some_and(|roles| !roles.split(',').any(|given| given == role || given == "all"))
    }
}

/// The kube-apiserver process that runs on the host which is being changed.
pub struct LocalApiServer {
    /// The static pod manifest or the systemd unit that starts it.
    pub definition: Option<PathBuf>,
    /// Whether the kubelet runs it from a manifest, as under kubeadm.
    pub is_static_pod: bool,
    /// The user that it runs as.
    pub uid: u32,
    /// The `--egress-selector-config-file` of the running process.
    pub egress_file: Option<PathBuf>,
    /// The `--egress-selector-config-file` in `definition`. It can differ from `egress_file` until the next restart.
    pub next_egress_file: Option<PathBuf>,
    /// Whether its egress configuration sends cluster traffic to Hookway's egress socket.
    pub uses_our_socket: bool,
}
