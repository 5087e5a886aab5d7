use hookway_cluster::snapshot_from_text;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::*;
use crate::{Answer, Client, Responder, Transport, ZoneOptions};

/// Whether the shortcut took the query. If it did, its reply has been compared.
fn agrees(domain: &str, query: &[u8], may_recurse: bool) -> bool {
    static WORLD: std::sync::LazyLock<Snapshot> = std::sync::LazyLock::new(|| {
        let specs = [
            ("both", "clusterIPs: [10.96.0.50, 'fd00:96::50']"),
            ("v4", "clusterIP: 10.96.0.51"),
            ("two", "clusterIPs: [10.96.0.52, 10.96.0.53]"),
            ("unset", "ports: []"),
            ("none", "clusterIP: None"),
            ("away", "type: ExternalName, externalName: v4.demo.svc"),
        ];
        let service = |(name, spec)| {
            format!(
                "---\n{{apiVersion: v1, kind: Service, metadata: {{name: {name}, namespace: demo}}, spec: {{{spec}}}}}\n"
            )
        };
        snapshot_from_text(&specs.map(service).concat()).unwrap()
    });
    let options = ZoneOptions { domain: domain.parse().unwrap(), pod_records: true, ..ZoneOptions::default() };
    let (mut short, mut full, client) = (vec![7], Vec::new(), Client { transport: Transport::Udp, may_recurse });
    let Some(code) = FastPath::new(&options.domain).answer(&WORLD, query, may_recurse, &mut short) else {
        return false;
    };
    let answer = Responder::new(options).answer_on_slow_path(&WORLD, query, client, &mut full);
    assert!(matches!(answer, Answer::Written(expected) if expected == code));
    assert_eq!(short, full);
    true
}

fn query(name: &str, qtype: u8, edns: Option<[u8; 4]>) -> Vec<u8> {
    let mut bytes = vec![7, 9, 1, 0, 0, 1, 0, 0, 0, 0, 0, edns.is_some().into()];
    for label in name.split('.').filter(|label| !label.is_empty()) {
        bytes.extend([label.len() as u8].into_iter().chain(label.bytes()));
    }
    bytes.extend([0, 0, qtype, 0, CLASS_IN]);
    bytes.extend(edns.into_iter().flat_map(|[a, b, c, d]| [0, 0, OPT, a, b, 0, 0, c, d, 0, 0]));
    bytes
}

#[test]
fn what_a_pods_resolver_asks_is_taken() {
    for name in ["v4.demo.svc", "Both.demo.SVC", "v4.demo.demo.svc", "example.com", "example.svc"] {
        for (qtype, edns) in [(A, None), (AAAA, Some([4, 0, 0, 0]))] {
            assert!(agrees("cluster.local", &query(&format!("{name}.cluster.local"), qtype, edns), true), "{name}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 20_000, ..ProptestConfig::default() })]

    #[test]
    fn its_bytes_are_those_of_the_general_path(
        domain in prop_oneof![
            4 => select(&["cluster.local", "svc", "demo.svc", "dns", "local.local"][..]).prop_map(String::from),
            1 => "[a-z]{60}\\.[a-z]{60}|(a\\.){20,59}a",
        ],
        name in "(|||x|(x\\.){1,70}|([a-z]{63}\\.){1,3})\\.(both|v4|two|unset|none|away|gone|ns|é|)\\.(demo|demo|other|demo/v4|)\
                 \\.(svc|svc|svc|svc|pod|dns|dns-version|hostmaster|)",
        (is_bare, capitals) in (prop::bool::weighted(0.2), prop_oneof![Just(0), any::<u64>(), (0..64u32).prop_map(|bit| 1u64 << bit)]),
        (qtype, edns, may_recurse) in (select(&[A, A, AAAA, AAAA, SOA][..]), any::<Option<[u8; 4]>>(), any::<bool>()),
        flags in any::<u8>(),
        damage in prop::option::weighted(0.3, any::<(Index, u8, bool)>()),
    ) {
        let name = if is_bare { name } else { format!("{name}.{domain}") };
        let cased = |(at, letter): (usize, char)| if capitals >> (at % 64) & 1 == 1 { letter.to_ascii_uppercase() } else { letter };
        let mut bytes = query(&String::from_iter(name.char_indices().map(cased)), qtype, edns);
        bytes[3] = flags;
        match damage.map(|(at, byte, cuts)| (at.index(bytes.len()), byte, cuts)) {
            Some((at, _, true)) => bytes.truncate(at),
            Some((at, byte, false)) => bytes[at] = byte,
            None => {}
        }
        agrees(&domain, &bytes, may_recurse);
    }
}
