//! Turns the bytes of a query into the bytes of its reply, with no I/O.

use hickory_proto::op::{Edns, Header, Message, MessageType, Metadata, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, Name, RData, Record, RecordType};
use hickory_proto::serialize::binary::{BinDecodable, BinEncodable, BinEncoder};
use hookway_cluster::Snapshot;

use crate::fast_path::{AddressQuery, FastPath};
use crate::local_names::LocalNames;
use crate::network::{MAX_UDP_PAYLOAD, MAX_UDP_PAYLOAD_WITHOUT_EDNS};
use crate::question::Question;
use crate::records::{TTL, ZoneLookup, ZoneOptions, Zones};

/// Answers queries for one cluster's names, and picks out the queries that must be forwarded.
pub struct Responder {
    zones: Zones,
    fast_path: FastPath,
    local_names: LocalNames,
}

/// The facts about a query's sender that affect the reply.
#[derive(Clone, Copy)]
pub struct Client {
    pub transport: Transport,
    /// Whether names outside the cluster are forwarded for this client. It is the reply's RA bit.
    pub may_recurse: bool,
}

/// The protocol that a query came over, which limits the size of its reply.
#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Udp,
    Tcp,
    Tls,
}

/// What [`Responder::answer`] did with a query.
pub enum Answer {
    /// The reply is in the caller's buffer, and has this response code.
    Written(ResponseCode),
    /// The name is outside the cluster, so an upstream must be asked.
    Forward(Box<Pending>),
    /// No reply must be sent, because the message is not a query or its reply cannot be encoded.
    Silence,
}

/// A reply that waits for an upstream's answer. It may already hold the CNAME records that led out of the cluster.
pub struct Pending {
    pub(crate) question: Question,
    response: Message,
    max_size: u16,
    /// Whether the client set DO or AD. Either asks whether the answer was validated (RFC 6840, section 5.8).
    wants_validation: bool,
}

impl Responder {
    pub fn new(options: ZoneOptions) -> Self {
        Self {
            fast_path: FastPath::new(&options.domain),
            zones: Zones::new(options),
            local_names: LocalNames::default(),
        }
    }

    /// Adds the operator's own names, which take precedence over the cluster's.
    pub fn with_local_names(self, local_names: LocalNames) -> Self {
        Self { local_names, ..self }
    }

    /// Overwrites `reply` with the reply to `query`, if the snapshot alone is enough to answer it.
    pub fn answer(&self, snapshot: &Snapshot, query: &[u8], client: Client, reply: &mut Vec<u8>) -> Answer {
        self.answer_with_cache(snapshot, query, client, reply, |_, _| None)
    }

    /// Like [`Self::answer`], but lets `from_cache` write the reply to a simple query that the fast path has left.
    pub(crate) fn answer_with_cache(
        &self,
        snapshot: &Snapshot,
        query: &[u8],
        client: Client,
        reply: &mut Vec<u8>,
        from_cache: impl FnOnce(&AddressQuery<'_>, &mut Vec<u8>) -> Option<ResponseCode>,
    ) -> Answer {
        let is_local = |query: &AddressQuery<'_>| {
            !self.local_names.is_empty() && self.local_names.may_apply_to(&query.name().to_ascii_lowercase())
        };
        if let Some(simple) = AddressQuery::parse(query)
            && !is_local(&simple)
            && let Some(code) = self
                .fast_path
                .answer(snapshot, &simple, client.may_recurse, reply)
                .or_else(|| if client.may_recurse { from_cache(&simple, reply) } else { None })
        {
            return Answer::Written(code);
        }
        self.answer_on_slow_path(snapshot, query, client, reply)
    }

    /// Answers any query, by parsing it in full and encoding the reply with hickory.
    pub(crate) fn answer_on_slow_path(
        &self,
        snapshot: &Snapshot,
        query: &[u8],
        client: Client,
        reply: &mut Vec<u8>,
    ) -> Answer {
        let Ok(header) = Header::from_bytes(query) else { return Answer::Silence };
        // Replying to a reply would let two servers bounce a packet for ever.
        if header.metadata.message_type != MessageType::Query {
            return Answer::Silence;
        }
        let mut response = Message::response(header.metadata.id, header.metadata.op_code);
        response.metadata = Metadata::response_from_request(&header.metadata);
        response.metadata.recursion_available = client.may_recurse;

        let request = Message::from_vec(query);
        let max_size = match (client.transport, &request) {
            (Transport::Udp, Ok(request)) => request.max_payload().min(MAX_UDP_PAYLOAD),
            (Transport::Udp, Err(_)) => MAX_UDP_PAYLOAD_WITHOUT_EDNS,
            (Transport::Tcp | Transport::Tls, _) => u16::MAX,
        };
        let validated = match request {
            Ok(request) => validate(request, &mut response),
            Err(_) => Err(ResponseCode::FormErr),
        };
        let resolution = match validated {
            Ok(query) => self.resolve(snapshot, query, &mut response),
            Err(code) => Resolution::Complete(code),
        };
        response.metadata.response_code = match resolution {
            Resolution::Complete(code) => code,
            Resolution::Forward(query) if client.may_recurse => {
                let question = Question::new(query, &response);
                let wants_validation = question.dnssec_ok || header.metadata.authentic_data;
                return Answer::Forward(Box::new(Pending { question, response, max_size, wants_validation }));
            }
            // The client can follow our CNAME through its own resolver.
            Resolution::Forward(_) if !response.answers.is_empty() => ResponseCode::NoError,
            Resolution::Forward(_) => ResponseCode::Refused,
        };
        encode(response, max_size, reply).map_or(Answer::Silence, Answer::Written)
    }

    /// Adds the cluster's records for `query` to `response`, and follows CNAMEs while they stay in the cluster.
    fn resolve(&self, snapshot: &Snapshot, mut query: Query, response: &mut Message) -> Resolution {
        for _ in 0..MAX_CNAME_CHAIN {
            let (mut records, additionals) = match self.look_up(snapshot, &query.name, query.query_type) {
                ZoneLookup::Found { records, additionals } => (records, additionals),
                ZoneLookup::NoData { zone } => return self.negative_answer(ResponseCode::NoError, &zone, response),
                ZoneLookup::NxDomain { zone } => return self.negative_answer(ResponseCode::NXDomain, &zone, response),
                ZoneLookup::NotSynced => return Resolution::Complete(ResponseCode::ServFail),
                ZoneLookup::NotAuthoritative => return Resolution::Forward(query),
            };
            response.metadata.authoritative = true;
            let follows_cnames = !matches!(query.query_type, RecordType::CNAME | RecordType::ANY);
            let canonical_name = match records.first() {
                Some(RData::CNAME(name)) if follows_cnames => Some(name.0.clone()),
                _ => None,
            };
            // Most clients take the first address, so rotate the records by the query's random ID, for round robin.
            let rotation = usize::from(response.metadata.id) % records.len();
            records.rotate_left(rotation);
            response.answers.extend(records.into_iter().map(|data| Record::from_rdata(query.name.clone(), TTL, data)));
            response.additionals = additionals;
            match canonical_name {
                Some(name) => query.name = name,
                None => return Resolution::Complete(ResponseCode::NoError),
            }
        }
        response.answers.clear();
        Resolution::Complete(ResponseCode::ServFail)
    }

    /// Looks one name up in the order that CoreDNS has: rewrites, static hosts, and then the cluster.
    fn look_up(&self, snapshot: &Snapshot, name: &Name, qtype: RecordType) -> ZoneLookup {
        let rewritten = self.local_names.rewrite(name);
        let name = rewritten.as_ref().unwrap_or(name);
        if let Some(found) = self.local_names.look_up_host(name, qtype) {
            return found;
        }
        if self.local_names.is_forwarded(name) && self.zones.is_unused(name) {
            return ZoneLookup::NotAuthoritative;
        }
        self.zones.lookup(snapshot, name, qtype)
    }

    /// Completes `response` as NODATA or NXDOMAIN, with the SOA of `zone` in its authority section (RFC 2308).
    fn negative_answer(&self, code: ResponseCode, zone: &Name, response: &mut Message) -> Resolution {
        response.metadata.authoritative = true;
        response.authorities.push(self.zones.soa(zone));
        Resolution::Complete(code)
    }
}

impl Pending {
    /// Completes the reply with the upstream's message, or as SERVFAIL if there is none, and overwrites `reply` with
    /// it. Returns the response code, or `None` if the reply cannot be encoded.
    pub(crate) fn finish(self, upstream: Option<Message>, reply: &mut Vec<u8>) -> Option<ResponseCode> {
        let Self { mut response, max_size, wants_validation, .. } = self;
        match upstream {
            Some(mut upstream) => {
                response.metadata.response_code = upstream.metadata.response_code;
                // Our own CNAME records are not signed, so a reply that has one is never marked as validated.
                response.metadata.authentic_data =
                    upstream.metadata.authentic_data && wants_validation && response.answers.is_empty();
                response.metadata.truncation = upstream.metadata.truncation;
                rotate_addresses(&mut upstream.answers, response.metadata.id);
                response.answers.append(&mut upstream.answers);
                response.authorities = upstream.authorities;
                response.additionals = upstream.additionals;
            }
            None => {
                response.answers.clear();
                response.metadata.response_code = ResponseCode::ServFail;
            }
        }
        encode(response, max_size, reply)
    }
}

/// Counts the address records at the end of `answers` that have one name and one type, and so may change places.
pub(crate) fn final_addresses(answers: &[Record]) -> usize {
    let Some(last) = answers.last().filter(|last| matches!(last.data, RData::A(_) | RData::AAAA(_))) else { return 0 };
    answers
        .iter()
        .rev()
        .take_while(|other| other.name == last.name && other.record_type() == last.record_type())
        .count()
}

/// Rotates the addresses by the query's random ID, so that clients of one cached answer do not all take the same one.
fn rotate_addresses(answers: &mut [Record], id: u16) {
    let count = final_addresses(answers);
    let start = answers.len() - count;
    answers[start..].rotate_left(usize::from(id) % count.max(1));
}

/// How far a query could be resolved from the cluster's own records.
enum Resolution {
    /// The response is complete, and gets this code.
    Complete(ResponseCode),
    /// The name, or the end of its CNAME chain, is outside the cluster. This query is left for an upstream.
    Forward(Query),
}

/// Returns the single question of `request`, or the code with which to reject the request. In either case the question
/// and the EDNS settings are echoed in `response`.
fn validate(request: Message, response: &mut Message) -> Result<Query, ResponseCode> {
    if let Some(edns) = &request.edns {
        response.edns.insert(Edns::new()).set_max_payload(MAX_UDP_PAYLOAD).set_dnssec_ok(edns.flags().dnssec_ok);
    }
    let edns_version = request.version();
    let query = <[Query; 1]>::try_from(request.queries).ok().map(|[query]| query);
    response.queries.extend(query.clone());
    if edns_version > 0 {
        return Err(ResponseCode::BADVERS);
    }
    if request.metadata.op_code != OpCode::Query {
        return Err(ResponseCode::NotImp);
    }
    let query = query.ok_or(ResponseCode::FormErr)?;
    match (query.query_type, query.query_class) {
        (RecordType::OPT, _) => Err(ResponseCode::FormErr),
        (RecordType::AXFR | RecordType::IXFR, _) => Err(ResponseCode::Refused),
        (_, DNSClass::IN | DNSClass::ANY) => Ok(query),
        _ => Err(ResponseCode::Refused),
    }
}

/// Overwrites `reply` with at most `max_size` bytes of `response`, and returns its code. If the response is too long,
/// the encoder stops at the last whole record that fits, and sets TC.
fn encode(mut response: Message, max_size: u16, reply: &mut Vec<u8>) -> Option<ResponseCode> {
    loop {
        reply.clear();
        let mut encoder = BinEncoder::new(reply);
        encoder.set_max_size(max_size);
        response.emit(&mut encoder).ok()?;
        let is_truncated = reply[2] & TRUNCATED != 0;
        if !is_truncated || response.additionals.is_empty() {
            return Some(response.metadata.response_code);
        }
        // Additional records that do not fit are no reason to make the client ask again (RFC 2181, section 9).
        response.additionals.clear();
    }
}

/// The most names that are looked up for one query. A longer chain of CNAMEs is taken for a loop.
const MAX_CNAME_CHAIN: usize = 8;
/// The TC flag, in byte 2 of the header.
const TRUNCATED: u8 = 0b10;

#[cfg(test)]
mod tests;
