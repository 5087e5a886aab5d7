//! Signing certificates with a CA's key, under the CA's exact name.
//!
//! Verifiers compare an issuer's name with its CA's subject byte for byte. rcgen keeps a name as a map, so it cannot
//! write one that repeats an attribute, such as `DC=example, DC=office`, or that has a multi-valued RDN. It therefore
//! only drafts each certificate, and the name is replaced before the certificate is signed.

use std::time::SystemTime;

use rcgen::{CertificateParams, Issuer, KeyIdMethod, KeyPair, PublicKeyData, SignatureAlgorithm, SigningKey};
use rustls::pki_types::CertificateDer;
use x509_parser::prelude::{ParsedExtension, X509Version};

use crate::ca_files::{CaFiles, KeyPairNames};
use crate::trust::Root;
use crate::x509;

/// A CA's private key, and what the certificates that it signs must say about their issuer.
pub(crate) struct Signer {
    key: KeyPair,
    /// The CA's subject, as DER.
    name: Vec<u8>,
    /// The CA's subject key identifier, if it has one.
    key_id: Option<Vec<u8>>,
}

impl Signer {
    /// Loads a CA's key and its certificate. The certificate file may be a chain, from which the key's own is picked.
    ///
    /// A renewed certificate may have been added beside the old one. The one that is valid at `now` is then preferred,
    /// and after that the one that lasts longer.
    pub(crate) fn load(files: &CaFiles, names: KeyPairNames, now: SystemTime) -> Result<(Root, Self), String> {
        let KeyPairNames { certificate: certificate_file, key: key_file } = names;
        let file = |name: &str| files.get(name).ok_or_else(|| format!("{name} is missing"));
        let key = x509::private_key(file(key_file)?)
            .and_then(|der| KeyPair::try_from(&der).ok())
            .ok_or_else(|| format!("{key_file} is not an unencrypted PEM key of type {KEY_TYPES}"))?;
        let has_key = |root: &Root| {
            let parsed = x509::parse(certificate_file, &root.der);
            parsed.is_ok_and(|parsed| *parsed.public_key().subject_public_key.data == *key.der_bytes())
        };
        let root = (Root::parse_all(certificate_file, file(certificate_file)?)?.into_iter().filter(has_key))
            .max_by_key(|root| (root.validity.ensure_current("it", now).is_ok(), root.validity.not_after))
            .ok_or_else(|| format!("{certificate_file} does not match {key_file}"))?;

        let parsed = x509::parse(certificate_file, &root.der)?;
        // Before version 3, a certificate had no way to say that it is a CA.
        if parsed.version() == X509Version::V3 && !parsed.is_ca() {
            return Err(format!("{certificate_file} is not a CA certificate"));
        }
        let key_id = parsed.extensions().iter().find_map(|extension| match extension.parsed_extension() {
            ParsedExtension::SubjectKeyIdentifier(id) => Some(id.0.to_vec()),
            _ => None,
        });
        let name = parsed.subject().as_raw().to_vec();
        Ok((root, Self { key, name, key_id }))
    }

    /// Signs a certificate with the content in `params`, for the owner of `public_key`.
    pub(crate) fn sign(
        &self,
        mut params: CertificateParams,
        public_key: &impl PublicKeyData,
    ) -> Result<CertificateDer<'static>, rcgen::Error> {
        let mut issuer = CertificateParams::default();
        if let Some(key_id) = &self.key_id {
            issuer.key_identifier_method = KeyIdMethod::PreSpecified(key_id.clone());
            params.use_authority_key_identifier_extension = true;
        }
        let draft = params.signed_by(public_key, &Issuer::new(issuer, DraftKey(&self.key)))?;

        let mut fields = sequence_elements(sequence_elements(draft.der())?[0].as_slice())?;
        fields[ISSUER_FIELD].clone_from(&self.name);
        let to_be_signed = sequence(&fields);
        let signature = self.key.sign(&to_be_signed)?;
        let signature = yasna::construct_der(|writer| writer.write_bitvec_bytes(&signature, signature.len() * 8));
        Ok(sequence(&[to_be_signed, fields.swap_remove(ALGORITHM_FIELD), signature]).into())
    }
}

/// Stands in for a key while rcgen drafts a certificate. It has the key's algorithm, and signs nothing.
struct DraftKey<'a>(&'a KeyPair);

impl PublicKeyData for DraftKey<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.0.der_bytes()
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        self.0.algorithm()
    }
}

impl SigningKey for DraftKey<'_> {
    fn sign(&self, _message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        Ok(Vec::new())
    }
}

fn sequence_elements(der: &[u8]) -> Result<Vec<Vec<u8>>, rcgen::Error> {
    yasna::parse_der(der, |sequence| sequence.collect_sequence_of(|element| element.read_der()))
        .map_err(|_| rcgen::Error::CouldNotParseCertificate)
}

fn sequence(elements: &[Vec<u8>]) -> Vec<u8> {
    yasna::construct_der(|writer| {
        writer.write_sequence(|sequence| elements.iter().for_each(|element| sequence.next().write_der(element)));
    })
}

/// The position of the signature algorithm in a `TBSCertificate` of version 3 (RFC 5280, section 4.1).
const ALGORITHM_FIELD: usize = 2;
/// The position of the issuer's name there.
const ISSUER_FIELD: usize = 3;
const KEY_TYPES: &str = "RSA (2048 to 8192 bits), ECDSA (P-256, P-384 or P-521) or Ed25519";
