//! Dials a gateway: the choice of a route, the TLS handshake, and the gateway's verdict on the agent.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use hookway_certs::{Identity, tls};
use rustls::pki_types::ServerName;
use serde::Serialize;
use tokio::runtime::Handle;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::context::AgentContext;
use super::error::TunnelError;
use super::route::{GatewayRoute, GatewaySocket};
use crate::tunnel::protocol::{self, Attachment, Enrolment, Verdict, split_server_name};
use crate::tunnel::transport::{self, TunnelTransport};

/// Opens connections to one gateway. It is a trait so that tests can use streams in memory.
pub(super) trait GatewayDialer: Send + Sync {
    type Stream: TunnelTransport;

    /// Asks the gateway for a certificate. `identity` is the TLS client certificate, unless `enrolment` has a token.
    fn enrol(
        &self,
        identity: Option<&Identity>,
        enrolment: &Enrolment,
    ) -> impl Future<Output = Result<Verdict, TunnelError>> + Send;

    /// Asks the gateway for a tunnel that will run on `runtime`.
    fn open_tunnel(
        &self,
        identity: &Identity,
        runtime: &Handle,
    ) -> impl Future<Output = Result<OpenedTunnel<Self::Stream>, TunnelError>> + Send;
}

/// A gateway's answer to a request for a tunnel.
pub(super) struct OpenedTunnel<S> {
    /// Unless the verdict is a refusal, HTTP/2 follows on it.
    pub(super) stream: S,
    pub(super) verdict: Verdict,
    /// It is `None` only in tests.
    pub(super) dedicated_dialer: Option<DedicatedDialer>,
}

/// Reaches a gateway by TCP and TLS.
#[derive(Clone)]
pub(super) struct TlsDialer {
    pub(super) context: Arc<AgentContext>,
    /// The gateway, as `host:port` or as `server-name@host:port`.
    pub(super) address: String,
}

/// Opens further connections to a gateway, by the route that its tunnel took.
pub(super) struct DedicatedDialer {
    dialer: TlsDialer,
    route: GatewayRoute,
}

impl GatewayDialer for TlsDialer {
    type Stream = TlsStream<GatewaySocket>;

    async fn enrol(&self, identity: Option<&Identity>, enrolment: &Enrolment) -> Result<Verdict, TunnelError> {
        Ok(self.dial(Greeting { identity, protocol: tls::ENROLMENT_ALPN, message: Some(enrolment) }).await?.verdict)
    }

    async fn open_tunnel(
        &self,
        identity: &Identity,
        runtime: &Handle,
    ) -> Result<OpenedTunnel<Self::Stream>, TunnelError> {
        let greeting = Greeting::<()> { identity: Some(identity), protocol: tls::TUNNEL_ALPN, message: None };
        let Answer { mut stream, verdict, route } = self.dial(greeting).await?;
        transport::move_to_data_path(stream.get_mut(), runtime).map_err(TunnelError::Socket)?;
        Ok(OpenedTunnel { stream, verdict, dedicated_dialer: Some(DedicatedDialer { dialer: self.clone(), route }) })
    }
}

impl DedicatedDialer {
    /// Opens the dedicated connection that the gateway has asked for with `token`. It will run on `runtime`.
    pub(super) async fn open(&self, token: u64, runtime: &Handle) -> Result<TlsStream<GatewaySocket>, TunnelError> {
        let context = &self.dialer.context;
        let identity = context.credentials.identity();
        let message = Some(&Attachment { token });
        let greeting = Greeting { identity: identity.as_ref(), protocol: tls::DEDICATED_ALPN, message };
        let connected = self.route.connect(context.options.mark).await;
        let Answer { mut stream, verdict, .. } = self.dialer.greet(connected, &greeting).await?;
        if let Some(reason) = verdict.refusal {
            return Err(TunnelError::Refused(reason));
        }
        transport::move_to_data_path(stream.get_mut(), runtime).map_err(TunnelError::Socket)?;
        Ok(stream)
    }
}

/// How an agent opens a connection: its certificate, what it asks for by ALPN, and what it then sends.
struct Greeting<'a, M> {
    identity: Option<&'a Identity>,
    protocol: &'static [u8],
    message: Option<&'a M>,
}

/// A connection on which a verified gateway has given its verdict.
struct Answer {
    stream: TlsStream<GatewaySocket>,
    verdict: Verdict,
    route: GatewayRoute,
}

impl TlsDialer {
    /// Greets the gateway directly if it can be reached so, and otherwise through the proxy.
    ///
    /// Many nodes have `HTTPS_PROXY` set for other programs, and that proxy may refuse the gateway's port. So the direct
    /// route has a head start, and each route is tried if the other fails at any step.
    async fn dial(&self, greeting: Greeting<'_, impl Serialize + Sync>) -> Result<Answer, TunnelError> {
        let mark = self.context.options.mark;
        let (_, address) = split_server_name(&self.address);
        let direct = GatewayRoute::Direct(address.into());
        let Some(proxied) = GatewayRoute::through_proxy(address) else {
            return self.greet(direct.connect(mark).await, &greeting).await;
        };
        let mut directly = pin!(direct.connect(mark));
        let mut by_proxy = pin!(proxied.connect(mark));
        let (is_direct_first, first, second) = tokio::select! {
            biased;
            connected = &mut directly => (true, connected, by_proxy.left_future()),
            connected = sleep(DIRECT_HEAD_START).then(|()| &mut by_proxy) => (false, connected, directly.right_future()),
        };
        let first_error = match self.greet(first, &greeting).await {
            Ok(answer) => return Ok(answer),
            Err(error) => error,
        };
        self.greet(second.await, &greeting).await.map_err(|second_error| {
            let [direct, proxied] =
                if is_direct_first { [first_error, second_error] } else { [second_error, first_error] };
            TunnelError::EveryRoute { direct: direct.into(), proxied: proxied.into() }
        })
    }

    /// Does the TLS handshake on a new connection, sends the greeting's message, and reads the gateway's verdict.
    async fn greet(
        &self,
        connected: Result<(GatewaySocket, GatewayRoute), TunnelError>,
        greeting: &Greeting<'_, impl Serialize + Sync>,
    ) -> Result<Answer, TunnelError> {
        let roots = self.context.credentials.trust_bundle();
        let config =
            tls::agent_config(&roots, greeting.identity, greeting.protocol).map_err(TunnelError::credentials)?;
        let server_name = split_server_name(&self.address).0.unwrap_or(tls::GATEWAY_NAME);
        let server_name = ServerName::try_from(server_name.to_owned()).map_err(TunnelError::credentials)?;
        let (socket, route) = connected?;
        let exchange = async {
            let mut stream = TlsConnector::from(config).connect(server_name, socket).await?;
            if let Some(message) = greeting.message {
                protocol::write(&mut stream, message).await?;
            }
            let verdict = protocol::read(&mut stream).await?;
            Ok((stream, verdict))
        };
        match timeout(transport::HANDSHAKE_TIMEOUT, exchange).await {
            Ok(Ok((stream, verdict))) => Ok(Answer { stream, verdict, route }),
            Ok(Err(error)) => Err(route.blame(TunnelError::Handshake(error))),
            Err(_) => Err(route.blame(TunnelError::HandshakeTimeout)),
        }
    }
}

/// How long a direct dial may go unanswered before the proxy is tried beside it.
const DIRECT_HEAD_START: Duration = Duration::from_millis(500);
