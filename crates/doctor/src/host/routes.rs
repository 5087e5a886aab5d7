//! This host's main routing table.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

#[derive(Default)]
pub(crate) struct Routes(Vec<(IpNet, String)>);

impl Routes {
    pub(crate) fn read() -> Self {
        let read = |name: &str| std::fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default();
        Self::parse(&read("route"), &read("ipv6_route"))
    }

    /// The range and the interface of the best route to `ip` that is not the default one.
    pub(crate) fn specific(&self, ip: IpAddr) -> Option<String> {
        let matching = self.0.iter().filter(|(range, _)| range.prefix_len() > 0 && range.contains(&ip));
        matching.max_by_key(|(range, _)| range.prefix_len()).map(|(range, interface)| format!("{range} on {interface}"))
    }

    fn parse(v4: &str, v6: &str) -> Self {
        let v4 = v4.lines().filter_map(|line| {
            let fields = Vec::from_iter(line.split_whitespace());
            let address = |index: usize| {
                Some(Ipv4Addr::from(u32::from_str_radix(fields.get(index)?, 16).ok()?.to_ne_bytes()).into())
            };
            Some((IpNet::with_netmask(address(1)?, address(7)?).ok()?, fields[0].into()))
        });
        let v6 = v6.lines().filter_map(|line| {
            let mut fields = line.split_whitespace();
            let address = Ipv6Addr::from(u128::from_str_radix(fields.next()?, 16).ok()?);
            Some((
                IpNet::new(address.into(), u8::from_str_radix(fields.next()?, 16).ok()?).ok()?,
                fields.last()?.into(),
            ))
        });
        Self(v4.chain(v6).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_route_does_not_count() {
        let hex = |octets| format!("{:08X}", u32::from_ne_bytes(octets));
        let v4 = format!(
            "Iface Destination Gateway Flags RefCnt Use Metric Mask\neth0 00000000 0 3 0 0 0 00000000\ncni0 {} 0 3 0 0 0 {}",
            hex([10, 244, 1, 0]),
            hex([255, 255, 255, 0])
        );
        let routes = Routes::parse(&v4, "fd000244000100000000000000000000 40 0 00 0 0 0 0 0 eth1");
        let to = |ip: &str| routes.specific(ip.parse().unwrap());
        assert_eq!(to("10.244.1.7").as_deref(), Some("10.244.1.0/24 on cni0"));
        assert_eq!(to("fd00:244:1::7").as_deref(), Some("fd00:244:1::/64 on eth1"));
        assert_eq!(to("10.96.0.50"), None);
    }
}
