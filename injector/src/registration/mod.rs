//! Keeping the MutatingWebhookConfiguration that makes API servers call the injector.

mod plan;
mod service;

use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::OptionFuture;
use hookway_base::{Backoff, Check, Health, Shutdown, host};
use hookway_certs::rotation::Progress;
use hookway_certs::{CertState, Certs, Trust};
use hookway_cluster::presence::{self, Peer, Presence};
use hookway_cluster::registration::{NAME, RESOURCE};
use hookway_cluster::{Collection, Mirror, api};
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::PostParams;
use kube::{Api, Client};
use tokio::sync::watch;
use tracing::{debug, info, warn};

use self::plan::{Offer, Step, World};
pub use self::service::InjectorService;
use crate::decision::Policy;
use crate::sources::Definitions;

/// Each registered injector keeps a Lease of this role.
pub const ROLE: &str = "injector";
/// On that Lease: the fingerprint of its definitions. It is for people, and decides nothing. Older releases lack it.
pub const DEFINITIONS_FACT: &str = "hookway.dev/definitions";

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
        self.start_behind(None, health, shutdown);
    }

    /// The same, by `service` if there is one. That is registered only once it has a ready endpoint.
    pub fn start_behind(self, service: Option<InjectorService>, health: &Health, shutdown: &Shutdown) {
        let check = health.check("injector registration", "a certificate and the API server");
        let signal = shutdown.clone();
        shutdown.spawn_with_cleanup(async move {
            let state = tokio::select! {
                state = self.certs.ready() => state,
                () = signal.draining() => return,
            };
            let presence = Presence {
                client: self.client.clone(),
                namespace: self.namespace.clone(),
                role: ROLE,
                host: host::name(),
            };
            let (facts, announced) = watch::channel(self.offer(&state, service.as_ref()).facts());
            tokio::select! {
                () = presence.keep(announced, &signal) => {}
                () = self.keep(service.as_ref(), &facts, &check) => {}
            }
            presence.withdraw().await;
        });
    }

    async fn keep(&self, service: Option<&InjectorService>, facts: &watch::Sender<presence::Facts>, check: &Check) {
        let api_servers = Collection::of::<Lease>().in_namespace("kube-system").labelled(presence::API_SERVER_LEASES);
        let mut watched = Watched {
            registered: Mirror::start(&self.client, Collection::of::<MutatingWebhookConfiguration>().named(NAME)),
            injectors: presence::watch_peers(&self.client, &self.namespace, ROLE),
            api_servers: service.is_none().then(|| Mirror::start(&self.client, api_servers)),
            slices: service.map(|service| service.watch_slices(&self.client)),
            is_overdue: false,
        };
        let (mut certificates, mut backoff) = (self.certs.changes(), Backoff::up_to(Duration::from_secs(3)));
        loop {
            let state = self.certs.ready().await;
            let (offer, progress) = (self.offer(&state, service), progress(&state, &mut watched).await);
            let definitions = self.definitions.fingerprint().map(|found| (DEFINITIONS_FACT.into(), found));
            let announced: presence::Facts =
                offer.facts().into_iter().chain(progress.facts()).chain(definitions).collect();
            facts.send_if_modified(|facts| std::mem::replace(facts, announced) != *facts);
            self.certs.report(ROLE, progress);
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
                Some(()) = OptionFuture::from(watched.api_servers.as_mut().map(Mirror::changed)) => {}
                Some(()) = OptionFuture::from(watched.slices.as_mut().map(Mirror::changed)) => {}
                _ = certificates.changed() => {}
                () = tokio::time::sleep(RECHECK_INTERVAL) => {}
            }
        }
    }

    /// Returns whether it had to write.
    async fn reconcile(&self, offer: &Offer, watched: &mut Watched) -> Result<bool, String> {
        let registered = watched.registered.object().await.map_err(|error| error.to_string())?;
        let injectors = watched.injectors.objects().await.map_err(|error| error.to_string())?;
        let api_servers = OptionFuture::from(watched.api_servers.as_mut().map(Mirror::objects)).await.transpose();
        let api_servers = api_servers.map_err(|error| format!("in kube-system, {error}"))?.unwrap_or_default();
        let is_served = OptionFuture::from(watched.slices.as_mut().map(service::has_ready_endpoint)).await.transpose();
        let world = World {
            registered,
            injectors: injectors.values().map(Peer::of).filter(Peer::is_live).collect(),
            api_server_hosts: api_servers.values().map(presence::api_server_host).collect(),
            is_served: is_served.map_err(|error| error.to_string())?.unwrap_or(true) || watched.is_overdue,
        };
        let (wanted, exists) = match plan::next_step(offer, &world)? {
            Step::Keep => return Ok(false),
            Step::Create(wanted) => (wanted, false),
            Step::Replace(wanted) => (wanted, true),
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

    async fn write(&self, offer: &Offer, mut wanted: MutatingWebhookConfiguration, exists: bool) -> Result<(), String> {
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

    fn offer(&self, state: &CertState, service: Option<&InjectorService>) -> Offer {
        let authority = service.map_or_else(|| self.address.to_string(), InjectorService::host);
        Offer {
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
async fn progress(state: &CertState, watched: &mut Watched) -> Progress {
    let registered = watched.registered.object().await.ok().flatten();
    let bundle =
        registered.and_then(|registered| Trust::from_pem(plan::ca_bundle(&registered)).ok()).unwrap_or_default();
    Progress {
        trusts: &bundle.fingerprints() & &state.trust.fingerprints(),
        signs: Some(state.root.fingerprint.clone()),
    }
}

struct Watched {
    registered: Mirror<MutatingWebhookConfiguration>,
    injectors: Mirror<Lease>,
    /// On a host.
    api_servers: Option<Mirror<Lease>>,
    /// Behind a Service.
    slices: Option<Mirror<service::SliceReadiness>>,
    /// Creating it failed. That makes this pod unready and may empty the Service, which must not pass for a cure.
    is_overdue: bool,
}

/// Leases expire without an event.
const RECHECK_INTERVAL: Duration = Duration::from_secs(3);
