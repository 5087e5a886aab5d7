//! The watches from which the registration's controller learns the state of the cluster.

use hookway_cluster::api::ApiError;
use hookway_cluster::membership::{self, Peer};
use hookway_cluster::well_known::{API_SERVER_LEASE_SELECTOR, INJECTOR_REGISTRATION, INJECTOR_ROLE, SYSTEM_NAMESPACE};
use hookway_cluster::{Reflector, WatchSpec};
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::coordination::v1::Lease;
use kube::Client;

use super::plan::ObservedState;
use super::service::{InjectorService, SliceReadiness, has_ready_endpoint};

/// The reflectors of everything that the plan depends on.
pub(super) struct RegistrationWatches {
    registered: Reflector<MutatingWebhookConfiguration>,
    injectors: Reflector<Lease>,
    reachability: ReachabilityWatch,
}

impl RegistrationWatches {
    /// Starts the watches. `namespace` is where the injectors' Leases are.
    pub(super) fn start(client: &Client, namespace: &str, service: Option<&InjectorService>) -> Self {
        let configuration = WatchSpec::of::<MutatingWebhookConfiguration>().named(INJECTOR_REGISTRATION);
        let reachability = match service {
            Some(service) => ReachabilityWatch::ServiceEndpoints(service.watch_slices(client)),
            None => {
                let leases =
                    WatchSpec::of::<Lease>().in_namespace(SYSTEM_NAMESPACE).labelled(API_SERVER_LEASE_SELECTOR);
                ReachabilityWatch::ApiServerLeases(Reflector::start(client, leases))
            }
        };
        Self {
            registered: Reflector::start(client, configuration),
            injectors: membership::watch_peers(client, namespace, INJECTOR_ROLE),
            reachability,
        }
    }

    /// The stored configuration, if it exists.
    pub(super) async fn registered(&mut self) -> Result<Option<MutatingWebhookConfiguration>, ApiError> {
        self.registered.object().await
    }

    /// Collects the current state. An error says why one of the watches has never synced.
    pub(super) async fn observe(&mut self) -> Result<ObservedState, String> {
        let registered = self.registered().await.map_err(|error| error.to_string())?;
        let leases = self.injectors.objects().await.map_err(|error| error.to_string())?;
        let mut api_server_hosts = Vec::new();
        let mut may_create = true;
        match &mut self.reachability {
            ReachabilityWatch::ApiServerLeases(reflector) => {
                let leases = reflector.objects().await.map_err(|error| format!("in {SYSTEM_NAMESPACE}, {error}"))?;
                api_server_hosts = leases.values().map(membership::api_server_host).collect();
            }
            ReachabilityWatch::ServiceEndpoints(slices) => {
                may_create = has_ready_endpoint(slices).await.map_err(|error| error.to_string())?;
            }
        }
        let injectors = leases.values().map(Peer::of).filter(Peer::is_live).collect();
        Ok(ObservedState { registered, injectors, api_server_hosts, may_create })
    }

    /// Completes when any of the watches has a change that has not been read yet.
    pub(super) async fn changed(&mut self) {
        let reachability_changed = async {
            match &mut self.reachability {
                ReachabilityWatch::ApiServerLeases(leases) => leases.changed().await,
                ReachabilityWatch::ServiceEndpoints(slices) => slices.changed().await,
            }
        };
        tokio::select! {
            () = self.registered.changed() => {}
            () = self.injectors.changed() => {}
            () = reachability_changed => {}
        }
    }
}

/// The watch that shows whether API servers can reach an injector.
enum ReachabilityWatch {
    /// On a host: the API servers' Leases, which name the hosts that need an injector.
    ApiServerLeases(Reflector<Lease>),
    /// In a pod: the EndpointSlices of the injector's Service.
    ServiceEndpoints(Reflector<SliceReadiness>),
}
