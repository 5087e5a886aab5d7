//! Verifying a server's certificate chain by Go's rules, which are those of the API server.
//!
//! rustls cannot do this, because it refuses some chains that Go accepts, such as a self-signed CA as the leaf.

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use hookway_certs::{Validity, rfc3339};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate, X509Error};
use x509_parser::public_key::PublicKey;

use crate::finding::Code;
use crate::problem::Problem;
use crate::text::short_list;

/// A list of certificates: either a chain with its leaf first, or a trust bundle.
pub(crate) type Certificates = Vec<CertificateDer<'static>>;

/// What a chain is verified against.
pub(crate) struct VerifyOptions<'a> {
    /// The DNS name or IP address for which the leaf must have a SAN.
    pub(crate) name: &'a str,
    pub(crate) roots: &'a [CertificateDer<'static>],
    pub(crate) now: SystemTime,
    /// Whether something is known to renew the certificate, so that a short remaining life is normal.
    pub(crate) is_auto_renewed: bool,
}

/// Reads the certificates of a PEM trust bundle. Anything else in the bundle is skipped, as Go skips it.
pub(crate) fn parse_bundle(pem: &[u8]) -> Certificates {
    CertificateDer::pem_slice_iter(pem).flatten().filter(|der| parse(der).is_some()).collect()
}

/// Returns every problem with `chain`. The API server names only the first, so an operator would find them one by one.
pub(crate) fn verify(chain: &[CertificateDer<'_>], options: &VerifyOptions<'_>) -> Vec<Problem> {
    let Some(leaf) = chain.first().and_then(parse) else {
        return vec![Problem::new(Code::TlsHandshake, "its certificate cannot be read".into())];
    };
    let intermediates: Vec<_> = chain.iter().skip(1).take(MAX_INTERMEDIATES).filter_map(parse).collect();
    let mut roots: Vec<_> = options.roots.iter().filter_map(parse).collect();
    // A bundle can hold a CA's expired certificate beside its renewed one, so the valid roots are tried first.
    roots.sort_by_key(|root| Validity::of(root).ensure_current("a root", options.now).is_err());

    let mut problems = Vec::new();
    problems.extend(check_validity("its certificate", &leaf, options));
    problems.extend(check_name(&leaf, options.name));
    problems.extend(check_usage(&leaf));
    let Some(issuers) = path_to_root(&leaf, &intermediates, &roots) else {
        problems.push(unknown_ca(intermediates.last().unwrap_or(&leaf), &roots));
        return problems;
    };
    for ca in &issuers {
        problems.extend(check_validity(&format!("its CA {:?}", ca.subject().to_string()), ca, options));
    }
    // Go never looks at the signature on the root itself.
    if let Some((_root, below_root)) = issuers.split_last() {
        problems.extend(check_signature_algorithm(&leaf));
        problems.extend(below_root.iter().filter_map(|ca| check_signature_algorithm(ca)));
    }
    problems
}

fn parse<'a>(der: &'a CertificateDer<'_>) -> Option<X509Certificate<'a>> {
    X509Certificate::from_der(der).ok().map(|(_, parsed)| parsed)
}

/// Finds the CAs from the issuer of `leaf` up to a root. The path is empty if the leaf is itself a root.
fn path_to_root<'a, 'b>(
    leaf: &'a X509Certificate<'b>,
    intermediates: &'a [X509Certificate<'b>],
    roots: &'a [X509Certificate<'b>],
) -> Option<Vec<&'a X509Certificate<'b>>> {
    if roots.iter().any(|root| root.as_raw() == leaf.as_raw()) {
        return Some(Vec::new());
    }
    let mut path = Vec::new();
    // The bound ends the search if the intermediates sign each other in a loop.
    for _ in 0..=intermediates.len() {
        let child = path.last().copied().unwrap_or(leaf);
        if let Some(root) = roots.iter().find(|root| is_issued_by(child, root)) {
            path.push(root);
            return Some(path);
        }
        path.push(intermediates.iter().find(|ca| is_issued_by(child, ca))?);
    }
    None
}

fn is_issued_by(child: &X509Certificate<'_>, ca: &X509Certificate<'_>) -> bool {
    // Certificates before X.509 version 3, which is encoded as 2, have no extension to say that they are CAs.
    let may_sign = ca.is_ca() || ca.version().0 < 2;
    if ca.subject() != child.issuer() || !may_sign {
        return false;
    }
    // A signature that cannot be verified here is taken to be good. That includes RSA keys under 2048 bits.
    let has_small_key =
        matches!(ca.public_key().parsed(), Ok(PublicKey::RSA(key)) if (1024..2048).contains(&bit_length(key.modulus)));
    has_small_key
        || matches!(
            child.verify_signature(Some(ca.public_key())),
            Ok(()) | Err(X509Error::SignatureUnsupportedAlgorithm)
        )
}

/// The length of a big-endian number, rounded up to whole bytes.
fn bit_length(number: &[u8]) -> usize {
    number.iter().skip_while(|byte| **byte == 0).count() * 8
}

/// Describes a chain that leads to no root. `last` is the last certificate that the server sent.
fn unknown_ca(last: &X509Certificate<'_>, roots: &[X509Certificate<'_>]) -> Problem {
    let trusted = if roots.iter().any(|root| root.subject() == last.issuer()) {
        "a CA of that name with another key".into()
    } else {
        short_list(roots.iter().map(|root| format!("{:?}", root.subject().to_string())), ", ")
    };
    let issuer = last.issuer().to_string();
    Problem::new(Code::TlsUnknownCa, format!("its certificate is from {issuer:?}, and the caBundle holds {trusted}"))
}

/// Checks that a certificate is valid now and not about to expire. `label` names it in the evidence.
fn check_validity(label: &str, certificate: &X509Certificate<'_>, options: &VerifyOptions<'_>) -> Option<Problem> {
    let validity = Validity::of(certificate);
    if let Err(evidence) = validity.ensure_current(label, options.now) {
        let code = if options.now < validity.not_before { Code::TlsNotYetValid } else { Code::TlsExpired };
        return Some(Problem::new(code, evidence));
    }
    let remaining = validity.not_after.duration_since(options.now).ok()?;
    let lifetime = validity.not_after.duration_since(validity.not_before).ok()?;
    let is_expiring = if lifetime <= DAY * 8 {
        // Only automation issues certificates this short-lived, and some renews them on the last day of seven.
        remaining < lifetime / 8
    } else {
        // Automation renews by two thirds of the lifetime, so a certificate in its last quarter is overdue.
        (remaining < DAY * 30 && remaining < lifetime / 4) || (remaining < DAY * 7 && !options.is_auto_renewed)
    };
    if !is_expiring {
        return None;
    }
    let hours = remaining.as_secs() / 3600;
    let evidence = format!("{label} expires at {}, in {hours} hours", rfc3339(validity.not_after));
    Some(Problem::new(Code::TlsExpiring, evidence))
}

fn check_name(leaf: &X509Certificate<'_>, wanted: &str) -> Option<Problem> {
    let extension = leaf.subject_alternative_name().ok().flatten();
    let sans: Vec<_> = extension.iter().flat_map(|found| &found.value.general_names).filter_map(san_text).collect();
    let wanted = match wanted.parse::<IpAddr>() {
        Ok(ip) => ip.to_string(),
        Err(_) => wanted.trim_end_matches('.').to_lowercase(),
    };
    let wildcard = wanted.split_once('.').map(|(_, parent)| format!("*.{parent}"));
    if sans.iter().any(|san| *san == wanted || Some(san) == wildcard.as_ref()) {
        return None;
    }
    let evidence = if sans.is_empty() {
        format!(
            "its certificate has only a common name ({}), which the API server ignores; \
             it needs the subjectAltName {wanted}",
            leaf.subject()
        )
    } else {
        format!("its certificate is for {}, not for {wanted}", short_list(sans, ", "))
    };
    Some(Problem::new(Code::TlsWrongName, evidence))
}

/// A DNS or IP SAN in the form in which it is compared and printed.
fn san_text(san: &GeneralName<'_>) -> Option<String> {
    match san {
        // An address counts only as an IP SAN. The prefix keeps it from matching, and shows the mistake.
        GeneralName::DNSName(name) if name.parse::<IpAddr>().is_ok() => Some(format!("DNS:{name}")),
        GeneralName::DNSName(name) => Some(name.to_lowercase()),
        GeneralName::IPAddress(bytes) => {
            let ipv4 = <[u8; 4]>::try_from(*bytes).map(IpAddr::from);
            let ipv6 = <[u8; 16]>::try_from(*bytes).map(IpAddr::from);
            Some(ipv4.or(ipv6).ok()?.to_string())
        }
        _ => None,
    }
}

fn check_usage(leaf: &X509Certificate<'_>) -> Option<Problem> {
    let usage = leaf.extended_key_usage().ok()??.value;
    if usage.server_auth || usage.any {
        return None;
    }
    Some(Problem::new(Code::TlsHandshake, "its certificate is not for servers: it lacks the usage serverAuth".into()))
}

fn check_signature_algorithm(certificate: &X509Certificate<'_>) -> Option<Problem> {
    if !WEAK_SIGNATURE_OIDS.contains(&certificate.signature_algorithm.algorithm.to_id_string().as_str()) {
        return None;
    }
    let subject = certificate.subject().to_string();
    let evidence =
        format!("{subject:?} is signed with SHA-1 or MD5, which the API server refuses; issue it again with SHA-256");
    Some(Problem::new(Code::TlsHandshake, evidence))
}

const DAY: Duration = Duration::from_hours(24);
/// MD5 with RSA, SHA-1 with RSA, and SHA-1 with ECDSA.
const WEAK_SIGNATURE_OIDS: [&str; 3] = ["1.2.840.113549.1.1.4", "1.2.840.113549.1.1.5", "1.2.840.10045.4.1"];
const MAX_INTERMEDIATES: usize = 10;

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

    use super::*;

    const NAME: &str = "hook.demo.svc";

    /// The time that is `offset` days after the moment at which the tests verify.
    fn day(offset: i64) -> SystemTime {
        SystemTime::UNIX_EPOCH + DAY * u32::try_from(10_000 + offset).unwrap()
    }

    fn leaf_params(name: &str, [first_day, last_day]: [i64; 2]) -> CertificateParams {
        let mut params = CertificateParams::new([name.to_owned()]).unwrap();
        params.distinguished_name.push(DnType::CommonName, name);
        params.not_before = day(first_day).into();
        params.not_after = day(last_day).into();
        params
    }

    fn ca_params(name: &str, days: [i64; 2]) -> CertificateParams {
        let mut params = leaf_params(name, days);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params
    }

    fn key() -> KeyPair {
        KeyPair::generate().unwrap()
    }

    fn ca(days: [i64; 2]) -> CertifiedIssuer<'static, KeyPair> {
        CertifiedIssuer::self_signed(ca_params("ca", days), key()).unwrap()
    }

    fn leaf(name: &str, days: [i64; 2], ca: &CertifiedIssuer<'_, KeyPair>) -> CertificateDer<'static> {
        leaf_params(name, days).signed_by(&key(), ca).unwrap().into()
    }

    fn options<'a>(root: &'a CertificateDer<'static>) -> VerifyOptions<'a> {
        VerifyOptions { name: NAME, roots: std::slice::from_ref(root), now: day(0), is_auto_renewed: false }
    }

    fn codes(chain: &[CertificateDer<'static>], options: &VerifyOptions<'_>) -> Vec<Code> {
        verify(chain, options).into_iter().map(|problem| problem.code).collect()
    }

    #[test]
    fn what_go_accepts_has_no_problem() {
        let root = ca([-1, 900]);
        let self_signed = ca_params(NAME, [-1, 900]).self_signed(&key()).unwrap();
        assert_eq!(codes(&[self_signed.der().clone()], &options(self_signed.der())), []);
        assert_eq!(codes(&[leaf("*.demo.svc", [-1, 90], &root)], &options(root.der())), []);

        let intermediate = CertifiedIssuer::signed_by(ca_params("middle", [-1, 900]), key(), &root).unwrap();
        let served = leaf(NAME, [-1, 90], &intermediate);
        assert_eq!(codes(&[served.clone(), intermediate.der().clone()], &options(root.der())), []);
        assert_eq!(codes(&[served], &options(root.der())), [Code::TlsUnknownCa]);
    }

    #[test]
    fn every_problem_is_named_at_once() {
        let served = leaf("*.svc", [-9, -1], &ca([-9, 900]));
        assert_eq!(
            codes(&[served], &options(ca([-9, 900]).der())),
            [Code::TlsExpired, Code::TlsWrongName, Code::TlsUnknownCa]
        );
        let expired_ca = ca([-900, -1]);
        assert_eq!(codes(&[leaf(NAME, [-1, 90], &expired_ca)], &options(expired_ca.der())), [Code::TlsExpired]);
    }

    #[test]
    fn a_short_remaining_life_is_no_warning_while_something_renews_the_certificate() {
        let root = ca([-900, 900]);
        for (days, is_auto_renewed, warns) in [
            ([-1, 6], false, false),
            ([-6, 1], false, false),
            ([-7, 0], true, true),
            ([-8, 6], true, false),
            ([-8, 6], false, true),
            ([-340, 25], true, true),
            ([-60, 29], false, false),
        ] {
            let options = VerifyOptions { is_auto_renewed, ..options(root.der()) };
            let expected = if warns { vec![Code::TlsExpiring] } else { Vec::new() };
            assert_eq!(codes(&[leaf(NAME, days, &root)], &options), expected, "{days:?}");
        }
    }
}
