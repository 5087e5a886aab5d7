//! Reading a server's certificate with a TLS handshake.
//!
//! The handshake is driven by hand, because a [`Stream`] is not `AsyncRead` and `AsyncWrite`.

use std::io;
use std::time::Duration;

use hookway_certs::{Validity, unverified_client};
use rustls::ClientConnection;
use rustls::pki_types::ServerName;
use tokio::task::coop::consume_budget;
use tokio::time::timeout;

use crate::io::stream::{Stream, StreamReader, StreamWriter};

/// Makes a TLS handshake with `name` as the SNI, and returns the validity of the server's leaf, which is not verified.
///
/// The handshake need not succeed: a server may present its certificate and then demand one from the client.
pub(super) async fn read_certificate(stream: &mut impl Stream, name: String) -> io::Result<Validity> {
    let name = ServerName::try_from(name).map_err(io::Error::other)?;
    let config = unverified_client(None).map_err(io::Error::other)?;
    let mut tls = ClientConnection::new(config, name).map_err(io::Error::other)?;
    let (mut reader, mut writer) = stream.split();
    let handshake_result = timeout(HANDSHAKE_TIMEOUT, handshake(&mut tls, &mut reader, &mut writer)).await;
    let _ = timeout(CLOSE_TIMEOUT, close(&mut tls, &mut reader, &mut writer)).await;

    if let Some([leaf, ..]) = tls.peer_certificates() {
        return Validity::parse("what it sent", leaf).map_err(io::Error::other);
    }
    match handshake_result {
        Ok(Err(error)) => Err(error),
        _ => Err(io::Error::other("the TLS handshake stalled")),
    }
}

async fn handshake(
    tls: &mut ClientConnection,
    reader: &mut impl StreamReader,
    writer: &mut impl StreamWriter,
) -> io::Result<()> {
    while tls.is_handshaking() {
        flush(tls, writer).await?;
        let data = reader.recv().await?.ok_or_else(|| io::Error::other("it closed the connection"))?;
        let mut rest = &data[..];
        while !rest.is_empty() && tls.read_tls(&mut rest)? > 0 {
            tls.process_new_packets().map_err(io::Error::other)?;
        }
        consume_budget().await;
    }
    Ok(())
}

/// Sends `close_notify` and FIN, and reads to EOF. Servers would log an RST as an error.
async fn close(
    tls: &mut ClientConnection,
    reader: &mut impl StreamReader,
    writer: &mut impl StreamWriter,
) -> io::Result<()> {
    tls.send_close_notify();
    flush(tls, writer).await?;
    writer.finish().await?;
    while reader.recv().await?.is_some() {
        consume_budget().await;
    }
    Ok(())
}

async fn flush(tls: &mut ClientConnection, writer: &mut impl StreamWriter) -> io::Result<()> {
    let mut records = Vec::new();
    while tls.wants_write() {
        tls.write_tls(&mut records)?;
    }
    if records.is_empty() { Ok(()) } else { writer.send(records.into()).await }
}

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(4);
const CLOSE_TIMEOUT: Duration = Duration::from_millis(500);
