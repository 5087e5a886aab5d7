//! Verifies X.509 certificates by the rules of Go's crypto/x509, which kubectl and the API server use.
//!
//! rustls verifies with webpki, whose rules are those of the public web. It refuses certificates that many clusters
//! have: those of X.509 version 1, leaves with `CA:TRUE`, and a server's own certificate used as the root. It also
//! ignores a root's expiry, key usages and path length, which Go enforces. So wherever Hookway must agree with
//! Kubernetes about a certificate, it asks the [`Verifier`] instead.
//!
//! Parsing is left to x509-parser, and cryptography to rustls's provider. The rules are those of Go 1.25, and stricter
//! in three ways. RSA keys shorter than 2048 bits are refused, and so is the curve P-224. So is a chain that demands an
//! explicit certificate policy, because policies are not evaluated.

mod certificate;
mod error;
mod host_name;
mod key;
mod name_constraints;
mod path;
mod verifier;

pub use certificate::attribute_text;
pub use error::{InChain, VerifyError};
pub use key::{certified_key, signature_schemes, verify_tls12_signature, verify_tls13_signature};
pub use verifier::Verifier;
