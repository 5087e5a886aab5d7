//! The port that agents dial.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use hookway_base::Health;
use hookway_base::limits::PerKeyLimiter;
use hookway_base::net::accept::LimitedListener;
use hookway_certs::Certs;
use hookway_cluster::Key;
use metrics::{Counter, counter};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use tracing::{debug, warn};

use super::announce;
use super::context::{ServerContext, ServerState};
use super::enrol::Enroller;
use super::handshake::{self, AcceptedTunnel};
use crate::tunnel::transport::HANDSHAKE_TIMEOUT;

/// The listener on which a gateway enrols agents and accepts their tunnels.
pub struct TunnelListener {
    pub listener: TcpListener,
    /// The `host:port` that agents should dial. `name@host:port` also gives the TLS server name that they should send.
    pub advertise: String,
    /// The gateway's own certificate, and the CA that issues the agents' certificates.
    pub certs: Certs,
    /// The namespace of the gateway's Lease, of the published trust bundle and of the agents' pods.
    pub namespace: String,
    /// The CA of the kubelets' client certificates. `None` means the one that the API server publishes.
    pub client_ca_file: Option<PathBuf>,
    /// The only ServiceAccount whose tokens can enrol an agent.
    pub service_account: String,
}

impl TunnelListener {
    /// Announces the gateway to the cluster, and accepts agents in the background until the drain.
    pub(crate) fn serve(self, context: ServerContext, health: &Health) -> Result<(), String> {
        let enroller =
            Enroller::new(context.client.as_ref(), self.client_ca_file, &self.namespace, &self.service_account)?;
        let server = ServerState::new(context, self.certs);
        let acceptor = Arc::new(AgentAcceptor {
            server: server.clone(),
            enroller,
            pending_handshakes: PerKeyLimiter::new(MAX_HANDSHAKES_PER_ADDRESS),
            sessions: PerKeyLimiter::new(MAX_TUNNELS_PER_NODE),
            refusals: counter!("hookway_tunnel_refusals_total"),
        });
        server.context.tunnels.mark_listening();
        announce::start(&server, self.advertise, self.namespace, health);
        server.context.shutdown.spawn_support(acceptor.run(self.listener));
        Ok(())
    }
}

struct AgentAcceptor {
    server: Arc<ServerState>,
    enroller: Enroller,
    /// Limits the connections that are not yet authenticated, by their source address.
    pending_handshakes: PerKeyLimiter<IpAddr>,
    sessions: PerKeyLimiter<Key>,
    refusals: Counter,
}

impl AgentAcceptor {
    async fn run(self: Arc<Self>, listener: TcpListener) {
        let ServerContext { shutdown, max_connections, .. } = &self.server.context;
        let listener = LimitedListener::new("tunnel", listener, *max_connections);
        let accepting = listener.serve(shutdown.draining(), |stream, permit| {
            let acceptor = self.clone();
            shutdown.spawn_with_cleanup(async move {
                // The connection has a task of its own, so that a panic costs one agent's tunnel and not the process.
                let _ = tokio::spawn(acceptor.serve_connection(stream)).await;
                drop(permit);
            });
        });
        accepting.await;
    }

    async fn serve_connection(self: Arc<Self>, stream: TcpStream) {
        let Ok(peer) = stream.peer_addr() else { return };
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        let permit = self.pending_handshakes.acquire(peer.ip());
        let handshake = Box::pin(handshake::accept(&self.server, &self.enroller, stream, peer));
        let result = tokio::select! {
            result = timeout(HANDSHAKE_TIMEOUT, handshake) => {
                result.unwrap_or_else(|_| Err("its handshake stalled; if it is an agent, suspect the MTU".into()))
            }
            () = permit.evicted() => Err("its address has too many handshakes in progress".into()),
            () = self.server.context.shutdown.aborted() => return,
        };
        drop(permit);
        let AcceptedTunnel { session, stream, node } = match result {
            Ok(Some(tunnel)) => tunnel,
            Ok(None) => return,
            Err(reason) => {
                self.refusals.increment(1);
                self.server.warn_throttled(peer, &format!("refused an agent: {reason}"));
                return;
            }
        };

        let permit = self.sessions.acquire(node.clone());
        let running = AbortOnDropHandle::new(session.runtime().spawn(session.run(stream)));
        let ended = tokio::select! {
            result = running => result.map_err(io::Error::from).flatten().map_err(|error| error.to_string()),
            () = permit.evicted() => {
                Err(format!("it was the oldest of more than {MAX_TUNNELS_PER_NODE} from its node"))
            }
        };
        match ended {
            Ok(()) => debug!(node = node.as_str(), %peer, "a tunnel was closed by agreement"),
            Err(reason) => warn!(node = node.as_str(), %peer, "a tunnel ended: {reason}"),
        }
    }
}

const MAX_HANDSHAKES_PER_ADDRESS: usize = 128;
/// After each certificate renewal, the old tunnel stays for its long-lived connections. So a node can have many.
const MAX_TUNNELS_PER_NODE: usize = 64;
