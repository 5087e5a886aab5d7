//! The settings of an agent.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use hookway_base::Shutdown;
use hookway_cluster::api::Connection;

use crate::io::deny_list::DenyList;
use crate::io::dial::Mark;
use crate::io::stream::TunnelBudget;

/// The settings of an [`Agent`](crate::Agent).
pub struct AgentOptions {
    /// The API server, from which the gateways and their roots are read. Without it, the agent relies on `servers` and
    /// `ca_file`.
    pub api: Option<Connection>,
    /// The namespace of the gateways' Leases, and of the ConfigMap with their roots.
    pub namespace: String,
    /// The gateways to dial, each as `host:port`, or as `name@host:port` to send that TLS server name. If there are any,
    /// the Leases are not read.
    pub servers: Vec<String>,
    /// A file with roots by which to verify gateways. It is read again when it changes.
    pub ca_file: Option<PathBuf>,
    pub proof: Proof,
    /// The node that the agent expects to be on. It is only a check: enrolment fails if `proof` shows another node.
    pub node_name: Option<String>,
    /// The directory in which the agent keeps `agent.json`.
    pub state_dir: PathBuf,
    /// The only port that gateways may have the agent dial on loopback.
    pub kubelet_port: u16,
    /// The most connections in one tunnel at a time.
    pub streams: u32,
    /// The addresses that the agent never dials for a gateway.
    pub guard: DenyList,
    /// The firewall mark on the agent's dials, which exempts them from capture.
    pub mark: Mark,
    /// How long a half-closed connection may stay silent before it is reset.
    pub half_close_timeout: Duration,
    /// The memory budget for data that has arrived through tunnels and has not been passed on yet.
    pub budget: Arc<TunnelBudget>,
    pub shutdown: Shutdown,
}

/// How an agent proves which node it is on. The proof is read again for each use, because something else renews it.
#[derive(Clone)]
pub enum Proof {
    /// The agent enrols with the client certificate in the kubelet's kubeconfig.
    Kubelet(Box<Connection>),
    /// The agent enrols with this file's ServiceAccount token, which is bound to the agent's pod.
    Token(PathBuf),
    /// The agent does not enrol, because the operator provides its certificate and key.
    Given { certificate: PathBuf, key: PathBuf },
}
