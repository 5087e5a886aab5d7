//! The question that is put to an upstream resolver.

use hickory_proto::op::{Message, Query};
use hickory_proto::rr::{Name, RecordType};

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
}
