//! `hookway certs`: showing and rotating the cluster's CA, and issuing certificates for the egress listener's clients.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Error, Result, anyhow, bail};
use clap::Subcommand;
use hookway_base::files::{FileError, create_private_dir, write_atomically};
use hookway_certs::rotation::{Phase, RotationProgress};
use hookway_certs::{Authority, CaKind, CertStore, Identity, Root, rfc3339};
use hookway_cluster::Reflector;
use hookway_cluster::api::ConnectError;
use hookway_cluster::membership::{self, Peer};
use k8s_openapi::api::coordination::v1::Lease;
use kube::Client;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::output::{OutputFormat, print_line};
use crate::settings::{Settings, values};
use crate::startup::certificates::ca_store;

/// A subcommand of `hookway certs`.
#[derive(Debug, Subcommand)]
pub(crate) enum CertsCommand {
    /// Show the CA, and how far each host has come in a rotation
    Status {
        /// The format of the report
        #[arg(short, long, value_name = "FORMAT", default_value = "text")]
        output: OutputFormat,
    },
    /// Replace the CA, with no restart and no failed call
    Rotate {
        /// How long to wait for the rotation to finish, or 0s only to start it. The running hosts carry it out either
        /// way
        #[arg(long, value_name = "TIME", default_value = "5m", value_parser = values::duration)]
        wait: Duration,
    },
    /// Write tls.crt, tls.key and ca.crt for a client of --egress-listen
    Issue {
        /// The client's name, such as kube-apiserver
        name: String,
        /// The directory to write the files in
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
        /// How many days the certificate is valid. The API server reads it only when it starts
        #[arg(long, value_name = "DAYS", default_value = "1825", value_parser = clap::value_parser!(u16).range(1..))]
        days: u16,
    },
}

impl CertsCommand {
    pub(super) async fn run(&self, settings: &Settings) -> Result<()> {
        let client = connect(settings).await?;
        let client = client.as_ref();
        match self {
            Self::Status { output } => ClusterCa::new(settings, client).print_status(*output).await,
            Self::Rotate { wait } => ClusterCa::new(settings, client).rotate(*wait).await,
            Self::Issue { name, out, days } => {
                let lifetime = Duration::from_hours(24 * u64::from(*days));
                issue(ca_store(settings, client, CaKind::Egress), name, lifetime, out).await
            }
        }
    }
}

/// Connects to the cluster. There need be none if the CA is on disk.
async fn connect(settings: &Settings) -> Result<Option<Client>> {
    if !settings.manifests.is_empty() {
        return Ok(None);
    }
    match super::kubeconfig::connect(settings).await {
        Ok(connection) => Ok(Some(connection.client)),
        Err(ConnectError::NoCluster) if settings.ca_dir.is_some() => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Issues a client certificate from the CA in `store`, and writes it to the directory `out`.
async fn issue(mut store: CertStore, name: &str, lifetime: Duration, out: &Path) -> Result<()> {
    let authority = store.read_or_create_authority().await.map_err(Error::msg)?;
    let (certificate, key) = authority.issue_client(name, lifetime).map_err(Error::msg)?;
    if may_hold_a_ca(out).await {
        bail!("{} holds a CA or an unknown key, which would be lost; choose another --out", out.display());
    }
    let write_files = || {
        create_private_dir(out)?;
        write_atomically(&out.join("ca.crt"), authority.trust().pem().as_bytes(), 0o644)?;
        write_atomically(&out.join("tls.crt"), certificate.as_bytes(), 0o644)?;
        write_atomically(&out.join("tls.key"), key.as_bytes(), 0o600)
    };
    write_files().map_err(|error| anyhow!("--out {}", FileError::io(out, &error)))?;
    print_line(&format!("Wrote ca.crt, tls.crt and tls.key in {}.", out.display()))
}

/// Whether `dir` has a key that is not known to be a client's. cert-manager also calls a CA's files `tls.crt` and
/// `tls.key`, so those are only overwritten if they can be read and are not a CA.
async fn may_hold_a_ca(dir: &Path) -> bool {
    if dir.join("ca.key").exists() {
        return true;
    }
    let key = dir.join("tls.key");
    if !key.exists() {
        return false;
    }
    let is_readable = Identity::from_files(&dir.join("tls.crt"), &key).is_ok();
    !is_readable || CertStore::dir(dir, CaKind::Cluster).read_authority().await.is_ok()
}

/// The cluster's CA, and the Leases of the hosts that use it.
struct ClusterCa {
    store: CertStore,
    /// The hosts' Leases, or `None` if there is no cluster.
    leases: Option<Reflector<Lease>>,
}

/// How far the holder of one current Lease has come in a rotation.
struct HostProgress {
    lease: String,
    is_up_to_date: bool,
}

impl ClusterCa {
    fn new(settings: &Settings, client: Option<&Client>) -> Self {
        Self {
            store: ca_store(settings, client, CaKind::Cluster),
            leases: client.map(|client| membership::watch_all(client, &settings.namespace)),
        }
    }

    async fn print_status(&mut self, output: OutputFormat) -> Result<()> {
        let (authority, hosts) = self.read().await?;
        let phase = Phase::of(&authority).name();
        let roots = [
            ("ca", Some(&authority.root)),
            ("next", authority.next.as_ref()),
            ("previous", authority.previous.as_ref()),
        ];
        let expiry = |root: &Root| rfc3339(root.validity.not_after);

        if output == OutputFormat::Json {
            let hosts: Value =
                hosts.iter().map(|host| json!({"lease": host.lease, "upToDate": host.is_up_to_date})).collect();
            let mut status = json!({"rotation": phase, "hosts": hosts});
            for (name, root) in roots {
                status[name] =
                    root.map(|root| json!({"fingerprint": root.fingerprint, "expires": expiry(root)})).into();
            }
            return print_line(&status.to_string());
        }

        print_line(&format!("source    {}", self.store))?;
        for (name, root) in roots {
            if let Some(root) = root {
                print_line(&format!("{name:9} {}, until {}", root.fingerprint, expiry(root)))?;
            }
        }
        print_line(&format!("rotation  {phase}"))?;
        for host in hosts {
            let state = if host.is_up_to_date { "up to date" } else { "catching up, or on another CA" };
            print_line(&format!("host      {}: {state}", host.lease))?;
        }
        Ok(())
    }

    /// Begins a rotation, or joins one that is under way, and prints its progress for up to `wait`.
    async fn rotate(&mut self, wait: Duration) -> Result<()> {
        let (before, _) = self.read().await?;
        let outgoing = before.previous.unwrap_or(before.root).fingerprint;
        self.store.begin_rotation().await.map_err(Error::msg)?;
        print_line(&format!("Rotating {}.", self.store))?;
        if !self.store.is_shared() {
            print_line("Copy next.crt and next.key from there to the --ca-dir of each other host.")?;
        }
        if wait.is_zero() {
            return Ok(());
        }

        let deadline = Instant::now() + wait;
        let mut last_line = String::new();
        loop {
            let (authority, hosts) = self.read().await?;
            if !authority.trust().fingerprints().contains(&outgoing) {
                return print_line(&format!("Done: {} has replaced {outgoing}.", authority.root.fingerprint));
            }
            let behind: Vec<_> = hosts.into_iter().filter(|host| !host.is_up_to_date).map(|host| host.lease).collect();
            let awaited =
                if behind.is_empty() { "a running host to take the next step".into() } else { behind.join(", ") };
            let phase = Phase::of(&authority);
            let line = format!("{}: waiting for {awaited}", phase.name());
            if Instant::now() > deadline {
                bail!("the rotation goes on, but is still at {line}; follow it with `hookway certs status`");
            }
            if line != last_line && phase != Phase::Steady {
                print_line(&line)?;
            }
            last_line = line;
            sleep(Duration::from_millis(500)).await;
        }
    }

    /// Reads the CA, and how far each running host has caught up with it.
    async fn read(&mut self) -> Result<(Authority, Vec<HostProgress>)> {
        let Some(authority) = self.store.read_authority().await.map_err(Error::msg)? else {
            bail!("{} does not exist; start Hookway first", self.store);
        };
        let mut hosts = Vec::new();
        if let Some(leases) = &mut self.leases {
            for (name, lease) in leases.objects().await?.iter() {
                let peer = Peer::of(lease);
                if peer.is_live() {
                    let is_up_to_date = RotationProgress::from_peer(&peer).is_up_to_date(&authority);
                    hosts.push(HostProgress { lease: name.clone(), is_up_to_date });
                }
            }
        }
        Ok((authority, hosts))
    }
}
