use std::sync::Arc;

use arc_swap::ArcSwapOption;
use rustls::ServerConfig;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::inspect::{Validity, rfc3339};

/// Trust roots and ready-made TLS settings. It is replaced as a whole, so its parts always fit each other.
pub struct CertState {
    /// What a client must trust, as PEM.
    pub roots_pem: String,
    pub ca_fingerprint: String,
    pub ca_validity: Validity,
    pub leaf_validity: Validity,
    pub injector: Option<Arc<ServerConfig>>,
}

impl CertState {
    /// The public facts, for `/status`.
    pub fn status(&self) -> Value {
        json!({
            "ca": self.ca_fingerprint,
            "caExpires": rfc3339(self.ca_validity.not_after),
            "leafExpires": rfc3339(self.leaf_validity.not_after),
        })
    }
}

/// A handle on the latest [`CertState`]. Reading it takes no lock.
#[derive(Clone, Default)]
pub struct Certs {
    state: Arc<ArcSwapOption<CertState>>,
    announce: watch::Sender<()>,
}

impl Certs {
    /// `None` until there is a CA.
    pub fn state(&self) -> Option<Arc<CertState>> {
        self.state.load_full()
    }

    /// The state, once there is one.
    pub async fn ready(&self) -> Arc<CertState> {
        let mut changes = self.changes();
        loop {
            if let Some(state) = self.state() {
                return state;
            }
            // This handle holds a sender, so the channel cannot close.
            let _ = changes.changed().await;
        }
    }

    /// Signals each new state.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.announce.subscribe()
    }

    pub(crate) fn publish(&self, state: CertState) {
        self.state.store(Some(Arc::new(state)));
        self.announce.send_replace(());
    }
}
