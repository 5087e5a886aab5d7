//! The capture entrance: nftables redirects the API server's dials to a loopback port of ours.

mod conntrack;
mod monitor;
mod nft;
mod ownership;
mod plan;
mod reconciler;
mod routes;
mod self_test;
mod users;

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use hookway_base::handover::StillRunning;
use hookway_base::{Health, sockets};
use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream};
use tracing::{debug, info};

pub use self::nft::find_nft;
pub use self::plan::CaptureScope;
use self::reconciler::{Monitors, Rules};
use self::self_test::SelfTest;
pub use self::users::CaptureUsers;
use crate::gateway::{Gateway, ListenerKind};
use crate::io::dial::Mark;
use crate::io::stream::TcpConnection;

pub struct CaptureOptions {
    pub scope: CaptureScope,
    pub users: CaptureUsers,
    /// Below 1024, so that no ordinary user can listen in our place after a crash.
    pub port: u16,
    pub mark: Mark,
    /// Where this process reaches the API server. Capturing that would make it depend on itself.
    pub api_server: Option<SocketAddr>,
    /// Leave the rules for a while after a stop, for a supervisor that is about to restart the process.
    pub outlive_restart: bool,
}

pub struct Capture {
    options: CaptureOptions,
    listeners: Vec<TcpListener>,
    /// The wrapper keeps this type `UnwindSafe`, as it was released.
    monitors: AssertUnwindSafe<Monitors>,
    /// The other port, if any, of a Hookway that was stopping when this one started.
    predecessor_port: Option<u16>,
}

#[derive(Debug, thiserror::Error)]
pub enum CaptureError {
    #[error("capture needs the nft program; install the nftables package, or use --capture off")]
    NftMissing,
    #[error("capture needs root, or CAP_NET_ADMIN and CAP_NET_BIND_SERVICE; run it with those, or use --capture off")]
    Unprivileged,
    #[error("{}", explain_listen(.0, .1))]
    Listen(SocketAddr, io::Error),
    #[error("nft failed: {0}")]
    Nft(String),
    #[error("cannot change routes: {0}")]
    Routes(String),
}

impl Capture {
    /// Binds the port and checks that rules can be installed. It installs none yet.
    pub async fn bind(options: CaptureOptions) -> Result<Self, CaptureError> {
        let failed = |address, error: io::Error| match error.kind() {
            io::ErrorKind::PermissionDenied => CaptureError::Unprivileged,
            _ => CaptureError::Listen(address, error),
        };
        let [v4, v6] = Self::addresses(options.port);
        let mut listeners = vec![sockets::tcp(v4).map_err(|error| failed(v4, error))?];
        match sockets::tcp(v6) {
            Ok(listener) => listeners.push(listener),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => return Err(failed(v6, error)),
            Err(error) => info!("capturing IPv4 only, since this host has no IPv6 loopback: {error}"),
        }
        for listener in &listeners {
            // Loopback cannot be congested, so BBR's pacing would only cost timers. Every kernel has Reno.
            let _ = SockRef::from(listener).set_tcp_congestion(b"reno");
        }
        nft::check(&options).await?;
        let predecessor_port = ownership::claim(options.port).await?;
        Ok(Self { options, listeners, monitors: AssertUnwindSafe(Monitors::subscribe()?), predecessor_port })
    }

    /// Where capture listens.
    pub fn addresses(port: u16) -> [SocketAddr; 2] {
        [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()]
    }

    /// For a process that does not capture: removes rules that a dead one left, which would refuse every call.
    pub async fn remove_abandoned_rules() {
        ownership::remove_abandoned().await;
    }

    /// Keeps the rules in place and serves, until the drain.
    pub fn start(self, gateway: &Arc<Gateway>, health: &Health) {
        let self_test = Arc::new(SelfTest::default());
        let rules = Rules::new(
            self.options,
            self.listeners.len() > 1,
            gateway.cluster().clone(),
            self.monitors.0,
            self.predecessor_port,
        );
        let withdrawn = rules.start(self_test.clone(), health, gateway.shutdown());
        for listener in self.listeners {
            let self_test = self_test.clone();
            gateway.serve_listener("capture", listener, withdrawn.clone().cancelled_owned(), move |gateway, stream| {
                let self_test = self_test.clone();
                async move {
                    if let Err(error) = serve(&gateway, &self_test, stream).await {
                        debug!("closed a connection to the capture port that was not redirected there: {error}");
                    }
                }
            });
        }
    }
}

fn explain_listen(address: &SocketAddr, error: &io::Error) -> String {
    const ONLY_ONE: &str = "only one process on a host can capture, so stop that one first, or use --capture off";
    match error.get_ref() {
        Some(cause) if cause.is::<StillRunning>() => format!("cannot capture on {address}: {cause}; {ONLY_ONE}"),
        Some(cause) if cause.is::<ownership::TableInUse>() => format!("cannot capture: {cause}; {ONLY_ONE}"),
        _ => format!(
            "cannot listen on {address} for capture: {error}; stop what holds it, or choose another --capture-port"
        ),
    }
}

async fn serve(gateway: &Gateway, self_test: &SelfTest, stream: TcpStream) -> io::Result<()> {
    let socket = SockRef::from(&stream);
    let original = if stream.local_addr()?.is_ipv4() { socket.original_dst_v4() } else { socket.original_dst_v6() };
    let original = original?.as_socket().filter(|address| !address.ip().is_loopback());
    let original = original.ok_or(io::ErrorKind::InvalidInput)?;
    if self_test.claims(&stream, SocketAddr::new(original.ip(), original.port())) {
        return Ok(());
    }
    let client = TcpConnection::new(stream)?;
    if let Ok(opened) = gateway.connect(ListenerKind::Capture, &original.into()).await {
        gateway.forward(client, None, opened).await;
    }
    Ok(())
}
