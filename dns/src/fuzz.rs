//! The body of the `dns` fuzz target. A unit test runs its seeds, which include every input that fuzzing has found.

use std::mem::discriminant;
use std::sync::LazyLock;

use hookway_cluster::{Snapshot, snapshot_from_text};

use crate::{Answer, Client, Responder, Transport, ZoneOptions};

/// Checks that the fast path and the slow path give the same bytes for `query`.
pub fn dns(query: &[u8]) {
    static RESPONDER: LazyLock<Responder> =
        LazyLock::new(|| Responder::new(ZoneOptions { pod_records: true, ..ZoneOptions::default() }));
    static SNAPSHOT: LazyLock<Snapshot> = LazyLock::new(|| snapshot_from_text(SERVICES).expect("they are valid"));

    for may_recurse in [false, true] {
        let client = Client { transport: Transport::Udp, may_recurse };
        let mut reply = Vec::new();
        let mut slow_reply = Vec::new();
        let answer = RESPONDER.answer(&SNAPSHOT, query, client, &mut reply);
        let slow_answer = RESPONDER.answer_on_slow_path(&SNAPSHOT, query, client, &mut slow_reply);
        assert_eq!(discriminant(&answer), discriminant(&slow_answer));
        if let (Answer::Written(code), Answer::Written(slow_code)) = (answer, slow_answer) {
            assert_eq!(code, slow_code);
            assert_eq!(reply, slow_reply);
        }
    }
}

const SERVICES: &str = "\
---
{apiVersion: v1, kind: Service, metadata: {name: a, namespace: d}, spec: {clusterIPs: [10.96.0.50, 'fd00::50']}}
---
{apiVersion: v1, kind: Service, metadata: {name: b, namespace: d}, spec: {clusterIP: None}}
---
{apiVersion: v1, kind: Service, metadata: {name: c, namespace: d}, spec: {type: ExternalName, externalName: a.d.svc}}
";

#[test]
fn the_seeds_pass() {
    for seed in hookway_base::fuzz_seeds("dns") {
        dns(&seed);
    }
}
