//! Testing one dial: the connection, the TLS handshake, and whether large packets pass.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use hookway_base::net::http;
use hookway_base::text::describe_io_error;
use hyper::header::HOST;
use rustls::pki_types::ServerName;
use rustls::{AlertDescription, InvalidMessage};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep, timeout_at};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::connect::{BoxedStream, Dialer};
use super::result::{NEEDS_CLIENT_CERTIFICATE, ProbeError, ProbeResult};
use crate::dial_plan::Dial;
use crate::text::authority;

/// Connects, completes the TLS handshake, and sends a request that fills several packets.
///
/// The certificate is returned unverified, so that the checks can name everything that is wrong with it.
pub(super) async fn probe(dialer: &Dialer<'_>, dial: &Dial) -> ProbeResult {
    let deadline = Instant::now() + PROBE_TIMEOUT;
    let stream = match timeout_at(deadline, dialer.connect(dial)).await {
        Ok(Ok(stream)) => stream,
        Ok(Err(error)) => return error.into(),
        Err(_) => return ProbeError::Timeout(PROBE_TIMEOUT).into(),
    };

    // The server's certificates show whether large packets come back from it.
    let small_hello = async { answers_empty_client_hello(dialer, dial).await.unwrap_or(false) };
    let stream = match with_mtu_check(deadline, handshake(stream, dial), small_hello).await {
        Ok(stream) => stream,
        Err(error) => return error.into(),
    };
    let (_, session) = stream.get_ref();
    let chain = session.peer_certificates().unwrap_or_default().to_vec();

    // A padded request shows whether large packets reach the server.
    let large_request = async {
        send_options(stream, dial, PADDING_HEADERS).await;
        Ok(())
    };
    let small_request = async {
        let Ok(stream) = connect_tls(dialer, dial).await else { return false };
        send_options(stream, dial, 0).await;
        true
    };
    ProbeResult { chain, error: with_mtu_check(deadline, large_request, small_request).await.err() }
}

/// Connects and completes the TLS handshake, without verifying the server's certificate.
pub(super) async fn connect_tls(dialer: &Dialer<'_>, dial: &Dial) -> Result<TlsStream<BoxedStream>, ProbeError> {
    handshake(dialer.connect(dial).await?, dial).await
}

/// Waits for `exchange` until the deadline.
///
/// If `exchange` is slow, `small_exchange` is started beside it. Whether that one is answered tells a path that drops
/// large packets from a server that does not respond at all.
async fn with_mtu_check<T>(
    deadline: Instant,
    exchange: impl Future<Output = Result<T, ProbeError>>,
    small_exchange: impl Future<Output = bool>,
) -> Result<T, ProbeError> {
    let mut small_is_answered = false;
    let try_small = async {
        sleep(SMALL_EXCHANGE_DELAY).await;
        small_is_answered = small_exchange.await;
        std::future::pending().await
    };
    let finished = tokio::select! {
        finished = timeout_at(deadline, exchange) => finished,
        never = try_small => never,
    };
    match finished {
        Ok(result) => result,
        Err(_) if small_is_answered => Err(ProbeError::LargePacketsDropped),
        Err(_) => Err(ProbeError::NoResponse(PROBE_TIMEOUT)),
    }
}

async fn handshake(stream: BoxedStream, dial: &Dial) -> Result<TlsStream<BoxedStream>, ProbeError> {
    let name = ServerName::try_from(dial.server_name.clone())
        .map_err(|_| ProbeError::Lookup(format!("{:?} is not a host name", dial.server_name)))?;
    let config = hookway_certs::unverified_client(None).map_err(|error| ProbeError::Untestable(error.to_string()))?;
    TlsConnector::from(config).connect(name, stream).await.map_err(|error| classify_handshake_error(&error))
}

fn classify_handshake_error(error: &io::Error) -> ProbeError {
    match error.get_ref().and_then(|inner| inner.downcast_ref::<rustls::Error>()) {
        // An error that is not from TLS is an EOF or a reset.
        None => ProbeError::Closed,
        Some(rustls::Error::InvalidMessage(
            InvalidMessage::InvalidContentType | InvalidMessage::UnknownProtocolVersion,
        )) => ProbeError::Handshake("what answers there does not speak TLS".into()),
        Some(rustls::Error::AlertReceived(
            AlertDescription::BadCertificate | AlertDescription::CertificateRequired,
        )) => ProbeError::Untestable(NEEDS_CLIENT_CERTIFICATE.into()),
        // Go has cipher suites, key sizes and protocol quirks that rustls lacks, so only a real call can tell.
        Some(_) => ProbeError::Untestable(format!(
            "the doctor's own TLS library, which accepts less than the API server's, cannot talk to it: {}",
            describe_io_error(error)
        )),
    }
}

/// Sends an empty ClientHello on a new connection, and tells whether the server answers with an alert, as it should.
///
/// Both messages fit in the smallest of packets.
async fn answers_empty_client_hello(dialer: &Dialer<'_>, dial: &Dial) -> io::Result<bool> {
    let Ok(mut stream) = dialer.connect(dial).await else { return Ok(false) };
    stream.write_all(&EMPTY_CLIENT_HELLO).await?;
    stream.flush().await?;
    Ok(stream.read_u8().await? == TLS_ALERT_RECORD)
}

/// Sends `OPTIONS *`, which a Go server answers without calling any handler.
///
/// The result does not matter, because any reply shows that the request arrived, and so does a close.
async fn send_options(stream: TlsStream<BoxedStream>, dial: &Dial, padding_headers: usize) {
    let mut request = hyper::Request::options("*").header(HOST, authority(&dial.server_name, dial.port));
    for _ in 0..padding_headers {
        request = request.header("x-padding", "x".repeat(PADDING_HEADER_BYTES));
    }
    if let Ok(request) = request.body(Bytes::new()) {
        let _ = http::exchange(stream, request).await;
    }
}

/// Longer than a gateway takes to give up on an endpoint, so that the doctor learns the gateway's reason.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
const SMALL_EXCHANGE_DELAY: Duration = Duration::from_millis(1500);
/// Together, the padding headers are larger than a jumbo frame.
const PADDING_HEADERS: usize = 3;
const PADDING_HEADER_BYTES: usize = 3500;
/// A handshake record of four bytes, which holds a ClientHello of length 0.
const EMPTY_CLIENT_HELLO: [u8; 9] = [0x16, 3, 1, 0, 4, 1, 0, 0, 0];
const TLS_ALERT_RECORD: u8 = 0x15;
