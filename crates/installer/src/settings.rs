//! The settings of a unit that the installer needs to know, and the parser that the binary supplies for them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::Result;

/// The parser with which Hookway reads its settings when it starts.
///
/// The binary implements this. The installer has no parser of its own, so it cannot disagree with the unit about what a
/// setting means or what its default is.
pub trait SettingsParser: Sync {
    /// Parses `text`, which is about to become the configuration file at `path`.
    fn parse_config(&self, path: &Path, text: &str) -> Result<HostSettings>;

    /// Works out where the admin server of a running Hookway listens, from its flags, variables and configuration file.
    fn admin_addresses(&self, command: &ProcessCommand) -> Result<AdminAddresses>;
}

/// The settings in the host's configuration file that affect an install.
#[derive(Debug, Default)]
pub struct HostSettings {
    pub namespace: String,
    pub cluster_domain: String,
    /// The address on which the host serves DNS over UDP and TCP. It is `None` if the host does not.
    pub dns_address: Option<SocketAddr>,
    /// Whether `capture` is on.
    pub captures: bool,
    /// The value of `ca-dir`, which may be relative to the unit's working directory.
    pub ca_dir: Option<PathBuf>,
    /// Whether the operator supplies the CA or the certificates, so that no CA is kept in a Secret.
    pub has_own_ca: bool,
    /// The roots of the certificate that the operator supplies, if there is one. The path may be relative too.
    pub ca_file: Option<PathBuf>,
    /// Whether the host runs the proxy role.
    pub runs_proxy: bool,
    /// Whether the host's gateway listens for tunnels.
    pub accepts_agents: bool,
    /// Whether the host runs an injector that registers itself.
    pub registers_injector: bool,
}

/// How a running process was started.
#[derive(Debug)]
pub struct ProcessCommand {
    /// The command line, beginning with the program's name.
    pub arguments: Vec<OsString>,
    pub environment: BTreeMap<String, String>,
    /// The directory from which the process's relative paths start.
    pub working_dir: PathBuf,
}

/// Where a process's admin server listens.
#[derive(Debug, PartialEq)]
pub struct AdminAddresses {
    /// The value of `admin-listen`, which may be a wildcard address. It is `None` if that is off.
    pub tcp: Option<SocketAddr>,
    /// The absolute path of `admin-socket`, if that is set.
    pub socket: Option<PathBuf>,
}
