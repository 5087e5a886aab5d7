//! Verifying a peer's certificate chain against a set of roots.

use std::time::{Duration, SystemTime};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{DigitallySignedStruct, SignatureScheme};
use x509_parser::prelude::{FromDer, X509Certificate};

use crate::certificate::{Certificate, Place};
use crate::error::VerifyError;
use crate::path::{self, Search, Usage};
use crate::{host_name, key};

/// Verifies certificate chains as Go does. It can also be the server verifier of a rustls client.
///
/// A root can be any certificate: a CA, an intermediate CA, or the peer's own. A chain is reported as
/// [`VerifyError::NotCurrent`] only if Go would find nothing else wrong with it.
#[derive(Debug)]
pub struct Verifier {
    roots: Vec<Root>,
}

#[derive(Debug)]
struct Root {
    der: CertificateDer<'static>,
    /// The subject as DER, by which the root is found without parsing it again.
    subject: Vec<u8>,
}

impl Verifier {
    /// Creates a verifier that trusts `roots`. Any that is not a certificate is skipped, as Go skips it.
    pub fn new(roots: impl IntoIterator<Item = CertificateDer<'static>>) -> Self {
        let roots = roots.into_iter().filter_map(|der| {
            let subject = X509Certificate::from_der(&der).ok()?.1.subject().as_raw().to_vec();
            Some(Root { der, subject })
        });
        Self { roots: roots.collect() }
    }

    /// Whether there is no root, so that every chain is refused.
    pub fn is_empty(&self) -> bool {
        self.roots.is_empty()
    }

    /// Verifies the chain of a server that was called by `name`. It does not prove that the server has the leaf's key.
    pub fn verify_server(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        now: SystemTime,
    ) -> Result<(), VerifyError> {
        let leaf = Certificate::parse(leaf, Place::Leaf)?;
        match self.verify(&leaf, intermediates, Usage::Server, now) {
            result @ (Ok(_) | Err(VerifyError::NotCurrent { .. })) => {
                host_name::check(&leaf, name).and(result.map(drop))
            }
            Err(error) => Err(error),
        }
    }

    /// Verifies all of a server's chain but its name, and returns the CAs from the leaf's issuer up to the root.
    ///
    /// This is for diagnosis. Only [`Self::verify_server`] shows that the server is the one that was called.
    pub fn issuers_of_server(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: SystemTime,
    ) -> Result<Vec<CertificateDer<'static>>, VerifyError> {
        self.verify(&Certificate::parse(leaf, Place::Leaf)?, intermediates, Usage::Server, now)
    }

    /// Verifies the chain of a client. It does not prove that the client has the leaf's key.
    pub fn verify_client(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: SystemTime,
    ) -> Result<(), VerifyError> {
        self.verify(&Certificate::parse(leaf, Place::Leaf)?, intermediates, Usage::Client, now).map(drop)
    }

    /// Returns the CAs of a valid path, the root last.
    fn verify(
        &self,
        leaf: &Certificate<'_>,
        intermediates: &[CertificateDer<'_>],
        usage: Usage,
        now: SystemTime,
    ) -> Result<Vec<CertificateDer<'static>>, VerifyError> {
        let intermediates: Vec<_> =
            intermediates.iter().map(|der| Certificate::parse(der, Place::Intermediate)).collect::<Result<_, _>>()?;
        if self.roots.iter().any(|root| *root.der == *leaf.x509.as_raw()) {
            return path::check(&[leaf], usage, now).map(|()| Vec::new());
        }

        let is_named =
            |root: &&Root| intermediates.iter().chain([leaf]).any(|child| child.x509.issuer().as_raw() == root.subject);
        let mut issuers = Vec::new();
        let mut malformed_root = None;
        for root in self.roots.iter().filter(is_named) {
            match Certificate::parse(&root.der, Place::Root) {
                Ok(root) => issuers.push(root),
                Err(error) => malformed_root = Some(error),
            }
        }
        issuers.extend(intermediates);
        match Search::new(&issuers, usage, now).extend(&[leaf]) {
            Err(VerifyError::UnknownIssuer) => Err(malformed_root.unwrap_or(VerifyError::UnknownIssuer)),
            Err(error) => Err(error),
            Ok(path) => Ok(path.iter().skip(1).map(|ca| ca.x509.as_raw().to_vec().into()).collect()),
        }
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.verify_server(leaf, intermediates, name, SystemTime::UNIX_EPOCH + Duration::from_secs(now.as_secs()))?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        key::verify_tls12_signature(message, leaf, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        key::verify_tls13_signature(message, leaf, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        key::signature_schemes()
    }
}

#[cfg(test)]
mod tests;
