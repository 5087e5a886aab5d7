//! One question to one upstream.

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

use super::Question;
use crate::network::MAX_UDP_PAYLOAD;

/// For all upstreams together. Resolvers give up after 5 s.
pub(super) const TIMEOUT: Duration = Duration::from_secs(3);

/// From a random port with a random ID, and again over TCP if the reply is cut short. A refusal is an error, so that
/// the next upstream is tried.
pub(super) async fn ask(server: SocketAddr, question: &Question) -> io::Result<Message> {
    let mut request = Message::query();
    request.add_query(Query::query(question.name.clone(), question.record_type));
    (request.metadata.recursion_desired, request.metadata.checking_disabled) = (true, question.checking_disabled);
    request.metadata.authentic_data = true;
    request.edns.insert(Edns::new()).set_max_payload(MAX_UDP_PAYLOAD).set_dnssec_ok(question.dnssec_ok);

    let mut reply = over_udp(server, request.clone()).await?;
    if reply.metadata.truncation {
        reply = over_tcp(server, &request).await?;
    }
    let is_final = reply.metadata.authoritative || reply.metadata.recursion_available || !reply.answers.is_empty();
    match reply.metadata.response_code {
        ResponseCode::NoError if !is_final => Err(io::Error::other("it does not recurse")),
        ResponseCode::NoError | ResponseCode::NXDomain => Ok(reply),
        other => Err(io::Error::other(other.to_string())),
    }
}

async fn over_udp(server: SocketAddr, request: Message) -> io::Result<Message> {
    // The kernel's ports are random too, and are not those that the host's own services are about to bind.
    let client = UdpClientStream::builder(server, TokioRuntimeProvider::new()).with_os_port_selection(true);
    let mut replies = client
        .with_retry_interval_floor(1000)
        .build()
        .send_message(DnsRequest::new(request, DnsRequestOptions::default()));
    Ok(replies.next().await.ok_or(io::ErrorKind::TimedOut)?.map_err(io::Error::other)?.into_message())
}

async fn over_tcp(server: SocketAddr, request: &Message) -> io::Result<Message> {
    let (mut framed, mut sender) = Framed::from_stream(AsyncIoTokioAsStd(TcpStream::connect(server).await?), server);
    sender.send(SerialMessage::new(request.to_vec().map_err(io::Error::other)?, server)).map_err(io::Error::other)?;
    let reply = Message::from_vec(framed.next().await.ok_or(io::ErrorKind::UnexpectedEof)??.bytes())
        .map_err(io::Error::other)?;
    let is_ours = reply.metadata.id == request.metadata.id && reply.queries == request.queries;
    is_ours.then_some(reply).ok_or_else(|| io::Error::other("it answered another question"))
}
