//! How the API server verifies the server behind each Service port that it calls.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock, Mutex};

use hookway_base::lock;

use crate::model::Key;

/// One call to a Service port, with the name and the roots by which the API server verifies the server.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct VerifiedCall {
    pub service: Key,
    pub port: u16,
    /// The host of the URL, if the call is configured by a URL and not by a Service reference.
    pub url_host: Option<Box<str>>,
    /// The PEM roots. They are empty if the system's roots apply, and `None` if nothing is verified.
    pub ca_bundle: Option<Arc<[u8]>>,
    /// Whether the call is to an aggregated API, to which the API server shows a client certificate.
    pub is_aggregated: bool,
}

impl VerifiedCall {
    /// The name that the API server sends as the SNI, and expects the certificate to have.
    pub fn server_name(&self) -> String {
        self.url_host.as_deref().map_or_else(|| self.service.service_dns_name(), Into::into)
    }
}

/// Returns a shared copy of `bundle`. An operator can have hundreds of CRDs that all carry the same one.
pub(crate) fn intern_bundle(bundle: &[u8]) -> Arc<[u8]> {
    static INTERNED: LazyLock<Mutex<HashSet<Arc<[u8]>>>> = LazyLock::new(Mutex::default);
    let mut interned = lock(&INTERNED);
    if let Some(shared) = interned.get(bundle) {
        return shared.clone();
    }
    interned.retain(|other| Arc::strong_count(other) > 1);
    let shared = Arc::<[u8]>::from(bundle);
    interned.insert(shared.clone());
    shared
}
