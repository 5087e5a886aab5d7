//! What the API server calls: admission webhooks, conversion webhooks and aggregated APIs.
//!
//! Four kinds of object ([`Kind::CALLERS`](crate::Kind::CALLERS)) configure such calls, each in a shape of its own.
//! [`CallerObject`] reads any of them, and presents every call as a [`CallSite`]. The snapshot, the relay's controller
//! and the doctor all read them through this module, so they agree on where a call goes.

mod call_site;
mod dialling;
mod fields;
mod metadata;
mod verification;

use std::collections::BTreeMap;

use serde::Deserialize;

pub use self::call_site::{CallDestination, CallKind, CallSite, CustomResource, CustomResourceVersion};
pub use self::dialling::{ApiServerDialling, Egress};
pub(crate) use self::fields::DestinationFields;
use self::fields::{CallerFields, admission_site};
pub use self::metadata::{KnownAnnotations, ObjectMetadata};
pub use self::verification::VerifiedCall;
use crate::model::Key;

/// A webhook configuration, a CustomResourceDefinition or an APIService, read only as far as Hookway uses it.
///
/// It does not know which of these it is, because the items of a list do not carry their kind.
#[derive(Clone, Deserialize)]
#[serde(from = "CallerFields")]
pub struct CallerObject {
    pub metadata: ObjectMetadata,
    /// The calls that the object configures, in the object's own order. Most CRDs and APIServices have none.
    pub call_sites: Vec<CallSite>,
    /// The resource that the object defines, if the object is a CRD.
    pub custom_resource: Option<CustomResource>,
}

impl CallerObject {
    /// The ports that the relay has changed in this object: the original port, by [`relay_record_key`].
    ///
    /// It is empty if the annotation that holds the record is missing or malformed.
    pub fn relay_record(&self) -> BTreeMap<String, u16> {
        let json = self.metadata.annotations.as_ref().and_then(|annotations| annotations.relay_record.as_deref());
        json.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
    }
}

impl From<CallerFields> for CallerObject {
    fn from(fields: CallerFields) -> Self {
        let CallerFields { metadata, webhooks, spec, status } = fields;
        let webhooks = webhooks.into_iter().enumerate();
        let mut call_sites: Vec<_> = webhooks.filter_map(|(index, webhook)| admission_site(index, webhook)).collect();
        call_sites.extend(spec.conversion_site());
        call_sites.extend(spec.aggregation_site(&status));
        Self { metadata, call_sites, custom_resource: spec.custom_resource() }
    }
}

/// The key under which [`CallerObject::relay_record`] holds the original of a call to this `port` of `service`.
pub fn relay_record_key(service: &Key, port: u16) -> String {
    format!("{service}:{port}")
}

#[cfg(test)]
mod tests;
