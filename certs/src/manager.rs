//! The task that keeps the [`CertState`] up to date with the store and the clock.

use std::time::{Duration, SystemTime};

use hookway_base::{Check, supervisor};
use tracing::{info, warn};

use crate::ca_files::CaFiles;
use crate::coordinator::{Coordination, RotationCoordinator};
use crate::rotation::{self, Phase};
use crate::state::{CertOptions, CertState, Certs};
use crate::store::{CertStore, KeyMaterial};

impl Certs {
    /// Starts the task that loads `store`, renews this process's leaves and advances rotations. It reports to `check`.
    ///
    /// Whatever is on disk is loaded before this returns, and a fault there is an error. A Secret is loaded in the
    /// background, so the state can still be `None` afterwards.
    pub fn start(
        store: CertStore,
        options: CertOptions,
        coordination: Coordination,
        check: Check,
    ) -> Result<Self, String> {
        let certs = Self::default();
        let mut manager = CertManager {
            store,
            options,
            coordinator: RotationCoordinator::new(coordination),
            certs: certs.clone(),
            in_use: None,
            disk_copy: DiskCopy::UpToDate,
        };
        if let Some(files) = manager.store.load_from_disk()? {
            manager.use_files(files, SystemTime::now())?;
            check.report(&manager.renew_if_due(SystemTime::now()));
        }
        supervisor::spawn_forever("the renewal of certificates", manager.run(check));
        Ok(certs)
    }
}

struct CertManager {
    store: CertStore,
    options: CertOptions,
    coordinator: RotationCoordinator,
    certs: Certs,
    /// The last good content of the store. It stays in use while the store is damaged or cannot be read.
    in_use: Option<LoadedFiles>,
    disk_copy: DiskCopy,
}

struct LoadedFiles {
    files: CaFiles,
    material: KeyMaterial,
}

/// Whether the files in use have been copied to the state directory, which a store in a Secret needs.
#[derive(PartialEq)]
enum DiskCopy {
    UpToDate,
    /// The files have changed, and no attempt has been made to copy them yet.
    Outdated,
    /// An attempt has failed and been logged. Further attempts are silent.
    Failed,
}

impl CertManager {
    async fn run(mut self, check: Check) {
        let mut last_problem = None;
        loop {
            let problem = self.reconcile().await.err();
            if let Some(problem) = &problem {
                if self.in_use.is_none() {
                    check.fail(problem);
                } else if last_problem.as_ref() != Some(problem) {
                    warn!("{problem}; keeping what is in use");
                }
            }
            last_problem = problem;
            self.update_disk_copy();
            if self.in_use.is_some() {
                check.report(&self.renew_if_due(SystemTime::now()));
            }
            // Polling the wall clock notices a suspend or a corrected clock, which one long timer would not.
            tokio::select! {
                () = self.store.changed() => {}
                () = tokio::time::sleep(POLL_INTERVAL) => {}
            }
        }
    }

    /// Takes up any change in the store, and then writes the next step of a rotation to it if one is due.
    async fn reconcile(&mut self) -> Result<(), String> {
        let files = self.store.read_or_create(self.in_use.as_ref().map(|in_use| &in_use.files)).await?;
        self.use_files(files.clone(), SystemTime::now())?;

        let Some(authority) = self.in_use.as_ref().and_then(|in_use| in_use.material.authority()) else {
            return Ok(());
        };
        let should_step = self.coordinator.should_step(authority, &self.store, &self.certs).await;
        if should_step.map_err(|error| format!("cannot rotate the CA: {error}"))? {
            let stepped = rotation::step(&files, authority, SystemTime::now())?;
            let successor =
                CertState::new(&self.store.parse(&stepped, SystemTime::now())?, &self.options, SystemTime::now())?;
            if let Some(fault) = self.new_fault(&successor) {
                return Err(format!("cannot rotate {}, because with its next.crt {fault}", self.store));
            }
            self.store.compare_and_replace(&files, stepped).await?;
        }
        Ok(())
    }

    /// Builds a new state from `files`, unless they are already in use. After an error, the old state stays.
    fn use_files(&mut self, files: CaFiles, now: SystemTime) -> Result<(), String> {
        if self.in_use.as_ref().is_some_and(|in_use| in_use.files == files) {
            return Ok(());
        }
        let material = self.store.parse(&files, now)?;
        let state =
            CertState::new(&material, &self.options, now).map_err(|problem| format!("{}: {problem}", self.store))?;
        if let Some(fault) = self.new_fault(&state) {
            return Err(format!("{}: {fault}", self.store));
        }
        let phase = state.authority.as_deref().map_or(Phase::Steady, Phase::of);
        info!(ca = state.root.fingerprint, rotation = phase.name(), "using {}", self.store);
        self.certs.set_state(state);
        self.in_use = Some(LoadedFiles { files, material });
        self.coordinator.restart_wait();
        self.disk_copy = DiskCopy::Outdated;
        self.update_disk_copy();
        Ok(())
    }

    /// The fault of `candidate`, if it would replace a state that has none.
    ///
    /// With nothing better to keep, a faulty state is used. The listeners whose certificates do verify then serve.
    fn new_fault<'a>(&self, candidate: &'a CertState) -> Option<&'a String> {
        candidate.fault.as_ref().filter(|_| self.certs.state().is_some_and(|in_use| in_use.fault.is_none()))
    }

    fn update_disk_copy(&mut self) {
        let Some(in_use) = &self.in_use else { return };
        if self.disk_copy == DiskCopy::UpToDate {
            return;
        }
        match self.store.save_disk_copy(&in_use.files) {
            Ok(()) => self.disk_copy = DiskCopy::UpToDate,
            Err(problem) => {
                if self.disk_copy == DiskCopy::Outdated {
                    warn!("{problem}");
                }
                self.disk_copy = DiskCopy::Failed;
            }
        }
    }

    /// Issues new leaves if the current ones are due for renewal.
    ///
    /// It also fails if the CA, or a leaf that the operator provided, is not valid at `now`, or if peers would
    /// refuse a leaf.
    fn renew_if_due(&self, now: SystemTime) -> Result<(), String> {
        let Some(LoadedFiles { material, .. }) = &self.in_use else { return Ok(()) };
        match material {
            KeyMaterial::Provided { identity, .. } => identity.validity.ensure_current(&self.store, now)?,
            KeyMaterial::Authority(authority) => {
                if self.certs.state().is_none_or(|state| state.leaf_validity.is_due(now)) {
                    self.certs.set_state(CertState::new(material, &self.options, now)?);
                }
                authority.root.validity.ensure_current(&self.store, now)?;
            }
        }
        match self.certs.state().and_then(|state| state.fault.clone()) {
            Some(fault) => Err(format!("{}: {fault}", self.store)),
            None => Ok(()),
        }
    }
}

const POLL_INTERVAL: Duration = Duration::from_secs(1);
