//! Reading the certificates and keys that a kubeconfig holds or names.
//!
//! Go is tolerant of PEM: it skips text and blocks that it cannot use, and tells a key's format by its content.

use std::path::Path;

use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, Engine, GeneralPurpose, GeneralPurposeConfig};
use hookway_base::files::FileError;
use hookway_x509::VerifyError;
use kube::config::AuthInfo;
use pem::{EncodeConfig, LineEnding, Pem};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use secrecy::ExposeSecret;

/// A client's certificate chain, leaf first, and its private key. They have not been checked against each other.
pub(super) struct KeyPair {
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
}

impl KeyPair {
    /// Reads the client certificate of `user`, if there is one. A key without a certificate is ignored.
    pub(super) fn of_user(user: &AuthInfo) -> Result<Option<Self>, String> {
        let inline = user.client_certificate_data.as_deref();
        let Some(chain) = read_field("client-certificate", inline, user.client_certificate.as_deref())? else {
            return Ok(None);
        };
        let inline = user.client_key_data.as_ref().map(ExposeSecret::expose_secret);
        let key = read_field("client-key", inline, user.client_key.as_deref())?
            .ok_or("the user has a client certificate, but neither client-key nor client-key-data")?;
        Self::parse(&chain, &key).map(Some)
    }

    pub(super) fn parse(chain_pem: &[u8], key_pem: &[u8]) -> Result<Self, String> {
        let chain = certificates(chain_pem);
        if chain.is_empty() {
            return Err(format!("the client certificate {NO_CERTIFICATE}"));
        }
        let block = blocks(key_pem).into_iter().find(|block| block.tag().ends_with("PRIVATE KEY"));
        let block = block.ok_or("the client key has no PEM block of a PRIVATE KEY")?;
        if block.tag().starts_with("ENCRYPTED") || block.headers().get("DEK-Info").is_some() {
            return Err("the client key has a passphrase; remove it with `openssl pkey -in KEY -out NEW_KEY`".into());
        }
        let key = PrivateKeyDer::try_from(block.into_contents()).map_err(|_| UNSUPPORTED_KEY)?;
        Ok(Self { chain, key })
    }

    /// Checks that the key belongs to the certificate, and prepares both for TLS.
    pub(super) fn certified(self) -> Result<CertifiedKey, String> {
        hookway_x509::certified_key(self.chain, self.key).map_err(|error| match (VerifyError::find(&error), &error) {
            (Some(reason), _) => format!("the user is refused, because {reason}"),
            (None, rustls::Error::InconsistentKeys(_)) => "the client key is not that of the client certificate".into(),
            (None, _) => UNSUPPORTED_KEY.into(),
        })
    }

    /// The chain and the key as PEM that any reader accepts.
    pub(super) fn to_pem(&self) -> (Vec<u8>, Vec<u8>) {
        let encode = |blocks: &[Pem]| {
            pem::encode_many_config(blocks, EncodeConfig::new().set_line_ending(LineEnding::LF)).into_bytes()
        };
        let chain: Vec<_> = self.chain.iter().map(|der| Pem::new("CERTIFICATE", der.to_vec())).collect();
        let label = match self.key {
            PrivateKeyDer::Pkcs1(_) => "RSA PRIVATE KEY",
            PrivateKeyDer::Sec1(_) => "EC PRIVATE KEY",
            _ => "PRIVATE KEY",
        };
        (encode(&chain), encode(&[Pem::new(label, self.key.secret_der())]))
    }
}

/// Reads a field that has two forms: `base64` from `NAME-data`, or else the file at `path` from `NAME`.
pub(super) fn read_field(name: &str, base64: Option<&str>, path: Option<&str>) -> Result<Option<Vec<u8>>, String> {
    match (base64, path.map(Path::new)) {
        (Some(base64), _) => BASE64.decode(base64.split_whitespace().collect::<String>()).map(Some).map_err(|_| {
            format!("{name}-data is not base64; it must hold what `base64 -w0 FILE` prints for the PEM file")
        }),
        (None, Some(path)) => {
            std::fs::read(path).map(Some).map_err(|error| format!("{name} {}", FileError::io(path, &error)))
        }
        (None, None) => Ok(None),
    }
}

/// The certificates in `pem`, in their order.
pub(super) fn certificates(pem: &[u8]) -> Vec<CertificateDer<'static>> {
    let blocks = blocks(pem).into_iter().filter(|block| block.tag() == "CERTIFICATE");
    blocks.map(|block| block.into_contents().into()).collect()
}

/// The end of the message for a field in which [`certificates`] finds none.
pub(super) const NO_CERTIFICATE: &str =
    "has no PEM block of a CERTIFICATE; if it is DER, convert it with `openssl x509 -inform der -in FILE`";

/// The well-formed blocks in `pem`. A block begins only at the start of a line, so one can be commented out.
fn blocks(pem: &[u8]) -> Vec<Pem> {
    let text = String::from_utf8_lossy(pem).replace('\u{feff}', "");
    let text: String = text.lines().flat_map(|line| ["\n", line.trim()]).collect();
    text.split("\n-----BEGIN ").skip(1).filter_map(|rest| pem::parse(format!("-----BEGIN {rest}\n")).ok()).collect()
}

const UNSUPPORTED_KEY: &str = "the client key is not RSA of 2048 to 8192 bits with two primes, P-256, P-384, P-521 or \
                               Ed25519; issue the certificate again with a key from `openssl genrsa 2048`";

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent),
);
