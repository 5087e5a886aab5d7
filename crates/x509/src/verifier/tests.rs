//! What needs no oracle. The end-to-end tests of enrolment compare the rules with those of a real API server.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, ClientConnection, Connection, ServerConfig, ServerConnection, SupportedProtocolVersion};

use super::*;
use crate::certified_key;

type Issued = CertifiedIssuer<'static, KeyPair>;

#[test]
fn a_pinned_certificate_is_trusted_without_its_ca() {
    let leaf = issue("leaf", Some(&issue("root", None)));
    assert_eq!(verify(&leaf, leaf.der(), &[]), Ok(()));
}

#[test]
fn a_ca_with_the_same_name_and_another_key_is_not_trusted() {
    let leaf = issue("leaf", Some(&issue("root", None)));
    assert_eq!(verify(&issue("root", None), leaf.der(), &[]), Err(VerifyError::UnknownIssuer));
}

#[test]
fn a_root_that_the_peer_sends_is_not_trusted() {
    let own_root = issue("root", None);
    let leaf = issue("leaf", Some(&own_root));
    assert_eq!(verify(&issue("root", None), leaf.der(), &[own_root.der().clone()]), Err(VerifyError::UnknownIssuer));
}

#[test]
fn a_wrong_name_is_reported_with_the_right_ones() {
    let leaf = issue("leaf", None);
    let name = "other.test".try_into().unwrap();
    let error = Verifier::new([leaf.der().clone()]).verify_server(leaf.der(), &[], &name, SystemTime::now());
    assert_eq!(
        error.unwrap_err().to_string(),
        r#"its certificate is not for other.test; its subject alternative names are ["api.test"]"#
    );
}

#[test]
fn a_certificate_with_any_byte_changed_is_refused() {
    let root = issue("root", None);
    let intermediate = issue("intermediate", Some(&root));
    let leaf = issue("leaf", Some(&intermediate));
    assert_eq!(verify(&root, leaf.der(), &[intermediate.der().clone()]), Ok(()));
    let signed = X509Certificate::from_der(intermediate.der()).unwrap().1.tbs_certificate.as_ref().len();
    let header = 4;
    for index in header..header + signed {
        for flipped in [0x01, 0x80] {
            let mut changed = intermediate.der().to_vec();
            changed[index] ^= flipped;
            assert!(verify(&root, leaf.der(), &[changed.into()]).is_err(), "byte {index}");
        }
    }
}

#[test]
fn the_search_is_bounded() {
    let decoys: Vec<_> = (0..101).map(|_| issue("intermediate", None).der().clone()).collect();
    let leaf = issue("leaf", Some(&issue("intermediate", None)));
    assert_eq!(verify(&issue("root", None), leaf.der(), &decoys), Err(VerifyError::TooComplex));
}

#[test]
fn a_handshake_needs_the_key_of_the_certificate() {
    let [server, other] = [(); 2].map(|()| issue("server", None));
    for version in [&TLS12, &TLS13] {
        assert_eq!(handshake(&server, identity(&server), version), Ok(()));
        let without_key = CertifiedKey::new(vec![server.der().clone()], identity(&other).key);
        assert_eq!(handshake(&server, without_key, version), Err(rustls::CertificateError::BadSignature.into()));
    }
}

#[test]
fn the_reason_can_be_found_in_the_error_of_a_handshake() {
    let error = handshake(&issue("root", None), identity(&issue("server", None)), &TLS13).unwrap_err();
    assert_eq!(VerifyError::find(&error), Some(&VerifyError::UnknownIssuer));
}

#[test]
fn a_key_is_not_paired_with_another_certificate() {
    let [one, other] = [(); 2].map(|()| issue("client", None));
    let error = certified_key(vec![one.der().clone()], private_key(&other)).unwrap_err();
    assert_eq!(error, rustls::InconsistentKeys::KeyMismatch.into());
}

/// Makes a certificate for `api.test` that has `CA:TRUE`. Without an `issuer`, it is self-signed.
fn issue(name: &str, issuer: Option<&Issued>) -> Issued {
    let mut params = CertificateParams::new(["api.test".into()]).unwrap();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let key = KeyPair::generate().unwrap();
    match issuer {
        Some(issuer) => CertifiedIssuer::signed_by(params, key, issuer).unwrap(),
        None => CertifiedIssuer::self_signed(params, key).unwrap(),
    }
}

fn verify(root: &Issued, leaf: &CertificateDer<'_>, intermediates: &[CertificateDer<'_>]) -> Result<(), VerifyError> {
    let name = "api.test".try_into().unwrap();
    Verifier::new([root.der().clone()]).verify_server(leaf, intermediates, &name, SystemTime::now())
}

fn private_key(issued: &Issued) -> PrivateKeyDer<'static> {
    issued.key().serialize_der().try_into().unwrap()
}

fn identity(issued: &Issued) -> CertifiedKey {
    certified_key(vec![issued.der().clone()], private_key(issued)).unwrap()
}

/// Runs a handshake in memory, between a client that trusts `root` and a server that presents `server`.
fn handshake(
    root: &Issued,
    server: CertifiedKey,
    version: &'static SupportedProtocolVersion,
) -> Result<(), rustls::Error> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let client = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[version])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier::new([root.der().clone()])))
        .with_no_client_auth();
    let server = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[version])?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(server)));
    let mut sender = Connection::from(ClientConnection::new(client.into(), "api.test".try_into().unwrap())?);
    let mut receiver = Connection::from(ServerConnection::new(server.into())?);
    while sender.wants_write() {
        let mut flight = Vec::new();
        sender.write_tls(&mut flight).unwrap();
        let mut unread = flight.as_slice();
        while !unread.is_empty() {
            receiver.read_tls(&mut unread).unwrap();
            receiver.process_new_packets()?;
        }
        std::mem::swap(&mut sender, &mut receiver);
    }
    assert!(!sender.is_handshaking() && !receiver.is_handshaking());
    Ok(())
}
