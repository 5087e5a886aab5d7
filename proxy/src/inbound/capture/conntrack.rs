//! Deletes the conntrack entries of dials that began just before their rule existed, so that they are captured too.
//!
//! NAT rules see only the first packet of a tracked connection. If that SYN was not redirected, its retransmissions are
//! not either, and the call waits out its timeout. Once its conntrack entry is deleted, the next retransmission counts
//! as a new connection.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use netlink_packet_netfilter::conntrack::{ConntrackAttribute, ConntrackMessage, IPTuple, ProtoTuple, Status, Tuple};
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily};
use nix::sys::socket::{setsockopt, sockopt};
use nix::sys::time::TimeVal;
use rtnetlink::packet_core::{DefaultNla, NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload, Nla};
use rtnetlink::sys::{Socket, protocols};
use tokio::sync::watch;
use tracing::{debug, warn};

use super::monitor::messages_in;

/// Takes each batch of newly captured destinations out of `added`, and deletes the entries of unanswered dials to them.
pub(super) async fn clear_unanswered_dials(added: watch::Sender<BTreeSet<SocketAddr>>) {
    let mut changes = added.subscribe();
    let mut has_warned = false;
    while changes.wait_for(|destinations| !destinations.is_empty()).await.is_ok() {
        let destinations = added.send_replace(BTreeSet::new());
        match tokio::task::spawn_blocking(move || delete_unanswered(&destinations)).await {
            Ok(Ok(count @ 1..)) => debug!("let {count} dials that began before their rules existed be captured"),
            Ok(Err(error)) if !has_warned => {
                has_warned = true;
                warn!(
                    "cannot delete conntrack entries: {error}; a call that directly follows its webhook's registration \
                     can time out until the kernel has the module nf_conntrack_netlink"
                );
            }
            _ => {}
        }
    }
}

/// Deletes the entries of this host's unanswered dials to `destinations`, and returns how many there were. It blocks.
fn delete_unanswered(destinations: &BTreeSet<SocketAddr>) -> io::Result<usize> {
    let mut socket = Socket::new(protocols::NETLINK_NETFILTER)?;
    socket.bind_auto()?;
    setsockopt(&socket, sockopt::ReceiveTimeout, &TimeVal::new(5, 0))?;
    let sources = hookway_base::host::addresses()?;
    let earlier = list_unanswered(&socket, destinations, &sources)?;
    if earlier.is_empty() {
        return Ok(0);
    }
    // A dial that is about to be answered over a real route must keep its entry. So wait, and delete only the entries
    // that are still unanswered.
    std::thread::sleep(SYN_ACK_TIMEOUT);
    let mut deletions = list_unanswered(&socket, destinations, &sources)?;
    deletions.retain(|deletion| earlier.contains(deletion));
    let count = deletions.len();
    // The kernel's replies are not read, because the only possible error is that an entry has gone meanwhile.
    for deletion in deletions {
        send(&socket, deletion, 0)?;
    }
    Ok(count)
}

/// Returns a delete request for the entry of each unanswered dial from `sources` to `destinations`.
fn list_unanswered(
    socket: &Socket,
    destinations: &BTreeSet<SocketAddr>,
    sources: &[IpAddr],
) -> io::Result<Vec<NetfilterMessage>> {
    // From Linux 5.15 the kernel applies this filter. Older ones list every entry, so `delete_request` checks again.
    let mask = DefaultNla::new(CTA_STATUS_MASK, Status::SeenReply.bits().to_be_bytes().into());
    let unanswered = vec![ConntrackAttribute::CtaStatus(Status::empty()), ConntrackAttribute::Other(mask)];
    let every_family = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, 0);
    send(socket, NetfilterMessage::new(every_family, ConntrackMessage::Get(unanswered)), NLM_F_DUMP)?;

    // Where kube-proxy binds a ClusterIP for IPVS, that address is also the dial's source.
    let is_wanted = |source: IpAddr, destination: SocketAddr| {
        destinations.contains(&destination) && (sources.contains(&source) || source == destination.ip())
    };
    let mut deletions = Vec::new();
    loop {
        let (datagram, _) = socket.recv_from_full()?;
        for message in messages_in(&datagram) {
            match NetlinkMessage::deserialize(message.into_inner()).map(|message| message.payload) {
                Ok(NetlinkPayload::InnerMessage(entry)) if deletions.len() < MAX_DELETIONS => {
                    deletions.extend(delete_request(entry, is_wanted));
                }
                Ok(NetlinkPayload::Done(_)) => return Ok(deletions),
                Ok(NetlinkPayload::Error(error)) => return Err(error.to_io()),
                _ => {}
            }
        }
    }
}

/// Returns the request that deletes `entry`, if it is an unanswered TCP dial whose source and destination are wanted.
fn delete_request(entry: NetfilterMessage, is_wanted: impl Fn(IpAddr, SocketAddr) -> bool) -> Option<NetfilterMessage> {
    let NetfilterMessageInner::Conntrack(ConntrackMessage::New(mut attributes)) = entry.inner else { return None };
    let mut dial = None;
    for attribute in &attributes {
        match attribute {
            ConntrackAttribute::CtaStatus(status) if status.contains(Status::SeenReply) => return None,
            ConntrackAttribute::CtaTupleOrig(tuple) => dial = tcp_addresses(tuple),
            _ => {}
        }
    }
    let (source, destination) = dial?;
    if !is_wanted(source, destination) {
        return None;
    }
    // These attributes identify the entry.
    attributes.retain(|attribute| [CTA_TUPLE_ORIG, CTA_ID, CTA_ZONE].contains(&attribute.kind()));
    Some(NetfilterMessage::new(entry.header, ConntrackMessage::Delete(attributes)))
}

/// Returns the source and the destination in a conntrack tuple, if its protocol is TCP.
fn tcp_addresses(tuple: &[Tuple]) -> Option<(IpAddr, SocketAddr)> {
    let mut source = None;
    let mut destination = None;
    let mut port = None;
    for part in tuple {
        match part {
            Tuple::Ip(fields) => {
                for field in fields {
                    match field {
                        IPTuple::SourceAddress(ip) => source = Some(*ip),
                        IPTuple::DestinationAddress(ip) => destination = Some(*ip),
                        _ => {}
                    }
                }
            }
            Tuple::Proto(fields) if fields.contains(&TCP) => {
                port = fields.iter().find_map(|field| match field {
                    ProtoTuple::DestinationPort(port) => Some(*port),
                    _ => None,
                });
            }
            _ => {}
        }
    }
    Some((source?, SocketAddr::new(destination?, port?)))
}

fn send(socket: &Socket, request: NetfilterMessage, flags: u16) -> io::Result<()> {
    let mut message = NetlinkMessage::from(request);
    message.header.flags = NLM_F_REQUEST | flags;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    socket.send(&bytes, 0).map(drop)
}

/// The most entries that are deleted at once. It is more than the dials that an API server has in progress.
const MAX_DELETIONS: usize = 4096;
/// How long a dial may go unanswered before its entry is deleted. It is well within the second after which a SYN is
/// first retransmitted.
const SYN_ACK_TIMEOUT: Duration = Duration::from_millis(100);
const TCP: ProtoTuple = ProtoTuple::Protocol(netlink_packet_netfilter::conntrack::Protocol::Tcp);
// From linux/netfilter/nfnetlink_conntrack.h.
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_ID: u16 = 12;
const CTA_ZONE: u16 = 18;
const CTA_STATUS_MASK: u16 = 26;
