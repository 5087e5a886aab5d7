//! Giving a dial that began just before its rule existed a second chance to be captured.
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

/// Deletes the unanswered entries for each batch of newly captured targets that is put into `added`.
pub(super) async fn follow(added: watch::Sender<BTreeSet<SocketAddr>>) {
    let mut changes = added.subscribe();
    let mut has_warned = false;
    while changes.wait_for(|targets| !targets.is_empty()).await.is_ok() {
        let targets = added.send_replace(BTreeSet::new());
        match tokio::task::spawn_blocking(move || delete_unanswered(&targets)).await {
            Ok(Ok(count @ 1..)) => debug!("let {count} dials that began before their rules existed be captured"),
            Ok(Err(error)) if !std::mem::replace(&mut has_warned, true) => warn!(
                "cannot delete conntrack entries: {error}; a call that directly follows its webhook's registration can \
                 time out until the kernel has the module nf_conntrack_netlink"
            ),
            _ => {}
        }
    }
}

/// Returns how many entries it deleted.
fn delete_unanswered(targets: &BTreeSet<SocketAddr>) -> io::Result<usize> {
    let mut socket = Socket::new(protocols::NETLINK_NETFILTER)?;
    socket.bind_auto()?;
    setsockopt(&socket, sockopt::ReceiveTimeout, &TimeVal::new(5, 0))?;
    let sources = hookway_base::host::addresses()?;
    let earlier = list_unanswered(&socket, targets, &sources)?;
    if earlier.is_empty() {
        return Ok(0);
    }
    // A dial that another route is about to answer must keep its entry.
    std::thread::sleep(ANSWER_TIME);
    let mut deletions = list_unanswered(&socket, targets, &sources)?;
    deletions.retain(|deletion| earlier.contains(deletion));
    let count = deletions.len();
    // The only error that the kernel would answer with is for an entry that has gone meanwhile.
    for deletion in deletions {
        send(&socket, deletion, 0)?;
    }
    Ok(count)
}

/// The request that would delete each unanswered dial from `sources` to `targets`.
fn list_unanswered(
    socket: &Socket,
    targets: &BTreeSet<SocketAddr>,
    sources: &[IpAddr],
) -> io::Result<Vec<NetfilterMessage>> {
    // From Linux 5.15 the kernel leaves out the answered entries itself.
    let mask = DefaultNla::new(CTA_STATUS_MASK, Status::SeenReply.bits().to_be_bytes().into());
    let unanswered = vec![ConntrackAttribute::CtaStatus(Status::empty()), ConntrackAttribute::Other(mask)];
    let every_family = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, 0);
    send(socket, NetfilterMessage::new(every_family, ConntrackMessage::Get(unanswered)), NLM_F_DUMP)?;

    // Where kube-proxy binds a ClusterIP for IPVS, that address is also the dial's source.
    let is_wanted = |source: IpAddr, target: SocketAddr| {
        targets.contains(&target) && (sources.contains(&source) || source == target.ip())
    };
    let mut deletions = Vec::new();
    loop {
        for message in messages_in(&socket.recv_from_full()?.0) {
            match NetlinkMessage::deserialize(message.into_inner()).map(|message| message.payload) {
                Ok(NetlinkPayload::InnerMessage(entry)) if deletions.len() < MAX_DELETIONS => {
                    deletions.extend(deletion_of(entry, is_wanted));
                }
                Ok(NetlinkPayload::Done(_)) => return Ok(deletions),
                Ok(NetlinkPayload::Error(error)) => return Err(error.to_io()),
                _ => {}
            }
        }
    }
}

/// The request that deletes `entry`, if it is an unanswered TCP dial whose source and destination are wanted.
fn deletion_of(entry: NetfilterMessage, is_wanted: impl Fn(IpAddr, SocketAddr) -> bool) -> Option<NetfilterMessage> {
    let NetfilterMessageInner::Conntrack(ConntrackMessage::New(mut attributes)) = entry.inner else { return None };
    let mut dial = None;
    for attribute in &attributes {
        match attribute {
            ConntrackAttribute::CtaStatus(status) if status.contains(Status::SeenReply) => return None,
            ConntrackAttribute::CtaTupleOrig(tuple) => dial = tcp_dial(tuple),
            _ => {}
        }
    }
    let (source, destination) = dial?;
    attributes.retain(|attribute| [CTA_TUPLE_ORIG, CTA_ID, CTA_ZONE].contains(&attribute.kind()));
    is_wanted(source, destination).then(|| NetfilterMessage::new(entry.header, ConntrackMessage::Delete(attributes)))
}

/// The source and the destination in a tuple, if it is one of TCP.
fn tcp_dial(tuple: &[Tuple]) -> Option<(IpAddr, SocketAddr)> {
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

/// More than an API server has in progress.
const MAX_DELETIONS: usize = 4096;
/// Well within the second after which a SYN is first retransmitted.
const ANSWER_TIME: Duration = Duration::from_millis(100);
const TCP: ProtoTuple = ProtoTuple::Protocol(netlink_packet_netfilter::conntrack::Protocol::Tcp);
// From linux/netfilter/nfnetlink_conntrack.h.
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_ID: u16 = 12;
const CTA_ZONE: u16 = 18;
const CTA_STATUS_MASK: u16 = 26;
