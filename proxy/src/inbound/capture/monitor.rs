//! The kernel's notifications of changes to nftables and to routes. With them, an idle host is never polled.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;

use nix::libc;
use nix::sys::socket::{setsockopt, sockopt};
use rtnetlink::packet_core::{NetlinkBuffer, NetlinkMessage, NetlinkPayload, NlasIterator};
use rtnetlink::packet_route::RouteNetlinkMessage;
use rtnetlink::sys::{AsyncSocket, AsyncSocketExt, TokioSocket, protocols};

use super::routes;

/// Follows the transactions that change the table `inet hookway`, whoever makes them.
pub(super) struct TableMonitor {
    subscription: Subscription,
    /// The transaction that is being read has touched the table.
    is_touched: bool,
}

/// What has happened to the table since it was last asked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum TableChanges {
    Transactions(usize),
    /// There were more notifications than the socket could hold.
    Unknown,
}

impl TableMonitor {
    pub(super) fn subscribe() -> io::Result<Self> {
        let subscription = Subscription::new(protocols::NETLINK_NETFILTER, &[libc::NFNLGRP_NFTABLES as u32])?;
        Ok(Self { subscription, is_touched: false })
    }

    /// Completes when there may be something for [`Self::take`]. Cancelling it loses nothing.
    pub(super) async fn changed(&mut self) {
        self.subscription.wait().await;
    }

    /// The kernel notifies before it answers, so this includes the transaction of any `nft` that has exited.
    pub(super) fn take(&mut self) -> TableChanges {
        let mut transactions = 0;
        let is_complete = self.subscription.drain(|message| {
            if message.message_type() == NEW_GENERATION {
                transactions += usize::from(std::mem::take(&mut self.is_touched));
            } else {
                self.is_touched |= is_about_our_table(message.payload());
            }
        });
        // The end of the transaction may be among what was lost.
        self.is_touched &= is_complete;
        if is_complete { TableChanges::Transactions(transactions) } else { TableChanges::Unknown }
    }
}

/// Follows the host's addresses, links, routes and routing rules.
pub(super) struct NetworkMonitor(Subscription);

impl NetworkMonitor {
    pub(super) fn subscribe() -> io::Result<Self> {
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
        Subscription::new(protocols::NETLINK_ROUTE, &groups).map(Self)
    }

    /// As [`TableMonitor::changed`].
    pub(super) async fn changed(&mut self) {
        self.0.wait().await;
    }

    /// Whether anything has changed, other than by our own keeping of routes for exactly `unrouted`.
    pub(super) fn take(&mut self, unrouted: &BTreeSet<IpAddr>) -> bool {
        let mut has_changed = false;
        let is_complete = self.0.drain(|message| {
            has_changed = has_changed || !is_own_route_change(message.into_inner(), unrouted);
        });
        has_changed || !is_complete
    }
}

/// Each message in one datagram from the kernel.
pub(super) fn messages_in(mut datagram: &[u8]) -> impl Iterator<Item = NetlinkBuffer<&[u8]>> {
    std::iter::from_fn(move || {
        let message = NetlinkBuffer::new_checked(datagram).ok()?;
        datagram = datagram.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

struct Subscription {
    socket: TokioSocket,
    /// What ended the last wait.
    received: Option<io::Result<Vec<u8>>>,
}

impl Subscription {
    fn new(protocol: isize, groups: &[u32]) -> io::Result<Self> {
        let mut socket = TokioSocket::new(protocol)?;
        socket.socket_mut().bind_auto()?;
        for group in groups {
            socket.socket_ref().add_membership(*group)?;
        }
        // Without the privilege for this, a large transaction costs one listing of the table.
        let _ = setsockopt(socket.socket_ref(), sockopt::RcvBufForce, &RECEIVE_BUFFER);
        Ok(Self { socket, received: None })
    }

    async fn wait(&mut self) {
        if self.received.is_none() {
            self.received = Some(self.socket.recv_from_full().await.map(|(datagram, _)| datagram));
        }
    }

    /// Passes on every message that has arrived. Returns false if some may have been lost.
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

/// Every nftables message begins with its family, and has its table's name as attribute 1.
fn is_about_our_table(payload: &[u8]) -> bool {
    let Some(([family, ..], attributes)) = payload.split_first_chunk::<4>() else { return false };
    let mut attributes = NlasIterator::new(attributes).map_while(Result::ok);
    i32::from(*family) == libc::NFPROTO_INET
        && attributes.any(|attribute| attribute.kind() == 1 && attribute.value() == b"hookway\0")
}

fn is_own_route_change(message: &[u8], unrouted: &BTreeSet<IpAddr>) -> bool {
    match NetlinkMessage::deserialize(message).map(|message| message.payload) {
        Ok(NetlinkPayload::InnerMessage(RouteNetlinkMessage::NewRoute(route))) => routes::own(&route).is_some(),
        Ok(NetlinkPayload::InnerMessage(RouteNetlinkMessage::DelRoute(route))) => {
            routes::own(&route).is_some_and(|ip| !unrouted.contains(&ip))
        }
        _ => false,
    }
}

/// The message that ends each transaction.
const NEW_GENERATION: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_NEWGEN) as u16;
/// The kernel uses this memory only while notifications are waiting.
const RECEIVE_BUFFER: usize = 16 << 20;
/// More than the socket holds. It ends a drain that cannot keep up.
const MAX_DATAGRAMS: usize = 100_000;
