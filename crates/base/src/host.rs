//! Facts about the machine that the process runs on.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::path::{Path, PathBuf};
use std::{fs, io};

use nix::sys::socket::SockaddrStorage;

/// The host's name in lower case, as Kubernetes components report it.
pub fn name() -> String {
    nix::unistd::gethostname().map_or_else(|_| "localhost".into(), |name| name.to_string_lossy().to_lowercase())
}

/// Every address of this host, in the order of the interfaces. Those that kube-proxy binds for IPVS are Services'.
pub fn addresses() -> io::Result<Vec<IpAddr>> {
    let interfaces = nix::ifaddrs::getifaddrs()?.filter(|interface| interface.interface_name != "kube-ipvs0");
    Ok(interfaces.filter_map(|interface| ip_of(&interface.address?)).collect())
}

/// Whether a dial to `address` would reach one of this host's `listeners`.
pub fn is_served_by(listeners: &[SocketAddr], address: SocketAddr) -> bool {
    let ip = address.ip().to_canonical();
    let is_local = || ip.is_loopback() || addresses().ok().is_none_or(|own| own.contains(&ip));
    let mut on_port = listeners.iter().filter(|listener| listener.port() == address.port());
    on_port.any(|listener| listener.ip() == ip || (listener.ip().is_unspecified() && is_local()))
}

/// The address that other hosts most likely reach this one by: the one that faces `peer`, else the first.
pub fn reachable_address(peer: Option<SocketAddr>, allow_ipv6: bool) -> Option<IpAddr> {
    let facing = peer.and_then(|peer| {
        // Connecting a UDP socket sends nothing.
        let socket = UdpSocket::bind(if peer.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
        socket.connect(peer).and_then(|()| socket.local_addr()).ok().map(|local| local.ip())
    });
    facing.into_iter().chain(addresses().unwrap_or_default()).find(|ip| match ip {
        IpAddr::V4(ip) => !ip.is_loopback() && !ip.is_link_local(),
        IpAddr::V6(ip) => allow_ipv6 && !ip.is_loopback() && !ip.is_unicast_link_local(),
    })
}

/// The nameservers in the text of a resolv.conf.
pub fn nameservers(resolv_conf: &str) -> impl Iterator<Item = IpAddr> {
    nameserver_words(resolv_conf).filter_map(|word| word.parse().ok())
}

/// The same as they are written, whether or not they are addresses.
pub fn nameserver_words(resolv_conf: &str) -> impl Iterator<Item = &str> {
    resolv_conf.trim_start_matches('\u{feff}').lines().filter_map(|line| {
        let mut words = line.split(['#', ';']).next()?.split_whitespace();
        words.next().filter(|word| *word == "nameserver").and(words.next())
    })
}

/// A running program.
pub struct Process {
    /// Its folder in `/proc`.
    pub folder: PathBuf,
    pub uid: u32,
    pub gid: u32,
}

/// The processes called `name`, as `proc` lists them, with the ids that their sockets and files get.
pub fn processes_named(proc: &Path, name: &str) -> impl Iterator<Item = Process> {
    fs::read_dir(proc).into_iter().flatten().flatten().filter_map(move |entry| {
        let read = |file: &str| fs::read_to_string(entry.path().join(file)).ok();
        let status = read("comm").filter(|found| found.trim_end() == name).and_then(|_| read("status"))?;
        let id =
            |field| status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().last()?.parse().ok());
        Some(Process { folder: entry.path(), uid: id("Uid:")?, gid: id("Gid:").unwrap_or_default() })
    })
}

pub fn ip_of(address: &SockaddrStorage) -> Option<IpAddr> {
    address.as_sockaddr_in().map(|v4| v4.ip().into()).or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))
}
