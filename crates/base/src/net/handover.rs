//! Passing listening sockets from a process that is stopping to its successor, so that the two can overlap.
//!
//! Beside each listener, a process listens on an abstract Unix socket that is named after the listener's address. A new
//! process that finds an address in use connects there. If the holder is stopping, it sends the listener over, and both
//! accept on it until the successor says that it is serving. An abstract socket has no permissions, so each side checks
//! the other's user.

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

/// The cause of an `AddrInUse` error whose address is held by a Hookway that goes on running.
#[derive(Debug, thiserror::Error)]
#[error("it is in use by another Hookway{}, which is not stopping", process_in_words(*.pid))]
pub struct StillRunning {
    pid: i32,
}

/// Makes every listener that is bound from now on available to a successor, once `shutdown` has begun.
pub fn enable(shutdown: &Shutdown) {
    SHUTDOWN.get_or_init(|| shutdown.clone());
}

/// Whether this process has taken a listener from one that is stopping, and has not yet said that it is serving.
pub fn has_predecessor() -> bool {
    !lock(&PREDECESSORS).is_empty()
}

/// Completes when the process that this one has taken listeners from stops accepting on them, or if there is none.
pub async fn predecessor_draining() {
    let watch = |predecessor: &UnixStream| {
        predecessor.set_nonblocking(true)?;
        tokio::net::UnixStream::from_std(predecessor.try_clone()?)
    };
    let predecessor = lock(&PREDECESSORS).first().map(watch);
    if let Some(Ok(predecessor)) = predecessor {
        let _ = predecessor.readable().await;
    }
}

/// Tells the process that this one has taken listeners from to stop accepting on them.
pub fn announce_serving() {
    for mut predecessor in lock(&PREDECESSORS).drain(..) {
        let _ = predecessor.write_all(&[SERVING]);
    }
}

/// Completes when a successor is serving.
pub async fn successor_serving() {
    let _ = STATE.subscribe().wait_for(|state| state.is_successor_serving).await;
}

/// Whether a successor is serving.
pub fn is_successor_serving() -> bool {
    STATE.borrow().is_successor_serving
}

/// Completes once no successor is in the middle of its start.
pub async fn no_successor_starting() {
    let _ = STATE.subscribe().wait_for(|state| state.requests == 0).await;
}

/// Keeps listeners open after this process has stopped accepting on them, so that clients queue for a successor that
/// is late. Otherwise they are refused, which is better for clients that have another server to try.
pub fn queue_until_exit() {
    STATE.send_modify(|state| state.queues_until_exit = true);
}

/// Makes later successors wait for this process to exit. Call it before undoing what a successor would rely on, and
/// only then ask whether one has come.
pub fn stop_offering() {
    STATE.send_modify(|state| state.is_closed = true);
}

/// What became of a request for a listener.
pub(crate) enum Answer {
    Taken(Listener),
    /// The holder was in the last moments of its stop, and has gone.
    Exited,
    Refused(StillRunning),
    /// No Hookway that this process can trust offers it.
    NotOffered,
}

/// A listening socket, and the abstract socket on which successors ask for it.
pub(crate) struct Listener {
    pub(crate) socket: Socket,
    pub(crate) requests: Option<UnixListener>,
}

/// Asks the holder of the listener `name` for it. This blocks, for as long as a process can take to stop.
pub(crate) fn request(name: &str) -> Answer {
    try_request(name).unwrap_or(Answer::NotOffered)
}

/// Offers `listener` to successors until the process exits.
pub(crate) fn offer(name: String, listener: Listener) {
    let Some(shutdown) = SHUTDOWN.get() else { return };
    match listen_for_requests(&name, listener.requests) {
        Ok(requests) => {
            let offer = Offer { name, socket: listener.socket, requests, shutdown };
            supervisor::spawn("the handover of listeners", offer.serve());
        }
        Err(error) => debug!("a successor will not be able to take over {name}: {error}"),
    }
}

/// Notes that this process accepts no more connections on the listener `name`.
pub(crate) fn stopped_accepting(name: String) {
    STATE.send_if_modified(|state| !state.queues_until_exit && state.withdrawn.insert(name));
}

/// Whether a successor holds the listener `name`.
pub(crate) fn is_taken(name: &str) -> bool {
    STATE.borrow().taken.contains(name)
}

#[derive(Default)]
struct State {
    /// How many successors' requests are open. Each stays open until its sender is serving, or has died.
    requests: usize,
    taken: BTreeSet<String>,
    withdrawn: BTreeSet<String>,
    queues_until_exit: bool,
    is_successor_serving: bool,
    is_closed: bool,
}

struct Offer {
    name: String,
    socket: Socket,
    requests: tokio::net::UnixListener,
    shutdown: &'static Shutdown,
}

impl Offer {
    async fn serve(self) {
        loop {
            let accepted = tokio::select! {
                biased;
                accepted = self.requests.accept() => accepted,
                () = self.withdrawn() => return,
            };
            let Ok((mut successor, _)) = accepted else {
                sleep(ACCEPT_RETRY).await;
                continue;
            };
            if !successor.peer_cred().is_ok_and(|peer| is_trusted(peer.uid())) {
                let _ = successor.write_u8(RUNNING).await;
                continue;
            }
            STATE.send_modify(|state| state.requests += 1);
            let is_serving = self.hand_over(&mut successor).await.unwrap_or(false);
            STATE.send_modify(|state| {
                state.requests -= 1;
                state.is_successor_serving |= is_serving;
                if !is_serving {
                    state.taken.remove(&self.name);
                }
            });
            if is_serving {
                return info!("a successor has taken over {}", self.name);
            }
        }
    }

    async fn withdrawn(&self) {
        let _ = STATE.subscribe().wait_for(|state| state.withdrawn.contains(&self.name)).await;
    }

    /// Returns whether the successor took the listener and began to serve.
    async fn hand_over(&self, successor: &mut tokio::net::UnixStream) -> io::Result<bool> {
        if timeout(SIGNAL_WAIT, self.shutdown.stopping()).await.is_err() {
            return successor.write_u8(RUNNING).await.map(|()| false);
        }
        let is_open = STATE.send_if_modified(|state| !state.is_closed && state.taken.insert(self.name.clone()));
        if is_open {
            let descriptors = [self.socket.as_fd(), self.requests.as_fd()];
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&descriptors));
            sendmsg(&*successor, &[IoSlice::new(&[STOPPING])], &mut control, SendFlags::NOSIGNAL)?;
        }
        let (mut answer, mut news) = successor.split();
        let telling = async {
            self.shutdown.draining().await;
            if is_open {
                let _ = news.write_u8(DRAINING).await;
            }
            std::future::pending().await
        };
        tokio::select! {
            answer = answer.read_u8() => Ok(answer? == SERVING && is_open),
            never = telling => never,
        }
    }
}

fn try_request(name: &str) -> io::Result<Answer> {
    // The timeout also bounds the connect, which would wait for ever on a full backlog.
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    socket.set_write_timeout(Some(SIGNAL_WAIT))?;
    socket.set_read_timeout(Some(ANSWER_TIMEOUT))?;
    socket.connect(&SockAddr::unix(format!("\0{}", abstract_name(name)))?)?;
    let holder = UnixStream::from(OwnedFd::from(socket));
    let peer = getsockopt(&holder, sockopt::PeerCredentials)?;
    if !is_trusted(peer.uid()) {
        return Ok(Answer::NotOffered);
    }

    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = recvmsg(&holder, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC);
    match received.map(|message| message.bytes) {
        Ok(0) | Err(rustix::io::Errno::CONNRESET) => return Ok(Answer::Exited),
        Ok(_) | Err(_) => {}
    }
    if let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = control.drain().next()
        && let (Some(socket), Some(requests)) = (descriptors.next(), descriptors.next())
    {
        lock(&PREDECESSORS).push(holder);
        return Ok(Answer::Taken(Listener { socket: socket.into(), requests: Some(requests.into()) }));
    }
    Ok(Answer::Refused(StillRunning { pid: peer.pid() }))
}

fn listen_for_requests(name: &str, taken: Option<UnixListener>) -> io::Result<tokio::net::UnixListener> {
    let requests = match taken {
        Some(requests) => requests,
        None => UnixListener::bind_addr(&SocketAddr::from_abstract_name(abstract_name(name))?)?,
    };
    // The kernel gives a client the credentials of the last process to call `listen`.
    SockRef::from(&requests).listen(8)?;
    requests.set_nonblocking(true)?;
    tokio::net::UnixListener::from_std(requests)
}

/// An address holds 107 bytes. Of a long path, the end is what tells it from others.
fn abstract_name(name: &str) -> String {
    format!("hookway/{}", &name[name.ceil_char_boundary(name.len().saturating_sub(96))..])
}

fn is_trusted(uid: u32) -> bool {
    uid == 0 || uid == geteuid().as_raw()
}

/// The kernel gives 0 for a process in another PID namespace.
fn process_in_words(pid: i32) -> String {
    if pid == 0 { " (in another container)".into() } else { format!(" (process {pid})") }
}

/// The holder's answers, and the successor's last word. Releases exchange these, so they never change.
const RUNNING: u8 = b'r';
const STOPPING: u8 = b's';
const DRAINING: u8 = b'd';
const SERVING: u8 = b'y';
/// How long a successor may be ahead of the signal that stops its predecessor.
const SIGNAL_WAIT: Duration = Duration::from_secs(2);
/// Longer than a process takes to clean up and exit.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(12);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

static SHUTDOWN: OnceLock<Shutdown> = OnceLock::new();
static STATE: LazyLock<watch::Sender<State>> = LazyLock::new(watch::Sender::default);
static PREDECESSORS: Mutex<Vec<UnixStream>> = Mutex::new(Vec::new());
