//! DNS over UDP.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use nix::libc::{in_pktinfo, in6_pktinfo};
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg, setsockopt, sockopt,
};
use tokio::io::Interest;
use tokio::net::UdpSocket;

use super::{Handled, Service};

pub(super) fn start(socket: UdpSocket, service: Arc<Service>) -> io::Result<()> {
    match socket.local_addr()?.ip() {
        ip if !ip.is_unspecified() => {}
        IpAddr::V4(_) => setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?,
        IpAddr::V6(_) => setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?,
    }
    tokio::spawn(serve(socket.into(), service));
    Ok(())
}

/// Answers inline, a batch at a time: one snapshot for each batch, and a task only for a query that must wait.
async fn serve(socket: Arc<UdpSocket>, service: Arc<Service>) {
    let (mut query, mut control, mut reply) = (vec![0; MAX_QUERY], nix::cmsg_space!(in6_pktinfo), Vec::new());
    while socket.readable().await.is_ok() {
        {
            let snapshot = service.server.cluster.load();
            for _ in 0..BATCH {
                let Ok((length, from)) =
                    socket.try_io(Interest::READABLE, || receive(&socket, &mut query, &mut control))
                else {
                    break;
                };
                match service.handle(&snapshot, &query[..length], from.ip, &mut reply) {
                    Handled::Written => from.send(&socket, &reply),
                    Handled::Later(later) => {
                        let (socket, service) = (socket.clone(), service.clone());
                        tokio::spawn(
                            async move { service.finish(later).await.map(|reply| from.send(&socket, &reply)) },
                        );
                    }
                    Handled::Silence => {}
                }
            }
        }
        tokio::task::coop::consume_budget().await;
    }
}

/// A query's two ends. On a wildcard the kernel would pick the reply's source, and the client would drop it.
struct Sender {
    address: SockaddrStorage,
    ip: IpAddr,
    asked: Option<Asked>,
}

enum Asked {
    V4(in_pktinfo),
    V6(in6_pktinfo),
}

fn receive(socket: &UdpSocket, query: &mut [u8], control: &mut [u8]) -> io::Result<(usize, Sender)> {
    let mut buffers = [IoSliceMut::new(query)];
    let received = recvmsg::<SockaddrStorage>(socket.as_raw_fd(), &mut buffers, Some(control), MsgFlags::empty())?;
    // With no interface named, the reply is routed like any other packet.
    let asked = received.cmsgs()?.find_map(|message| match message {
        ControlMessageOwned::Ipv4PacketInfo(info) => Some(Asked::V4(in_pktinfo { ipi_ifindex: 0, ..info })),
        ControlMessageOwned::Ipv6PacketInfo(info) => Some(Asked::V6(in6_pktinfo { ipi6_ifindex: 0, ..info })),
        _ => None,
    });
    let (address, ip) = received
        .address
        .and_then(|address| Some((address, hookway_base::host::ip_of(&address)?)))
        .ok_or(io::ErrorKind::InvalidData)?;
    Ok((received.bytes, Sender { address, ip, asked }))
}

impl Sender {
    /// A full socket loses the reply, as the network could, and the client asks again.
    fn send(&self, socket: &UdpSocket, reply: &[u8]) {
        let source = self.asked.as_ref().map(|asked| match asked {
            Asked::V4(info) => ControlMessage::Ipv4PacketInfo(info),
            Asked::V6(info) => ControlMessage::Ipv6PacketInfo(info),
        });
        let _ = sendmsg(
            socket.as_raw_fd(),
            &[IoSlice::new(reply)],
            source.as_slice(),
            MsgFlags::empty(),
            Some(&self.address),
        );
    }
}

const BATCH: usize = 32;
const MAX_QUERY: usize = 4096;
