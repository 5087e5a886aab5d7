//! Reading an upstream's reply as leniently as glibc and CoreDNS do. It does no I/O.
//!
//! hickory rejects a whole message for one bad record. Home routers and load balancers often get the counts or the
//! additional section wrong, and their answers are still good.

use hickory_proto::op::{Edns, Header, Message, MessageType, ResponseCode};
use hickory_proto::rr::rdata::NULL;
use hickory_proto::rr::{Name, RData, Record, RecordType};
use hickory_proto::serialize::binary::{BinDecodable, BinDecoder};

/// Parses `bytes`, if they are the reply to `request`.
pub(super) fn parse_for(request: &Message, bytes: &[u8]) -> Option<Message> {
    let reply = parse(bytes)?;
    // A server that could not read the query cannot repeat it. Such a reply must give nothing that could be cached.
    let may_lack_question = reply.answers.is_empty() && (reply.metadata.truncation || !is_conclusive(&reply));
    let is_for_request = reply.metadata.id == request.metadata.id
        && reply.metadata.message_type == MessageType::Response
        && (reply.queries == request.queries || (reply.queries.is_empty() && may_lack_question));
    is_for_request.then_some(reply)
}

/// Parses the records up to the first that cannot be read. If an answer is lost that way, the result is marked as
/// truncated.
pub(super) fn parse(bytes: &[u8]) -> Option<Message> {
    let mut decoder = BinDecoder::new(bytes);
    let Header { metadata, counts } = Header::read(&mut decoder).ok()?;
    let mut message = Message::response(metadata.id, metadata.op_code);
    message.metadata = metadata;
    if !decoder.is_empty() {
        message.queries = Message::read_queries(&mut decoder, counts.queries.into()).ok()?;
    }
    let answers = usize::from(counts.answers);
    let before_additionals = answers + usize::from(counts.authorities);
    for index in 0..before_additionals + usize::from(counts.additionals) {
        let has_ended = decoder.is_empty();
        let Some(record) = read_record(&mut decoder) else {
            // A count that is too high is the server's mistake, unless there is no answer at all.
            message.metadata.truncation |= index < answers && (!has_ended || index == 0);
            break;
        };
        match record.record_type() {
            RecordType::OPT => {
                if matches!(record.data, RData::OPT(_) | RData::Update0(_)) {
                    message.metadata.merge_response_code(message.edns.insert(Edns::from(&record)).rcode_high());
                }
            }
            RecordType::TSIG => {}
            _ if index < answers => message.answers.push(record),
            _ if index < before_additionals => message.authorities.push(record),
            _ => message.additionals.push(record),
        }
    }
    Some(message)
}

/// Whether the reply's code says something about the name, and not only about the server.
pub(super) fn is_conclusive(reply: &Message) -> bool {
    matches!(reply.metadata.response_code, ResponseCode::NoError | ResponseCode::NXDomain)
}

/// Whether the reply is an empty one from a server that neither recurses nor has the zone.
pub(super) fn is_lame(reply: &Message) -> bool {
    let metadata = &reply.metadata;
    metadata.response_code == ResponseCode::NoError
        && !metadata.authoritative
        && !metadata.recursion_available
        && reply.answers.is_empty()
}

/// Reads one record. Data that hickory rejects is kept as opaque bytes, unless it may hold a compression pointer.
fn read_record(decoder: &mut BinDecoder<'_>) -> Option<Record> {
    let mut strict = decoder.clone(u16::try_from(decoder.index()).ok()?);
    let name = Name::read(decoder).ok()?;
    let code = RecordType::read(decoder).ok()?;
    let _class = decoder.read_u16().ok()?;
    let ttl = decoder.read_u32().ok()?.unverified();
    let length = decoder.read_u16().ok()?.unverified();
    let data = decoder.read_slice(length.into()).ok()?.unverified();
    Record::read(&mut strict).ok().or_else(|| {
        use RecordType::{A, AAAA, CNAME, MX, NAPTR, NS, PTR, SOA, SRV};
        let is_opaque = !matches!(code, A | AAAA | CNAME | MX | NAPTR | NS | PTR | SOA | SRV) && !data.is_empty();
        is_opaque.then(|| Record::from_rdata(name, ttl, RData::Unknown { code, rdata: NULL::with(data.into()) }))
    })
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use hickory_proto::op::Query;
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn request(name: &str) -> Message {
        let mut request = Message::query();
        request.metadata.id = 7;
        request.add_query(Query::query(Name::from_ascii(name).unwrap(), RecordType::A));
        request
    }

    fn answered(mut request: Message) -> Message {
        request.add_answer(Record::from_rdata(Name::root(), 60, IpAddr::from([192, 0, 2, 1]).into()));
        request.edns = Some(Edns::new());
        request.into_response()
    }

    #[test]
    fn only_a_reply_with_the_id_and_the_question_is_believed() {
        let is_taken = |change: fn(&mut Message)| {
            let mut reply = answered(request("A.example."));
            change(&mut reply);
            parse_for(&request("a.example."), &reply.to_vec().unwrap()).is_some()
        };
        assert!(is_taken(|_| {}));
        assert!(!is_taken(|reply| reply.metadata.id = 8));
        assert!(!is_taken(|reply| reply.metadata.message_type = MessageType::Query));
        assert!(!is_taken(|reply| reply.queries = request("b.example.").queries));
        assert!(!is_taken(|reply| reply.queries.clear()));
        assert!(!is_taken(|reply| *reply = Message::error_msg(7, reply.metadata.op_code, ResponseCode::NXDomain)));
        assert!(is_taken(|reply| *reply = Message::error_msg(7, reply.metadata.op_code, ResponseCode::FormErr)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 5000, ..ProptestConfig::default() })]

        #[test]
        fn no_damage_causes_a_panic(changes in prop::collection::vec((any::<Index>(), any::<u8>()), 0..4), cut in 0..20_usize) {
            let mut bytes = answered(request("a.example.")).to_vec().unwrap();
            for (at, byte) in changes {
                *at.get_mut(&mut bytes) = byte;
            }
            bytes.truncate(bytes.len() - cut);
            let _ = parse(&bytes).map(|reply| reply.to_vec());
        }
    }
}
