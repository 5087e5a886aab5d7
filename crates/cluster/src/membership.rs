//! Leases by which each host tells the others that it runs a role, and with what settings.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::BoxFuture;
use hookway_base::Shutdown;
use hookway_base::limits::Backoff;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, Preconditions};
use kube::{Api, Client, Resource, ResourceExt};
use tokio::sync::watch;
use tokio::time::Instant;
use tracing::{debug, info, warn};

use crate::api::{self, ApiError};
use crate::client::reflector::Reflector;
use crate::client::watch::WatchSpec;
use crate::well_known::{
    API_SERVER_LEASE_SELECTOR, LEASES_RESOURCE, MANAGER, RELAY_ROLE, ROLE_LABEL, SYSTEM_NAMESPACE,
};

/// Annotations on a Lease.
pub type LeaseAnnotations = BTreeMap<String, String>;

/// This host's Lease for one role.
pub struct MemberLease {
    pub client: Client,
    pub namespace: String,
    pub role: &'static str,
    pub host: String,
}

impl MemberLease {
    /// Keeps the Lease renewed, with the latest `facts`, until the drain begins.
    pub async fn keep_renewed(&self, mut facts: watch::Receiver<LeaseAnnotations>, shutdown: &Shutdown) {
        let (mut backoff, mut last_error) = (Backoff::up_to(RENEW_INTERVAL / 2), None);
        let renewing = async {
            loop {
                let lease = self.lease(facts.borrow_and_update().clone());
                let error = self.apply(&lease).await.err();
                match &error {
                    _ if error == last_error => {}
                    Some(error) => warn!("other hosts cannot see this {}: {error}", self.role),
                    None => info!("the Lease {} is being renewed again", self.name()),
                }
                last_error = error;
                if last_error.is_some() {
                    backoff.wait().await;
                    continue;
                }
                backoff.reset();
                tokio::select! {
                    Ok(()) = facts.changed() => {}
                    () = tokio::time::sleep(RENEW_INTERVAL) => {}
                }
            }
        };
        tokio::select! {
            () = renewing => {}
            () = shutdown.draining() => {}
        }
    }

    /// Deletes the Lease if that can be done quickly. Otherwise it expires. A successor on this host keeps it.
    pub async fn release(&self) {
        if hookway_base::net::handover::is_successor_serving() {
            return;
        }
        let name = self.name();
        let request = lease_requests(&self.namespace).delete(&name, &DeleteParams::default());
        if let Ok(Err(error)) =
            tokio::time::timeout(Duration::from_secs(1), api::send_write(&self.client, request)).await
        {
            debug!("cannot delete the Lease {name}: {error}");
        }
    }

    /// Creates or renews the Lease by server-side apply, and creates its namespace if that is missing.
    ///
    /// The future is boxed so that it is compiled here once, and not again in the crate of each role.
    fn apply<'a>(&'a self, lease: &'a Lease) -> BoxFuture<'a, Result<(), ApiError>> {
        let send = move || {
            let params = PatchParams::apply(MANAGER).force();
            let request = lease_requests(&self.namespace).patch(&self.name(), &params, &Patch::Apply(lease));
            api::send_write(&self.client, request)
        };
        Box::pin(async move {
            match api::call("patch", LEASES_RESOURCE, send()).await {
                Err(error) if error.is_not_found() => {
                    api::create_in(&self.client, &self.namespace, LEASES_RESOURCE, send).await
                }
                result => result,
            }
        })
    }

    fn lease(&self, facts: LeaseAnnotations) -> Lease {
        let mut metadata = api::own_metadata(&self.name());
        metadata.labels.get_or_insert_default().insert(ROLE_LABEL.into(), self.role.into());
        metadata.annotations = Some(facts);
        let spec = LeaseSpec {
            holder_identity: Some(self.host.clone()),
            lease_duration_seconds: Some(LEASE_SECONDS.into()),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..LeaseSpec::default()
        };
        Lease { metadata, spec: Some(spec) }
    }

    fn name(&self) -> String {
        object_name(self.role, &self.host)
    }
}

/// The name of an object that belongs to one host.
pub fn object_name(prefix: &str, host: &str) -> String {
    let host = host.replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
    format!("{prefix}-{}", host.trim_end_matches(['-', '.']))
}

/// Deletes the Leases whose hosts have been gone for a day. A host that returns makes its own again.
pub async fn remove_abandoned(
    client: &Client,
    namespace: &str,
    leases: &BTreeMap<String, Lease>,
) -> Result<(), ApiError> {
    for (name, lease) in leases.iter().filter(|(_, lease)| Peer::of(lease).age > Duration::from_hours(24)) {
        let unchanged = Preconditions { resource_version: lease.resource_version(), uid: None };
        let request = lease_requests(namespace).delete(name, &DeleteParams::default().preconditions(unchanged));
        api::unless_gone(api::call("delete", LEASES_RESOURCE, api::send_write(client, request)).await)?;
        info!("deleted the Lease {name}, which has not been renewed for a day");
    }
    Ok(())
}

/// Tells which Leases this process has itself seen go unrenewed. Their own times mislead after a long shutdown, a
/// restore of etcd, or on a host whose clock is wrong.
#[derive(Default)]
pub struct StaleLeases(BTreeMap<String, (Option<String>, Instant)>);

impl StaleLeases {
    /// Those of `leases` that have been the same in every call for ten minutes.
    pub fn observe(&mut self, leases: &BTreeMap<String, Lease>) -> BTreeMap<String, Lease> {
        self.0.retain(|name, (version, _)| leases.get(name).is_some_and(|lease| lease.resource_version() == *version));
        let mut is_idle = |name: &String, lease: &Lease| {
            let (_, since) = self.0.entry(name.clone()).or_insert_with(|| (lease.resource_version(), Instant::now()));
            since.elapsed() > Duration::from_secs(600)
        };
        leases
            .iter()
            .filter(|(name, lease)| is_idle(name, lease))
            .map(|(name, one)| (name.clone(), one.clone()))
            .collect()
    }
}

/// Follows the Leases of every host that runs `role`.
pub fn watch_peers(client: &Client, namespace: &str, role: &str) -> Reflector<Lease> {
    Reflector::start(client, WatchSpec::of::<Lease>().in_namespace(namespace).labelled(&format!("{ROLE_LABEL}={role}")))
}

/// Follows the Leases of every role that uses the CA.
pub fn watch_all(client: &Client, namespace: &str) -> Reflector<Lease> {
    Reflector::start(
        client,
        WatchSpec::of::<Lease>().in_namespace(namespace).labelled(&format!("{ROLE_LABEL},{ROLE_LABEL}!={RELAY_ROLE}")),
    )
}

/// The role that a Lease from [`watch_all`] is for.
pub fn role_of(lease: &Lease) -> Option<&str> {
    lease.labels().get(ROLE_LABEL).map(String::as_str)
}

/// What a Lease says of its holder.
#[derive(Clone, Debug, PartialEq)]
pub struct Peer {
    pub host: String,
    pub facts: LeaseAnnotations,
    /// How long ago the Lease was renewed, by this host's clock.
    pub age: Duration,
}

impl Peer {
    pub fn of(lease: &Lease) -> Self {
        let spec = lease.spec.clone().unwrap_or_default();
        let renewed = spec.renew_time.map_or(0, |time| time.0.as_second());
        Self {
            host: spec.holder_identity.unwrap_or_default(),
            facts: lease.annotations().clone(),
            age: Duration::from_secs((Timestamp::now().as_second() - renewed).try_into().unwrap_or(0)),
        }
    }

    pub fn is_live(&self) -> bool {
        self.age.as_secs() < u64::from(LEASE_SECONDS)
    }

    pub fn annotation(&self, name: &str) -> Option<&str> {
        self.facts.get(name).map(String::as_str)
    }
}

/// The host of an API server, from its Lease.
pub fn api_server_host(lease: &Lease) -> Option<String> {
    lease.labels().get("kubernetes.io/hostname").map(|host| host.to_lowercase())
}

pub async fn api_server_hosts(client: &Client) -> Result<BTreeSet<String>, ApiError> {
    let (leases, params) = (
        Api::<Lease>::namespaced(client.clone(), SYSTEM_NAMESPACE),
        ListParams::default().labels(API_SERVER_LEASE_SELECTOR),
    );
    Ok(api::call("list", LEASES_RESOURCE, leases.list(&params)).await?.iter().filter_map(api_server_host).collect())
}

/// A builder of requests for the Leases in `namespace`.
fn lease_requests(namespace: &str) -> kube::core::Request {
    kube::core::Request::new(Lease::url_path(&(), Some(namespace)))
}

const RENEW_INTERVAL: Duration = Duration::from_secs(10);
/// Long enough that a host whose clock is two minutes off still counts as live.
const LEASE_SECONDS: u16 = 180;

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_lease_that_is_being_renewed_is_never_taken_for_abandoned() {
        let leases = |live: &str| {
            let lease = |version| serde_json::from_value(serde_json::json!({"metadata": {"resourceVersion": version}}));
            BTreeMap::from([("gone".into(), lease("1").unwrap()), ("live".into(), lease(live).unwrap())])
        };
        let mut unrenewed = StaleLeases::default();
        assert!(unrenewed.observe(&leases("2")).is_empty());
        tokio::time::advance(Duration::from_secs(601)).await;
        assert_eq!(Vec::from_iter(unrenewed.observe(&leases("3")).into_keys()), ["gone"]);
    }
}
