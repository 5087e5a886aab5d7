//! Making the API server's dials, from this host.

pub(crate) mod remote;
pub(crate) mod review;
pub(crate) mod sample;

mod connect;

use std::time::Duration;
use std::{fmt, io};

use bytes::Bytes;
use futures_util::FutureExt;
use hookway_base::http;
use hookway_base::race::plain_words;
use hyper::header::HOST;
use rustls::AlertDescription;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep, timeout_at};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

pub(crate) use self::connect::Dialer;
use self::connect::Stream;
use crate::certificate::Chain;
use crate::dial_plan::{Dial, authority};

/// What came of a dial.
#[derive(Clone, Default)]
pub(crate) struct ProbeResult {
    /// Empty unless the handshake ended.
    pub(crate) chain: Chain,
    pub(crate) fault: Option<ProbeError>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ProbeError {
    Lookup(String),
    NoRoute(String),
    Timeout(Duration),
    Refused,
    /// The egress proxy itself cannot be used.
    EgressDown(String),
    /// A proxy said why it cannot connect.
    ProxyRefused(String),
    /// It was connected, and then closed without a word.
    Closed,
    /// It was connected, and then nothing came.
    Silent,
    /// The same, but only for what takes more than one packet.
    LargeStalls,
    Handshake(String),
    /// The doctor cannot go where the API server does, for this reason.
    Untestable(String),
}

impl ProbeResult {
    /// Whether a proxy took the dial, and the fault lies beyond it.
    pub(crate) fn was_carried(&self) -> bool {
        matches!(self.fault, Some(ProbeError::ProxyRefused(_) | ProbeError::Closed))
    }
}

impl fmt::Display for ProbeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Timeout(limit) => write!(f, "no answer in {} s", limit.as_secs()),
            Self::Refused => f.write_str("connection refused"),
            Self::Closed => f.write_str("it connects, and is closed before the TLS handshake"),
            Self::Silent => write!(f, "it connects, and then gets no answer in {} s", LIMIT.as_secs()),
            Self::LargeStalls => {
                f.write_str("it connects and small messages pass, but large payloads stall; suspect MTU")
            }
            Self::Lookup(text)
            | Self::NoRoute(text)
            | Self::EgressDown(text)
            | Self::ProxyRefused(text)
            | Self::Handshake(text)
            | Self::Untestable(text) => f.write_str(text),
        }
    }
}

impl Dialer<'_> {
    /// Connects, shakes hands, and sends a request that fills several packets.
    pub(crate) async fn examine(&self, dial: &Dial) -> ProbeResult {
        let deadline = Instant::now() + LIMIT;
        let stream = match timeout_at(deadline, self.connect(dial)).await.unwrap_or(Err(ProbeError::Timeout(LIMIT))) {
            Ok(stream) => stream,
            Err(fault) => return ProbeResult { chain: Vec::new(), fault: Some(fault) },
        };
        let stream = match unless_stalled(deadline, handshake(stream, dial), self.answers_small_hello(dial)).await {
            Ok(stream) => stream,
            Err(fault) => return ProbeResult { chain: Vec::new(), fault: Some(fault) },
        };
        let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
        let small = async { options(self.open(dial).await.ok()?, dial, 0).map(Some).await };
        let large = options(stream, dial, PADDING_HEADERS).map(Ok);
        ProbeResult { chain, fault: unless_stalled(deadline, large, small).await.err() }
    }

    pub(crate) async fn open(&self, dial: &Dial) -> Result<TlsStream<Stream>, ProbeError> {
        handshake(self.connect(dial).await?, dial).await
    }

    /// An empty ClientHello, which a TLS server answers with an alert. Both fit in the smallest of packets.
    async fn answers_small_hello(&self, dial: &Dial) -> Option<()> {
        let mut stream = self.connect(dial).await.ok()?;
        stream.write_all(&[0x16, 3, 1, 0, 4, 1, 0, 0, 0]).await.ok()?;
        stream.flush().await.ok()?;
        (stream.read_u8().await.ok()? == TLS_ALERT).then_some(())
    }
}

/// Waits for `work`. If that is slow, `small` is tried beside it, to tell a dead peer from a path that drops large packets.
async fn unless_stalled<T>(
    deadline: Instant,
    work: impl Future<Output = Result<T, ProbeError>>,
    small: impl Future<Output = Option<()>>,
) -> Result<T, ProbeError> {
    let mut stall = ProbeError::Silent;
    let trying_small = async {
        sleep(HEDGE).await;
        if small.await.is_some() {
            stall = ProbeError::LargeStalls;
        }
        std::future::pending().await
    };
    let finished = tokio::select! {
        finished = timeout_at(deadline, work) => finished.ok(),
        never = trying_small => never,
    };
    finished.unwrap_or(Err(stall))
}

async fn handshake(stream: Stream, dial: &Dial) -> Result<TlsStream<Stream>, ProbeError> {
    let name = ServerName::try_from(dial.server_name.clone())
        .map_err(|_| ProbeError::Lookup(format!("{:?} is not a host name", dial.server_name)))?;
    let config = hookway_certs::unverified_client(None).map_err(|error| ProbeError::Untestable(error.to_string()))?;
    TlsConnector::from(config).connect(name, stream).await.map_err(|error| handshake_fault(&error))
}

fn handshake_fault(error: &io::Error) -> ProbeError {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        None => ProbeError::Closed,
        Some(rustls::Error::InvalidMessage(_)) => ProbeError::Handshake("what answers there does not speak TLS".into()),
        Some(rustls::Error::AlertReceived(
            AlertDescription::BadCertificate | AlertDescription::CertificateRequired,
        )) => ProbeError::Untestable("it asks for the API server's client certificate".into()),
        Some(_) => ProbeError::Handshake(plain_words(error)),
    }
}

/// `OPTIONS *` reaches no handler of a Go server. Any reply will do, and so will a close: the request arrived.
async fn options(stream: TlsStream<Stream>, dial: &Dial, padding_headers: usize) {
    let request = hyper::Request::options("*").header(HOST, authority(&dial.server_name, dial.port));
    let request = (0..padding_headers).fold(request, |request, _| request.header("x-padding", "x".repeat(3500)));
    if let Ok(request) = request.body(Bytes::new()) {
        let _ = http::exchange(stream, request).await;
    }
}

/// Longer than a gateway takes to give up on a backend, so that its reason is heard.
const LIMIT: Duration = Duration::from_secs(5);
const HEDGE: Duration = Duration::from_millis(1500);
/// Enough to overfill a jumbo frame.
const PADDING_HEADERS: usize = 3;
const TLS_ALERT: u8 = 0x15;
