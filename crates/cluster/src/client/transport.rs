//! The HTTP transport: watches go over HTTP/2, whose PING frames detect a dead connection without a request.
//!
//! The API server's own process answers a PING, so this also detects a frozen API server behind a TCP load balancer.
//! All watches share one connection. Other calls use HTTP/1.1, where a dead connection delays only one call.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use hookway_base::text::with_causes;
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue, PROXY_AUTHORIZATION};
use hyper::{Request, Response, StatusCode};
use hyper_util::client::legacy::Client as Pool;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::{Body, ConfigExt};
use kube::config::AuthInfo;
use kube::{Client, Config};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rustls::sign::CertifiedKey;
use tower::{BoxError, ServiceBuilder};

use super::connector::{Connector, Route};
use super::credentials::Credentials;
use super::tls::{self, ServerTrust};

/// The longest time for which an HTTP/2 connection can be dead before its watches fail.
pub(super) const MAX_DETECTION_DELAY: Duration = PING_INTERVAL.saturating_add(PING_TIMEOUT);

/// Marks `request` as a watch, so that [`client`] sends it over HTTP/2 if the API server can be reached that way.
pub(super) fn mark_as_watch<B>(mut request: Request<B>) -> Request<B> {
    request.extensions_mut().insert(WatchMarker);
    request
}

/// Builds a client that sends requests marked by [`mark_as_watch`] over HTTP/2, and all others over HTTP/1.1.
pub(super) fn client(config: &Config, route: Route, credentials: Arc<Credentials>) -> Result<Client, String> {
    // kubectl has dropped every auth-provider but oidc. kube still implements gcp, and explains the others.
    let has_other_provider = config.auth_info.auth_provider.as_ref().is_some_and(|provider| provider.name != "oidc");
    let provider = if has_other_provider { config.auth_layer().map_err(|error| with_causes(&error))? } else { None };
    let mut headers = impersonation(&config.auth_info).map_err(|_| "a name to impersonate has a control character")?;
    headers.extend(config.headers.iter().cloned());
    headers.extend(route.request_authorization().map(|value| (PROXY_AUTHORIZATION, value)));
    let trust = Arc::new(ServerTrust::of(config));
    let transport = Arc::new(Transport { route, trust, credentials, headers, pools: ArcSwapOption::empty() });
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(provider)
        .service_fn(move |request| transport.clone().send(request));
    Ok(Client::new(service, &config.default_namespace))
}

/// The request extension that [`mark_as_watch`] adds.
#[derive(Clone)]
struct WatchMarker;

struct Transport {
    route: Route,
    trust: Arc<ServerTrust>,
    credentials: Arc<Credentials>,
    /// The headers that are the same for every request.
    headers: HeaderMap,
    pools: ArcSwapOption<Pools>,
}

/// The connections that were made with one client certificate.
struct Pools {
    identity: Option<Arc<CertifiedKey>>,
    calls: Pool<Connector, Body>,
    watches: Pool<Connector, Body>,
}

impl Transport {
    async fn send(self: Arc<Self>, mut request: Request<Body>) -> Result<Response<Incoming>, BoxError> {
        let credential = self.credentials.current().await?;
        let headers = request.headers_mut();
        headers.extend(credential.authorization.clone().map(|value| (AUTHORIZATION, value)));
        headers.extend(self.headers.clone());
        let pools = self.pools_for(&credential.identity)?;
        let pool = if request.extensions().get::<WatchMarker>().is_some() { &pools.watches } else { &pools.calls };
        let response = pool.request(request).await?;
        if response.status() == StatusCode::UNAUTHORIZED {
            credential.mark_as_rejected();
        }
        Ok(response)
    }

    /// The pools that present `identity`. They replace those of an earlier certificate, whose requests can finish.
    fn pools_for(&self, identity: &Option<Arc<CertifiedKey>>) -> Result<Arc<Pools>, rustls::Error> {
        let is_same = |pools: &Arc<Pools>| {
            pools.identity.as_ref().map(|own| &own.cert) == identity.as_ref().map(|wanted| &wanted.cert)
        };
        if let Some(pools) = self.pools.load_full().filter(is_same) {
            return Ok(pools);
        }
        let tls = tls::client_config(self.trust.clone(), identity.clone())?;
        let connector = |protocols| Connector::new(self.route.clone(), tls.clone(), protocols);
        let calls = Pool::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector(&["http/1.1"]));
        let watches = Pool::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            // The pool regards a connection as idle when no new request starts on it, even while watches are open.
            .pool_idle_timeout(None)
            .http2_keep_alive_interval(PING_INTERVAL)
            .http2_keep_alive_timeout(PING_TIMEOUT)
            .http2_keep_alive_while_idle(true)
            .build(connector(&["h2", "http/1.1"]));
        let pools = Arc::new(Pools { identity: identity.clone(), calls, watches });
        self.pools.store(Some(pools.clone()));
        Ok(pools)
    }
}

/// The headers by which `user` acts as someone else. kube's own refuse a name that is not ASCII.
fn impersonation(user: &AuthInfo) -> Result<HeaderMap, BoxError> {
    let mut headers = HeaderMap::new();
    let mut add = |name: &str, values: &[String]| -> Result<(), BoxError> {
        let name = HeaderName::try_from(format!("impersonate-{name}"))?;
        for value in values {
            headers.try_append(&name, HeaderValue::from_bytes(value.as_bytes())?)?;
        }
        Ok(())
    };
    add("user", user.impersonate.as_slice())?;
    add("uid", user.impersonate_uid.as_slice())?;
    add("group", user.impersonate_groups.as_deref().unwrap_or_default())?;
    for (key, values) in user.impersonate_user_extra.iter().flatten() {
        add(&format!("extra-{}", utf8_percent_encode(key, NON_ALPHANUMERIC)), values)?;
    }
    Ok(headers)
}

/// How long a connection is silent before it is pinged.
const PING_INTERVAL: Duration = Duration::from_secs(20);
const PING_TIMEOUT: Duration = Duration::from_secs(10);
