//! The egress listener on TCP, for an API server on another host. Clients must present a certificate.

use std::sync::Arc;
use std::time::Duration;

use hookway_base::limits::LogThrottle;
use hookway_certs::{Certs, tls};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tracing::warn;

use super::connection::{self, REQUEST_TIMEOUT};
use crate::gateway::{Gateway, ListenerKind};
use crate::io::stream::TlsConnection;

/// Starts serving CONNECT over mutual TLS until the drain. Clients need a certificate from the CA behind `certs`.
pub fn serve_egress_listener(listener: TcpListener, certs: Certs, gateway: &Arc<Gateway>) {
    let shutdown = gateway.shutdown().clone();
    let stop = async move { shutdown.draining().await };
    let warning_throttle = Arc::new(LogThrottle::once_in(Duration::from_secs(10)));
    gateway.serve_listener("egress listener", listener, stop, move |gateway, stream| {
        serve_connection(gateway, stream, certs.clone(), warning_throttle.clone())
    });
}

async fn serve_connection(gateway: Arc<Gateway>, stream: TcpStream, certs: Certs, warning_throttle: Arc<LogThrottle>) {
    let Ok(peer) = stream.peer_addr() else { return };
    // Anyone can start a handshake, and each one costs a signature, so handshakes are kept off the data path.
    let Ok(accepted) = gateway.background().spawn(accept_tls(stream, certs)).await else { return };
    match accepted {
        Ok(client) => connection::serve(&gateway, ListenerKind::EgressListener, client).await,
        Err(reason) => {
            if warning_throttle.allows(&format!("{} {reason}", peer.ip())) {
                warn!(%peer, "refused an egress client: {reason}; it needs a certificate from `hookway certs issue`");
            }
        }
    }
}

/// Does the TLS handshake with the current certificates. An error is the reason for the log.
async fn accept_tls(stream: TcpStream, certs: Certs) -> Result<TlsConnection, String> {
    let config = certs.state().and_then(|state| state.egress.clone()).ok_or("the listener has no CA yet")?;
    let handshake = TlsAcceptor::from(config).accept(stream);
    let accepted = timeout(REQUEST_TIMEOUT, handshake).await.map_err(|_| "it was too slow")?;
    accepted.and_then(TlsConnection::new).map_err(|error| tls::handshake_failure(&error))
}
