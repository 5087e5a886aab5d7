//! `hookway install` and `hookway uninstall`.

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Error, Result};
use clap::{Args, Subcommand};
use hookway_certs::Trust;
use hookway_doctor::{ApiServer, Source};
use hookway_installer::{AgentInstall, DEFAULT_NAMESPACE, HostInstall, LocalApiServer, Machine, Uninstall};

use super::doctor::{DoctorCommand, connect_as_administrator};
use crate::settings::{HostPort, Settings, TUNNEL_PORT, duration};

#[derive(Debug, Subcommand)]
pub(crate) enum InstallCommand {
    /// On a control-plane host, with an administrator's --kubeconfig. Run it again to upgrade
    Host {
        /// [default: webhooks, unless this host reaches its webhooks already]
        #[arg(long, value_name = "WHAT", value_parser = ["off", "webhooks", "all"])]
        capture: Option<String>,
        /// Also write an egress configuration, and print what to add to the API server
        #[arg(long)]
        egress: bool,
        /// How long to wait while a broken webhook refuses every write
        #[arg(long, value_name = "TIME", default_value = "10m", value_parser = duration)]
        wait: Duration,
        #[command(flatten)]
        place: Place,
    },
    /// On a worker, with the kubelet's own kubeconfig. Run it again to upgrade
    Agent {
        /// A gateway to dial until the cluster can name them; `install host` prints this when it is needed
        #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', requires = "ca_file")]
        server: Vec<HostPort>,
        /// The CA of --server
        #[arg(long, value_name = "FILE", requires = "server")]
        ca_file: Option<PathBuf>,
        #[command(flatten)]
        place: Place,
    },
}

#[derive(Debug, Args)]
pub(crate) struct UninstallCommand {
    /// Also remove the CA (from the cluster only on the last host), and a configuration that was edited
    #[arg(long)]
    purge: bool,
    /// Restore this host, and leave the cluster as it is
    #[arg(long)]
    host_only: bool,
    /// Leave this host as it is: restore every relayed object, and remove the relay
    #[arg(long, conflicts_with_all = ["purge", "host_only", "root"])]
    relay: bool,
    #[command(flatten)]
    place: Place,
}

#[derive(Debug, Args)]
pub(crate) struct Place {
    /// Say what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Change the files under DIR in place of this host's, and start or stop nothing
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
}

impl InstallCommand {
    pub(crate) async fn run(&self, settings: &Settings) -> Result<()> {
        match self {
            Self::Host { capture, egress, wait, place } => {
                let (mut machine, admin, doctor) =
                    (place.open()?, connect_as_administrator(settings).await?, DoctorCommand::default());
                let examine = || doctor.examine(settings, Source::Cluster(Box::new(admin.clone())));
                let host = HostInstall {
                    admin: admin.clone(),
                    kubeconfig: settings.kubeconfig.clone(),
                    namespace: settings.namespace.clone(),
                    domain: settings.cluster_domain.clone(),
                    ca_dir: settings.ca_dir.clone(),
                    capture: capture.clone(),
                    reaches_services: if capture.is_some() { None } else { examine().await?.reaches_services() },
                    api_server: local_api_server(&machine),
                    egress: *egress,
                    wait: *wait,
                    tunnel_port: TUNNEL_PORT,
                };
                host.install(&mut machine).await?;
                if machine.is_live() {
                    doctor.print(&examine().await?);
                }
                Ok(())
            }
            Self::Agent { server, ca_file, place } => {
                let roots =
                    ca_file.as_ref().map(|path| Trust::from_file("--ca-file", path)).transpose().map_err(Error::msg)?;
                let first_gateways =
                    roots.map(|roots| (server.iter().map(|server| server.or_port(TUNNEL_PORT)).collect(), roots));
                AgentInstall {
                    kubeconfig: settings.kubeconfig.clone(),
                    namespace: given_namespace(settings),
                    first_gateways,
                }
                .install(&mut place.open()?)
                .await
            }
        }
    }
}

impl UninstallCommand {
    pub(crate) async fn run(&self, settings: &Settings) -> Result<()> {
        if self.relay {
            let admin = connect_as_administrator(settings).await?;
            let outcome = hookway_relay::restore(&admin.client, &settings.namespace, self.place.dry_run).await;
            let outcome = outcome.map_err(Error::msg)?.unwrap_or("This cluster has no relay.".into());
            return Ok(writeln!(std::io::stdout(), "{outcome}")?);
        }
        let mut machine = self.place.open()?;
        let admin = if self.host_only { None } else { Some(connect_as_administrator(settings).await) };
        Uninstall { admin, api_server: local_api_server(&machine), purge: self.purge }.run(&mut machine).await
    }
}

impl Place {
    fn open(&self) -> Result<Machine> {
        Machine::open(self.root.as_deref(), self.dry_run)
    }
}

/// The default counts only if it was typed, so that an upgrade keeps an earlier choice.
fn given_namespace(settings: &Settings) -> Option<String> {
    let is_typed = std::env::args_os().any(|word| word.to_string_lossy().starts_with("--namespace"));
    Some(settings.namespace.clone()).filter(|name| is_typed || name != DEFAULT_NAMESPACE)
}

fn local_api_server(machine: &Machine) -> Option<LocalApiServer> {
    let server = ApiServer::find(&machine.locate("/"))?;
    let egress_file = |server: &ApiServer| server.flag("egress-selector-config-file").map(PathBuf::from);
    Some(LocalApiServer {
        is_static_pod: server.is_static_pod(),
        uid: server.uid,
        egress_file: egress_file(&server),
        next_egress_file: server.definition.as_ref().and_then(|path| egress_file(&ApiServer::from_file(path).ok()?)),
        uses_our_socket: server.uses_hookways_socket(),
        definition: server.definition,
    })
}
