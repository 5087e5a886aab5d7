//! Asking an HTTP or SOCKS5 proxy for a connection to a server.

use std::{future, io};

use hyper::Uri;
use hyper::header::HeaderValue;
use hyper::rt::{Read, Write};
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use tower::{BoxError, Service, ServiceExt, service_fn};

use super::proxy_env::Proxy;

impl Proxy {
    /// Has this proxy connect to the host and port of `server`, and returns the stream that then leads there.
    ///
    /// `dial` opens a connection to the proxy itself, with TLS if its scheme is `https`. It may be called twice.
    pub async fn open_tunnel<S, F>(&self, server: Uri, dial: impl Fn() -> F) -> Result<S, BoxError>
    where
        S: Read + Write + Send + Unpin + 'static,
        F: Future<Output = Result<S, BoxError>>,
    {
        let address = self.uri()?;
        if !self.is_socks() {
            let mut tunnel = Tunnel::new(address, supplying(dial().await?));
            if let Some(authorization) = self.authorization_header() {
                tunnel = tunnel.with_auth(authorization);
            }
            return Ok(tunnel.oneshot(server).await?);
        }
        let socks = |stream| SocksV5::new(address.clone(), supplying(stream));
        let Some((user, password)) = self.credentials.clone() else {
            return Ok(socks(dial().await?).oneshot(server).await?);
        };
        match socks(dial().await?).with_auth(user, password).oneshot(server.clone()).await {
            Ok(stream) => Ok(stream),
            // Go lets the proxy choose between a password and none, but hyper offers only one method at a time.
            Err(error) => Ok(socks(dial().await?).oneshot(server).await.map_err(|_| error)?),
        }
    }

    /// The proxy's own address, as hyper's connectors take it.
    pub(super) fn uri(&self) -> Result<Uri, BoxError> {
        Ok(format!("{}://{}", if self.scheme == "https" { "https" } else { "http" }, self.authority()).parse()?)
    }

    pub(super) fn authorization_header(&self) -> Option<HeaderValue> {
        let mut header = HeaderValue::try_from(self.authorization()?).ok()?;
        header.set_sensitive(true);
        Some(header)
    }
}

/// A connector that hands out `stream`, which is already open, for the next protocol to run its handshake on.
pub(super) fn supplying<S>(
    stream: S,
) -> impl Service<Uri, Response = S, Error = io::Error, Future = future::Ready<io::Result<S>>> {
    let mut stream = Some(stream);
    service_fn(move |_| future::ready(stream.take().ok_or(io::ErrorKind::NotConnected.into())))
}
