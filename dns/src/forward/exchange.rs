//! One exchange with one upstream: a query and its reply.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::StreamExt;
use hickory_proto::op::{DnsRequest, DnsRequestOptions, Edns, Message, Query, ResponseCode, SerialMessage};
use hickory_server::net::DnsStreamHandle;
use hickory_server::net::runtime::TokioRuntimeProvider;
use hickory_server::net::runtime::iocompat::AsyncIoTokioAsStd;
use hickory_server::net::tcp::TcpStream as Framed;
use hickory_server::net::udp::UdpClientStream;
use hickory_server::net::xfer::DnsRequestSender;
use tokio::net::TcpStream;

use crate::network::MAX_UDP_PAYLOAD;
use crate::question::Question;

/// How long all of a zone's upstreams together have to answer. It is less than the 5 s after which clients give up.
pub(super) const TIMEOUT: Duration = Duration::from_secs(3);

/// Asks `server` over UDP, from a random port and with a random ID, and again over TCP if the reply is truncated.
///
/// A referral, or any code but NOERROR and NXDOMAIN, is an error, so that the next upstream is tried.
pub(super) async fn query(server: SocketAddr, question: &Question) -> io::Result<Message> {
    let mut request = Message::query();
    request.add_query(Query::query(question.name.clone(), question.record_type));
    request.metadata.recursion_desired = true;
    request.metadata.checking_disabled = question.checking_disabled;
    request.metadata.authentic_data = true;
    request.edns.insert(Edns::new()).set_max_payload(MAX_UDP_PAYLOAD).set_dnssec_ok(question.dnssec_ok);

    let mut reply = query_over_udp(server, request.clone()).await?;
    if reply.metadata.truncation {
        reply = query_over_tcp(server, &request).await?;
    }
    let is_referral = !reply.metadata.authoritative && !reply.metadata.recursion_available && reply.answers.is_empty();
    match reply.metadata.response_code {
        ResponseCode::NoError if is_referral => Err(io::Error::other("it does not recurse")),
        ResponseCode::NoError | ResponseCode::NXDomain => Ok(reply),
        other => Err(io::Error::other(other.to_string())),
    }
}

async fn query_over_udp(server: SocketAddr, request: Message) -> io::Result<Message> {
    // The kernel's ephemeral ports are random too. Unlike hickory's choice, they are never ports that the host's own
    // services are about to bind.
    let mut client = UdpClientStream::builder(server, TokioRuntimeProvider::new())
        .with_os_port_selection(true)
        .with_retry_interval_floor(1000)
        .build();
    let mut replies = client.send_message(DnsRequest::new(request, DnsRequestOptions::default()));
    let reply = replies.next().await.ok_or(io::ErrorKind::TimedOut)?;
    Ok(reply.map_err(io::Error::other)?.into_message())
}

async fn query_over_tcp(server: SocketAddr, request: &Message) -> io::Result<Message> {
    let stream = TcpStream::connect(server).await?;
    let (mut framed, mut sender) = Framed::from_stream(AsyncIoTokioAsStd(stream), server);
    let bytes = request.to_vec().map_err(io::Error::other)?;
    sender.send(SerialMessage::new(bytes, server)).map_err(io::Error::other)?;

    let frame = framed.next().await.ok_or(io::ErrorKind::UnexpectedEof)??;
    let reply = Message::from_vec(frame.bytes()).map_err(io::Error::other)?;
    if reply.metadata.id != request.metadata.id || reply.queries != request.queries {
        return Err(io::Error::other("it answered another question"));
    }
    Ok(reply)
}
