//! The controller that maintains the MutatingWebhookConfiguration through which API servers call the injector.
//!
//! Each injector publishes its URL and CA in a Lease. `plan` compares the Leases with the stored configuration, and
//! this module makes the write that it calls for.

mod plan;
mod selectors;
mod service;
mod watches;
mod webhooks;

use std::net::SocketAddr;
use std::time::Duration;

use hookway_base::limits::Backoff;
use hookway_base::{Check, Health, Shutdown, host};
use hookway_certs::rotation::RotationProgress;
use hookway_certs::{CertState, Certs, TrustBundle};
use hookway_cluster::api;
use hookway_cluster::membership::{LeaseAnnotations, MemberLease};
use hookway_cluster::well_known::{
    DEFINITIONS_ANNOTATION, INJECTOR_REGISTRATION, INJECTOR_ROLE, MUTATING_WEBHOOKS_RESOURCE,
};
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use kube::api::PostParams;
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::{debug, info, warn};

use self::plan::{RegistrationAction, plan};
use self::selectors::WebhookSelectors;
pub use self::service::InjectorService;
use self::watches::RegistrationWatches;
use self::webhooks::LocalInjector;
use crate::audit::SUMMARY_ANNOTATION;
use crate::decision::Policy;
use crate::sources::Definitions;

/// The settings of the controller that registers the injector as a mutating webhook.
///
/// An injector on a host is registered by a loopback URL, so each API server calls the one on its own host. An
/// injector in a pod is registered by a Service.
pub struct Registration {
    pub client: Client,
    /// Hookway's own namespace, which holds the injectors' Leases.
    pub namespace: String,
    pub policy: Policy,
    pub certs: Certs,
    /// The definitions, whose fingerprint goes on the Lease so that operators can see when hosts differ.
    pub definitions: Definitions,
    /// The address at which the API server on this host reaches the injector.
    pub address: SocketAddr,
}

impl Registration {
    /// Registers an injector on a host as soon as it has a certificate, and repairs the registration until the drain.
    ///
    /// The registration stays when the process stops, because other hosts share it.
    pub fn start(self, health: &Health, shutdown: &Shutdown) {
        self.start_with_service(None, health, shutdown);
    }

    /// Like [`Self::start`], but registers `service` in place of the address, if there is one. A Service is not
    /// registered until it has a ready endpoint.
    pub fn start_with_service(self, service: Option<InjectorService>, health: &Health, shutdown: &Shutdown) {
        let check = health.check("injector registration", "a certificate and the API server");
        shutdown.spawn_with_cleanup(self.run(service, check, shutdown.clone()));
    }

    async fn run(self, service: Option<InjectorService>, check: Check, shutdown: Shutdown) {
        let cert_state = tokio::select! {
            state = self.certs.ready() => state,
            () = shutdown.draining() => return,
        };
        let lease = MemberLease {
            client: self.client.clone(),
            namespace: self.namespace.clone(),
            role: INJECTOR_ROLE,
            host: host::name(),
        };
        let (sender, receiver) = watch::channel(self.local_injector(&cert_state, service.as_ref()).lease_annotations());
        tokio::select! {
            () = lease.keep_renewed(receiver, &shutdown) => {}
            () = self.reconcile_forever(service.as_ref(), &sender, &check) => {}
        }
        lease.release().await;
    }

    /// Updates the Lease's annotations and reconciles the configuration, whenever one of their inputs changes.
    async fn reconcile_forever(
        &self,
        service: Option<&InjectorService>,
        lease_annotations: &watch::Sender<LeaseAnnotations>,
        check: &Check,
    ) {
        let mut watches = RegistrationWatches::start(&self.client, &self.namespace, service);
        let mut cert_changes = self.certs.changes();
        let mut catalog_changes = self.definitions.changes();
        let mut backoff = Backoff::up_to(Duration::from_secs(3));
        let mut has_create_failed = false;
        loop {
            let cert_state = self.certs.ready().await;
            let local = self.local_injector(&cert_state, service);
            let progress = rotation_progress(&cert_state, watches.registered().await.ok().flatten());

            let mut annotations = local.lease_annotations();
            annotations.extend(progress.to_annotations());
            if let Some(fingerprint) = self.definitions.fingerprint() {
                annotations.insert(DEFINITIONS_ANNOTATION.into(), fingerprint);
                let summary = Some(self.definitions.catalog().summary()).filter(|text| text.len() <= MAX_SUMMARY_BYTES);
                annotations.extend(summary.map(|summary| (SUMMARY_ANNOTATION.into(), summary)));
            }
            annotations.extend(local.selectors.as_ref().map(WebhookSelectors::annotation));
            if *lease_annotations.borrow() != annotations {
                lease_annotations.send_replace(annotations);
            }
            self.certs.report(INJECTOR_ROLE, progress);

            let result = self.reconcile(&local, &mut watches, &mut has_create_failed).await;
            check.report(&result);
            match result {
                Ok(ReconcileEffect::Unchanged) => backoff.reset(),
                // Waiting after a write too keeps a controller that undoes it from drawing this one into a tight loop.
                Ok(ReconcileEffect::WriteAttempted) | Err(_) => backoff.wait().await,
            }
            tokio::select! {
                () = watches.changed() => {}
                _ = cert_changes.changed() => {}
                _ = catalog_changes.changed() => {}
                () = sleep(RESYNC_INTERVAL) => {}
            }
        }
    }

    /// Makes the write that the plan calls for, if any. An error makes this process unready.
    ///
    /// `has_create_failed` remembers between calls whether the last write was a creation that failed.
    async fn reconcile(
        &self,
        local: &LocalInjector,
        watches: &mut RegistrationWatches,
        has_create_failed: &mut bool,
    ) -> Result<ReconcileEffect, String> {
        let mut observed = watches.observe().await?;
        // A failed creation makes this pod unready, which can leave the Service without a ready endpoint. Keep trying
        // all the same. Otherwise there would be nothing to do, and the pod would become ready as if all were well.
        observed.may_create |= *has_create_failed;

        match plan(local, &observed)? {
            RegistrationAction::Keep => return Ok(ReconcileEffect::Unchanged),
            RegistrationAction::Create(desired) => {
                let result = self.write(local, desired, WriteVerb::Create).await;
                *has_create_failed = result.is_err();
                result?;
            }
            RegistrationAction::Replace(desired) => {
                *has_create_failed = false;
                match self.write(local, desired, WriteVerb::Update).await {
                    // Unready pods would leave their Service, and the calls that still work would then fail too.
                    Err(problem) if local.service.is_some() => warn!("the registration is out of date: {problem}"),
                    result => result?,
                }
            }
        }
        Ok(ReconcileEffect::WriteAttempted)
    }

    /// Stores `desired`. A conflict is not an error, because it means that another injector has just written.
    async fn write(
        &self,
        local: &LocalInjector,
        mut desired: MutatingWebhookConfiguration,
        verb: WriteVerb,
    ) -> Result<(), String> {
        if let Some(service) = &local.service {
            service.set_owner(&self.client, &mut desired).await?;
        }
        let configurations = Api::all(self.client.clone());
        let params = PostParams::default();
        let written = match verb {
            WriteVerb::Create => {
                api::call("create", MUTATING_WEBHOOKS_RESOURCE, configurations.create(&params, &desired)).await
            }
            WriteVerb::Update => {
                let request = configurations.replace(INJECTOR_REGISTRATION, &params, &desired);
                api::call("update", MUTATING_WEBHOOKS_RESOURCE, request).await
            }
        };
        match written {
            Ok(stored) => {
                let failure_policy = webhooks::failure_policy(&stored);
                info!("registered the injector at {} with failurePolicy {failure_policy}", local.url());
            }
            Err(error) if error.is_conflict() => debug!("another host wrote the registration first"),
            Err(error) => return Err(error.to_string()),
        }
        Ok(())
    }

    fn local_injector(&self, cert_state: &CertState, service: Option<&InjectorService>) -> LocalInjector {
        LocalInjector {
            host: host::name(),
            authority: service.map_or_else(|| self.address.to_string(), InjectorService::host),
            service: service.cloned(),
            ca_bundle: cert_state.trust.pem(),
            root: cert_state.root.pem(),
            policy: self.policy.clone(),
            selectors: self.definitions.has_synced().then(|| WebhookSelectors::of(&self.definitions.catalog())),
        }
    }
}

enum ReconcileEffect {
    Unchanged,
    WriteAttempted,
}

enum WriteVerb {
    Create,
    Update,
}

/// Reports how far this injector is in a CA rotation.
///
/// A rotation may sign with a new root only once API servers trust it. They get their roots from the stored
/// configuration, so a root counts as trusted only when it is there.
fn rotation_progress(cert_state: &CertState, registered: Option<MutatingWebhookConfiguration>) -> RotationProgress {
    let stored_bundle = registered
        .and_then(|registered| TrustBundle::parse("the caBundle", webhooks::ca_bundle(&registered)).ok())
        .unwrap_or_default();
    RotationProgress {
        trusts: &stored_bundle.fingerprints() & &cert_state.trust.fingerprints(),
        signs: Some(cert_state.root.fingerprint.clone()),
    }
}

/// The longest time between two reconciliations. A Lease expires without any watch event.
const RESYNC_INTERVAL: Duration = Duration::from_secs(3);
/// The Lease is written every few seconds, so the summary of a larger catalog is left off it.
const MAX_SUMMARY_BYTES: usize = 64 << 10;
