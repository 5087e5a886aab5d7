//! What the fuzz target runs. The test runs its seeds, among which is everything that fuzzing has found.

use std::sync::LazyLock;

use hookway_cluster::{Snapshot, snapshot_from_text};

use crate::{Answer, Client, Responder, Transport, ZoneOptions};

/// The shortcut and the general path give the same bytes for every query.
pub fn dns(query: &[u8]) {
    static WORLD: LazyLock<(Responder, Snapshot)> = LazyLock::new(|| {
        let services = [
            ("a", "clusterIPs: [10.96.0.50, 'fd00::50']"),
            ("b", "clusterIP: None"),
            ("c", "type: ExternalName, externalName: a.d.svc"),
        ];
        let services = services.map(|(name, spec)| {
            format!(
                "---\n{{apiVersion: v1, kind: Service, metadata: {{name: {name}, namespace: d}}, spec: {{{spec}}}}}\n"
            )
        });
        (
            Responder::new(ZoneOptions { pod_records: true, ..ZoneOptions::default() }),
            snapshot_from_text(&services.concat()).expect("they are valid"),
        )
    });
    let (responder, snapshot) = &*WORLD;
    for may_recurse in [false, true] {
        let (client, mut usual, mut general) =
            (Client { transport: Transport::Udp, may_recurse }, Vec::new(), Vec::new());
        match (
            responder.answer(snapshot, query, client, &mut usual),
            responder.answer_on_slow_path(snapshot, query, client, &mut general),
        ) {
            (Answer::Written(code), Answer::Written(expected)) => assert_eq!((code, usual), (expected, general)),
            (answer, expected) => assert_eq!(std::mem::discriminant(&answer), std::mem::discriminant(&expected)),
        }
    }
}

#[test]
fn the_seeds_pass() {
    hookway_base::fuzz_seeds("dns").for_each(|seed| dns(&seed));
}
