//! Answers the API server's availability check of an aggregated API.
//!
//! Up to Kubernetes 1.35, that check is the only connection from the API server that has no SNI, so it cannot be routed
//! like the others. But it verifies no certificate either. The listener can therefore terminate TLS itself, read the
//! request's path, which names the API, and answer on the API's behalf.
//!
//! From 1.36, the check verifies the certificate, but also has an SNI. It then goes to a pod, and never comes here.

use std::future::ready;
use std::io::Cursor;
use std::sync::Arc;
use std::time::Duration;

use hookway_base::net::http::{self, Request, Response};
use hookway_cluster::{Call, Snapshot};
use hyper::StatusCode;
use rustls::ServerConfig;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::gateway::Gateway;
use crate::io::destination::ServicePort;

/// Serves HTTPS on `stream`, from which `client_hello` has already been read. It fails if the TLS handshake does, or if
/// the connection lasts longer than a check would.
pub(super) async fn serve(
    stream: TcpStream,
    client_hello: Vec<u8>,
    tls: Arc<ServerConfig>,
    gateway: Arc<Gateway>,
) -> Result<(), String> {
    let (reader, writer) = stream.into_split();
    let rewound = tokio::io::join(Cursor::new(client_hello).chain(reader), writer);
    let serving = async {
        let stream = TlsAcceptor::from(tls).accept(rewound).await?;
        http::serve(stream, CHECK_TIMEOUT, ready(()), |request| respond(gateway.clone(), request)).await;
        std::io::Result::Ok(())
    };
    match timeout(CHECK_TIMEOUT, serving).await {
        Ok(Ok(())) => Ok(()),
        _ => Err("it named no server, and was no check of an aggregated API".into()),
    }
}

/// Reports an API as available if one of its pods completes a TLS handshake. A real request is not possible, because
/// only the API server has the credentials for one.
async fn respond(gateway: Arc<Gateway>, request: Request) -> Response {
    let snapshot = gateway.cluster().snapshot();
    let Some(call) = relayed_api(&snapshot, request.uri().path()) else {
        return http::text(StatusCode::NOT_FOUND, "no such API is relayed\n");
    };
    match gateway.check_webhook(&ServicePort { service: call.service.clone(), port: call.port }).await {
        Ok(()) => http::text(StatusCode::OK, "ok\n"),
        Err(error) => http::text(StatusCode::SERVICE_UNAVAILABLE, error.to_string()),
    }
}

/// Returns the Service port behind the API at `/apis/<group>/<version>`, if the controller has pointed it at the relay.
fn relayed_api<'a>(snapshot: &'a Snapshot, path: &str) -> Option<&'a Call> {
    let (group, version) = path.strip_prefix("/apis/")?.split_once('/')?;
    let call = snapshot.api_service_call(&format!("{version}.{group}"))?;
    let service = snapshot.service(call.service.as_str())?;
    let is_relayed = service.original_port(call.port) != call.port;
    is_relayed.then_some(call)
}

/// The time limit for the whole connection. It is as long as the API server waits for its check.
const CHECK_TIMEOUT: Duration = Duration::from_secs(5);
