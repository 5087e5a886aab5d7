//! Decides which process owns the nftables table.
//!
//! A host has only one such table. It belongs to the process that listens on the port that the table redirects to, so
//! trying to bind that port shows whether the owner is still alive.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use hookway_base::net::socket_store;
use socket2::Type;
use tracing::{info, warn};

use super::error::{CaptureError, TableInUse};
use super::routes;
use super::table::{self, InstalledTable};

/// Claims the table at start-up, and returns the port that it redirects to, if that is not `own_port`. It fails if the
/// process on that port is running and is not about to stop.
pub(super) async fn claim(own_port: u16) -> Result<Option<u16>, CaptureError> {
    let Some(port) = other_port(own_port).await else { return Ok(None) };
    fail_if_in_use(port, socket_store::displace(loopback(port)))?;
    Ok(Some(port))
}

/// Fails if a live process other than our predecessor has taken the table. It is called before each install, so that
/// two processes do not keep overwriting each other's rules.
pub(super) async fn check(own_port: u16, predecessor_port: Option<u16>) -> Result<(), CaptureError> {
    match other_port(own_port).await {
        Some(port) if Some(port) != predecessor_port => {
            fail_if_in_use(port, socket_store::bind(loopback(port), Type::STREAM).map(drop))
        }
        _ => Ok(()),
    }
}

/// Whether a successor has taken this process's capture port, and with it the table.
pub(super) fn is_handed_over(own_port: u16) -> bool {
    socket_store::is_handed_over(&loopback(own_port).into())
}

/// Removes the table and the routes, unless another process listens on the port that the table redirects to.
/// `own_port` is the capture port of this process, if it has one.
pub(super) async fn remove_unless_in_use(own_port: Option<u16>) {
    // The port stays bound during the removal, so that no other process starts to capture on it meanwhile.
    let _bound_port = match table::installed().await {
        InstalledTable::Absent => {
            // The routes outlast a flushed ruleset. If there are none, this changes nothing and needs no privilege.
            let _ = routes::remove().await;
            return;
        }
        InstalledTable::RedirectsTo(port) if Some(port) != own_port => {
            let Ok(socket) = socket_store::bind(loopback(port), Type::STREAM) else { return };
            Some(socket)
        }
        InstalledTable::RedirectsTo(_) | InstalledTable::Flushed => None,
    };
    let routes_removed = routes::remove().await;
    let table_removed = table::remove().await;
    match routes_removed.and(table_removed) {
        Ok(()) => info!("removed the capture rules"),
        Err(error) => warn!("cannot remove the capture rules: {error}"),
    }
}

async fn other_port(own_port: u16) -> Option<u16> {
    match table::installed().await {
        InstalledTable::RedirectsTo(port) if port != own_port => Some(port),
        _ => None,
    }
}

/// Turns the result of binding `port` into an error if another process holds the port. Other failures are ignored.
fn fail_if_in_use(port: u16, bound: io::Result<()>) -> Result<(), CaptureError> {
    match bound {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
            let owner = match error.get_ref() {
                Some(other_hookway) => other_hookway.to_string(),
                None => format!("another process listens there, which `ss -ltnp sport = {port}` names"),
            };
            Err(CaptureError::Listen(loopback(port), io::Error::new(error.kind(), TableInUse { port, owner })))
        }
        _ => Ok(()),
    }
}

fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}
