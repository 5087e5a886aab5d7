//! The TLS settings for an API server: which roots verify it, and which certificate is presented to it.

use std::path::PathBuf;
use std::sync::Arc;

use arc_swap::ArcSwap;
use hookway_x509::Verifier;
use kube::Config;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, DigitallySignedStruct, Error, SignatureScheme};

use super::key_material;

/// How a server is verified.
#[derive(Debug)]
pub(super) enum ServerTrust {
    /// By these roots. If they are from a file, it is read again for each handshake, so that a CA can be rotated.
    Roots { verifier: ArcSwap<Verifier>, file: Option<PathBuf> },
    /// Not at all, because the kubeconfig says `insecure-skip-tls-verify`.
    Unverified,
}

impl ServerTrust {
    /// Trusts the roots in `config`, or the system's if it has none.
    pub(super) fn of(config: &Config) -> Self {
        if config.accept_invalid_certs {
            return Self::Unverified;
        }
        let verifier = match &config.root_cert {
            Some(roots) => Verifier::new(roots.iter().cloned().map(CertificateDer::from)),
            None => Verifier::new(rustls_native_certs::load_native_certs().certs),
        };
        Self::Roots { verifier: ArcSwap::from_pointee(verifier), file: config.root_cert_file.clone() }
    }
}

/// Builds the settings for a client that presents `identity`.
pub(super) fn client_config(
    trust: Arc<ServerTrust>,
    identity: Option<Arc<CertifiedKey>>,
) -> Result<ClientConfig, Error> {
    let builder = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(trust);
    Ok(match identity {
        Some(identity) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity))),
        None => builder.with_no_client_auth(),
    })
}

impl ServerCertVerifier for ServerTrust {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Self::Roots { verifier, file } = self else { return Ok(ServerCertVerified::assertion()) };
        if let Some(pem) = file.as_ref().and_then(|file| std::fs::read(file).ok()) {
            let reloaded = Verifier::new(key_material::certificates(&pem));
            // A file that is being rewritten may be empty for a moment.
            if !reloaded.is_empty() {
                verifier.store(Arc::new(reloaded));
            }
        }
        verifier.load().verify_server_cert(leaf, intermediates, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match self {
            Self::Roots { .. } => hookway_x509::verify_tls12_signature(message, leaf, signed),
            Self::Unverified => Ok(HandshakeSignatureValid::assertion()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match self {
            Self::Roots { .. } => hookway_x509::verify_tls13_signature(message, leaf, signed),
            Self::Unverified => Ok(HandshakeSignatureValid::assertion()),
        }
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        hookway_x509::signature_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_roots_follow_their_file_unless_it_is_empty() {
        let [old, new] = [(); 2].map(|()| rcgen::generate_simple_self_signed(["api".into()]).unwrap().cert);
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut config = Config::new(hyper::Uri::from_static("https://api"));
        config.root_cert = Some(vec![old.der().to_vec()]);
        config.root_cert_file = Some(file.path().into());
        let trust = ServerTrust::of(&config);
        let name = ServerName::try_from("api").unwrap();
        let verdicts_after_saving = |pem: &str| {
            std::fs::write(file.path(), pem).unwrap();
            [&old, &new].map(|leaf| trust.verify_server_cert(leaf.der(), &[], &name, &[], UnixTime::now()).is_ok())
        };
        assert_eq!(verdicts_after_saving(&old.pem()), [true, false]);
        assert_eq!(verdicts_after_saving(&new.pem()), [false, true]);
        assert_eq!(verdicts_after_saving(""), [false, true]);
    }
}
