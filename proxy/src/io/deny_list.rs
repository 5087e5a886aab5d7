//! The addresses that Hookway never dials.

use std::net::{IpAddr, SocketAddr};

use hookway_base::host;

/// The addresses that are never dialled: Hookway's own listeners, and loopback, unspecified, multicast and link-local
/// addresses.
///
/// The list applies whatever the cluster's objects say, because any tenant can write an address into an EndpointSlice.
#[derive(Clone, Default)]
pub struct DenyList {
    /// The addresses on which this process listens.
    pub own_listeners: Vec<SocketAddr>,
    /// Allows a Service's endpoints to be on loopback. This is for endpoints from the operator's own files.
    pub allow_loopback_endpoints: bool,
}

impl DenyList {
    /// Checks that `address` may be dialled. The error says why it may not.
    ///
    /// `is_endpoint` says whether the address comes from a Service's endpoints.
    pub(crate) fn check(&self, address: SocketAddr, is_endpoint: bool) -> Result<(), String> {
        let ip = address.ip().to_canonical();
        let allows_loopback = is_endpoint && self.allow_loopback_endpoints;
        let kind = if host::is_served_by(&self.own_listeners, address) {
            "Hookway's own listener"
        } else if ip.is_loopback() && !allows_loopback {
            "a loopback address"
        } else if ip.is_unspecified() {
            "an unspecified address"
        } else if ip.is_multicast() {
            "a multicast address"
        } else if is_link_local(ip) {
            "a link-local address"
        } else {
            return Ok(());
        };
        Err(format!("{address} is {kind}"))
    }
}

fn is_link_local(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(v4) => v4.is_link_local(),
        IpAddr::V6(v6) => v6.is_unicast_link_local(),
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
        let deny_list = DenyList { own_listeners, allow_loopback_endpoints: true };
        let allowed = |text: &str, is_endpoint| deny_list.check(text.parse().unwrap(), is_endpoint).is_ok();
        assert!(allowed("127.0.0.1:8080", true));
        assert!(!allowed("127.0.0.1:8080", false));
        assert!(!allowed("127.0.0.1:15020", true));
        assert!(!allowed("127.0.0.2:9443", true));
    }
}
