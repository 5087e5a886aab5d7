//! Verifying the two ends of a tunnel, with errors that an operator can act on.
//!
//! Both ends are Hookway, so they use rustls's own rules and not the API server's. Those ignore the expiry of a root,
//! which lets the tunnels stay up while an expired CA is replaced.

use std::sync::Arc;
use std::time::SystemTime;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};

use super::GATEWAY_NAME;
use crate::crypto::provider;
use crate::identity::Subject;
use crate::trust::TrustBundle;
use crate::x509::Validity;

/// A gateway's verifier of the certificate chains of agents.
pub(crate) struct AgentVerifier {
    webpki: Arc<dyn ClientCertVerifier>,
}

impl AgentVerifier {
    /// Creates a verifier. It is an error if `trust` has no usable root.
    pub(crate) fn new(trust: &TrustBundle) -> Result<Self, String> {
        let builder = WebPkiClientVerifier::builder_with_provider(Arc::new(trust.to_root_store()), provider());
        Ok(Self { webpki: builder.build().map_err(|error| error.to_string())? })
    }

    /// Verifies `chain`, which starts with the leaf, and returns the leaf's names. An error says why it is refused.
    pub(crate) fn verify(&self, chain: &[CertificateDer<'_>], now: SystemTime) -> Result<Subject, String> {
        let (leaf, intermediates) = chain.split_first().ok_or("it sent no certificate")?;
        let time = UnixTime::since_unix_epoch(now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default());
        self.webpki.verify_client_cert(leaf, intermediates, time).map_err(|error| describe_error(&error, leaf, now))?;
        Subject::of(leaf)
    }
}

/// Accepts a client with any certificate or none. It verifies only that the client has the key of the one it sent.
#[derive(Debug)]
pub(super) struct KeyPossessionVerifier;

impl ClientCertVerifier for KeyPossessionVerifier {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(&self, _: &[u8], _: &CertificateDer<'_>, _: &DigitallySignedStruct) -> SignatureResult {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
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

/// An agent's verifier of gateways: the standard one, with each error reworded as an [`Error::General`].
#[derive(Debug)]
pub(super) struct GatewayVerifier {
    webpki: Arc<WebPkiServerVerifier>,
}

impl GatewayVerifier {
    /// Creates a verifier. It is an error if `trust` has no usable root.
    pub(super) fn new(trust: &TrustBundle) -> Result<Self, &'static str> {
        let builder = WebPkiServerVerifier::builder_with_provider(Arc::new(trust.to_root_store()), provider());
        Ok(Self { webpki: builder.build().map_err(|_| "no CA is known for it yet")? })
    }

    /// Verifies a chain outside a handshake, for a server called `name`.
    pub(super) fn verify(&self, chain: &[CertificateDer<'_>], name: &str) -> Result<(), String> {
        let (leaf, intermediates) = chain.split_first().ok_or("it is empty")?;
        let name = ServerName::try_from(name).map_err(|error| error.to_string())?;
        match self.webpki.verify_server_cert(leaf, intermediates, &name, &[], UnixTime::now()) {
            Ok(_) => Ok(()),
            Err(error) => Err(describe_error(&error, leaf, SystemTime::now())),
        }
    }
}

impl ServerCertVerifier for GatewayVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        // The name that was sent only chooses the gateway at an ingress. What proves a gateway is the cluster's CA.
        let name = ServerName::try_from(GATEWAY_NAME).map_err(|error| Error::General(error.to_string()))?;
        let verified = self.webpki.verify_server_cert(leaf, intermediates, &name, ocsp, now);
        verified.map_err(|error| Error::General(describe_error(&error, leaf, SystemTime::now())))
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> SignatureResult {
        self.webpki.verify_tls12_signature(message, leaf, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> SignatureResult {
        self.webpki.verify_tls13_signature(message, leaf, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.webpki.supported_verify_schemes()
    }
}

pub(super) type SignatureResult = Result<HandshakeSignatureValid, Error>;

/// Says why a peer's `leaf` was refused. If it is malformed or outside its validity period, that is the reason given.
fn describe_error(error: &Error, leaf: &CertificateDer<'_>, now: SystemTime) -> String {
    let name = "its certificate";
    if let Err(problem) = Validity::parse(name, leaf).and_then(|validity| validity.ensure_current(name, now)) {
        return problem;
    }
    match error {
        Error::InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature) => {
            "its certificate is from a CA that is not trusted here".into()
        }
        Error::InvalidCertificate(CertificateError::Other(cause)) if cause.to_string() == "NameConstraintViolation" => {
            "the CA's name constraints do not allow its certificate".into()
        }
        other => other.to_string(),
    }
}
