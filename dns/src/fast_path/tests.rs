use std::sync::LazyLock;

use hookway_cluster::snapshot_from_text;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::*;
use crate::{Answer, Client, Responder, Transport, ZoneOptions};

static SNAPSHOT: LazyLock<Snapshot> = LazyLock::new(|| {
    let specs = [
        ("both", "clusterIPs: [10.96.0.50, 'fd00:96::50']"),
        ("v4", "clusterIP: 10.96.0.51"),
        ("two", "clusterIPs: [10.96.0.52, 10.96.0.53]"),
        ("unset", "ports: []"),
        ("none", "clusterIP: None"),
        ("away", "type: ExternalName, externalName: v4.demo.svc"),
    ];
    let service = |(name, spec)| {
        format!("{{apiVersion: v1, kind: Service, metadata: {{name: {name}, namespace: demo}}, spec: {{{spec}}}}}")
    };
    snapshot_from_text(&specs.map(service).join("\n---\n")).unwrap()
});

/// Returns whether the fast path answers `query`. If it does, this asserts that the slow path gives the same reply.
fn compare_paths(domain: &str, query: &[u8], may_recurse: bool) -> bool {
    let options = ZoneOptions { domain: domain.parse().unwrap(), pod_records: true, ..ZoneOptions::default() };
    // The buffer starts with a stray byte, which must be overwritten.
    let mut fast_reply = vec![7];
    let Some(code) = AddressQuery::parse(query)
        .and_then(|query| FastPath::new(&options.domain).answer(&SNAPSHOT, &query, may_recurse, &mut fast_reply))
    else {
        return false;
    };
    let client = Client { transport: Transport::Udp, may_recurse };
    let mut slow_reply = Vec::new();
    let answer = Responder::new(options).answer_on_slow_path(&SNAPSHOT, query, client, &mut slow_reply);
    assert!(matches!(answer, Answer::Written(expected) if expected == code));
    assert_eq!(fast_reply, slow_reply);
    true
}

/// Encodes a query. `edns` is the payload size and the flags of an OPT record, two bytes each.
fn query(name: &str, qtype: u8, edns: Option<[u8; 4]>) -> Vec<u8> {
    let mut bytes = vec![7, 9, 1, 0, 0, 1, 0, 0, 0, 0, 0, edns.is_some().into()];
    for label in name.split('.').filter(|label| !label.is_empty()) {
        bytes.push(label.len() as u8);
        bytes.extend(label.bytes());
    }
    bytes.extend([0, 0, qtype, 0, CLASS_IN]);
    if let Some([size_high, size_low, flags_high, flags_low]) = edns {
        bytes.extend([0, 0, OPT, size_high, size_low, 0, 0, flags_high, flags_low, 0, 0]);
    }
    bytes
}

/// Puts in upper case the letters whose positions are set in the bit mask `capitals`.
fn with_capitals(name: &str, capitals: u64) -> String {
    let is_capital = |position: usize| (capitals >> (position % 64)) & 1 == 1;
    name.char_indices().map(|(at, letter)| if is_capital(at) { letter.to_ascii_uppercase() } else { letter }).collect()
}

#[test]
fn the_queries_of_a_pods_resolver_take_the_fast_path() {
    for name in ["v4.demo.svc", "Both.demo.SVC", "v4.demo.demo.svc", "example.com", "example.svc"] {
        for (qtype, edns) in [(A, None), (AAAA, Some([4, 0, 0, 0]))] {
            let query = query(&format!("{name}.cluster.local"), qtype, edns);
            assert!(compare_paths("cluster.local", &query, true), "{name}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 20_000, ..ProptestConfig::default() })]

    #[test]
    fn the_fast_path_gives_the_same_bytes_as_the_slow_path(
        domain in prop_oneof![
            4 => select(&["cluster.local", "svc", "demo.svc", "dns", "local.local"][..]).prop_map(String::from),
            1 => "[a-z]{60}\\.[a-z]{60}|(a\\.){20,59}a",
        ],
        name in "(|||x|(x\\.){1,70}|([a-z]{63}\\.){1,3})\
                 \\.(both|v4|two|unset|none|away|gone|ns|é|)\
                 \\.(demo|demo|other|demo/v4|)\
                 \\.(svc|svc|svc|svc|pod|dns|dns-version|hostmaster|)",
        is_bare in prop::bool::weighted(0.2),
        capitals in prop_oneof![Just(0), any::<u64>(), (0..64u32).prop_map(|bit| 1u64 << bit)],
        qtype in select(&[A, A, AAAA, AAAA, SOA][..]),
        edns in any::<Option<[u8; 4]>>(),
        may_recurse in any::<bool>(),
        flags in any::<u8>(),
        damage in prop::option::weighted(0.3, any::<(Index, u8, bool)>()),
    ) {
        let name = if is_bare { name } else { format!("{name}.{domain}") };
        let mut bytes = query(&with_capitals(&name, capitals), qtype, edns);
        bytes[3] = flags;
        if let Some((index, byte, truncates)) = damage {
            let position = index.index(bytes.len());
            if truncates {
                bytes.truncate(position);
            } else {
                bytes[position] = byte;
            }
        }
        compare_paths(&domain, &bytes, may_recurse);
    }
}
