//! The CA: its stored form, and issuing from it.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKeyData, SanType,
};
use tracing::warn;

use crate::identity::Identity;
use crate::trust::{Root, TrustBundle};
use crate::x509::{self, Validity};

/// The CA as it is stored: the keys of a Secret, or the files of a folder.
pub(crate) type Files = BTreeMap<String, Vec<u8>>;

pub(crate) const CURRENT: [&str; 2] = ["ca.crt", "ca.key"];
pub(crate) const NEXT: [&str; 2] = ["next.crt", "next.key"];
pub(crate) const PREVIOUS: &str = "previous.crt";
pub(crate) const RETIRED: &str = "retired";
const VERSION: &str = "version";
/// How cert-manager names a CA that it keeps.
pub(crate) const MANAGED: [&str; 2] = ["tls.crt", "tls.key"];
pub(crate) const OWN_FILES: [&str; 7] = [CURRENT[0], CURRENT[1], NEXT[0], NEXT[1], PREVIOUS, RETIRED, VERSION];

pub struct Authority {
    /// The one that signs.
    pub root: Root,
    /// During a rotation: trusted, and about to sign.
    pub next: Option<Root>,
    /// During a rotation: still trusted, and no longer signing.
    pub previous: Option<Root>,
    /// Whether Hookway made it, and so may replace it.
    pub is_own: bool,
    retired: Vec<String>,
    issuer: Issuer<'static, KeyPair>,
}

/// A server for `host` under a CA that exists nowhere else, and that CA as PEM.
pub fn throwaway_server(host: &str) -> Result<(String, std::sync::Arc<rustls::ServerConfig>), String> {
    let authority = Authority::in_memory()?;
    let pair = authority.issue_server(&[host.into()], authority.root.validity)?;
    Ok((authority.root.pem(), crate::tls::server(&pair, None, &[b"http/1.1"]).map_err(|error| error.to_string())?))
}

impl Authority {
    /// A new one, which is stored nowhere.
    pub fn in_memory() -> Result<Self, String> {
        Self::open(&Self::generate(CURRENT, SystemTime::now())?)
    }

    pub fn trust(&self) -> TrustBundle {
        let roots = [Some(&self.root), self.next.as_ref(), self.previous.as_ref()];
        TrustBundle::new(roots.into_iter().flatten().cloned().collect(), self.retired.clone())
    }

    /// A certificate and a new key, as PEM, for a client of the egress listener.
    pub fn issue_client(&self, name: &str, lifetime: Duration) -> Result<(String, String), String> {
        let mut validity = Validity::starting(SystemTime::now(), lifetime);
        validity.not_after = validity.not_after.min(self.root.validity.not_after);
        let key = KeyPair::generate().map_err(cannot_issue)?;
        Ok((self.sign(params(name, validity), ExtendedKeyUsagePurpose::ClientAuth, &key)?, key.serialize_pem()))
    }

    /// A certificate, as PEM, that gives the key in `request` the identity `uri`.
    ///
    /// Only the key is taken from the request. rcgen would copy its names and its CA flag too.
    pub fn issue_agent(&self, request: &str, uri: &str, validity: Validity) -> Result<String, String> {
        let request = CertificateSigningRequestParams::from_pem(request);
        let key = request.map_err(|error| format!("its certificate request is not valid ({error})"))?.public_key;
        let mut params = params("hookway agent", validity);
        params.subject_alt_names = vec![SanType::URI(uri.try_into().map_err(cannot_issue)?)];
        self.sign(params, ExtendedKeyUsagePurpose::ClientAuth, &key)
    }

    /// A server certificate for `hosts`, which are DNS names or addresses, with a new key.
    pub(crate) fn issue_server(&self, hosts: &[String], validity: Validity) -> Result<Identity, String> {
        // The common name is limited to 64 characters, and no client reads it.
        let mut params = params("hookway", validity);
        params.subject_alt_names = CertificateParams::new(hosts).map_err(cannot_issue)?.subject_alt_names;
        let key = KeyPair::generate().map_err(cannot_issue)?;
        let certificate = self.sign(params, ExtendedKeyUsagePurpose::ServerAuth, &key)?;
        Identity::from_pem(certificate.as_bytes(), key.serialize_pem().as_bytes())
    }

    /// The files of a new CA, with its certificate and key under `names`.
    pub(crate) fn generate(names: [&str; 2], now: SystemTime) -> Result<Files, String> {
        let key = KeyPair::generate().map_err(cannot_issue)?;
        // Distinct subjects keep a verifier from trying the wrong CA when it trusts two.
        let name = format!("{OWN_NAME}{}", x509::fingerprint(key.der_bytes()));
        let mut params = params(&name, Validity::starting(now, CA_LIFETIME));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let certificate = params.self_signed(&key).map_err(cannot_issue)?.pem();
        let files = [(names[0], certificate), (names[1], key.serialize_pem()), (VERSION, format!("{FORMAT}\n"))];
        Ok(files.into_iter().map(|(name, content)| (name.into(), content.into_bytes())).collect())
    }

    /// An error names the file at fault, and never quotes it. An expired CA opens, so that it can be rotated.
    pub(crate) fn open(files: &Files) -> Result<Self, String> {
        if files.get(VERSION).is_some_and(|version| version.trim_ascii() != FORMAT.as_bytes()) {
            return Err(format!("its {VERSION} is not {FORMAT}, so a newer Hookway wrote it"));
        }
        let is_managed = !files.contains_key(CURRENT[1]) && files.contains_key(MANAGED[1]);
        let (root, issuer) = signer(files, if is_managed { MANAGED } else { CURRENT })?;
        let next = NEXT.iter().any(|name| files.contains_key(*name)).then(|| signer(files, NEXT)).transpose()?;
        let previous = files.get(PREVIOUS).map(|pem| Root::parse_all(PREVIOUS, pem)).transpose();
        let retired = files.get(RETIRED).map(|list| String::from_utf8_lossy(list)).unwrap_or_default();
        let retired = Vec::from_iter(retired.split_whitespace().map(String::from));
        if retired.contains(&root.fingerprint) {
            return Err("a rotation has ended the key that it signs with, so agents refuse it".into());
        }
        let next = next.map(|(root, _)| root);
        let is_stale = next.as_ref().is_some_and(|next| retired.contains(&next.fingerprint));
        if is_stale {
            warn!("passing over the CA's {}, whose key a rotation has ended; remove it and its key", NEXT[0]);
        }
        Ok(Self {
            is_own: crate::identity::Subject::of(&root.der)?.common_name.starts_with(OWN_NAME),
            root,
            next: next.filter(|_| !is_stale),
            previous: previous?.map(|mut all| all.swap_remove(0)),
            retired,
            issuer,
        })
    }

    #[cfg(test)]
    pub(crate) fn for_test() -> Self {
        Self::in_memory().unwrap()
    }

    fn sign(
        &self,
        mut params: CertificateParams,
        usage: ExtendedKeyUsagePurpose,
        key: &impl PublicKeyData,
    ) -> Result<String, String> {
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![usage];
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(key, &self.issuer).map_err(cannot_issue)?.pem())
    }
}

/// The certificate file may be a chain. The signer is the one that the key belongs to.
fn signer(files: &Files, [certificate, key]: [&str; 2]) -> Result<(Root, Issuer<'static, KeyPair>), String> {
    let file = |name: &str| files.get(name).ok_or_else(|| format!("{name} is missing"));
    let pair = x509::private_key(file(key)?).and_then(|der| KeyPair::try_from(&der).ok());
    let pair = pair.ok_or_else(|| format!("{key} is not an unencrypted PEM key of type RSA, ECDSA or Ed25519"))?;
    for root in Root::parse_all(certificate, file(certificate)?)? {
        let parsed = x509::parse(certificate, &root.der)?;
        if *parsed.public_key().subject_public_key.data != *pair.der_bytes() {
            continue;
        }
        if !parsed.is_ca() {
            return Err(format!("{certificate} is not a CA certificate"));
        }
        let issuer = Issuer::from_ca_cert_der(&root.der, pair);
        return Ok((root, issuer.map_err(|error| format!("{certificate} cannot be used to sign ({error})"))?));
    }
    Err(format!("{certificate} does not match {key}"))
}

fn params(common_name: &str, validity: Validity) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_before = validity.not_before.into();
    params.not_after = validity.not_after.into();
    params
}

fn cannot_issue(error: rcgen::Error) -> String {
    format!("cannot issue a certificate: {error}")
}

const OWN_NAME: &str = "Hookway CA ";
const FORMAT: &str = "1";
const CA_LIFETIME: Duration = Duration::from_hours(10 * 365 * 24);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tls::ClientVerifier;

    fn new_files() -> Files {
        Authority::generate(CURRENT, SystemTime::now()).unwrap()
    }

    fn open_with(name: &str, content: Option<&[u8]>) -> Result<(), String> {
        let mut files = new_files();
        files.remove(name);
        files.extend(content.map(|content| (name.into(), content.to_vec())));
        Authority::open(&files).map(drop)
    }

    #[test]
    fn damage_is_named() {
        let other = new_files();
        assert_eq!(open_with(VERSION, None), Ok(()));
        assert_eq!(open_with("ca.key", None).unwrap_err(), "ca.key is missing");
        assert_eq!(open_with("ca.key", Some(&other["ca.key"])).unwrap_err(), "ca.crt does not match ca.key");
        assert_eq!(open_with("ca.crt", Some(b"")).unwrap_err(), "ca.crt holds no PEM certificate");
        assert_eq!(open_with("ca.crt", Some(&other["ca.crt"][..99])).unwrap_err(), "ca.crt is not valid PEM");
        assert_eq!(open_with("next.crt", Some(&other["ca.crt"])).unwrap_err(), "next.key is missing");
        assert!(open_with(VERSION, Some(b"2")).unwrap_err().contains("newer Hookway"));
    }

    #[test]
    fn pem_saved_on_windows_opens() {
        let mut files = new_files();
        for name in CURRENT {
            let saved = format!("\u{feff}{}", String::from_utf8_lossy(&files[name]).replace('\n', "\r\n"));
            files.insert(name.into(), saved.into_bytes());
        }
        assert!(Authority::open(&files).is_ok());
    }

    #[test]
    fn an_agent_gets_nothing_that_its_request_asks_for() {
        let mut greedy = CertificateParams::new(["hookway-gateway".into()]).unwrap();
        greedy.subject_alt_names.push(SanType::URI("spiffe://d/node/other".try_into().unwrap()));
        greedy.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let request = greedy.serialize_request(&KeyPair::generate().unwrap()).unwrap().pem().unwrap();

        let (authority, now, node) = (Authority::for_test(), SystemTime::now(), "n".repeat(80));
        let validity = Validity::starting(now, Duration::from_secs(60));
        let issued = authority.issue_agent(&request, &format!("spiffe://d/node/{node}"), validity).unwrap();
        let chain = x509::certificates("it", issued.as_bytes()).unwrap();
        let subject = ClientVerifier::new(&authority.trust()).unwrap().verify(&chain, now).unwrap();
        assert_eq!(subject.agent(), Some(("d", node.as_str())));
        let parsed = x509::parse("it", &chain[0]).unwrap();
        assert!(!parsed.is_ca() && parsed.subject_alternative_name().unwrap().unwrap().value.general_names.len() == 1);
    }
}
