//! From the bytes of a query to the bytes of its reply.

use hickory_proto::op::{Edns, Header, Message, MessageType, Metadata, OpCode, ResponseCode};
use hickory_proto::rr::{DNSClass, Record, RecordType};
use hickory_proto::serialize::binary::{BinDecodable, BinEncodable, BinEncoder};
use hookway_cluster::{ClusterDomain, Snapshot};

use crate::records::{Lookup, TTL, Zones};

/// Answers queries for one cluster domain.
pub struct Responder {
    zones: Zones,
}

#[derive(Clone, Copy)]
pub enum Transport {
    Udp,
    Tcp,
}

impl Responder {
    pub fn new(domain: &ClusterDomain) -> Self {
        Self { zones: Zones::new(domain) }
    }

    /// Writes the reply to `query` over `reply`, and returns its code. `None` means that nothing should be sent.
    pub fn answer(
        &self,
        snapshot: &Snapshot,
        query: &[u8],
        transport: Transport,
        reply: &mut Vec<u8>,
    ) -> Option<ResponseCode> {
        let header = Header::from_bytes(query).ok()?;
        // Replying to a reply would let two servers bounce a packet for ever.
        if header.metadata.message_type == MessageType::Response {
            return None;
        }
        let mut response = Message::response(header.metadata.id, header.metadata.op_code);
        response.metadata = Metadata::response_from_request(&header.metadata);
        let request = Message::from_vec(query);
        let limit = match transport {
            Transport::Udp => request.as_ref().map_or(512, |request| request.max_payload().min(MAX_UDP_PAYLOAD)),
            Transport::Tcp => u16::MAX,
        };
        response.metadata.response_code = match request {
            Ok(request) => self.fill(snapshot, request, &mut response),
            Err(_) => ResponseCode::FormErr,
        };

        // The encoder stops at the last whole record that fits, and sets TC.
        reply.clear();
        let mut encoder = BinEncoder::new(reply);
        encoder.set_max_size(limit);
        response.emit(&mut encoder).ok()?;
        Some(response.metadata.response_code)
    }

    fn fill(&self, snapshot: &Snapshot, request: Message, response: &mut Message) -> ResponseCode {
        if let Some(edns) = &request.edns {
            response.edns.insert(Edns::new()).set_max_payload(MAX_UDP_PAYLOAD).set_dnssec_ok(edns.flags().dnssec_ok);
        }
        if request.queries.len() == 1 {
            response.queries.clone_from(&request.queries);
        }
        if request.version() > 0 {
            return ResponseCode::BADVERS;
        }
        if request.metadata.op_code != OpCode::Query {
            return ResponseCode::NotImp;
        }
        let [query] = request.queries.as_slice() else { return ResponseCode::FormErr };
        let is_served = matches!(query.query_class, DNSClass::IN | DNSClass::ANY)
            && !matches!(query.query_type, RecordType::AXFR | RecordType::IXFR);
        let Some(zone) = self.zones.holding(&query.name).filter(|_| is_served) else { return ResponseCode::Refused };

        let (code, found) = match zone.lookup(snapshot, &query.name, query.query_type) {
            Lookup::Found(found) => (ResponseCode::NoError, found),
            Lookup::NoSuchName => (ResponseCode::NXDomain, Vec::new()),
            Lookup::Unknown => return ResponseCode::ServFail,
        };
        response.metadata.authoritative = true;
        if found.is_empty() {
            response.authorities.push(zone.soa.clone());
        }
        response.answers = found.into_iter().map(|data| Record::from_rdata(query.name.clone(), TTL, data)).collect();
        code
    }
}

/// Fits the smallest IPv6 MTU without fragments.
const MAX_UDP_PAYLOAD: u16 = 1232;

#[cfg(test)]
mod tests {
    use hickory_proto::op::Query;
    use hickory_proto::rr::Name;
    use hookway_cluster::snapshot_from_text;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn world() -> Snapshot {
        let service = |name: &str, spec: &str| {
            format!("{{apiVersion: v1, kind: Service, metadata: {{name: {name}, namespace: demo}}, spec: {{{spec}}}}}")
        };
        let endpoints: Vec<_> = (1..=100).map(|n| format!("{{addresses: [10.244.0.{n}]}}")).collect();
        let documents = [
            service("hook", "clusterIPs: [10.96.0.50, 'fd00:96::50']"),
            service("v4", "clusterIP: 10.96.0.51"),
            service("many", "clusterIP: None"),
            service("none", "clusterIP: None"),
            service("away", "type: ExternalName, externalName: hooks.example.com"),
            format!(
                "{{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, endpoints: [{}],
                  metadata: {{name: s, namespace: demo, labels: {{kubernetes.io/service-name: many}}}}}}",
                endpoints.join(",")
            ),
        ];
        snapshot_from_text(&documents.join("\n---\n")).unwrap()
    }

    fn query(name: &str, wanted: RecordType) -> Message {
        let mut message = Message::query();
        message.add_query(Query::query(Name::from_ascii(name).unwrap(), wanted));
        message
    }

    fn exchange(snapshot: &Snapshot, query: &[u8], transport: Transport) -> Option<Vec<u8>> {
        let mut reply = vec![0xff; 7];
        Responder::new(&ClusterDomain::default()).answer(snapshot, query, transport, &mut reply).map(|_| reply)
    }

    fn ask(query: &Message, transport: Transport) -> (Message, usize) {
        let reply = exchange(&world(), &query.to_vec().unwrap(), transport).unwrap();
        (Message::from_vec(&reply).unwrap(), reply.len())
    }

    fn summary(name: &str, wanted: RecordType) -> String {
        let (reply, _) = ask(&query(name, wanted), Transport::Udp);
        let answers = reply.answers.iter().map(|record| format!(" {}", record.data));
        let authorities = reply.authorities.iter().map(|record| format!(" {} {}", record.record_type(), record.name));
        format!("{:?}{}", reply.metadata.response_code, answers.chain(authorities).collect::<String>())
    }

    #[test]
    fn names_have_the_records_of_their_service() {
        use RecordType::{A, AAAA, AXFR, TXT};
        for (name, wanted, expected) in [
            ("hook.demo.svc.", A, "NoError 10.96.0.50"),
            ("Hook.DEMO.svc.Cluster.Local.", AAAA, "NoError fd00:96::50"),
            ("away.demo.svc.", A, "NoError hooks.example.com."),
            ("v4.demo.svc.", AAAA, "NoError SOA svc."),
            ("v4.demo.svc.cluster.local.", TXT, "NoError SOA svc.cluster.local."),
            ("demo.svc.", A, "NoError SOA svc."),
            ("svc.", A, "NoError SOA svc."),
            ("none.demo.svc.", A, "NXDomain SOA svc."),
            ("hook.other.svc.", A, "NXDomain SOA svc."),
            ("*.demo.svc.", A, "NXDomain SOA svc."),
            ("hook.demo.svc.demo.svc.cluster.local.", A, "NXDomain SOA svc.cluster.local."),
            ("example.com.", A, "Refused"),
            ("hook.demo.svc.other.domain.", A, "Refused"),
            ("svc.", AXFR, "Refused"),
        ] {
            assert_eq!(summary(name, wanted), expected, "{name} {wanted}");
        }
    }

    #[test]
    fn the_question_comes_back_in_its_own_case() {
        let (reply, _) = ask(&query("hOOk.DeMo.sVc.", RecordType::A), Transport::Udp);
        assert_eq!(reply.queries[0].name.to_ascii(), "hOOk.DeMo.sVc.");
        assert!(reply.metadata.authoritative);
    }

    #[test]
    fn an_unread_cluster_is_a_failure_not_a_denial() {
        let query = query("hook.demo.svc.", RecordType::A).to_vec().unwrap();
        let reply = exchange(&Snapshot::default(), &query, Transport::Udp).unwrap();
        assert_eq!(Message::from_vec(&reply).unwrap().metadata.response_code, ResponseCode::ServFail);
    }

    #[test]
    fn large_answers_are_cut_to_what_the_client_can_take() {
        let mut many = query("many.demo.svc.", RecordType::A);
        let (plain, size) = ask(&many, Transport::Udp);
        assert!(plain.metadata.truncation && plain.edns.is_none() && (490..=512).contains(&size));
        assert_eq!(plain.to_vec().unwrap().len(), size, "no part of a record is left over");

        many.edns.insert(Edns::new()).set_max_payload(4096);
        let (extended, size) = ask(&many, Transport::Udp);
        assert!(extended.metadata.truncation && extended.edns.is_some() && (1200..=1232).contains(&size));

        let (whole, _) = ask(&many, Transport::Tcp);
        assert_eq!((whole.metadata.truncation, whole.answers.len()), (false, 100));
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
            match exchange(&world(), &bytes, Transport::Udp) {
                Some(reply) => prop_assert!(reply[..2] == bytes[..2] && Message::from_vec(&reply).is_ok()),
                None => prop_assert!(bytes.len() < 12 || bytes[2] & 0x80 != 0),
            }
        }
    }
}
