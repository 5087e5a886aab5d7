//! The question that is put to an upstream resolver.

use hickory_proto::op::{Message, Query};
use hickory_proto::rr::{Name, RecordType};
use smallvec::SmallVec;

/// Every part of a query that an upstream's answer depends on. It is the key of the cache and of the exchanges in
/// flight.
#[derive(Clone, Eq, Hash, PartialEq)]
pub(crate) struct Question {
    /// The QNAME, in lower case.
    pub(crate) name: Name,
    pub(crate) record_type: RecordType,
    /// The DO bit, which asks for DNSSEC records.
    pub(crate) dnssec_ok: bool,
    /// The CD bit, which asks the upstream not to validate.
    pub(crate) checking_disabled: bool,
}

impl Question {
    /// Builds the question for `query`. The DO and CD bits are read from `response`, the reply under construction,
    /// which echoes those of the client.
    pub(crate) fn new(query: Query, response: &Message) -> Self {
        Self {
            name: query.name.to_lowercase(),
            record_type: query.query_type,
            dnssec_ok: response.edns.as_ref().is_some_and(|edns| edns.flags().dnssec_ok),
            checking_disabled: response.metadata.checking_disabled,
        }
    }

    pub(crate) fn cache_key(&self) -> CacheKey {
        cache_key(&wire_name(&self.name), self.record_type.into(), self.dnssec_ok, self.checking_disabled)
    }
}

/// A [`Question`] as bytes, which can be made from those of a query without parsing its name.
pub(crate) type CacheKey = SmallVec<[u8; 96]>;

/// Builds the key for a `name` in wire format.
pub(crate) fn cache_key(name: &[u8], record_type: u16, dnssec_ok: bool, checking_disabled: bool) -> CacheKey {
    let mut key = CacheKey::from_slice(name);
    // No label is so long that its length is an upper-case letter.
    key.make_ascii_lowercase();
    key.extend_from_slice(&record_type.to_be_bytes());
    key.extend_from_slice(&[dnssec_ok.into(), checking_disabled.into()]);
    key
}

/// Encodes `name` in wire format, in lower case.
pub(crate) fn wire_name(name: &Name) -> Vec<u8> {
    let labels = name.iter().flat_map(|label| [label.len() as u8].into_iter().chain(label.to_ascii_lowercase()));
    labels.chain([0]).collect()
}
