//! Naming everything for which the API server would refuse a server's certificate chain, now or soon.

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use hookway_certs::{Validity, rfc3339};
use hookway_x509::{InChain, Verifier, VerifyError};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate};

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
    let mut problems = Vec::new();
    problems.extend(check_validity("its certificate", &leaf, options));
    problems.extend(check_name(&leaf, options.name));
    match Verifier::new(options.roots.to_vec()).issuers_of_server(&chain[0], &chain[1..], options.now) {
        Ok(issuers) => {
            for ca in issuers.iter().filter_map(parse) {
                problems.extend(check_validity(&format!("its CA {:?}", ca.subject().to_string()), &ca, options));
            }
        }
        Err(VerifyError::UnknownIssuer) => {
            let last = chain.last().and_then(parse).unwrap_or(leaf);
            problems.push(unknown_ca(&last, &options.roots.iter().filter_map(parse).collect::<Vec<_>>()));
        }
        Err(error) => problems.extend(refused_chain(&error, options.now)),
    }
    problems
}

fn parse<'a>(der: &'a CertificateDer<'_>) -> Option<X509Certificate<'a>> {
    X509Certificate::from_der(der).ok().map(|(_, parsed)| parsed)
}

/// Describes why the verifier refused a chain, unless the API server accepts it or the reason is reported elsewhere.
fn refused_chain(error: &VerifyError, now: SystemTime) -> Option<Problem> {
    let problem = |code| Problem::new(code, error.to_string());
    match error {
        VerifyError::NotCurrent { certificate: InChain::Leaf, .. } => None,
        VerifyError::NotCurrent { not_before, .. } if now < *not_before => Some(problem(Code::TlsNotYetValid)),
        VerifyError::NotCurrent { .. } => Some(problem(Code::TlsExpired)),
        // The signature of such a key cannot be verified here, and is taken to be good.
        VerifyError::WeakKey { .. } if error.may_pass_in_go() => None,
        VerifyError::ExplicitPolicy { .. } => {
            let evidence = "its chain demands a certificate policy, and the doctor cannot tell whether that is met";
            Some(Problem::new(Code::TlsHandshake, evidence.into()).into_warning())
        }
        VerifyError::NotCa { .. } => Some(problem(Code::TlsUnknownCa)),
        VerifyError::NameNotAllowed { .. } | VerifyError::PathTooLong { .. } | VerifyError::WrongUsage { .. } => {
            Some(Problem::new(Code::TlsHandshake, format!("{error}; issue it again without that limit")))
        }
        _ => Some(problem(Code::TlsHandshake)),
    }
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

const DAY: Duration = Duration::from_hours(24);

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
