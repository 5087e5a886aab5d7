//! Whose the table is. A host has one, and it belongs to the process that listens on the port that it redirects to.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use hookway_base::sockets;
use socket2::Type;
use tracing::{info, warn};

use super::nft::{self, Installed};
use super::{CaptureError, routes};

/// The table redirects to a port on which another process is listening.
#[derive(Debug, thiserror::Error)]
#[error("the nftables table inet hookway redirects to port {port}, and {holder}")]
pub(super) struct TableInUse {
    port: u16,
    holder: String,
}

/// At the start: takes the table from a Hookway on another port if that one is stopping, and fails if it is not.
/// Returns that other port.
pub(super) async fn claim(own_port: u16) -> Result<Option<u16>, CaptureError> {
    let Some(port) = other_port(own_port).await else { return Ok(None) };
    unless_in_use(port, sockets::displace(loopback(port))).map(|()| Some(port))
}

/// Before each install: fails if another process has taken the table, so that the two do not fight over it.
pub(super) async fn check(own_port: u16, predecessor_port: Option<u16>) -> Result<(), CaptureError> {
    match other_port(own_port).await {
        Some(port) if Some(port) != predecessor_port => {
            unless_in_use(port, sockets::bind(loopback(port), Type::STREAM).map(drop))
        }
        _ => Ok(()),
    }
}

/// Whether a successor has taken this process's capture port, and with it the table.
pub(super) fn is_handed_over(own_port: u16) -> bool {
    sockets::is_handed_over(&loopback(own_port).into())
}

/// Removes the table and the routes, unless some process is listening where they lead.
pub(super) async fn remove_abandoned() {
    remove(None).await;
}

/// The same, for the process that is listening on `own_port` itself.
pub(super) async fn remove(own_port: Option<u16>) {
    // Held meanwhile, so that no other process starts to capture there.
    let _port = match nft::installed().await {
        // Routes outlast a flushed ruleset. Where there never were any, this changes nothing and needs no privilege.
        Installed::Nothing => return drop(routes::remove().await),
        Installed::RedirectTo(port) if Some(port) != own_port => match sockets::bind(loopback(port), Type::STREAM) {
            Ok(socket) => Some(socket),
            Err(_) => return,
        },
        Installed::RedirectTo(_) | Installed::Remains => None,
    };
    match routes::remove().await.and(nft::remove().await) {
        Ok(()) => info!("removed the capture rules"),
        Err(error) => warn!("cannot remove the capture rules: {error}"),
    }
}

async fn other_port(own_port: u16) -> Option<u16> {
    match nft::installed().await {
        Installed::RedirectTo(port) if port != own_port => Some(port),
        _ => None,
    }
}

fn unless_in_use(port: u16, bound: io::Result<()>) -> Result<(), CaptureError> {
    match bound {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
            let holder = match error.get_ref() {
                Some(hookway) => hookway.to_string(),
                None => format!("another process listens there, which `ss -ltnp sport = {port}` names"),
            };
            Err(CaptureError::Listen(loopback(port), io::Error::new(error.kind(), TableInUse { port, holder })))
        }
        _ => Ok(()),
    }
}

fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}
