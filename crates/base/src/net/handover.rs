//! Passing listening sockets from a process that is stopping to its successor, so that the two can overlap.
//!
//! For each listener, a process also listens on a *request socket*: an abstract Unix socket that is named after the
//! listener's address. Every message on it is one byte.
//!
//! 1. A new process, the successor, finds an address in use and connects to its request socket.
//! 2. If the owner is not stopping, it answers `RUNNING`, and the successor fails to start. Otherwise it answers
//!    `STOPPING`, with the descriptors of the listener and of the request socket attached.
//! 3. Both processes can now accept on the listener. The old one, the predecessor, sends `DRAINING` when it no longer
//!    accepts.
//! 4. The successor sends `SERVING` once it has started, and the predecessor then drains.
//!
//! An abstract socket has no permissions, so each side checks that the other runs as root or as the same user.

use std::collections::BTreeSet;
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::{LazyLock, Mutex, OnceLock};
use std::time::Duration;

use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::geteuid;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg,
};
use socket2::{Domain, SockAddr, SockRef, Socket, Type};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::{debug, info};

use crate::{Shutdown, lock, supervisor};

/// The inner error of an `AddrInUse` error, when the address belongs to another Hookway that is not stopping.
#[derive(Debug, thiserror::Error)]
#[error("it is in use by another Hookway{}, which is not stopping", describe_process(*.pid))]
pub struct StillRunning {
    pid: i32,
}

/// Turns handovers on. A successor can take any listener that is obtained after this call, once `shutdown` has begun.
pub fn enable(shutdown: &Shutdown) {
    SHUTDOWN.get_or_init(|| shutdown.clone());
}

/// Whether this process has taken a listener from a predecessor, and has not yet called [`announce_serving`].
pub fn has_predecessor() -> bool {
    !lock(&PREDECESSORS).is_empty()
}

/// Completes when the predecessor stops accepting connections or exits. Without a predecessor it completes at once.
pub async fn predecessor_draining() {
    let to_async = |predecessor: &UnixStream| {
        predecessor.set_nonblocking(true)?;
        tokio::net::UnixStream::from_std(predecessor.try_clone()?)
    };
    let predecessor = lock(&PREDECESSORS).first().map(to_async);
    if let Some(Ok(predecessor)) = predecessor {
        // The only things left to read are `DRAINING` and EOF.
        let _ = predecessor.readable().await;
    }
}

/// Tells the predecessor that this process is serving, so that the predecessor can stop accepting connections.
pub fn announce_serving() {
    for mut predecessor in lock(&PREDECESSORS).drain(..) {
        let _ = predecessor.write_all(&[SERVING]);
    }
}

/// Completes when a successor has announced that it is serving.
pub async fn successor_serving() {
    let _ = STATE.subscribe().wait_for(|state| state.is_successor_serving).await;
}

/// Whether a successor has announced that it is serving.
pub fn is_successor_serving() -> bool {
    STATE.borrow().is_successor_serving
}

/// Completes when no successor is starting: each one that asked for a listener is serving, was refused or has died.
pub async fn no_successor_starting() {
    let _ = STATE.subscribe().wait_for(|state| state.open_requests == 0).await;
}

/// Keeps listeners open after their accept loops have ended, so that clients queue for a successor that is late.
///
/// By default such a listener is closed and clients are refused, which is better if they have another server to try.
pub fn queue_until_exit() {
    STATE.send_modify(|state| state.queues_until_exit = true);
}

/// Stops handing listeners over. A successor that asks from now on waits for this process to exit, and binds its own.
///
/// Call it before undoing something that a successor would rely on, such as the capture rules. Check whether a
/// successor has taken over only after this call, or one could arrive between the check and the cleanup.
pub fn stop_offering() {
    STATE.send_modify(|state| state.has_stopped_offering = true);
}

/// The result of asking another process for a listener.
pub(super) enum HandoverOutcome {
    /// The owner is stopping, and has sent the listener.
    Received(ListenerSockets),
    /// The owner was at the end of its shutdown, and has now exited.
    Exited,
    /// The owner is a Hookway that is not stopping.
    Refused(StillRunning),
    /// Nothing listens on the request socket, or its owner runs as a user that is not trusted.
    NotOffered,
}

/// A listening socket and its request socket, which are handed over together.
pub(super) struct ListenerSockets {
    pub(super) socket: Socket,
    /// The request socket, if the listener came from a predecessor. Otherwise [`offer`] creates one.
    requests: Option<UnixListener>,
}

impl ListenerSockets {
    /// Wraps a listening socket that has no request socket yet.
    pub(super) fn new(socket: Socket) -> Self {
        Self { socket, requests: None }
    }
}

/// Asks the process that owns the listener `name` to hand it over. This can block until that process has exited.
pub(super) fn request(name: &str) -> HandoverOutcome {
    try_request(name).unwrap_or(HandoverOutcome::NotOffered)
}

/// Starts a task that offers `listener` to successors. It does nothing unless [`enable`] has been called.
pub(super) fn offer(name: String, listener: ListenerSockets) {
    let Some(shutdown) = SHUTDOWN.get() else { return };
    match listen_for_requests(&name, listener.requests) {
        Ok(requests) => {
            let offer = ListenerOffer { name, socket: listener.socket, requests, shutdown };
            supervisor::spawn("the handover of listeners", offer.serve());
        }
        Err(error) => debug!("a successor will not be able to take over {name}: {error}"),
    }
}

/// Withdraws the offer of the listener `name`, whose accept loop has ended, unless [`queue_until_exit`] was called.
pub(super) fn stopped_accepting(name: String) {
    STATE.send_if_modified(|state| {
        if state.queues_until_exit {
            return false;
        }
        state.withdrawn.insert(name)
    });
}

/// Whether a successor has taken the listener `name`.
pub(super) fn is_taken(name: &str) -> bool {
    STATE.borrow().taken.contains(name)
}

/// What this process's offers have in common.
#[derive(Default)]
struct HandoverState {
    /// How many requests are in progress. A request stays open until its sender is serving or has died.
    open_requests: usize,
    /// The names of the listeners that have been sent to a successor.
    taken: BTreeSet<String>,
    /// The names of the listeners that are no longer offered.
    withdrawn: BTreeSet<String>,
    queues_until_exit: bool,
    is_successor_serving: bool,
    has_stopped_offering: bool,
}

/// The task that answers requests for one listener. Its copy of the socket keeps the listener open.
struct ListenerOffer {
    name: String,
    socket: Socket,
    requests: tokio::net::UnixListener,
    shutdown: &'static Shutdown,
}

impl ListenerOffer {
    /// Answers one request at a time, until a successor is serving or the offer is withdrawn.
    async fn serve(self) {
        loop {
            let accepted = tokio::select! {
                biased;
                accepted = self.requests.accept() => accepted,
                () = self.withdrawn() => return,
            };
            let Ok((mut successor, _)) = accepted else {
                sleep(ACCEPT_RETRY_INTERVAL).await;
                continue;
            };
            if !successor.peer_cred().is_ok_and(|peer| is_trusted(peer.uid())) {
                let _ = successor.write_u8(RUNNING).await;
                continue;
            }
            STATE.send_modify(|state| state.open_requests += 1);
            let is_serving = self.hand_over(&mut successor).await.unwrap_or(false);
            STATE.send_modify(|state| {
                state.open_requests -= 1;
                state.is_successor_serving |= is_serving;
                if !is_serving {
                    state.taken.remove(&self.name);
                }
            });
            if is_serving {
                info!("a successor has taken over {}", self.name);
                return;
            }
        }
    }

    async fn withdrawn(&self) {
        let _ = STATE.subscribe().wait_for(|state| state.withdrawn.contains(&self.name)).await;
    }

    /// Answers one request. Returns whether the successor took the listener and began to serve.
    async fn hand_over(&self, successor: &mut tokio::net::UnixStream) -> io::Result<bool> {
        if timeout(SIGNAL_TIMEOUT, self.shutdown.stopping()).await.is_err() {
            successor.write_u8(RUNNING).await?;
            return Ok(false);
        }
        // Checking and recording in one step leaves no gap for `stop_offering` to fall into.
        let is_granted = STATE.send_if_modified(|state| {
            if state.has_stopped_offering {
                return false;
            }
            state.taken.insert(self.name.clone())
        });
        if is_granted {
            let descriptors = [self.socket.as_fd(), self.requests.as_fd()];
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&descriptors));
            sendmsg(&*successor, &[IoSlice::new(&[STOPPING])], &mut control, SendFlags::NOSIGNAL)?;
        }
        // A successor that was sent nothing waits on this connection, which closes when this process exits.
        let (mut reader, mut writer) = successor.split();
        let announce_draining = async {
            self.shutdown.draining().await;
            if is_granted {
                let _ = writer.write_u8(DRAINING).await;
            }
            std::future::pending().await
        };
        tokio::select! {
            answer = reader.read_u8() => Ok(answer? == SERVING && is_granted),
            never = announce_draining => never,
        }
    }
}

fn try_request(name: &str) -> io::Result<HandoverOutcome> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    // The write timeout also bounds `connect`, which would wait for ever on a full backlog.
    socket.set_write_timeout(Some(SIGNAL_TIMEOUT))?;
    socket.set_read_timeout(Some(ANSWER_TIMEOUT))?;
    socket.connect(&SockAddr::unix(format!("\0{}", abstract_name(name)))?)?;
    let owner = UnixStream::from(OwnedFd::from(socket));
    let peer = getsockopt(&owner, sockopt::PeerCredentials)?;
    if !is_trusted(peer.uid()) {
        return Ok(HandoverOutcome::NotOffered);
    }

    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = recvmsg(&owner, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC);
    if let Ok(0) | Err(rustix::io::Errno::CONNRESET) = received.map(|message| message.bytes) {
        return Ok(HandoverOutcome::Exited);
    }
    if let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = control.drain().next()
        && let (Some(socket), Some(requests)) = (descriptors.next(), descriptors.next())
    {
        lock(&PREDECESSORS).push(owner);
        return Ok(HandoverOutcome::Received(ListenerSockets {
            socket: socket.into(),
            requests: Some(requests.into()),
        }));
    }
    Ok(HandoverOutcome::Refused(StillRunning { pid: peer.pid() }))
}

/// Listens on the request socket that was received from a predecessor, or else on a new one.
fn listen_for_requests(name: &str, received: Option<UnixListener>) -> io::Result<tokio::net::UnixListener> {
    let requests = match received {
        Some(requests) => requests,
        None => UnixListener::bind_addr(&SocketAddr::from_abstract_name(abstract_name(name))?)?,
    };
    // A client's SO_PEERCRED names the last process to call `listen`, so call it again on a received socket.
    SockRef::from(&requests).listen(8)?;
    requests.set_nonblocking(true)?;
    tokio::net::UnixListener::from_std(requests)
}

/// The name of the request socket for the listener `name`.
///
/// An abstract address is limited to 107 bytes. A long name keeps its end, because that is where paths differ.
fn abstract_name(name: &str) -> String {
    let start = name.ceil_char_boundary(name.len().saturating_sub(96));
    format!("hookway/{}", &name[start..])
}

fn is_trusted(uid: u32) -> bool {
    uid == 0 || uid == geteuid().as_raw()
}

fn describe_process(pid: i32) -> String {
    // The kernel reports PID 0 for a process in another PID namespace.
    if pid == 0 { " (in another container)".into() } else { format!(" (process {pid})") }
}

// The messages that the module's documentation describes. Different releases exchange them, so they must not change.
const RUNNING: u8 = b'r';
const STOPPING: u8 = b's';
const DRAINING: u8 = b'd';
const SERVING: u8 = b'y';

/// How long the owner waits for its own stop signal before it refuses. A successor may start just ahead of that signal.
const SIGNAL_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a successor waits for the owner's answer. This is longer than a process takes to clean up and exit.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(12);
const ACCEPT_RETRY_INTERVAL: Duration = Duration::from_millis(100);

static SHUTDOWN: OnceLock<Shutdown> = OnceLock::new();
static STATE: LazyLock<watch::Sender<HandoverState>> = LazyLock::new(watch::Sender::default);
/// The connections on which this process received listeners, until it announces that it is serving.
static PREDECESSORS: Mutex<Vec<UnixStream>> = Mutex::new(Vec::new());
