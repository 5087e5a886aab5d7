//! Keeping the [`CertState`] in step with its source and the clock.

use std::time::{Duration, SystemTime};

use hookway_base::{Check, host, supervisor};
use hookway_cluster::Mirror;
use hookway_cluster::presence::{self, Peer};
use k8s_openapi::api::coordination::v1::Lease;
use kube::Client;
use tokio::time::Instant;
use tracing::{info, warn};

use crate::authority::{Authority, Files};
use crate::rotation::{self, Phase, RotationProgress};
use crate::state::{CertOptions, CertState, Certs, Material};
use crate::store::CertStore;

/// Whose progress a rotation waits for.
pub enum Coordination {
    /// This CA is never rotated.
    Fixed,
    ThisProcess,
    /// Also every host with a live Lease in the namespace.
    Cluster(Client, String),
}

impl Certs {
    /// Starts following `source`. An error is a fault on disk; a Secret is waited for.
    pub fn start(
        source: CertStore,
        wanted: CertOptions,
        coordination: Coordination,
        check: Check,
    ) -> Result<Self, String> {
        let mut keeper = CertManager {
            source,
            wanted,
            coordination,
            certs: Self::default(),
            in_use: None,
            copy: DiskCopy::Kept,
            hosts: None,
            own_lease_fresh_since: None,
            all_ready_since: None,
        };
        if let Some(files) = keeper.source.load_offline()? {
            keeper.adopt(files, SystemTime::now())?;
            check.report(&keeper.renew_if_due(SystemTime::now()));
        }
        let certs = keeper.certs.clone();
        supervisor::spawn_forever("the renewal of certificates", keeper.run(check));
        Ok(certs)
    }
}

struct CertManager {
    source: CertStore,
    wanted: CertOptions,
    coordination: Coordination,
    certs: Certs,
    in_use: Option<(Files, Material)>,
    copy: DiskCopy,
    /// Watched only during a rotation.
    hosts: Option<Mirror<Lease>>,
    own_lease_fresh_since: Option<Instant>,
    all_ready_since: Option<Instant>,
}

/// How the copy on disk stands to what is in use.
#[derive(PartialEq)]
enum DiskCopy {
    Kept,
    Due,
    Failed,
}

impl CertManager {
    async fn run(mut self, check: Check) {
        let mut complaint = None;
        loop {
            let problem = self.follow_source().await.err();
            match &problem {
                Some(problem) if self.in_use.is_none() => check.fail(problem),
                Some(problem) if complaint.as_ref() != Some(problem) => warn!("{problem}; keeping what is in use"),
                _ => {}
            }
            complaint = problem;
            self.keep_copy();
            if self.in_use.is_some() {
                check.report(&self.renew_if_due(SystemTime::now()));
            }
            // A short poll of the wall clock notices a suspend or a corrected clock. One long timer would not.
            tokio::select! {
                () = self.source.changed() => {}
                () = tokio::time::sleep(POLL_INTERVAL) => {}
            }
        }
    }

    async fn follow_source(&mut self) -> Result<(), String> {
        let files = self.source.load(self.in_use.as_ref().map(|(files, _)| files)).await?;
        self.adopt(files.clone(), SystemTime::now())?;
        let Some(authority) = self.certs.state().and_then(|state| state.authority.clone()) else { return Ok(()) };
        if self.may_step(&authority).await.map_err(|problem| format!("cannot rotate the CA: {problem}"))? {
            self.source.replace(&files, rotation::step(&files, &authority, SystemTime::now())?).await?;
        }
        Ok(())
    }

    fn adopt(&mut self, files: Files, now: SystemTime) -> Result<(), String> {
        if self.in_use.as_ref().is_some_and(|(in_use, _)| *in_use == files) {
            return Ok(());
        }
        let material = self.source.open(&files, now)?;
        let state =
            CertState::new(&material, &self.wanted, now).map_err(|problem| format!("{}: {problem}", self.source))?;
        let phase = state.authority.as_deref().map_or(Phase::Steady, Phase::of);
        info!(ca = state.root.fingerprint, rotation = phase.name(), "using {}", self.source);
        self.certs.publish(state);
        (self.in_use, self.all_ready_since, self.copy) = (Some((files, material)), None, DiskCopy::Due);
        self.keep_copy();
        Ok(())
    }

    fn keep_copy(&mut self) {
        let Some((files, _)) = self.in_use.as_ref().filter(|_| self.copy != DiskCopy::Kept) else { return };
        let problem = self.source.remember(files).err();
        problem.iter().filter(|_| self.copy == DiskCopy::Due).for_each(|problem| warn!("{problem}"));
        self.copy = if problem.is_some() { DiskCopy::Failed } else { DiskCopy::Kept };
    }

    /// An error is something in use that has run out, and that this process cannot renew.
    fn renew_if_due(&self, now: SystemTime) -> Result<(), String> {
        let validity = match &self.in_use {
            None => return Ok(()),
            Some((_, Material::Given { pair, .. })) => pair.validity,
            Some((_, material @ Material::Authority(authority))) => {
                if self.certs.state().is_none_or(|state| state.leaf_validity.is_due(now)) {
                    self.certs.publish(CertState::new(material, &self.wanted, now)?);
                }
                authority.root.validity
            }
        };
        validity.ensure_current(&self.source, now)
    }

    async fn may_step(&mut self, authority: &Authority) -> Result<bool, String> {
        if let Coordination::Fixed = self.coordination {
            return Ok(false);
        }
        if Phase::of(authority) == Phase::Steady {
            (self.hosts, self.own_lease_fresh_since) = (None, None);
            let is_old = SystemTime::now() + ROTATE_BEFORE_EXPIRY > authority.root.validity.not_after;
            return Ok(is_old && authority.is_own && self.source.is_shared());
        }
        let mut reports = self.certs.reported();
        if let Coordination::Cluster(client, namespace) = &self.coordination {
            let leases = self.hosts.get_or_insert_with(|| presence::watch_all(client, namespace)).objects().await;
            let leases = leases.map_err(|error| error.to_string())?;
            let (peers, expired): (Vec<_>, Vec<_>) = leases.values().map(Peer::of).partition(Peer::is_live);
            // Another host's lapsed Lease shows that it has gone only if this host could renew its own all the while.
            let is_fresh = peers.iter().any(|peer| peer.host == host::name() && peer.age < LEASE_PROOF);
            self.own_lease_fresh_since = self.own_lease_fresh_since.or(Some(Instant::now())).filter(|_| is_fresh);
            if !self.own_lease_fresh_since.is_some_and(|since| expired.is_empty() || since.elapsed() > LEASE_PROOF) {
                self.all_ready_since = None;
                return Ok(false);
            }
            reports.extend(peers.iter().map(RotationProgress::from_peer));
        }
        let all_ready = reports.iter().all(|progress| progress.is_up_to_date(authority));
        self.all_ready_since = self.all_ready_since.or(Some(Instant::now())).filter(|_| all_ready);
        Ok(self.all_ready_since.is_some_and(|since| since.elapsed() >= SETTLE))
    }
}

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Lets what a host has seen in the API reach the caches of the API servers too.
const SETTLE: Duration = Duration::from_secs(3);
/// Three renewals of a Lease.
const LEASE_PROOF: Duration = Duration::from_secs(30);
const ROTATE_BEFORE_EXPIRY: Duration = Duration::from_hours(365 * 24);
