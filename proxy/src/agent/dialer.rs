//! Dials a gateway: the TCP connection, the TLS handshake, and the gateway's verdict on the agent.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hookway_base::net::happy_eyeballs::race;
use hookway_certs::{Identity, tls};
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::context::AgentContext;
use super::error::TunnelError;
use crate::io::dial;
use crate::tunnel::protocol::{self, Enrolment, Verdict};
use crate::tunnel::transport::{self, BufferedSocket, TunnelTransport};

/// Opens connections to one gateway. It is a trait so that tests can use streams in memory.
pub(super) trait GatewayDialer: Send + Sync {
    type Stream: TunnelTransport;

    /// Asks the gateway for a certificate. `identity` is the TLS client certificate, unless `enrolment` has a token.
    fn enrol(
        &self,
        identity: Option<&Identity>,
        enrolment: &Enrolment,
    ) -> impl Future<Output = Result<Verdict, TunnelError>> + Send;

    /// Asks the gateway for a tunnel. Unless the verdict is a refusal, HTTP/2 follows on the stream.
    fn open_tunnel(
        &self,
        identity: &Identity,
    ) -> impl Future<Output = Result<(Self::Stream, Verdict), TunnelError>> + Send;
}

/// Reaches a gateway by TCP and TLS.
pub(super) struct TlsDialer {
    pub(super) context: Arc<AgentContext>,
    /// The gateway, as `host:port`.
    pub(super) address: String,
}

impl GatewayDialer for TlsDialer {
    type Stream = TlsStream<BufferedSocket>;

    async fn enrol(&self, identity: Option<&Identity>, enrolment: &Enrolment) -> Result<Verdict, TunnelError> {
        let (_stream, verdict) = self.handshake(identity, Some(enrolment)).await?;
        Ok(verdict)
    }

    async fn open_tunnel(&self, identity: &Identity) -> Result<(Self::Stream, Verdict), TunnelError> {
        let (mut stream, verdict) = self.handshake(Some(identity), None).await?;
        let (socket, tls) = stream.get_mut();
        transport::move_to_data_path(socket, tls, &self.context.data_path).map_err(TunnelError::Socket)?;
        Ok((stream, verdict))
    }
}

impl TlsDialer {
    /// Connects, sends `enrolment` or else asks for a tunnel by ALPN, and reads the gateway's verdict.
    async fn handshake(
        &self,
        identity: Option<&Identity>,
        enrolment: Option<&Enrolment>,
    ) -> Result<(TlsStream<BufferedSocket>, Verdict), TunnelError> {
        let alpn = if enrolment.is_some() { tls::ENROLMENT_ALPN } else { tls::TUNNEL_ALPN };
        let roots = self.context.credentials.trust_bundle();
        let config = tls::agent_config(&roots, identity, alpn).map_err(TunnelError::credentials)?;
        let server_name = ServerName::try_from(tls::GATEWAY_NAME).map_err(TunnelError::credentials)?;
        let socket = self.connect().await?;
        let exchange = async {
            transport::limit_unsent_bytes(&socket)?;
            let mut stream = TlsConnector::from(config).connect(server_name, BufferedSocket::new(socket)).await?;
            if let Some(enrolment) = enrolment {
                protocol::write(&mut stream, enrolment).await?;
            }
            let verdict = protocol::read(&mut stream).await?;
            Ok((stream, verdict))
        };
        match timeout(transport::HANDSHAKE_TIMEOUT, exchange).await {
            Ok(result) => result.map_err(TunnelError::Handshake),
            Err(_) => Err(TunnelError::HandshakeTimeout),
        }
    }

    /// Makes a TCP connection to the gateway. If it is given by name, its addresses are raced.
    async fn connect(&self) -> Result<TcpStream, TunnelError> {
        let mark = self.context.options.mark;
        // The error of a race would repeat the address, which the log line already has.
        if let Ok(address) = self.address.parse::<SocketAddr>() {
            return match timeout(CONNECT_TIMEOUT, dial::connect(address, mark)).await {
                Ok(result) => result.map_err(TunnelError::Connect),
                Err(_) => Err(TunnelError::ConnectTimeout(CONNECT_TIMEOUT)),
            };
        }
        let resolve_deadline = Instant::now() + dial::DIAL_TIMEOUT;
        let addresses = dial::resolve(&self.address, resolve_deadline).await.map_err(TunnelError::Resolve)?;
        let attempt = |index: usize| dial::connect(addresses[index], mark);
        let deadline = Instant::now() + CONNECT_TIMEOUT;
        let (_, socket) = race(&addresses, deadline, attempt).await.map_err(TunnelError::Unreachable)?;
        Ok(socket)
    }
}

/// How long the TCP connection to a gateway may take. A restarted gateway makes its clients wait a few seconds for the
/// agents to reconnect, and this timeout together with the connector's backoff must fit in that time.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
