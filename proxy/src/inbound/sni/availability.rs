//! Answering the API server's check of an aggregated API.
//!
//! That check alone sends no server name, so it cannot be passed through. It verifies no certificate either, so the
//! relay can read its path, which names the API, and answer for it.

use std::future::ready;
use std::io::Cursor;
use std::sync::Arc;
use std::time::Duration;

use hookway_base::http::{self, Request, Response};
use hyper::StatusCode;
use rustls::ServerConfig;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::gateway::Gateway;
use crate::io::destination::ServicePort;

/// `hello` is what has been read from `stream` already.
pub(super) async fn serve(
    stream: TcpStream,
    hello: Vec<u8>,
    tls: Arc<ServerConfig>,
    gateway: Arc<Gateway>,
) -> Result<(), String> {
    let (source, sink) = stream.into_split();
    let serving = async {
        let stream =
            TlsAcceptor::from(tls).accept(tokio::io::join(Cursor::new(hello).chain(source), sink)).await.ok()?;
        http::serve(stream, LIMIT, ready(()), |request| respond(gateway.clone(), request)).await;
        Some(())
    };
    timeout(LIMIT, serving)
        .await
        .ok()
        .flatten()
        .ok_or("it named no server, and was no check of an aggregated API".into())
}

/// An API is available if one of its pods completes a handshake. Only the API server could make it a real request.
async fn respond(gateway: Arc<Gateway>, request: Request) -> Response {
    let snapshot = gateway.cluster().snapshot();
    let api = request.uri().path().strip_prefix("/apis/").and_then(|rest| rest.split_once('/'));
    let call = api.and_then(|(group, version)| snapshot.call_of_api(&format!("{version}.{group}")));
    let is_relayed = |call: &&hookway_cluster::Call| {
        snapshot.service(call.service.as_str()).is_some_and(|service| service.original_port(call.port) != call.port)
    };
    let Some(call) = call.filter(is_relayed) else {
        return http::text(StatusCode::NOT_FOUND, "no such API is relayed\n");
    };
    match gateway.check_webhook(&ServicePort { service: call.service.clone(), port: call.port }).await {
        Ok(()) => http::text(StatusCode::OK, "ok\n"),
        Err(error) => http::text(StatusCode::SERVICE_UNAVAILABLE, error.to_string()),
    }
}

/// As long as the API server waits.
const LIMIT: Duration = Duration::from_secs(5);
