//! The subcommands.

mod certs;
mod doctor;
mod inject;
mod install;
mod probe;
mod status;

use std::process::ExitCode;

use clap::{Subcommand, ValueEnum};

use crate::finish;
use crate::settings::Settings;

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Find out why the API server cannot call a webhook or an aggregated API. It changes nothing
    Doctor(doctor::DoctorCommand),
    /// Show how the Hookway that runs on this host is doing
    Status(status::StatusCommand),
    /// Exit with 0 only if the Hookway at an --admin-socket is healthy, or ready
    Probe(probe::ProbeCommand),
    /// Set Hookway up on this machine, under systemd
    #[command(subcommand)]
    Install(install::InstallCommand),
    /// Undo `hookway install` on this machine or, with --relay, the relay
    Uninstall(install::UninstallCommand),
    /// Look at the CA, rotate it, or issue a client certificate
    #[command(subcommand)]
    Certs(certs::CertsCommand),
    /// Inject the pods in manifests, with no cluster, or check definitions
    Inject(inject::InjectCommand),
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub(crate) enum Output {
    Text,
    Json,
}

impl Command {
    pub(crate) async fn run(&self, settings: &Settings) -> ExitCode {
        match self {
            Self::Doctor(command) => command.run(settings).await,
            Self::Status(command) => finish(command.run(settings).await),
            Self::Probe(command) => finish(command.run().await),
            Self::Install(command) => finish(command.run(settings).await),
            Self::Uninstall(command) => finish(command.run(settings).await),
            Self::Certs(command) => finish(command.run(settings).await),
            Self::Inject(command) => finish(command.run(settings)),
            Self::Completions { shell } => finish(completions(*shell)),
        }
    }
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut <Settings as clap::CommandFactory>::command(), "hookway", &mut script);
    Ok(std::io::Write::write_all(&mut std::io::stdout(), &script)?)
}
