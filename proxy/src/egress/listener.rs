use std::sync::Arc;
use std::time::Duration;

use hookway_base::Throttle;
use hookway_base::accept::Limited;
use hookway_certs::Certs;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tracing::warn;

use crate::gateway::{Entrance, Gateway, MAX_CONNECTIONS};
use crate::stream::Tls;

/// Serves CONNECT over TCP until the drain, to clients that hold a certificate from the CA behind `certs`.
pub fn serve_egress_listener(listener: TcpListener, certs: Certs, gateway: &Arc<Gateway>) {
    let (gateway, shutdown) = (gateway.clone(), gateway.options.shutdown.clone());
    let complaints = Arc::new(Throttle::once_in(Duration::from_secs(10)));
    shutdown.clone().spawn_support(async move {
        let serving = Limited::new("egress listener", listener, MAX_CONNECTIONS).serve(shutdown.draining(), |stream, slot| {
            let (gateway, certs, complaints) = (gateway.clone(), certs.clone(), complaints.clone());
            shutdown.spawn_until_cut(async move {
                let Ok(peer) = stream.peer_addr() else { return };
                match timeout(super::REQUEST_TIMEOUT, accept(stream, &certs)).await.unwrap_or(Err("it was too slow".into())) {
                    Ok(client) => super::serve(&gateway, Entrance::EgressListener, client).await,
                    Err(reason) if complaints.allows(&format!("{} {reason}", peer.ip())) => {
                        warn!(%peer, "refused an egress client: {reason}; it needs a certificate from `hookway certs issue`");
                    }
                    Err(_) => {}
                }
                drop(slot);
            });
        });
        serving.await;
    });
}

async fn accept(stream: TcpStream, certs: &Certs) -> Result<Tls, String> {
    let config = certs.state().and_then(|state| state.egress.clone()).ok_or("the listener has no CA yet")?;
    TlsAcceptor::from(config).accept(stream).await.and_then(Tls::new).map_err(|error| error.to_string())
}
