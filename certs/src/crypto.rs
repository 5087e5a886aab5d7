//! The cryptography that the rest of this crate shares, all of it from AWS-LC.

use std::sync::{Arc, LazyLock};

use aws_lc_rs::digest::{SHA256, digest};
use rustls::crypto::CryptoProvider;

/// The first 8 bytes of the SHA-256 digest of `bytes`, in hex.
///
/// That is enough to tell keys or files apart, and short enough to compare by eye.
pub fn fingerprint(bytes: &[u8]) -> String {
    digest(&SHA256, bytes).as_ref().iter().take(8).map(|byte| format!("{byte:02x}")).collect()
}

/// The rustls provider that every TLS configuration here is built with.
pub(crate) fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> =
        LazyLock::new(|| rustls::crypto::aws_lc_rs::default_provider().into());
    PROVIDER.clone()
}
