//! The ways from an agent to a gateway's port: directly, or through the proxy that `HTTPS_PROXY` names.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use hookway_base::net::happy_eyeballs::race;
use hookway_base::text::root_cause;
use hookway_cluster::proxy_env::{Proxy, ProxyEnv};
use hyper::Uri;
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;

use super::error::TunnelError;
use crate::io::data_path::MovableSocket;
use crate::io::dial::{self, Mark};
use crate::tunnel::transport::{self, BufferedSocket};

/// One way to a gateway.
#[derive(Clone)]
pub(super) enum GatewayRoute {
    /// Dial this `host:port`.
    Direct(String),
    /// Have `proxy` dial this `host:port`.
    Proxied { proxy: Proxy, address: String },
}

/// A connection that leads to a gateway's port. It has a TLS layer of its own if the proxy's URL is `https://`.
pub(super) type GatewaySocket = Either<BufferedSocket, Box<TlsStream<BufferedSocket>>>;

impl GatewayRoute {
    /// The route through the environment's proxy, unless there is none or `NO_PROXY` exempts `address`.
    pub(super) fn through_proxy(address: &str) -> Option<Self> {
        let environment = ProxyEnv::read("HTTPS_PROXY", |name| std::env::var(name).ok())?;
        let (host, port) = address.rsplit_once(':')?;
        let applies = environment.applies_to(host, port.parse().ok()?);
        applies.then(|| Self::Proxied { proxy: environment.proxy, address: address.into() })
    }

    /// Connects. It also returns the route that leads to the same gateway again, although a name may have several.
    pub(super) async fn connect(&self, mark: Mark) -> Result<(GatewaySocket, Self), TunnelError> {
        match self {
            Self::Direct(address) => {
                let (socket, reached) = connect_tcp(address, mark).await?;
                Ok((Either::Left(BufferedSocket::new(socket)), Self::Direct(reached.to_string())))
            }
            Self::Proxied { proxy, address } => {
                let tunnelling = timeout(PROXY_TIMEOUT, connect_through(proxy, address, mark)).await;
                let tunnelled = tunnelling.unwrap_or(Err(TunnelError::ConnectTimeout(PROXY_TIMEOUT)));
                Ok((tunnelled.map_err(|error| self.blame(error))?, self.clone()))
            }
        }
    }

    /// Makes an `error` on this route name the proxy, if there is one.
    pub(super) fn blame(&self, error: TunnelError) -> TunnelError {
        match self {
            Self::Direct(_) => error,
            Self::Proxied { proxy, .. } => TunnelError::ThroughProxy { proxy: proxy.to_string(), cause: error.into() },
        }
    }
}

impl MovableSocket for GatewaySocket {
    fn move_to(&mut self, runtime: &Handle) -> io::Result<()> {
        match self {
            Self::Left(socket) => socket.move_to(runtime),
            Self::Right(tls) => tls.get_mut().0.move_to(runtime),
        }
    }
}

/// Makes a TCP connection to `address`, and returns it with the address that answered. A name's addresses are raced.
async fn connect_tcp(address: &str, mark: Mark) -> Result<(TcpStream, SocketAddr), TunnelError> {
    // The error of a race would repeat the address, which the log line already has.
    let (socket, reached) = if let Ok(address) = address.parse() {
        match timeout(CONNECT_TIMEOUT, dial::connect(address, mark)).await {
            Ok(result) => (result.map_err(TunnelError::Connect)?, address),
            Err(_) => return Err(TunnelError::ConnectTimeout(CONNECT_TIMEOUT)),
        }
    } else {
        let resolve_deadline = Instant::now() + dial::DIAL_TIMEOUT;
        let addresses = dial::resolve(address, resolve_deadline).await.map_err(TunnelError::Resolve)?;
        let attempt = |index: usize| dial::connect(addresses[index], mark);
        let deadline = Instant::now() + CONNECT_TIMEOUT;
        let (index, socket) = race(&addresses, deadline, attempt).await.map_err(TunnelError::Unreachable)?;
        (socket, addresses[index])
    };
    transport::limit_unsent_bytes(&socket).map_err(TunnelError::Socket)?;
    Ok((socket, reached))
}

async fn connect_through(proxy: &Proxy, address: &str, mark: Mark) -> Result<GatewaySocket, TunnelError> {
    let dial_proxy = || async {
        let socket = BufferedSocket::new(connect_tcp(&proxy.authority(), mark).await?.0);
        if proxy.scheme != "https" {
            return Ok(TokioIo::new(Either::Left(socket)));
        }
        let name = ServerName::try_from(proxy.host.clone())?;
        Ok(TokioIo::new(Either::Right(TlsConnector::from(proxy_tls()?).connect(name, socket).await?.into())))
    };
    let gateway: Uri =
        format!("https://{address}").parse().map_err(|_| TunnelError::Proxy("it is no address".into()))?;
    match proxy.open_tunnel(gateway, dial_proxy).await {
        Ok(stream) => Ok(stream.into_inner()),
        Err(error) => Err(error.downcast().map_or_else(|other| TunnelError::Proxy(root_cause(&*other)), |own| *own)),
    }
}

/// The settings for an `https://` proxy, which is verified by the system's roots as in Go.
fn proxy_tls() -> Result<Arc<ClientConfig>, rustls::Error> {
    static ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        roots.into()
    });
    let builder = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    Ok(builder
        .with_safe_default_protocol_versions()?
        .with_root_certificates(ROOTS.clone())
        .with_no_client_auth()
        .into())
}

/// How long the TCP connection to a gateway may take. A restarted gateway makes its clients wait a few seconds for the
/// agents to reconnect, and this timeout together with the connector's backoff must fit in that time.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// The time for reaching a proxy and for its own dial together.
const PROXY_TIMEOUT: Duration = Duration::from_secs(5);
