//! The command line and its subcommands. With no subcommand, the process is a server.

mod bundle;
mod certs;
mod doctor;
mod inject;
mod install;
mod kubeconfig;
mod man;
mod output;
mod probe;
mod sidecars;
mod status;
mod suspend;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use crate::exit;
use crate::settings::layers::MergedArguments;
use crate::settings::{Role, Settings};

/// The whole command line.
#[derive(Debug, Parser)]
#[command(name = "hookway", version, about = ABOUT, after_help = AFTER_HELP)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Option<Command>,
    #[command(flatten)]
    pub(crate) settings: Settings,
}

/// A subcommand. The doc comment of each is its text in `--help`.
#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Find out why the API server cannot call a webhook or an aggregated API. This changes nothing
    Doctor(doctor::DoctorCommand),
    /// Make the API server skip an admission webhook, so that writes pass without its policy until you resume it
    Suspend(suspend::SuspendCommand),
    /// Make the API server call a suspended webhook again, and test that the call works
    Resume(suspend::ResumeCommand),
    /// Show the state of the Hookway that runs on this machine, or with --cluster of every gateway and agent
    Status(status::StatusCommand),
    /// Ask a Hookway on its --admin-socket whether it is healthy, or ready, and exit with 0 only if it is
    Probe(probe::ProbeCommand),
    /// Install Hookway on this machine as a systemd service
    #[command(subcommand)]
    Install(install::InstallCommand),
    /// Undo `hookway install` on this machine. With --relay, undo the relay's changes to the cluster instead
    Uninstall(install::UninstallCommand),
    /// Show the CA, rotate it, or issue a client certificate
    #[command(subcommand)]
    Certs(certs::CertsCommand),
    /// Inject sidecars into the pods in manifests, or check the sidecar definitions
    Inject(inject::InjectCommand),
    /// List by workload the pods whose sidecars are current, stale, missing or of a deleted definition
    Sidecars(sidecars::SidecarsCommand),
    /// Print the completion script for a shell
    Completions {
        /// The shell to print it for
        shell: Shell,
    },
    /// Write the manual pages of all commands
    Man(man::ManCommand),
}

impl Cli {
    /// Parses the command line, the environment and the configuration file. An error is one line for the operator.
    pub(crate) fn load() -> Result<Self, String> {
        let arguments = MergedArguments::of_this_process(&Self::command())?;
        let mut cli: Self = arguments.parse()?;
        cli.settings.is_namespace_typed = arguments.was_typed("namespace");
        cli.settings.is_admin_listen_typed = arguments.was_typed("admin_listen");
        if cli.command.is_none() && cli.settings.runs(Role::Dns) {
            cli.settings.dns_local_names()?;
        }
        Ok(cli)
    }
}

impl Command {
    /// Runs the subcommand, and prints its error if it fails.
    pub(crate) async fn run(&self, settings: &Settings) -> ExitCode {
        let result = match self {
            Self::Doctor(command) => return command.run(settings).await,
            Self::Suspend(command) => command.run(settings).await,
            Self::Resume(command) => command.run(settings).await,
            Self::Status(command) => command.run(settings).await,
            Self::Probe(command) => command.run().await,
            Self::Install(command) => command.run(settings).await,
            Self::Uninstall(command) => command.run(settings).await,
            Self::Certs(command) => command.run(settings).await,
            Self::Inject(command) => command.run(settings).await,
            Self::Sidecars(command) => command.run(settings).await,
            Self::Completions { shell } => print_completions(*shell),
            Self::Man(command) => command.run(Cli::command()),
        };
        exit::from_result(result)
    }
}

fn print_completions(shell: Shell) -> anyhow::Result<()> {
    // The generator panics if a write fails, as it does on a closed pipe, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "hookway", &mut script);
    output::print(&String::from_utf8_lossy(&script))
}

const ABOUT: &str = "Lets a Kubernetes API server reach its own cluster, and injects sidecars";
const AFTER_HELP: &str = "Any listener can be set to `off`. Each flag can also be given as an environment variable \
    (HOOKWAY_DNS_LISTEN for --dns-listen) or as a key in the --config file (dns-listen). A flag overrides a variable, \
    and a variable overrides the file.";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_of_all_subcommands_are_consistent() {
        Cli::command().debug_assert();
    }

    #[test]
    fn a_global_flag_may_be_repeated_and_may_follow_the_subcommand() {
        let cli = Cli::parse_from("hookway --namespace a install agent --namespace b --namespace c".split(' '));
        assert!(matches!(cli.command, Some(Command::Install(_))));
        assert_eq!(cli.settings.namespace, "c");
    }
}
