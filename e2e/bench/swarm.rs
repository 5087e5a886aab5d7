//! Many real agents in one process. Each enrols with its own kubelet's certificate, and keeps its own tunnel.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use hookway_base::{Health, Shutdown};
use hookway_cluster::api::Connection;
use hookway_proxy::{Agent, AgentOptions, DenyList, MAX_STREAMS, Proof, TunnelBudget};

/// What the swarm prints once it has read its files, and starts every agent at once.
pub(crate) const STARTING: &str = "starting the agents";

#[derive(clap::Args)]
pub(crate) struct Options {
    server: String,
    ca_file: PathBuf,
    /// A file that names one kubeconfig on each line.
    kubeconfigs: PathBuf,
}

pub(crate) async fn run(options: Options) -> ExitCode {
    let budget = TunnelBudget::of_bytes(64 << 20);
    let mut agents = Vec::new();
    for kubeconfig in std::fs::read_to_string(options.kubeconfigs).unwrap().lines().map(PathBuf::from) {
        let agent = AgentOptions {
            api: None,
            namespace: String::new(),
            servers: vec![options.server.clone()],
            ca_file: Some(options.ca_file.clone()),
            proof: Proof::Kubelet(Connection::open(Some(&kubeconfig)).await.unwrap().into()),
            node_name: None,
            state_dir: kubeconfig.with_extension("state"),
            kubelet_port: 10250,
            streams: MAX_STREAMS,
            guard: DenyList::default(),
            mark: "0x40".parse().unwrap(),
            half_close_timeout: Duration::from_secs(300),
            budget: budget.clone(),
            shutdown: Shutdown::default(),
        };
        agents.push(agent);
    }
    println!("{STARTING}");
    for agent in agents {
        tokio::spawn(async move { Agent::start(agent, &Health::default()).await.unwrap() });
    }
    std::future::pending().await
}
