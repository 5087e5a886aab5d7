//! Leader election by a Lease, so that only one replica runs the controller at a time.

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

/// The name of the Lease that the leader holds.
pub(crate) const LEADER_LEASE: &str = "hookway-relay-controller";

/// One candidate in the election.
pub(crate) struct LeaderElection {
    api: Api<Lease>,
    reflector: Reflector<Lease>,
    /// The `holderIdentity` that this candidate writes.
    identity: String,
    /// The Lease as this candidate last wrote it, while it is the leader.
    held: Option<Lease>,
}

impl LeaderElection {
    /// Starts to watch the Lease in `namespace`, without trying to acquire it.
    pub(crate) fn new(client: &Client, namespace: &str, identity: String) -> Self {
        let reflector = Reflector::start(client, WatchSpec::of::<Lease>().in_namespace(namespace).named(LEADER_LEASE));
        Self { api: Api::namespaced(client.clone(), namespace), reflector, identity, held: None }
    }

    /// Waits until the Lease is free, and then tries once to take it. A conflict means that another candidate won.
    ///
    /// As in client-go, a Lease expires when this process has seen it unchanged for its duration. The time in the Lease
    /// is ignored, so the hosts' clocks need not agree.
    pub(crate) async fn acquire(&mut self) -> Result<(), ApiError> {
        let mut observed_version = None;
        let mut observed_at = Instant::now();
        loop {
            let lease = self.reflector.object().await?;
            let version = lease.as_ref().and_then(ResourceExt::resource_version);
            if version != observed_version {
                observed_version = version;
                observed_at = Instant::now();
            }
            let spec = lease.as_ref().and_then(|lease| lease.spec.clone()).unwrap_or_default();
            let duration_seconds = spec.lease_duration_seconds.unwrap_or(0).try_into().unwrap_or(0);
            let has_expired = observed_at.elapsed() > Duration::from_secs(duration_seconds);
            if has_expired || spec.holder_identity.is_none_or(|holder| holder == self.identity) {
                return self.write_as_holder(lease, LEASE_DURATION).await;
            }
            let _ = timeout(RENEW_INTERVAL, self.reflector.changed()).await;
        }
    }

    /// Takes the Lease for `duration` even if another candidate holds it, and waits for that leader to stop.
    ///
    /// The old leader stops at its next renewal, which fails with a conflict.
    pub(crate) async fn acquire_by_force(&mut self, duration: Duration) -> Result<(), ApiError> {
        loop {
            let lease = api::call("get", LEASES_RESOURCE, self.api.get_opt(LEADER_LEASE)).await?;
            match self.write_as_holder(lease, duration).await {
                Ok(()) => break,
                Err(error) if error.is_conflict() => sleep(RENEW_INTERVAL / 10).await,
                Err(error) => return Err(error),
            }
        }
        sleep(RENEW_INTERVAL * 2).await;
        Ok(())
    }

    /// Renews the Lease until it is lost, and returns the error that ended the leadership.
    ///
    /// If renewals keep failing, this returns well before any other candidate considers the Lease expired.
    pub(crate) async fn renew_until_lost(&mut self) -> ApiError {
        let mut renewed_at = Instant::now();
        loop {
            sleep(RENEW_INTERVAL).await;
            match self.write_as_holder(self.held.clone(), LEASE_DURATION).await {
                Ok(()) => renewed_at = Instant::now(),
                Err(error) if error.is_conflict() || error.is_not_found() || renewed_at.elapsed() > RENEW_DEADLINE => {
                    self.held = None;
                    return error;
                }
                Err(_) => {}
            }
        }
    }

    /// Clears the Lease if this candidate holds it, so that a successor can take over at once.
    pub(crate) async fn release(&mut self) {
        // `held` may be out of date, because a renewal that was cancelled may still have been stored.
        let Ok(lease) = api::call_within(CALL_TIMEOUT, "get", LEASES_RESOURCE, self.api.get(LEADER_LEASE)).await else {
            return;
        };
        if lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_ref()) == Some(&self.identity) {
            let _ = self.write(Some(lease), LeaseSpec::default()).await;
        }
    }

    async fn write_as_holder(&mut self, current: Option<Lease>, duration: Duration) -> Result<(), ApiError> {
        let spec = LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: duration.as_secs().try_into().ok(),
            ..LeaseSpec::default()
        };
        self.write(current, spec).await
    }

    /// Stores `spec` with the current time. It fails with a conflict unless the stored Lease is still `current`.
    async fn write(&mut self, current: Option<Lease>, spec: LeaseSpec) -> Result<(), ApiError> {
        let spec = Some(LeaseSpec { renew_time: Some(MicroTime(Timestamp::now())), ..spec });
        let params = PostParams::default();
        let written = match current {
            Some(Lease { metadata, .. }) => {
                let lease = Lease { metadata, spec };
                let request = self.api.replace(LEADER_LEASE, &params, &lease);
                api::call_within(CALL_TIMEOUT, "update", LEASES_RESOURCE, request).await?
            }
            None => {
                let lease = Lease { metadata: api::own_metadata(LEADER_LEASE), spec };
                api::call_within(CALL_TIMEOUT, "create", LEASES_RESOURCE, self.api.create(&params, &lease)).await?
            }
        };
        self.held = Some(written);
        Ok(())
    }
}

const LEASE_DURATION: Duration = Duration::from_secs(15);
/// How long the leader goes on after its last successful renewal. It is half of [`LEASE_DURATION`].
const RENEW_DEADLINE: Duration = Duration::from_millis(7500);
const RENEW_INTERVAL: Duration = Duration::from_secs(2);
const CALL_TIMEOUT: Duration = Duration::from_secs(3);
