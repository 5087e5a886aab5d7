use hickory_proto::op::Query;
use hickory_proto::rr::Name;
use hookway_cluster::snapshot_from_text;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn snapshot() -> Snapshot {
    let service = |name: &str, spec: &str| {
        format!("{{apiVersion: v1, kind: Service, metadata: {{name: {name}, namespace: demo}}, spec: {{{spec}}}}}")
    };
    let endpoints: Vec<_> = (1..=100).map(|n| format!("{{addresses: [10.244.0.{n}]}}")).collect();
    let documents = [
        service("hook", "clusterIPs: [10.96.0.50, 'fd00:96::50']"),
        service("v4", "clusterIP: 10.96.0.51"),
        service("many", "clusterIP: None"),
        service("none", "clusterIP: None"),
        service("round", "type: ExternalName, externalName: round.demo.svc"),
        service("lost", "type: ExternalName, externalName: gone.demo.svc"),
        service("away", "type: ExternalName, externalName: hooks.example.com"),
        format!(
            "{{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, ports: [{{port: 80}}], endpoints: [{}],
              metadata: {{name: s, namespace: demo, labels: {{kubernetes.io/service-name: many}}}}}}",
            endpoints.join(",")
        ),
    ];
    snapshot_from_text(&documents.join("\n---\n")).unwrap()
}

fn query(name: &str, qtype: RecordType) -> Message {
    let mut message = Message::query();
    message.add_query(Query::query(Name::from_ascii(name).unwrap(), qtype));
    message
}

fn exchange(snapshot: &Snapshot, query: &[u8], transport: Transport) -> Option<Vec<u8>> {
    let mut reply = vec![0xff; 7];
    let answer = Responder::new(ZoneOptions::default()).answer(
        snapshot,
        query,
        Client { transport, may_recurse: false },
        &mut reply,
    );
    matches!(answer, Answer::Written(_)).then_some(reply)
}

fn ask(query: &Message, transport: Transport) -> (Message, usize) {
    let reply = exchange(&snapshot(), &query.to_vec().unwrap(), transport).unwrap();
    (Message::from_vec(&reply).unwrap(), reply.len())
}

/// Returns the response code, the answers and the authorities of the reply, on one line.
fn summary(name: &str, qtype: RecordType) -> String {
    let (reply, _) = ask(&query(name, qtype), Transport::Udp);
    let answers = reply.answers.iter().map(|record| format!(" {}", record.data));
    let authorities = reply.authorities.iter().map(|record| format!(" {} {}", record.record_type(), record.name));
    format!("{:?}{}", reply.metadata.response_code, answers.chain(authorities).collect::<String>())
}

#[test]
fn names_have_the_records_of_their_service() {
    use RecordType::{A, AAAA, AXFR, OPT, TXT};
    for (name, qtype, expected) in [
        ("hook.demo.svc.", A, "NoError 10.96.0.50"),
        ("Hook.DEMO.svc.Cluster.Local.", AAAA, "NoError fd00:96::50"),
        ("away.demo.svc.", A, "NoError hooks.example.com."),
        ("v4.demo.svc.", AAAA, "NoError SOA svc."),
        ("v4.demo.svc.cluster.local.", TXT, "NoError SOA cluster.local."),
        ("demo.svc.", A, "NoError SOA svc."),
        ("svc.", A, "NoError SOA svc."),
        ("none.demo.svc.", A, "NXDomain SOA svc."),
        ("hook.other.svc.", A, "NXDomain SOA svc."),
        ("*.demo.svc.", A, "NXDomain SOA svc."),
        ("hook.demo.svc.demo.svc.cluster.local.", A, "NXDomain SOA cluster.local."),
        ("round.demo.svc.", A, "ServFail"),
        ("lost.demo.svc.", A, "NXDomain gone.demo.svc. SOA svc."),
        ("1-2-3-4.demo.pod.cluster.local.", A, "NXDomain SOA cluster.local."),
        ("svc.", OPT, "FormErr"),
        ("example.com.", A, "Refused"),
        ("hook.demo.svc.other.domain.", A, "Refused"),
        ("svc.", AXFR, "Refused"),
    ] {
        assert_eq!(summary(name, qtype), expected, "{name} {qtype}");
    }
}

#[test]
fn the_question_comes_back_in_its_own_case() {
    let (reply, _) = ask(&query("hOOk.DeMo.sVc.", RecordType::A), Transport::Udp);
    assert_eq!(reply.queries[0].name.to_ascii(), "hOOk.DeMo.sVc.");
    assert!(reply.metadata.authoritative);
}

#[test]
fn an_unsynced_cluster_gives_servfail_not_nxdomain() {
    let query = query("hook.demo.svc.", RecordType::A).to_vec().unwrap();
    let reply = exchange(&Snapshot::default(), &query, Transport::Udp).unwrap();
    assert_eq!(Message::from_vec(&reply).unwrap().metadata.response_code, ResponseCode::ServFail);
}

#[test]
fn large_answers_are_truncated_to_the_size_that_the_client_accepts() {
    let mut many = query("many.demo.svc.", RecordType::A);
    let (plain, size) = ask(&many, Transport::Udp);
    assert!(plain.metadata.truncation && plain.edns.is_none() && (490..=512).contains(&size));
    assert_eq!(plain.to_vec().unwrap().len(), size, "no part of a record is left over");

    many.edns.insert(Edns::new()).set_max_payload(4096);
    let (extended, size) = ask(&many, Transport::Udp);
    assert!(extended.metadata.truncation && extended.edns.is_some() && (1200..=1232).contains(&size));

    let (whole, _) = ask(&many, Transport::Tcp);
    assert!(!whole.metadata.truncation);
    assert_eq!(whole.answers.len(), 100);
}

#[test]
fn each_unsupported_query_gets_its_own_response_code() {
    let code = |change: &dyn Fn(&mut Message)| {
        let mut query = query("hook.demo.svc.", RecordType::A);
        change(&mut query);
        u16::from(ask(&query, Transport::Udp).0.metadata.response_code)
    };
    assert_eq!(code(&|query| query.metadata.op_code = OpCode::Update), u16::from(ResponseCode::NotImp));
    assert_eq!(code(&|query| query.queries.clear()), u16::from(ResponseCode::FormErr));
    assert_eq!(code(&|query| query.queries[0].query_class = DNSClass::CH), u16::from(ResponseCode::Refused));
    assert_eq!(code(&|query| _ = query.edns.insert(Edns::new()).set_version(1)), u16::from(ResponseCode::BADVERS));
}

#[test]
fn an_upstreams_validation_reaches_only_clients_that_ask_and_never_covers_our_cname() {
    let is_validated = |name: &str, change: &dyn Fn(&mut Message), upstream_validated: Option<bool>| {
        let mut query = query(name, RecordType::A);
        let mut reply = Vec::new();
        change(&mut query);
        let client = Client { transport: Transport::Udp, may_recurse: true };
        let answer =
            Responder::new(ZoneOptions::default()).answer(&snapshot(), &query.to_vec().unwrap(), client, &mut reply);
        let Answer::Forward(pending) = answer else { panic!("{name} is not forwarded") };
        let upstream = upstream_validated.map(|is_validated| {
            let mut message = Message::response(0, OpCode::Query);
            message.metadata.authentic_data = is_validated;
            message
        });
        pending.finish(upstream, &mut reply).unwrap();
        Message::from_vec(&reply).unwrap().metadata.authentic_data
    };
    let by_ad = |query: &mut Message| query.metadata.authentic_data = true;
    let by_do = |query: &mut Message| _ = query.edns.insert(Edns::new()).set_dnssec_ok(true);
    assert!(is_validated("example.com.", &by_ad, Some(true)) && is_validated("example.com.", &by_do, Some(true)));
    assert!(!is_validated("example.com.", &|_| (), Some(true)), "the client did not ask");
    assert!(!is_validated("example.com.", &by_ad, Some(false)), "the upstream did not validate");
    assert!(!is_validated("example.com.", &by_ad, None), "no upstream answered");
    assert!(!is_validated("away.demo.svc.", &by_ad, Some(true)), "the CNAME is not signed");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_query_gets_a_valid_reply_or_none(
        damage in prop::collection::vec((0..31usize, any::<u8>()), 1..4),
        length in 0..60usize,
    ) {
        let mut bytes = query("hook.demo.svc.", RecordType::A).to_vec().unwrap();
        for (at, byte) in damage {
            bytes[at] = byte;
        }
        bytes.truncate(length);
        match exchange(&snapshot(), &bytes, Transport::Udp) {
            Some(reply) => prop_assert!(reply[..2] == bytes[..2] && Message::from_vec(&reply).is_ok()),
            None => prop_assert!(bytes.len() < 12 || bytes[2] & 0x80 != 0),
        }
    }
}
