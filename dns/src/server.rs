//! The UDP and TCP servers.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use hickory_proto::op::{ResponseCode, SerialMessage};
use hickory_server::net::DnsStreamHandle;
use hickory_server::net::runtime::iocompat::AsyncIoTokioAsStd;
use hickory_server::net::tcp::TcpStream as Framed;
use hickory_server::server::TimeoutStream;
use hookway_base::accept::Limited;
use hookway_cluster::{Cluster, ClusterDomain, Snapshot};
use metrics::{Counter, counter};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tracing::debug;

use crate::answer::{Responder, Transport};

/// Both transports, bound to one address.
pub struct Sockets {
    pub udp: UdpSocket,
    pub tcp: TcpListener,
}

/// Serves until the process exits. It goes on through a drain, since the calls being finished may need names.
pub fn start(sockets: Sockets, domain: &ClusterDomain, cluster: &Cluster) {
    let service = |transport| Arc::new(Service::new(transport, domain, cluster));
    tokio::spawn(serve_udp(sockets.udp, service(Transport::Udp)));

    // hickory's own accept loop has no limit on connections, so its framing runs under ours.
    let service = service(Transport::Tcp);
    tokio::spawn(Limited::new("dns", sockets.tcp, MAX_TCP_CONNECTIONS).serve(
        std::future::pending(),
        move |stream, slot| {
            let service = service.clone();
            tokio::spawn(async move {
                if let Err(error) = serve_tcp(stream, &service).await {
                    debug!("a DNS connection ended: {error}");
                }
                drop(slot);
            });
        },
    ));
}

struct Service {
    responder: Responder,
    cluster: Cluster,
    transport: Transport,
    replies: [(ResponseCode, Counter); CODES.len()],
}

impl Service {
    fn new(transport: Transport, domain: &ClusterDomain, cluster: &Cluster) -> Self {
        let name = match transport {
            Transport::Udp => "udp",
            Transport::Tcp => "tcp",
        };
        let replies = CODES
            .map(|(code, label)| (code, counter!("hookway_dns_replies_total", "transport" => name, "code" => label)));
        Self { responder: Responder::new(domain), cluster: cluster.clone(), transport, replies }
    }

    /// Returns whether there is a reply to send.
    fn answer(&self, snapshot: &Snapshot, query: &[u8], reply: &mut Vec<u8>) -> bool {
        let code = self.responder.answer(snapshot, query, self.transport, reply);
        if let Some((_, replies)) = self.replies.iter().find(|(counted, _)| Some(*counted) == code) {
            replies.increment(1);
        }
        code.is_some()
    }
}

/// Answers inline, a batch at a time: no task for each query, and one snapshot for each batch.
async fn serve_udp(socket: UdpSocket, service: Arc<Service>) {
    let (mut query, mut reply) = (vec![0; MAX_UDP_QUERY], Vec::new());
    while socket.readable().await.is_ok() {
        {
            let snapshot = service.cluster.load();
            for _ in 0..UDP_BATCH {
                let Ok((length, client)) = socket.try_recv_from(&mut query) else { break };
                if service.answer(&snapshot, &query[..length], &mut reply) {
                    // A full socket loses the reply, as the network could, and the client asks again.
                    let _ = socket2::SockRef::from(&socket).send_to(&reply, &client.into());
                }
            }
        }
        tokio::task::coop::consume_budget().await;
    }
}

async fn serve_tcp(stream: TcpStream, service: &Service) -> io::Result<()> {
    let client = stream.peer_addr()?;
    // The stream writes each reply before it reads the next query, so its queue never grows.
    let (framed, mut replies) = Framed::from_stream_with_buffer_size(AsyncIoTokioAsStd(stream), client, 1);
    let mut queries = TimeoutStream::new(framed, TCP_IDLE_TIMEOUT);
    while let Some(query) = queries.next().await {
        let mut reply = Vec::new();
        if !service.answer(&service.cluster.load(), query?.bytes(), &mut reply) {
            break;
        }
        replies.send(SerialMessage::new(reply, client)).map_err(io::Error::other)?;
    }
    Ok(())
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
const UDP_BATCH: usize = 32;
const MAX_UDP_QUERY: usize = 4096;
const MAX_TCP_CONNECTIONS: usize = 1024;
const TCP_IDLE_TIMEOUT: Duration = Duration::from_secs(10);
