//! Reading a server's certificate with a TLS handshake.
//!
//! The handshake is driven by hand, because a [`Stream`] is not `AsyncRead` and `AsyncWrite`.

use std::io;
use std::time::Duration;

use hookway_certs::unverified_client;
use rustls::ClientConnection;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::task::coop::consume_budget;
use tokio::time::timeout;

use crate::io::stream::{Stream, StreamReader, StreamWriter};

/// What a server showed in a TLS handshake. It has not been verified.
pub(crate) struct Presented {
    pub(super) leaf: CertificateDer<'static>,
    pub(super) intermediates: Vec<CertificateDer<'static>>,
    /// Whether the server then broke the handshake off, as one does that demands a client certificate.
    pub(super) has_refused_us: bool,
}

/// Makes a TLS handshake with `name` as the SNI, and returns the server's certificates.
///
/// The handshake need not succeed: a server may present its certificate and then demand one from the client.
pub(super) async fn read_certificate(stream: &mut impl Stream, name: String) -> io::Result<Presented> {
    let name = ServerName::try_from(name).map_err(io::Error::other)?;
    let config = unverified_client(None).map_err(io::Error::other)?;
    let mut tls = ClientConnection::new(config, name).map_err(io::Error::other)?;
    let (mut reader, mut writer) = stream.split();
    let handshake_result = timeout(HANDSHAKE_TIMEOUT, handshake(&mut tls, &mut reader, &mut writer)).await;
    let _ = timeout(CLOSE_TIMEOUT, close(&mut tls, &mut reader, &mut writer)).await;

    if let Some([leaf, intermediates @ ..]) = tls.peer_certificates().map(<[_]>::to_vec).as_deref() {
        // In TLS 1.3, the server's alert arrives after the client's side of the handshake has ended.
        let has_refused_us = !matches!(handshake_result, Ok(Ok(()))) || tls.process_new_packets().is_err();
        return Ok(Presented { leaf: leaf.clone(), intermediates: intermediates.to_vec(), has_refused_us });
    }
    match handshake_result {
        Ok(Err(error)) => Err(error),
        _ => Err(io::Error::new(io::ErrorKind::TimedOut, "the TLS handshake stalled")),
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
    while let Some(data) = reader.recv().await? {
        let mut rest = &data[..];
        while !rest.is_empty() && tls.read_tls(&mut rest).is_ok_and(|read| read > 0) {
            let _ = tls.process_new_packets();
        }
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
