//! One exchange with one upstream: a query and its reply.
//!
//! glibc sends no EDNS unless it is told to, and CoreDNS sends what its client did. Many sites therefore have a
//! nameserver or a firewall that mishandles EDNS and has never been noticed, and an exchange falls back to a plain query.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Mutex;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use hickory_proto::op::{Edns, Message, Query, ResponseCode};
use hookway_base::lock;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::{Instant, sleep, timeout};

use super::reply;
use crate::network::MAX_UDP_PAYLOAD;
use crate::question::Question;

/// How long all of a zone's upstreams together have to answer. It is just under the 5 s after which clients give up.
pub(super) const TIMEOUT: Duration = Duration::from_millis(4800);

/// An upstream that is asked over UDP and TCP.
pub(super) struct PlainUpstream {
    address: SocketAddr,
    /// When a plain query last worked where one with EDNS had not.
    needed_plain_at: Mutex<Option<Instant>>,
}

impl PlainUpstream {
    pub(super) fn new(address: SocketAddr) -> Self {
        Self { address, needed_plain_at: Mutex::default() }
    }

    /// Returns the upstream's reply, whatever its code. Only the caller's deadline ends the wait for a silent one.
    pub(super) async fn query(&self, question: &Question) -> io::Result<Message> {
        let avoids_edns = lock(&self.needed_plain_at).is_some_and(|at| at.elapsed() < PLAIN_PERIOD);
        let first = request(question, question.dnssec_ok || !avoids_edns);
        // Silence is no reason to give up DNSSEC records that the client has asked for.
        let second = request(question, question.dnssec_ok);
        let (reply, mut used) = self.query_until_answered(&first, &second).await?;
        let plain = request(question, false);
        let reply = if used.edns.is_some() && rejects_edns(&reply) {
            used = &plain;
            self.query_until_answered(&plain, &plain).await?.0
        } else {
            reply
        };
        if first.edns.is_some() && used.edns.is_none() && reply::is_conclusive(&reply) {
            *lock(&self.needed_plain_at) = Some(Instant::now());
        }
        Ok(reply)
    }

    /// Sends `first` over UDP. While there is no reply, it also sends `second` over UDP, and then over TCP.
    ///
    /// Returns the first reply, with the request that it is for.
    async fn query_until_answered<'a>(
        &self,
        first: &'a Message,
        second: &'a Message,
    ) -> io::Result<(Message, &'a Message)> {
        let steps = [(first, false), (second, false), (second, true), (first, false)];
        let mut steps = steps.into_iter().peekable();
        let mut running = FuturesUnordered::<BoxFuture<'_, _>>::new();
        let mut error = None;
        loop {
            if let Some((request, is_tcp)) = steps.next() {
                running.push(Box::pin(async move {
                    let reply = if is_tcp { self.over_tcp(request).await } else { self.over_udp_first(request).await };
                    reply.map(|reply| (reply, request))
                }));
            }
            tokio::select! {
                finished = running.next() => match finished {
                    Some(Ok(answered)) => return Ok(answered),
                    Some(Err(failure)) => drop(error.get_or_insert(failure)),
                    None => return Err(error.unwrap_or_else(|| io::ErrorKind::TimedOut.into())),
                },
                () = sleep(RETRY_INTERVAL), if steps.peek().is_some() => {}
            }
        }
    }

    /// Asks over UDP, and again over TCP if the reply is truncated. If TCP fails, any records that did arrive will do.
    async fn over_udp_first(&self, request: &Message) -> io::Result<Message> {
        let reply = self.over_udp(request).await?;
        match (reply.metadata.truncation, reply.answers.is_empty()) {
            (false, _) => Ok(reply),
            (true, true) => self.over_tcp(request).await,
            (true, false) => {
                Ok(timeout(RETRY_INTERVAL, self.over_tcp(request)).await.ok().and_then(Result::ok).unwrap_or(reply))
            }
        }
    }

    /// Against spoofing, the kernel picks a random port and takes only the upstream's datagrams, and those that do not
    /// have the request's random ID and its question are ignored.
    async fn over_udp(&self, request: &Message) -> io::Result<Message> {
        let any: SocketAddr =
            if self.address.is_ipv4() { (Ipv4Addr::UNSPECIFIED, 0).into() } else { (Ipv6Addr::UNSPECIFIED, 0).into() };
        let socket = UdpSocket::bind(any).await?;
        socket.connect(self.address).await?;
        socket.send(&request.to_vec().map_err(io::Error::other)?).await?;
        loop {
            // Some servers send more than they were offered room for. The large buffer is held only for the read.
            socket.peek_from(&mut [0]).await?;
            let mut bytes = Vec::with_capacity(u16::MAX.into());
            socket.recv_buf(&mut bytes).await?;
            if let Some(reply) = reply::parse_for(request, &bytes) {
                return Ok(reply);
            }
        }
    }

    async fn over_tcp(&self, request: &Message) -> io::Result<Message> {
        over_stream(&mut TcpStream::connect(self.address).await?, request).await
    }
}

/// Builds a query with a random ID. Without EDNS, it is the same as glibc's.
pub(super) fn request(question: &Question, has_edns: bool) -> Message {
    let mut request = Message::query();
    request.add_query(Query::query(question.name.clone(), question.record_type));
    request.metadata.recursion_desired = true;
    request.metadata.checking_disabled = question.checking_disabled;
    if has_edns {
        request.metadata.authentic_data = true;
        request.edns.insert(Edns::new()).set_max_payload(MAX_UDP_PAYLOAD).set_dnssec_ok(question.dnssec_ok);
    }
    request
}

/// Sends one query over TCP or TLS, and reads its reply.
pub(super) async fn over_stream(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    request: &Message,
) -> io::Result<Message> {
    let bytes = request.to_vec().map_err(io::Error::other)?;
    stream.write_all(&[&(bytes.len() as u16).to_be_bytes(), &bytes[..]].concat()).await?;
    stream.flush().await?;
    let mut bytes = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut bytes).await?;
    reply::parse_for(request, &bytes).ok_or_else(|| io::Error::other("it answered another question"))
}

/// Whether a reply may be an error only because the query had EDNS (RFC 6891, section 7).
fn rejects_edns(reply: &Message) -> bool {
    match reply.metadata.response_code {
        ResponseCode::NoError | ResponseCode::NXDomain => false,
        ResponseCode::ServFail | ResponseCode::Refused => reply.edns.is_none(),
        _ => true,
    }
}

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// For how long an upstream that has needed a plain query gets those first. A lost packet can look the same, so it is short.
const PLAIN_PERIOD: Duration = Duration::from_secs(60);
