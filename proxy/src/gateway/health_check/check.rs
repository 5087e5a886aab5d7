//! Dialling each webhook now and then, by the paths that a real call takes, and reading its certificate.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use hookway_base::race::plain_words;
use hookway_certs::{Validity, unverified_client};
use hookway_cluster::Kind;
use k8s_openapi::jiff::Timestamp;
use metrics::gauge;
use rustls::ClientConnection;
use rustls::pki_types::ServerName;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::Failure;
use crate::gateway::refusal::ServicePort;
use crate::gateway::{DialPurpose, Gateway, Upstream, UpstreamStream};
use crate::io::destination::{Destination, Host};
use crate::io::stream::{Stream, StreamReader, StreamWriter};

/// Follows which Service ports are called and, given an interval, checks them. It ends with the drain.
pub(crate) async fn run(gateway: Arc<Gateway>, interval: Option<Duration>) {
    let cluster = &gateway.options.cluster;
    let following = async {
        let (mut changes, left_out) = (cluster.changes(), gauge!("hookway_webhooks_over_limit"));
        let mut is_starting = true;
        loop {
            let snapshot = cluster.snapshot();
            left_out.set(gateway.webhooks.follow(&snapshot, is_starting) as f64);
            is_starting = !snapshot.knows(&Kind::ALL);
            drop(snapshot);
            if !is_starting {
                sleep(TICK).await;
            }
            let _ = changes.changed().await;
        }
    };
    let checking = async {
        let Some(interval) = interval else { return std::future::pending().await };
        cluster.known(&Kind::SERVICES).await;
        loop {
            sleep(TICK).await;
            let due = futures_util::stream::iter(gateway.webhooks.due(interval));
            due.for_each_concurrent(AT_ONCE, |target| check(&gateway, target)).await;
        }
    };
    tokio::select! {
        () = following => {}
        () = checking => {}
        () = gateway.options.shutdown.draining() => {}
    }
}

async fn check(gateway: &Gateway, target: ServicePort) {
    let name = format!("{}.{}.svc", target.service.name(), target.service.namespace());
    let destination = Destination { host: Host::Name(name.clone()), port: target.port };
    let (taken, found) = match gateway.dial(DialPurpose::Check, &destination).await {
        Ok(Upstream { mut backend, taken, .. }) => {
            let found = read_certificate(&mut backend, name).await;
            let failed = |error| Failure {
                code: "tls-failed",
                reason: format!("{target} showed no certificate at {}: {}", taken.address, plain_words(&error)),
                at: Timestamp::now(),
            };
            let found = found.map_err(failed);
            (Some(taken), found)
        }
        Err(refusal) => (None, Err(Failure::from(&refusal))),
    };
    match (gateway.webhooks.note_check(&target, taken, found.clone()), found) {
        (Some(false), Ok(_)) => info!("the webhook {target} passes its check again"),
        (Some(true) | None, Err(failure)) => warn!("a webhook failed its check: {}", failure.reason),
        _ => {}
    }
}

pub(crate) async fn read_certificate(backend: &mut UpstreamStream, name: String) -> io::Result<Validity> {
    match backend {
        UpstreamStream::Direct(stream) => certificate(stream, name).await,
        UpstreamStream::Tunnel { stream, .. } => certificate(&mut **stream, name).await,
    }
}

/// Sends no request. A server that shows its certificate and then wants ours has still passed.
async fn certificate(stream: &mut impl Stream, name: String) -> io::Result<Validity> {
    let name = ServerName::try_from(name).map_err(io::Error::other)?;
    let mut tls =
        unverified_client(None).and_then(|config| ClientConnection::new(config, name)).map_err(io::Error::other)?;
    let (mut source, mut sink) = stream.split();
    let shaken = timeout(HANDSHAKE_TIMEOUT, handshake(&mut tls, &mut source, &mut sink)).await;
    // Servers log a reset as an error, so the end is a clean one.
    let parting = async {
        tls.send_close_notify();
        flush(&mut tls, &mut sink).await?;
        sink.finish().await?;
        while source.recv().await?.is_some() {
            tokio::task::coop::consume_budget().await;
        }
        io::Result::Ok(())
    };
    let _ = timeout(PARTING_TIMEOUT, parting).await;
    match (tls.peer_certificates().and_then(<[_]>::first), shaken) {
        (Some(leaf), _) => {
            Validity::of_der(leaf).map_err(|problem| io::Error::other(format!("what it sent {problem}")))
        }
        (None, Ok(Err(error))) => Err(error),
        (None, _) => Err(io::Error::other("the TLS handshake stalled")),
    }
}

async fn handshake(
    tls: &mut ClientConnection,
    source: &mut impl StreamReader,
    sink: &mut impl StreamWriter,
) -> io::Result<()> {
    while tls.is_handshaking() {
        flush(tls, sink).await?;
        let data = source.recv().await?.ok_or_else(|| io::Error::other("it closed the connection"))?;
        let mut rest = &data[..];
        while !rest.is_empty() && tls.read_tls(&mut rest)? > 0 {
            tls.process_new_packets().map_err(io::Error::other)?;
        }
        tokio::task::coop::consume_budget().await;
    }
    Ok(())
}

async fn flush(tls: &mut ClientConnection, sink: &mut impl StreamWriter) -> io::Result<()> {
    let mut records = Vec::new();
    while tls.wants_write() {
        tls.write_tls(&mut records)?;
    }
    if records.is_empty() { Ok(()) } else { sink.send(records.into()).await }
}

const TICK: Duration = Duration::from_millis(500);
const AT_ONCE: usize = 16;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(4);
const PARTING_TIMEOUT: Duration = Duration::from_millis(500);
