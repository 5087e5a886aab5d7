//! What the caller has found out about the API server on this host.

use std::path::PathBuf;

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
