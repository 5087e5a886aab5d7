//! The DNS server and its listeners for UDP, TCP and TLS.

mod handler;
mod stream;
mod udp;

use std::io;
use std::sync::Arc;

use hookway_base::Shutdown;
use hookway_certs::Certs;
use tokio::net::{TcpListener, UdpSocket};

use self::handler::QueryHandler;
pub use self::handler::{QUERY_LOG, Server};
use crate::answer::Transport;

/// A UDP socket and a TCP listener that are bound to the same address.
pub struct Sockets {
    pub udp: UdpSocket,
    pub tcp: TcpListener,
}

impl Server {
    /// Starts serving plain DNS in the background.
    ///
    /// It keeps serving during a drain, because the calls that are being finished may need names. After the drain it
    /// answers the UDP queries that it has already read, and leaves the rest in the socket for a successor.
    pub fn serve_udp_and_tcp(self: &Arc<Self>, sockets: Sockets, shutdown: &Shutdown) -> io::Result<()> {
        udp::start(sockets.udp, QueryHandler::new(self, Transport::Udp), shutdown)?;
        stream::start(sockets.tcp, None, QueryHandler::new(self, Transport::Tcp));
        Ok(())
    }

    /// Starts serving DNS over TLS (RFC 7858) in the background. Each connection gets the current certificate.
    pub fn serve_tls(self: &Arc<Self>, listener: TcpListener, certs: Certs) {
        stream::start(listener, Some(certs), QueryHandler::new(self, Transport::Tls));
    }
}
