//! The commonest queries, answered from their bytes with no allocation: a Service's address, and the names that a
//! search path makes up. The reply is byte for byte that of the general path, which takes whatever is in doubt.

use std::net::IpAddr;

use hickory_proto::op::ResponseCode;
use hookway_cluster::{ClusterDomain, Kind, ServiceType, Snapshot};
use smallvec::SmallVec;

use crate::network::MAX_UDP_PAYLOAD;
use crate::records::{SOA_NUMBERS, TTL};

/// Names are in wire form, with their final zero.
pub(crate) struct FastPath {
    domain: Vec<u8>,
    server: Vec<u8>,
    mailbox: Vec<u8>,
}

impl FastPath {
    pub(crate) fn new(domain: &ClusterDomain) -> Self {
        let wire = |prefix: &str| {
            let name = format!("{prefix}{domain}.");
            name.split('.').flat_map(|label| [label.len() as u8].into_iter().chain(label.bytes())).collect()
        };
        Self { domain: wire(""), server: wire("ns.dns."), mailbox: wire("hostmaster.") }
    }

    /// Writes over `reply`. `None` leaves the query to the general path.
    pub(crate) fn answer(
        &self,
        snapshot: &Snapshot,
        query: &[u8],
        may_recurse: bool,
        reply: &mut Vec<u8>,
    ) -> Option<ResponseCode> {
        let query = Query::read(query).filter(|_| snapshot.knows(&Kind::SERVICES))?;
        let (zone, found) = self.look_up(snapshot, &query)?;
        let code = if matches!(found, Found::NxDomain) { ResponseCode::NXDomain } else { ResponseCode::NoError };
        let is_denial = !matches!(found, Found::Address(_));

        reply.clear();
        reply.extend_from_slice(query.head);
        reply[2] |= RESPONSE | AUTHORITATIVE;
        reply[3] = reply[3] & CHECKING_DISABLED | if may_recurse { RECURSION_AVAILABLE } else { 0 } | code.low();
        (reply[7], reply[9]) = ((!is_denial).into(), is_denial.into());
        match found {
            Found::Address(ip) => {
                reply.extend_from_slice(&pointer(HEADER_LEN));
                write_record(reply, query.qtype, |reply| match ip {
                    IpAddr::V4(ip) => reply.extend_from_slice(&ip.octets()),
                    IpAddr::V6(ip) => reply.extend_from_slice(&ip.octets()),
                });
            }
            Found::NoData | Found::NxDomain => {
                let mut written = query.suffixes;
                write_name(reply, zone, &mut written);
                write_record(reply, SOA, |reply| {
                    write_name(reply, &self.server, &mut written);
                    write_name(reply, &self.mailbox, &mut written);
                    reply.extend_from_slice(SOA_NUMBERS.map(i32::to_be_bytes).as_flattened());
                    reply.extend_from_slice(&TTL.to_be_bytes());
                });
                written.get(MAX_SUFFIXES).is_none().then_some(())?;
            }
        }
        if let Some(flags) = query.edns_flags {
            let [high, low] = MAX_UDP_PAYLOAD.to_be_bytes();
            reply.extend_from_slice(&[0, 0, OPT, high, low, 0, 0, flags & DNSSEC_OK, 0, 0, 0]);
        }
        (reply.len() <= FITS_ANY_CLIENT).then_some(code)
    }

    /// With what was found comes its zone.
    fn look_up(&self, snapshot: &Snapshot, query: &Query<'_>) -> Option<(&[u8], Found)> {
        let (zone, depth) = [self.domain.as_slice(), BARE_SVC].into_iter().find_map(|zone| {
            Some((zone, query.suffixes.iter().position(|(_, suffix)| suffix.eq_ignore_ascii_case(zone))?))
        })?;
        // From the zone downwards.
        let mut labels = query.suffixes[..depth].iter().rev().map(|(_, suffix)| &suffix[1..=usize::from(suffix[0])]);
        if zone != BARE_SVC {
            let top = labels.next()?;
            let is = |name: &str| top.eq_ignore_ascii_case(name.as_bytes());
            if !is("svc") {
                return (!["dns", "dns-version", "pod"].into_iter().any(is)).then_some((zone, Found::NxDomain));
            }
        }
        let (mut key, name) = (SmallVec::<[u8; 128]>::from_slice(labels.next()?), labels.next());
        if let Some(name) = name {
            key.push(b'/');
            key.extend_from_slice(name);
        }
        key.make_ascii_lowercase();
        let key = str::from_utf8(&key).ok()?;
        if name.is_none() {
            return Some((zone, if snapshot.has_services_in(key) { Found::NoData } else { Found::NxDomain }));
        }
        let Some(service) = snapshot.service(key) else { return Some((zone, Found::NxDomain)) };
        let (ServiceType::ClusterIp(ips), None) = (&service.service_type, labels.next()) else { return None };
        let mut ips = ips.iter().filter(|ip| ip.is_ipv4() == (query.qtype == A));
        let found = ips.next().map_or(Found::NoData, |ip| Found::Address(*ip));
        ips.next().is_none().then_some((zone, found))
    }
}

enum Found {
    Address(IpAddr),
    /// The name exists, with no record of this type.
    NoData,
    NxDomain,
}

/// A plain question for A or AAAA.
struct Query<'a> {
    /// The header and the question.
    head: &'a [u8],
    suffixes: Suffixes<'a>,
    qtype: u8,
    edns_flags: Option<u8>,
}

/// Each ending of the names in a message, and where it starts.
type Suffixes<'a> = SmallVec<[(usize, &'a [u8]); 16]>;

impl<'a> Query<'a> {
    fn read(bytes: &'a [u8]) -> Option<Self> {
        let [_, _, 0..=1, _, 0, 1, 0, 0, 0, 0, 0, additionals, ref rest @ ..] = *bytes else { return None };
        let name = &rest[..=rest.iter().take(MAX_NAME).position(|byte| *byte == 0)?];
        let (mut suffixes, mut at) = (Suffixes::new(), 0);
        while at + 1 != name.len() {
            let length = usize::from(*name.get(at).filter(|length| **length <= MAX_LABEL)?);
            suffixes.push((HEADER_LEN + at, &name[at..]));
            at += 1 + length;
        }
        let [0, wanted @ (A | AAAA), 0, CLASS_IN, ref tail @ ..] = rest[name.len()..] else { return None };
        let edns_flags = match (additionals, tail) {
            (0, []) => None,
            (1, [0, 0, OPT, _, _, 0, 0, flags, _, 0, 0]) => Some(*flags),
            _ => return None,
        };
        Some(Self { head: &bytes[..bytes.len() - tail.len()], suffixes, qtype, edns_flags })
    }
}

/// All of a record but its name.
fn write_record(reply: &mut Vec<u8>, record_type: u8, write_data: impl FnOnce(&mut Vec<u8>)) {
    let [a, b, c, d] = TTL.to_be_bytes();
    reply.extend_from_slice(&[0, record_type, 0, CLASS_IN, a, b, c, d, 0, 0]);
    let start = reply.len();
    write_data(reply);
    let length = (reply.len() - start) as u16;
    reply[start - 2..start].copy_from_slice(&length.to_be_bytes());
}

/// Compresses as hickory does: by the longest ending that was written before, in the same case.
fn write_name<'a>(reply: &mut Vec<u8>, mut name: &'a [u8], written: &mut Suffixes<'a>) {
    while let [length @ 1..=u8::MAX, ..] = *name {
        if let Some((at, _)) = written.iter().find(|(_, suffix)| *suffix == name) {
            return reply.extend_from_slice(&pointer(*at));
        }
        written.push((reply.len(), name));
        let label;
        (label, name) = name.split_at(1 + usize::from(length));
        reply.extend_from_slice(label);
    }
    reply.push(0);
}

fn pointer(at: usize) -> [u8; 2] {
    (0xc000 | at as u16).to_be_bytes()
}

const BARE_SVC: &[u8] = b"\x03svc\0";
const HEADER_LEN: usize = 12;
const MAX_LABEL: u8 = 63;
const MAX_NAME: usize = 250;
/// hickory stops remembering names some way past this.
const MAX_SUFFIXES: usize = 32;
const FITS_ANY_CLIENT: usize = 512;

const A: u8 = 1;
const SOA: u8 = 6;
const AAAA: u8 = 28;
const OPT: u8 = 41;
const CLASS_IN: u8 = 1;

const RESPONSE: u8 = 0x80;
const AUTHORITATIVE: u8 = 0x04;
const RECURSION_AVAILABLE: u8 = 0x80;
const CHECKING_DISABLED: u8 = 0x10;
const DNSSEC_OK: u8 = 0x80;

#[cfg(test)]
mod tests;
