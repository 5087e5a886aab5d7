//! The capture listener. An nftables rule redirects the API server's connections to a loopback port, where this
//! listener accepts them and asks the kernel for their original destination. The API server needs no change.
//!
//! `plan` decides which destinations to capture, and `reconciler` keeps the kernel in step with that decision: the
//! nftables rules through `table`, and the routes through `routes`. `monitor` reports changes that others make to
//! either, and `self_test` checks that connections really arrive.

mod conntrack;
mod error;
mod monitor;
mod nft;
mod options;
mod ownership;
mod plan;
mod reconciler;
mod routes;
mod self_test;
mod table;
mod users;

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use hookway_base::Health;
use hookway_base::net::socket_store;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream};
use tracing::{debug, info};

pub use self::error::CaptureError;
use self::monitor::KernelMonitors;
pub use self::nft::find_nft;
pub use self::options::{CaptureOptions, CaptureScope, CaptureUsers};
use self::reconciler::CaptureReconciler;
use self::self_test::{OnDemandTest, SelfTest};
use crate::gateway::{Gateway, ListenerKind};
use crate::io::stream::TcpConnection;

/// A capture listener whose port is bound, but whose rules are not installed until it is started.
pub struct Capture {
    options: CaptureOptions,
    /// The IPv4 listener, and then the IPv6 one if the host has IPv6 loopback.
    listeners: Vec<TcpListener>,
    /// The wrapper keeps `Capture` unwind-safe, which is part of its released interface.
    monitors: AssertUnwindSafe<KernelMonitors>,
    /// The capture port of a Hookway that was stopping when this one started, if it differs from ours.
    predecessor_port: Option<u16>,
}

impl Capture {
    /// Binds the capture port, and checks that the rules can be installed. It does not install them yet.
    pub async fn bind(options: CaptureOptions) -> Result<Self, CaptureError> {
        let bind_error = |address, error: io::Error| match error.kind() {
            io::ErrorKind::PermissionDenied => CaptureError::Unprivileged,
            _ => CaptureError::Listen(address, error),
        };
        let [v4, v6] = Self::addresses(options.port);
        let mut listeners = vec![socket_store::tcp(v4).map_err(|error| bind_error(v4, error))?];
        match socket_store::tcp(v6) {
            Ok(listener) => listeners.push(listener),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => return Err(bind_error(v6, error)),
            Err(error) => info!("capturing IPv4 only, since this host has no IPv6 loopback: {error}"),
        }
        for listener in &listeners {
            // Loopback cannot be congested, so BBR's pacing would only cost timers. Every kernel has Reno.
            let _ = SockRef::from(listener).set_tcp_congestion(b"reno");
        }
        table::dry_run(&options).await?;
        let predecessor_port = ownership::claim(options.port).await?;
        let monitors = AssertUnwindSafe(KernelMonitors::subscribe()?);
        Ok(Self { options, listeners, monitors, predecessor_port })
    }

    /// Returns the IPv4 and IPv6 loopback addresses on which capture listens.
    pub fn addresses(port: u16) -> [SocketAddr; 2] {
        [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()]
    }

    /// Removes the rules that a dead process left behind, which would make every captured call fail. This is for a
    /// process that does not capture itself. The rules of a running process are left alone.
    pub async fn remove_abandoned_rules() {
        ownership::remove_unless_in_use(None).await;
    }

    /// Starts the tasks that keep the rules in place, and that pass captured connections to `gateway` until the drain.
    pub fn start(self, gateway: &Arc<Gateway>, health: &Health) {
        let Self { options, listeners, monitors: AssertUnwindSafe(monitors), predecessor_port } = self;
        let has_ipv6 = listeners.len() > 1;
        let self_test = Arc::new(SelfTest::default());
        let cluster = gateway.cluster().clone();
        let reconciler = CaptureReconciler::new(options, has_ipv6, cluster, monitors, predecessor_port);
        gateway
            .set_capture(Arc::new(OnDemandTest { self_test: self_test.clone(), plans: reconciler.self_test_plans() }));
        // The listeners must accept for as long as the rules send new connections to them.
        let rules_withdrawn = reconciler.start(self_test.clone(), health, gateway.shutdown());
        for listener in listeners {
            let self_test = self_test.clone();
            let stop = rules_withdrawn.clone().cancelled_owned();
            gateway.serve_listener("capture", listener, stop, move |gateway, stream| {
                let self_test = self_test.clone();
                async move {
                    if let Err(error) = serve_connection(&gateway, &self_test, stream).await {
                        debug!("closed a connection to the capture port that was not redirected there: {error}");
                    }
                }
            });
        }
    }
}

/// Proxies one captured connection to its original destination, unless it is a connection of the self-test.
async fn serve_connection(gateway: &Arc<Gateway>, self_test: &SelfTest, stream: TcpStream) -> io::Result<()> {
    let destination = original_destination(&stream)?;
    if self_test.note_arrival(&stream, destination) {
        return Ok(());
    }
    let client = TcpConnection::new(stream)?;
    // The gateway logs and counts its own refusals. A captured client can only be reset.
    gateway.proxy(ListenerKind::Capture, &destination.into(), client, None).await;
    Ok(())
}

/// Returns the address that the client dialled before the redirect (`SO_ORIGINAL_DST`). It is an error if the client
/// dialled the capture port itself.
fn original_destination(stream: &TcpStream) -> io::Result<SocketAddr> {
    let socket = SockRef::from(stream);
    let original = if stream.local_addr()?.is_ipv4() { socket.original_dst_v4()? } else { socket.original_dst_v6()? };
    match original.as_socket() {
        Some(address) if !address.ip().is_loopback() => Ok(address),
        _ => Err(io::ErrorKind::InvalidInput.into()),
    }
}
