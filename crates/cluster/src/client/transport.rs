//! The HTTP transport: watches go over HTTP/2, whose PING frames detect a dead connection without a request.
//!
//! The API server's own process answers a PING, so this also detects a frozen API server behind a TCP load balancer.
//! All watches share one connection. Other calls stay on kube's HTTP/1.1, where a dead connection delays only one call.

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

/// The longest time for which an HTTP/2 connection can be dead before its watches fail.
pub(super) const MAX_DETECTION_DELAY: Duration = PING_INTERVAL.saturating_add(PING_TIMEOUT);

/// Marks `request` as a watch, so that [`client`] sends it over HTTP/2 if the API server can be reached that way.
pub(super) fn mark_as_watch<B>(mut request: Request<B>) -> Request<B> {
    request.extensions_mut().insert(WatchMarker);
    request
}

/// Builds a client that sends requests marked by [`mark_as_watch`] over HTTP/2, and all others over HTTP/1.1.
pub(super) fn client(config: Config) -> kube::Result<Client> {
    let http1 = Client::try_from(config.clone())?;
    // Only kube's own client can connect through a proxy.
    if config.proxy_url.is_some() {
        return Ok(http1);
    }
    let namespace = http1.default_namespace().to_owned();
    let valid_until = *http1.valid_until();
    // This is built at the first watch, because building it can run a credential plugin and most commands never watch.
    let watch_client = OnceLock::new();
    let send = move |request: Request<Body>| {
        let client = match request.extensions().get::<WatchMarker>() {
            Some(WatchMarker) => watch_client.get_or_init(|| {
                http2_client(&config).unwrap_or_else(|error| {
                    debug!("watching over HTTP/1.1: {}", with_causes(&*error));
                    http1.clone()
                })
            }),
            None => &http1,
        };
        let client = client.clone();
        async move { client.send(request).await }
    };
    Ok(Client::new(tower::service_fn(send), namespace).with_valid_until(valid_until))
}

/// The request extension that [`mark_as_watch`] adds.
#[derive(Clone)]
struct WatchMarker;

/// Builds a client that offers HTTP/2 by ALPN, and sends PINGs on a silent connection.
fn http2_client(config: &Config) -> Result<Client, BoxError> {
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
        // The pool regards a connection as idle when no new request starts on it, even while watches are open.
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
