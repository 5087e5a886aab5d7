//! Deciding when a rotation of the CA may take its next step.

use std::time::{Duration, SystemTime};

use hookway_base::host;
use hookway_cluster::Reflector;
use hookway_cluster::api::ApiError;
use hookway_cluster::membership::{self, Peer};
use k8s_openapi::api::coordination::v1::Lease;
use kube::Client;
use tokio::time::Instant;

use crate::authority::Authority;
use crate::rotation::{Phase, RotationProgress};
use crate::state::Certs;
use crate::store::CertStore;

/// Whose progress each step of a rotation waits for.
pub enum Coordination {
    /// This CA is never rotated.
    Fixed,
    /// Steps wait only for the roles in this process.
    ThisProcess,
    /// Steps wait for the roles in this process, and for every host with a live Lease in the given namespace.
    Cluster(Client, String),
}

/// Watches the progress of the hosts, and says when a rotation should begin or take its next step.
pub(crate) struct RotationCoordinator {
    coordination: Coordination,
    /// The Leases of all hosts. They are watched only during a rotation.
    leases: Option<Reflector<Lease>>,
    /// Since when this host's own Lease has been seen to be renewed without a gap.
    own_lease_fresh_since: Option<Instant>,
    /// Since when every live host has been up to date with the current step.
    all_up_to_date_since: Option<Instant>,
}

impl RotationCoordinator {
    pub(crate) fn new(coordination: Coordination) -> Self {
        Self { coordination, leases: None, own_lease_fresh_since: None, all_up_to_date_since: None }
    }

    /// Starts the wait for the hosts afresh. Call it whenever the CA's files change.
    pub(crate) fn restart_wait(&mut self) {
        self.all_up_to_date_since = None;
    }

    /// Whether to take a step now. Call it regularly, because it times how long its conditions have been true.
    pub(crate) async fn should_step(
        &mut self,
        authority: &Authority,
        store: &CertStore,
        certs: &Certs,
    ) -> Result<bool, ApiError> {
        if let Coordination::Fixed = self.coordination {
            return Ok(false);
        }
        if Phase::of(authority) == Phase::Steady {
            self.leases = None;
            self.own_lease_fresh_since = None;
            let expires_soon = SystemTime::now() + ROTATE_BEFORE_EXPIRY > authority.root.validity.not_after;
            // Without a shared store, each host would generate a different successor.
            return Ok(expires_soon && authority.is_own && store.is_shared());
        }

        let own_progress = certs.reported_progress();
        let is_up_to_date = |progress: &RotationProgress| progress.is_up_to_date(authority);
        let all_up_to_date = match self.progress_of_live_hosts().await? {
            Some(hosts) => own_progress.iter().chain(&hosts).all(is_up_to_date),
            None => false,
        };
        let duration = time_while(all_up_to_date, &mut self.all_up_to_date_since);
        Ok(duration.is_some_and(|duration| duration >= PROPAGATION_DELAY))
    }

    /// The progress on every live Lease, or `None` if this host cannot yet tell which hosts are live.
    async fn progress_of_live_hosts(&mut self) -> Result<Option<Vec<RotationProgress>>, ApiError> {
        let Coordination::Cluster(client, namespace) = &self.coordination else { return Ok(Some(Vec::new())) };
        let leases = self.leases.get_or_insert_with(|| membership::watch_all(client, namespace)).objects().await?;
        let (live, expired): (Vec<_>, Vec<_>) = leases.values().map(Peer::of).partition(Peer::is_live);

        // After an outage of the API server, the Leases of running hosts have expired too. So an expired Lease shows
        // that its host has gone only once this host has been able to renew its own for a while.
        let is_own_fresh = live.iter().any(|peer| peer.host == host::name() && peer.age < LEASE_FRESHNESS);
        let Some(fresh_for) = time_while(is_own_fresh, &mut self.own_lease_fresh_since) else { return Ok(None) };
        if !expired.is_empty() && fresh_for <= LEASE_FRESHNESS {
            return Ok(None);
        }
        Ok(Some(live.iter().map(RotationProgress::from_peer).collect()))
    }
}

/// Returns how long `condition` has been true without a break, or `None` if it is false. `since` keeps the start.
fn time_while(condition: bool, since: &mut Option<Instant>) -> Option<Duration> {
    if !condition {
        *since = None;
        return None;
    }
    Some(since.get_or_insert_with(Instant::now).elapsed())
}

/// How long a step waits after every host is up to date, so that what the hosts have seen in the API also reaches the
/// caches of the API servers.
const PROPAGATION_DELAY: Duration = Duration::from_secs(3);
/// The time that three renewals of a Lease take. This host's Lease is fresh if it is younger than this, and must stay
/// fresh for this long before expired Leases are ignored.
const LEASE_FRESHNESS: Duration = Duration::from_secs(30);
const ROTATE_BEFORE_EXPIRY: Duration = Duration::from_hours(365 * 24);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ca_files::{CURRENT, NEXT};
    use crate::store::CaKind;

    #[tokio::test]
    async fn a_step_waits_until_every_role_has_been_up_to_date_for_a_while() {
        let mut files = Authority::generate(CURRENT, SystemTime::now()).unwrap();
        files.extend(Authority::generate(NEXT, SystemTime::now()).unwrap());
        let authority = Authority::open(&files).unwrap();
        let dir = tempfile::tempdir().unwrap();
        let store = CertStore::dir(dir.path(), CaKind::Cluster);
        let certs = Certs::default();
        let up_to_date = RotationProgress { trusts: authority.trust().fingerprints(), signs: None };
        let mut coordinator = RotationCoordinator::new(Coordination::ThisProcess);

        certs.report("gateway", up_to_date.clone());
        assert!(!coordinator.should_step(&authority, &store, &certs).await.unwrap());
        *coordinator.all_up_to_date_since.as_mut().unwrap() -= PROPAGATION_DELAY;
        assert!(coordinator.should_step(&authority, &store, &certs).await.unwrap());

        certs.report("injector", RotationProgress::default());
        assert!(!coordinator.should_step(&authority, &store, &certs).await.unwrap());
        certs.report("injector", up_to_date);
        assert!(!coordinator.should_step(&authority, &store, &certs).await.unwrap(), "the wait starts again");
    }
}
