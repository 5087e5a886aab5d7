use std::sync::Arc;

use anyhow::{Error, Result, bail, ensure};
use hookway_proxy::{Agent, AgentOptions, Budget, Proof};

use crate::settings::TUNNEL_PORT;
use crate::startup::certificates::given_pair;
use crate::startup::context::Context;
use crate::startup::listeners::Bound;

impl Context<'_> {
    pub(in crate::startup) async fn start_agent(&self, bound: &Bound, budget: &Arc<Budget>) -> Result<Arc<Agent>> {
        let settings = self.settings;
        let proof = match (given_pair(settings)?, &settings.token_file, &self.api) {
            (Some((certificate, key)), ..) => Proof::Given { certificate: certificate.into(), key: key.into() },
            (None, Some(path), _) => Proof::Token(path.clone()),
            (None, None, Some(api)) => Proof::Kubelet(Box::new(api.clone())),
            (None, None, None) => bail!("an agent must prove which node it is; give --kubeconfig or --token-file"),
        };
        ensure!(
            self.api.is_some() || (!settings.server.is_empty() && settings.ca_file.is_some()),
            "with no cluster, an agent needs --server and --ca-file"
        );
        let options = AgentOptions {
            api: self.api.clone(),
            namespace: settings.namespace.clone(),
            servers: settings.server.iter().map(|server| server.or_port(TUNNEL_PORT)).collect(),
            ca_file: settings.ca_file.clone(),
            proof,
            node_name: settings.node_name.clone(),
            state_dir: settings.state_dir(),
            kubelet_port: settings.kubelet_port,
            streams: settings.tunnel_streams,
            guard: self.guard(bound),
            mark: settings.mark,
            half_close_timeout: settings.half_close_timeout,
            budget: budget.clone(),
            shutdown: self.shutdown.clone(),
        };
        Agent::start_on(options, self.health, self.data_path.clone()).await.map_err(Error::msg)
    }
}
