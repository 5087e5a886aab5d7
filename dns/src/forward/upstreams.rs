//! The configured upstream resolvers, from the settings and from resolv.conf.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use hickory_proto::rr::Name;
use hookway_base::files::{self, Listing};
use hookway_base::host;
use tracing::warn;

/// An upstream resolver and the zone that it serves, written as `[ZONE=]IP[:PORT]`. The default zone is the root.
#[derive(Clone, Debug, PartialEq)]
pub struct Upstream {
    pub(super) zone: Name,
    pub(super) address: SocketAddr,
}

/// Where a forwarder gets its upstreams from.
pub struct Upstreams {
    /// The upstreams in the settings, in order of preference.
    pub given: Vec<Upstream>,
    /// A resolv.conf whose name servers serve the root zone, unless one of `given` does.
    pub resolv_conf: Option<PathBuf>,
}

impl FromStr for Upstream {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected an address, such as 10.0.0.2, [fd00::2]:5353 or corp.example=10.0.0.2, or off";
        let text = text.trim();
        let (zone, server) = text.split_once('=').unwrap_or(("", text));
        let zone = Name::from_ascii(format!("{}.", zone.trim_end_matches('.'))).map_err(|_| EXPECTED)?;
        let address = match server.parse::<IpAddr>() {
            Ok(ip) => SocketAddr::new(ip, 53),
            Err(_) => server.parse().map_err(|_| EXPECTED)?,
        };
        Ok(Self { zone, address })
    }
}

impl Upstreams {
    /// Calls `on_change` with the whole list now, and again whenever resolv.conf changes.
    pub(super) fn watch(self, on_change: impl Fn(Vec<Upstream>) + Send + 'static) {
        let Self { given, resolv_conf } = self;
        let has_root_upstream = given.iter().any(|upstream| upstream.zone.is_root());
        let path = match resolv_conf {
            Some(path) if !has_root_upstream => path,
            _ => return on_change(given),
        };
        let watched = vec![path.clone()];
        let listing = Listing::of(&watched).unwrap_or_default();
        on_change([given.clone(), read_nameservers(&path).unwrap_or_default()].concat());
        files::follow(watched, listing, move |_| {
            // A file that cannot be read must not take away the upstreams in use.
            if let Some(nameservers) = read_nameservers(&path) {
                on_change([given.clone(), nameservers].concat());
            }
        });
    }
}

/// Returns the name servers in a resolv.conf, or `None` if the file cannot be read.
fn read_nameservers(path: &Path) -> Option<Vec<Upstream>> {
    let bytes = std::fs::read(path).inspect_err(|error| warn!("cannot read {}: {error}", path.display())).ok()?;
    let mut nameservers = Vec::new();
    for word in host::nameserver_words(&String::from_utf8_lossy(&bytes)) {
        match word.parse() {
            Ok(nameserver) => nameservers.push(nameserver),
            Err(_) => warn!("{}: ignoring the nameserver {word}, which Hookway cannot parse", path.display()),
        }
    }
    Some(nameservers)
}

#[cfg(test)]
mod tests {
    use super::*;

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
