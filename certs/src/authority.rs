//! The CA: generating it, loading it from its files, and issuing leaf certificates.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, KeyPair, KeyUsagePurpose, PublicKeyData, SanType,
};
use rustls::ServerConfig;
use rustls::pki_types::CertificateDer;
use tracing::warn;

use crate::ca_files::{CURRENT, CaFiles, FORMAT_VERSION, KeyPairNames, NEXT, PREVIOUS, RETIRED, TLS_SECRET, VERSION};
use crate::crypto::fingerprint;
use crate::identity::{Identity, Subject};
use crate::signer::Signer;
use crate::tls::{self, ClientVerifier};
use crate::trust::{Root, TrustBundle};
use crate::x509::{self, Validity};

/// A CA with its private key, ready to sign. During a rotation it also knows its successor or its predecessor.
pub struct Authority {
    /// The root that signs.
    pub root: Root,
    /// During a rotation, the new root, which is already trusted but does not sign yet.
    pub next: Option<Root>,
    /// During a rotation, the old root, which is still trusted but no longer signs.
    pub previous: Option<Root>,
    /// Whether Hookway generated this CA. It generates a successor only for a CA of its own.
    pub is_own: bool,
    retired: Vec<String>,
    signer: Signer,
}

/// Creates TLS settings for an HTTP/1.1 server called `host`, under a new CA whose key is then discarded.
///
/// Returns the CA's certificate as PEM, and the settings.
pub fn throwaway_server(host: &str) -> Result<(String, Arc<ServerConfig>), String> {
    let authority = Authority::in_memory()?;
    let identity = authority.issue_server(&[host.into()], authority.root.validity)?;
    let config = tls::server_config(&identity, None, &[b"http/1.1"])?;
    Ok((authority.root.pem(), config))
}

impl Authority {
    /// Generates a new CA, which is not stored anywhere.
    pub fn in_memory() -> Result<Self, String> {
        Self::open(&Self::generate(CURRENT, SystemTime::now())?)
    }

    /// The trust bundle for this CA. During a rotation it has both the old root and the new one.
    pub fn trust(&self) -> TrustBundle {
        let mut roots = vec![self.root.clone()];
        roots.extend(self.next.clone());
        roots.extend(self.previous.clone());
        TrustBundle::new(roots, self.retired.clone())
    }

    /// Issues a certificate for a client of the egress listener. It expires no later than the CA does.
    ///
    /// Returns the certificate and its new key, in that order, as PEM. It fails if the listener would refuse them.
    pub fn issue_client(&self, name: &str, lifetime: Duration) -> Result<(String, String), String> {
        let mut validity = Validity::starting(SystemTime::now(), lifetime);
        validity.not_after = validity.not_after.min(self.root.validity.not_after);
        let key = KeyPair::generate().map_err(cannot_issue)?;
        let certificate = self.sign_leaf(new_params(name, validity), ExtendedKeyUsagePurpose::ClientAuth, &key)?;
        ClientVerifier::new(&self.trust())?
            .verify(std::slice::from_ref(&certificate), SystemTime::now())
            .map_err(|problem| format!("the egress listener would refuse a client from this CA, since {problem}"))?;
        Ok((x509::to_pem(&certificate), key.serialize_pem()))
    }

    /// Issues an agent's certificate, as PEM, for the key in `csr`. Its only SAN is `uri`.
    ///
    /// Only the public key is taken from the CSR. Signing the CSR with rcgen would copy its SANs and its CA flag too.
    pub fn issue_agent(&self, csr: &str, uri: &str, validity: Validity) -> Result<String, String> {
        let csr = CertificateSigningRequestParams::from_pem(csr)
            .map_err(|error| format!("its certificate request is not valid ({error})"))?;
        self.sign_agent(&csr.public_key, uri, validity).map(|certificate| x509::to_pem(&certificate))
    }

    /// Signs an agent's certificate for `key`. Its only SAN is `uri`.
    pub(crate) fn sign_agent(
        &self,
        key: &impl PublicKeyData,
        uri: &str,
        validity: Validity,
    ) -> Result<CertificateDer<'static>, String> {
        let mut params = new_params("hookway agent", validity);
        params.subject_alt_names = vec![SanType::URI(uri.try_into().map_err(cannot_issue)?)];
        self.sign_leaf(params, ExtendedKeyUsagePurpose::ClientAuth, key)
    }

    /// Issues a server certificate with a new key. `hosts` are the DNS names and IP addresses for its SANs.
    pub(crate) fn issue_server(&self, hosts: &[String], validity: Validity) -> Result<Identity, String> {
        // The common name is not a host's name, because it is limited to 64 characters and no client reads it.
        let mut params = new_params("hookway", validity);
        params.subject_alt_names = CertificateParams::new(hosts).map_err(cannot_issue)?.subject_alt_names;
        let key = KeyPair::generate().map_err(cannot_issue)?;
        let mut chain = x509::to_pem(&self.sign_leaf(params, ExtendedKeyUsagePurpose::ServerAuth, &key)?);
        // An intermediate CA is sent too, for the clients that trust only the root above it.
        let ca = x509::parse("the CA", &self.root.der)?;
        if ca.issuer().as_raw() != ca.subject().as_raw() {
            chain += &self.root.pem();
        }
        Identity::from_pem(chain.as_bytes(), key.serialize_pem().as_bytes())
    }

    /// Generates the files of a new self-signed CA, with its certificate and key under `names`.
    pub(crate) fn generate(names: KeyPairNames, now: SystemTime) -> Result<CaFiles, String> {
        let key = KeyPair::generate().map_err(cannot_issue)?;
        // Distinct subjects keep a verifier from trying the wrong CA when it trusts two.
        let common_name = format!("{OWN_NAME_PREFIX}{}", fingerprint(key.der_bytes()));
        let mut params = new_params(&common_name, Validity::starting(now, CA_LIFETIME));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let certificate = params.self_signed(&key).map_err(cannot_issue)?;
        Ok(CaFiles::from([
            (names.certificate.into(), certificate.pem().into_bytes()),
            (names.key.into(), key.serialize_pem().into_bytes()),
            (VERSION.into(), format!("{FORMAT_VERSION}\n").into_bytes()),
        ]))
    }

    /// Loads a CA from its files. An expired CA loads too, so that it can be rotated.
    ///
    /// An error names the file at fault, and never quotes its content.
    pub(crate) fn open(files: &CaFiles) -> Result<Self, String> {
        if files.get(VERSION).is_some_and(|version| version.trim_ascii() != FORMAT_VERSION.as_bytes()) {
            return Err(format!("its {VERSION} is not {FORMAT_VERSION}, so a newer Hookway wrote it"));
        }
        let is_from_cert_manager = !files.contains_key(CURRENT.key) && files.contains_key(TLS_SECRET.key);
        let now = SystemTime::now();
        let (root, signer) = Signer::load(files, if is_from_cert_manager { TLS_SECRET } else { CURRENT }, now)?;

        let mut next = None;
        if files.contains_key(NEXT.certificate) || files.contains_key(NEXT.key) {
            let (next_root, _signer) = Signer::load(files, NEXT, now)?;
            next = Some(next_root);
        }

        let retired = files.get(RETIRED).map(|list| String::from_utf8_lossy(list)).unwrap_or_default();
        let retired: Vec<String> = retired.split_whitespace().map(String::from).collect();
        if retired.contains(&root.fingerprint) {
            return Err("its signing key was retired by a rotation, so agents refuse it".into());
        }
        if next.as_ref().is_some_and(|next| retired.contains(&next.fingerprint)) {
            warn!("ignoring the CA's {}, because a rotation retired its key; remove it and its key", NEXT.certificate);
            next = None;
        }

        let previous = match files.get(PREVIOUS) {
            Some(pem) => Root::parse_all(PREVIOUS, pem)?.into_iter().next(),
            None => None,
        };
        let is_own = Subject::of(&root.der)?.common_name.starts_with(OWN_NAME_PREFIX);
        Ok(Self { root, next, previous, is_own, retired, signer })
    }

    /// Signs a leaf certificate that is good only for `usage`.
    fn sign_leaf(
        &self,
        mut params: CertificateParams,
        usage: ExtendedKeyUsagePurpose,
        key: &impl PublicKeyData,
    ) -> Result<CertificateDer<'static>, String> {
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![usage];
        self.signer.sign(params, key).map_err(cannot_issue)
    }
}

fn new_params(common_name: &str, validity: Validity) -> CertificateParams {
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

/// The start of the common name of every CA that Hookway generates, by which it recognizes its own.
const OWN_NAME_PREFIX: &str = "Hookway CA ";
const CA_LIFETIME: Duration = Duration::from_hours(10 * 365 * 24);

#[cfg(test)]
mod tests {
    use super::*;

    fn new_files() -> CaFiles {
        Authority::generate(CURRENT, SystemTime::now()).unwrap()
    }

    fn open_with(name: &str, content: Option<&[u8]>) -> Result<(), String> {
        let mut files = new_files();
        files.remove(name);
        files.extend(content.map(|content| (name.into(), content.to_vec())));
        Authority::open(&files).map(drop)
    }

    #[test]
    fn an_error_names_the_damaged_file() {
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
        for name in CURRENT.both() {
            let saved = format!("\u{feff}{}", String::from_utf8_lossy(&files[name]).replace('\n', "\r\n"));
            files.insert(name.into(), saved.into_bytes());
        }
        assert!(Authority::open(&files).is_ok());
    }

    #[test]
    fn an_agent_gets_nothing_that_its_csr_asks_for() {
        let mut greedy = CertificateParams::new(["hookway-gateway".into()]).unwrap();
        greedy.subject_alt_names.push(SanType::URI("spiffe://d/node/other".try_into().unwrap()));
        greedy.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let csr = greedy.serialize_request(&KeyPair::generate().unwrap()).unwrap().pem().unwrap();

        let authority = Authority::in_memory().unwrap();
        let now = SystemTime::now();
        let node = "n".repeat(80);
        let validity = Validity::starting(now, Duration::from_secs(60));
        let issued = authority.issue_agent(&csr, &format!("spiffe://d/node/{node}"), validity).unwrap();
        let chain = x509::certificates("it", issued.as_bytes()).unwrap();
        let subject = ClientVerifier::new(&authority.trust()).unwrap().verify(&chain, now).unwrap();
        assert_eq!(subject.agent(), Some(("d", node.as_str())));
        let parsed = x509::parse("it", &chain[0]).unwrap();
        assert!(!parsed.is_ca());
        assert_eq!(parsed.subject_alternative_name().unwrap().unwrap().value.general_names.len(), 1);
    }
}
