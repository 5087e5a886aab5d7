//! Ending connections to pods that have left their Services, so that the API server's pool does not stay on them.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hookway_base::{lock, supervisor};
use hookway_cluster::{Cluster, PodId, Snapshot};
use tokio::sync::watch;

use crate::io::copy::Urgency;

/// The endpoints that have open connections. A sweep costs one look-up for each, however many connections it has.
#[derive(Default)]
pub(crate) struct EndpointTracker(Mutex<HashMap<(PodId, IpAddr), TrackedEndpoint>>);

/// What one connection is told of its endpoint.
pub(crate) struct EndpointWatch(pub(crate) watch::Receiver<Urgency>);

#[derive(Default)]
struct TrackedEndpoint {
    /// Dropped to reset the connections at once.
    signal: watch::Sender<Urgency>,
    was_missing: bool,
    was_terminating: bool,
}

impl EndpointTracker {
    pub(crate) fn start(cluster: Cluster) -> Arc<Self> {
        let holds = Arc::new(Self::default());
        let swept = holds.clone();
        supervisor::spawn_forever("the eviction of connections", async move {
            loop {
                tokio::time::sleep(SWEEP_INTERVAL).await;
                swept.sweep(&cluster.load());
            }
        });
        holds
    }

    pub(crate) fn hold(&self, pod: PodId, ip: IpAddr) -> EndpointWatch {
        let mut all = lock(&self.0);
        let held = all.entry((pod, ip)).or_default();
        // It has just been dialled, so if it had left, it is back.
        held.ask(Urgency::None);
        EndpointWatch(held.signal.subscribe())
    }

    fn sweep(&self, snapshot: &Snapshot) {
        lock(&self.0).retain(|&(pod, ip), held| held.update(snapshot, pod, ip) && !held.signal.is_closed());
    }
}

impl TrackedEndpoint {
    /// Returns false if the address has passed to another pod.
    fn update(&mut self, snapshot: &Snapshot, pod: PodId, ip: IpAddr) -> bool {
        if snapshot.pod_holds(pod, ip) {
            let mut listings = snapshot.endpoints_at(ip).filter(|endpoint| endpoint.pod == pod);
            self.was_terminating = listings.all(|endpoint| endpoint.readiness.is_terminating());
            self.was_missing = false;
            self.ask(Urgency::None);
            return true;
        }
        // An endpoint that moves between slices is briefly in neither, so it must be missing twice running.
        if !std::mem::replace(&mut self.was_missing, true) {
            return true;
        }
        // A pod that was not terminating has only stopped being selected, and may well go on serving.
        self.ask(if self.was_terminating { Urgency::AtNextPause } else { Urgency::IfHarmless });
        // Pods on the host network share their Node's address, so there another pod proves nothing.
        snapshot.endpoints_at(ip).all(|other| other.pod == pod) || !snapshot.nodes_at(ip).is_empty()
    }

    fn ask(&self, urgency: Urgency) {
        self.signal.send_if_modified(|asked| std::mem::replace(asked, urgency) != urgency);
    }
}

impl EndpointWatch {
    /// Completes when the address has passed to another pod.
    pub(crate) async fn lost(&self) {
        let _ = self.0.clone().wait_for(|_| false).await;
    }

    pub(crate) fn has_left(&self) -> bool {
        *self.0.borrow() != Urgency::None
    }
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

    /// What a connection to the pod `a` is told after each snapshot. `None` is a reset.
    fn told(snapshots: &[Snapshot]) -> Vec<Option<Urgency>> {
        let holds = EndpointTracker::default();
        let hold = holds.hold(listing("a", false).endpoints_at(IP).next().unwrap().pod, IP);
        let after_sweep = |snapshot| {
            holds.sweep(snapshot);
            hold.lost().now_or_never().is_none().then(|| *hold.0.borrow())
        };
        snapshots.iter().map(after_sweep).collect()
    }

    #[test]
    fn a_move_between_slices_ends_nothing() {
        let snapshots = [Snapshot::default(), listing("a", false), Snapshot::default()];
        assert_eq!(told(&snapshots), [Some(Urgency::None); 3]);
    }

    #[test]
    fn a_pod_that_is_no_longer_selected_finishes_its_calls() {
        let snapshots = [listing("a", false), Snapshot::default(), Snapshot::default()];
        assert_eq!(told(&snapshots)[2], Some(Urgency::IfHarmless));
    }

    #[test]
    fn a_pod_that_has_terminated_loses_its_connections_at_their_next_pause() {
        let snapshots = [listing("a", true), Snapshot::default(), Snapshot::default()];
        assert_eq!(told(&snapshots)[2], Some(Urgency::AtNextPause));
    }

    #[test]
    fn an_address_that_passes_to_another_pod_is_reset_at_once() {
        assert_eq!(told(&[listing("b", false), listing("b", false)]), [Some(Urgency::None), None]);
    }
}
