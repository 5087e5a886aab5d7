//! Carrying watches over HTTP/2, whose pings find a dead connection without a request.
//!
//! The API server's own process answers a ping, so this also finds one that is frozen behind a TCP load balancer. All
//! watches share one connection. Other calls stay on kube's HTTP/1.1, where one dead connection holds up only one.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hookway_base::text::with_causes;
use hyper::Request;
use hyper_rustls::{DefaultServerNameResolver, FixedServerNameResolver, HttpsConnector, ResolveServerName};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::{Body, ConfigExt};
use kube::{Client, Config};
use tower::{BoxError, ServiceBuilder};
use tracing::debug;

/// The longest that a connection over HTTP/2 can be dead before its watches fail.
pub(crate) const LONGEST_UNNOTICED: Duration = PING_INTERVAL.saturating_add(PING_TIMEOUT);

/// Marks `request` as one to send over HTTP/2, if the way to the API server allows that.
pub(crate) fn as_watch<B>(mut request: Request<B>) -> Request<B> {
    request.extensions_mut().insert(Watch);
    request
}

#[derive(Clone)]
struct Watch;

/// A client for `config` that honours [`as_watch`].
pub(super) fn client(config: Config) -> kube::Result<Client> {
    let plain = Client::try_from(config.clone())?;
    // Only kube's own client knows the kinds of proxy.
    if config.proxy_url.is_some() {
        return Ok(plain);
    }
    let namespace = plain.default_namespace().to_owned();
    let valid_until = *plain.valid_until();
    // Made at the first watch, since making it can run a credential plugin and most commands never watch.
    let for_watches = OnceLock::new();
    let send = move |request: Request<Body>| {
        let client = match request.extensions().get::<Watch>() {
            Some(Watch) => for_watches.get_or_init(|| {
                pinging_client(&config).unwrap_or_else(|error| {
                    debug!("watching over HTTP/1.1: {}", with_causes(&*error));
                    plain.clone()
                })
            }),
            None => &plain,
        };
        let client = client.clone();
        async move { client.send(request).await }
    };
    Ok(Client::new(tower::service_fn(send), namespace).with_valid_until(valid_until))
}

fn pinging_client(config: &Config) -> Result<Client, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(config.connect_timeout);
    let mut tls = config.rustls_client_config()?;
    tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    let server_name: Arc<dyn ResolveServerName + Send + Sync> = match config.tls_server_name.clone() {
        Some(name) => Arc::new(FixedServerNameResolver::new(name.try_into()?)),
        None => Arc::new(DefaultServerNameResolver::default()),
    };
    let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        // The pool counts a connection as idle while no watch begins on it.
        .pool_idle_timeout(None)
        .http2_keep_alive_interval(PING_INTERVAL)
        .http2_keep_alive_timeout(PING_TIMEOUT)
        .http2_keep_alive_while_idle(true)
        .build::<_, Body>(HttpsConnector::new(tcp, tls, false, server_name));
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, &config.default_namespace))
}

/// How long a connection is silent before it is pinged.
const PING_INTERVAL: Duration = Duration::from_secs(20);
const PING_TIMEOUT: Duration = Duration::from_secs(10);
