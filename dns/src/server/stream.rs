//! DNS over TCP and TLS.
//!
//! hickory's own server has no limit on connections, answers each one's queries in turn, and keeps one certificate.
//! So its framing and its timer run here under our accept loop.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hickory_proto::op::SerialMessage;
use hickory_server::net::DnsStreamHandle;
use hickory_server::net::runtime::iocompat::AsyncIoTokioAsStd;
use hickory_server::net::tcp::TcpStream as Framed;
use hickory_server::server::TimeoutStream;
use hookway_base::accept::Limited;
use hookway_base::{Seats, handover, supervisor};
use hookway_certs::Certs;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tracing::debug;

use super::{Handled, QueryHandler};

/// With `certs`, it serves TLS.
pub(super) fn start(listener: TcpListener, certs: Option<Certs>, service: Arc<QueryHandler>) {
    let seats = Arc::new(Seats::<IpAddr>::per_key(MAX_CONNECTIONS_PER_CLIENT));
    let listener = Limited::new("dns", listener, MAX_CONNECTIONS);
    let serving = listener.serve(handover::successor_serving(), move |stream, slot| {
        let (service, certs, seats) = (service.clone(), certs.clone(), seats.clone());
        tokio::spawn(async move {
            let Ok(client) = stream.peer_addr() else { return };
            let seat = seats.take(client.ip());
            tokio::select! {
                result = accept(stream, client, certs, &service) => {
                    if let Err(error) = result {
                        debug!("a DNS connection ended: {error}");
                    }
                }
                () = seat.lost() => {}
            }
            drop(slot);
        });
    });
    supervisor::spawn("the DNS listener", serving);
}

async fn accept(stream: TcpStream, client: SocketAddr, certs: Option<Certs>, service: &QueryHandler) -> io::Result<()> {
    let Some(certs) = certs else { return serve(stream, client, service).await };
    let config = certs.state().and_then(|state| state.dns.clone()).ok_or(io::ErrorKind::NotConnected)?;
    serve(timeout(IDLE_TIMEOUT, TlsAcceptor::from(config).accept(stream)).await??, client, service).await
}

/// Replies leave as they are ready, so a query for an upstream never holds up the next (RFC 7766).
async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + Sync + 'static,
    client: SocketAddr,
    service: &QueryHandler,
) -> io::Result<()> {
    // Polling for a query first writes the replies, so a client that does not read is not read from either.
    let (framed, mut replies) =
        Framed::from_stream_with_buffer_size(AsyncIoTokioAsStd(stream), client, MAX_WAITING * 2);
    let (mut queries, mut waiting, mut is_open) =
        (TimeoutStream::new(framed, IDLE_TIMEOUT), FuturesUnordered::new(), true);
    while is_open || !waiting.is_empty() {
        let reply = tokio::select! {
            Some(reply) = waiting.next() => reply,
            query = queries.next(), if is_open => {
                let (Some(query), mut reply) = (query.transpose()?, Vec::new()) else {
                    is_open = false;
                    continue;
                };
                match service.handle(&service.server.cluster.load(), query.bytes(), client.ip(), &mut reply) {
                    Handled::Written => Some(reply),
                    Handled::Later(later) if waiting.len() >= MAX_WAITING => service.give_up(later),
                    Handled::Later(later) => {
                        waiting.push(service.finish(later));
                        continue;
                    }
                    Handled::Silence => return Ok(()),
                }
            }
        };
        replies.send(SerialMessage::new(reply.ok_or(io::ErrorKind::InvalidData)?, client)).map_err(io::Error::other)?;
        // A client that has closed its half still gets its replies.
        if !is_open {
            queries.next().await.transpose()?;
        }
    }
    Ok(())
}

const MAX_CONNECTIONS: usize = 4096;
const MAX_CONNECTIONS_PER_CLIENT: usize = 256;
const MAX_WAITING: usize = 128;
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
