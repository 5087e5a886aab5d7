//! From the bytes of a query to the bytes of its reply.

use hickory_proto::op::{Edns, Header, Message, MessageType, Metadata, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, RData, Record, RecordType};
use hickory_proto::serialize::binary::{BinDecodable, BinEncodable, BinEncoder};
use hookway_cluster::Snapshot;

use crate::fast_path::FastPath;
use crate::forward::Question;
use crate::network::MAX_UDP_PAYLOAD;
use crate::records::{TTL, ZoneLookup, ZoneOptions, Zones};

/// Answers queries for one cluster.
pub struct Responder {
    zones: Zones,
    fast_path: FastPath,
}

/// Who is asking.
#[derive(Clone, Copy)]
pub struct Client {
    pub transport: Transport,
    /// Whether other names than the cluster's are looked up for it.
    pub may_recurse: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Udp,
    Tcp,
    Tls,
}

pub enum Answer {
    /// The reply has been written, with this code.
    Written(ResponseCode),
    Forward(Box<Pending>),
    Silence,
}

/// A reply that waits for an upstream. It may already hold the CNAMEs that led out of the cluster.
pub struct Pending {
    pub(crate) question: Question,
    response: Message,
    limit: u16,
    /// Either of two bits asks whether the upstream validated the answer (RFC 6840, 5.8).
    wants_validation: bool,
}

impl Responder {
    pub fn new(options: ZoneOptions) -> Self {
        Self { fast_path: FastPath::new(&options.domain), zones: Zones::new(options) }
    }

    /// Writes the reply to `query` over `reply`, if that can be done from the snapshot alone.
    pub fn answer(&self, snapshot: &Snapshot, query: &[u8], client: Client, reply: &mut Vec<u8>) -> Answer {
        match self.fast_path.answer(snapshot, query, client.may_recurse, reply) {
            Some(code) => Answer::Written(code),
            None => self.answer_on_slow_path(snapshot, query, client, reply),
        }
    }

    pub(crate) fn answer_on_slow_path(
        &self,
        snapshot: &Snapshot,
        query: &[u8],
        client: Client,
        reply: &mut Vec<u8>,
    ) -> Answer {
        // Replying to a reply would let two servers bounce a packet for ever.
        let Some(header) =
            Header::from_bytes(query).ok().filter(|header| header.metadata.message_type == MessageType::Query)
        else {
            return Answer::Silence;
        };
        let mut response = Message::response(header.metadata.id, header.metadata.op_code);
        response.metadata = Metadata::response_from_request(&header.metadata);
        response.metadata.recursion_available = client.may_recurse;
        let request = Message::from_vec(query);
        let limit = match client.transport {
            Transport::Udp => request.as_ref().map_or(512, |request| request.max_payload().min(MAX_UDP_PAYLOAD)),
            Transport::Tcp | Transport::Tls => u16::MAX,
        };
        let checked = request.map_err(|_| ResponseCode::FormErr).and_then(|request| check(request, &mut response));
        response.metadata.response_code = match checked.map(|query| self.resolve(snapshot, query, &mut response)) {
            Ok(Err(foreign)) if client.may_recurse => {
                let question = Question::new(foreign, &response);
                let wants_validation = question.dnssec_ok || header.metadata.authentic_data;
                return Answer::Forward(Box::new(Pending { question, response, limit, wants_validation }));
            }
            // The client can follow our CNAME through its own resolver.
            Ok(Err(_)) if !response.answers.is_empty() => ResponseCode::NoError,
            Ok(Err(_)) => ResponseCode::Refused,
            Ok(Ok(code)) | Err(code) => code,
        };
        encode(response, limit, reply).map_or(Answer::Silence, Answer::Written)
    }

    /// Follows CNAMEs for as long as they stay in the cluster. An `Err` is what is left to ask elsewhere.
    fn resolve(&self, snapshot: &Snapshot, mut query: Query, response: &mut Message) -> Result<ResponseCode, Query> {
        for _ in 0..MAX_CNAME_CHAIN {
            let (code, mut records, additionals, zone) =
                match self.zones.lookup(snapshot, &query.name, query.query_type) {
                    ZoneLookup::Found { records, additionals, zone } => {
                        (ResponseCode::NoError, records, additionals, zone)
                    }
                    ZoneLookup::NxDomain { zone } => (ResponseCode::NXDomain, Vec::new(), Vec::new(), zone),
                    ZoneLookup::NotSynced => return Ok(ResponseCode::ServFail),
                    ZoneLookup::NotAuthoritative => return Err(query),
                };
            response.metadata.authoritative = true;
            let alias = match records.first() {
                Some(RData::CNAME(target)) if !matches!(query.query_type, RecordType::CNAME | RecordType::ANY) => {
                    Some(target.0.clone())
                }
                Some(_) => None,
                None => {
                    response.authorities.push(self.zones.soa(&zone));
                    return Ok(code);
                }
            };
            // Most clients take the first address, and the query's ID is as good as a die.
            let turn = usize::from(response.metadata.id) % records.len();
            records.rotate_left(turn);
            response.answers.extend(records.into_iter().map(|data| Record::from_rdata(query.name.clone(), TTL, data)));
            response.additionals = additionals;
            let Some(target) = alias else { return Ok(code) };
            query.name = target;
        }
        response.answers.clear();
        Ok(ResponseCode::ServFail)
    }
}

impl Pending {
    /// Writes the reply over `reply`, and returns its code. `None` for `upstream` is a failure to get an answer.
    pub(crate) fn finish(self, upstream: Option<Message>, reply: &mut Vec<u8>) -> Option<ResponseCode> {
        let Self { mut response, limit, wants_validation, .. } = self;
        match upstream {
            Some(mut upstream) => {
                response.metadata.response_code = upstream.metadata.response_code;
                response.metadata.authentic_data =
                    upstream.metadata.authentic_data && wants_validation && response.answers.is_empty();
                response.answers.append(&mut upstream.answers);
                (response.authorities, response.additionals) = (upstream.authorities, upstream.additionals);
            }
            None => {
                response.answers.clear();
                response.metadata.response_code = ResponseCode::ServFail;
            }
        }
        encode(response, limit, reply)
    }
}

/// The one question of a request that we serve, or the code that says why we do not.
fn check(request: Message, response: &mut Message) -> Result<Query, ResponseCode> {
    if let Some(edns) = &request.edns {
        response.edns.insert(Edns::new()).set_max_payload(MAX_UDP_PAYLOAD).set_dnssec_ok(edns.flags().dnssec_ok);
    }
    let (version, op_code) = (request.version(), request.metadata.op_code);
    let query = <[Query; 1]>::try_from(request.queries).ok().map(|[query]| query);
    response.queries.extend(query.clone());
    match query {
        _ if version > 0 => Err(ResponseCode::BADVERS),
        _ if op_code != OpCode::Query => Err(ResponseCode::NotImp),
        None => Err(ResponseCode::FormErr),
        Some(query) if query.query_type == RecordType::OPT => Err(ResponseCode::FormErr),
        Some(query) if matches!(query.query_type, RecordType::AXFR | RecordType::IXFR) => Err(ResponseCode::Refused),
        Some(query) if !matches!(query.query_class, DNSClass::IN | DNSClass::ANY) => Err(ResponseCode::Refused),
        Some(query) => Ok(query),
    }
}

/// The encoder stops at the last whole record that fits, and sets TC.
fn encode(mut response: Message, limit: u16, reply: &mut Vec<u8>) -> Option<ResponseCode> {
    loop {
        reply.clear();
        let mut encoder = BinEncoder::new(reply);
        encoder.set_max_size(limit);
        response.emit(&mut encoder).ok()?;
        // Extras that do not fit are no reason to make the client ask again (RFC 2181, section 9).
        if reply[2] & TRUNCATED == 0 || std::mem::take(&mut response.additionals).is_empty() {
            return Some(response.metadata.response_code);
        }
    }
}

const MAX_CNAME_CHAIN: usize = 8;
const TRUNCATED: u8 = 0b10;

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
        let reply = exchange(&world(), &query.to_vec().unwrap(), transport).unwrap();
        (Message::from_vec(&reply).unwrap(), reply.len())
    }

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

    #[test]
    fn what_is_not_served_gets_its_own_code() {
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
    fn an_upstreams_validation_reaches_only_clients_that_ask_and_never_covers_our_alias() {
        let is_validated = |name: &str, change: &dyn Fn(&mut Message), upstream_validated: Option<bool>| {
            let (mut query, mut reply) = (query(name, RecordType::A), Vec::new());
            change(&mut query);
            let client = Client { transport: Transport::Udp, may_recurse: true };
            let answer =
                Responder::new(ZoneOptions::default()).answer(&world(), &query.to_vec().unwrap(), client, &mut reply);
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
        assert!(!is_validated("away.demo.svc.", &by_ad, Some(true)), "the alias is not signed");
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
