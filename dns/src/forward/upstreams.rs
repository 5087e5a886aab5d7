//! The configured upstream resolvers, from the settings and from the host's resolver.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::{Arc, Mutex};

use hickory_proto::rr::Name;
use hookway_base::files::{self, Listing};
use hookway_base::{host, lock};
use nix::net::if_::if_nametoindex;
use tokio_rustls::rustls::pki_types::ServerName;
use tracing::warn;

use crate::local_names::parse_name;

/// An upstream resolver and the zone that it serves. The default zone is the root.
///
/// It is written as `[ZONE=]IP[:PORT]`, or as `[ZONE=]tls://[NAME@]IP[:PORT]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Upstream {
    pub(crate) zone: Name,
    pub(super) address: SocketAddr,
    /// The name that its certificate must have, if it is asked over TLS.
    pub(super) tls_name: Option<ServerName<'static>>,
}

/// Where a forwarder gets its upstreams from.
pub struct Upstreams {
    /// The upstreams in the settings, in order of preference.
    pub given: Vec<Upstream>,
    /// A resolv.conf whose name servers serve the root zone, unless one of `given` does.
    pub resolv_conf: Option<PathBuf>,
}

impl Upstream {
    /// Whether it is asked over TLS, and so needs root certificates.
    pub fn is_tls(&self) -> bool {
        self.tls_name.is_some()
    }
}

impl FromStr for Upstream {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let (zone, server) = text.split_once('=').unwrap_or(("", text));
        let zone = parse_name(zone).ok_or(EXPECTED)?;
        let Some(server) = server.strip_prefix("tls://") else {
            return Ok(Self { zone, address: parse_address(server, 53)?, tls_name: None });
        };
        let (name, server) = server.split_once('@').map_or((None, server), |(name, server)| (Some(name), server));
        let address = parse_address(server, 853)?;
        let tls_name = match name {
            Some(name) => ServerName::try_from(name.to_owned()).map_err(|_| EXPECTED)?,
            None => address.ip().into(),
        };
        Ok(Self { zone, address, tls_name: Some(tls_name) })
    }
}

/// Parses `IP[:PORT]`. A link-local IPv6 address has its interface after a `%`, by name or by number.
fn parse_address(text: &str, default_port: u16) -> Result<SocketAddr, &'static str> {
    let (before, after) = text.split_once('%').unwrap_or((text, ""));
    let (interface, after) = after.split_at(after.find(']').unwrap_or(after.len()));
    let text = [before, after].concat();
    let mut address = match text.parse::<IpAddr>() {
        Ok(ip) => SocketAddr::new(ip, default_port),
        Err(_) => text.parse().map_err(|_| EXPECTED)?,
    };
    match &mut address {
        SocketAddr::V6(address) if !interface.is_empty() => {
            let index = interface.parse().or_else(|_| if_nametoindex(interface));
            address.set_scope_id(index.map_err(|_| "this host has no such network interface")?);
        }
        SocketAddr::V4(_) if !interface.is_empty() => return Err(EXPECTED),
        _ => {}
    }
    Ok(address)
}

const EXPECTED: &str = "expected an address, such as 10.0.0.2, [fd00::2]:5353, fe80::1%eth0, corp.example=10.0.0.2 or \
                        tls://dns.example@10.0.0.2, or off";

impl Upstreams {
    /// Calls `on_change` with the whole list now, and again whenever the host's name servers change. `own_listeners`
    /// are this process's DNS listeners, which the host may list among those.
    pub(super) fn watch(self, own_listeners: Vec<SocketAddr>, on_change: impl Fn(Vec<Upstream>) + Send + 'static) {
        let Self { given, resolv_conf } = self;
        let has_root_upstream = given.iter().any(|upstream| upstream.zone.is_root());
        let path = match resolv_conf {
            Some(path) if !has_root_upstream => path,
            _ => return on_change(given),
        };
        // Each file is followed by itself, because a listing fails as a whole while one of its files is missing.
        let watched = [path.clone(), RESOLVED_UPLINKS.into()].map(|path| {
            let paths = vec![path];
            (Listing::of(&paths).unwrap_or_default(), paths)
        });
        let mut in_use = None;
        let mut refresh = move || {
            let latest = host_nameservers(&path, Path::new(RESOLVED_UPLINKS), &own_listeners);
            // A file that cannot be read must not take away the upstreams in use.
            let latest = latest.or_else(|| in_use.clone()).unwrap_or_default();
            if in_use.as_ref() != Some(&latest) {
                on_change([given.as_slice(), &latest].concat());
                in_use = Some(latest);
            }
        };
        refresh();
        let refresh = Arc::new(Mutex::new(refresh));
        for (listing, paths) in watched {
            let refresh = refresh.clone();
            files::follow(paths, listing, move |_| lock(&refresh)());
        }
    }
}

/// Returns the name servers that the host uses besides Hookway, or `None` if a file that lists them cannot be read.
///
/// The stub of systemd-resolved is the best upstream, since it knows which link serves which names. But if
/// systemd-resolved asks Hookway too, that would be a loop, so the servers in the file `uplinks` take the stub's place.
fn host_nameservers(resolv_conf: &Path, uplinks: &Path, own_listeners: &[SocketAddr]) -> Option<Vec<Upstream>> {
    let is_own = |server: &Upstream| host::is_served_by(own_listeners, server.address);
    let mut servers = read_nameservers(resolv_conf)?;
    if let Some(stub) = servers.iter().position(|server| server.address == RESOLVED_STUB)
        && uplinks.exists()
    {
        let uplinks = read_nameservers(uplinks)?;
        if uplinks.iter().any(is_own) {
            servers.splice(stub..=stub, uplinks);
        }
    }
    // Hookway among others is the usual setup. By itself it is a mistake, which the table of upstreams reports.
    if !servers.iter().all(is_own) {
        servers.retain(|server| !is_own(server));
    }
    Some(servers)
}

/// Returns the name servers in a resolv.conf, or `None` if the file cannot be read.
fn read_nameservers(path: &Path) -> Option<Vec<Upstream>> {
    let bytes = std::fs::read(path).inspect_err(|error| warn!("cannot read {}: {error}", path.display())).ok()?;
    let mut nameservers = Vec::new();
    for word in host::nameserver_words(&String::from_utf8_lossy(&bytes)) {
        match word.parse() {
            Ok(nameserver) => nameservers.push(nameserver),
            Err(problem) => warn!("{}: ignoring the nameserver {word:?}: {problem}", path.display()),
        }
    }
    Some(nameservers)
}

const RESOLVED_STUB: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(127, 0, 0, 53)), 53);
/// The file in which systemd-resolved lists the name servers that it asks.
const RESOLVED_UPLINKS: &str = "/run/systemd/resolve/resolv.conf";

#[cfg(test)]
mod tests {
    use super::*;

    /// The upstreams of a Hookway at 127.0.0.153, on a host whose two files list these name servers.
    fn upstreams_with(resolv_conf: &str, uplinks: Option<&str>) -> String {
        let dir = tempfile::tempdir().unwrap();
        let [resolv_conf, uplinks] = [("resolv.conf", Some(resolv_conf)), ("uplinks", uplinks)].map(|(name, ips)| {
            let path = dir.path().join(name);
            if let Some(ips) = ips {
                std::fs::write(&path, format!("nameserver {}", ips.replace(' ', "\nnameserver "))).unwrap();
            }
            path
        });
        let servers = host_nameservers(&resolv_conf, &uplinks, &["127.0.0.153:53".parse().unwrap()]).unwrap();
        servers.iter().map(|server| server.address.ip().to_string()).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn the_stub_is_bypassed_only_if_resolved_asks_hookway() {
        assert_eq!(upstreams_with("127.0.0.53 192.0.2.9", Some("127.0.0.153 192.0.2.1")), "192.0.2.1 192.0.2.9");
        assert_eq!(upstreams_with("127.0.0.53", Some("192.0.2.1")), "127.0.0.53");
        assert_eq!(upstreams_with("127.0.0.53", None), "127.0.0.53");
        assert_eq!(upstreams_with("192.0.2.9", Some("127.0.0.153 192.0.2.1")), "192.0.2.9");
    }

    #[test]
    fn an_address_may_have_an_interface_and_may_be_for_tls() {
        for (text, address, name) in [
            ("fe80::1%lo", "[fe80::1%1]:53", None),
            ("[fe80::1%7]:54", "[fe80::1%7]:54", None),
            ("corp=tls://dns.corp@192.0.2.1", "192.0.2.1:853", Some("dns.corp")),
            ("tls://[fd00::1]:8853", "[fd00::1]:8853", Some("fd00::1")),
        ] {
            let upstream: Upstream = text.parse().unwrap();
            assert_eq!(upstream.address.to_string(), address);
            assert_eq!(upstream.tls_name.as_ref().map(ServerName::to_str).as_deref(), name);
        }
        for text in ["fe80::1%no-such-link", "192.0.2.1%lo", "*.corp=192.0.2.1", "tls://dns.corp"] {
            text.parse::<Upstream>().unwrap_err();
        }
    }

    #[test]
    fn every_name_server_after_hookway_is_used_however_many_there_are() {
        let others = "192.0.2.1 192.0.2.2 192.0.2.3";
        assert_eq!(upstreams_with(&format!("127.0.0.153 {others}"), None), others);
    }

    #[test]
    fn resolv_conf_may_have_a_bom_comments_and_invalid_lines() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = b"\xef\xbb\xbfnameserver\t192.0.2.1 # caf\xe9\r\n\
                     #nameserver 192.0.2.9\n\
                     search a\n  nameserver fd00::1;x\n\
                     nameserver x";
        std::fs::write(&file, text).unwrap();
        let expected = ["192.0.2.1", "fd00::1"].map(|text| text.parse().unwrap());
        assert_eq!(read_nameservers(file.path()).unwrap(), expected);
        assert_eq!(read_nameservers(Path::new("/")), None);
    }
}
