//! The CA: its stored form, and issuing from it.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PublicKeyData,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::inspect::{self, Validity};

/// The CA as it is stored: the keys of a Secret, or the files of a folder.
pub(crate) type Files = BTreeMap<String, Vec<u8>>;

pub(crate) const FILE_NAMES: [&str; 3] = [CERTIFICATE, KEY, VERSION];

pub(crate) struct Authority {
    pub(crate) certificate: CertificateDer<'static>,
    pub(crate) validity: Validity,
    issuer: Issuer<'static, KeyPair>,
}

/// A certificate with its key.
pub(crate) struct Leaf {
    pub(crate) chain: Vec<CertificateDer<'static>>,
    pub(crate) key: PrivateKeyDer<'static>,
}

impl Authority {
    pub(crate) fn generate(now: SystemTime) -> Result<Files, rcgen::Error> {
        let key = KeyPair::generate()?;
        // Distinct subjects keep a verifier from trying the wrong CA when it trusts two.
        let name = format!("Hookway CA {}", inspect::fingerprint(key.der_bytes()));
        let mut params = params(&name, Validity::starting(now, CA_LIFETIME));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let contents = [params.self_signed(&key)?.pem(), key.serialize_pem(), format!("{FORMAT}\n")];
        Ok(FILE_NAMES.map(String::from).into_iter().zip(contents.map(String::into_bytes)).collect())
    }

    /// An error names the file at fault, and never quotes it.
    pub(crate) fn open(files: &Files) -> Result<Self, String> {
        // An operator's own CA has no version file.
        if files.get(VERSION).is_some_and(|version| version.trim_ascii() != FORMAT.as_bytes()) {
            return Err(format!("its {VERSION} is not {FORMAT}, so a newer Hookway wrote it"));
        }
        let file = |name: &str| {
            let content = files.get(name).ok_or_else(|| format!("{name} is missing"))?;
            Ok::<_, String>(content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(content))
        };
        let key = PrivateKeyDer::from_pem_slice(file(KEY)?).ok().and_then(|der| KeyPair::try_from(&der).ok());
        let key = key.ok_or_else(|| format!("{KEY} is not an unencrypted PEM key of type RSA, ECDSA or Ed25519"))?;

        let mut problem = "holds no PEM certificate";
        for certificate in CertificateDer::pem_slice_iter(file(CERTIFICATE)?) {
            let certificate = certificate.map_err(|_| format!("{CERTIFICATE} is not valid PEM"))?;
            let parsed = inspect::parse(&certificate).map_err(|problem| format!("{CERTIFICATE} {problem}"))?;
            if *parsed.public_key().subject_public_key.data != *key.der_bytes() {
                problem = "does not match ca.key";
                continue;
            }
            if !parsed.is_ca() {
                return Err(format!("{CERTIFICATE} is not a CA certificate"));
            }
            let issuer = Issuer::from_ca_cert_der(&certificate, key)
                .map_err(|error| format!("{CERTIFICATE} cannot be used to sign ({error})"))?;
            return Ok(Self { validity: Validity::of(&parsed), certificate, issuer });
        }
        Err(format!("{CERTIFICATE} {problem}"))
    }

    /// A server certificate for `hosts`, which are DNS names or addresses, with a new key.
    pub(crate) fn issue_server(&self, hosts: &[String], validity: Validity) -> Result<Leaf, rcgen::Error> {
        // The common name is limited to 64 characters, and no client reads it.
        let mut params = params("hookway", validity);
        params.subject_alt_names = CertificateParams::new(hosts)?.subject_alt_names;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        Ok(Leaf { chain: vec![params.signed_by(&key, &self.issuer)?.into()], key: key.into() })
    }
}

fn params(common_name: &str, validity: Validity) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_before = validity.not_before.into();
    params.not_after = validity.not_after.into();
    params
}

const CERTIFICATE: &str = "ca.crt";
const KEY: &str = "ca.key";
const VERSION: &str = "version";
const FORMAT: &str = "1";
const CA_LIFETIME: Duration = Duration::from_hours(10 * 365 * 24);

#[cfg(test)]
mod tests {
    use super::*;

    fn open_with(name: &str, content: Option<&[u8]>) -> Result<(), String> {
        let mut files = Authority::generate(SystemTime::now()).unwrap();
        files.remove(name);
        files.extend(content.map(|content| (name.into(), content.to_vec())));
        Authority::open(&files).map(drop)
    }

    #[test]
    fn damage_is_named() {
        let other = Authority::generate(SystemTime::now()).unwrap();
        assert_eq!(open_with(VERSION, None), Ok(()));
        assert_eq!(open_with(KEY, None).unwrap_err(), "ca.key is missing");
        assert_eq!(open_with(KEY, Some(&other[KEY])).unwrap_err(), "ca.crt does not match ca.key");
        assert_eq!(open_with(CERTIFICATE, Some(b"")).unwrap_err(), "ca.crt holds no PEM certificate");
        assert_eq!(open_with(CERTIFICATE, Some(&other[CERTIFICATE][..99])).unwrap_err(), "ca.crt is not valid PEM");
        assert!(open_with(VERSION, Some(b"2")).unwrap_err().contains("newer Hookway"));
    }

    #[test]
    fn pem_saved_on_windows_opens() {
        let mut files = Authority::generate(SystemTime::now()).unwrap();
        for name in [CERTIFICATE, KEY] {
            let saved = format!("\u{feff}{}", String::from_utf8_lossy(&files[name]).replace('\n', "\r\n"));
            files.insert(name.into(), saved.into_bytes());
        }
        assert!(Authority::open(&files).is_ok());
    }
}
