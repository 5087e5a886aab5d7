//! The names that earlier releases exported. Each forwards to its replacement, and Hookway itself uses none of them.

#![allow(deprecated)]

use std::path::Path;
use std::time::SystemTime;

use hookway_cluster::membership::{LeaseAnnotations, Peer};
use rustls::pki_types::CertificateDer;

use crate::rotation::RotationProgress;
use crate::{
    Authority, CaKind, CertOptions, CertState, CertStore, Identity, KeyAndCsr, TrustBundle, Validity, VerifiedAgent,
};

#[deprecated(note = "renamed to `VerifiedAgent`")]
pub type Agent = VerifiedAgent;

#[deprecated(note = "renamed to `Identity`")]
pub type Pair = Identity;

#[deprecated(note = "renamed to `CaKind`")]
pub type Purpose = CaKind;

#[deprecated(note = "renamed to `CertStore`")]
pub type Source = CertStore;

#[deprecated(note = "renamed to `TrustBundle`")]
pub type Trust = TrustBundle;

#[deprecated(note = "renamed to `CertOptions`")]
pub type Wanted = CertOptions;

impl CertState {
    #[deprecated(note = "renamed to `certificate_status`")]
    pub fn status(&self) -> serde_json::Value {
        serde_json::to_value(self.certificate_status()).unwrap_or_default()
    }
}

impl CertStore {
    #[deprecated(note = "renamed to `dir`")]
    pub fn folder(path: &Path, kind: CaKind) -> Self {
        Self::dir(path, kind)
    }

    #[deprecated(note = "renamed to `provided`")]
    pub fn given(certificate: &Path, key: &Path, roots: &Path) -> Self {
        Self::provided(certificate, key, roots)
    }

    #[deprecated(note = "renamed to `read_authority`")]
    pub async fn inspect(&mut self) -> Result<Option<Authority>, String> {
        self.read_authority().await
    }

    #[deprecated(note = "renamed to `read_or_create_authority`")]
    pub async fn authority(&mut self) -> Result<Authority, String> {
        self.read_or_create_authority().await
    }

    #[deprecated(note = "renamed to `import_if_absent`")]
    pub async fn adopt(&mut self, other: &mut Self) -> Result<(), String> {
        self.import_if_absent(other).await
    }
}

impl Identity {
    #[deprecated(note = "renamed to `KeyAndCsr::generate`")]
    pub fn request() -> Result<(String, String), String> {
        KeyAndCsr::generate().map(|new| (new.key_pem, new.csr_pem))
    }
}

impl RotationProgress {
    #[deprecated(note = "renamed to `to_annotations`")]
    pub fn facts(&self) -> LeaseAnnotations {
        self.to_annotations()
    }

    #[deprecated(note = "renamed to `from_peer`")]
    pub fn of(peer: &Peer) -> Self {
        Self::from_peer(peer)
    }
}

impl TrustBundle {
    #[deprecated(note = "use `parse`, whose error is a whole sentence")]
    pub fn from_pem(pem: &[u8]) -> Result<Self, String> {
        Self::parse("", pem).map_err(without_name)
    }
}

impl Validity {
    #[deprecated(note = "use `parse`, whose error is a whole sentence")]
    pub fn of_der(certificate: &CertificateDer<'_>) -> Result<Self, String> {
        Self::parse("", certificate).map_err(without_name)
    }

    #[deprecated(note = "use `ensure_current`, whose error is a whole sentence")]
    pub fn check(&self, now: SystemTime) -> Result<(), String> {
        self.ensure_current("", now).map_err(without_name)
    }
}

/// Removes the space that follows an empty name, which leaves the fragment that released callers put a name before.
fn without_name(message: String) -> String {
    message.trim_start().into()
}

/// Re-exported by [`crate::published`].
pub(crate) mod in_published {
    #[deprecated(note = "renamed to `PublishContext`")]
    pub type Standing<'a> = crate::published::PublishContext<'a>;
}

/// Re-exported by [`crate::rotation`].
pub(crate) mod in_rotation {
    #[deprecated(note = "renamed to `RotationProgress`")]
    pub type Progress = crate::rotation::RotationProgress;
}

/// Re-exported by [`crate::tls`].
pub(crate) mod in_tls {
    use std::sync::Arc;

    use rustls::ClientConfig;

    use crate::{Identity, TrustBundle, tls};

    #[deprecated(note = "renamed to `ClientVerifier`")]
    pub type ClientCheck = tls::ClientVerifier;

    #[deprecated(note = "renamed to `TUNNEL_ALPN`")]
    pub const TUNNEL: &[u8] = tls::TUNNEL_ALPN;

    #[deprecated(note = "renamed to `ENROLMENT_ALPN`")]
    pub const ENROLMENT: &[u8] = tls::ENROLMENT_ALPN;

    #[deprecated(note = "renamed to `agent_config`")]
    pub fn agent(
        trust: &TrustBundle,
        identity: Option<&Identity>,
        protocol: &[u8],
    ) -> Result<Arc<ClientConfig>, String> {
        tls::agent_config(trust, identity, protocol)
    }

    #[deprecated(note = "renamed to `handshake_failure`")]
    pub fn plain_words(error: &std::io::Error) -> String {
        tls::handshake_failure(error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_are_still_the_fragments_that_released_callers_expect() {
        assert_eq!(Trust::from_pem(b"").unwrap_err(), "holds no PEM certificate");
        assert!(Validity::of_der(&vec![0].into()).unwrap_err().starts_with("is not a certificate"));
        let validity = Authority::in_memory().unwrap().root.validity;
        assert!(validity.check(SystemTime::UNIX_EPOCH).unwrap_err().starts_with("is valid from"));
    }
}
