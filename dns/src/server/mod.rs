//! What the three transports share.

mod stream;
mod udp;

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use hickory_proto::op::ResponseCode;
use hookway_base::Shutdown;
use hookway_certs::Certs;
use hookway_cluster::{Cluster, Snapshot};
use ipnet::IpNet;
use metrics::{Counter, counter};
use tokio::net::{TcpListener, UdpSocket};

use crate::answer::{Answer, Client, Pending, Responder, Transport};
use crate::forward::{ForwardLookup, Forwarder, Waiter};
use crate::network::is_private;

/// UDP and TCP, bound to one address.
pub struct Sockets {
    pub udp: UdpSocket,
    pub tcp: TcpListener,
}

/// It serves until the process exits, also through a drain, since the calls being finished may need names.
pub struct Server {
    pub responder: Responder,
    pub forwarder: Arc<Forwarder>,
    pub cluster: Cluster,
    /// Who may have other names looked up. Empty is loopback and the private ranges.
    pub allowed: Vec<IpNet>,
}

impl Server {
    pub fn serve(self: &Arc<Self>, sockets: Sockets) -> io::Result<()> {
        self.serve_until_cut(sockets, &Shutdown::default())
    }

    /// After the drain, it answers the UDP queries that it has read, and leaves the rest to a successor.
    pub fn serve_until_cut(self: &Arc<Self>, Sockets { udp, tcp }: Sockets, shutdown: &Shutdown) -> io::Result<()> {
        udp::start(udp, QueryHandler::new(self, Transport::Udp), shutdown)?;
        stream::start(tcp, None, QueryHandler::new(self, Transport::Tcp));
        Ok(())
    }

    pub fn serve_tls(self: &Arc<Self>, listener: TcpListener, certs: Certs) {
        stream::start(listener, Some(certs), QueryHandler::new(self, Transport::Tls));
    }
}

/// The server as one transport uses it.
struct QueryHandler {
    server: Arc<Server>,
    transport: Transport,
    replies: [(ResponseCode, Counter); CODES.len()],
}

enum Handled {
    Written,
    Later(Later),
    Silence,
}

struct Later(Box<Pending>, Box<Waiter>);

impl QueryHandler {
    fn new(server: &Arc<Server>, transport: Transport) -> Arc<Self> {
        let name = match transport {
            Transport::Udp => "udp",
            Transport::Tcp => "tcp",
            Transport::Tls => "tls",
        };
        let replies = CODES
            .map(|(code, label)| (code, counter!("hookway_dns_replies_total", "transport" => name, "code" => label)));
        Arc::new(Self { server: server.clone(), transport, replies })
    }

    /// Never waits.
    fn handle(&self, snapshot: &Snapshot, query: &[u8], from: IpAddr, reply: &mut Vec<u8>) -> Handled {
        let Server { responder, forwarder, allowed, .. } = &*self.server;
        let is_allowed = allowed.iter().any(|range| range.contains(&from.to_canonical()))
            || (allowed.is_empty() && is_private(from));
        let client = Client { transport: self.transport, may_recurse: is_allowed && forwarder.has_upstreams() };
        let mut answer = responder.answer(snapshot, query, client, reply);
        // There are upstreams, but only for other zones.
        if matches!(&answer, Answer::Forward(pending) if !forwarder.serves(&pending.question)) {
            answer = responder.answer(snapshot, query, Client { may_recurse: false, ..client }, reply);
        }
        let code = match answer {
            Answer::Written(code) => Some(code),
            Answer::Silence => None,
            Answer::Forward(pending) => match forwarder.look_up(&pending.question) {
                ForwardLookup::Now(message) => pending.finish(message, reply),
                ForwardLookup::Later(waiting) => return Handled::Later(Later(pending, waiting.into())),
            },
        };
        if self.count(code) { Handled::Written } else { Handled::Silence }
    }

    async fn finish(&self, Later(pending, waiting): Later) -> Option<Vec<u8>> {
        let mut reply = Vec::new();
        self.count(pending.finish(waiting.answer().await, &mut reply)).then_some(reply)
    }

    /// For a client that has too many questions out already.
    fn give_up(&self, Later(pending, _): Later) -> Option<Vec<u8>> {
        let mut reply = Vec::new();
        self.count(pending.finish(None, &mut reply)).then_some(reply)
    }

    /// Returns whether there is a reply.
    fn count(&self, code: Option<ResponseCode>) -> bool {
        self.replies.iter().filter(|(counted, _)| Some(*counted) == code).for_each(|(_, replies)| replies.increment(1));
        code.is_some()
    }
}

const CODES: [(ResponseCode, &str); 7] = [
    (ResponseCode::NoError, "NOERROR"),
    (ResponseCode::NXDomain, "NXDOMAIN"),
    (ResponseCode::ServFail, "SERVFAIL"),
    (ResponseCode::Refused, "REFUSED"),
    (ResponseCode::FormErr, "FORMERR"),
    (ResponseCode::NotImp, "NOTIMP"),
    (ResponseCode::BADVERS, "BADVERS"),
];
