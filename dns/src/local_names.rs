//! The names that the operator has set: static hosts, rewrites, and the zones in the cluster domain that are forwarded.

use std::collections::HashMap;
use std::net::IpAddr;
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

use arc_swap::ArcSwap;
use hickory_proto::rr::rdata::PTR;
use hickory_proto::rr::{Name, RData, RecordType};
use hookway_base::files::{self, FileError, Listing};
use hookway_cluster::ClusterDomain;
use tracing::{info, warn};

use crate::forward::Upstream;
use crate::question::wire_name;
use crate::records::{ZoneLookup, address_of_reverse_name};

/// The operator's additions to the cluster's names.
#[derive(Default)]
pub struct LocalNames {
    hosts: Option<Arc<ArcSwap<Hosts>>>,
    rewrites: Vec<Rewrite>,
    /// The zones at or below the cluster domain that have an upstream.
    forwarded_zones: Vec<Name>,
    /// How the names in `rewrites` and `forwarded_zones` end, in wire format.
    suffixes: Vec<Vec<u8>>,
}

/// A rule that answers for one name with the records of another, written as `FROM=TO` or as `*.FROM=*.TO`.
#[derive(Clone, Debug)]
pub struct Rewrite {
    from: Name,
    to: Name,
    is_suffix: bool,
}

impl LocalNames {
    /// Checks that each upstream and each rewrite can have its effect in a cluster with this `domain`.
    pub fn new(domain: &ClusterDomain, upstreams: &[Upstream], rewrites: &[Rewrite]) -> Result<Self, String> {
        let zone = |text: String| parse_name(&text).unwrap_or_default();
        let services = [zone("svc".into()), zone(format!("svc.{domain}"))];
        let reserved = ["pod", "dns", "dns-version"].map(|label| zone(format!("{label}.{domain}")));
        let cluster = zone(domain.to_string());

        let mut forwarded_zones = Vec::new();
        for Upstream { zone, .. } in upstreams {
            if services.iter().chain(&reserved).any(|own| own.zone_of(zone)) {
                return Err(format!(
                    "--dns-upstream: {zone} holds the cluster's own names, which are never forwarded; remove it"
                ));
            }
            forwarded_zones.extend(cluster.zone_of(zone).then(|| zone.clone()));
        }
        for (index, Rewrite { from, to, is_suffix }) in rewrites.iter().enumerate() {
            if !services.iter().any(|zone| zone.zone_of(to)) {
                return Err(format!("--dns-rewrite: {to} is not a Service's name; write it as NAME.NAMESPACE.svc"));
            }
            if rewrites[..index].iter().any(|earlier| earlier.from == *from && earlier.is_suffix == *is_suffix) {
                return Err(format!("--dns-rewrite: {from} is rewritten twice; remove one"));
            }
        }
        let suffixes = rewrites.iter().map(|rewrite| &rewrite.from).chain(&forwarded_zones).map(wire_name).collect();
        Ok(Self { hosts: None, rewrites: rewrites.into(), forwarded_zones, suffixes })
    }

    /// Reads a file in the format of /etc/hosts, and follows its changes. If it cannot be read later, its entries stay.
    pub fn with_hosts_file(self, path: &Path) -> Result<Self, FileError> {
        let paths = vec![path.to_path_buf()];
        let listing = Listing::of(&paths)?;
        let hosts = Arc::new(ArcSwap::from_pointee(Hosts::read(path)?));
        let (updated, path) = (hosts.clone(), path.to_path_buf());
        files::follow(paths, listing, move |_| match Hosts::read(&path) {
            Ok(hosts) => updated.store(hosts.into()),
            Err(error) => warn!("{error}; keeping the hosts in use"),
        });
        Ok(Self { hosts: Some(hosts), ..self })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.hosts.is_none() && self.suffixes.is_empty()
    }

    /// Whether anything here may apply to a `name` in lower case and wire format. The fast paths leave such a name alone.
    pub(crate) fn may_apply_to(&self, name: &[u8]) -> bool {
        self.suffixes.iter().any(|suffix| name.ends_with(suffix))
            || self.hosts.as_ref().is_some_and(|hosts| hosts.load().addresses.contains_key(name))
    }

    /// Looks up a static host. It is `None` for a name that the file lacks, and for a type that such a file cannot have.
    pub(crate) fn look_up_host(&self, name: &Name, qtype: RecordType) -> Option<ZoneLookup> {
        let hosts = self.hosts.as_ref()?.load();
        let records: Vec<_> = match qtype {
            RecordType::A | RecordType::AAAA => {
                let all = hosts.addresses.get(&wire_name(name))?.iter().map(|ip| RData::from(*ip));
                all.filter(|data| data.record_type() == qtype).collect()
            }
            RecordType::PTR => vec![RData::PTR(PTR(hosts.names.get(&address_of_reverse_name(name)?)?.clone()))],
            _ => return None,
        };
        Some(if records.is_empty() {
            ZoneLookup::NoData { zone: name.clone() }
        } else {
            ZoneLookup::Found { records, additionals: Vec::new() }
        })
    }

    /// Returns the name whose records `name` gets. An exact rule comes first, and then the longest suffix.
    pub(crate) fn rewrite(&self, name: &Name) -> Option<Name> {
        let matching =
            self.rewrites.iter().filter(|rule| rule.from.zone_of(name) && rule.is_suffix != (rule.from == *name));
        let rule = matching.max_by_key(|rule| rule.from.iter().len())?;
        let prefix = name.iter().take(name.iter().len() - rule.from.iter().len());
        Name::from_labels(prefix.chain(rule.to.iter())).ok()
    }

    /// Whether an upstream is to be asked for `name`, if it is in the cluster domain and is not one of the cluster's own.
    pub(crate) fn is_forwarded(&self, name: &Name) -> bool {
        self.forwarded_zones.iter().any(|zone| zone.zone_of(name))
    }
}

impl FromStr for Rewrite {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected app.example.com=web.shop.svc, or *.example.com=*.shop.svc";
        let (from, to) = text.split_once('=').ok_or(EXPECTED)?;
        let (from, to, is_suffix) = match (from.trim().strip_prefix("*."), to.trim().strip_prefix("*.")) {
            (Some(from), Some(to)) => (from, to, true),
            _ => (from, to, false),
        };
        let parse = |name| parse_name(name).filter(|name| !name.is_root()).ok_or(EXPECTED);
        Ok(Self { from: parse(from)?, to: parse(to)?, is_suffix })
    }
}

/// Parses a name as an operator writes it, with or without its final dot. A wildcard is not a name.
pub(crate) fn parse_name(text: &str) -> Option<Name> {
    Name::from_ascii(format!("{}.", text.trim().trim_end_matches('.'))).ok().filter(|_| !text.contains('*'))
}

/// The entries of a hosts file.
#[derive(Default)]
struct Hosts {
    /// The addresses of each name, which is in lower case and wire format.
    addresses: HashMap<Vec<u8>, Vec<IpAddr>>,
    /// The first name of each address.
    names: HashMap<IpAddr, Name>,
}

impl Hosts {
    fn read(path: &Path) -> Result<Self, FileError> {
        let mut hosts = Self::default();
        let text = files::read_text(path)?;
        let mut invalid = (1..)
            .zip(text.lines().flat_map(|line| line.split('\r')))
            .filter(|(_, line)| hosts.add_line(line).is_none());
        if let Some((number, line)) = invalid.next() {
            let (path, others) = (path.display(), invalid.count());
            warn!("{path}: ignoring line {number}, {line:.100?}, and {others} more; write an address, then its names");
        }
        info!("read {} names from {}", hosts.addresses.len(), path.display());
        Ok(hosts)
    }

    /// Returns `None` if the line is invalid.
    fn add_line(&mut self, line: &str) -> Option<()> {
        let mut words = line.split('#').next()?.split_whitespace();
        let Some(address) = words.next() else { return Some(()) };
        // A record cannot have the interface of a link-local address.
        let ip: IpAddr = address.split('%').next()?.parse().ok()?;
        let names: Vec<_> = words.map(parse_name).collect::<Option<_>>()?;
        self.names.entry(ip).or_insert(names.first()?.clone());
        for name in &names {
            let addresses = self.addresses.entry(wire_name(name)).or_default();
            if !addresses.contains(&ip) {
                addresses.push(ip);
            }
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(upstream: &str, rewrites: &[&str]) -> Result<LocalNames, String> {
        let rewrites: Vec<_> = rewrites.iter().map(|text| text.parse().unwrap()).collect();
        LocalNames::new(&ClusterDomain::default(), &[upstream.parse().unwrap()], &rewrites)
    }

    #[test]
    fn an_exact_rewrite_comes_before_the_longest_suffix() {
        let names = names("192.0.2.1", &["*.corp=*.a.svc", "*.eu.corp=*.b.svc", "WWW.eu.corp.=web.c.svc"]).unwrap();
        let rewritten =
            |name| names.rewrite(&parse_name(name).unwrap()).map(|name| name.to_ascii()).unwrap_or_default();
        let found = ["x.corp", "x.y.eu.corp", "www.EU.corp", "eu.corp", "corp", "xcorp"].map(rewritten);
        assert_eq!(found, ["x.a.svc.", "x.y.b.svc.", "web.c.svc.", "eu.a.svc.", "", ""]);
    }

    #[test]
    fn a_setting_that_could_have_no_effect_is_an_error() {
        for (upstream, rewrites, expected) in [
            ("demo.svc.cluster.local=192.0.2.1", &[][..], "never forwarded"),
            ("svc=192.0.2.1", &[], "never forwarded"),
            ("pod.cluster.local=192.0.2.1", &[], "never forwarded"),
            ("192.0.2.1", &["a.corp=b.corp"], "not a Service's name"),
            ("192.0.2.1", &["a.corp=a.b.svc", "A.corp=b.b.svc"], "rewritten twice"),
        ] {
            assert!(names(upstream, rewrites).err().unwrap().contains(expected), "{upstream} {rewrites:?}");
        }
        for text in ["*.corp=web.a.svc", "a.corp", "=web.a.svc"] {
            text.parse::<Rewrite>().unwrap_err();
        }
    }

    #[test]
    fn a_hosts_file_may_be_saved_as_people_save_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text =
            "\u{feff}192.0.2.1\tGit.corp. git # main\r\n\r\nwrong 192.0.2.9 # old\r  fe80::1%eth0 git\r\n192.0.2.1 git";
        std::fs::write(&file, text).unwrap();
        let hosts = Hosts::read(file.path()).unwrap();
        let addresses = |name| format!("{:?}", hosts.addresses[&wire_name(&parse_name(name).unwrap())]);
        assert_eq!([addresses("git.corp"), addresses("git")], ["[192.0.2.1]", "[192.0.2.1, fe80::1]"]);
        assert_eq!(hosts.names[&IpAddr::from([192, 0, 2, 1])].to_ascii(), "Git.corp.");
    }
}
