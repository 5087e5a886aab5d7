//! Facts about the machine that the process runs on.

use std::io;
use std::net::IpAddr;

/// The host's name in lower case, as Kubernetes components report it.
pub fn name() -> String {
    nix::unistd::gethostname().map_or_else(|_| "localhost".into(), |name| name.to_string_lossy().to_lowercase())
}

/// Every address on every interface, in the order of the interfaces.
pub fn addresses() -> io::Result<Vec<IpAddr>> {
    let ip = |address: nix::sys::socket::SockaddrStorage| {
        let v4 = address.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip()));
        v4.or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))
    };
    Ok(nix::ifaddrs::getifaddrs()?.filter_map(|interface| ip(interface.address?)).collect())
}
