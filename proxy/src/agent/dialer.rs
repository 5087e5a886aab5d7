//! Dialling a gateway, up to its verdict.

use std::sync::Arc;
use std::time::Duration;

use hookway_base::race::race;
use hookway_certs::{Pair, tls};
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};
use tokio_rustls::client::TlsStream;

use super::Agent;
use crate::io::dial;
use crate::tunnel::protocol::{self, Enrolment, Verdict};
use crate::tunnel::transport::BufferedSocket;
use crate::tunnel::transport::{self, TunnelTransport};

/// The way to one gateway. Tests replace it with streams in memory.
pub(super) trait Connector: Send + Sync {
    type Stream: TunnelTransport;

    /// Asks for a certificate.
    fn enrol(
        &self,
        identity: Option<&Pair>,
        enrolment: &Enrolment,
    ) -> impl Future<Output = Result<Verdict, String>> + Send;

    /// Asks for a tunnel. Unless the verdict is a refusal, HTTP/2 follows on the stream.
    fn open(&self, identity: &Pair) -> impl Future<Output = Result<(Self::Stream, Verdict), String>> + Send;
}

/// Reaches the gateway at `address` by TCP and TLS.
pub(super) struct TlsConnector {
    pub(super) agent: Arc<Agent>,
    pub(super) address: String,
}

impl Connector for TlsConnector {
    type Stream = TlsStream<BufferedSocket>;

    async fn enrol(&self, identity: Option<&Pair>, enrolment: &Enrolment) -> Result<Verdict, String> {
        Ok(self.ask(identity, Some(enrolment)).await?.1)
    }

    async fn open(&self, identity: &Pair) -> Result<(Self::Stream, Verdict), String> {
        let (mut stream, verdict) = self.ask(Some(identity), None).await?;
        let (buffered, tls) = stream.get_mut();
        transport::move_to_data_path(buffered, tls, &self.agent.data_path).map_err(|error| error.to_string())?;
        Ok((stream, verdict))
    }
}

impl TlsConnector {
    /// Dials for an enrolment if there is one, else for a tunnel, and reads the gateway's verdict.
    async fn ask(
        &self,
        identity: Option<&Pair>,
        enrolment: Option<&Enrolment>,
    ) -> Result<(TlsStream<BufferedSocket>, Verdict), String> {
        let protocol = if enrolment.is_some() { tls::ENROLMENT } else { tls::TUNNEL };
        let config = tls::agent(&self.agent.credentials.trust(), identity, protocol)?;
        let name = ServerName::try_from(tls::GATEWAY_NAME).map_err(|error| error.to_string())?;
        let stream = self.connect().await?;
        let exchange = async {
            transport::limit_unsent_bytes(&stream)?;
            let mut stream =
                tokio_rustls::TlsConnector::from(config).connect(name, BufferedSocket::new(stream)).await?;
            if let Some(enrolment) = enrolment {
                protocol::write(&mut stream, enrolment).await?;
            }
            let verdict = protocol::read(&mut stream).await?;
            Ok((stream, verdict))
        };
        let stalled = "it accepts connections, but the handshake stalls; suspect the MTU, or a gateway with no CA yet";
        timeout(transport::HANDSHAKE_TIMEOUT, exchange)
            .await
            .map_err(|_| stalled)?
            .map_err(|error| tls::handshake_failure(&error))
    }

    async fn connect(&self) -> Result<TcpStream, String> {
        let resolved = dial::resolve(&self.address, Instant::now() + dial::DIAL_TIMEOUT).await;
        let addresses = resolved.map_err(|error| error.to_string())?;
        let attempt = |index: usize| dial::connect(addresses[index], self.agent.options.mark);
        let failed = |told: String| told.replacen(&format!("{}: ", self.address), "", 1);
        Ok(race(&addresses, Instant::now() + CONNECT_TIMEOUT, attempt).await.map_err(failed)?.1)
    }
}

/// With the backoff, short enough to be back within the time that a restarted gateway holds a dial.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
