//! TLS settings for the tunnel's two ends, and checking a client's chain.

pub(crate) mod unverified;

use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, WantsClientCert, WebPkiServerVerifier};
use rustls::crypto::{CryptoProvider, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, ConfigBuilder, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    SignatureScheme,
};

pub use crate::deprecated::in_tls::*;
use crate::identity::{Identity, Subject};
use crate::trust::TrustBundle;
use crate::x509::Validity;

/// The DNS name in every gateway's certificate. Agents check this, so a gateway's address does not matter.
pub const GATEWAY_NAME: &str = "hookway-gateway";
/// The ALPN names of what a gateway's port serves. A later version is a further name.
pub const TUNNEL_ALPN: &[u8] = b"hookway-tunnel/1";
pub const ENROLMENT_ALPN: &[u8] = b"hookway-enrol/1";

/// For an agent that dials a gateway for `protocol`.
pub fn agent_config(
    trust: &TrustBundle,
    identity: Option<&Identity>,
    protocol: &[u8],
) -> Result<Arc<ClientConfig>, String> {
    let builder = ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13]);
    let builder = builder.map_err(|error| error.to_string())?.dangerous();
    Ok(finish_client(builder.with_custom_certificate_verifier(Arc::new(Explaining::new(trust)?)), identity, protocol))
}

/// A failed handshake of an [`agent_config`], without the library's prefix on our own words.
pub fn handshake_failure(error: &std::io::Error) -> String {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(Error::General(explained)) => explained.clone(),
        _ => error.to_string(),
    }
}

/// Checks clients' chains against some roots.
pub struct ClientVerifier(Arc<dyn ClientCertVerifier>);

impl ClientVerifier {
    pub fn new(trust: &TrustBundle) -> Result<Self, String> {
        let verifier = WebPkiClientVerifier::builder_with_provider(Arc::new(trust.store()), provider()).build();
        verifier.map(Self).map_err(|error| error.to_string())
    }

    /// Who `chain` proves the client to be. An error is the reason to log.
    pub fn verify(&self, chain: &[CertificateDer<'_>], now: SystemTime) -> Result<Subject, String> {
        let (leaf, intermediates) = chain.split_first().ok_or("it sent no certificate")?;
        let time = UnixTime::since_unix_epoch(now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default());
        self.0.verify_client_cert(leaf, intermediates, time).map_err(|error| explain(&error, leaf, now))?;
        Subject::of(leaf)
    }
}

/// The handshake proves only that a client holds the key of the certificate that it sent, if it sent one. Which CA
/// must have signed that depends on the protocol, so the caller must pass the chain to a [`ClientVerifier`]. That also
/// lets it tell a refused agent why.
pub(crate) fn gateway(pair: &Identity) -> Result<Arc<ServerConfig>, Error> {
    let builder = ServerConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13])?;
    let config = builder.with_client_cert_verifier(Arc::new(KeyPossession)).with_cert_resolver(pair.resolver());
    Ok(finish_server(config, &[TUNNEL_ALPN, ENROLMENT_ALPN]))
}

/// Checks a gateway's own certificate as an agent would.
pub(crate) fn check_gateway(pair: &Identity, trust: &TrustBundle) -> Result<(), String> {
    let (leaf, intermediates) = pair.chain().split_first().ok_or("it is empty")?;
    let name = ServerName::try_from(GATEWAY_NAME).map_err(|error| error.to_string())?;
    let verified = Explaining::new(trust)?.0.verify_server_cert(leaf, intermediates, &name, &[], UnixTime::now());
    verified.map(drop).map_err(|error| explain(&error, leaf, SystemTime::now()))
}

/// An HTTPS server, which requires a certificate that `clients` accepts if there is one.
pub(crate) fn server(
    pair: &Identity,
    clients: Option<&ClientVerifier>,
    protocols: &[&[u8]],
) -> Result<Arc<ServerConfig>, Error> {
    let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let verifier = clients.map_or_else(WebPkiClientVerifier::no_client_auth, |check| check.0.clone());
    Ok(finish_server(builder.with_client_cert_verifier(verifier).with_cert_resolver(pair.resolver()), protocols))
}

pub(crate) fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> =
        LazyLock::new(|| rustls::crypto::aws_lc_rs::default_provider().into());
    PROVIDER.clone()
}

/// A resumed session would stand on the certificate of an earlier one.
pub(crate) fn finish_client(
    builder: ConfigBuilder<ClientConfig, WantsClientCert>,
    identity: Option<&Identity>,
    protocol: &[u8],
) -> Arc<ClientConfig> {
    let mut config = match identity {
        Some(pair) => builder.with_client_cert_resolver(pair.resolver()),
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![protocol.into()];
    config.resumption = Resumption::disabled();
    Arc::new(config)
}

/// A resumed session would skip the check of a certificate that has since expired.
fn finish_server(mut config: ServerConfig, protocols: &[&[u8]]) -> Arc<ServerConfig> {
    config.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Arc::new(config)
}

fn explain(error: &Error, leaf: &CertificateDer<'_>, now: SystemTime) -> String {
    const NAME: &str = "its certificate";
    let out_of_date = Validity::parse(NAME, leaf).and_then(|validity| validity.ensure_current(NAME, now)).err();
    match (out_of_date, error) {
        (Some(problem), _) => problem,
        (_, Error::InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature)) => {
            "its certificate is from a CA that is not trusted here".into()
        }
        (_, other) => other.to_string(),
    }
}

#[derive(Debug)]
struct KeyPossession;

impl ClientCertVerifier for KeyPossession {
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

    fn verify_tls12_signature(&self, _: &[u8], _: &CertificateDer<'_>, _: &DigitallySignedStruct) -> Signed {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Signed {
        verify_tls13_signature(message, leaf, signed, &provider().signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}

/// The standard check of a server, with its errors in plain words.
#[derive(Debug)]
struct Explaining(Arc<WebPkiServerVerifier>);

impl Explaining {
    fn new(trust: &TrustBundle) -> Result<Self, &'static str> {
        let verifier = WebPkiServerVerifier::builder_with_provider(Arc::new(trust.store()), provider()).build();
        verifier.map(Self).map_err(|_| "no CA is known for it yet")
    }
}

impl ServerCertVerifier for Explaining {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let verified = self.0.verify_server_cert(leaf, intermediates, name, ocsp, now);
        verified.map_err(|error| Error::General(explain(&error, leaf, SystemTime::now())))
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Signed {
        self.0.verify_tls12_signature(message, leaf, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Signed {
        self.0.verify_tls13_signature(message, leaf, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}

pub(crate) type Signed = Result<HandshakeSignatureValid, Error>;
