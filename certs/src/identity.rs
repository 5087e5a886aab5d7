//! A leaf certificate with its private key, and the names that a certificate gives its owner.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use hookway_base::files::FileError;
use hookway_x509::{VerifyError, attribute_text};
use rcgen::{CertificateParams, KeyPair};
use rustls::pki_types::CertificateDer;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use x509_parser::extensions::GeneralName;
use x509_parser::x509::AttributeTypeAndValue;

use crate::x509::{self, Validity};

/// What a TLS client or server authenticates with: a certificate chain, and the private key of its leaf.
///
/// Two identities are equal if their chains are.
#[derive(Clone)]
pub struct Identity {
    /// The validity period of the leaf.
    pub validity: Validity,
    /// The names in the leaf.
    pub subject: Subject,
    certified_key: Arc<CertifiedKey>,
}

impl Identity {
    /// Parses a chain, leaf first, and checks that `key` matches the leaf. An error never quotes the key.
    pub fn from_pem(certificate: &[u8], key: &[u8]) -> Result<Self, String> {
        let chain = x509::certificates("the certificate file", certificate)?;
        let validity = Validity::parse("the leaf", &chain[0])?;
        let subject = Subject::of(&chain[0])?;
        let key = x509::private_key(key).ok_or("the key file is not an unencrypted PEM key")?;
        let certified_key = hookway_x509::certified_key(chain, key).map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => "the certificate does not match the key".into(),
            other => VerifyError::find(&other).map_or_else(|| other.to_string(), ToString::to_string),
        })?;
        Ok(Self { validity, subject, certified_key: Arc::new(certified_key) })
    }

    /// Reads a chain and its key from PEM files. An error starts with a file's path.
    pub fn from_files(certificate: &Path, key: &Path) -> Result<Self, String> {
        let read = |path: &Path| std::fs::read(path).map_err(|error| FileError::io(path, &error).to_string());
        Self::from_pem(&read(certificate)?, &read(key)?)
            .map_err(|problem| format!("{}: {problem}", certificate.display()))
    }

    /// The certificate chain, leaf first.
    pub(crate) fn chain(&self) -> &[CertificateDer<'static>] {
        &self.certified_key.cert
    }

    /// A rustls certificate resolver that always presents this identity.
    pub(crate) fn resolver(&self) -> Arc<SingleCertAndKey> {
        Arc::new(self.certified_key.clone().into())
    }
}

impl PartialEq for Identity {
    fn eq(&self, other: &Self) -> bool {
        self.chain() == other.chain()
    }
}

/// A new private key, and a CSR that asks a gateway to certify it. The CSR asks for no name.
pub struct KeyAndCsr {
    /// The private key, which never leaves this host.
    pub key_pem: String,
    /// The CSR, which is sent to the gateway.
    pub csr_pem: String,
}

impl KeyAndCsr {
    /// Generates an ECDSA P-256 key and its CSR.
    pub fn generate() -> Result<Self, String> {
        let failed = |error: rcgen::Error| format!("cannot make a key: {error}");
        let key = KeyPair::generate().map_err(failed)?;
        let csr = CertificateParams::default().serialize_request(&key).map_err(failed)?;
        Ok(Self { key_pem: key.serialize_pem(), csr_pem: csr.pem().map_err(failed)? })
    }
}

/// The names in a certificate's subject and URI SANs. They prove nothing until the chain has been verified.
#[derive(Clone, Debug)]
pub struct Subject {
    /// The common name (CN), which Kubernetes takes for the user's name. It is empty if there is none.
    pub common_name: String,
    pub(crate) expires: SystemTime,
    /// The organizations (O), which Kubernetes takes for the user's groups.
    groups: Vec<String>,
    uris: Vec<String>,
}

impl Subject {
    /// The node's name, if this is a kubelet's client certificate.
    pub fn kubelet(&self) -> Option<&str> {
        if !self.groups.iter().any(|group| group == "system:nodes") {
            return None;
        }
        self.common_name.strip_prefix("system:node:")
    }

    /// The trust domain and the node's name, if this is an agent's certificate.
    ///
    /// An agent's certificate has exactly one URI SAN, `spiffe://TRUST_DOMAIN/node/NAME`.
    pub fn agent(&self) -> Option<(&str, &str)> {
        let [uri] = self.uris.as_slice() else { return None };
        uri.strip_prefix("spiffe://")?.split_once("/node/")
    }

    pub(crate) fn of(certificate: &CertificateDer<'_>) -> Result<Self, String> {
        let parsed = x509::parse("the leaf", certificate)?;
        let mut uris = Vec::new();
        if let Ok(Some(sans)) = parsed.subject_alternative_name() {
            for san in &sans.value.general_names {
                if let GeneralName::URI(uri) = san {
                    uris.push((*uri).to_owned());
                }
            }
        }
        let text = |attribute: &AttributeTypeAndValue<'_>| attribute_text(attribute).unwrap_or_default();
        Ok(Self {
            // If there are several common names, Kubernetes reads the last.
            common_name: parsed.subject().iter_common_name().last().map(text).unwrap_or_default(),
            expires: Validity::of(&parsed).not_after,
            groups: parsed.subject().iter_organization().map(text).collect(),
            uris,
        })
    }
}
