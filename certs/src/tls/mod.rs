//! The rustls settings of the tunnel's two ends and of the other TLS listeners.
//!
//! Session resumption is off everywhere. A resumed session presents and verifies no certificate, so it would rely on
//! one from an earlier session, which may have expired or been replaced since.

pub(crate) mod unverified;

mod client_verifier;
mod verify;

use std::sync::Arc;

use hookway_x509::VerifyError;
use rustls::client::{Resumption, WantsClientCert};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::version::TLS13;
use rustls::{ClientConfig, ConfigBuilder, Error, ServerConfig};

pub use self::client_verifier::ClientVerifier;
use self::client_verifier::RequireClient;
pub(crate) use self::verify::AgentVerifier;
use self::verify::{GatewayVerifier, KeyPossessionVerifier};
use crate::crypto::provider;
pub use crate::deprecated::in_tls::*;
use crate::identity::Identity;
use crate::trust::TrustBundle;

/// The DNS name in every gateway's certificate. Agents verify this name, whichever address they dial and
/// whichever name they send by SNI.
pub const GATEWAY_NAME: &str = "hookway-gateway";
/// The ALPN protocol of a tunnel. A later version of the protocol would get a new name, offered beside this one.
pub const TUNNEL_ALPN: &[u8] = b"hookway-tunnel/1";
/// The ALPN protocol with which an agent asks for its certificate, on the same port as the tunnel.
pub const ENROLMENT_ALPN: &[u8] = b"hookway-enrol/1";
/// The ALPN protocol of a further connection that a gateway has asked an agent for, on the same port as the tunnel.
pub const DEDICATED_ALPN: &[u8] = b"hookway-dedicated/1";

/// Builds the settings with which an agent dials a gateway. `protocol` is one of the ALPN protocols above.
pub fn agent_config(
    trust: &TrustBundle,
    identity: Option<&Identity>,
    protocol: &[u8],
) -> Result<Arc<ClientConfig>, String> {
    let builder = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])
        .map_err(|error| error.to_string())?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(GatewayVerifier::new(trust)?));
    Ok(finish_client(builder, identity, protocol))
}

/// Describes why a handshake with any of this crate's settings failed.
///
/// If the peer's certificate was refused, this is the reason alone, without the prefix that rustls would add.
pub fn handshake_failure(error: &std::io::Error) -> String {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(Error::General(reason)) => reason.clone(),
        inner => inner.and_then(VerifyError::find).map_or_else(|| error.to_string(), ToString::to_string),
    }
}

/// Builds the settings of a gateway's tunnel listener.
///
/// The handshake proves only that a client has the key of the certificate that it sent, if it sent one. Which CA must
/// have signed that certificate depends on the ALPN protocol, so the caller must pass the chain to the
/// right verifier. Verifying after the handshake also lets the gateway tell a refused agent why.
pub(crate) fn gateway_config(identity: &Identity) -> Result<Arc<ServerConfig>, String> {
    let config = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])
        .map_err(|error| error.to_string())?
        .with_client_cert_verifier(Arc::new(KeyPossessionVerifier))
        .with_cert_resolver(identity.resolver());
    Ok(finish_server(config, &[TUNNEL_ALPN, ENROLMENT_ALPN, DEDICATED_ALPN]))
}

/// Verifies a gateway's own certificate as an agent would.
pub(crate) fn verify_gateway_identity(identity: &Identity, trust: &TrustBundle) -> Result<(), String> {
    GatewayVerifier::new(trust)?.verify(identity.chain(), GATEWAY_NAME)
}

/// Builds the settings of an ordinary TLS server. With `clients`, each client must pass that verifier.
pub(crate) fn server_config(
    identity: &Identity,
    clients: Option<ClientVerifier>,
    alpn: &[&[u8]],
) -> Result<Arc<ServerConfig>, String> {
    let verifier =
        clients.map_or_else(WebPkiClientVerifier::no_client_auth, |clients| Arc::new(RequireClient(clients)));
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(identity.resolver());
    Ok(finish_server(config, alpn))
}

fn finish_client(
    builder: ConfigBuilder<ClientConfig, WantsClientCert>,
    identity: Option<&Identity>,
    alpn: &[u8],
) -> Arc<ClientConfig> {
    let mut config = match identity {
        Some(identity) => builder.with_client_cert_resolver(identity.resolver()),
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![alpn.into()];
    config.resumption = Resumption::disabled();
    Arc::new(config)
}

fn finish_server(mut config: ServerConfig, alpn: &[&[u8]]) -> Arc<ServerConfig> {
    config.alpn_protocols = alpn.iter().map(|protocol| protocol.to_vec()).collect();
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Arc::new(config)
}
