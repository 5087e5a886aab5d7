//! `hookway doctor`: finding out why the API server cannot call a webhook.

use std::convert::Infallible;
use std::io::{IsTerminal, Write, stderr, stdout};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::Args;
use hookway_cluster::api::ConnectError;
use hookway_doctor::{
    ApiServer, ObjectSource, Options, ProbeProgress, Report, TextStyle, examine_agent, examine_named,
};

use super::kubeconfig::connect_as_administrator;
use super::output::OutputFormat;
use crate::exit;
use crate::settings::Settings;

/// The flags of `hookway doctor`.
#[derive(Debug, Default, Args)]
pub(crate) struct DoctorCommand {
    /// Report only on these: the name of a webhook, of its configuration, CRD or APIService, or of its Service
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Also exit with 1 if there is a warning, or a webhook that could not be tested
    #[arg(long)]
    strict: bool,
    /// List every webhook in full, with its pods' times. A NAME does that too
    #[arg(short, long)]
    verbose: bool,
    /// Send each webhook a dry-run review even with --manifests, as is done for a cluster
    #[arg(long)]
    probe: bool,
    /// The API server's static pod manifest or systemd unit [default: found on this host]
    #[arg(long, value_name = "FILE")]
    apiserver_manifest: Option<PathBuf>,
    /// Also write an archive for a bug report to this file, as a .tar.gz. It holds no key, token or password
    #[arg(long, value_name = "FILE")]
    bundle: Option<PathBuf>,
    /// The format of the report
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: OutputFormat,
}

impl DoctorCommand {
    /// Prints the report. The exit code is 0 if there are no errors, 1 if there are, and 2 if the examination failed.
    ///
    /// With `--strict`, a warning or an untested webhook counts as an error.
    pub(super) async fn run(&self, settings: &Settings) -> ExitCode {
        let result = async {
            match object_source(settings).await {
                // A worker has no administrator's kubeconfig, but may have an agent to examine.
                Err(error) if matches!(error.downcast_ref(), Some(ConnectError::NoCluster)) => {
                    examine_agent(settings.admin_listen.address()).await.ok_or(error)
                }
                source => self.examine(settings, source?).await,
            }
        };
        let result = result.await;
        if let Ok(report) = &result {
            self.print(report);
        }
        if let Some(path) = &self.bundle
            && let Err(error) = super::bundle::write(path, settings, result.as_ref().map_err(ToString::to_string)).await
        {
            return exit::fail(&error.to_string(), exit::CANNOT_RUN);
        }
        let report = match result {
            Ok(report) => report,
            Err(error) => return exit::fail(&error.to_string(), exit::CANNOT_RUN),
        };
        match &report.failure {
            Some(failure) => exit::fail(failure, exit::CANNOT_RUN),
            None if report.has_errors() || (self.strict && !report.is_all_clear()) => exit::FAILED.into(),
            None => ExitCode::SUCCESS,
        }
    }

    /// Examines the webhooks in `source`. On a terminal, it shows its progress meanwhile.
    pub(super) async fn examine(&self, settings: &Settings, source: ObjectSource) -> Result<Report> {
        let api_server = self.apiserver_manifest.as_deref().map(ApiServer::from_file).transpose();
        let options = Options {
            source,
            api_server: api_server.map_err(|error| anyhow!("--apiserver-manifest {error}"))?,
            probe: self.probe,
            namespace: settings.namespace.clone(),
            admin: settings.admin_listen.address(),
            domain: settings.cluster_domain.clone(),
            policy: settings.injection_policy(),
        };
        // The doctor dials many endpoints at once.
        crate::startup::raise_descriptor_limit();
        let progress = ProbeProgress::default();
        let is_terminal = stderr().is_terminal();
        let report = tokio::select! {
            report = examine_named(options, &self.names, &progress) => report,
            never = show_progress(&progress), if is_terminal => match never {},
        };
        if is_terminal {
            let _ = write!(stderr(), "{CLEAR_LINE}");
        }
        Ok(report)
    }

    /// Prints `report` in the chosen format. With JSON, the remarks for people go to standard error.
    pub(super) fn print(&self, report: &Report) {
        match self.output {
            OutputFormat::Json => {
                for remark in report.remarks() {
                    let _ = writeln!(stderr(), "{remark}");
                }
                let _ = writeln!(stdout(), "{:#}", report.json());
            }
            OutputFormat::Text => {
                let _ = write!(stdout(), "{}", report.styled_text(&self.text_style()));
            }
        }
    }

    fn text_style(&self) -> TextStyle {
        let mut style = TextStyle::default();
        style.use_colour = stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        style.is_verbose = self.verbose || !self.names.is_empty();
        // If standard output is a pipe, as to a pager, the width is that of the terminal on standard error or input.
        let of_terminal = terminal_size::terminal_size().map(|(width, _)| width.0.into());
        let of_variable = std::env::var("COLUMNS").ok().and_then(|columns| columns.parse().ok());
        style.columns =
            of_variable.filter(|&columns| columns > 0).or(of_terminal).unwrap_or(style.columns).min(MAX_COLUMNS);
        style
    }
}

async fn object_source(settings: &Settings) -> Result<ObjectSource> {
    if !settings.manifests.is_empty() {
        return ObjectSource::read_files(&settings.manifests).map_err(|error| anyhow!("--manifests {error}"));
    }
    Ok(ObjectSource::Cluster(Box::new(connect_as_administrator(settings).await?)))
}

async fn show_progress(progress: &ProbeProgress) -> Infallible {
    loop {
        let done = progress.done.load(Ordering::Relaxed);
        let total = progress.total.load(Ordering::Relaxed);
        if total == 0 {
            let _ = write!(stderr(), "{CLEAR_LINE}Reading the cluster...");
        } else {
            let _ = write!(stderr(), "{CLEAR_LINE}Checking: {done} of {total} done...");
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// Moves a terminal's cursor to the start of the line, and erases the line.
const CLEAR_LINE: &str = "\r\x1b[K";
/// Longer lines are hard to read, however wide the terminal is.
const MAX_COLUMNS: usize = 120;
