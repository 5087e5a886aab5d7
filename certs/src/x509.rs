//! Parsing PEM files and X.509 certificates. Nothing here verifies a chain.
//!
//! A function that takes a `name` starts its error with it, as in "ca.crt is not valid PEM".

use std::fmt;
use std::time::{Duration, SystemTime};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;
use x509_parser::prelude::{FromDer, X509Certificate};

/// The validity period of a certificate. Both bounds are inclusive.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Validity {
    pub not_before: SystemTime,
    pub not_after: SystemTime,
}

impl Validity {
    /// Reads the validity period of a DER certificate. An error starts with `name`, which says what was read.
    pub fn parse(name: &str, certificate: &CertificateDer<'_>) -> Result<Self, String> {
        parse(name, certificate).map(|parsed| Self::of(&parsed))
    }

    /// The validity period of a parsed certificate.
    pub fn of(certificate: &X509Certificate<'_>) -> Self {
        let validity = certificate.validity();
        Self {
            not_before: validity.not_before.to_datetime().into(),
            not_after: validity.not_after.to_datetime().into(),
        }
    }

    /// Whether the certificate is due for renewal: half of its lifetime has passed, or the clock has been set back to
    /// before its start.
    pub fn is_due(&self, now: SystemTime) -> bool {
        let issued = self.not_before + CLOCK_SKEW;
        let lifetime = self.not_after.duration_since(issued).unwrap_or_default();
        now < self.not_before || now >= issued + lifetime / 2
    }

    /// Fails unless `now` is within the period.
    ///
    /// The error starts with `name`. It gives both bounds and this host's time, because a wrong clock is as likely a
    /// cause as an expired certificate.
    pub fn ensure_current(&self, name: impl fmt::Display, now: SystemTime) -> Result<(), String> {
        if (self.not_before..=self.not_after).contains(&now) {
            return Ok(());
        }
        Err(format!("{name} is valid {self}, and this host's clock says {}", rfc3339(now)))
    }

    /// The period for a certificate that is issued `now`. It is backdated, so that a peer with a slow clock accepts it.
    pub(crate) fn starting(now: SystemTime, lifetime: Duration) -> Self {
        Self { not_before: now - CLOCK_SKEW, not_after: now + lifetime }
    }
}

impl fmt::Display for Validity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "from {} to {}", rfc3339(self.not_before), rfc3339(self.not_after))
    }
}

/// Formats a time as RFC 3339 in UTC, to the second.
pub fn rfc3339(time: SystemTime) -> String {
    OffsetDateTime::from(time).truncate_to_second().format(&Rfc3339).unwrap_or_default()
}

/// Decodes every certificate in a PEM file. A file with none is an error, so the result is never empty.
pub(crate) fn certificates(name: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    let certificates: Vec<_> = CertificateDer::pem_slice_iter(strip_bom(pem))
        .collect::<Result<_, _>>()
        .map_err(|_| format!("{name} is not valid PEM"))?;
    if certificates.is_empty() {
        return Err(format!("{name} holds no PEM certificate"));
    }
    Ok(certificates)
}

/// Decodes the first private key in a PEM file. The decoder's error is discarded, because it can quote the key.
pub(crate) fn private_key(pem: &[u8]) -> Option<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(strip_bom(pem)).ok()
}

/// Encodes a certificate as PEM, with Unix line endings.
pub(crate) fn to_pem(der: &CertificateDer<'_>) -> String {
    let unix_lines = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_config(&pem::Pem::new("CERTIFICATE", der.to_vec()), unix_lines)
}

/// Parses a DER certificate, without verifying anything in it.
pub(crate) fn parse<'a>(name: &str, der: &'a CertificateDer<'_>) -> Result<X509Certificate<'a>, String> {
    match X509Certificate::from_der(der) {
        Ok((_rest, certificate)) => Ok(certificate),
        Err(error) => Err(format!("{name} is not a certificate ({error})")),
    }
}

fn strip_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

/// How far a new certificate is backdated.
const CLOCK_SKEW: Duration = Duration::from_secs(300);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn renewal_is_due_at_half_life_and_after_a_jump_either_way() {
        let at = |hours: u64| SystemTime::UNIX_EPOCH + Duration::from_hours(hours);
        let validity = Validity::starting(at(100), Duration::from_hours(24));
        assert_eq!([99, 100, 111, 112, 148].map(|hours| validity.is_due(at(hours))), [true, false, false, true, true]);
        assert_eq!(validity.ensure_current("it", at(100) - Duration::from_secs(120)), Ok(()));
        assert_eq!(
            validity.ensure_current("it", at(148)).unwrap_err(),
            "it is valid from 1970-01-05T03:55:00Z to 1970-01-06T04:00:00Z, \
             and this host's clock says 1970-01-07T04:00:00Z"
        );
    }
}
