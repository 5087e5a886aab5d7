//! `hookway doctor`.

use std::convert::Infallible;
use std::io::{IsTerminal, Write, stderr, stdout};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::Args;
use hookway_cluster::api::{ConnectError, Connection};
use hookway_doctor::{ApiServer, Options, Progress, Report, Source, examine};

use super::Output;
use crate::settings::{Address, Listen, Settings};

#[derive(Debug, Default, Args)]
pub(crate) struct DoctorCommand {
    /// Also send each webhook a dry-run review, and check its reply
    #[arg(long)]
    probe: bool,
    /// The API server's static pod manifest or systemd unit [default: found on this host]
    #[arg(long, value_name = "FILE")]
    apiserver_manifest: Option<PathBuf>,
    /// [default: text]
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Output>,
}

impl DoctorCommand {
    /// 0 with no errors, 1 with errors, and 2 if it could not look.
    pub(crate) async fn run(&self, settings: &Settings) -> ExitCode {
        let report = match self.source(settings).await {
            Ok(source) => self.examine(settings, source).await,
            Err(error) => Err(error),
        };
        let report = match report {
            Ok(report) => report,
            Err(error) => return crate::fail(&error.to_string(), 2),
        };
        self.print(&report);
        match &report.failure {
            Some(failure) => crate::fail(failure, 2),
            None => u8::from(report.has_errors()).into(),
        }
    }

    pub(crate) async fn examine(&self, settings: &Settings, source: Source) -> Result<Report> {
        let given = self.apiserver_manifest.as_deref().map(ApiServer::from_file).transpose();
        let options = Options {
            source,
            api_server: given.map_err(|error| anyhow!("--apiserver-manifest {error}"))?,
            probe: self.probe,
            namespace: settings.namespace.clone(),
            admin: if let Listen::At(Address(address)) = settings.admin_listen { Some(address) } else { None },
            domain: settings.cluster_domain.clone(),
            policy: settings.injection_policy(),
        };
        crate::startup::raise_descriptor_limit();
        let (progress, is_watched) = (Progress::default(), stderr().is_terminal());
        let report = tokio::select! {
            report = examine(options, &progress) => report,
            never = show(&progress), if is_watched => match never {},
        };
        if is_watched {
            let _ = write!(stderr(), "{CLEAR_LINE}");
        }
        Ok(report)
    }

    pub(crate) fn print(&self, report: &Report) {
        let _ = if let Some(Output::Json) = self.output {
            report.remarks().iter().for_each(|remark| drop(writeln!(stderr(), "{remark}")));
            writeln!(stdout(), "{:#}", report.json())
        } else {
            let colour = stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
            write!(stdout(), "{}", report.text(colour))
        };
    }

    async fn source(&self, settings: &Settings) -> Result<Source> {
        if !settings.manifests.is_empty() {
            return Source::read_files(&settings.manifests).map_err(|error| anyhow!("--manifests {error}"));
        }
        Ok(Source::Cluster(Box::new(connect_as_administrator(settings).await?)))
    }
}

/// Under sudo on a control-plane host there is seldom a `~/.kube/config`, so the usual places are tried too.
pub(crate) async fn connect_as_administrator(settings: &Settings) -> Result<Connection, ConnectError> {
    let usual = ADMIN_KUBECONFIGS.iter().map(Path::new).find(|path| path.exists());
    match (Connection::open(settings.kubeconfig.as_deref()).await, usual) {
        (Err(ConnectError::NoCluster), Some(path)) => Connection::open(Some(path)).await,
        (result, _) => result,
    }
}

async fn show(progress: &Progress) -> Infallible {
    loop {
        let _ = match (progress.done.load(Ordering::Relaxed), progress.total.load(Ordering::Relaxed)) {
            (_, 0) => write!(stderr(), "{CLEAR_LINE}Reading the cluster..."),
            (done, total) => write!(stderr(), "{CLEAR_LINE}Checking: {done} of {total} done..."),
        };
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

const CLEAR_LINE: &str = "\r\x1b[K";
/// kubeadm's, and the hard way's.
const ADMIN_KUBECONFIGS: [&str; 2] = ["/etc/kubernetes/admin.conf", "/root/admin.kubeconfig"];
