//! The egress entrance: HTTP CONNECT, as the API server's egress selector speaks it.

pub(crate) mod request;

mod listener;
mod socket;

use std::io;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use tokio::time::timeout;
use tracing::debug;

pub use self::listener::serve_egress_listener;
use self::request::{Connect, Rejection};
pub use self::socket::EgressSocket;
use crate::gateway::{Gateway, ListenerKind};
use crate::io::stream::{Stream, StreamReader, StreamWriter};

async fn serve(gateway: &Gateway, entrance: ListenerKind, client: impl Stream) {
    if let Err(error) = try_serve(gateway, entrance, client).await {
        debug!("an egress client left early: {error}");
    }
}

async fn try_serve(gateway: &Gateway, entrance: ListenerKind, mut client: impl Stream) -> io::Result<()> {
    let request =
        timeout(REQUEST_TIMEOUT, read_request(client.split().0)).await.unwrap_or(Ok(Err(Rejection::TOO_SLOW)))?;
    let (destination, early) = match request {
        Ok(Connect { destination, early }) => (destination, early),
        Err(Rejection(status, reason)) => return refuse(client, status, reason).await,
    };
    let opened = match gateway.connect(entrance, &destination).await {
        Ok(opened) => opened,
        Err(refusal) => return refuse(client, refusal.http_status(), &refusal.to_string()).await,
    };
    client.split().1.send(Bytes::from_static(b"HTTP/1.1 200 OK\r\n\r\n")).await?;

    // The API server fails the dial if backend bytes come in the same read as the 200. Once it writes, it has read.
    let first = match early {
        early if !early.is_empty() => Some(early),
        _ => timeout(CLIENT_FIRST, client.split().0.recv()).await.unwrap_or(Ok(None))?,
    };
    gateway.forward(client, first, opened).await;
    Ok(())
}

async fn read_request(mut source: impl StreamReader) -> io::Result<Result<Connect, Rejection>> {
    let mut received = BytesMut::new();
    loop {
        received.extend_from_slice(&source.recv().await?.ok_or(io::ErrorKind::UnexpectedEof)?);
        if let Some(request) = request::parse(&received).transpose() {
            return Ok(request);
        }
    }
}

async fn refuse(mut client: impl Stream, status: u16, reason: &str) -> io::Result<()> {
    let (_, mut sink) = client.split();
    sink.send(request::refusal(status, reason).into()).await?;
    sink.finish().await
}

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const CLIENT_FIRST: Duration = Duration::from_millis(50);
