//! What is done with a certificate's public key: verifying signatures, and pairing it with its private key.
//!
//! rustls has functions for these too, but they read the certificate with webpki, which refuses X.509 version 1.

use std::sync::LazyLock;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{CryptoProvider, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, SignatureVerificationAlgorithm};
use rustls::sign::CertifiedKey;
use rustls::{CertificateError, DigitallySignedStruct, Error, InconsistentKeys, PeerMisbehaved, SignatureScheme};
use x509_parser::num_bigint::BigUint;
use x509_parser::oid_registry::{OID_KEY_TYPE_EC_PUBLIC_KEY, OID_PKCS1_RSAENCRYPTION, OID_SIG_ED25519, Oid};
use x509_parser::prelude::{FromDer, SubjectPublicKeyInfo, X509Certificate};
use x509_parser::public_key::PublicKey;

use crate::certificate::{Certificate, oid_name, sequence_contents};
use crate::error::{InChain, VerifyError};

/// Pairs a chain, leaf first, with the leaf's private key, so that rustls can present it.
///
/// The error is [`Error::InconsistentKeys`] if the key is not the leaf's, and holds a [`VerifyError`] if the leaf is
/// malformed or its key is too weak.
pub fn certified_key(chain: Vec<CertificateDer<'static>>, key: PrivateKeyDer<'static>) -> Result<CertifiedKey, Error> {
    let public_key = leaf_key(chain.first().ok_or(Error::NoCertificatesPresented)?)?;
    let signer = PROVIDER.key_provider.load_private_key(key)?;
    if signer.public_key().is_none_or(|own| *own != *public_key.raw) {
        return Err(InconsistentKeys::KeyMismatch.into());
    }
    Ok(CertifiedKey::new(chain, signer))
}

/// Verifies the signature by which the peer of a TLS 1.2 handshake proves that it has the key of `leaf`.
pub fn verify_tls12_signature(
    message: &[u8],
    leaf: &CertificateDer<'_>,
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, Error> {
    let key = leaf_key(leaf)?;
    let (_, algorithms) = (PROVIDER.signature_verification_algorithms.mapping.iter())
        .find(|(scheme, _)| *scheme == signed.scheme)
        .ok_or(PeerMisbehaved::SignedHandshakeWithUnadvertisedSigScheme)?;
    let algorithm = algorithms.iter().find(|algorithm| is_for_key(**algorithm, &key));
    match algorithm.map(|found| found.verify_signature(&key.subject_public_key.data, message, signed.signature())) {
        Some(Ok(())) => Ok(HandshakeSignatureValid::assertion()),
        Some(Err(_)) | None => Err(CertificateError::BadSignature.into()),
    }
}

/// Verifies the signature by which the peer of a TLS 1.3 handshake proves that it has the key of `leaf`.
pub fn verify_tls13_signature(
    message: &[u8],
    leaf: &CertificateDer<'_>,
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, Error> {
    let key = leaf_key(leaf)?.raw.into();
    verify_tls13_signature_with_raw_key(message, &key, signed, &PROVIDER.signature_verification_algorithms)
}

/// The schemes that [`verify_tls12_signature`] and [`verify_tls13_signature`] accept.
pub fn signature_schemes() -> Vec<SignatureScheme> {
    PROVIDER.signature_verification_algorithms.supported_schemes()
}

/// Verifies that the key of `issuer` has signed `child`.
pub(crate) fn check_signature(child: &Certificate<'_>, issuer: &Certificate<'_>) -> Result<(), VerifyError> {
    let key = issuer.x509.public_key();
    let algorithm_id = sequence_contents(child.x509.as_raw()).nth(1);
    let mut algorithms = (PROVIDER.signature_verification_algorithms.all.iter())
        .filter(|algorithm| Some(&*algorithm.signature_alg_id()) == algorithm_id)
        .peekable();
    if algorithms.peek().is_none() || !KEY_TYPES.contains(&key.algorithm.algorithm) {
        let oid = &child.x509.signature_algorithm.algorithm;
        let is_sha1 = SHA1_SIGNATURES.contains(&oid.to_id_string().as_str());
        let algorithm = if is_sha1 { "SHA-1".into() } else { oid_name(oid) };
        return Err(VerifyError::UnsupportedSignature { certificate: child.in_chain(), algorithm });
    }
    let algorithm = algorithms.find(|algorithm| is_for_key(**algorithm, key)).ok_or(VerifyError::UnknownIssuer)?;
    check_strength(key, || issuer.in_chain())?;
    let signed = child.x509.tbs_certificate.as_ref();
    algorithm
        .verify_signature(&key.subject_public_key.data, signed, &child.x509.signature_value.data)
        .map_err(|_| VerifyError::UnknownIssuer)
}

fn leaf_key(leaf: &[u8]) -> Result<SubjectPublicKeyInfo<'_>, VerifyError> {
    let (_, parsed) = X509Certificate::from_der(leaf)
        .map_err(|error| VerifyError::Malformed { certificate: InChain::Leaf, problem: error.to_string() })?;
    let key = parsed.tbs_certificate.subject_pki;
    check_strength(&key, || InChain::Leaf)?;
    Ok(key)
}

/// Fails for a short RSA key. The provider refuses one too, but reports it as a bad signature or a bad key file.
fn check_strength(key: &SubjectPublicKeyInfo<'_>, owner: impl FnOnce() -> InChain) -> Result<(), VerifyError> {
    let Ok(PublicKey::RSA(rsa)) = key.parsed() else { return Ok(()) };
    let bits = BigUint::from_bytes_be(rsa.modulus).bits() as usize;
    if bits.next_multiple_of(8) < MIN_RSA_BITS {
        return Err(VerifyError::WeakKey { certificate: owner(), bits });
    }
    Ok(())
}

fn is_for_key(algorithm: &dyn SignatureVerificationAlgorithm, key: &SubjectPublicKeyInfo<'_>) -> bool {
    sequence_contents(key.raw).next() == Some(&*algorithm.public_key_alg_id())
}

/// The types of key whose signatures Go verifies. The provider may know more.
const KEY_TYPES: [Oid<'static>; 3] = [OID_PKCS1_RSAENCRYPTION, OID_KEY_TYPE_EC_PUBLIC_KEY, OID_SIG_ED25519];
/// SHA-1 with RSA, and SHA-1 with ECDSA.
const SHA1_SIGNATURES: [&str; 2] = ["1.2.840.113549.1.1.5", "1.2.840.10045.4.1"];
const MIN_RSA_BITS: usize = 2048;

static PROVIDER: LazyLock<CryptoProvider> = LazyLock::new(rustls::crypto::aws_lc_rs::default_provider);
