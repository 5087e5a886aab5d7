//! DNS over UDP.

use std::array;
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

use super::handler::{Handled, QueryHandler};

/// Starts serving `socket` on a thread of its own, until the drain is over. The thread blocks in the read itself, which
/// takes half the system calls of an event loop.
pub(super) fn start(socket: tokio::net::UdpSocket, handler: Arc<QueryHandler>, shutdown: &Shutdown) -> io::Result<()> {
    let socket = Arc::new(socket.into_std()?);
    socket.set_nonblocking(false)?;
    // On a wildcard address, have the kernel report which address each query was sent to.
    match socket.local_addr()?.ip() {
        ip if !ip.is_unspecified() => {}
        IpAddr::V4(_) => setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?,
        IpAddr::V6(_) => setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?,
    }
    let (stop_sender, stop) = watch::channel(false);
    shutdown.spawn_with_cleanup(stop_after_drain(socket.clone(), stop_sender, shutdown.clone()));
    let runtime = Handle::current();
    supervisor::spawn_thread("dns", move || {
        let _entered = runtime.enter();
        serve(&socket, &handler, &stop)
    })
}

/// Stops the thread once the drain is over, and waits briefly for the replies that are still to be sent.
async fn stop_after_drain(socket: Arc<UdpSocket>, stop: watch::Sender<bool>, shutdown: Shutdown) {
    shutdown.aborted().await;
    stop.send_replace(true);
    // An empty datagram wakes the thread from its read.
    let _ = socket.local_addr().and_then(|own| socket.send_to(&[], own));
    let _ = timeout(LAST_REPLIES_TIMEOUT, stop.closed()).await;
}

/// Reads and answers queries in batches, with one snapshot for each batch. Only a forwarded query gets a task.
///
/// Each such task holds a clone of `stop`, so the channel closes when the last reply has been sent.
fn serve(socket: &Arc<UdpSocket>, handler: &Arc<QueryHandler>, stop: &watch::Receiver<bool>) -> io::Result<()> {
    let mut errors = ReadErrors::default();
    let mut query_bytes = vec![0; MAX_QUERY_SIZE * BATCH_SIZE];
    let mut replies = ReplyBatch::new();
    // The headers can be reused. The kernel shrinks each to what it wrote there, which on one socket never varies.
    let mut headers = MultiHeaders::<SockaddrStorage>::preallocate(BATCH_SIZE, Some(nix::cmsg_space!(in6_pktinfo)));
    while !*stop.borrow() {
        let mut chunks = query_bytes.chunks_mut(MAX_QUERY_SIZE);
        let mut buffers: [_; BATCH_SIZE] = array::from_fn(|_| [IoSliceMut::new(chunks.next().unwrap_or_default())]);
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
        let snapshot = handler.server.cluster.load();
        for received in batch {
            let Some(query) = received.iovs().next() else { continue };
            let Some(reply_to) = ReplyAddress::of(&received) else { continue };
            match handler.handle(&snapshot, query, reply_to.client_ip, replies.next_buffer()) {
                // The replies of one batch cannot have different source addresses, so this one goes by itself.
                Handled::Reply if reply_to.source.is_some() => reply_to.send(socket, replies.next_buffer()),
                Handled::Reply => replies.push(reply_to.client),
                Handled::Forwarded(query) => {
                    let socket = socket.clone();
                    let handler = handler.clone();
                    let stop = stop.clone();
                    tokio::spawn(async move {
                        if let Some(reply) = handler.finish(query).await {
                            reply_to.send(&socket, &reply);
                        }
                        drop(stop);
                    });
                }
                Handled::NoReply => {}
            }
        }
        replies.send(socket);
    }
    Ok(())
}

/// Counts the reads that have failed in a row.
#[derive(Default)]
struct ReadErrors {
    count: u32,
}

impl ReadErrors {
    /// Returns how long to wait before the next read, so that a lasting error does not spin a core. After too many
    /// failures it returns an error, which ends the process.
    fn pause_after(&mut self, error: Errno) -> io::Result<Duration> {
        // These two say nothing about the socket's health. They are not counted, because on an idle server no query
        // would come between them to reset the count.
        if matches!(error, Errno::EINTR | Errno::EAGAIN) {
            return Ok(Duration::from_millis(1));
        }
        self.count += 1;
        if self.count == 1 {
            warn!("cannot read DNS queries over UDP: {error}; retrying");
        }
        if self.count > MAX_READ_ERRORS {
            return Err(io::Error::other(format!("still cannot read DNS queries over UDP: {error}")));
        }
        Ok(READ_RETRY_INTERVAL)
    }
}

/// The replies to one batch of queries, which are sent with one system call. The buffers are reused.
struct ReplyBatch {
    buffers: [Vec<u8>; BATCH_SIZE],
    /// The client of each reply that is ready. `sendmmsg` wants them as options.
    clients: Vec<Option<SockaddrStorage>>,
    headers: MultiHeaders<SockaddrStorage>,
}

impl ReplyBatch {
    fn new() -> Self {
        Self { buffers: Default::default(), clients: Vec::new(), headers: MultiHeaders::preallocate(BATCH_SIZE, None) }
    }

    /// Returns the buffer for the next reply. It is the same buffer until [`Self::push`] is called.
    fn next_buffer(&mut self) -> &mut Vec<u8> {
        &mut self.buffers[self.clients.len()]
    }

    /// Adds the reply in [`Self::next_buffer`] to the batch.
    fn push(&mut self, client: SockaddrStorage) {
        self.clients.push(Some(client));
    }

    /// Sends the replies and empties the batch. The kernel stops at a reply that it refuses, so that one is skipped and
    /// the rest are sent again.
    fn send(&mut self, socket: &UdpSocket) {
        let replies = self.buffers.each_ref().map(|reply| [IoSlice::new(reply)]);
        let mut done = 0;
        while done < self.clients.len() {
            let flags = MsgFlags::MSG_DONTWAIT;
            let sent =
                sendmmsg(socket.as_raw_fd(), &mut self.headers, &replies[done..], &self.clients[done..], [], flags);
            done += sent.map_or(1, |sent| sent.count().max(1));
        }
        self.clients.clear();
    }
}

/// Where the reply to a query goes, and which address it must come from.
struct ReplyAddress {
    client: SockaddrStorage,
    client_ip: IpAddr,
    /// The address that the query was sent to, if the socket is bound to a wildcard. The kernel might otherwise pick
    /// another source address, and the client would drop the reply.
    source: Option<PacketInfo>,
}

enum PacketInfo {
    V4(in_pktinfo),
    V6(in6_pktinfo),
}

impl ReplyAddress {
    fn of(received: &RecvMsg<'_, '_, SockaddrStorage>) -> Option<Self> {
        // The interface index is cleared, so that the reply is routed like any other packet.
        let source = received.cmsgs().into_iter().flatten().find_map(|message| match message {
            ControlMessageOwned::Ipv4PacketInfo(info) => Some(PacketInfo::V4(in_pktinfo { ipi_ifindex: 0, ..info })),
            ControlMessageOwned::Ipv6PacketInfo(info) => Some(PacketInfo::V6(in6_pktinfo { ipi6_ifindex: 0, ..info })),
            _ => None,
        });
        let client = received.address?;
        Some(Self { client, client_ip: hookway_base::host::ip_of(&client)?, source })
    }

    /// Sends one reply without blocking. If the socket's buffer is full, the reply is lost, as it could be on the
    /// network, and the client asks again.
    fn send(&self, socket: &UdpSocket, reply: &[u8]) {
        let source = self.source.as_ref().map(|source| match source {
            PacketInfo::V4(info) => ControlMessage::Ipv4PacketInfo(info),
            PacketInfo::V6(info) => ControlMessage::Ipv6PacketInfo(info),
        });
        let reply = [IoSlice::new(reply)];
        let _ = sendmsg(socket.as_raw_fd(), &reply, source.as_slice(), MsgFlags::MSG_DONTWAIT, Some(&self.client));
    }
}

const READ_RETRY_INTERVAL: Duration = Duration::from_millis(100);
const MAX_READ_ERRORS: u32 = 100;
/// How long a stopping process waits for the replies to queries that it has already read.
const LAST_REPLIES_TIMEOUT: Duration = Duration::from_millis(500);
const BATCH_SIZE: usize = 32;
const MAX_QUERY_SIZE: usize = 4096;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lasting_error_is_retried_slowly_and_then_given_up() {
        let mut errors = ReadErrors::default();
        let pauses: Vec<_> = (0..1000).map_while(|_| errors.pause_after(Errno::ENOMEM).ok()).collect();
        assert_eq!(pauses.len(), 100);
        assert_eq!(pauses.iter().sum::<Duration>(), Duration::from_secs(10));
    }

    #[test]
    fn interruptions_never_end_the_server() {
        let mut errors = ReadErrors::default();
        assert!((0..1000).all(|_| errors.pause_after(Errno::EINTR).is_ok_and(|pause| !pause.is_zero())));
    }

    #[test]
    fn a_reply_that_the_kernel_refuses_costs_no_other() {
        let server = UdpSocket::bind("127.0.0.1:0").unwrap();
        let client = UdpSocket::bind("127.0.0.1:0").unwrap();
        let mut replies = ReplyBatch::new();
        let good = client.local_addr().unwrap();
        // The kernel refuses to send to port 0.
        let bad = (good.ip(), 0).into();
        for (number, address) in (0..).zip([bad, good, bad, bad, good]) {
            *replies.next_buffer() = vec![number];
            replies.push(address.into());
        }
        replies.send(&server);
        client.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let mut reply = [0];
        for expected in [1, 4] {
            client.recv(&mut reply).unwrap();
            assert_eq!(reply, [expected]);
        }
    }
}
