//! A certificate with its key, and who it names.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use hookway_base::files::FileError;
use rcgen::{CertificateParams, KeyPair};
use rustls::pki_types::CertificateDer;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use x509_parser::extensions::GeneralName;
use x509_parser::x509::AttributeTypeAndValue;

use crate::tls;
use crate::x509::{self, Validity};

/// A certificate chain and the key that matches it.
#[derive(Clone)]
pub struct Identity {
    pub validity: Validity,
    pub subject: Subject,
    certified: Arc<CertifiedKey>,
}

impl Identity {
    /// An error never quotes the key.
    pub fn from_pem(certificate: &[u8], key: &[u8]) -> Result<Self, String> {
        let chain = x509::certificates("the certificate file", certificate)?;
        let (validity, subject) = (Validity::parse("the leaf", &chain[0])?, Subject::of(&chain[0])?);
        let key = x509::private_key(key).ok_or("the key file is not an unencrypted PEM key")?;
        let certified = CertifiedKey::from_der(chain, key, &tls::provider()).map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => "the certificate does not match the key".into(),
            other => other.to_string(),
        })?;
        Ok(Self { validity, subject, certified: Arc::new(certified) })
    }

    pub fn from_files(certificate: &Path, key: &Path) -> Result<Self, String> {
        let read = |path: &Path| std::fs::read(path).map_err(|error| FileError::io(path, &error).to_string());
        Self::from_pem(&read(certificate)?, &read(key)?)
            .map_err(|problem| format!("{}: {problem}", certificate.display()))
    }

    pub(crate) fn chain(&self) -> &[CertificateDer<'static>] {
        &self.certified.cert
    }

    pub(crate) fn resolver(&self) -> Arc<SingleCertAndKey> {
        Arc::new(self.certified.clone().into())
    }
}

impl PartialEq for Identity {
    fn eq(&self, other: &Self) -> bool {
        self.certified.cert == other.certified.cert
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

/// The names in a certificate. They mean something only once its chain has been checked.
#[derive(Clone, Debug)]
pub struct Subject {
    pub common_name: String,
    pub(crate) expires: SystemTime,
    groups: Vec<String>,
    uris: Vec<String>,
}

impl Subject {
    /// The node of a kubelet's client certificate.
    pub fn kubelet(&self) -> Option<&str> {
        self.common_name
            .strip_prefix("system:node:")
            .filter(|_| self.groups.iter().any(|group| group == "system:nodes"))
    }

    /// The trust domain and the node of an agent's certificate.
    pub fn agent(&self) -> Option<(&str, &str)> {
        let [uri] = self.uris.as_slice() else { return None };
        uri.strip_prefix("spiffe://")?.split_once("/node/")
    }

    pub(crate) fn of(certificate: &CertificateDer<'_>) -> Result<Self, String> {
        let parsed = x509::parse("the leaf", certificate)?;
        let text = |attribute: &AttributeTypeAndValue<'_>| attribute.as_str().unwrap_or_default().to_owned();
        let names =
            parsed.subject_alternative_name().ok().flatten().into_iter().flat_map(|found| &found.value.general_names);
        let uris =
            names.filter_map(|name| if let GeneralName::URI(uri) = name { Some((*uri).to_owned()) } else { None });
        Ok(Self {
            // Of several, Kubernetes reads the last.
            common_name: parsed.subject().iter_common_name().last().map(text).unwrap_or_default(),
            groups: parsed.subject().iter_organization().map(text).collect(),
            uris: uris.collect(),
            expires: Validity::of(&parsed).not_after,
        })
    }
}
