//! The port that agents dial, and deciding whom to let in.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hookway_base::accept::Limited;
use hookway_base::{Health, Seats, Throttle};
use hookway_certs::{Certs, tls};
use hookway_cluster::{Key, Kind, Node};
use metrics::{Counter, counter};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::task::AbortOnDropHandle;
use tracing::{debug, info, warn};

use super::announce;
use super::enrol::Enroller;
use super::session::{Peer, ServerSession};
use crate::gateway::{Gateway, MAX_CONNECTIONS};
use crate::tunnel::protocol::{self, Enrolment, Verdict};
use crate::tunnel::transport::{self, BufferedSocket};

pub struct TunnelListener {
    pub listener: TcpListener,
    /// `host:port`, as agents should dial it.
    pub advertise: String,
    pub certs: Certs,
    pub namespace: String,
    /// The CA of kubelets' client certificates. `None` is the one that the API server publishes.
    pub client_ca_file: Option<PathBuf>,
    /// The only ServiceAccount whose tokens enrol an agent.
    pub service_account: String,
}

/// What every session shares.
pub(super) struct TunnelServer {
    pub(super) gateway: Arc<Gateway>,
    pub(super) certs: Certs,
    enroller: Enroller,
    /// Connections that have proved nothing yet, by their source.
    strangers: Seats<IpAddr>,
    sessions: Seats<Key>,
    complaints: Throttle,
    refusals: Counter,
}

struct Admitted {
    session: ServerSession,
    stream: TlsStream<BufferedSocket>,
    node: Key,
}

impl TunnelListener {
    /// Takes agents until the drain. Their tunnels last until the connections in them are done.
    pub fn start(self, gateway: &Arc<Gateway>, health: &Health) -> Result<(), String> {
        let options = &gateway.options;
        let enroller =
            Enroller::new(options.client.as_ref(), self.client_ca_file, &self.namespace, &self.service_account)?;
        let hub = TunnelServer::new(gateway, self.certs, enroller);
        gateway.links.start_listening();
        announce::start(&hub, self.advertise, self.namespace, health);

        let shutdown = options.shutdown.clone();
        options.shutdown.spawn_support(async move {
            let serving =
                Limited::new("tunnel", self.listener, MAX_CONNECTIONS).serve(shutdown.draining(), |stream, slot| {
                    let hub = hub.clone();
                    shutdown.spawn_with_cleanup(async move {
                        // In a task of its own, so that a panic costs one agent's tunnel and not the process.
                        let _ = tokio::spawn(hub.serve(stream)).await;
                        drop(slot);
                    });
                });
            serving.await;
        });
        Ok(())
    }
}

impl TunnelServer {
    pub(super) fn new(gateway: &Arc<Gateway>, certs: Certs, enroller: Enroller) -> Arc<Self> {
        Arc::new(Self {
            gateway: gateway.clone(),
            certs,
            enroller,
            strangers: Seats::per_key(MAX_HANDSHAKES_PER_ADDRESS),
            sessions: Seats::per_key(MAX_TUNNELS_PER_NODE),
            complaints: Throttle::once_in(Duration::from_secs(10)),
            refusals: counter!("hookway_tunnel_refusals_total"),
        })
    }

    pub(super) fn trust_domain(&self) -> &str {
        self.gateway.options.domain.as_str()
    }

    async fn serve(self: Arc<Self>, stream: TcpStream) {
        let Ok(peer) = stream.peer_addr().map(|peer| SocketAddr::new(peer.ip().to_canonical(), peer.port())) else {
            return;
        };
        let stranger = self.strangers.take(peer.ip());
        let admitted = tokio::select! {
            result = timeout(transport::HANDSHAKE_TIMEOUT, Box::pin(self.admit(stream, peer))) => {
                result.unwrap_or_else(|_| Err("its handshake stalled; if it is an agent, suspect the MTU".into()))
            }
            () = stranger.lost() => Err("its address has too many handshakes in progress".into()),
            () = self.gateway.options.shutdown.cut() => return,
        };
        drop(stranger);
        let Admitted { session, stream, node } = match admitted {
            Ok(Some(admitted)) => admitted,
            Ok(None) => return,
            Err(reason) => {
                self.refusals.increment(1);
                return self.complain(peer, &format!("refused an agent: {reason}"));
            }
        };
        let seat = self.sessions.take(node.clone());
        let running = AbortOnDropHandle::new(self.gateway.data_path.spawn(session.run(stream)));
        let ended = tokio::select! {
            result = running => result.map_err(io::Error::from).flatten().map_err(|error| error.to_string()),
            () = seat.lost() => Err(format!("it was the oldest of more than {MAX_TUNNELS_PER_NODE} from its node")),
        };
        match ended {
            Ok(()) => debug!(node = node.as_str(), %peer, "a tunnel was closed by agreement"),
            Err(reason) => warn!(node = node.as_str(), %peer, "a tunnel ended: {reason}"),
        }
    }

    pub(super) fn complain(&self, peer: SocketAddr, complaint: &str) {
        if self.complaints.allows(&format!("{} {complaint}", peer.ip())) {
            warn!(%peer, "{complaint}");
        }
    }

    /// `None` is an enrolment that is over, or a peer that left without a word, as a health check does.
    async fn admit(self: &Arc<Self>, stream: TcpStream, peer: SocketAddr) -> Result<Option<Admitted>, String> {
        if transport::limit_unsent_bytes(&stream).is_err() || !matches!(stream.peek(&mut [0]).await, Ok(1)) {
            return Ok(None);
        }
        let state = self.certs.ready().await;
        let config = state.gateway.clone().ok_or("this gateway has no certificate")?;
        let mut stream = TlsAcceptor::from(config)
            .accept(BufferedSocket::new(stream))
            .await
            .map_err(|error| format!("its TLS failed: {error}"))?;
        let connection = stream.get_ref().1;
        let chain = connection.peer_certificates().unwrap_or_default().to_vec();

        if connection.alpn_protocol() == Some(tls::ENROLMENT) {
            let enrolment: Enrolment = protocol::read(&mut stream).await.map_err(|error| error.to_string())?;
            let issued = async {
                let node = self.existing_node(&self.enroller.identify(&enrolment, &chain).await?).await?;
                let certificate = state.issue_agent(&enrolment.request, self.trust_domain(), node.name.as_str())?;
                info!(node = node.name.as_str(), %peer, "issued an agent's certificate");
                Ok(certificate)
            };
            return match issued.await {
                Ok(issued) => conclude(stream, Verdict { certificate: Some(issued), ..Verdict::default() }).await,
                Err(reason) => conclude(stream, Verdict { refusal: Some(reason), ..Verdict::default() }).await,
            };
        }

        let agent = match state.verify_agent(&chain, self.trust_domain(), SystemTime::now()) {
            Ok(agent) => agent,
            Err(reason) => {
                return conclude(stream, Verdict { refusal: Some(reason), renew: true, certificate: None }).await;
            }
        };
        let node = match self.existing_node(&agent.node).await {
            Ok(node) => node,
            Err(reason) => return conclude(stream, Verdict { refusal: Some(reason), ..Verdict::default() }).await,
        };
        protocol::write(&mut stream, &Verdict::default()).await.map_err(|error| error.to_string())?;
        let (buffered, tls) = stream.get_mut();
        transport::move_to_data_path(buffered, tls, &self.gateway.data_path).map_err(|error| error.to_string())?;
        let peer = Peer { address: peer, node: node.clone(), chain, padding: transport::padding(&buffered.socket) };
        let session = ServerSession::new(self.clone(), peer, state, agent);
        Ok(Some(Admitted { session, stream, node: node.name.clone() }))
    }

    /// Deleting a Node is how its agent is revoked.
    async fn existing_node(&self, name: &str) -> Result<Arc<Node>, String> {
        let cluster = &self.gateway.options.cluster;
        let reading = timeout(Duration::from_secs(2), cluster.known(&[Kind::Node])).await;
        reading.map_err(|_| "this gateway has not read the Nodes yet")?;
        cluster.load().node(name).cloned().ok_or_else(|| format!("there is no Node {name}"))
    }
}

/// Sends a verdict after which there is nothing more to say.
async fn conclude<T>(mut stream: TlsStream<BufferedSocket>, verdict: Verdict) -> Result<Option<T>, String> {
    if protocol::write(&mut stream, &verdict).await.is_ok() {
        let _ = stream.shutdown().await;
    }
    verdict.refusal.map_or(Ok(None), Err)
}

const MAX_HANDSHAKES_PER_ADDRESS: usize = 128;
/// Each renewal leaves the old tunnel to its long-lived connections, so a node can rightly have many.
const MAX_TUNNELS_PER_NODE: usize = 64;
