//! Answers the commonest queries straight from their bytes, with no allocation.
//!
//! Those are the A and AAAA queries for a Service's ClusterIP, and for the nonexistent names that a resolver's search
//! path produces. Every other query is left to the slow path in `answer.rs`, which parses and encodes with hickory.
//! The two paths must give identical bytes, which a property test and the fuzz target check.
//!
//! Names in this file are in wire format (RFC 1035, section 3.1): each label follows its length, and a zero ends the
//! name.

use std::net::IpAddr;

use hickory_proto::op::ResponseCode;
use hookway_cluster::{ClusterDomain, Kind, ServiceType, Snapshot};
use smallvec::SmallVec;

use crate::network::{MAX_UDP_PAYLOAD, MAX_UDP_PAYLOAD_WITHOUT_EDNS};
use crate::question::{CacheKey, cache_key};
use crate::records::{SOA_NUMBERS, TTL};

/// The fast path for one cluster domain, with the names that it needs already encoded.
pub(crate) struct FastPath {
    domain: Vec<u8>,
    /// The name server in the SOA record.
    soa_mname: Vec<u8>,
    /// The mailbox in the SOA record.
    soa_rname: Vec<u8>,
}

impl FastPath {
    pub(crate) fn new(domain: &ClusterDomain) -> Self {
        let encode = |prefix: &str| {
            let mut name = Vec::new();
            for label in format!("{prefix}{domain}.").split('.') {
                name.push(label.len() as u8);
                name.extend_from_slice(label.as_bytes());
            }
            name
        };
        Self { domain: encode(""), soa_mname: encode("ns.dns."), soa_rname: encode("hostmaster.") }
    }

    /// Overwrites `reply` with the reply to `query`, and returns its response code. Returns `None` if the query must
    /// take the slow path, and `reply` may then hold anything.
    pub(crate) fn answer(
        &self,
        snapshot: &Snapshot,
        query: &AddressQuery<'_>,
        may_recurse: bool,
        reply: &mut Vec<u8>,
    ) -> Option<ResponseCode> {
        if !snapshot.has_synced(&Kind::SERVICES) {
            return None;
        }
        let (zone, depth) = self.zone_of(query)?;
        let found = look_up(snapshot, query, zone, depth)?;
        let code = if matches!(found, Found::NxDomain) { ResponseCode::NXDomain } else { ResponseCode::NoError };

        // The reply starts as a copy of the query. Bytes 2 and 3 of the header are the flags and the response code.
        reply.clear();
        reply.extend_from_slice(query.header_and_question);
        let recursion_available = if may_recurse { RECURSION_AVAILABLE } else { 0 };
        reply[2] |= RESPONSE | AUTHORITATIVE;
        reply[3] = (reply[3] & CHECKING_DISABLED) | recursion_available | code.low();
        match found {
            Found::Address(ip) => {
                reply[ANCOUNT_LOW_BYTE] = 1;
                // The record's owner is the QNAME, which comes right after the header.
                reply.extend_from_slice(&compression_pointer(HEADER_LEN));
                write_record(reply, query.qtype, |reply| match ip {
                    IpAddr::V4(ip) => reply.extend_from_slice(&ip.octets()),
                    IpAddr::V6(ip) => reply.extend_from_slice(&ip.octets()),
                });
            }
            Found::NoData | Found::NxDomain => {
                reply[NSCOUNT_LOW_BYTE] = 1;
                let mut written: Suffixes<'_> = query.suffixes.iter().cloned().collect();
                write_name(reply, zone, &mut written);
                write_record(reply, SOA, |reply| {
                    write_name(reply, &self.soa_mname, &mut written);
                    write_name(reply, &self.soa_rname, &mut written);
                    reply.extend_from_slice(SOA_NUMBERS.map(i32::to_be_bytes).as_flattened());
                    reply.extend_from_slice(&TTL.to_be_bytes());
                });
                if written.len() > MAX_SUFFIXES {
                    return None;
                }
            }
        }
        query.end_reply(reply).then_some(code)
    }

    /// Returns the zone that holds the QNAME, and the number of labels that the QNAME has below that zone.
    fn zone_of(&self, query: &AddressQuery<'_>) -> Option<(&[u8], usize)> {
        [self.domain.as_slice(), BARE_SVC].into_iter().find_map(|zone| {
            let depth = query.suffixes.iter().position(|suffix| suffix.name.eq_ignore_ascii_case(zone))?;
            Some((zone, depth))
        })
    }
}

/// The result of a lookup, in the terms of RFC 2308.
enum Found {
    Address(IpAddr),
    /// The name exists, but has no record of the requested type.
    NoData,
    /// The name does not exist.
    NxDomain,
}

/// Looks up a QNAME that is `depth` labels below `zone`. Returns `None` if it needs the slow path.
fn look_up(snapshot: &Snapshot, query: &AddressQuery<'_>, zone: &[u8], depth: usize) -> Option<Found> {
    // The labels from the zone downwards: `svc`, the namespace, and the Service's name.
    let mut labels = query.suffixes[..depth].iter().rev().map(Suffix::first_label);
    if zone != BARE_SVC {
        let top = labels.next()?;
        let top_is = |label: &str| top.eq_ignore_ascii_case(label.as_bytes());
        if !top_is("svc") {
            let may_exist = ["dns", "dns-version", "pod"].into_iter().any(top_is);
            return if may_exist { None } else { Some(Found::NxDomain) };
        }
    }
    let namespace = labels.next()?;
    let service_name = labels.next();

    // The snapshot's key is `namespace/name`, or only the namespace if the QNAME ends there.
    let mut key = SmallVec::<[u8; 128]>::from_slice(namespace);
    if let Some(name) = service_name {
        key.push(b'/');
        key.extend_from_slice(name);
    }
    key.make_ascii_lowercase();
    let key = str::from_utf8(&key).ok()?;
    if service_name.is_none() {
        return Some(if snapshot.has_services_in(key) { Found::NoData } else { Found::NxDomain });
    }

    let Some(service) = snapshot.service(key) else { return Some(Found::NxDomain) };
    let ServiceType::ClusterIp(ips) = &service.service_type else { return None };
    if labels.next().is_some() {
        return None;
    }
    let mut ips = ips.iter().filter(|ip| ip.is_ipv4() == (query.qtype == A));
    match (ips.next(), ips.next()) {
        (None, _) => Some(Found::NoData),
        (Some(ip), None) => Some(Found::Address(*ip)),
        (Some(_), Some(_)) => None,
    }
}

/// A standard query with one question, for A or AAAA in class IN, and at most an OPT record with no options.
pub(crate) struct AddressQuery<'a> {
    header_and_question: &'a [u8],
    /// The suffixes of the QNAME, longest first.
    suffixes: Suffixes<'a>,
    qtype: u8,
    /// The byte of the OPT record that holds the DO bit, if the query has such a record.
    edns_flags: Option<u8>,
}

/// The end of a name, from one of its labels on. A compression pointer can refer to it.
#[derive(Clone)]
struct Suffix<'a> {
    /// Where the suffix starts in the message.
    offset: usize,
    name: &'a [u8],
}

type Suffixes<'a> = SmallVec<[Suffix<'a>; 16]>;

impl<'a> AddressQuery<'a> {
    /// Returns `None` for any other kind of message, and for a malformed one.
    pub(crate) fn parse(bytes: &'a [u8]) -> Option<Self> {
        // The header: any ID; no flag but RD in the first flag byte; QDCOUNT 1; ANCOUNT 0; NSCOUNT 0; and ARCOUNT.
        let [_, _, 0..=1, _, 0, 1, 0, 0, 0, 0, 0, arcount, ref rest @ ..] = *bytes else { return None };
        let final_zero = rest.iter().take(MAX_NAME).position(|byte| *byte == 0)?;
        let name = &rest[..=final_zero];
        let mut suffixes = Suffixes::new();
        let mut position = 0;
        while position != final_zero {
            let length = *name.get(position)?;
            if length > MAX_LABEL {
                return None;
            }
            suffixes.push(Suffix { offset: HEADER_LEN + position, name: &name[position..] });
            position += 1 + usize::from(length);
        }
        let [0, qtype @ (A | AAAA), 0, CLASS_IN, ref additional @ ..] = rest[name.len()..] else { return None };
        let edns_flags = match (arcount, additional) {
            (0, []) => None,
            // The root name, type OPT, any payload size, no extended code, version 0, the flags, and no options.
            (1, [0, 0, OPT, _, _, 0, 0, flags, _, 0, 0]) => Some(*flags),
            _ => return None,
        };
        let header_and_question = &bytes[..bytes.len() - additional.len()];
        Some(Self { header_and_question, suffixes, qtype, edns_flags })
    }

    /// The QNAME, in the client's letter case.
    pub(crate) fn name(&self) -> &'a [u8] {
        &self.header_and_question[HEADER_LEN..self.header_and_question.len() - 4]
    }

    pub(crate) fn cache_key(&self) -> CacheKey {
        cache_key(
            self.name(),
            self.qtype.into(),
            self.is_dnssec_ok(),
            self.header_and_question[3] & CHECKING_DISABLED != 0,
        )
    }

    pub(crate) fn id(&self) -> u16 {
        u16::from_be_bytes([self.header_and_question[0], self.header_and_question[1]])
    }

    /// Makes an upstream's `message` for the same question, which has no OPT record, the reply to this query.
    ///
    /// Returns false if the reply must be left to the slow path.
    pub(crate) fn adopt_as_reply(&self, message: &mut Vec<u8>) -> bool {
        let query = self.header_and_question;
        let wants_validation = self.is_dnssec_ok() || query[3] & AUTHENTIC_DATA != 0;
        let from_upstream = message[3] & (RESPONSE_CODE | if wants_validation { AUTHENTIC_DATA } else { 0 });
        message[..2].copy_from_slice(&query[..2]);
        message[2] = query[2] | RESPONSE;
        message[3] = (query[3] & CHECKING_DISABLED) | RECURSION_AVAILABLE | from_upstream;
        message[HEADER_LEN..query.len()].copy_from_slice(&query[HEADER_LEN..]);
        message[ARCOUNT_LOW_BYTE] = message[ARCOUNT_LOW_BYTE].wrapping_add(self.edns_flags.is_some().into());
        self.end_reply(message)
    }

    /// Appends an OPT record if the query has one. Returns false if the reply might have to be truncated, which only
    /// the slow path does.
    fn end_reply(&self, reply: &mut Vec<u8>) -> bool {
        if let Some(flags) = self.edns_flags {
            // An OPT record with no options (RFC 6891, section 6.1.2). ARCOUNT already counts it.
            let [size_high, size_low] = MAX_UDP_PAYLOAD.to_be_bytes();
            reply.extend_from_slice(&[0, 0, OPT, size_high, size_low, 0, 0, flags & DNSSEC_OK, 0, 0, 0]);
        }
        reply.len() <= usize::from(MAX_UDP_PAYLOAD_WITHOUT_EDNS)
    }

    fn is_dnssec_ok(&self) -> bool {
        self.edns_flags.is_some_and(|flags| flags & DNSSEC_OK != 0)
    }
}

impl<'a> Suffix<'a> {
    fn first_label(&self) -> &'a [u8] {
        &self.name[1..=usize::from(self.name[0])]
    }
}

/// Writes the fields of a record that follow its owner name: TYPE, CLASS, TTL, RDLENGTH and RDATA.
fn write_record(reply: &mut Vec<u8>, record_type: u8, write_rdata: impl FnOnce(&mut Vec<u8>)) {
    let ttl = TTL.to_be_bytes();
    reply.extend_from_slice(&[0, record_type, 0, CLASS_IN, ttl[0], ttl[1], ttl[2], ttl[3], 0, 0]);
    let start = reply.len();
    write_rdata(reply);
    let rdlength = (reply.len() - start) as u16;
    reply[start - 2..start].copy_from_slice(&rdlength.to_be_bytes());
}

/// Writes `name`, compressed as hickory would: a pointer replaces the longest suffix that is already in the message
/// in the same letter case. The new suffixes are added to `written`.
fn write_name<'a>(reply: &mut Vec<u8>, mut name: &'a [u8], written: &mut Suffixes<'a>) {
    while let [length @ 1..=u8::MAX, ..] = *name {
        if let Some(suffix) = written.iter().find(|suffix| suffix.name == name) {
            reply.extend_from_slice(&compression_pointer(suffix.offset));
            return;
        }
        written.push(Suffix { offset: reply.len(), name });
        let (label, rest) = name.split_at(1 + usize::from(length));
        reply.extend_from_slice(label);
        name = rest;
    }
    reply.push(0);
}

/// Encodes a pointer to the name at `offset` (RFC 1035, section 4.1.4).
fn compression_pointer(offset: usize) -> [u8; 2] {
    (0xc000 | offset as u16).to_be_bytes()
}

/// The zone `svc.`, with no cluster domain, in which the API server names webhooks.
const BARE_SVC: &[u8] = b"\x03svc\0";
const MAX_LABEL: u8 = 63;
/// The longest QNAME that is handled here. Names near the protocol's limit of 255 bytes are left to hickory.
const MAX_NAME: usize = 250;
/// The most suffixes that a reply may have. Some way past this hickory stops recording them, and compresses less.
const MAX_SUFFIXES: usize = 32;

// The layout of the header.
const HEADER_LEN: usize = 12;
const ANCOUNT_LOW_BYTE: usize = 7;
const NSCOUNT_LOW_BYTE: usize = 9;
const ARCOUNT_LOW_BYTE: usize = 11;

// The low bytes of record types and classes.
const A: u8 = 1;
const SOA: u8 = 6;
const AAAA: u8 = 28;
const OPT: u8 = 41;
const CLASS_IN: u8 = 1;

// The flags QR, AA, RA, AD, CD and DO, and the bits of RCODE, each within its own byte.
const RESPONSE: u8 = 0x80;
const AUTHORITATIVE: u8 = 0x04;
const RECURSION_AVAILABLE: u8 = 0x80;
const AUTHENTIC_DATA: u8 = 0x20;
const RESPONSE_CODE: u8 = 0x0f;
const CHECKING_DISABLED: u8 = 0x10;
const DNSSEC_OK: u8 = 0x80;

#[cfg(test)]
mod tests;
