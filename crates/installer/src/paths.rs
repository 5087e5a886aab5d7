//! Where an install puts its files. Paths are as the host sees them, so `--root` is not part of them.

/// The settings of the host's unit.
pub(crate) const CONFIG: &str = "/etc/hookway/config.yaml";
/// The credentials with which the host's unit calls the API server.
pub(crate) const KUBECONFIG: &str = "/etc/hookway/kubeconfig";
/// The EgressSelectorConfiguration that points an API server at the egress socket.
pub(crate) const EGRESS_FILE: &str = "/etc/hookway/egress-selector.yaml";
/// The directory for the operator's sidecar definitions.
pub(crate) const SIDECAR_DIR: &str = "/etc/hookway/sidecars";
/// The record of what the install changed.
pub(crate) const JOURNAL: &str = "/etc/hookway/installed.json";
/// The CA that a host creates for itself while it cannot write one to the cluster.
pub(crate) const FIRST_CA_DIR: &str = "/var/lib/hookway/first-ca";
