//! Moving pooled connections, once for each reason. `soak::moves` measures how often that fails a call.

use std::time::Duration;

use hookway_e2e::{Behaviour, Replica, ReplicaFault, Writers, eventually, holds, test};

use crate::loaded::assert_no_failure;
use crate::replicated::{Replicated, keeping_alive, write};

#[test]
fn pooled_connections_follow_the_good_replicas() {
    test(|lab| {
        let cluster = Replicated::start(lab, "--spread-connections --webhook-check-interval 1s");
        let first = cluster.deploy(1, HEALTHY).remove(0);
        let writers = Writers::start(lab, &cluster.api.host, &[write(Duration::ZERO); 6]);
        writers.wait_for(4);
        let [second, third] = [(); 2].map(|()| cluster.start_replica(HEALTHY));

        cluster.select(&[first.endpoint(), second.endpoint(), third.endpoint()]);
        eventually("calls to the new pods", || holds([second.calls(), third.calls()], |calls| !calls.contains(&0)));
        assert!(cluster.moves("spread") >= 2);

        second.set(Behaviour { fault: Some(ReplicaFault::WrongCertificate), ..HEALTHY });
        eventually("the ejection", || holds(cluster.ejected(), |ejected| ejected.len() == 1));
        wait_until_unused(&second);
        assert!(cluster.moves("ejected") > 0);
        // A connection that was made before the ejection may have met the wrong certificate.
        let failures = writers.take().failures;
        assert!(failures.iter().all(|failure| failure.contains("certificate")), "{failures:?}");

        let successor = cluster.start_replica(HEALTHY);
        cluster.select(&[first.terminating(), third.terminating(), successor.endpoint()]);
        for old in [first, third] {
            wait_until_unused(&old);
            old.exit();
        }
        assert!(cluster.moves("terminating") > 0);
        assert_no_failure(&writers);
    });
}

/// Waits until no connection to `replica` gets calls. One that is idle can stay open for longer.
fn wait_until_unused(replica: &Replica) {
    eventually("the calls to leave the pod", || holds(replica.idle_time(), |time| *time > 10 * HEALTHY.delay));
}

const HEALTHY: Behaviour = keeping_alive(100);
