//! `hookway probe`, which a container's exec probes run.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Error, Result, bail};
use clap::{Args, ValueEnum};
use hookway_base::net::http;
use hyper::body::Bytes;
use hyper::header::HOST;
use hyper::{Request, Response};
use tokio::net::UnixStream;
use tokio::time::timeout;

/// The arguments of `hookway probe`.
#[derive(Debug, Args)]
pub(crate) struct ProbeCommand {
    /// The route of the admin server that must answer with 200
    route: ProbeRoute,

    /// The --admin-socket that Hookway runs with
    socket: PathBuf,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum ProbeRoute {
    Healthz,
    Readyz,
}

impl ProbeCommand {
    /// Fails unless the route answers with success. The error has the server's reasons, which the kubelet then shows.
    pub(super) async fn run(&self) -> Result<()> {
        let reply = self.request().await.with_context(|| {
            format!("no answer on {}; start Hookway with that as its --admin-socket", self.socket.display())
        })?;
        if !reply.status().is_success() {
            let body = String::from_utf8_lossy(reply.body());
            bail!("{}", body.trim_end().replace('\n', "; "));
        }
        Ok(())
    }

    async fn request(&self) -> Result<Response<Bytes>> {
        let path = match self.route {
            ProbeRoute::Healthz => "/healthz",
            ProbeRoute::Readyz => "/readyz",
        };
        let request = Request::get(path).header(HOST, "localhost").body(Bytes::new())?;
        let exchange = async {
            let stream = UnixStream::connect(&self.socket).await?;
            http::exchange(stream, request).await.map_err(Error::msg)
        };
        timeout(REQUEST_TIMEOUT, exchange).await?
    }
}

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
