//! What the configuration file means. The binary reads that file and the installer edits it, so they must agree.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

/// The default of `dns-listen`.
pub const DEFAULT_DNS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(127, 0, 0, 153)), 53);

/// Whether `key` sets `flag`: `dns-listen` may also be `dnsListen` or `dns_listen`.
pub fn is_key_for(key: &str, flag: &str) -> bool {
    let letters = |name: &str| name.replace(['-', '_'], "").to_lowercase();
    letters(key) == letters(flag)
}

/// YAML reads an unquoted `off` as false.
pub fn is_off(value: &str) -> bool {
    matches!(value, "off" | "false")
}
