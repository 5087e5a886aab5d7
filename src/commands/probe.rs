//! `hookway probe`, for a container's exec probes.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Error, Result, ensure};
use clap::{Args, ValueEnum};
use hookway_base::http::exchange;
use hyper::Request;
use hyper::body::Bytes;
use hyper::header::HOST;
use tokio::net::UnixStream;
use tokio::time::timeout;

#[derive(Debug, Args)]
pub(crate) struct ProbeCommand {
    /// The route of the admin server that must answer with 200
    route: Route,

    /// The --admin-socket that Hookway runs with
    socket: PathBuf,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Route {
    Healthz,
    Readyz,
}

impl ProbeCommand {
    pub(crate) async fn run(&self) -> Result<()> {
        let path = match self.route {
            Route::Healthz => "/healthz",
            Route::Readyz => "/readyz",
        };
        let request = Request::get(path).header(HOST, "localhost").body(Bytes::new())?;
        let asking = async { exchange(UnixStream::connect(&self.socket).await?, request).await.map_err(Error::msg) };
        let reply = timeout(TIMEOUT, asking).await.map_err(Error::from).flatten().with_context(|| {
            format!("no answer on {}; start Hookway with that as its --admin-socket", self.socket.display())
        })?;
        ensure!(
            reply.status().is_success(),
            "{}",
            String::from_utf8_lossy(reply.body()).trim_end().replace('\n', "; ")
        );
        Ok(())
    }
}

const TIMEOUT: Duration = Duration::from_secs(10);
