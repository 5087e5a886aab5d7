//! The start of an agent's connection: the TLS handshake, and then the verdict on what it asks for.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hookway_certs::{CertState, tls};
use hookway_cluster::{Key, Kind, Node};
use rustls::pki_types::CertificateDer;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tracing::info;

use super::context::ServerState;
use super::enrol::Enroller;
use super::session::{ServerSession, SessionPeer};
use crate::tunnel::protocol::{self, Attachment, Enrolment, Verdict};
use crate::tunnel::transport::{self, BufferedSocket};

/// A connection whose agent has been authenticated, and on which a tunnel can now run.
pub(super) struct AcceptedTunnel {
    pub(super) session: ServerSession,
    pub(super) stream: TlsStream<BufferedSocket>,
    pub(super) node: Key,
}

/// Authenticates a new connection. An error is the reason why it was refused.
///
/// The result is `None` unless it is a tunnel. A peer that leaves without sending a byte, as a TCP probe does, is not
/// refused.
pub(super) async fn accept(
    server: &Arc<ServerState>,
    enroller: &Enroller,
    socket: TcpStream,
    peer: SocketAddr,
) -> Result<Option<AcceptedTunnel>, String> {
    if transport::limit_unsent_bytes(&socket).is_err() || !matches!(socket.peek(&mut [0]).await, Ok(1)) {
        return Ok(None);
    }
    let certs = server.certs.ready().await;
    let config = certs.gateway.clone().ok_or("this gateway has no certificate")?;
    let accepting = TlsAcceptor::from(config).accept(BufferedSocket::new(socket));
    let stream = accepting.await.map_err(|error| format!("its TLS failed: {error}"))?;
    let (_, connection) = stream.get_ref();
    let chain = connection.peer_certificates().unwrap_or_default().to_vec();
    let protocol = connection.alpn_protocol().map(<[u8]>::to_vec);

    let handshake = AgentHandshake { server, certs, peer, chain };
    match protocol.as_deref() {
        Some(tls::ENROLMENT_ALPN) => handshake.enrol(enroller, stream).await.map(|()| None),
        Some(tls::DEDICATED_ALPN) => handshake.accept_dedicated(stream).await.map(|()| None),
        _ => handshake.accept_tunnel(stream).await.map(Some),
    }
}

/// What is known about a connection once its TLS handshake is done.
struct AgentHandshake<'a> {
    server: &'a Arc<ServerState>,
    certs: Arc<CertState>,
    peer: SocketAddr,
    /// The client's certificates. They have not been verified yet, and there may be none.
    chain: Vec<CertificateDer<'static>>,
}

impl AgentHandshake<'_> {
    async fn enrol(&self, enroller: &Enroller, mut stream: TlsStream<BufferedSocket>) -> Result<(), String> {
        let enrolment = protocol::read(&mut stream).await.map_err(|error| error.to_string())?;
        match self.issue_certificate(enroller, &enrolment).await {
            Ok(certificate) => {
                send_and_close(stream, &Verdict { certificate: Some(certificate), ..Verdict::default() }).await;
                Ok(())
            }
            Err(reason) => {
                send_and_close(stream, &refusal(&reason)).await;
                Err(reason)
            }
        }
    }

    async fn issue_certificate(&self, enroller: &Enroller, enrolment: &Enrolment) -> Result<String, String> {
        let name = enroller.identify(enrolment, &self.chain).await?;
        let node = self.find_node(&name).await?;
        let certificate = self.certs.issue_agent(&enrolment.request, self.server.trust_domain(), node.name.as_str())?;
        info!(node = node.name.as_str(), peer = %self.peer, "issued an agent's certificate");
        Ok(certificate)
    }

    async fn accept_tunnel(self, mut stream: TlsStream<BufferedSocket>) -> Result<AcceptedTunnel, String> {
        let agent = match self.certs.verify_agent(&self.chain, self.server.trust_domain(), SystemTime::now()) {
            Ok(agent) => agent,
            Err(reason) => {
                send_and_close(stream, &Verdict { renew: true, ..refusal(&reason) }).await;
                return Err(reason);
            }
        };
        let node = match self.find_node(&agent.node).await {
            Ok(node) => node,
            Err(reason) => {
                send_and_close(stream, &refusal(&reason)).await;
                return Err(reason);
            }
        };
        protocol::write(&mut stream, &Verdict::default()).await.map_err(|error| error.to_string())?;

        let assignment = self.server.context.tunnel_threads.assign();
        transport::move_to_data_path(stream.get_mut(), &assignment.thread.runtime)
            .map_err(|error| error.to_string())?;
        let padding = transport::padding(&stream.get_ref().0.socket);
        let peer = SessionPeer { address: self.peer, node: node.clone(), chain: self.chain, padding, assignment };
        let session = ServerSession::new(self.server.clone(), peer, self.certs, agent);
        Ok(AcceptedTunnel { session, stream, node: node.name.clone() })
    }

    /// Hands a dedicated connection to the tunnel that asked for it. Only that tunnel's node can open it.
    async fn accept_dedicated(self, mut stream: TlsStream<BufferedSocket>) -> Result<(), String> {
        let Attachment { token } = protocol::read(&mut stream).await.map_err(|error| error.to_string())?;
        let claimed =
            self.certs.verify_agent(&self.chain, self.server.trust_domain(), SystemTime::now()).and_then(|agent| {
                let unasked =
                    "this gateway has not asked for that connection; does one address lead to several gateways?";
                self.server.dedicated.claim(&Key::new(&agent.node), token).ok_or_else(|| unasked.into())
            });
        let awaited = match claimed {
            Ok(awaited) => awaited,
            Err(reason) => {
                send_and_close(stream, &refusal(&reason)).await;
                return Err(reason);
            }
        };
        protocol::write(&mut stream, &Verdict::default()).await.map_err(|error| error.to_string())?;
        transport::move_to_data_path(stream.get_mut(), &awaited.thread.runtime).map_err(|error| error.to_string())?;
        awaited.deliver(stream);
        Ok(())
    }

    /// Finds the agent's Node. It must exist, because deleting a Node is how its agent is revoked.
    async fn find_node(&self, name: &str) -> Result<Arc<Node>, String> {
        let cluster = &self.server.context.cluster;
        if timeout(NODE_SYNC_TIMEOUT, cluster.wait_for_sync(&[Kind::Node])).await.is_err() {
            return Err("this gateway has not read the Nodes yet".into());
        }
        cluster.load().node(name).cloned().ok_or_else(|| format!("there is no Node {name}"))
    }
}

fn refusal(reason: &str) -> Verdict {
    Verdict { refusal: Some(reason.into()), ..Verdict::default() }
}

async fn send_and_close(mut stream: TlsStream<BufferedSocket>, verdict: &Verdict) {
    if protocol::write(&mut stream, verdict).await.is_ok() {
        let _ = stream.shutdown().await;
    }
}

/// How long a handshake waits for the Nodes to be read, if the gateway has only just started.
const NODE_SYNC_TIMEOUT: Duration = Duration::from_secs(2);
