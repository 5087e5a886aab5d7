//! Reading what a certificate says. Checking chains is left to rustls.

use std::fmt;
use std::time::{Duration, SystemTime};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;
use x509_parser::prelude::{FromDer, X509Certificate};

/// When a certificate may be used.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Validity {
    pub not_before: SystemTime,
    pub not_after: SystemTime,
}

impl Validity {
    /// Starts a little before `now`, so that a peer whose clock is behind accepts it.
    pub(crate) fn starting(now: SystemTime, lifetime: Duration) -> Self {
        Self { not_before: now - CLOCK_SKEW, not_after: now + lifetime }
    }

    /// Reads the validity period of a DER certificate. An error starts with `name`, which says what was read.
    pub fn parse(name: &str, certificate: &CertificateDer<'_>) -> Result<Self, String> {
        parse(name, certificate).map(|parsed| Self::of(&parsed))
    }

    pub fn of(certificate: &X509Certificate<'_>) -> Self {
        let validity = certificate.validity();
        Self {
            not_before: validity.not_before.to_datetime().into(),
            not_after: validity.not_after.to_datetime().into(),
        }
    }

    /// Whether half of its life is over, or the clock has been set back to before it began.
    pub fn is_due(&self, now: SystemTime) -> bool {
        let issued = self.not_before + CLOCK_SKEW;
        now < self.not_before || now >= issued + self.not_after.duration_since(issued).unwrap_or_default() / 2
    }

    /// An error gives both bounds and the local time, since a wrong clock is as likely as an old certificate.
    pub fn ensure_current(&self, name: impl fmt::Display, now: SystemTime) -> Result<(), String> {
        if (self.not_before..=self.not_after).contains(&now) {
            return Ok(());
        }
        Err(format!("{name} is valid {self}, and this host's clock says {}", rfc3339(now)))
    }
}

impl fmt::Display for Validity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "from {} to {}", rfc3339(self.not_before), rfc3339(self.not_after))
    }
}

/// Every certificate in a file. There is at least one.
pub(crate) fn certificates(name: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    match CertificateDer::pem_slice_iter(without_mark(pem)).collect::<Result<Vec<_>, _>>() {
        Ok(none) if none.is_empty() => Err(format!("{name} holds no PEM certificate")),
        Ok(found) => Ok(found),
        Err(_) => Err(format!("{name} is not valid PEM")),
    }
}

/// The reader's own error is dropped, since it can quote the file.
pub(crate) fn private_key(pem: &[u8]) -> Option<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(without_mark(pem)).ok()
}

pub(crate) fn to_pem(der: &CertificateDer<'_>) -> String {
    let unix_lines = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_config(&pem::Pem::new("CERTIFICATE", der.to_vec()), unix_lines)
}

pub(crate) fn parse<'a>(name: &str, der: &'a CertificateDer<'_>) -> Result<X509Certificate<'a>, String> {
    X509Certificate::from_der(der)
        .map(|(_, parsed)| parsed)
        .map_err(|error| format!("{name} is not a certificate ({error})"))
}

/// The start of a SHA-256 digest: enough to tell certificates apart, and short enough to compare by eye.
pub fn fingerprint(bytes: &[u8]) -> String {
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes);
    digest.as_ref().iter().take(8).map(|byte| format!("{byte:02x}")).collect()
}

pub fn rfc3339(time: SystemTime) -> String {
    OffsetDateTime::from(time).truncate_to_second().format(&Rfc3339).unwrap_or_default()
}

fn without_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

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
