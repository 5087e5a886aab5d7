//! Subscribes to the kernel's netlink notifications about nftables and routes, so that neither has to be polled.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;

use nix::libc;
use nix::sys::socket::{setsockopt, sockopt};
use rtnetlink::packet_core::{NetlinkBuffer, NetlinkMessage, NetlinkPayload, NlasIterator};
use rtnetlink::packet_route::RouteNetlinkMessage;
use rtnetlink::sys::{AsyncSocket, AsyncSocketExt, TokioSocket, protocols};

use super::error::CaptureError;
use super::routes;

/// The two subscriptions that the reconciler needs.
pub(super) struct KernelMonitors {
    pub(super) table: TableMonitor,
    pub(super) network: NetworkMonitor,
}

impl KernelMonitors {
    pub(super) fn subscribe() -> Result<Self, CaptureError> {
        let table = TableMonitor::subscribe()
            .map_err(|error| CaptureError::Nft(format!("cannot follow changes to the table: {error}")))?;
        let network = NetworkMonitor::subscribe().map_err(CaptureError::routes)?;
        Ok(Self { table, network })
    }
}

/// Counts the transactions that change the table `inet hookway`, whichever process makes them.
pub(super) struct TableMonitor {
    subscription: Subscription,
    /// Whether the transaction whose notifications are being read has changed the table so far.
    is_touched: bool,
}

/// What has happened to the table since the last call of [`TableMonitor::take_changes`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum TableChanges {
    Transactions(usize),
    /// Notifications were lost, because there were more than the socket could hold.
    Unknown,
}

impl TableMonitor {
    fn subscribe() -> io::Result<Self> {
        let subscription = Subscription::new(protocols::NETLINK_NETFILTER, &[libc::NFNLGRP_NFTABLES as u32])?;
        Ok(Self { subscription, is_touched: false })
    }

    /// Completes when there may be something for [`Self::take_changes`]. It is cancel-safe.
    pub(super) async fn changed(&mut self) {
        self.subscription.wait().await;
    }

    /// Reads the notifications that have arrived. The kernel notifies before it acknowledges a transaction, so they
    /// include those of every `nft` that has already exited.
    pub(super) fn take_changes(&mut self) -> TableChanges {
        let mut transactions = 0;
        let is_complete = self.subscription.drain(|message| {
            if message.message_type() != NEW_GENERATION {
                self.is_touched |= is_about_our_table(message.payload());
            } else if self.is_touched {
                transactions += 1;
                self.is_touched = false;
            }
        });
        if !is_complete {
            // The end of the current transaction may be among the lost notifications.
            self.is_touched = false;
            return TableChanges::Unknown;
        }
        TableChanges::Transactions(transactions)
    }
}

/// Watches the host's addresses, links, routes and routing rules.
pub(super) struct NetworkMonitor {
    subscription: Subscription,
}

impl NetworkMonitor {
    fn subscribe() -> io::Result<Self> {
        // A link that goes down takes its IPv4 routes with it, and those send no notification of their own.
        let groups = [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV4_RULE,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_IPV6_ROUTE,
            libc::RTNLGRP_IPV6_RULE,
        ];
        Ok(Self { subscription: Subscription::new(protocols::NETLINK_ROUTE, &groups)? })
    }

    /// Completes when there may be something for [`Self::take_changes`]. It is cancel-safe.
    pub(super) async fn changed(&mut self) {
        self.subscription.wait().await;
    }

    /// Reads the notifications that have arrived, and returns whether the network may have changed. It ignores those
    /// that come from Hookway bringing its own routes in line with `unrouted`.
    pub(super) fn take_changes(&mut self, unrouted: &BTreeSet<IpAddr>) -> bool {
        let mut has_changed = false;
        let is_complete = self.subscription.drain(|message| {
            has_changed = has_changed || !is_own_route_change(message.into_inner(), unrouted);
        });
        has_changed || !is_complete
    }
}

/// Iterates over the netlink messages in one datagram. Each is padded to a multiple of four bytes.
pub(super) fn messages_in(mut datagram: &[u8]) -> impl Iterator<Item = NetlinkBuffer<&[u8]>> {
    std::iter::from_fn(move || {
        let message = NetlinkBuffer::new_checked(datagram).ok()?;
        datagram = datagram.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

/// A netlink socket that has joined some multicast groups.
struct Subscription {
    socket: TokioSocket,
    /// The datagram or error that ended the last `wait`, kept for the next `drain`.
    received: Option<io::Result<Vec<u8>>>,
}

impl Subscription {
    fn new(protocol: isize, groups: &[u32]) -> io::Result<Self> {
        let mut socket = TokioSocket::new(protocol)?;
        socket.socket_mut().bind_auto()?;
        for group in groups {
            socket.socket_ref().add_membership(*group)?;
        }
        // This needs a privilege. Without it, a large transaction overflows the buffer, which costs one listing of the
        // table.
        let _ = setsockopt(socket.socket_ref(), sockopt::RcvBufForce, &RECEIVE_BUFFER_SIZE);
        Ok(Self { socket, received: None })
    }

    async fn wait(&mut self) {
        if self.received.is_none() {
            self.received = Some(self.socket.recv_from_full().await.map(|(datagram, _)| datagram));
        }
    }

    /// Calls `handle` with every message that has arrived, without blocking. Returns false if some may have been lost.
    fn drain(&mut self, mut handle: impl FnMut(NetlinkBuffer<&[u8]>)) -> bool {
        let mut is_complete = true;
        for _ in 0..MAX_DATAGRAMS {
            let read = || self.socket.socket_ref().recv_from_full().map(|(datagram, _)| datagram);
            match self.received.take().unwrap_or_else(read) {
                Ok(datagram) => messages_in(&datagram).for_each(&mut handle),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return is_complete,
                Err(_) => is_complete = false,
            }
        }
        false
    }
}

/// Whether an nftables notification is about `inet hookway`. Every such message begins with its family, and has its
/// table's name as attribute 1.
fn is_about_our_table(payload: &[u8]) -> bool {
    let Some(([family, ..], attributes)) = payload.split_first_chunk::<4>() else { return false };
    let mut attributes = NlasIterator::new(attributes).map_while(Result::ok);
    i32::from(*family) == libc::NFPROTO_INET
        && attributes.any(|attribute| attribute.kind() == 1 && attribute.value() == b"hookway\0")
}

/// Whether a notification reports that one of our routes was added, or that one which is no longer needed was deleted.
fn is_own_route_change(message: &[u8], unrouted: &BTreeSet<IpAddr>) -> bool {
    match NetlinkMessage::deserialize(message).map(|message| message.payload) {
        Ok(NetlinkPayload::InnerMessage(RouteNetlinkMessage::NewRoute(route))) => {
            routes::own_route_address(&route).is_some()
        }
        Ok(NetlinkPayload::InnerMessage(RouteNetlinkMessage::DelRoute(route))) => {
            routes::own_route_address(&route).is_some_and(|ip| !unrouted.contains(&ip))
        }
        _ => false,
    }
}

/// The type of the notification that ends each nftables transaction.
const NEW_GENERATION: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_NEWGEN) as u16;
/// The kernel uses this memory only while notifications are waiting.
const RECEIVE_BUFFER_SIZE: usize = 16 << 20;
/// The most datagrams that one `drain` reads. It is more than the socket holds, and ends a read that cannot keep up.
const MAX_DATAGRAMS: usize = 100_000;
