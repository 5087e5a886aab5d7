//! Closing the connections to a pod that has left its Service.
//!
//! The API server pools its connections, so without this it would go on calling a pod that is no longer an endpoint.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hookway_base::{lock, supervisor};
use hookway_cluster::{Cluster, PodId, Snapshot};
use tokio::sync::watch;

use crate::io::copy::Urgency;

/// Tracks the endpoints that have open connections, and tells the connections when their endpoint has gone.
///
/// A sweep costs one look-up for each endpoint, however many connections it has.
#[derive(Default)]
pub(super) struct EndpointTracker {
    endpoints: Mutex<HashMap<(PodId, IpAddr), TrackedEndpoint>>,
}

impl EndpointTracker {
    /// Starts a tracker that compares its endpoints with the cluster at every [`SWEEP_INTERVAL`].
    pub(super) fn start(cluster: Cluster) -> Arc<Self> {
        let tracker = Arc::new(Self::default());
        let sweeper = tracker.clone();
        supervisor::spawn_forever("the eviction of connections", async move {
            loop {
                tokio::time::sleep(SWEEP_INTERVAL).await;
                sweeper.sweep(&cluster.load());
            }
        });
        tracker
    }

    /// Registers a new connection to `pod` at `ip`.
    pub(super) fn watch(&self, pod: PodId, ip: IpAddr) -> EndpointWatch {
        let mut endpoints = lock(&self.endpoints);
        let endpoint = endpoints.entry((pod, ip)).or_default();
        // The endpoint has just been dialled, so if it had left its Service, it is back.
        endpoint.set_urgency(Urgency::None);
        EndpointWatch { urgency: endpoint.urgency.subscribe() }
    }

    fn sweep(&self, snapshot: &Snapshot) {
        lock(&self.endpoints).retain(|&(pod, ip), endpoint| {
            endpoint.update(snapshot, pod, ip);
            let has_connections = !endpoint.urgency.is_closed();
            has_connections && !(endpoint.has_left_service() && is_address_reused(snapshot, pod, ip))
        });
    }
}

/// What one connection is told about its endpoint.
pub(super) struct EndpointWatch {
    urgency: watch::Receiver<Urgency>,
}

impl EndpointWatch {
    /// How soon the connection should be closed.
    pub(super) fn urgency(&self) -> &watch::Receiver<Urgency> {
        &self.urgency
    }

    pub(super) fn has_left_service(&self) -> bool {
        *self.urgency.borrow() != Urgency::None
    }

    /// Completes when the address has passed to another pod. The connection must then be reset at once.
    pub(super) async fn address_reused(&self) {
        // This returns only when the tracker drops the sender.
        let _ = self.urgency.clone().wait_for(|_| false).await;
    }
}

#[derive(Default)]
struct TrackedEndpoint {
    /// Tells the connections how soon to close. Dropping it resets them at once.
    urgency: watch::Sender<Urgency>,
    /// For how many sweeps in a row the endpoint has been in no EndpointSlice.
    missed_sweeps: u8,
    /// Whether it was terminating when it was last seen.
    was_terminating: bool,
}

impl TrackedEndpoint {
    fn update(&mut self, snapshot: &Snapshot, pod: PodId, ip: IpAddr) {
        if snapshot.pod_has_ip(pod, ip) {
            let mut listings = snapshot.endpoints_at(ip).filter(|endpoint| endpoint.pod == pod);
            self.was_terminating = listings.all(|endpoint| endpoint.readiness.is_terminating());
            self.missed_sweeps = 0;
            self.set_urgency(Urgency::None);
            return;
        }
        self.missed_sweeps = self.missed_sweeps.saturating_add(1);
        if self.has_left_service() {
            // A pod that was not terminating has only stopped being selected, and may well go on serving.
            self.set_urgency(if self.was_terminating { Urgency::AtNextPause } else { Urgency::IfHarmless });
        }
    }

    /// An endpoint that moves between slices is briefly in neither, so it has left only if two sweeps miss it.
    fn has_left_service(&self) -> bool {
        self.missed_sweeps >= 2
    }

    fn set_urgency(&self, urgency: Urgency) {
        self.urgency.send_if_modified(|current| {
            let is_changed = *current != urgency;
            *current = urgency;
            is_changed
        });
    }
}

/// Whether `ip` now belongs to a pod other than `pod`.
fn is_address_reused(snapshot: &Snapshot, pod: PodId, ip: IpAddr) -> bool {
    // Pods on the host network share their Node's address, so another pod at that address proves nothing.
    snapshot.endpoints_at(ip).any(|other| other.pod != pod) && snapshot.nodes_at(ip).is_empty()
}

const SWEEP_INTERVAL: Duration = Duration::from_millis(500);

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use hookway_cluster::snapshot_from_text;
    use serde_json::json;

    use super::*;

    const IP: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(10, 244, 1, 7));

    fn listing(pod: &str, is_terminating: bool) -> Snapshot {
        let conditions = json!({"ready": !is_terminating, "terminating": is_terminating});
        let slice = json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"name": "s", "labels": {"kubernetes.io/service-name": "hook"}},
            "endpoints": [{"addresses": [IP], "targetRef": {"uid": pod}, "conditions": conditions}],
        });
        snapshot_from_text(&slice.to_string()).unwrap()
    }

    /// What a connection to the pod `a` is told after a sweep of each snapshot. `None` is a reset.
    fn urgencies_after(snapshots: &[Snapshot]) -> Vec<Option<Urgency>> {
        let tracker = EndpointTracker::default();
        let watch = tracker.watch(listing("a", false).endpoints_at(IP).next().unwrap().pod, IP);
        let mut urgencies = Vec::new();
        for snapshot in snapshots {
            tracker.sweep(snapshot);
            let is_reset = watch.address_reused().now_or_never().is_some();
            urgencies.push(if is_reset { None } else { Some(*watch.urgency.borrow()) });
        }
        urgencies
    }

    #[test]
    fn a_move_between_slices_ends_nothing() {
        let snapshots = [Snapshot::default(), listing("a", false), Snapshot::default()];
        assert_eq!(urgencies_after(&snapshots), [Some(Urgency::None); 3]);
    }

    #[test]
    fn a_pod_that_is_no_longer_selected_finishes_its_calls() {
        let snapshots = [listing("a", false), Snapshot::default(), Snapshot::default()];
        assert_eq!(urgencies_after(&snapshots)[2], Some(Urgency::IfHarmless));
    }

    #[test]
    fn a_pod_that_has_terminated_loses_its_connections_at_their_next_pause() {
        let snapshots = [listing("a", true), Snapshot::default(), Snapshot::default()];
        assert_eq!(urgencies_after(&snapshots)[2], Some(Urgency::AtNextPause));
    }

    #[test]
    fn an_address_that_passes_to_another_pod_is_reset_at_once() {
        assert_eq!(urgencies_after(&[listing("b", false), listing("b", false)]), [Some(Urgency::None), None]);
    }
}
