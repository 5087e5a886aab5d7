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
mod tests;
