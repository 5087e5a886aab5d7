//! Judging a served chain as Go does, which accepts some that rustls refuses, such as a self-signed CA as the leaf.

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use hookway_certs::{Validity, rfc3339};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate, X509Error};
use x509_parser::public_key::PublicKey;

use crate::finding::{Code, some_of};

pub(crate) type Chain = Vec<CertificateDer<'static>>;

pub(crate) struct VerifyOptions<'a> {
    pub(crate) name: &'a str,
    pub(crate) roots: &'a [CertificateDer<'static>],
    pub(crate) now: SystemTime,
    /// Something renews it, so a short life is as it should be.
    pub(crate) is_renewed: bool,
}

/// The certificates in a bundle. Go passes over anything else.
pub(crate) fn roots(pem: &[u8]) -> Chain {
    CertificateDer::pem_slice_iter(pem).flatten().filter(|der| parse(der).is_some()).collect()
}

/// Everything that is wrong with `chain`. The API server names only the first, which makes for a long day.
pub(crate) fn faults(chain: &[CertificateDer<'_>], expected: &VerifyOptions<'_>) -> Vec<(Code, String)> {
    let Some(leaf) = chain.first().and_then(parse) else {
        return vec![(Code::TlsHandshake, "its certificate cannot be read".into())];
    };
    let intermediates = Vec::from_iter(chain.iter().skip(1).take(MAX_CHAIN).filter_map(parse));
    let mut roots = Vec::from_iter(expected.roots.iter().filter_map(parse));
    // A bundle can hold a CA's old certificate beside its renewed one.
    roots.sort_by_key(|root| Validity::of(root).check(expected.now).is_err());

    let mut faults = Vec::from_iter(
        wrong_time("its certificate", &leaf, expected).into_iter().chain(wrong_name(&leaf, expected.name)),
    );
    if leaf.extended_key_usage().ok().flatten().is_some_and(|usage| !usage.value.server_auth && !usage.value.any) {
        faults.push((Code::TlsHandshake, "its certificate is not for servers: it lacks the usage serverAuth".into()));
    }
    match issuers(&leaf, &intermediates, &roots) {
        Some(issuers) => {
            let named = |ca: &X509Certificate<'_>| format!("its CA {:?}", ca.subject().to_string());
            faults.extend(issuers.iter().filter_map(|ca| wrong_time(&named(ca), ca, expected)));
            // The root's own signature is never read.
            let signed = [&leaf].into_iter().chain(issuers.iter().copied()).take(issuers.len());
            faults.extend(signed.filter(|one| WEAK_SIGNATURES.contains(&&*one.signature_algorithm.algorithm.to_id_string())).map(|one| {
                let subject = one.subject().to_string();
                (Code::TlsHandshake, format!("{subject:?} is signed with SHA-1 or MD5, which the API server refuses; issue it again with SHA-256"))
            }));
        }
        None => {
            let issuer = intermediates.last().unwrap_or(&leaf).issuer();
            let held = if roots.iter().any(|root| root.subject() == issuer) {
                "a CA of that name with another key".into()
            } else {
                some_of(roots.iter().map(|root| format!("{:?}", root.subject().to_string())), ", ")
            };
            faults.push((
                Code::TlsUnknownCa,
                format!("its certificate is from {:?}, and the caBundle holds {held}", issuer.to_string()),
            ));
        }
    }
    faults
}

fn parse<'a>(der: &'a CertificateDer<'_>) -> Option<X509Certificate<'a>> {
    X509Certificate::from_der(der).ok().map(|(_, parsed)| parsed)
}

/// The CAs from `leaf` up to a root, if there is such a path.
fn issuers<'a, 'b>(
    leaf: &'a X509Certificate<'b>,
    intermediates: &'a [X509Certificate<'b>],
    roots: &'a [X509Certificate<'b>],
) -> Option<Vec<&'a X509Certificate<'b>>> {
    if roots.iter().any(|root| root.as_raw() == leaf.as_raw()) {
        return Some(Vec::new());
    }
    let mut path = Vec::new();
    for _ in 0..=intermediates.len() {
        let child = path.last().copied().unwrap_or(leaf);
        let signed_it = |ca: &&X509Certificate<'_>| {
            // What cannot be checked here is not held against it.
            let is_small = matches!(ca.public_key().parsed(), Ok(PublicKey::RSA(key)) if (1024..2048).contains(&bits(key.modulus)));
            let verified = is_small
                || matches!(
                    child.verify_signature(Some(ca.public_key())),
                    Ok(()) | Err(X509Error::SignatureUnsupportedAlgorithm)
                );
            ca.subject() == child.issuer() && (ca.is_ca() || ca.version().0 < 2) && verified
        };
        if let Some(root) = roots.iter().find(signed_it) {
            path.push(root);
            return Some(path);
        }
        path.push(intermediates.iter().find(signed_it)?);
    }
    None
}

fn bits(number: &[u8]) -> usize {
    number.iter().skip_while(|byte| **byte == 0).count() * 8
}

fn wrong_time(what: &str, certificate: &X509Certificate<'_>, expected: &VerifyOptions<'_>) -> Option<(Code, String)> {
    let validity = Validity::of(certificate);
    if let Err(problem) = validity.check(expected.now) {
        let code = if expected.now < validity.not_before { Code::TlsNotYetValid } else { Code::TlsExpired };
        return Some((code, format!("{what} {problem}")));
    }
    let left = validity.not_after.duration_since(expected.now).ok()?;
    let life = validity.not_after.duration_since(validity.not_before).ok()?;
    let is_expiring = if life <= DAY * 8 {
        // Only a renewer issues these, and some wait until the last day of seven.
        left < life / 8
    } else {
        // Renewers act by two thirds of a certificate's life.
        (left < DAY * 30 && left < life / 4) || (left < DAY * 7 && !expected.is_renewed)
    };
    is_expiring.then(|| {
        (
            Code::TlsExpiring,
            format!("{what} expires at {}, in {} hours", rfc3339(validity.not_after), left.as_secs() / 3600),
        )
    })
}

fn wrong_name(leaf: &X509Certificate<'_>, wanted: &str) -> Option<(Code, String)> {
    let alternatives = leaf.subject_alternative_name().ok().flatten();
    let names =
        Vec::from_iter(alternatives.iter().flat_map(|found| &found.value.general_names).filter_map(
            |name| match name {
                // An address counts only in a field of its own type.
                GeneralName::DNSName(name) if name.parse::<IpAddr>().is_ok() => Some(format!("DNS:{name}")),
                GeneralName::DNSName(name) => Some(name.to_lowercase()),
                GeneralName::IPAddress(bytes) => {
                    let address = <[u8; 4]>::try_from(*bytes)
                        .map(IpAddr::from)
                        .or(<[u8; 16]>::try_from(*bytes).map(IpAddr::from));
                    Some(address.ok()?.to_string())
                }
                _ => None,
            },
        ));
    let wanted = wanted.parse::<IpAddr>().map_or(wanted.trim_end_matches('.').to_lowercase(), |ip| ip.to_string());
    let wildcard = wanted.split_once('.').map(|(_, parent)| format!("*.{parent}"));
    if names.iter().any(|name| *name == wanted || Some(name) == wildcard.as_ref()) {
        return None;
    }
    let evidence = if names.is_empty() {
        format!(
            "its certificate has only a common name ({}), which the API server ignores; it needs the subjectAltName {wanted}",
            leaf.subject()
        )
    } else {
        format!("its certificate is for {}, not for {wanted}", some_of(names, ", "))
    };
    Some((Code::TlsWrongName, evidence))
}

const DAY: Duration = Duration::from_hours(24);
/// MD5 with RSA, and SHA-1 with RSA and with ECDSA.
const WEAK_SIGNATURES: [&str; 3] = ["1.2.840.113549.1.1.4", "1.2.840.113549.1.1.5", "1.2.840.10045.4.1"];
const MAX_CHAIN: usize = 10;

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

    use super::*;

    const NAME: &str = "hook.demo.svc";

    fn params(name: &str, days: [i64; 2], is_ca: bool) -> CertificateParams {
        let mut params = CertificateParams::new([name.to_owned()]).unwrap();
        params.distinguished_name.push(DnType::CommonName, name);
        let day = |offset: i64| SystemTime::UNIX_EPOCH + DAY * u32::try_from(10_000 + offset).unwrap();
        (params.not_before, params.not_after) = (day(days[0]).into(), day(days[1]).into());
        params.is_ca = if is_ca { IsCa::Ca(BasicConstraints::Unconstrained) } else { IsCa::NoCa };
        params
    }

    fn ca(days: [i64; 2]) -> CertifiedIssuer<'static, KeyPair> {
        CertifiedIssuer::self_signed(params("ca", days, true), KeyPair::generate().unwrap()).unwrap()
    }

    fn leaf(name: &str, days: [i64; 2], ca: &CertifiedIssuer<'_, KeyPair>) -> CertificateDer<'static> {
        params(name, days, false).signed_by(&KeyPair::generate().unwrap(), ca).unwrap().into()
    }

    fn codes(chain: &[CertificateDer<'static>], root: &CertificateDer<'static>, is_renewed: bool) -> Vec<Code> {
        let expected = VerifyOptions {
            name: NAME,
            roots: std::slice::from_ref(root),
            now: SystemTime::UNIX_EPOCH + DAY * 10_000,
            is_renewed,
        };
        faults(chain, &expected).into_iter().map(|(code, _)| code).collect()
    }

    #[test]
    fn what_go_accepts_has_no_fault() {
        let root = ca([-1, 900]);
        let self_signed = params(NAME, [-1, 900], true).self_signed(&KeyPair::generate().unwrap()).unwrap();
        assert_eq!(codes(&[self_signed.der().clone()], self_signed.der(), false), []);
        assert_eq!(codes(&[leaf("*.demo.svc", [-1, 90], &root)], root.der(), false), []);

        let middle =
            CertifiedIssuer::signed_by(params("middle", [-1, 900], true), KeyPair::generate().unwrap(), &root).unwrap();
        let served = leaf(NAME, [-1, 90], &middle);
        assert_eq!(codes(&[served.clone(), middle.der().clone()], root.der(), false), []);
        assert_eq!(codes(&[served], root.der(), false), [Code::TlsUnknownCa]);
    }

    #[test]
    fn every_fault_is_named_at_once() {
        let served = leaf("*.svc", [-9, -1], &ca([-9, 900]));
        assert_eq!(
            codes(&[served], ca([-9, 900]).der(), false),
            [Code::TlsExpired, Code::TlsWrongName, Code::TlsUnknownCa]
        );
        let old = ca([-900, -1]);
        assert_eq!(codes(&[leaf(NAME, [-1, 90], &old)], old.der(), false), [Code::TlsExpired]);
    }

    #[test]
    fn a_short_life_is_no_alarm_while_something_renews_it() {
        let root = ca([-900, 900]);
        for (days, is_renewed, warns) in [
            ([-1, 6], false, false),
            ([-6, 1], false, false),
            ([-7, 0], true, true),
            ([-8, 6], true, false),
            ([-8, 6], false, true),
            ([-340, 25], true, true),
            ([-60, 29], false, false),
        ] {
            let expected = Vec::from_iter(warns.then_some(Code::TlsExpiring));
            assert_eq!(codes(&[leaf(NAME, days, &root)], root.der(), is_renewed), expected, "{days:?}");
        }
    }
}
