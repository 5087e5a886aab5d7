//! Which records a name has, by version 1.1.0 of the Kubernetes DNS schema.

use std::net::IpAddr;

use hickory_proto::rr::rdata::{CNAME, NS, PTR, SOA, SRV, TXT};
use hickory_proto::rr::{Name, RData, Record, RecordType};
use hookway_cluster::{
    ClusterDomain, Endpoint, Key, Kind, Port, Protocol, Readiness, Service, ServiceType, Slice, Snapshot,
};

use crate::network::is_private;

#[derive(Clone, Default)]
pub struct ZoneOptions {
    pub domain: ClusterDomain,
    /// What the zone's NS record leads to.
    pub own_addresses: Vec<IpAddr>,
    /// Answer `1-2-3-4.namespace.pod` with the address that it spells, whether or not a pod has it.
    pub pod_records: bool,
}

/// The cluster domain, bare `svc`, and the reverse names of the cluster's addresses.
pub(crate) struct Zones {
    options: ZoneOptions,
    domain: Name,
    services: Name,
    bare: Name,
}

pub(crate) enum ZoneLookup {
    /// The name exists. `records` are of the wanted type, or are its CNAME. `zone` is for a negative answer.
    Found {
        records: Vec<RData>,
        additionals: Vec<Record>,
        zone: Name,
    },
    NxDomain {
        zone: Name,
    },
    /// The cluster has not been read yet. A denial now would be cached as the truth.
    NotSynced,
    /// Not the cluster's to answer.
    NotAuthoritative,
}

/// Short, because a new Service must not stay missing for long in a cache.
pub(crate) const TTL: u32 = 5;
/// The serial, and the times to refresh, retry and expire.
pub(crate) const SOA_NUMBERS: [i32; 4] = [1, 7200, 1800, 86400];

/// What one name holds. `None` stands for a name that does not exist.
#[derive(Default)]
struct Node {
    records: Vec<RData>,
    /// The addresses of its records' targets.
    additionals: Vec<Record>,
}

impl Zones {
    pub(crate) fn new(options: ZoneOptions) -> Self {
        let (domain, bare) = (under(&[options.domain.as_str()], &Name::root()), under(&["svc"], &Name::root()));
        Self { services: under(&["svc"], &domain), options, domain, bare }
    }

    pub(crate) fn lookup(&self, snapshot: &Snapshot, name: &Name, qtype: RecordType) -> ZoneLookup {
        let Some(zone) = [&self.domain, &self.bare].into_iter().find(|zone| zone.zone_of(name)) else {
            return self.reverse(snapshot, name, qtype);
        };
        if !snapshot.knows(&Kind::SERVICES) {
            return ZoneLookup::NotSynced;
        }
        // From the zone downwards. A label that holds a dot or a slash matches no object's name.
        let labels = name.iter().rev().skip(zone.iter().len());
        let labels: Vec<_> = labels.map(|label| String::from_utf8_lossy(label).to_ascii_lowercase()).collect();
        let labels: Vec<_> = labels.iter().map(String::as_str).collect();
        let node = match (*zone == self.bare, labels.as_slice()) {
            (_, []) => Some(self.apex(zone)),
            (true, below) => in_svc(snapshot, below, &self.bare, qtype),
            (false, ["svc", below @ ..]) => in_svc(snapshot, below, &self.services, qtype),
            (false, ["dns-version"]) => Some(Node::of(TXT::try_new(std::iter::once(*b"1.1.0")).map(RData::TXT))),
            (false, ["dns"]) => Some(Node::default()),
            (false, ["dns", "ns"]) => Some(Node::at(self.options.own_addresses.iter().copied())),
            (false, ["pod", below @ ..]) if self.options.pod_records => match below {
                [] | [_] => Some(Node::default()),
                [_, dashed] => {
                    [".", ":"].iter().find_map(|mark| dashed.replace('-', mark).parse().ok()).map(|ip| Node::at([ip]))
                }
                _ => None,
            },
            _ => None,
        };
        node.map_or_else(|| ZoneLookup::NxDomain { zone: zone.clone() }, |node| node.select(qtype, zone.clone()))
    }

    /// Goes with each negative answer, and tells caches how long to keep it.
    pub(crate) fn soa(&self, zone: &Name) -> Record {
        let ([serial, refresh, retry, expire], mailbox) = (SOA_NUMBERS, under(&["hostmaster"], &self.domain));
        let soa = SOA::new(self.server_name(), mailbox, serial.cast_unsigned(), refresh, retry, expire, TTL);
        Record::from_rdata(zone.clone(), TTL, RData::SOA(soa))
    }

    fn server_name(&self) -> Name {
        under(&["ns", "dns"], &self.domain)
    }

    fn apex(&self, zone: &Name) -> Node {
        let additionals =
            self.options.own_addresses.iter().map(|ip| Record::from_rdata(self.server_name(), TTL, (*ip).into()));
        Node {
            records: vec![self.soa(zone).data, RData::NS(NS(self.server_name()))],
            additionals: additionals.collect(),
        }
    }

    /// Only an address that the cluster has is ours. The rest of its range may be the site's.
    fn reverse(&self, snapshot: &Snapshot, name: &Name, qtype: RecordType) -> ZoneLookup {
        let is_arpa = name.iter().next_back().is_some_and(|top| top.eq_ignore_ascii_case(b"arpa"));
        let network = is_arpa.then(|| name.parse_arpa_name().ok()).flatten();
        let Some(ip) =
            network.filter(|network| network.prefix_len() == network.max_prefix_len()).map(|network| network.addr())
        else {
            return ZoneLookup::NotAuthoritative;
        };
        if !snapshot.knows(&Kind::SERVICES) {
            return if is_private(ip) { ZoneLookup::NotSynced } else { ZoneLookup::NotAuthoritative };
        }
        let mut targets = Vec::from_iter(snapshot.service_at(ip).map(|service| name_of(&service.key, &self.services)));
        for slice in
            snapshot.slices_listing(ip).iter().filter(|slice| snapshot.service(slice.service.as_str()).is_some())
        {
            let service = name_of(&slice.service, &self.services);
            targets.extend(
                ready(slice)
                    .filter(|endpoint| endpoint.ip == ip)
                    .map(|endpoint| under(&[&label_of(endpoint)], &service)),
            );
        }
        if targets.is_empty() {
            return ZoneLookup::NotAuthoritative;
        }
        Node::of(sorted(targets).into_iter().map(|target| RData::PTR(PTR(target)))).select(qtype, name.trim_to(2))
    }
}

impl Node {
    fn of(records: impl IntoIterator<Item = RData>) -> Self {
        Self { records: records.into_iter().collect(), additionals: Vec::new() }
    }

    fn at(ips: impl IntoIterator<Item = IpAddr>) -> Self {
        Self::of(ips.into_iter().map(RData::from))
    }

    fn select(mut self, qtype: RecordType, zone: Name) -> ZoneLookup {
        self.records
            .retain(|data| qtype == RecordType::ANY || [qtype, RecordType::CNAME].contains(&data.record_type()));
        if self.records.is_empty() || !matches!(qtype, RecordType::SRV | RecordType::NS) {
            self.additionals.clear();
        }
        ZoneLookup::Found { records: self.records, additionals: self.additionals, zone }
    }
}

/// `labels` are those below `svc`, from the top. Every name that has one below it exists, since denying it denies those.
fn in_svc(snapshot: &Snapshot, labels: &[&str], svc: &Name, qtype: RecordType) -> Option<Node> {
    let (key, below) = match labels {
        [] => return Some(Node::default()),
        [namespace] => return snapshot.has_services_in(namespace).then(Node::default),
        [namespace, name, below @ ..] => (format!("{namespace}/{name}"), below),
    };
    let service = snapshot.service(&key)?;
    let endpoints = || snapshot.slices_of(&key).iter().flat_map(|slice| ready(slice));
    let addresses = |ips: Vec<IpAddr>| (!ips.is_empty()).then(|| Node::at(sorted(ips)));
    let srv = |chosen: &dyn Fn(&Port) -> bool| srv_records(snapshot, service, svc, chosen);
    let is_over = |port: &Port, protocol: &str| !port.name.is_empty() && protocol == label_of_protocol(port.protocol);
    match (&service.service_type, below) {
        (ServiceType::ExternalName(host), []) => Some(Node::of([RData::CNAME(CNAME(under(&[host], &Name::root())))])),
        (ServiceType::ExternalName(_), _) => None,
        (service_type, []) => {
            let own = match service_type {
                ServiceType::Headless => addresses(endpoints().map(|endpoint| endpoint.ip).collect())?,
                _ => Node::at(service.cluster_ips().iter().copied()),
            };
            Some(if qtype == RecordType::SRV { srv(&|_| true).unwrap_or_default() } else { own })
        }
        (_, [protocol]) if protocol.starts_with('_') => srv(&|port| is_over(port, protocol)).map(|_| Node::default()),
        (_, [protocol, name]) => srv(&|port| is_over(port, protocol) && name.strip_prefix('_') == Some(&port.name)),
        (_, [host]) => {
            addresses(endpoints().filter(|endpoint| label_of(endpoint) == *host).map(|endpoint| endpoint.ip).collect())
        }
        _ => None,
    }
}

/// A headless Service has one for each ready endpoint, on the port that the endpoint listens on.
fn srv_records(snapshot: &Snapshot, service: &Service, svc: &Name, chosen: &dyn Fn(&Port) -> bool) -> Option<Node> {
    let (name, mut targets, mut addresses) = (name_of(&service.key, svc), Vec::new(), Vec::new());
    if service.service_type == ServiceType::Headless {
        for slice in snapshot.slices_of(service.key.as_str()).iter().filter(|slice| slice.ports.iter().any(chosen)) {
            for endpoint in ready(slice).take(MAX_TARGETS.saturating_sub(addresses.len())) {
                let host = under(&[&label_of(endpoint)], &name);
                targets.extend(slice.ports.iter().filter(|port| chosen(port)).map(|port| (host.clone(), port.number)));
                addresses.push((host, endpoint.ip));
            }
        }
    } else {
        targets.extend(service.ports.iter().filter(|port| chosen(port)).map(|port| (name.clone(), port.number)));
        addresses.extend(service.cluster_ips().iter().map(|ip| (name.clone(), *ip)));
    }
    (!targets.is_empty()).then(|| Node {
        records: sorted(targets).into_iter().map(|(target, port)| RData::SRV(SRV::new(0, 100, port, target))).collect(),
        additionals: sorted(addresses).into_iter().map(|(host, ip)| Record::from_rdata(host, TTL, ip.into())).collect(),
    })
}

fn ready(slice: &Slice) -> impl Iterator<Item = &Endpoint> {
    slice.endpoints.iter().filter(|endpoint| endpoint.readiness == Readiness::Ready)
}

/// Its hostname, else its address with dashes. A label may not end in one.
fn label_of(endpoint: &Endpoint) -> String {
    let dashed = || endpoint.ip.to_string().replace(['.', ':'], "-");
    let label = endpoint.hostname.as_deref().map_or_else(dashed, Into::into);
    if label.ends_with('-') { label + "0" } else { label }
}

fn label_of_protocol(protocol: Protocol) -> &'static str {
    match protocol {
        Protocol::Tcp => "_tcp",
        Protocol::Udp => "_udp",
        Protocol::Sctp => "_sctp",
    }
}

fn name_of(service: &Key, svc: &Name) -> Name {
    under(&[service.name(), service.namespace()], svc)
}

/// A name that would be too long comes out as the root, which in an SRV record means that there is no target.
fn under(parts: &[&str], parent: &Name) -> Name {
    let labels = parts.iter().flat_map(|part| part.split('.')).map(str::as_bytes);
    Name::from_labels(labels.chain(parent.iter())).unwrap_or_else(|_| Name::root())
}

fn sorted<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort_unstable();
    items.dedup();
    items
}

/// More than fit in the largest message.
const MAX_TARGETS: usize = 2000;
