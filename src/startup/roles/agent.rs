//! Starting the agent role.

use std::sync::Arc;

use anyhow::{Error, Result, bail, ensure};
use hookway_cluster::well_known::DEFAULT_TUNNEL_PORT;
use hookway_proxy::{Agent, AgentOptions, Proof, TunnelBudget};

use crate::startup::certificates::provided_identity;
use crate::startup::context::StartupContext;

/// Starts the agent. If the process is a gateway too, the two share `budget`.
pub(in crate::startup) async fn start(context: &StartupContext<'_>, budget: Arc<TunnelBudget>) -> Result<Arc<Agent>> {
    let settings = context.settings;
    let proof = if let Some((certificate, key)) = provided_identity(settings)? {
        Proof::Given { certificate: certificate.into(), key: key.into() }
    } else if let Some(path) = &settings.token_file {
        Proof::Token(path.clone())
    } else if let Some(api) = &context.api {
        Proof::Kubelet(Box::new(api.clone()))
    } else {
        bail!("an agent must prove which node it is; give --kubeconfig or --token-file");
    };
    ensure!(
        context.api.is_some() || (!settings.server.is_empty() && settings.ca_file.is_some()),
        "with no cluster, an agent needs --server and --ca-file"
    );
    let options = AgentOptions {
        api: context.api.clone(),
        namespace: settings.namespace.clone(),
        servers: settings.server.iter().map(|server| server.with_default_port(DEFAULT_TUNNEL_PORT)).collect(),
        ca_file: settings.ca_file.clone(),
        proof,
        node_name: settings.node_name.clone(),
        state_dir: settings.state_dir(),
        kubelet_port: settings.kubelet_port,
        streams: settings.tunnel_streams,
        guard: context.deny_list(),
        mark: settings.mark,
        half_close_timeout: settings.half_close_timeout,
        budget,
        shutdown: context.shutdown.clone(),
    };
    Agent::start_on(options, context.health, context.data_path).await.map_err(Error::msg)
}
