//! Opening listening sockets that outlive the process.
//!
//! Each socket is put in systemd's file descriptor store, and is offered to a successor process by a [`handover`].
//! While no process accepts on it, the kernel queues connections and datagrams, so a restart refuses none of them.
//! Inherited sockets are matched by address, so those of a systemd `.socket` unit work too.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;
use std::{fs, io};

use listenfd::ListenFd;
use sd_notify::NotifyState;
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::net::{TcpListener, UdpSocket, UnixListener};

use super::handover::{self, HandoverOutcome, ListenerSockets};
use crate::lock;
use crate::text::printable_ascii;

/// The length of the accept queue of every stream listener.
pub const BACKLOG: i32 = 4096;

/// Collects the sockets that systemd passed to this process, for [`obtain`] to hand out.
///
/// It changes the environment, so call it before any thread starts.
pub fn inherit() {
    let mut passed = ListenFd::from_env();
    let mut sockets = Vec::new();
    for index in 0..passed.len() {
        sockets.extend(take_passed_socket(&mut passed, index));
    }
    *lock(&INHERITED) = sockets;
}

/// Whether `NOTIFY_SOCKET` is set. If it is, we assume that systemd stores our sockets and will start a successor.
pub fn is_available() -> bool {
    std::env::var_os("NOTIFY_SOCKET").is_some()
}

/// Whether systemd passed any sockets, on which clients may already be queued. Call it before obtaining any.
pub fn has_inherited_sockets() -> bool {
    !lock(&INHERITED).is_empty()
}

/// Obtains a TCP listener, as [`obtain`] describes.
pub fn tcp(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = obtain(&address.into(), Type::STREAM, || bind(address, Type::STREAM))?;
    TcpListener::from_std(socket.into())
}

/// Obtains a UDP socket, as [`obtain`] describes.
pub fn udp(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = obtain(&address.into(), Type::DGRAM, || bind(address, Type::DGRAM))?;
    UdpSocket::from_std(socket.into())
}

/// Obtains a Unix listener, as [`obtain`] describes. A new one has mode 0600.
///
/// A stale socket that a crash left at `path` is replaced. Anything else there is an error.
pub fn unix(path: &Path) -> io::Result<UnixListener> {
    let socket = obtain(&SockAddr::unix(path)?, Type::STREAM, || bind_unix(path))?;
    UnixListener::from_std(socket.into())
}

/// Returns a socket that is bound to `address`, and keeps it available to this process's successor.
///
/// It uses a socket inherited from systemd if there is one, and otherwise calls `open`. If the address is in use by a
/// Hookway that is stopping, it takes over that process's socket, which can block for some seconds.
pub fn obtain(address: &SockAddr, kind: Type, open: impl Fn() -> io::Result<Socket>) -> io::Result<Socket> {
    let wanted = store_name(address, kind);
    let listener = match take_inherited(|socket| store_name_of(socket).as_ref() == Some(&wanted)).pop() {
        Some(socket) => ListenerSockets::new(socket),
        None => open_or_take_over(address, kind, open)?,
    };
    let socket = listener.socket.try_clone()?;
    if let Some(name) = store_name_of(&socket) {
        let _ = sd_notify::notify_with_fds(&[NotifyState::FdStore, NotifyState::FdName(&name)], &[socket.as_fd()]);
        lock(&STORED_NAMES).push(name.clone());
        handover::offer(name, listener);
    }
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// Checks that no other process will go on listening on the TCP `address`, without listening there itself.
///
/// If a Hookway that is stopping listens there, it learns that this process is its successor.
pub fn displace(address: SocketAddr) -> io::Result<()> {
    open_or_take_over(&address.into(), Type::STREAM, || bind(address, Type::STREAM)).map(drop)
}

/// Whether a successor has taken this process's stream listener at `address`.
pub fn is_handed_over(address: &SockAddr) -> bool {
    handover::is_taken(&store_name(address, Type::STREAM))
}

/// Closes the inherited sockets that nothing has obtained. Clients would otherwise wait on them for ever.
pub fn release_unused() {
    release(take_inherited(|_| true));
}

/// Removes all of this process's sockets from systemd's store.
///
/// Call it when start-up fails. It is better to refuse clients than to queue them for a process that will fail again.
pub fn release_all() {
    release_unused();
    for name in lock(&STORED_NAMES).drain(..) {
        remove_from_store(&name);
    }
}

/// Binds a new non-blocking socket, which is neither stored nor offered to a successor. An IPv6 one is dual-stack.
pub fn bind(address: SocketAddr, kind: Type) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
    // On a UDP socket, SO_REUSEADDR would let a second process share the port.
    socket.set_reuse_address(kind == Type::STREAM)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    if kind == Type::STREAM {
        socket.listen(BACKLOG)?;
    }
    Ok(socket)
}

/// Records that the accept loop of the TCP listener at `address` has ended.
pub(super) fn stopped_accepting(address: SocketAddr) {
    handover::stopped_accepting(store_name(&address.into(), Type::STREAM));
}

/// Takes a passed socket of any type. A listenfd method for the wrong type fails, and leaves the socket for the next.
fn take_passed_socket(passed: &mut ListenFd, index: usize) -> Option<Socket> {
    if let Ok(tcp) = passed.take_tcp_listener(index) {
        return tcp.map(Socket::from);
    }
    if let Ok(udp) = passed.take_udp_socket(index) {
        return udp.map(Socket::from);
    }
    passed.take_unix_listener(index).ok()?.map(Socket::from)
}

fn bind_unix(path: &Path) -> io::Result<Socket> {
    let address = SockAddr::unix(path)?;
    let new_socket = || Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None);
    if let Some(dir) = path.parent() {
        fs::create_dir_all(dir)?;
    }
    if let Ok(existing) = fs::symlink_metadata(path) {
        if !existing.file_type().is_socket() {
            return Err(io::Error::other("something other than a socket is there"));
        }
        // Only a refused connection proves that nothing listens on the existing socket.
        match new_socket()?.connect(&address) {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => fs::remove_file(path)?,
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Err(error),
            _ => return Err(io::ErrorKind::AddrInUse.into()),
        }
    }
    let socket = new_socket()?;
    socket.bind(&address)?;
    // Nobody can connect before `listen`, so the socket is never reachable with a looser mode.
    fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
    socket.listen(BACKLOG)?;
    Ok(socket)
}

/// Calls `open`. If the address is in use, it asks the owner for the socket, or waits briefly for it to be closed.
fn open_or_take_over(
    address: &SockAddr,
    kind: Type,
    open: impl Fn() -> io::Result<Socket>,
) -> io::Result<ListenerSockets> {
    let in_use = match open() {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => error,
        result => return result.map(ListenerSockets::new),
    };
    // If the settings have changed, systemd's store may still have a socket on this port at the old address.
    let on_same_port = take_inherited(|socket| is_on_port_of(socket, address, kind));
    let retries = if on_same_port.is_empty() {
        match handover::request(&store_name(address, kind)) {
            HandoverOutcome::Received(listener) => return Ok(listener),
            HandoverOutcome::Refused(owner) => return Err(io::Error::new(io::ErrorKind::AddrInUse, owner)),
            HandoverOutcome::Exited => BIND_RETRIES,
            // The owner may have been in the middle of exiting.
            HandoverOutcome::NotOffered => 1,
        }
    } else {
        release(on_same_port);
        BIND_RETRIES
    };
    for _ in 0..retries {
        std::thread::sleep(BIND_RETRY_INTERVAL);
        if let Ok(socket) = open() {
            return Ok(ListenerSockets::new(socket));
        }
    }
    Err(in_use)
}

fn is_on_port_of(socket: &Socket, address: &SockAddr, kind: Type) -> bool {
    let port = |address: &SockAddr| address.as_socket().map(|address| address.port());
    socket.r#type().ok() == Some(kind) && socket.local_addr().is_ok_and(|local| port(&local) == port(address))
}

fn take_inherited(is_wanted: impl FnMut(&mut Socket) -> bool) -> Vec<Socket> {
    lock(&INHERITED).extract_if(.., is_wanted).collect()
}

/// Closes `sockets`, and has systemd close its copies.
fn release(sockets: Vec<Socket>) {
    for name in sockets.iter().filter_map(store_name_of) {
        remove_from_store(&name);
    }
}

fn remove_from_store(name: &str) {
    let _ = sd_notify::notify(&[NotifyState::FdStoreRemove, NotifyState::FdName(name)]);
}

fn store_name_of(socket: &Socket) -> Option<String> {
    Some(store_name(&socket.local_addr().ok()?, socket.r#type().ok()?))
}

/// The name of a socket in systemd's store and in a handover, such as `stream-127.0.0.1_15020`.
fn store_name(address: &SockAddr, kind: Type) -> String {
    let address = match address.as_pathname() {
        Some(path) => path.display().to_string(),
        None => address.as_socket().map(|address| address.to_string()).unwrap_or_default(),
    };
    // systemd separates names with colons, so a name cannot contain one.
    let address = printable_ascii(&address, 200).replace(':', "_");
    let kind = if kind == Type::STREAM { "stream" } else { "datagram" };
    format!("{kind}-{address}")
}

/// How many times to retry a bind after another process has closed the socket. The address is free a moment later.
const BIND_RETRIES: usize = 20;
const BIND_RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// The sockets from systemd that have not been obtained or released yet.
static INHERITED: Mutex<Vec<Socket>> = Mutex::new(Vec::new());
/// The names of the sockets that this process has put in systemd's store.
static STORED_NAMES: Mutex<Vec<String>> = Mutex::new(Vec::new());
