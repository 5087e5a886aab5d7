//! The relay entrance: on a node's address, it passes TLS through to the Service that the ClientHello names.

mod availability;
mod client_hello;

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hookway_base::{Seats, Throttle};
use hookway_cluster::{Key, Snapshot};
use ipnet::IpNet;
use metrics::counter;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::warn;

pub(crate) use self::client_hello::Hello;
use crate::gateway::{Gateway, ListenerKind};
use crate::io::destination::{Destination, Host};
use crate::io::stream::TcpConnection;

pub struct RelayEntrance {
    /// Empty is every source.
    pub allowed: Vec<IpNet>,
    /// The port that the controller has given this relay for a Service, if it has.
    pub assigned_port: Box<Assignment>,
    /// The Service that stands for this process's own canary, and where that listens.
    pub canary: Option<(Key, SocketAddr)>,
}

type Assignment = dyn Fn(&Key) -> Option<u16> + Send + Sync;

impl RelayEntrance {
    /// Serves until a little into the drain, by when API servers have stopped dialling this address.
    pub fn start(self, listener: TcpListener, gateway: &Arc<Gateway>) -> Result<(), String> {
        let (_, own_tls) = hookway_certs::throwaway_server("hookway-relay")?;
        let (complaints, strangers) =
            (Throttle::once_in(Duration::from_secs(10)), Seats::per_key(MAX_HELLOS_PER_ADDRESS));
        let relay = Arc::new(Relay { entrance: self, gateway: gateway.clone(), own_tls, complaints, strangers });
        let shutdown = gateway.shutdown().clone();
        let stop = async move {
            shutdown.draining().await;
            let _ = timeout(STOP_DELAY, shutdown.closing()).await;
        };
        gateway.serve_listener("relay", listener, stop, move |_, stream| relay.clone().serve(stream));
        Ok(())
    }
}

struct Relay {
    entrance: RelayEntrance,
    gateway: Arc<Gateway>,
    own_tls: Arc<rustls::ServerConfig>,
    complaints: Throttle,
    /// Connections that have named no Service yet, by their source.
    strangers: Seats<IpAddr>,
}

impl Relay {
    async fn serve(self: Arc<Self>, stream: TcpStream) {
        let Ok(source) = stream.peer_addr().map(|peer| peer.ip().to_canonical()) else { return };
        if let Err(reason) = self.pass_on(stream, source).await {
            counter!("hookway_relay_refusals_total").increment(1);
            if self.complaints.allows(&format!("{source} {reason}")) {
                warn!(%source, "closed a connection to the relay: {reason}");
            }
        }
    }

    async fn pass_on(&self, mut stream: TcpStream, source: IpAddr) -> Result<(), String> {
        let RelayEntrance { allowed, canary, .. } = &self.entrance;
        if !allowed.is_empty() && !allowed.iter().any(|range| range.contains(&source)) {
            return Err("its source is outside --relay-allow".into());
        }
        let stranger = self.strangers.take(source);
        let (name, first) = tokio::select! {
            read = timeout(HELLO_TIMEOUT, Box::pin(read_hello(&mut stream))) => read.map_err(|_| "it sent no whole ClientHello in time")??,
            () = stranger.lost() => return Err("its address has too many silent connections".into()),
        };
        if name.is_empty() {
            let probe = availability::serve(stream, first, self.own_tls.clone(), self.gateway.clone());
            return tokio::select! {
                served = AbortOnDropHandle::new(self.gateway.background().spawn(probe)) => served.unwrap_or(Ok(())),
                () = stranger.lost() => Ok(()),
            };
        }
        drop(stranger);
        let key = self
            .gateway
            .domain()
            .service_named(&name)
            .ok_or_else(|| format!("{name:?} is not the name of a Service"))?;
        if let Some((_, address)) = canary.as_ref().filter(|(own, _)| *own == key) {
            let passing = async {
                let mut canary = TcpStream::connect(address).await?;
                canary.write_all(&first).await?;
                copy_bidirectional(&mut stream, &mut canary).await
            };
            let _ = timeout(CANARY_TIMEOUT, passing).await;
            return Ok(());
        }
        let destination = Destination { port: self.port_of(&key).await?, host: Host::Name(name) };
        let client = TcpConnection::new(stream).map_err(|error| error.to_string())?;
        // The gateway reports its own refusals.
        if let Ok(opened) = self.gateway.connect(ListenerKind::Sni, &destination).await {
            self.gateway.forward(client, Some(first.into()), opened).await;
        }
        Ok(())
    }

    /// An API server can learn of an assignment a moment before this process does.
    async fn port_of(&self, key: &Key) -> Result<u16, String> {
        let deadline = Instant::now() + ASSIGNMENT_PATIENCE;
        loop {
            let snapshot = self.gateway.cluster().snapshot();
            let port = (self.entrance.assigned_port)(key)
                .map_or_else(|| only_port(&snapshot, key, self.entrance.canary.is_some()), Ok);
            if port.is_ok()
                || Instant::now() > deadline
                || snapshot.service(key.as_str()).is_none_or(|service| service.relay_ports.is_empty())
            {
                return port;
            }
            sleep(ASSIGNMENT_PATIENCE / 20).await;
        }
    }
}

async fn read_hello(stream: &mut TcpStream) -> Result<(String, Vec<u8>), &'static str> {
    let (mut hello, mut buffer) = (Hello::default(), [0; 2048]);
    loop {
        let length =
            stream.read(&mut buffer).await.ok().filter(|length| *length > 0).ok_or("it left before its ClientHello")?;
        if let Some(name) = hello.feed(&buffer[..length])? {
            return Ok((name, hello.into_bytes()));
        }
    }
}

/// For an annotated Service: the one port that the API server calls, or with no cluster, the one that it has.
fn only_port(snapshot: &Snapshot, key: &Key, has_cluster: bool) -> Result<u16, String> {
    let service =
        snapshot.service(key.as_str()).filter(|service| service.asks_for_relay && !service.cluster_ips().is_empty());
    let service =
        service.ok_or_else(|| format!("{key} is not a ClusterIP Service that is annotated hookway.dev/relay=true"))?;
    let mut ports = BTreeSet::from_iter(snapshot.calls_to(key).map(|call| service.original_port(call.port)));
    if ports.is_empty() && has_cluster {
        return Err(format!("no webhook or APIService calls {key}"));
    } else if ports.is_empty() {
        ports.extend(service.tcp_ports().map(|port| port.number));
    }
    ports
        .first()
        .copied()
        .filter(|_| ports.len() == 1)
        .ok_or_else(|| format!("{key} has {} ports to choose from, and none is given to this relay", ports.len()))
}

const HELLO_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_HELLOS_PER_ADDRESS: usize = 1024;
const STOP_DELAY: Duration = Duration::from_secs(4);
const ASSIGNMENT_PATIENCE: Duration = Duration::from_millis(500);
const CANARY_TIMEOUT: Duration = Duration::from_secs(5);
