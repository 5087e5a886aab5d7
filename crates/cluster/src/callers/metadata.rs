//! The few fields of an object's metadata that Hookway needs in order to patch the object or to report on it.

use std::fmt;

use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::lenient::lenient;
use crate::suspension::SUSPENSION_ANNOTATION;
use crate::well_known::{
    CERT_MANAGER_INJECT_PREFIX, INSTALLED_BY_ANNOTATION, RELAY_ANNOTATION, RELAY_RECORD_ANNOTATION,
};

lenient! {
    /// A small part of `ObjectMeta`. It leaves out the managed fields and most annotations, which can be large.
    #[derive(Clone, Debug, PartialEq)]
    pub struct ObjectMetadata {
        pub name: String,
        pub namespace: Option<String>,
        pub uid: String,
        pub resource_version: String,
        /// `None` if the object has no annotations at all. A JSON patch must then add the whole map.
        pub annotations: Option<KnownAnnotations>,
    }
}

/// What Hookway reads from the annotations of a Service, or of an object that calls one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KnownAnnotations {
    /// The value of [`RELAY_ANNOTATION`].
    pub relay: Option<String>,
    /// The value of [`RELAY_RECORD_ANNOTATION`].
    pub relay_record: Option<String>,
    /// The value of [`SUSPENSION_ANNOTATION`].
    pub suspension_record: Option<String>,
    /// Whether cert-manager or Hookway has marked the object as one whose certificates it renews.
    pub has_certificate_renewer: bool,
}

impl<'de> Deserialize<'de> for KnownAnnotations {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(AnnotationsVisitor)
    }
}

/// Reads the annotations by hand, because cert-manager's keys are known only by their prefix.
struct AnnotationsVisitor;

impl<'de> Visitor<'de> for AnnotationsVisitor {
    type Value = KnownAnnotations;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a mapping")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut known = KnownAnnotations::default();
        while let Some(key) = map.next_key::<String>()? {
            match key.as_str() {
                RELAY_ANNOTATION => known.relay = map.next_value()?,
                RELAY_RECORD_ANNOTATION => known.relay_record = map.next_value()?,
                SUSPENSION_ANNOTATION => known.suspension_record = map.next_value()?,
                other => {
                    known.has_certificate_renewer |=
                        other == INSTALLED_BY_ANNOTATION || other.starts_with(CERT_MANAGER_INJECT_PREFIX);
                    map.next_value::<IgnoredAny>()?;
                }
            }
        }
        Ok(known)
    }
}
