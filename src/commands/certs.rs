//! `hookway certs`.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Error, Result, anyhow, bail};
use clap::Subcommand;
use hookway_base::files::{FileError, create_private_folder, write_atomically};
use hookway_base::text::one_line;
use hookway_certs::rotation::{Phase, Progress};
use hookway_certs::{Authority, Pair, Purpose, Root, Source, rfc3339};
use hookway_cluster::Mirror;
use hookway_cluster::api::{ConnectError, Connection};
use hookway_cluster::presence::{self, Peer};
use k8s_openapi::api::coordination::v1::Lease;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::Output;
use crate::settings::{Settings, duration};
use crate::startup::certificates::ca_source;

#[derive(Debug, Subcommand)]
pub(crate) enum CertsCommand {
    /// Show the CA, and how far each host has come in a rotation
    Status {
        #[arg(short, long, value_name = "FORMAT", default_value = "text")]
        output: Output,
    },
    /// Replace the CA, with no restart and no failed call
    Rotate {
        /// How long to follow it; 0s only starts it. The running hosts carry it out either way
        #[arg(long, value_name = "TIME", default_value = "5m", value_parser = duration)]
        wait: Duration,
    },
    /// Write tls.crt, tls.key and ca.crt for a client of --egress-listen
    Issue {
        /// The client's name, such as kube-apiserver
        name: String,
        /// The folder to write them in
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
        /// How long the certificate lasts. The API server reads it only at start
        #[arg(long, value_name = "DAYS", default_value = "1825", value_parser = clap::value_parser!(u16).range(1..))]
        days: u16,
    },
}

impl CertsCommand {
    pub(crate) async fn run(&self, settings: &Settings) -> Result<()> {
        let client = match Connection::open(settings.kubeconfig.as_deref()).await {
            _ if !settings.manifests.is_empty() => None,
            Err(ConnectError::NoCluster) if settings.ca_dir.is_some() => None,
            result => Some(result?.client),
        };
        let source = |purpose| ca_source(settings, client.as_ref(), purpose);
        let view = || View {
            source: source(Purpose::Cluster),
            leases: client.as_ref().map(|client| presence::watch_all(client, &settings.namespace)),
        };
        match self {
            Self::Status { output } => view().status(*output).await,
            Self::Rotate { wait } => view().rotate(*wait).await,
            Self::Issue { name, out, days } => {
                let authority = source(Purpose::Egress).authority().await.map_err(Error::msg)?;
                let lifetime = Duration::from_hours(24 * u64::from(*days));
                let (certificate, key) = authority.issue_client(name, lifetime).map_err(Error::msg)?;
                let files = [
                    ("ca.crt", authority.trust().pem(), 0o644),
                    ("tls.crt", certificate, 0o644),
                    ("tls.key", key, 0o600),
                ];
                if may_hold_a_ca(out).await {
                    bail!("{} holds a CA or an unknown key, which would be lost; choose another --out", out.display());
                }
                let write = |(file, text, mode): &(&str, String, u32)| {
                    write_atomically(&out.join(file), text.as_bytes(), *mode)
                };
                let written = create_private_folder(out).and_then(|()| files.iter().try_for_each(write));
                written.map_err(|error| anyhow!("--out {}", FileError::io(out, &error)))?;
                say(&format!("Wrote ca.crt, tls.crt and tls.key in {}.", out.display()))
            }
        }
    }
}

/// cert-manager gives a CA's files the names that a client's have here.
async fn may_hold_a_ca(folder: &Path) -> bool {
    let [certificate, key] = ["tls.crt", "tls.key"].map(|name| folder.join(name));
    let is_a_clients = async {
        Pair::from_files(&certificate, &key).is_ok()
            && Source::folder(folder, Purpose::Cluster).inspect().await.is_err()
    };
    folder.join("ca.key").exists() || (key.exists() && !is_a_clients.await)
}

/// The CA, and the hosts that use it.
struct View {
    source: Source,
    leases: Option<Mirror<Lease>>,
}

impl View {
    async fn status(&mut self, output: Output) -> Result<()> {
        let (authority, hosts) = self.read().await?;
        let roots = [
            ("ca", Some(&authority.root)),
            ("next", authority.next.as_ref()),
            ("previous", authority.previous.as_ref()),
        ];
        let expiry = |root: &Root| rfc3339(root.validity.not_after);
        if let Output::Json = output {
            let hosts = hosts.iter().map(|(lease, is_current)| json!({"lease": lease, "upToDate": is_current}));
            let mut status = json!({"rotation": Phase::of(&authority).name(), "hosts": Value::from_iter(hosts)});
            for (name, root) in roots {
                status[name] =
                    root.map(|root| json!({"fingerprint": root.fingerprint, "expires": expiry(root)})).into();
            }
            return say(&status.to_string());
        }
        say(&format!("source    {}", self.source))?;
        for (name, root) in roots.into_iter().filter_map(|(name, root)| Some((name, root?))) {
            say(&format!("{name:9} {}, until {}", root.fingerprint, expiry(root)))?;
        }
        say(&format!("rotation  {}", Phase::of(&authority).name()))?;
        let standing = |is_current| if is_current { "up to date" } else { "catching up, or on another CA" };
        hosts.iter().try_for_each(|(lease, is_current)| say(&format!("host      {lease}: {}", standing(*is_current))))
    }

    async fn rotate(&mut self, wait: Duration) -> Result<()> {
        let (before, _) = self.read().await?;
        let outgoing = before.previous.unwrap_or(before.root).fingerprint;
        self.source.begin_rotation().await.map_err(Error::msg)?;
        say(&format!("Rotating {}.", self.source))?;
        if !self.source.is_shared() {
            say("Copy next.crt and next.key from there to the --ca-dir of each other host.")?;
        }
        let (start, mut last_line) = (Instant::now(), String::new());
        while !wait.is_zero() {
            let (authority, hosts) = self.read().await?;
            if !authority.trust().fingerprints().contains(&outgoing) {
                return say(&format!("Done: {} has replaced {outgoing}.", authority.root.fingerprint));
            }
            let behind: Vec<_> =
                hosts.into_iter().filter(|(_, is_current)| !is_current).map(|(lease, _)| lease).collect();
            let awaited =
                if behind.is_empty() { "a running host to take the next step".into() } else { behind.join(", ") };
            let line = format!("{}: waiting for {awaited}", Phase::of(&authority).name());
            if start.elapsed() > wait {
                bail!("the rotation goes on, but is still at {line}; follow it with `hookway certs status`");
            }
            if line != last_line && Phase::of(&authority) != Phase::Steady {
                say(&line)?;
            }
            last_line = line;
            sleep(Duration::from_millis(500)).await;
        }
        Ok(())
    }

    /// The CA, and for each live Lease whether its holder has caught up with it.
    async fn read(&mut self) -> Result<(Authority, Vec<(String, bool)>)> {
        let authority = self.source.inspect().await.map_err(Error::msg)?;
        let authority = authority.ok_or_else(|| anyhow!("{} does not exist; start Hookway first", self.source))?;
        let mut hosts = Vec::new();
        if let Some(leases) = &mut self.leases {
            let leases = leases.objects().await?;
            let live = leases.iter().map(|(name, lease)| (name, Peer::of(lease))).filter(|(_, peer)| peer.is_live());
            hosts.extend(live.map(|(name, peer)| (name.clone(), Progress::of(&peer).is_up_to_date(&authority))));
        }
        Ok((authority, hosts))
    }
}

fn say(line: &str) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{}", one_line(line))?)
}
