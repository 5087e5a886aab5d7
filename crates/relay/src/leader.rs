//! The Lease that lets one controller act at a time.

use std::time::Duration;

use hookway_cluster::api::{self, ApiError};
use hookway_cluster::well_known::LEASES_RESOURCE;
use hookway_cluster::{Reflector, WatchSpec};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::PostParams;
use kube::{Api, Client, ResourceExt};
use tokio::time::{Instant, sleep, timeout};

pub(crate) const NAME: &str = "hookway-relay-controller";

pub(crate) struct LeaderElection {
    api: Api<Lease>,
    mirror: Reflector<Lease>,
    identity: String,
    /// As this process last wrote it, while it leads.
    held: Option<Lease>,
}

impl LeaderElection {
    pub(crate) fn new(client: &Client, namespace: &str, identity: String) -> Self {
        let mirror = Reflector::start(client, WatchSpec::of::<Lease>().in_namespace(namespace).named(NAME));
        Self { api: Api::namespaced(client.clone(), namespace), mirror, identity, held: None }
    }

    /// Waits until the Lease is free, and tries once to take it. Its age is measured by this host's clock alone.
    pub(crate) async fn acquire(&mut self) -> Result<(), ApiError> {
        let mut seen = (None, Instant::now());
        loop {
            let lease = self.mirror.object().await?;
            let version = lease.as_ref().and_then(ResourceExt::resource_version);
            if version != seen.0 {
                seen = (version, Instant::now());
            }
            let spec = lease.as_ref().and_then(|lease| lease.spec.clone()).unwrap_or_default();
            let term =
                Duration::from_secs(spec.lease_duration_seconds.unwrap_or_default().try_into().unwrap_or_default());
            if spec.holder_identity.is_none_or(|holder| holder == self.identity) || seen.1.elapsed() > term {
                return self.write(lease, Some(TERM)).await;
            }
            let _ = timeout(RENEW_INTERVAL, self.mirror.changed()).await;
        }
    }

    /// Takes the Lease from whoever has it, for `term`. The other stops when it next tries to renew.
    pub(crate) async fn seize(&mut self, term: Duration) -> Result<(), ApiError> {
        loop {
            let lease = api::call("get", LEASES_RESOURCE, self.api.get_opt(NAME)).await?;
            match self.write(lease, Some(term)).await {
                Err(error) if error.is_conflict() => sleep(RENEW_INTERVAL / 10).await,
                Err(error) => return Err(error),
                Ok(()) => break,
            }
        }
        sleep(RENEW_INTERVAL * 2).await;
        Ok(())
    }

    /// Renews the Lease. Returns once it is lost, and before anyone else may think so.
    pub(crate) async fn hold(&mut self) -> ApiError {
        let mut renewed = Instant::now();
        loop {
            sleep(RENEW_INTERVAL).await;
            match self.write(self.held.clone(), Some(TERM)).await {
                Ok(()) => renewed = Instant::now(),
                Err(error) if error.is_conflict() || error.is_not_found() || renewed.elapsed() > TERM / 2 => {
                    self.held = None;
                    return error;
                }
                Err(_) => {}
            }
        }
    }

    /// Lets a successor take over at once.
    pub(crate) async fn release(&mut self) {
        // A renewal that was cut short may have been stored all the same.
        let latest = api::call_within(CALL_LIMIT, "get", LEASES_RESOURCE, self.api.get(NAME)).await.ok();
        if let Some(lease) = latest
            .filter(|lease| lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_ref()) == Some(&self.identity))
        {
            let _ = self.write(Some(lease), None).await;
        }
    }

    /// Fails with a conflict unless the Lease is still `current`. With no `term`, it is left without a holder.
    async fn write(&mut self, current: Option<Lease>, term: Option<Duration>) -> Result<(), ApiError> {
        let spec = Some(LeaseSpec {
            holder_identity: term.map(|_| self.identity.clone()),
            lease_duration_seconds: term.and_then(|term| term.as_secs().try_into().ok()),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..LeaseSpec::default()
        });
        let params = PostParams::default();
        let written = match current {
            Some(Lease { metadata, .. }) => {
                api::call_within(
                    CALL_LIMIT,
                    "update",
                    LEASES_RESOURCE,
                    self.api.replace(NAME, &params, &Lease { metadata, spec }),
                )
                .await
            }
            None => {
                api::call_within(
                    CALL_LIMIT,
                    "create",
                    LEASES_RESOURCE,
                    self.api.create(&params, &Lease { metadata: api::own_metadata(NAME), spec }),
                )
                .await
            }
        };
        self.held = Some(written?);
        Ok(())
    }
}

const TERM: Duration = Duration::from_secs(15);
const RENEW_INTERVAL: Duration = Duration::from_secs(2);
const CALL_LIMIT: Duration = Duration::from_secs(3);
