//! Rules of the configuration file. The binary reads that file and the installer edits it, so both use these.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

/// The address that DNS is served on if `dns-listen` is not set.
pub const DEFAULT_DNS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(127, 0, 0, 153)), 53);

/// Whether the file's `key` sets `flag`. Case, `-` and `_` are ignored, so `dnsListen` sets `dns-listen`.
pub fn is_key_for(key: &str, flag: &str) -> bool {
    let normalize = |name: &str| name.replace(['-', '_'], "").to_lowercase();
    normalize(key) == normalize(flag)
}

/// Whether `value` turns a setting off. `false` counts too, because YAML reads an unquoted `off` as false.
pub fn is_off(value: &str) -> bool {
    matches!(value, "off" | "false")
}
