//! DNS over TCP and TLS.
//!
//! hickory's own server has no limit on connections, answers each connection's queries one at a time, and cannot change
//! its certificate. So only its framing and its idle timer are used, under our own accept loop.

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
use hookway_base::limits::PerKeyLimiter;
use hookway_base::net::accept::LimitedListener;
use hookway_base::net::handover;
use hookway_base::supervisor;
use hookway_certs::Certs;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tracing::debug;

use super::handler::{Handled, QueryHandler};

/// Starts accepting connections in the background, until a successor takes over. With `certs`, it serves TLS.
pub(super) fn start(listener: TcpListener, certs: Option<Certs>, handler: Arc<QueryHandler>) {
    let client_limiter = Arc::new(PerKeyLimiter::<IpAddr>::new(MAX_CONNECTIONS_PER_CLIENT));
    let listener = LimitedListener::new("dns", listener, MAX_CONNECTIONS);
    let accept_loop = listener.serve(handover::successor_serving(), move |stream, listener_permit| {
        let handler = handler.clone();
        let certs = certs.clone();
        let client_limiter = client_limiter.clone();
        tokio::spawn(async move {
            let Ok(client) = stream.peer_addr() else { return };
            let client_permit = client_limiter.acquire(client.ip());
            tokio::select! {
                result = serve_connection(stream, client, certs, &handler) => {
                    if let Err(error) = result {
                        debug!("a DNS connection ended: {error}");
                    }
                }
                () = client_permit.evicted() => {}
            }
            drop(listener_permit);
        });
    });
    supervisor::spawn("the DNS listener", accept_loop);
}

async fn serve_connection(
    stream: TcpStream,
    client: SocketAddr,
    certs: Option<Certs>,
    handler: &QueryHandler,
) -> io::Result<()> {
    let Some(certs) = certs else { return serve_queries(stream, client, handler).await };
    let config = certs.state().and_then(|state| state.dns.clone()).ok_or(io::ErrorKind::NotConnected)?;
    let stream = timeout(IDLE_TIMEOUT, TlsAcceptor::from(config).accept(stream)).await??;
    serve_queries(stream, client, handler).await
}

/// Answers pipelined queries. Each reply is sent as soon as it is ready, so a forwarded query never holds up the next
/// one (RFC 7766).
async fn serve_queries(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + Sync + 'static,
    client: SocketAddr,
    handler: &QueryHandler,
) -> io::Result<()> {
    // Polling `queries` first writes the queued replies, so a client that does not read is not read from either.
    let (framed, mut replies) =
        Framed::from_stream_with_buffer_size(AsyncIoTokioAsStd(stream), client, MAX_FORWARDED_QUERIES * 2);
    let mut queries = TimeoutStream::new(framed, IDLE_TIMEOUT);
    let mut forwarded = FuturesUnordered::new();
    let mut is_half_closed = false;
    while !is_half_closed || !forwarded.is_empty() {
        let reply = tokio::select! {
            Some(reply) = forwarded.next() => reply,
            query = queries.next(), if !is_half_closed => {
                let Some(query) = query.transpose()? else {
                    is_half_closed = true;
                    continue;
                };
                let mut reply = Vec::new();
                match handler.handle(&handler.server.cluster.load(), query.bytes(), client.ip(), &mut reply) {
                    Handled::Reply => Some(reply),
                    Handled::Forwarded(query) if forwarded.len() >= MAX_FORWARDED_QUERIES => handler.fail(query),
                    Handled::Forwarded(query) => {
                        forwarded.push(handler.finish(query));
                        continue;
                    }
                    Handled::NoReply => return Ok(()),
                }
            }
        };
        let reply = reply.ok_or(io::ErrorKind::InvalidData)?;
        replies.send(SerialMessage::new(reply, client)).map_err(io::Error::other)?;
        // A client that has sent FIN still gets its replies, and only polling `queries` writes them.
        if is_half_closed {
            queries.next().await.transpose()?;
        }
    }
    Ok(())
}

const MAX_CONNECTIONS: usize = 4096;
/// The most connections from one IP address. A further one evicts that client's oldest.
const MAX_CONNECTIONS_PER_CLIENT: usize = 256;
/// The most queries on one connection that may wait for an upstream. Further ones get SERVFAIL.
const MAX_FORWARDED_QUERIES: usize = 128;
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
