//! The reasons for which a certificate is refused.

use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use rustls::{CertificateError, OtherError};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

/// Why a peer's certificate chain is refused. It is displayed as a clause in which "it" is the peer.
///
/// Text from a certificate is quoted and escaped, so the message is safe to log.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum VerifyError {
    #[error("its certificate is from a CA that is not trusted here")]
    UnknownIssuer,
    #[error(
        "{certificate} is valid from {} to {}, and this host's clock says {}",
        rfc3339(not_before),
        rfc3339(not_after),
        rfc3339(now)
    )]
    NotCurrent { certificate: InChain, not_before: SystemTime, not_after: SystemTime, now: SystemTime },
    /// `valid_for` has the certificate's first few DNS names and IP addresses.
    #[error("its certificate is not for {name}; its subject alternative names are {valid_for:?}")]
    WrongName { name: String, valid_for: Vec<String> },
    #[error("{certificate} has an extended key usage that lacks {usage}")]
    WrongUsage { certificate: InChain, usage: &'static str },
    #[error("{certificate} may not sign certificates, because {reason}")]
    NotCa { certificate: InChain, reason: &'static str },
    #[error("{certificate} has a path length constraint that allows only {limit} CAs below it")]
    PathTooLong { certificate: InChain, limit: u32 },
    #[error("{certificate} has name constraints that do not allow {name:?}")]
    NameNotAllowed { certificate: InChain, name: String },
    /// Go evaluates the policies in this case, and may accept the chain.
    #[error("{certificate} has requireExplicitPolicy, which Hookway does not support; issue it again without that")]
    ExplicitPolicy { certificate: InChain },
    #[error("{certificate} has the critical extension {oid}, in a form that Kubernetes does not support")]
    UnsupportedExtension { certificate: InChain, oid: String },
    /// Go accepts a key of 1024 bits or more.
    #[error(
        "{certificate} has an RSA key of {bits} bits, which is too weak; issue it again with a key from \
         `openssl genrsa 2048`"
    )]
    WeakKey { certificate: InChain, bits: usize },
    #[error(
        "{certificate} is signed by a method that is not accepted ({algorithm}); sign it with SHA-256 or better, and \
         with an RSA, P-256, P-384, P-521 or Ed25519 key"
    )]
    UnsupportedSignature { certificate: InChain, algorithm: String },
    #[error("{certificate} is malformed: {problem}")]
    Malformed { certificate: InChain, problem: String },
    #[error("its certificate chain is too complex to verify")]
    TooComplex,
}

/// Which certificate of a chain an error is about.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum InChain {
    Leaf,
    /// The intermediate or root with this subject.
    Ca(String),
}

impl VerifyError {
    /// Whether the chain is refused only by one of the rules that are stricter here, so that Go may accept it.
    pub fn may_pass_in_go(&self) -> bool {
        matches!(self, Self::ExplicitPolicy { .. } | Self::WeakKey { bits: 1024.., .. })
    }

    /// Returns the reason inside the error of a handshake that this crate has failed.
    pub fn find(error: &rustls::Error) -> Option<&Self> {
        match error {
            rustls::Error::InvalidCertificate(CertificateError::Other(OtherError(inner))) => inner.downcast_ref(),
            _ => None,
        }
    }
}

impl From<VerifyError> for rustls::Error {
    fn from(error: VerifyError) -> Self {
        CertificateError::Other(OtherError(Arc::new(error))).into()
    }
}

impl fmt::Display for InChain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Leaf => f.write_str("its certificate"),
            Self::Ca(subject) => write!(f, "the issuer {subject:?}"),
        }
    }
}

fn rfc3339(time: &SystemTime) -> String {
    OffsetDateTime::from(*time).truncate_to_second().format(&Rfc3339).unwrap_or_default()
}
