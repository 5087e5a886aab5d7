//! Listening sockets that outlive the process: in systemd's descriptor store, or by a [`handover`] to a successor.
//!
//! While no process accepts, the kernel queues connections and datagrams on them, so a restart refuses none. Sockets
//! are matched by address, so those of a `.socket` unit work too.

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

use super::handover::{self, Answer, Listener};
use crate::lock;

/// Takes over the sockets that systemd passed. It changes the environment, so call it before any thread starts.
pub fn inherit() {
    let mut passed = ListenFd::from_env();
    let count = passed.len();
    let take = |index| {
        let tcp = passed.take_tcp_listener(index).map(|found| found.map(Socket::from));
        let udp = tcp.or_else(|_| passed.take_udp_socket(index).map(|found| found.map(Socket::from)));
        udp.or_else(|_| passed.take_unix_listener(index).map(|found| found.map(Socket::from))).ok().flatten()
    };
    *lock(&INHERITED) = (0..count).filter_map(take).collect();
}

/// Whether a supervisor is taken to keep the sockets, and to start a successor.
pub fn is_available() -> bool {
    std::env::var_os("NOTIFY_SOCKET").is_some()
}

/// Whether clients may be queued already. Ask before any is bound.
pub fn has_inherited_sockets() -> bool {
    !lock(&INHERITED).is_empty()
}

pub fn tcp(address: SocketAddr) -> io::Result<TcpListener> {
    TcpListener::from_std(obtain(&address.into(), Type::STREAM, || bind(address, Type::STREAM))?.into())
}

pub fn udp(address: SocketAddr) -> io::Result<UdpSocket> {
    UdpSocket::from_std(obtain(&address.into(), Type::DGRAM, || bind(address, Type::DGRAM))?.into())
}

/// A Unix socket of mode 0600. It takes the place of a socket that a crash left behind, but of nothing else.
pub fn unix(path: &Path) -> io::Result<UnixListener> {
    UnixListener::from_std(obtain(&SockAddr::unix(path)?, Type::STREAM, || bind_unix(path))?.into())
}

/// The socket at `address`: one from systemd, else a new one from `open`, else that of a Hookway that is stopping.
/// It is kept for this process's own successor.
pub fn obtain(address: &SockAddr, kind: Type, open: impl Fn() -> io::Result<Socket>) -> io::Result<Socket> {
    let listener = match take(|socket| name_of(socket) == Some(name(address, kind))).pop() {
        Some(socket) => Listener { socket, requests: None },
        None => open_or_take_over(address, kind, open)?,
    };
    let socket = listener.socket.try_clone()?;
    if let Some(name) = name_of(&socket) {
        let _ = sd_notify::notify_with_fds(&[NotifyState::FdStore, NotifyState::FdName(&name)], &[socket.as_fd()]);
        lock(&STORED).push(name.clone());
        handover::offer(name, listener);
    }
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// Checks that no other process goes on listening at `address`, for a process that does not want to listen there
/// itself. A Hookway that is stopping there is told that it has a successor.
pub fn displace(address: SocketAddr) -> io::Result<()> {
    open_or_take_over(&address.into(), Type::STREAM, || bind(address, Type::STREAM)).map(drop)
}

/// Whether a successor has taken this process's stream listener at `address`.
pub fn is_handed_over(address: &SockAddr) -> bool {
    handover::is_taken(&name(address, Type::STREAM))
}

/// Closes the inherited sockets that nothing has asked for, on which clients would otherwise wait for ever.
pub fn release_unused() {
    release(take(|_| true));
}

/// For a start that has failed: clients are better refused than queued for a process that will fail again.
pub fn release_all() {
    release_unused();
    lock(&STORED).drain(..).for_each(|name| remove_from_store(&name));
}

/// Binds a socket that is not handed on.
pub fn bind(address: SocketAddr, kind: Type) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
    // For UDP this would let a second process share the port.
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

pub const BACKLOG: i32 = 4096;

/// Notes that nothing accepts on the stream listener at `address` any more.
pub(crate) fn stopped_accepting(address: SocketAddr) {
    handover::stopped_accepting(name(&address.into(), Type::STREAM));
}

fn bind_unix(path: &Path) -> io::Result<Socket> {
    let address = SockAddr::unix(path)?;
    let new_socket = || Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None);
    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder)?;
    }
    if let Ok(existing) = fs::symlink_metadata(path) {
        if !existing.file_type().is_socket() {
            return Err(io::Error::other("something other than a socket is there"));
        }
        match new_socket()?.connect(&address) {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => fs::remove_file(path)?,
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Err(error),
            _ => return Err(io::ErrorKind::AddrInUse.into()),
        }
    }
    let socket = new_socket()?;
    socket.bind(&address)?;
    // Nobody can connect before `listen`, so the socket is never open with a looser mode.
    fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
    socket.listen(BACKLOG).map(|()| socket)
}

fn open_or_take_over(address: &SockAddr, kind: Type, open: impl Fn() -> io::Result<Socket>) -> io::Result<Listener> {
    let fresh = |socket| Listener { socket, requests: None };
    let in_use = match open() {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => error,
        result => return result.map(fresh),
    };
    let port = |address: &SockAddr| address.as_socket().map(|address| address.port());
    let has_same_port = |socket: &mut Socket| {
        socket.r#type().ok() == Some(kind) && socket.local_addr().is_ok_and(|own| port(&own) == port(address))
    };
    // If the settings have changed, systemd's store may still hold the port at its old address.
    let attempts = if release(take(has_same_port)) {
        RELEASE_ATTEMPTS
    } else {
        match handover::request(&name(address, kind)) {
            Answer::Taken(listener) => return Ok(listener),
            Answer::Refused(holder) => return Err(io::Error::new(io::ErrorKind::AddrInUse, holder)),
            Answer::Exited => RELEASE_ATTEMPTS,
            // Its holder may have been in the middle of its exit.
            Answer::NotOffered => 1,
        }
    };
    let retry = |_| {
        std::thread::sleep(RELEASE_INTERVAL);
        open().ok()
    };
    (0..attempts).find_map(retry).map(fresh).ok_or(in_use)
}

fn take(wanted: impl FnMut(&mut Socket) -> bool) -> Vec<Socket> {
    lock(&INHERITED).extract_if(.., wanted).collect()
}

/// Returns whether there were any.
fn release(sockets: Vec<Socket>) -> bool {
    sockets.iter().filter_map(name_of).for_each(|name| remove_from_store(&name));
    !sockets.is_empty()
}

fn remove_from_store(name: &str) {
    let _ = sd_notify::notify(&[NotifyState::FdStoreRemove, NotifyState::FdName(name)]);
}

fn name_of(socket: &Socket) -> Option<String> {
    Some(name(&socket.local_addr().ok()?, socket.r#type().ok()?))
}

/// systemd separates names with colons.
fn name(address: &SockAddr, kind: Type) -> String {
    let place =
        address.as_pathname().map(|path| path.display().to_string()).or(address.as_socket().map(|ip| ip.to_string()));
    let place = crate::text::printable_ascii(&place.unwrap_or_default(), 200).replace(':', "_");
    format!("{}-{place}", if kind == Type::STREAM { "stream" } else { "datagram" })
}

/// A socket that another process has let go of is free a moment later.
const RELEASE_ATTEMPTS: usize = 20;
const RELEASE_INTERVAL: Duration = Duration::from_millis(50);

static INHERITED: Mutex<Vec<Socket>> = Mutex::new(Vec::new());
static STORED: Mutex<Vec<String>> = Mutex::new(Vec::new());
