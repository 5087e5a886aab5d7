//! Facts about the machine that the process runs on: its name, addresses, nameservers and processes.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::path::{Path, PathBuf};
use std::{fs, io};

use nix::sys::socket::SockaddrStorage;

/// The host's name in lower case, as Kubernetes components report it.
pub fn name() -> String {
    nix::unistd::gethostname().map_or_else(|_| "localhost".into(), |name| name.to_string_lossy().to_lowercase())
}

/// Every IP address of this host, in the order of the interfaces.
///
/// The addresses on `kube-ipvs0` are left out. They belong to Services, and kube-proxy binds them there in IPVS mode.
pub fn addresses() -> io::Result<Vec<IpAddr>> {
    let interfaces = nix::ifaddrs::getifaddrs()?.filter(|interface| interface.interface_name != "kube-ipvs0");
    Ok(interfaces.filter_map(|interface| ip_of(&interface.address?)).collect())
}

/// Whether a connection to `address` would reach one of `listeners`, which are addresses bound on this host.
///
/// If the host's addresses cannot be listed, a wildcard listener is assumed to serve every address on its port.
pub fn is_served_by(listeners: &[SocketAddr], address: SocketAddr) -> bool {
    let ip = address.ip().to_canonical();
    let is_local = || ip.is_loopback() || addresses().ok().is_none_or(|own| own.contains(&ip));
    listeners
        .iter()
        .filter(|listener| listener.port() == address.port())
        .any(|listener| listener.ip() == ip || (listener.ip().is_unspecified() && is_local()))
}

/// The address by which other hosts most likely reach this one.
///
/// That is the source address of the route to `peer`, or else the host's first address. Loopback and link-local
/// addresses are never chosen.
pub fn reachable_address(peer: Option<SocketAddr>, allow_ipv6: bool) -> Option<IpAddr> {
    let preferred = peer.and_then(|peer| source_address_for(peer).ok());
    preferred.into_iter().chain(addresses().unwrap_or_default()).find(|ip| match ip {
        IpAddr::V4(ip) => !ip.is_loopback() && !ip.is_link_local(),
        IpAddr::V6(ip) => allow_ipv6 && !ip.is_loopback() && !ip.is_unicast_link_local(),
    })
}

/// The nameservers in the text of a resolv.conf. Values that are not plain IP addresses are skipped.
pub fn nameservers(resolv_conf: &str) -> impl Iterator<Item = IpAddr> {
    nameserver_words(resolv_conf).filter_map(|word| word.parse().ok())
}

/// The value of each `nameserver` line in the text of a resolv.conf, whether or not it is a valid address.
pub fn nameserver_words(resolv_conf: &str) -> impl Iterator<Item = &str> {
    let without_bom = resolv_conf.trim_start_matches('\u{feff}');
    without_bom.lines().filter_map(|line| {
        let without_comment = line.split(['#', ';']).next()?;
        let mut words = without_comment.split_whitespace();
        if words.next()? == "nameserver" { words.next() } else { None }
    })
}

/// A running process, as procfs describes it.
pub struct Process {
    /// Its directory in procfs, such as `/proc/1234`.
    pub folder: PathBuf,
    /// Its file system UID, which owns the sockets and files that it creates.
    pub uid: u32,
    /// Its file system GID.
    pub gid: u32,
}

/// The processes whose command name (`comm`) is `name`. `proc` is where procfs is mounted.
pub fn processes_named(proc: &Path, name: &str) -> impl Iterator<Item = Process> {
    let entries = fs::read_dir(proc).into_iter().flatten().flatten();
    entries.filter_map(move |entry| {
        let dir = entry.path();
        if fs::read_to_string(dir.join("comm")).ok()?.trim_end() != name {
            return None;
        }
        let status = fs::read_to_string(dir.join("status")).ok()?;
        let uid = file_system_id(&status, "Uid:")?;
        let gid = file_system_id(&status, "Gid:").unwrap_or_default();
        Some(Process { folder: dir, uid, gid })
    })
}

/// The IP address in a socket address, or `None` if it is of another family.
pub fn ip_of(address: &SockaddrStorage) -> Option<IpAddr> {
    match address.as_sockaddr_in() {
        Some(v4) => Some(v4.ip().into()),
        None => address.as_sockaddr_in6().map(|v6| v6.ip().into()),
    }
}

fn source_address_for(peer: SocketAddr) -> io::Result<IpAddr> {
    let socket = UdpSocket::bind(if peer.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
    // Connecting a UDP socket only looks up the route. It sends nothing.
    socket.connect(peer)?;
    Ok(socket.local_addr()?.ip())
}

/// Reads the last ID on a line of `/proc/PID/status`, which lists the real, effective, saved and file system IDs.
fn file_system_id(status: &str, label: &str) -> Option<u32> {
    status.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().last()?.parse().ok())
}
