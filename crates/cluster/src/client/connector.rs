//! Opening a connection to the API server: directly or through a proxy, and then with TLS.

use std::error::Error;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{env, io};

use futures_util::future::BoxFuture;
use hookway_base::text::root_cause;
use hookway_x509::VerifyError;
use hyper::Uri;
use hyper::header::HeaderValue;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_rustls::{
    DefaultServerNameResolver, FixedServerNameResolver, HttpsConnector, MaybeHttpsStream, ResolveServerName,
};
use hyper_util::client::legacy::connect::{Connected, Connection, HttpConnector};
use hyper_util::rt::TokioIo;
use kube::Config;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tower::{BoxError, Service, ServiceExt};

use super::proxy_env::{Proxy, ProxyEnv};
use super::proxy_tunnel::supplying;

/// The way to one API server.
#[derive(Clone)]
pub(super) struct Route {
    /// The proxy, and the name of the field or variable that chose it.
    proxy: Option<(Proxy, &'static str)>,
    is_tls: bool,
    server_name: Arc<dyn ResolveServerName + Send + Sync>,
}

impl Route {
    /// Chooses the proxy of `config`, or else that of the environment if `uses_proxy_variables` is set.
    pub(super) fn new(config: &Config, uses_proxy_variables: bool) -> Result<Self, String> {
        let url = &config.cluster_url;
        let is_tls = url.scheme_str() == Some("https");
        let proxy = match &config.proxy_url {
            Some(proxy) => Some((Proxy::parse(&proxy.to_string()).ok_or("proxy-url is not a URL")?, "proxy-url")),
            None if uses_proxy_variables => {
                let (variable, default_port) = if is_tls { ("HTTPS_PROXY", 443) } else { ("HTTP_PROXY", 80) };
                ProxyEnv::read(variable, |name| env::var(name).ok())
                    .filter(|env| {
                        env.applies_to(url.host().unwrap_or_default(), url.port_u16().unwrap_or(default_port))
                    })
                    .map(|env| (env.proxy, variable))
            }
            None => None,
        };
        let server_name: Arc<dyn ResolveServerName + Send + Sync> = match &config.tls_server_name {
            Some(name) => {
                let parsed = ServerName::try_from(name.trim_matches(['[', ']']).to_owned());
                let parsed = parsed.map_err(|_| format!("tls-server-name {name:?} is not a DNS name or an address"))?;
                Arc::new(FixedServerNameResolver::new(parsed))
            }
            None => Arc::new(DefaultServerNameResolver::default()),
        };
        Ok(Self { proxy, is_tls, server_name })
    }

    /// The `Proxy-Authorization` header that each request needs, if any.
    pub(super) fn request_authorization(&self) -> Option<HeaderValue> {
        self.forwarding_proxy().and_then(Proxy::authorization_header)
    }

    /// The proxy, if it is sent each request and not asked for a tunnel. That is how plain HTTP is proxied.
    fn forwarding_proxy(&self) -> Option<&Proxy> {
        self.proxy.as_ref().map(|(proxy, _)| proxy).filter(|proxy| !self.is_tls && !proxy.is_socks())
    }
}

/// Opens connections for hyper's pool. An error is one message with no source, which names the proxy if there is one.
#[derive(Clone)]
pub(super) struct Connector {
    route: Route,
    server_tls: Arc<ClientConfig>,
    /// The settings for an `https://` proxy. As in kubectl, they have the server's roots and `tls-server-name`.
    proxy_tls: Arc<ClientConfig>,
}

impl Connector {
    /// Creates a connector that offers `protocols` to the server by ALPN.
    pub(super) fn new(route: Route, mut tls: ClientConfig, protocols: &[&str]) -> Self {
        let proxy_tls = Arc::new(tls.clone());
        tls.alpn_protocols = protocols.iter().map(|protocol| protocol.as_bytes().into()).collect();
        Self { route, server_tls: Arc::new(tls), proxy_tls }
    }

    async fn connect(self, server: Uri) -> Result<MaybeHttpsStream<Stream>, BoxError> {
        let connecting = async {
            let io = match &self.route.proxy {
                None => self.dial(server.clone(), false).await?,
                Some((proxy, _)) => self.dial_through(proxy, server.clone()).await?,
            };
            let stream = Stream { io, is_forwarding_proxy: self.route.forwarding_proxy().is_some() };
            let tls = self.server_tls.clone();
            HttpsConnector::new(supplying(stream), tls, false, self.route.server_name.clone()).oneshot(server).await
        };
        let problem = match tokio::time::timeout(CONNECT_TIMEOUT, connecting).await {
            Ok(Ok(stream)) => return Ok(stream),
            Ok(Err(error)) => describe(&*error),
            Err(_) => "connecting timed out".into(),
        };
        Err(match &self.route.proxy {
            Some((proxy, source)) => format!("through the proxy {proxy}, which {source} names: {problem}").into(),
            None => problem.into(),
        })
    }

    /// Connects to the first hop at `address`, with TLS if that is an `https://` proxy.
    async fn dial(&self, address: Uri, is_tls_proxy: bool) -> Result<FirstHop, BoxError> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        // This is shared among the addresses of a name, so that one which is silent leaves time for the next.
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        if is_tls_proxy {
            HttpsConnector::new(tcp, self.proxy_tls.clone(), true, self.route.server_name.clone())
                .oneshot(address)
                .await
        } else {
            Ok(MaybeHttpsStream::Http(tcp.oneshot(address).await?))
        }
    }

    async fn dial_through(&self, proxy: &Proxy, server: Uri) -> Result<FirstHop, BoxError> {
        let address = proxy.uri()?;
        let dial = || self.dial(address.clone(), proxy.scheme == "https");
        if self.route.forwarding_proxy().is_some() { dial().await } else { proxy.open_tunnel(server, dial).await }
    }
}

impl Service<Uri> for Connector {
    type Response = MaybeHttpsStream<Stream>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Self::Response, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, server: Uri) -> Self::Future {
        Box::pin(self.clone().connect(server))
    }
}

/// A connection that leads to the server. It tells hyper whether requests on it need the absolute URL.
pub(super) struct Stream {
    io: FirstHop,
    is_forwarding_proxy: bool,
}

type FirstHop = MaybeHttpsStream<TokioIo<TcpStream>>;

impl Connection for Stream {
    fn connected(&self) -> Connected {
        Connected::new().proxy(self.is_forwarding_proxy)
    }
}

impl Read for Stream {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: ReadBufCursor<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(cx, buffer)
    }
}

impl Write for Stream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

/// Says why a connection failed. For a certificate that was refused, it also names the field to check.
fn describe(error: &(dyn Error + 'static)) -> String {
    if let Some(inner) = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref) {
        return describe(inner);
    }
    match error.downcast_ref().and_then(VerifyError::find) {
        Some(reason @ VerifyError::UnknownIssuer) => format!("{reason}; check the kubeconfig's certificate-authority"),
        Some(reason @ VerifyError::WrongName { .. }) => {
            format!("{reason}; give one of them as the kubeconfig's server or tls-server-name")
        }
        Some(reason) => reason.to_string(),
        None => root_cause(error),
    }
}

/// The time for TCP, the proxy's handshake and TLS together.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
