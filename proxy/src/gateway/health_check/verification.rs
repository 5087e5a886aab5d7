//! Judging the certificates that a webhook presented, as the API server would.

use std::sync::LazyLock;
use std::time::SystemTime;

use hookway_cluster::callers::VerifiedCall;
use hookway_cluster::status::FailureCode;
use hookway_x509::Verifier;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};

use super::certificate::Presented;
use super::records::{FailureRecord, Verdict};

/// Whether the API server would complete its TLS handshake for `call` with the `server` that has `presented` this.
pub(super) fn verify(call: &VerifiedCall, presented: &Presented, server: &str) -> Verdict {
    let refused = |problem: &str| {
        let reason = format!("the API server would not trust {server}: {problem}");
        Verdict::Down(FailureRecord::new(FailureCode::CertificateRefused, reason))
    };
    if let Some(bundle) = &call.ca_bundle {
        let from_bundle = Verifier::new(CertificateDer::pem_slice_iter(bundle).flatten());
        let verifier = if bundle.is_empty() { &*SYSTEM_ROOTS } else { &from_bundle };
        if from_bundle.is_empty() && !bundle.is_empty() {
            return refused("the caBundle holds no certificate");
        }
        let Ok(name) = ServerName::try_from(call.server_name()) else { return refused("its name is not valid") };
        match verifier.verify_server(&presented.leaf, &presented.intermediates, &name, SystemTime::now()) {
            Ok(()) => {}
            Err(error) if error.may_pass_in_go() => return Verdict::Unknown(format!("at {server}, {error}")),
            Err(hookway_x509::VerifyError::UnknownIssuer) if bundle.is_empty() => {
                return refused("there is no caBundle, and its certificate is not from one of the system's CAs");
            }
            Err(hookway_x509::VerifyError::UnknownIssuer) => {
                return refused("its certificate is not from a CA in the caBundle");
            }
            Err(error) => return refused(&error.to_string()),
        }
    }
    if presented.has_refused_us && !call.is_aggregated {
        return Verdict::Unknown(format!("{server} ended the TLS handshake, and may want a client certificate"));
    }
    Verdict::Up
}

/// Why the API server would not trust the `server` that has `presented` this for `call`, if that is known.
pub(in crate::gateway) fn distrust(call: &VerifiedCall, presented: &Presented, server: &str) -> Option<String> {
    match verify(call, presented, server) {
        Verdict::Down(failure) => Some(failure.reason),
        Verdict::Up | Verdict::Unknown(_) => None,
    }
}

/// The roots for a webhook that has no `caBundle`. As in Go, they are read once, when they are first needed.
static SYSTEM_ROOTS: LazyLock<Verifier> =
    LazyLock::new(|| Verifier::new(rustls_native_certs::load_native_certs().certs));
