//! This host's main routing table.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

/// The IPv4 and IPv6 routes that `/proc/net` lists.
#[derive(Default)]
pub(crate) struct RoutingTable {
    entries: Vec<RouteEntry>,
}

impl RoutingTable {
    /// Reads the table. A file that cannot be read counts as empty.
    pub(crate) fn read() -> Self {
        let read = |name: &str| std::fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default();
        Self::parse(&read("route"), &read("ipv6_route"))
    }

    /// Describes the best route to `ip`, as `CIDR on interface`. It is `None` if at most a default route matches.
    pub(crate) fn specific_route(&self, ip: IpAddr) -> Option<String> {
        let matching = self.entries.iter().filter(|entry| entry.range.prefix_len() > 0 && entry.range.contains(&ip));
        let best = matching.max_by_key(|entry| entry.range.prefix_len())?;
        Some(format!("{} on {}", best.range, best.interface))
    }

    fn parse(ipv4_table: &str, ipv6_table: &str) -> Self {
        let ipv4 = ipv4_table.lines().filter_map(RouteEntry::parse_ipv4);
        let ipv6 = ipv6_table.lines().filter_map(RouteEntry::parse_ipv6);
        Self { entries: ipv4.chain(ipv6).collect() }
    }
}

struct RouteEntry {
    range: IpNet,
    interface: String,
}

impl RouteEntry {
    /// Parses a line of `/proc/net/route`, whose addresses are hexadecimal and in the host's byte order.
    fn parse_ipv4(line: &str) -> Option<Self> {
        let fields: Vec<_> = line.split_whitespace().collect();
        let [interface, destination, _, _, _, _, _, mask, ..] = fields[..] else { return None };
        let address = |hex| Some(Ipv4Addr::from(u32::from_str_radix(hex, 16).ok()?.to_ne_bytes()).into());
        let range = IpNet::with_netmask(address(destination)?, address(mask)?).ok()?;
        Some(Self { range, interface: interface.into() })
    }

    /// Parses a line of `/proc/net/ipv6_route`.
    fn parse_ipv6(line: &str) -> Option<Self> {
        let fields: Vec<_> = line.split_whitespace().collect();
        let [destination, prefix_len, .., interface] = fields[..] else { return None };
        let destination = Ipv6Addr::from(u128::from_str_radix(destination, 16).ok()?);
        let range = IpNet::new(destination.into(), u8::from_str_radix(prefix_len, 16).ok()?).ok()?;
        Some(Self { range, interface: interface.into() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_route_does_not_count() {
        let hex = |octets| format!("{:08X}", u32::from_ne_bytes(octets));
        let ipv4_table = format!(
            "Iface Destination Gateway Flags RefCnt Use Metric Mask\n\
             eth0 00000000 0 3 0 0 0 00000000\n\
             cni0 {} 0 3 0 0 0 {}",
            hex([10, 244, 1, 0]),
            hex([255, 255, 255, 0])
        );
        let table = RoutingTable::parse(&ipv4_table, "fd000244000100000000000000000000 40 0 00 0 0 0 0 0 eth1");
        let route_to = |ip: &str| table.specific_route(ip.parse().unwrap());
        assert_eq!(route_to("10.244.1.7").as_deref(), Some("10.244.1.0/24 on cni0"));
        assert_eq!(route_to("fd00:244:1::7").as_deref(), Some("fd00:244:1::/64 on eth1"));
        assert_eq!(route_to("10.96.0.50"), None);
    }
}
