//! Keeping the MutatingWebhookConfiguration that makes API servers call the injector.

mod plan;
mod service;

use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::OptionFuture;
use hookway_base::{Check, Health, Shutdown, host, limits::Backoff};
use hookway_certs::rotation::Progress;
use hookway_certs::{CertState, Certs, Trust};
use hookway_cluster::membership::{self, MemberLease, Peer};
use hookway_cluster::registration::{NAME, RESOURCE};
use hookway_cluster::well_known::{DEFINITIONS_ANNOTATION, INJECTOR_ROLE};
use hookway_cluster::{Reflector, WatchSpec, api};
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::PostParams;
use kube::{Api, Client};
use tokio::sync::watch;
use tracing::{debug, info, warn};

use self::plan::{LocalInjector, ObservedState, RegistrationAction};
pub use self::service::InjectorService;
use crate::decision::Policy;
use crate::sources::Definitions;

/// The registration of an injector: on a host by a loopback URL that every API server will call, in a pod by a Service.
pub struct Registration {
    pub client: Client,
    pub namespace: String,
    pub policy: Policy,
    pub certs: Certs,
    pub definitions: Definitions,
    /// Where the API server on this host reaches the injector.
    pub address: SocketAddr,
}

impl Registration {
    /// Registers once there is a certificate to serve with, and repairs the registration until the drain.
    ///
    /// A stop leaves it in place, because other hosts share it.
    pub fn start(self, health: &Health, shutdown: &Shutdown) {
        self.start_with_service(None, health, shutdown);
    }

    /// The same, by `service` if there is one. That is registered only once it has a ready endpoint.
    pub fn start_with_service(self, service: Option<InjectorService>, health: &Health, shutdown: &Shutdown) {
        let check = health.check("injector registration", "a certificate and the API server");
        let signal = shutdown.clone();
        shutdown.spawn_with_cleanup(async move {
            let state = tokio::select! {
                state = self.certs.ready() => state,
                () = signal.draining() => return,
            };
            let presence = MemberLease {
                client: self.client.clone(),
                namespace: self.namespace.clone(),
                role: INJECTOR_ROLE,
                host: host::name(),
            };
            let (facts, announced) = watch::channel(self.offer(&state, service.as_ref()).facts());
            tokio::select! {
                () = presence.keep_renewed(announced, &signal) => {}
                () = self.keep(service.as_ref(), &facts, &check) => {}
            }
            presence.release().await;
        });
    }

    async fn keep(
        &self,
        service: Option<&InjectorService>,
        facts: &watch::Sender<membership::LeaseAnnotations>,
        check: &Check,
    ) {
        let api_servers = WatchSpec::of::<Lease>()
            .in_namespace("kube-system")
            .labelled(hookway_cluster::well_known::API_SERVER_LEASE_SELECTOR);
        let mut watched = RegistrationWatches {
            registered: Reflector::start(&self.client, WatchSpec::of::<MutatingWebhookConfiguration>().named(NAME)),
            injectors: membership::watch_peers(&self.client, &self.namespace, INJECTOR_ROLE),
            api_servers: service.is_none().then(|| Reflector::start(&self.client, api_servers)),
            slices: service.map(|service| service.watch_slices(&self.client)),
            is_overdue: false,
        };
        let (mut certificates, mut backoff) = (self.certs.changes(), Backoff::up_to(Duration::from_secs(3)));
        loop {
            let state = self.certs.ready().await;
            let (offer, progress) = (self.offer(&state, service), progress(&state, &mut watched).await);
            let definitions = self.definitions.fingerprint().map(|found| (DEFINITIONS_ANNOTATION.into(), found));
            let announced: membership::LeaseAnnotations =
                offer.facts().into_iter().chain(progress.facts()).chain(definitions).collect();
            facts.send_if_modified(|facts| std::mem::replace(facts, announced) != *facts);
            self.certs.report(INJECTOR_ROLE, progress);
            let result = self.reconcile(&offer, &mut watched).await;
            check.report(&result);
            // Also after a write, so that another controller which undoes it cannot draw us into a tight loop.
            match result {
                Ok(false) => backoff.reset(),
                Ok(true) | Err(_) => backoff.wait().await,
            }
            tokio::select! {
                () = watched.registered.changed() => {}
                () = watched.injectors.changed() => {}
                Some(()) = OptionFuture::from(watched.api_servers.as_mut().map(Reflector::changed)) => {}
                Some(()) = OptionFuture::from(watched.slices.as_mut().map(Reflector::changed)) => {}
                _ = certificates.changed() => {}
                () = tokio::time::sleep(RECHECK_INTERVAL) => {}
            }
        }
    }

    /// Returns whether it had to write.
    async fn reconcile(&self, offer: &LocalInjector, watched: &mut RegistrationWatches) -> Result<bool, String> {
        let registered = watched.registered.object().await.map_err(|error| error.to_string())?;
        let injectors = watched.injectors.objects().await.map_err(|error| error.to_string())?;
        let api_servers = OptionFuture::from(watched.api_servers.as_mut().map(Reflector::objects)).await.transpose();
        let api_servers = api_servers.map_err(|error| format!("in kube-system, {error}"))?.unwrap_or_default();
        let is_served = OptionFuture::from(watched.slices.as_mut().map(service::has_ready_endpoint)).await.transpose();
        let world = ObservedState {
            registered,
            injectors: injectors.values().map(Peer::of).filter(Peer::is_live).collect(),
            api_server_hosts: api_servers.values().map(membership::api_server_host).collect(),
            is_served: is_served.map_err(|error| error.to_string())?.unwrap_or(true) || watched.is_overdue,
        };
        let (wanted, exists) = match plan::next_step(offer, &world)? {
            RegistrationAction::Keep => return Ok(false),
            RegistrationAction::Create(wanted) => (wanted, false),
            RegistrationAction::Replace(wanted) => (wanted, true),
        };
        let written = self.write(offer, wanted, exists).await;
        watched.is_overdue = !exists && written.is_err();
        match written {
            // Unready pods leave their Service, which would then fail the calls that still work.
            Err(problem) if exists && offer.service.is_some() => warn!("the registration is out of date: {problem}"),
            result => result?,
        }
        Ok(true)
    }

    async fn write(
        &self,
        offer: &LocalInjector,
        mut wanted: MutatingWebhookConfiguration,
        exists: bool,
    ) -> Result<(), String> {
        if let Some(service) = &offer.service {
            service.adopt(&self.client, &mut wanted).await?;
        }
        let (configurations, params) = (Api::all(self.client.clone()), PostParams::default());
        let written = if exists {
            api::call("update", RESOURCE, configurations.replace(NAME, &params, &wanted)).await
        } else {
            api::call("create", RESOURCE, configurations.create(&params, &wanted)).await
        };
        match written {
            Ok(stored) => {
                info!("registered the injector at {} with failurePolicy {}", offer.url, plan::policy(&stored))
            }
            Err(error) if error.is_conflict() => debug!("another host wrote the registration first"),
            Err(error) => return Err(error.to_string()),
        }
        Ok(())
    }

    fn offer(&self, state: &CertState, service: Option<&InjectorService>) -> LocalInjector {
        let authority = service.map_or_else(|| self.address.to_string(), InjectorService::host);
        LocalInjector {
            host: host::name(),
            url: format!("https://{authority}/mutate"),
            service: service.cloned(),
            ca_bundle: state.trust.pem(),
            root: state.root.pem(),
            policy: self.policy.clone(),
        }
    }
}

/// A rotation may sign with a new root only once API servers have it from the registration.
async fn progress(state: &CertState, watched: &mut RegistrationWatches) -> Progress {
    let registered = watched.registered.object().await.ok().flatten();
    let bundle =
        registered.and_then(|registered| Trust::from_pem(plan::ca_bundle(&registered)).ok()).unwrap_or_default();
    Progress {
        trusts: &bundle.fingerprints() & &state.trust.fingerprints(),
        signs: Some(state.root.fingerprint.clone()),
    }
}

struct RegistrationWatches {
    registered: Reflector<MutatingWebhookConfiguration>,
    injectors: Reflector<Lease>,
    /// On a host.
    api_servers: Option<Reflector<Lease>>,
    /// Behind a Service.
    slices: Option<Reflector<service::SliceReadiness>>,
    /// Creating it failed. That makes this pod unready and may empty the Service, which must not pass for a cure.
    is_overdue: bool,
}

/// Leases expire without an event.
const RECHECK_INTERVAL: Duration = Duration::from_secs(3);
