//! `hookway install` and `hookway uninstall`. The work itself is done by the installer crate.

use std::io::{IsTerminal, Write, stderr, stdin, stdout};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Error, Result, ensure};
use clap::{Args, Subcommand};
use hookway_base::text::one_line;
use hookway_certs::TrustBundle;
use hookway_cluster::well_known::{DEFAULT_NAMESPACE, DEFAULT_TUNNEL_PORT};
use hookway_doctor::{ApiServer, ObjectSource, unreachable_kubelets};
use hookway_installer::{AgentInstall, AgentOptions, HostInstall, HostOptions, LocalApiServer, Machine, Uninstall};

use super::doctor::DoctorCommand;
use super::kubeconfig::connect_as_administrator;
use crate::settings::{FlagParser, GatewayAddress, Settings, values};

/// A subcommand of `hookway install`.
#[derive(Debug, Subcommand)]
pub(crate) enum InstallCommand {
    /// Install Hookway on a control-plane host, using an administrator's --kubeconfig. Run it again to upgrade
    Host(InstallHostCommand),
    /// Install the agent on a worker, using the kubelet's own kubeconfig. Run it again to upgrade
    Agent(InstallAgentCommand),
}

/// The flags of `hookway install host`.
#[derive(Debug, Args)]
pub(crate) struct InstallHostCommand {
    /// The roles that this host runs, comma-separated or repeated [default: all, or those of an earlier install]
    #[arg(long, value_name = "ROLE", value_delimiter = ',', value_parser = ["all", "dns", "proxy", "injector"])]
    role: Vec<String>,
    /// Which of this host's connections to capture [default: webhooks, or off if this host already reaches its
    /// webhooks]
    #[arg(long, value_name = "WHAT", value_parser = ["off", "webhooks", "all"])]
    capture: Option<String>,
    /// Also write an egress configuration for the API server, and print how to make the API server use it
    #[arg(long)]
    egress: bool,
    /// How long to keep trying if an unreachable webhook refuses a write that the install needs
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = values::duration)]
    wait: Duration,
    #[command(flatten)]
    machine: MachineFlags,
}

/// The flags of `hookway install agent`.
#[derive(Debug, Args)]
pub(crate) struct InstallAgentCommand {
    /// A gateway to dial until the agent can find gateways through the API. `install host` prints this flag when it is
    /// needed
    #[arg(long, value_name = "[NAME@]HOST:PORT", value_delimiter = ',', requires = "ca_file")]
    server: Vec<GatewayAddress>,
    /// The CA by which the agent verifies --server
    #[arg(long, value_name = "FILE", requires = "server")]
    ca_file: Option<PathBuf>,
    /// Wait this long for a tunnel to a gateway, and fail with the cause if there is none
    #[arg(long, value_name = "TIME", value_parser = values::duration, conflicts_with = "root")]
    wait: Option<Duration>,
    #[command(flatten)]
    machine: MachineFlags,
}

/// The flags of `hookway uninstall`.
#[derive(Debug, Args)]
pub(crate) struct UninstallCommand {
    /// Also remove the CA and any edited configuration. The CA is removed from the cluster only on the last host
    #[arg(long)]
    purge: bool,
    /// Restore this host, and leave the cluster as it is
    #[arg(long)]
    host_only: bool,
    /// Restore every object that the relay has changed and remove the relay, and leave this host as it is
    #[arg(long, conflicts_with_all = ["purge", "host_only", "root"])]
    relay: bool,
    /// Do not ask first, even if the cluster still depends on this machine's Hookway
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    machine: MachineFlags,
}

/// The flags that say which files are changed, if any.
#[derive(Debug, Args)]
struct MachineFlags {
    /// Print what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Change the files under DIR in place of this host's own, and start or stop no service
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
}

impl InstallCommand {
    pub(super) async fn run(&self, settings: &Settings) -> Result<()> {
        match self {
            Self::Host(command) => command.run(settings).await,
            Self::Agent(command) => command.run(settings).await,
        }
    }
}

impl InstallHostCommand {
    async fn run(&self, settings: &Settings) -> Result<()> {
        let mut machine = self.machine.open()?;
        let admin = connect_as_administrator(settings).await?;
        let doctor = DoctorCommand::default();
        let examine = || doctor.examine(settings, ObjectSource::Cluster(Box::new(admin.clone())));
        // Without `--capture`, the installer chooses by what the doctor finds.
        let reaches_services = if self.capture.is_none() { examine().await?.reaches_services() } else { None };
        let install = HostInstall {
            admin: admin.clone(),
            kubeconfig: settings.kubeconfig.clone(),
            namespace: settings.namespace.clone(),
            domain: settings.cluster_domain.clone(),
            ca_dir: settings.ca_dir.clone(),
            capture: self.capture.clone(),
            reaches_services,
            api_server: find_local_api_server(&machine),
            egress: self.egress,
            wait: self.wait,
            tunnel_port: DEFAULT_TUNNEL_PORT,
        };
        let mut options = HostOptions::default();
        options.roles = if self.role.is_empty() { None } else { Some(self.role.join(",")) };
        install.run(&mut machine, &FlagParser, &options).await?;
        if machine.is_live() {
            let (report, kubelet_advice) = tokio::join!(examine(), kubelet_advice(&install));
            let report = report?;
            doctor.print(&report);
            if let Some(advice) = kubelet_advice {
                machine.say(advice);
            }
            if report.has_errors() {
                machine.say(STILL_FAILING);
            }
        }
        Ok(())
    }
}

impl InstallAgentCommand {
    async fn run(&self, settings: &Settings) -> Result<()> {
        let mut first_gateways = None;
        if let Some(path) = &self.ca_file {
            let roots = TrustBundle::from_file("--ca-file", path).map_err(Error::msg)?;
            let gateways = self.server.iter().map(|server| server.with_default_port(DEFAULT_TUNNEL_PORT)).collect();
            first_gateways = Some((gateways, roots));
        }
        // The default namespace counts as a choice only if it was typed, so that an upgrade keeps an earlier choice.
        let is_chosen = settings.is_namespace_typed || settings.namespace != DEFAULT_NAMESPACE;
        let namespace = if is_chosen { Some(settings.namespace.clone()) } else { None };
        let install = AgentInstall { kubeconfig: settings.kubeconfig.clone(), namespace, first_gateways };
        let mut options = AgentOptions::default();
        options.wait = self.wait;
        options.context = settings.context.clone();
        install.run(&mut self.machine.open()?, &FlagParser, &options).await
    }
}

impl UninstallCommand {
    pub(super) async fn run(&self, settings: &Settings) -> Result<()> {
        if self.relay {
            let admin = connect_as_administrator(settings).await?;
            let summary = hookway_relay::restore(&admin.client, &settings.namespace, self.machine.dry_run).await;
            let summary = summary.map_err(Error::msg)?.unwrap_or("This cluster has no relay.".into());
            return Ok(writeln!(stdout(), "{summary}")?);
        }
        let mut machine = self.machine.open()?;
        let admin = if self.host_only { None } else { Some(connect_as_administrator(settings).await) };
        let uninstall = Uninstall { admin, api_server: find_local_api_server(&machine), purge: self.purge };
        let losses = uninstall.what_would_break(&machine, &FlagParser).await;
        if losses.is_empty() {
            return uninstall.run(&mut machine).await;
        }
        let losses: String = losses.iter().map(|loss| format!("\n  {}", one_line(loss))).collect();
        let warning = format!("the cluster depends on this machine's Hookway. Without it:{losses}");
        // A question that goes to a file would look like a hang.
        if !self.yes && !self.machine.dry_run && stdin().is_terminal() && stderr().is_terminal() {
            let is_confirmed = confirm(&format!("warning: {warning}\nUninstall anyway?"))?;
            ensure!(is_confirmed, "nothing was changed; to uninstall without this question, give --yes");
            return uninstall.run(&mut machine).await;
        }
        uninstall.run(&mut machine).await?;
        machine.say(format_args!("warning: {warning}"));
        Ok(())
    }
}

impl MachineFlags {
    fn open(&self) -> Result<Machine> {
        Machine::open(self.root.as_deref(), self.dry_run)
    }
}

/// Asks `question` on the terminal. Anything but a yes, including the end of the input, is a no.
fn confirm(question: &str) -> Result<bool> {
    write!(stderr(), "{question} [y/N] ")?;
    let mut answer = String::new();
    if stdin().read_line(&mut answer)? == 0 {
        writeln!(stderr())?;
    }
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}

/// What to do about `kubectl logs`, if the API server fails to reach a kubelet.
async fn kubelet_advice(install: &HostInstall) -> Option<String> {
    let kubelets = match unreachable_kubelets(&install.admin.client).await {
        Ok(kubelets) => kubelets,
        Err(error) => return Some(format!("\nWhether `kubectl logs` works was not tested: {error}")),
    };
    let example = kubelets.first()?;
    let nodes: Vec<_> = kubelets.iter().map(|kubelet| kubelet.node.as_str()).collect();
    let remedy = if install.api_server.as_ref().is_some_and(|server| server.uses_our_socket) {
        "It uses the egress socket already, so install the agent on those nodes."
    } else if install.egress {
        "The change to the API server that is shown above cures that, with an agent on each of those nodes."
    } else {
        "To cure that, run this again with --egress, and install the agent on those nodes."
    };
    Some(format!(
        "\n`kubectl logs` and `kubectl exec` fail on {}, because the API server cannot reach the kubelet: {}\n{remedy}",
        nodes.join(", "),
        one_line(&example.evidence)
    ))
}

/// Has the doctor find the API server on `machine`, and describes it for the installer.
fn find_local_api_server(machine: &Machine) -> Option<LocalApiServer> {
    let running = ApiServer::find(&machine.locate("/"))?;
    let after_restart = running.definition.as_ref().and_then(|path| ApiServer::from_file(path).ok());
    let egress_file = |server: &ApiServer| server.flag("egress-selector-config-file").map(PathBuf::from);
    Some(LocalApiServer {
        is_static_pod: running.is_static_pod(),
        uid: running.uid,
        egress_file: egress_file(&running),
        next_egress_file: after_restart.as_ref().and_then(egress_file),
        uses_our_socket: running.uses_hookways_socket(),
        definition: running.definition,
    })
}

/// The last words of an install after which the doctor finds errors. They do not change the exit code.
const STILL_FAILING: &str = "
Hookway is installed, but THE ERRORS ABOVE REMAIN. If the workers have no agents yet, install them as shown above. \
Then run `hookway doctor` again.";
