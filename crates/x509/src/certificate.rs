//! One certificate as Go reads it.
//!
//! x509-parser accepts more than Go does, and skips what it cannot read. Parsing here fails instead, so that no
//! restriction in a certificate is ever overlooked.

use std::collections::HashSet;
use std::net::IpAddr;

use x509_parser::asn1_rs::{Any, Tag};
use x509_parser::oid_registry as oids;
use x509_parser::prelude::{
    AttributeTypeAndValue, BasicConstraints, ExtendedKeyUsage, FromDer, GeneralName, KeyUsage, ParsedExtension,
    X509Certificate, X509Extension, X509Name, X509Version,
};

use crate::error::{InChain, VerifyError};
use crate::name_constraints;

/// The text of one attribute of a name, such as a common name, or `None` if Go cannot read it.
pub fn attribute_text(attribute: &AttributeTypeAndValue<'_>) -> Option<String> {
    let bytes = attribute.attr_value().data;
    let latin1 = || bytes.iter().copied().map(char::from).collect::<String>();
    let latin1_if = |is_allowed: fn(&u8) -> bool| bytes.iter().all(is_allowed).then(latin1);
    match attribute.attr_value().tag() {
        Tag::Utf8String => String::from_utf8(bytes.to_vec()).ok(),
        Tag::PrintableString => latin1_if(|byte| byte.is_ascii_alphanumeric() || b" '()+,-./:=?*&".contains(byte)),
        Tag::Ia5String => latin1_if(u8::is_ascii),
        Tag::NumericString => latin1_if(|byte| byte.is_ascii_digit() || *byte == b' '),
        Tag::T61String => Some(latin1()),
        Tag::BmpString => {
            let (units, []) = bytes.strip_suffix(&[0, 0]).unwrap_or(bytes).as_chunks() else { return None };
            units.iter().map(|unit| char::from_u32(u16::from_be_bytes(*unit).into())).collect()
        }
        _ => None,
    }
}

/// A well-formed certificate, and its place in a chain. Nothing in it has been verified.
pub(crate) struct Certificate<'a> {
    pub(crate) x509: X509Certificate<'a>,
    pub(crate) place: Place,
}

/// Where a certificate was found.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Place {
    Leaf,
    Intermediate,
    Root,
}

impl<'a> Certificate<'a> {
    pub(crate) fn parse(der: &'a [u8], place: Place) -> Result<Self, VerifyError> {
        let Ok(([], x509)) = X509Certificate::from_der(der) else {
            let certificate = if place == Place::Leaf { InChain::Leaf } else { InChain::Ca(String::new()) };
            return Err(VerifyError::Malformed { certificate, problem: "it is not X.509 in DER".into() });
        };
        let certificate = Self { x509, place };
        match certificate.check_format() {
            Ok(()) => Ok(certificate),
            Err(problem) => Err(VerifyError::Malformed { certificate: certificate.in_chain(), problem }),
        }
    }

    /// How errors refer to this certificate.
    pub(crate) fn in_chain(&self) -> InChain {
        match self.place {
            Place::Leaf => InChain::Leaf,
            Place::Intermediate | Place::Root => InChain::Ca(format!("{:.200}", self.x509.subject().to_string())),
        }
    }

    /// Whether this certificate's subject is the issuer of `child`. Names are compared byte for byte.
    pub(crate) fn is_named_as_issuer_of(&self, child: &Self) -> bool {
        self.x509.subject().as_raw() == child.x509.issuer().as_raw()
    }

    /// Whether the two have the same subject, key and alternative names, as cross-signed copies of one CA do.
    pub(crate) fn is_same_entity(&self, other: &Self) -> bool {
        self.x509.subject().as_raw() == other.x509.subject().as_raw()
            && self.x509.public_key().raw == other.x509.public_key().raw
            && self.alternative_names() == other.alternative_names()
    }

    /// Whether this is a certificate of X.509 version 3. Earlier versions have no extensions.
    pub(crate) fn is_v3(&self) -> bool {
        self.x509.version() == X509Version::V3
    }

    /// Finds an extension: the first one for which `pick` returns something.
    pub(crate) fn extension<'s, T>(&'s self, pick: impl Fn(&'s ParsedExtension<'a>) -> Option<T>) -> Option<T> {
        self.extensions().iter().map(X509Extension::parsed_extension).find_map(pick)
    }

    pub(crate) fn basic_constraints(&self) -> Option<&BasicConstraints> {
        self.extension(|extension| match extension {
            ParsedExtension::BasicConstraints(constraints) => Some(constraints),
            _ => None,
        })
    }

    /// The key usage, unless it is absent or empty, either of which allows everything.
    pub(crate) fn key_usage(&self) -> Option<&KeyUsage> {
        self.extension(|extension| match extension {
            ParsedExtension::KeyUsage(usage) if usage.flags != 0 => Some(usage),
            _ => None,
        })
    }

    pub(crate) fn extended_key_usage(&self) -> Option<&ExtendedKeyUsage<'a>> {
        self.extension(|extension| match extension {
            ParsedExtension::ExtendedKeyUsage(usage) => Some(usage),
            _ => None,
        })
    }

    pub(crate) fn alternative_names(&self) -> &[GeneralName<'a>] {
        let names = self.extension(|extension| match extension {
            ParsedExtension::SubjectAlternativeName(names) => Some(names.general_names.as_slice()),
            _ => None,
        });
        names.unwrap_or_default()
    }

    /// Fails if an extension is marked critical, and has a meaning that is not enforced here.
    pub(crate) fn check_critical_extensions(&self) -> Result<(), VerifyError> {
        match self.extensions().iter().find(|extension| extension.critical && !is_supported(extension)) {
            Some(extension) => {
                Err(VerifyError::UnsupportedExtension { certificate: self.in_chain(), oid: oid_name(&extension.oid) })
            }
            None => Ok(()),
        }
    }

    fn extensions(&self) -> &[X509Extension<'a>] {
        if self.is_v3() { self.x509.extensions() } else { &[] }
    }

    fn check_format(&self) -> Result<(), String> {
        if self.x509.version().0 > X509Version::V3.0 {
            return Err("its version is unknown".into());
        }
        if self.x509.raw_serial().first().is_none_or(|byte| *byte >= 0x80) {
            return Err("its serial number is negative".into());
        }
        if self.x509.signature_algorithm != self.x509.signature {
            return Err("it names two different signature algorithms".into());
        }
        if self.x509.signature_value.unused_bits != 0 || self.x509.public_key().subject_public_key.unused_bits != 0 {
            return Err("its signature or its key is not a whole number of bytes".into());
        }
        check_name("subject", self.x509.subject())?;
        check_name("issuer", self.x509.issuer())?;
        let mut seen = HashSet::new();
        for extension in self.extensions() {
            if !seen.insert(&extension.oid) {
                return Err(format!("it has the extension {} twice", oid_name(&extension.oid)));
            }
            if !is_well_formed(extension) {
                return Err(format!("its extension {} is not valid", oid_name(&extension.oid)));
            }
        }
        Ok(())
    }
}

/// The address in an alternative name, if it has the length of one.
pub(crate) fn ip_address(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes).map(IpAddr::from).or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

/// The text of a name of one of the four kinds that Go knows: a DNS name, an IP address, an email address or a URI.
pub(crate) fn name_text(name: &GeneralName<'_>) -> Option<String> {
    match name {
        GeneralName::DNSName(text) | GeneralName::RFC822Name(text) | GeneralName::URI(text) => {
            Some(format!("{text:.253}"))
        }
        GeneralName::IPAddress(bytes) => ip_address(bytes).map(|address| address.to_string()),
        _ => None,
    }
}

/// The content of each element of a DER sequence, without its tag and length.
pub(crate) fn sequence_contents(der: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut rest = Any::from_der(der).map(|(_, sequence)| sequence.data).unwrap_or_default();
    std::iter::from_fn(move || {
        let (after, element) = Any::from_der(rest).ok()?;
        rest = after;
        Some(element.data)
    })
}

/// The short name of an object identifier, or its number if it has none.
pub(crate) fn oid_name(oid: &oids::Oid<'_>) -> String {
    match x509_parser::objects::oid2sn(oid, x509_parser::objects::oid_registry()) {
        Ok(name) => name.into(),
        Err(_) => format!("{:.100}", oid.to_id_string()),
    }
}

fn check_name(field: &str, name: &X509Name<'_>) -> Result<(), String> {
    match name.iter_attributes().find(|attribute| attribute_text(attribute).is_none()) {
        Some(attribute) => {
            Err(format!("its {field} has a string that Kubernetes cannot read, of {}", attribute.attr_value().tag()))
        }
        None => Ok(()),
    }
}

fn is_well_formed(extension: &X509Extension<'_>) -> bool {
    let is_valid_name = |name: &GeneralName<'_>| match name {
        GeneralName::DNSName(text) | GeneralName::RFC822Name(text) | GeneralName::URI(text) => text.is_ascii(),
        GeneralName::IPAddress(bytes) => ip_address(bytes).is_some(),
        GeneralName::Invalid(..) => false,
        _ => true,
    };
    match extension.parsed_extension() {
        ParsedExtension::ParseError { .. } => !RESTRICTIONS.iter().chain(&ALSO_PARSED).any(|oid| *oid == extension.oid),
        ParsedExtension::SubjectAlternativeName(names) => names.general_names.iter().all(is_valid_name),
        ParsedExtension::NameConstraints(constraints) => {
            let lists = [&constraints.permitted_subtrees, &constraints.excluded_subtrees].into_iter().flatten();
            // x509-parser takes a list that it cannot read for one that is absent.
            lists.clone().count() == sequence_contents(extension.value).count().max(1)
                && lists.flatten().all(|subtree| name_constraints::is_valid_base(&subtree.base))
        }
        ParsedExtension::CertificatePolicies(policies) => {
            let mut seen = HashSet::new();
            policies.iter().all(|policy| seen.insert(&policy.policy_id))
        }
        ParsedExtension::PolicyMappings(list) => list.mappings.iter().all(|mapping| {
            mapping.issuer_domain_policy.as_bytes() != ANY_POLICY
                && mapping.subject_domain_policy.as_bytes() != ANY_POLICY
        }),
        ParsedExtension::AuthorityKeyIdentifier(_)
        | ParsedExtension::SubjectKeyIdentifier(_)
        | ParsedExtension::AuthorityInfoAccess(_) => !extension.critical,
        _ => true,
    }
}

fn is_supported(extension: &X509Extension<'_>) -> bool {
    let is_known_kind = |name: &GeneralName<'_>| matches!(name, GeneralName::IPAddress(_)) || name_text(name).is_some();
    match extension.parsed_extension() {
        ParsedExtension::SubjectAlternativeName(names) => names.general_names.iter().any(is_known_kind),
        ParsedExtension::NameConstraints(constraints) => {
            let lists = [&constraints.permitted_subtrees, &constraints.excluded_subtrees].into_iter().flatten();
            lists.flatten().all(|subtree| is_known_kind(&subtree.base))
        }
        ParsedExtension::CertificatePolicies(_) | ParsedExtension::CRLDistributionPoints(_) => true,
        _ => RESTRICTIONS.contains(&extension.oid),
    }
}

/// The object identifier 2.5.29.32.0.
const ANY_POLICY: &[u8] = &[0x55, 0x1d, 0x20, 0x00];

/// The extensions that limit nothing, but that Go parses, so that they must be well formed.
const ALSO_PARSED: [oids::Oid<'static>; 5] = [
    oids::OID_PKIX_AUTHORITY_INFO_ACCESS,
    oids::OID_X509_EXT_AUTHORITY_KEY_IDENTIFIER,
    oids::OID_X509_EXT_CERTIFICATE_POLICIES,
    oids::OID_X509_EXT_CRL_DISTRIBUTION_POINTS,
    oids::OID_X509_EXT_SUBJECT_KEY_IDENTIFIER,
];

/// The extensions that limit what a certificate is good for. Those about policies have an effect only together with
/// `requireExplicitPolicy`, which is refused.
const RESTRICTIONS: [oids::Oid<'static>; 8] = [
    oids::OID_X509_EXT_BASIC_CONSTRAINTS,
    oids::OID_X509_EXT_EXTENDED_KEY_USAGE,
    oids::OID_X509_EXT_INHIBIT_ANY_POLICY,
    oids::OID_X509_EXT_KEY_USAGE,
    oids::OID_X509_EXT_NAME_CONSTRAINTS,
    oids::OID_X509_EXT_POLICY_CONSTRAINTS,
    oids::OID_X509_EXT_POLICY_MAPPINGS,
    oids::OID_X509_EXT_SUBJECT_ALT_NAME,
];
