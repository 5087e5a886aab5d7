use std::net::{IpAddr, SocketAddr};

use hookway_base::host;

/// The addresses that are never dialled, whatever the cluster says, because tenants can write what it says.
#[derive(Clone, Default)]
pub struct DenyList {
    pub own_listeners: Vec<SocketAddr>,
    /// Endpoints from the operator's own files may be on loopback.
    pub allow_loopback_endpoints: bool,
}

impl DenyList {
    /// An error says why not.
    pub(crate) fn check(&self, address: SocketAddr, is_endpoint: bool) -> Result<(), String> {
        let ip = address.ip().to_canonical();
        let kind = match ip {
            _ if host::is_served_by(&self.own_listeners, address) => "Hookway's own listener",
            _ if ip.is_loopback() && !(is_endpoint && self.allow_loopback_endpoints) => "a loopback address",
            _ if ip.is_unspecified() => "an unspecified address",
            _ if ip.is_multicast() => "a multicast address",
            IpAddr::V4(v4) if v4.is_link_local() => "a link-local address",
            IpAddr::V6(v6) if v6.is_unicast_link_local() => "a link-local address",
            _ => return Ok(()),
        };
        Err(format!("{address} is {kind}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn special_addresses_are_refused_in_every_spelling() {
        let hosts = ["127.9.9.9", "0.0.0.0", "169.254.1.1", "224.0.0.1", "[::1]", "[::]", "[fe80::1]"];
        let mapped = ["[::ffff:127.0.0.1]", "[::ffff:169.254.1.1]", "[::ffff:0.0.0.0]"];
        for host in hosts.into_iter().chain(mapped) {
            assert!(DenyList::default().check(format!("{host}:80").parse().unwrap(), true).is_err(), "{host}");
        }
        assert_eq!(DenyList::default().check("10.244.1.7:80".parse().unwrap(), false), Ok(()));
    }

    #[test]
    fn loopback_endpoints_from_files_still_exclude_our_listeners() {
        let own_listeners = ["127.0.0.1:15020", "0.0.0.0:9443"].map(|text| text.parse().unwrap()).into();
        let guard = DenyList { own_listeners, allow_loopback_endpoints: true };
        let allowed = |text: &str, is_endpoint| guard.check(text.parse().unwrap(), is_endpoint).is_ok();
        assert!(allowed("127.0.0.1:8080", true));
        assert!(
            !allowed("127.0.0.1:8080", false) && !allowed("127.0.0.1:15020", true) && !allowed("127.0.0.2:9443", true)
        );
    }
}
