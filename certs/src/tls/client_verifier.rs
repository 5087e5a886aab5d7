//! Verifying the clients that are not Hookway's own, such as kubelets and API servers.

use std::path::Path;
use std::time::{Duration, SystemTime};

use hookway_base::files::FileError;
use hookway_x509::{Verifier, VerifyError};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};

use super::verify::SignatureResult;
use crate::identity::Subject;
use crate::trust::{Root, TrustBundle};

/// Verifies the certificate chains of TLS clients by the same rules as the API server.
#[derive(Debug)]
pub struct ClientVerifier(Verifier);

impl ClientVerifier {
    /// Creates a verifier. It is an error if `trust` has no root.
    pub fn new(trust: &TrustBundle) -> Result<Self, String> {
        if trust.roots().is_empty() {
            return Err("no CA is trusted".into());
        }
        Ok(Self::trusting(trust.roots()))
    }

    /// Creates a verifier that trusts the certificates in `pem`. An error starts with `name`, which says what was read.
    ///
    /// Unlike a [`TrustBundle`], it keeps certificates that share a key, such as a CA's expired one and its renewal.
    pub fn parse(name: &str, pem: &[u8]) -> Result<Self, String> {
        Ok(Self::trusting(&Root::parse_all(name, pem)?))
    }

    /// Creates a verifier that trusts a PEM file. An error starts with `flag`, the setting that gave the path.
    pub fn from_file(flag: &str, path: &Path) -> Result<Self, String> {
        let pem = std::fs::read(path).map_err(|error| format!("{flag} {}", FileError::io(path, &error)))?;
        Self::parse(&format!("{flag} {}", path.display()), &pem)
    }

    /// Verifies `chain`, which starts with the leaf, and returns the leaf's names. An error says why it is refused.
    pub fn verify(&self, chain: &[CertificateDer<'_>], now: SystemTime) -> Result<Subject, String> {
        let (leaf, intermediates) = chain.split_first().ok_or("it sent no certificate")?;
        self.0.verify_client(leaf, intermediates, now).map_err(|error| error.to_string())?;
        Subject::of(leaf)
    }

    pub(crate) fn trusting(roots: &[Root]) -> Self {
        Self(Verifier::new(roots.iter().map(|root| root.der.clone())))
    }
}

/// Makes a handshake fail unless the client passes a [`ClientVerifier`].
#[derive(Debug)]
pub(super) struct RequireClient(pub(super) ClientVerifier);

impl ClientCertVerifier for RequireClient {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let Self(ClientVerifier(verifier)) = self;
        match verifier.verify_client(leaf, intermediates, SystemTime::UNIX_EPOCH + Duration::from_secs(now.as_secs())) {
            Ok(()) => Ok(ClientCertVerified::assertion()),
            // This one has an alert of its own, which the client can show.
            Err(VerifyError::UnknownIssuer) => Err(CertificateError::UnknownIssuer.into()),
            Err(error) => Err(error.into()),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> SignatureResult {
        hookway_x509::verify_tls12_signature(message, leaf, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> SignatureResult {
        hookway_x509::verify_tls13_signature(message, leaf, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        hookway_x509::signature_schemes()
    }
}
