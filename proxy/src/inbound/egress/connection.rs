//! Serves one client of an egress listener: reads its CONNECT request, answers it, and has the gateway proxy the rest.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use tokio::time::timeout;
use tracing::debug;

use super::request::{self, ConnectRequest, InvalidRequest};
use crate::gateway::{Gateway, ListenerKind};
use crate::io::data_path::MovableSocket;
use crate::io::stream::{Stream, StreamReader, StreamWriter};

/// How long a client has to send its request. The TLS handshake has the same time again.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// Serves `client`, which `listener` has accepted, until its connection ends or moves to another thread.
pub(super) async fn serve(gateway: &Arc<Gateway>, listener: ListenerKind, client: impl Stream + MovableSocket) {
    if let Err(error) = try_serve(gateway, listener, client).await {
        debug!("an egress client left early: {error}");
    }
}

async fn try_serve(
    gateway: &Arc<Gateway>,
    listener: ListenerKind,
    mut client: impl Stream + MovableSocket,
) -> io::Result<()> {
    let request = match timeout(REQUEST_TIMEOUT, read_request(client.split().0)).await {
        Ok(read) => read?,
        Err(_) => Err(InvalidRequest::TimedOut),
    };
    let ConnectRequest { destination, pipelined } = match request {
        Ok(request) => request,
        Err(invalid) => return refuse(client, invalid.http_status(), &invalid.to_string()).await,
    };
    let upstream = match gateway.connect(listener, &destination).await {
        Ok(upstream) => upstream,
        Err(refusal) => return refuse(client, refusal.http_status(), &refusal.to_string()).await,
    };
    client.split().1.send(Bytes::from_static(b"HTTP/1.1 200 OK\r\n\r\n")).await?;

    // The API server fails its dial if bytes from the upstream arrive in the same read as the 200. So wait briefly for
    // the client to write, which shows that it has read the response.
    let first_bytes = if pipelined.is_empty() {
        timeout(FIRST_BYTES_TIMEOUT, client.split().0.recv()).await.unwrap_or(Ok(None))?
    } else {
        Some(pipelined)
    };
    gateway.forward(client, first_bytes, upstream).await;
    Ok(())
}

/// Reads until the request is complete. The outer error means that the client has left, and so can get no response.
async fn read_request(mut reader: impl StreamReader) -> io::Result<Result<ConnectRequest, InvalidRequest>> {
    let mut received = BytesMut::new();
    loop {
        let bytes = reader.recv().await?.ok_or(io::ErrorKind::UnexpectedEof)?;
        received.extend_from_slice(&bytes);
        if let Some(request) = request::parse(&received).transpose() {
            return Ok(request);
        }
    }
}

async fn refuse(mut client: impl Stream, status: u16, reason: &str) -> io::Result<()> {
    let (_, mut writer) = client.split();
    writer.send(request::error_response(status, reason).into()).await?;
    writer.finish().await
}

/// How long the upstream's bytes are delayed for a client that does not write first.
const FIRST_BYTES_TIMEOUT: Duration = Duration::from_millis(50);
