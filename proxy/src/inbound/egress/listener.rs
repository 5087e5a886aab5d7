use std::sync::Arc;
use std::time::Duration;

use hookway_base::Throttle;
use hookway_certs::Certs;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tracing::warn;

use crate::gateway::{Gateway, ListenerKind};
use crate::io::stream::TlsConnection;

/// Serves CONNECT over TCP until the drain, to clients that hold a certificate from the CA behind `certs`.
pub fn serve_egress_listener(listener: TcpListener, certs: Certs, gateway: &Arc<Gateway>) {
    let shutdown = gateway.shutdown().clone();
    let stop = async move { shutdown.draining().await };
    let complaints = Arc::new(Throttle::once_in(Duration::from_secs(10)));
    gateway.serve_listener("egress listener", listener, stop, move |gateway, stream| {
        serve(gateway, stream, certs.clone(), complaints.clone())
    });
}

async fn serve(gateway: Arc<Gateway>, stream: TcpStream, certs: Certs, complaints: Arc<Throttle>) {
    let Ok(peer) = stream.peer_addr() else { return };
    // Anyone can make a handshake, and each one costs a signature.
    let handshake = async move { timeout(super::REQUEST_TIMEOUT, accept(stream, &certs)).await };
    let Ok(accepted) = gateway.background().spawn(handshake).await else { return };
    match accepted.unwrap_or(Err("it was too slow".into())) {
        Ok(client) => super::serve(&gateway, ListenerKind::EgressListener, client).await,
        Err(reason) if complaints.allows(&format!("{} {reason}", peer.ip())) => {
            warn!(%peer, "refused an egress client: {reason}; it needs a certificate from `hookway certs issue`");
        }
        Err(_) => {}
    }
}

async fn accept(stream: TcpStream, certs: &Certs) -> Result<TlsConnection, String> {
    let config = certs.state().and_then(|state| state.egress.clone()).ok_or("the listener has no CA yet")?;
    TlsAcceptor::from(config).accept(stream).await.and_then(TlsConnection::new).map_err(|error| error.to_string())
}
