//! What the server assumes about the network that its clients and upstreams are on.

use std::net::IpAddr;

/// The largest UDP message that is sent, or offered with EDNS. It fits the smallest IPv6 MTU without fragmentation.
pub(crate) const MAX_UDP_PAYLOAD: u16 = 1232;

/// The largest UDP message that a client without EDNS accepts (RFC 1035, section 4.2.1).
pub(crate) const MAX_UDP_PAYLOAD_WITHOUT_EDNS: u16 = 512;

/// Whether `ip` is on loopback or in a range that is not routed on the internet.
pub(crate) fn is_private(ip: IpAddr) -> bool {
    match ip.to_canonical() {
        IpAddr::V4(ip) => {
            // 100.64.0.0/10 (RFC 6598).
            let is_shared = matches!(ip.octets(), [100, 64..128, ..]);
            ip.is_loopback() || ip.is_private() || ip.is_link_local() || is_shared
        }
        IpAddr::V6(ip) => ip.is_loopback() || ip.is_unique_local() || ip.is_unicast_link_local(),
    }
}
