//! Membership Leases, by which each Hookway process tells the others that it runs a role, and with which settings.
//!
//! A process renews one Lease for each such role ([`MemberLease`]), and watches those of its peers ([`watch_peers`]).

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::BoxFuture;
use hookway_base::Shutdown;
use hookway_base::limits::Backoff;
use hookway_base::net::handover;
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
    API_SERVER_LEASE_SELECTOR, LEASES_RESOURCE, MANAGER, RELAY_ROLE, ROLE_LABEL, SYSTEM_NAMESPACE, VERSION_ANNOTATION,
};

/// The annotations of a membership Lease, in which a process publishes settings such as its address.
pub type LeaseAnnotations = BTreeMap<String, String>;

/// This host's membership Lease for one role.
pub struct MemberLease {
    pub client: Client,
    pub namespace: String,
    /// The value of [`ROLE_LABEL`], which is also the start of the Lease's name.
    pub role: &'static str,
    /// The name of this host or pod, which becomes the Lease's `holderIdentity`.
    pub host: String,
}

impl MemberLease {
    /// Creates the Lease and renews it until the process starts to drain. New `annotations` are written at once.
    pub async fn keep_renewed(&self, annotations: watch::Receiver<LeaseAnnotations>, shutdown: &Shutdown) {
        tokio::select! {
            () = self.renew_forever(annotations) => {}
            () = shutdown.draining() => {}
        }
    }

    /// Deletes the Lease, but gives up after a second and leaves it to expire.
    ///
    /// If a new process on this host has taken over, the Lease is now that process's, and is left alone.
    pub async fn release(&self) {
        if handover::is_successor_serving() {
            return;
        }
        let name = self.name();
        let request = lease_requests(&self.namespace).delete(&name, &DeleteParams::default());
        if let Ok(Err(error)) = tokio::time::timeout(RELEASE_TIMEOUT, api::send_write(&self.client, request)).await {
            debug!("cannot delete the Lease {name}: {error}");
        }
    }

    async fn renew_forever(&self, mut annotations: watch::Receiver<LeaseAnnotations>) {
        let mut backoff = Backoff::up_to(RENEW_INTERVAL / 2);
        let mut last_error = None;
        loop {
            let lease = self.build(annotations.borrow_and_update().clone());
            if let Err(error) = self.apply(&lease).await {
                if last_error.as_ref() != Some(&error) {
                    warn!("other hosts cannot see this {}: {error}", self.role);
                }
                last_error = Some(error);
                backoff.wait().await;
                continue;
            }
            if last_error.take().is_some() {
                info!("the Lease {} is being renewed again", self.name());
            }
            backoff.reset();
            tokio::select! {
                Ok(()) = annotations.changed() => {}
                () = tokio::time::sleep(RENEW_INTERVAL) => {}
            }
        }
    }

    /// Creates or renews the Lease by server-side apply, and creates its namespace if that is missing.
    ///
    /// The future is boxed so that it is compiled here once, and not again in the crate of each role.
    fn apply<'a>(&'a self, lease: &'a Lease) -> BoxFuture<'a, Result<(), ApiError>> {
        let send = move || send_apply(&self.client, &self.namespace, lease);
        Box::pin(async move {
            match api::call("patch", LEASES_RESOURCE, send()).await {
                Err(error) if error.is_not_found() => {
                    api::create_in(&self.client, &self.namespace, LEASES_RESOURCE, send).await
                }
                result => result,
            }
        })
    }

    fn build(&self, mut annotations: LeaseAnnotations) -> Lease {
        annotations.insert(VERSION_ANNOTATION.into(), env!("CARGO_PKG_VERSION").into());
        let mut metadata = api::own_metadata(&self.name());
        metadata.labels.get_or_insert_default().insert(ROLE_LABEL.into(), self.role.into());
        metadata.annotations = Some(annotations);
        let spec = LeaseSpec {
            holder_identity: Some(self.host.clone()),
            lease_duration_seconds: Some(LEASE_DURATION_SECONDS.into()),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..LeaseSpec::default()
        };
        Lease { metadata, spec: Some(spec) }
    }

    fn name(&self) -> String {
        object_name(self.role, &self.host)
    }
}

/// The holder of a Lease, as the Lease describes it.
#[derive(Clone, Debug, PartialEq)]
pub struct Peer {
    /// The Lease's `holderIdentity`. In a membership Lease, this is the name of a host or a pod.
    pub host: String,
    /// The Lease's annotations.
    pub facts: LeaseAnnotations,
    /// How long ago the Lease was renewed, by this host's clock. It is zero if the renewal seems to be in the future.
    pub age: Duration,
}

impl Peer {
    /// Reads the holder of `lease`, and works out the Lease's age as of now.
    pub fn of(lease: &Lease) -> Self {
        let spec = lease.spec.clone().unwrap_or_default();
        let renewed_at = spec.renew_time.map_or(0, |time| time.0.as_second());
        let age_seconds = Timestamp::now().as_second() - renewed_at;
        Self {
            host: spec.holder_identity.unwrap_or_default(),
            facts: lease.annotations().clone(),
            age: Duration::from_secs(age_seconds.try_into().unwrap_or(0)),
        }
    }

    /// Whether the Lease has not yet expired.
    pub fn is_live(&self) -> bool {
        self.age.as_secs() < u64::from(LEASE_DURATION_SECONDS)
    }

    /// The value of one of the Lease's annotations.
    pub fn annotation(&self, name: &str) -> Option<&str> {
        self.facts.get(name).map(String::as_str)
    }
}

/// Detects the Leases that this process has itself observed not being renewed.
///
/// A Lease's own `renewTime` is not proof enough. It also looks old after the whole cluster has been shut down for a
/// long time, after a restore of etcd, and when a host's clock is wrong.
#[derive(Default)]
pub struct StaleLeases(BTreeMap<String, ObservedVersion>);

impl StaleLeases {
    /// Records the current `leases`, and returns those whose resource version has not changed for ten minutes.
    pub fn observe(&mut self, leases: &BTreeMap<String, Lease>) -> BTreeMap<String, Lease> {
        self.0.retain(|name, observed| {
            leases.get(name).is_some_and(|lease| lease.resource_version() == observed.resource_version)
        });
        let mut stale = BTreeMap::new();
        for (name, lease) in leases {
            let observed = self.0.entry(name.clone()).or_insert_with(|| ObservedVersion {
                resource_version: lease.resource_version(),
                first_seen: Instant::now(),
            });
            if observed.first_seen.elapsed() > STALE_AFTER {
                stale.insert(name.clone(), lease.clone());
            }
        }
        stale
    }
}

/// Creates or updates `lease` by server-side apply.
pub async fn apply_lease(client: &Client, namespace: &str, lease: &Lease) -> Result<(), ApiError> {
    api::call("patch", LEASES_RESOURCE, send_apply(client, namespace, lease)).await
}

/// Deletes those of `leases` that have not been renewed for a day. A host that returns creates its Lease again.
pub async fn remove_abandoned(
    client: &Client,
    namespace: &str,
    leases: &BTreeMap<String, Lease>,
) -> Result<(), ApiError> {
    for (name, lease) in leases.iter().filter(|(_, lease)| Peer::of(lease).age > ABANDONED_AFTER) {
        let unchanged = Preconditions { resource_version: lease.resource_version(), uid: None };
        let request = lease_requests(namespace).delete(name, &DeleteParams::default().preconditions(unchanged));
        api::unless_gone(api::call("delete", LEASES_RESOURCE, api::send_write(client, request)).await)?;
        info!("deleted the Lease {name}, which has not been renewed for a day");
    }
    Ok(())
}

/// Watches the Leases of every host that runs `role`.
pub fn watch_peers(client: &Client, namespace: &str, role: &str) -> Reflector<Lease> {
    watch_leases(client, namespace, &format!("{ROLE_LABEL}={role}"))
}

/// Watches the Leases of every role that uses Hookway's CA, which is every role but the relay.
pub fn watch_all(client: &Client, namespace: &str) -> Reflector<Lease> {
    watch_leases(client, namespace, &format!("{ROLE_LABEL},{ROLE_LABEL}!={RELAY_ROLE}"))
}

/// The role that a membership Lease is for.
pub fn role_of(lease: &Lease) -> Option<&str> {
    lease.labels().get(ROLE_LABEL).map(String::as_str)
}

/// The name `prefix-host` for an object that belongs to one host.
///
/// Characters of `host` other than ASCII letters, digits and dots become hyphens, as an object's name requires.
pub fn object_name(prefix: &str, host: &str) -> String {
    let host = host.replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
    format!("{prefix}-{}", host.trim_end_matches(['-', '.']))
}

/// The host name, in lower case, of the API server that holds this identity Lease.
pub fn api_server_host(lease: &Lease) -> Option<String> {
    lease.labels().get("kubernetes.io/hostname").map(|host| host.to_lowercase())
}

/// Lists the host names of the API servers that have an identity Lease.
pub async fn api_server_hosts(client: &Client) -> Result<BTreeSet<String>, ApiError> {
    let leases = Api::<Lease>::namespaced(client.clone(), SYSTEM_NAMESPACE);
    let params = ListParams::default().labels(API_SERVER_LEASE_SELECTOR);
    let list = api::call("list", LEASES_RESOURCE, leases.list(&params)).await?;
    Ok(list.iter().filter_map(api_server_host).collect())
}

struct ObservedVersion {
    resource_version: Option<String>,
    first_seen: Instant,
}

async fn send_apply(client: &Client, namespace: &str, lease: &Lease) -> kube::Result<()> {
    let params = PatchParams::apply(MANAGER).force();
    api::send_write(client, lease_requests(namespace).patch(&lease.name_any(), &params, &Patch::Apply(lease))).await
}

fn watch_leases(client: &Client, namespace: &str, label_selector: &str) -> Reflector<Lease> {
    Reflector::start(client, WatchSpec::of::<Lease>().in_namespace(namespace).labelled(label_selector))
}

/// A builder of requests for the Leases in `namespace`.
fn lease_requests(namespace: &str) -> kube::core::Request {
    kube::core::Request::new(Lease::url_path(&(), Some(namespace)))
}

const RENEW_INTERVAL: Duration = Duration::from_secs(10);
/// How long a Lease lasts. It is long enough that a host whose clock is two minutes off still counts as live.
const LEASE_DURATION_SECONDS: u16 = 180;
const RELEASE_TIMEOUT: Duration = Duration::from_secs(1);
const STALE_AFTER: Duration = Duration::from_secs(600);
const ABANDONED_AFTER: Duration = Duration::from_hours(24);

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use hyper::{Request, Response};
    use kube::client::Body;

    use super::*;

    #[tokio::test]
    async fn a_lease_is_applied_after_creating_its_namespace_and_deleted_on_release() {
        let requests = Arc::new(Mutex::new(Vec::new()));
        let log = requests.clone();
        let serve = move |request: Request<Body>| {
            let mut log = log.lock().unwrap();
            log.push(format!("{} {}", request.method(), request.uri().path()));
            // The namespace is missing until the third request creates it.
            let code = if log.len() < 3 { 404 } else { 200 };
            let status = serde_json::json!({"kind": "Status", "code": code}).to_string();
            std::future::ready(Response::builder().status(code).body(Body::from(status.into_bytes())))
        };
        let client = Client::new(tower::service_fn(serve), "default");
        let member = MemberLease { client, namespace: "own".into(), role: "gateway", host: "a".into() };

        member.apply(&member.build(LeaseAnnotations::new())).await.unwrap();
        member.release().await;

        let lease = "/apis/coordination.k8s.io/v1/namespaces/own/leases/gateway-a";
        let patch = format!("PATCH {lease}");
        let delete = format!("DELETE {lease}");
        assert_eq!(*requests.lock().unwrap(), [&patch, &patch, "POST /api/v1/namespaces", &patch, &delete]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_lease_that_is_being_renewed_is_never_taken_for_abandoned() {
        let leases = |live: &str| {
            let lease = |version| serde_json::from_value(serde_json::json!({"metadata": {"resourceVersion": version}}));
            BTreeMap::from([("gone".into(), lease("1").unwrap()), ("live".into(), lease(live).unwrap())])
        };
        let mut stale = StaleLeases::default();
        assert!(stale.observe(&leases("2")).is_empty());
        tokio::time::advance(Duration::from_secs(601)).await;
        assert_eq!(stale.observe(&leases("3")).into_keys().collect::<Vec<_>>(), ["gone"]);
    }
}
