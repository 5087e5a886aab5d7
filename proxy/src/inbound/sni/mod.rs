//! The SNI listener, which is the data plane of the relay feature.
//!
//! The relay's controller points webhooks at this listener, on a node's address. The listener reads the SNI in each
//! connection's ClientHello, and proxies the connection to the Service that it names, without terminating TLS. There
//! are two exceptions. A connection for this process's canary webhook goes straight to the canary's local port. One
//! with no SNI is taken for the API server's availability check of an aggregated API.

mod availability;
mod client_hello;
mod ports;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hookway_base::limits::{LogThrottle, PerKeyLimiter};
use hookway_cluster::Key;
use ipnet::IpNet;
use metrics::counter;
use tokio::io::{AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::warn;

#[cfg(any(test, fuzzing))]
pub(crate) use self::client_hello::ClientHelloParser;
pub(crate) use self::ports::PortRule;
use crate::gateway::{Gateway, ListenerKind};
use crate::io::destination::{Destination, Host};
use crate::io::stream::TcpConnection;

/// The settings of the SNI listener.
pub struct SniListener {
    /// The source addresses that may connect. If it is empty, any may.
    pub allowed: Vec<IpNet>,
    /// What the relay's controller has assigned to this listener. It is `None` if there is no API server, and so no
    /// controller. Annotated Services are then proxied as they are.
    pub assignments: Option<Box<dyn SniAssignments>>,
}

/// What the SNI listener needs to know from the relay's controller. The methods are called for each connection.
pub trait SniAssignments: Send + Sync {
    /// Returns the port of `service` that connections to this listener are for, if the controller has assigned one. The
    /// SNI names only the Service, so each listener can serve only one of its ports.
    fn assigned_port(&self, service: &Key) -> Option<u16>;

    /// If `service` stands for this process's own canary webhook, returns the local address on which that listens.
    fn canary_address(&self, service: &Key) -> Option<SocketAddr>;
}

impl SniListener {
    /// Starts passing the connections of `listener` to `gateway`. It fails if no key can be generated.
    ///
    /// It accepts until a few seconds into the drain, by which time the API servers have stopped dialling this address.
    pub fn start(self, listener: TcpListener, gateway: &Arc<Gateway>) -> Result<(), String> {
        let port_rule = if self.assignments.is_some() { PortRule::CalledOnly } else { PortRule::CalledOrDeclared };
        self.start_with_port_rule(listener, gateway, port_rule)
    }

    /// Starts the listener, with `port_rule` for the Services that have no assigned port.
    pub(crate) fn start_with_port_rule(
        self,
        listener: TcpListener,
        gateway: &Arc<Gateway>,
        port_rule: PortRule,
    ) -> Result<(), String> {
        let (_, availability_tls) = hookway_certs::throwaway_server("hookway-relay")?;
        let server = Arc::new(SniServer {
            settings: self,
            port_rule,
            gateway: gateway.clone(),
            availability_tls,
            pending_handshakes: PerKeyLimiter::new(MAX_PENDING_HANDSHAKES_PER_SOURCE),
            warning_throttle: LogThrottle::once_in(Duration::from_secs(10)),
        });
        let shutdown = gateway.shutdown().clone();
        let stop = async move {
            shutdown.draining().await;
            let _ = timeout(STOP_DELAY, shutdown.closing()).await;
        };
        gateway.serve_listener("relay", listener, stop, move |_, stream| server.clone().serve_connection(stream));
        Ok(())
    }
}

/// The state that the listener's connections share.
struct SniServer {
    settings: SniListener,
    port_rule: PortRule,
    gateway: Arc<Gateway>,
    /// The self-signed certificate with which availability checks are answered.
    availability_tls: Arc<rustls::ServerConfig>,
    /// Limits the connections that have not named a Service yet, by their source address.
    pending_handshakes: PerKeyLimiter<IpAddr>,
    warning_throttle: LogThrottle,
}

impl SniServer {
    async fn serve_connection(self: Arc<Self>, stream: TcpStream) {
        let Ok(peer) = stream.peer_addr() else { return };
        let source = peer.ip().to_canonical();
        if let Err(reason) = self.route_connection(stream, source).await {
            counter!("hookway_relay_refusals_total").increment(1);
            if self.warning_throttle.allows(&format!("{source} {reason}")) {
                warn!(%source, "closed a connection to the relay: {reason}");
            }
        }
    }

    /// Serves a connection according to its SNI. An error is the reason for which the listener itself closed it.
    async fn route_connection(&self, mut stream: TcpStream, source: IpAddr) -> Result<(), String> {
        let SniListener { allowed, assignments } = &self.settings;
        if !allowed.is_empty() && !allowed.iter().any(|range| range.contains(&source)) {
            return Err("its source is outside --relay-allow".into());
        }
        let permit = self.pending_handshakes.acquire(source);
        // The read is boxed, so that its buffers are not part of this future for the whole life of the connection.
        let hello = tokio::select! {
            read = timeout(CLIENT_HELLO_TIMEOUT, Box::pin(client_hello::read(&mut stream))) => {
                read.map_err(|_| "it sent no whole ClientHello in time")??
            }
            () = permit.evicted() => return Err("its address has too many silent connections".into()),
        };
        if hello.server_name.is_empty() {
            // The check terminates TLS, so it runs off the data path. Anyone can start one, so it keeps its permit.
            let check = availability::serve(stream, hello.bytes, self.availability_tls.clone(), self.gateway.clone());
            return tokio::select! {
                served = AbortOnDropHandle::new(self.gateway.background().spawn(check)) => served.unwrap_or(Ok(())),
                () = permit.evicted() => Ok(()),
            };
        }
        drop(permit);

        let Some(service) = self.gateway.domain().service_named(&hello.server_name) else {
            return Err(format!("{:?} is not the name of a Service", hello.server_name));
        };
        if let Some(address) = assignments.as_ref().and_then(|assignments| assignments.canary_address(&service)) {
            self.gateway.note_canary_call();
            let _ = timeout(CANARY_TIMEOUT, proxy_to_canary(&mut stream, &hello.bytes, address)).await;
            return Ok(());
        }
        let port = self.port_of(&service).await?;
        let destination = Destination { host: Host::Name(hello.server_name), port };
        let client = TcpConnection::new(stream).map_err(|error| error.to_string())?;
        // The gateway logs and counts its own refusals.
        self.gateway.proxy(ListenerKind::Sni, &destination, client, Some(hello.bytes.into())).await;
        Ok(())
    }

    /// Returns the port of `service` that a connection is for: the assigned one, or else the only possible one.
    ///
    /// An API server can see a new assignment a moment before this process does. So for a Service that the controller
    /// has pointed at the relay, this waits briefly before it fails.
    async fn port_of(&self, service: &Key) -> Result<u16, String> {
        let assignments = self.settings.assignments.as_ref();
        let deadline = Instant::now() + ASSIGNMENT_TIMEOUT;
        loop {
            if let Some(port) = assignments.and_then(|assignments| assignments.assigned_port(service)) {
                return Ok(port);
            }
            let snapshot = self.gateway.cluster().snapshot();
            let port = ports::only_port(&snapshot, service, self.port_rule);
            let is_relayed = snapshot.service(service.as_str()).is_some_and(|service| !service.relay_ports.is_empty());
            if port.is_ok() || !is_relayed || Instant::now() > deadline {
                return port;
            }
            sleep(ASSIGNMENT_POLL_INTERVAL).await;
        }
    }
}

/// `client_hello` has already been read from the client.
async fn proxy_to_canary(client: &mut TcpStream, client_hello: &[u8], canary: SocketAddr) -> std::io::Result<()> {
    let mut upstream = TcpStream::connect(canary).await?;
    upstream.write_all(client_hello).await?;
    copy_bidirectional(client, &mut upstream).await?;
    Ok(())
}

const CLIENT_HELLO_TIMEOUT: Duration = Duration::from_secs(2);
/// The most connections from one address that have not named a Service yet. A further one evicts the oldest.
const MAX_PENDING_HANDSHAKES_PER_SOURCE: usize = 1024;
/// How long into the drain the listener keeps accepting.
const STOP_DELAY: Duration = Duration::from_secs(4);
const ASSIGNMENT_TIMEOUT: Duration = Duration::from_millis(500);
const ASSIGNMENT_POLL_INTERVAL: Duration = Duration::from_millis(25);
const CANARY_TIMEOUT: Duration = Duration::from_secs(5);
