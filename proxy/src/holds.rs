//! Ending connections to pods that have gone, so that the API server's pool does not hang on them.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hookway_base::lock;
use hookway_cluster::{Cluster, PodId, Snapshot};
use tokio::sync::watch;

/// The endpoints that have open connections. A sweep costs one look-up for each, however many connections it has.
#[derive(Default)]
pub(crate) struct Holds(Mutex<HashMap<(PodId, IpAddr), Held>>);

pub(crate) struct Hold(watch::Receiver<()>);

struct Held {
    /// Dropped to end the connections.
    signal: watch::Sender<()>,
    was_missing: bool,
}

impl Holds {
    pub(crate) fn start(cluster: Cluster) -> Arc<Self> {
        let holds = Arc::new(Self::default());
        let swept = holds.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(SWEEP_INTERVAL).await;
                swept.sweep(&cluster.load());
            }
        });
        holds
    }

    pub(crate) fn hold(&self, pod: PodId, ip: IpAddr) -> Hold {
        let new = || Held { signal: watch::Sender::new(()), was_missing: false };
        Hold(lock(&self.0).entry((pod, ip)).or_insert_with(new).signal.subscribe())
    }

    /// An endpoint that moves between slices is briefly in neither, so it must be missing twice running.
    fn sweep(&self, snapshot: &Snapshot) {
        lock(&self.0).retain(|(pod, ip), held| {
            let is_missing = !snapshot.pod_holds(*pod, *ip);
            let is_gone = std::mem::replace(&mut held.was_missing, is_missing) && is_missing;
            !is_gone && !held.signal.is_closed()
        });
    }
}

impl Hold {
    /// Completes when the address has left every slice, or has passed to another pod.
    pub(crate) async fn lost(&mut self) {
        let _ = self.0.changed().await;
    }
}

const SWEEP_INTERVAL: Duration = Duration::from_millis(500);

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use hookway_cluster::snapshot_from_text;

    use super::*;

    #[test]
    fn a_hold_outlasts_a_move_between_slices_but_not_a_removal() {
        let listed = snapshot_from_text(
            "{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, endpoints: [{addresses: [10.244.1.7]}],
              metadata: {name: s, labels: {kubernetes.io/service-name: hook}}}",
        )
        .unwrap();
        let (holds, ip, empty) = (Holds::default(), [10, 244, 1, 7].into(), Snapshot::default());
        let mut hold = holds.hold(listed.endpoints_at(ip).next().unwrap().pod, ip);
        for (snapshot, is_lost) in [(&empty, false), (&listed, false), (&empty, false), (&empty, true)] {
            holds.sweep(snapshot);
            assert_eq!(hold.lost().now_or_never().is_some(), is_lost);
        }
    }
}
