//! DNS over UDP.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use hookway_base::{Shutdown, supervisor};
use nix::errno::Errno;
use nix::libc::{in_pktinfo, in6_pktinfo};
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, MultiHeaders, RecvMsg, SockaddrStorage, recvmmsg, sendmmsg, sendmsg,
    setsockopt, sockopt,
};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::warn;

use super::{Handled, QueryHandler};

/// The socket gets a thread that waits in the read itself, which is half the system calls of an event loop.
pub(super) fn start(socket: tokio::net::UdpSocket, service: Arc<QueryHandler>, shutdown: &Shutdown) -> io::Result<()> {
    let socket = Arc::new(socket.into_std()?);
    socket.set_nonblocking(false)?;
    match socket.local_addr()?.ip() {
        ip if !ip.is_unspecified() => {}
        IpAddr::V4(_) => setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?,
        IpAddr::V6(_) => setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?,
    }
    let ((stop, running), waker, signal) = (watch::channel(false), socket.clone(), shutdown.clone());
    shutdown.spawn_with_cleanup(async move {
        signal.cut().await;
        stop.send_replace(true);
        // An empty datagram ends the thread's wait.
        let _ = waker.local_addr().and_then(|own| waker.send_to(&[], own));
        let _ = timeout(LAST_ANSWERS, stop.closed()).await;
    });
    let runtime = Handle::current();
    let serving = move || {
        let _entered = runtime.enter();
        serve(&socket, &service, &running)
    };
    supervisor::spawn_thread("dns", serving)
}

/// Answers inline, a batch at a time: one snapshot for each batch, and a task only for a query that must wait.
/// Whatever has an answer still to send holds a copy of `stop`.
fn serve(socket: &Arc<UdpSocket>, service: &Arc<QueryHandler>, stop: &watch::Receiver<bool>) -> io::Result<()> {
    let mut errors = ReadErrors::default();
    let (mut space, mut outbox) = (vec![0; MAX_QUERY * BATCH], ReplyBatch::new());
    // The kernel shrinks each header to what it wrote there, which on one socket is the same every time.
    let mut headers = MultiHeaders::<SockaddrStorage>::preallocate(BATCH, Some(nix::cmsg_space!(in6_pktinfo)));
    while !*stop.borrow() {
        let mut parts = space.chunks_mut(MAX_QUERY);
        let mut buffers = [(); BATCH].map(|()| [IoSliceMut::new(parts.next().unwrap_or_default())]);
        let batch = match recvmmsg(socket.as_raw_fd(), &mut headers, &mut buffers, MsgFlags::MSG_WAITFORONE, None) {
            Ok(batch) => batch,
            Err(error) => {
                // Another process that holds this socket, such as a successor, may have made it non-blocking.
                let _ = socket.set_nonblocking(false);
                std::thread::sleep(errors.pause_after(error)?);
                continue;
            }
        };
        errors = ReadErrors::default();
        let snapshot = service.server.cluster.load();
        for received in batch {
            let (Some(query), Some(from)) = (received.iovs().next(), ReplyAddress::of(&received)) else { continue };
            match service.handle(&snapshot, query, from.ip, outbox.next()) {
                // One batch cannot have several sources.
                Handled::Written if from.asked.is_some() => from.send(socket, outbox.next()),
                Handled::Written => outbox.addresses.push(Some(from.address)),
                Handled::Later(later) => {
                    let (socket, service, stop) = (socket.clone(), service.clone(), stop.clone());
                    tokio::spawn(async move {
                        service.finish(later).await.inspect(|reply| from.send(&socket, reply));
                        drop(stop);
                    });
                }
                Handled::Silence => {}
            }
        }
        outbox.send(socket);
    }
    Ok(())
}

/// The reads that have failed in a row.
#[derive(Default)]
struct ReadErrors(u32);

impl ReadErrors {
    /// How long to wait before the next read, so that a lasting error does not spin a core. An error is the decision to
    /// give up, which ends the process.
    fn pause_after(&mut self, error: Errno) -> io::Result<Duration> {
        // Neither says anything about the socket's health, and on an idle server no query comes between two of them.
        if matches!(error, Errno::EINTR | Errno::EAGAIN) {
            return Ok(Duration::from_millis(1));
        }
        self.0 += 1;
        if self.0 == 1 {
            warn!("cannot read DNS queries over UDP: {error}; retrying");
        }
        if self.0 > MAX_READ_ERRORS {
            return Err(io::Error::other(format!("still cannot read DNS queries over UDP: {error}")));
        }
        Ok(READ_RETRY)
    }
}

/// The replies to one batch, which leave in one system call.
struct ReplyBatch {
    replies: [Vec<u8>; BATCH],
    /// For each reply that is ready.
    addresses: Vec<Option<SockaddrStorage>>,
    headers: MultiHeaders<SockaddrStorage>,
}

impl ReplyBatch {
    fn new() -> Self {
        Self { replies: Default::default(), addresses: Vec::new(), headers: MultiHeaders::preallocate(BATCH, None) }
    }

    /// Where to write the next reply.
    fn next(&mut self) -> &mut Vec<u8> {
        &mut self.replies[self.addresses.len()]
    }

    /// The kernel stops at a reply that it refuses. That one is lost, and the rest must not be.
    fn send(&mut self, socket: &UdpSocket) {
        let (replies, mut done) = (self.replies.each_ref().map(|reply| [IoSlice::new(reply)]), 0);
        while done < self.addresses.len() {
            let (replies, addresses) = (&replies[done..], &self.addresses[done..]);
            let sent = sendmmsg(socket.as_raw_fd(), &mut self.headers, replies, addresses, [], MsgFlags::MSG_DONTWAIT);
            done += sent.map_or(1, |sent| sent.count().max(1));
        }
        self.addresses.clear();
    }
}

/// A query's two ends. On a wildcard the kernel would pick the reply's source, and the client would drop it.
struct ReplyAddress {
    address: SockaddrStorage,
    ip: IpAddr,
    asked: Option<PacketInfo>,
}

enum PacketInfo {
    V4(in_pktinfo),
    V6(in6_pktinfo),
}

impl ReplyAddress {
    fn of(received: &RecvMsg<'_, '_, SockaddrStorage>) -> Option<Self> {
        // With no interface named, the reply is routed like any other packet.
        let asked = received.cmsgs().into_iter().flatten().find_map(|message| match message {
            ControlMessageOwned::Ipv4PacketInfo(info) => Some(PacketInfo::V4(in_pktinfo { ipi_ifindex: 0, ..info })),
            ControlMessageOwned::Ipv6PacketInfo(info) => Some(PacketInfo::V6(in6_pktinfo { ipi6_ifindex: 0, ..info })),
            _ => None,
        });
        let address = received.address?;
        Some(Self { address, ip: hookway_base::host::ip_of(&address)?, asked })
    }

    /// A full socket loses the reply, as the network could, and the client asks again.
    fn send(&self, socket: &UdpSocket, reply: &[u8]) {
        let source = self.asked.as_ref().map(|asked| match asked {
            PacketInfo::V4(info) => ControlMessage::Ipv4PacketInfo(info),
            PacketInfo::V6(info) => ControlMessage::Ipv6PacketInfo(info),
        });
        let _ = sendmsg(
            socket.as_raw_fd(),
            &[IoSlice::new(reply)],
            source.as_slice(),
            MsgFlags::MSG_DONTWAIT,
            Some(&self.address),
        );
    }
}

const READ_RETRY: Duration = Duration::from_millis(100);
const MAX_READ_ERRORS: u32 = 100;
const LAST_ANSWERS: Duration = Duration::from_millis(500);
const BATCH: usize = 32;
const MAX_QUERY: usize = 4096;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lasting_error_is_retried_slowly_and_then_given_up() {
        let mut errors = ReadErrors::default();
        let pauses: Vec<_> = (0..1000).map_while(|_| errors.pause_after(Errno::ENOMEM).ok()).collect();
        assert_eq!((pauses.len(), pauses.iter().sum::<Duration>()), (100, Duration::from_secs(10)));
    }

    #[test]
    fn interruptions_never_end_the_server() {
        let mut errors = ReadErrors::default();
        assert!((0..1000).all(|_| errors.pause_after(Errno::EINTR).is_ok_and(|pause| !pause.is_zero())));
    }

    #[test]
    fn a_reply_that_the_kernel_refuses_costs_no_other() {
        let [server, client] = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
        let (good, mut outbox) = (client.local_addr().unwrap(), ReplyBatch::new());
        let bad = (good.ip(), 0).into();
        for (number, address) in (0..).zip([bad, good, bad, bad, good]) {
            *outbox.next() = vec![number];
            outbox.addresses.push(Some(address.into()));
        }
        outbox.send(&server);
        client.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let mut reply = [0];
        assert_eq!([(); 2].map(|()| client.recv(&mut reply).map(|_| reply[0]).unwrap()), [1, 4]);
    }
}
