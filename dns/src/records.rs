//! The records of the cluster's names, according to version 1.1.0 of the Kubernetes DNS schema.

use std::net::IpAddr;

use hickory_proto::rr::rdata::{CNAME, NS, PTR, SOA, SRV, TXT};
use hickory_proto::rr::{Name, RData, Record, RecordType};
use hookway_cluster::{
    ClusterDomain, Endpoint, Key, Kind, Port, Protocol, Readiness, Service, ServiceType, Slice, Snapshot,
};

use crate::network::is_private;

/// The settings of the zones for which the server is authoritative.
#[derive(Clone, Default)]
pub struct ZoneOptions {
    pub domain: ClusterDomain,
    /// This server's addresses. They are the A and AAAA records of `ns.dns.<domain>`, which the NS records name.
    pub own_addresses: Vec<IpAddr>,
    /// Whether to answer `1-2-3-4.<namespace>.pod.<domain>` with the address that it spells, even if no pod has it.
    pub pod_records: bool,
}

/// The zones for which the server is authoritative: the cluster domain, bare `svc.`, and the reverse names of the
/// cluster's addresses.
pub(crate) struct Zones {
    options: ZoneOptions,
    /// The cluster domain, such as `cluster.local.`.
    domain: Name,
    /// `svc.<domain>.`
    svc: Name,
    /// `svc.`, in which the API server names webhooks.
    bare_svc: Name,
}

/// The result of looking up one name and record type. A negative result names the zone whose SOA goes with it.
pub(crate) enum ZoneLookup {
    /// The name has at least one record of the requested type, or a CNAME.
    Found { records: Vec<RData>, additionals: Vec<Record> },
    /// The name exists, but has no record of the requested type.
    NoData { zone: Name },
    /// The name does not exist.
    NxDomain { zone: Name },
    /// The cluster's Services have not been read yet. A negative answer now would be cached as the truth.
    NotSynced,
    /// The name is outside the cluster's zones.
    NotAuthoritative,
}

/// The TTL of every record and negative answer, in seconds. It is short, so that caches soon see a new Service.
pub(crate) const TTL: u32 = 5;
/// The SERIAL, REFRESH, RETRY and EXPIRE fields of the SOA record.
pub(crate) const SOA_NUMBERS: [i32; 4] = [1, 7200, 1800, 86400];

impl Zones {
    pub(crate) fn new(options: ZoneOptions) -> Self {
        let domain = subdomain(&[options.domain.as_str()], &Name::root());
        let svc = subdomain(&["svc"], &domain);
        let bare_svc = subdomain(&["svc"], &Name::root());
        Self { options, domain, svc, bare_svc }
    }

    /// Looks up the records of type `qtype` that `name` has. CNAMEs are returned, not followed.
    pub(crate) fn lookup(&self, snapshot: &Snapshot, name: &Name, qtype: RecordType) -> ZoneLookup {
        let Some(zone) = [&self.domain, &self.bare_svc].into_iter().find(|zone| zone.zone_of(name)) else {
            return self.reverse_lookup(snapshot, name, qtype);
        };
        if !snapshot.has_synced(&Kind::SERVICES) {
            return ZoneLookup::NotSynced;
        }
        // The labels from the zone downwards. One that holds a dot or a slash matches no object's name.
        let labels = name.iter().rev().skip(zone.iter().len());
        let labels: Vec<_> = labels.map(|label| String::from_utf8_lossy(label).to_ascii_lowercase()).collect();
        let labels: Vec<_> = labels.iter().map(String::as_str).collect();
        let node = match labels.as_slice() {
            [] => Some(self.apex(zone)),
            below if *zone == self.bare_svc => service_node(snapshot, below, &self.bare_svc, qtype),
            ["svc", below @ ..] => service_node(snapshot, below, &self.svc, qtype),
            ["dns-version"] => Some(ZoneNode::with_records(TXT::try_new(std::iter::once(*b"1.1.0")).map(RData::TXT))),
            ["dns"] => Some(ZoneNode::default()),
            ["dns", "ns"] => Some(ZoneNode::with_addresses(self.options.own_addresses.iter().copied())),
            ["pod", below @ ..] if self.options.pod_records => pod_node(below),
            _ => None,
        };
        match node {
            Some(node) => node.select(qtype, zone),
            None => ZoneLookup::NxDomain { zone: zone.clone() },
        }
    }

    /// Whether `name` is in the cluster domain, but in none of the parts that the cluster uses.
    pub(crate) fn is_unused(&self, name: &Name) -> bool {
        let top = name.iter().rev().nth(self.domain.iter().len()).filter(|_| self.domain.zone_of(name));
        top.is_some_and(|top| {
            ["svc", "pod", "dns", "dns-version"].iter().all(|own| !top.eq_ignore_ascii_case(own.as_bytes()))
        })
    }

    /// Returns the SOA record of `zone`. It goes with each negative answer, and tells caches how long to keep that.
    pub(crate) fn soa(&self, zone: &Name) -> Record {
        let [serial, refresh, retry, expire] = SOA_NUMBERS;
        let mailbox = subdomain(&["hostmaster"], &self.domain);
        let soa = SOA::new(self.server_name(), mailbox, serial.cast_unsigned(), refresh, retry, expire, TTL);
        Record::from_rdata(zone.clone(), TTL, RData::SOA(soa))
    }

    fn server_name(&self) -> Name {
        subdomain(&["ns", "dns"], &self.domain)
    }

    /// Returns the node at the top of `zone`, which has the SOA and NS records.
    fn apex(&self, zone: &Name) -> ZoneNode {
        let glue = |ip: &IpAddr| Record::from_rdata(self.server_name(), TTL, (*ip).into());
        ZoneNode {
            records: vec![self.soa(zone).data, RData::NS(NS(self.server_name()))],
            additionals: self.options.own_addresses.iter().map(glue).collect(),
        }
    }

    /// Looks up a name under `in-addr.arpa` or `ip6.arpa`. The server is authoritative only for the addresses of
    /// Services and of ready endpoints, because the rest of their ranges may belong to the site's own DNS.
    fn reverse_lookup(&self, snapshot: &Snapshot, name: &Name, qtype: RecordType) -> ZoneLookup {
        let Some(ip) = address_of_reverse_name(name) else { return ZoneLookup::NotAuthoritative };
        if !snapshot.has_synced(&Kind::SERVICES) {
            return if is_private(ip) { ZoneLookup::NotSynced } else { ZoneLookup::NotAuthoritative };
        }
        let mut names = Vec::new();
        let mut host_names = Vec::new();
        if let Some(service) = snapshot.service_at(ip) {
            names.push(service_name(&service.key, &self.svc));
        }
        for slice in snapshot.slices_listing(ip).iter() {
            if snapshot.service(slice.service.as_str()).is_none() {
                continue;
            }
            let service = service_name(&slice.service, &self.svc);
            for endpoint in ready_endpoints(slice).filter(|endpoint| endpoint.ip == ip) {
                let list = if endpoint.hostname.is_some() { &mut host_names } else { &mut names };
                list.push(subdomain(&[&endpoint_label(endpoint)], &service));
            }
        }
        // A client takes any one of the names, and a StatefulSet's members check that it is their own host name.
        if !host_names.is_empty() {
            names = host_names;
        }
        if names.is_empty() {
            return ZoneLookup::NotAuthoritative;
        }
        let records = sorted_unique(names).into_iter().map(|name| RData::PTR(PTR(name)));
        ZoneNode::with_records(records).select(qtype, &name.trim_to(2))
    }
}

/// The records of one name that exists. With none, it is an empty non-terminal: a name that only has names below it.
#[derive(Default)]
struct ZoneNode {
    records: Vec<RData>,
    /// The addresses of the names that its SRV or NS records point to.
    additionals: Vec<Record>,
}

impl ZoneNode {
    fn with_records(records: impl IntoIterator<Item = RData>) -> Self {
        Self { records: records.into_iter().collect(), additionals: Vec::new() }
    }

    fn with_addresses(ips: impl IntoIterator<Item = IpAddr>) -> Self {
        Self::with_records(ips.into_iter().map(RData::from))
    }

    /// Keeps the records that answer a query of type `qtype`.
    fn select(mut self, qtype: RecordType, zone: &Name) -> ZoneLookup {
        if qtype != RecordType::ANY {
            self.records.retain(|data| [qtype, RecordType::CNAME].contains(&data.record_type()));
        }
        if self.records.is_empty() {
            return ZoneLookup::NoData { zone: zone.clone() };
        }
        if !matches!(qtype, RecordType::SRV | RecordType::NS) {
            self.additionals.clear();
        }
        ZoneLookup::Found { records: self.records, additionals: self.additionals }
    }
}

/// Returns the node of the name that has `labels` below `svc`, from the top down, or `None` if it does not exist.
///
/// A name with names below it must exist, because NXDOMAIN would deny those too (RFC 8020).
fn service_node(snapshot: &Snapshot, labels: &[&str], svc: &Name, qtype: RecordType) -> Option<ZoneNode> {
    let (key, below) = match labels {
        [] => return Some(ZoneNode::default()),
        [namespace] => return snapshot.has_services_in(namespace).then(ZoneNode::default),
        [namespace, name, below @ ..] => (format!("{namespace}/{name}"), below),
    };
    let service = snapshot.service(&key)?;
    let endpoints = || snapshot.slices_of(&key).iter().flat_map(|slice| ready_endpoints(slice));
    let srv_node_of = |is_selected: &dyn Fn(&Port) -> bool| srv_node(snapshot, service, svc, is_selected);
    let is_named_port_of = |port: &Port, label: &str| !port.name.is_empty() && label == protocol_label(port.protocol);
    match (&service.service_type, below) {
        (ServiceType::ExternalName(host), []) => {
            let canonical_name = subdomain(&[host], &Name::root());
            Some(ZoneNode::with_records([RData::CNAME(CNAME(canonical_name))]))
        }
        (ServiceType::ExternalName(_), _) => None,
        // `<service>`
        (service_type, []) => {
            let addresses = match service_type {
                ServiceType::Headless => endpoints_node(endpoints())?,
                _ => ZoneNode::with_addresses(service.cluster_ips().iter().copied()),
            };
            Some(if qtype == RecordType::SRV { srv_node_of(&|_| true).unwrap_or_default() } else { addresses })
        }
        // `_tcp.<service>`, which exists if an SRV name below it does.
        (_, [protocol]) if protocol.starts_with('_') => {
            srv_node_of(&|port| is_named_port_of(port, protocol)).map(|_| ZoneNode::default())
        }
        // `_<port>._tcp.<service>`
        (_, [protocol, name]) => {
            srv_node_of(&|port| is_named_port_of(port, protocol) && name.strip_prefix('_') == Some(&port.name))
        }
        // `<hostname>.<service>`
        (_, [hostname]) => endpoints_node(endpoints().filter(|endpoint| endpoint_label(endpoint) == *hostname)),
        _ => None,
    }
}

/// Returns a node with the addresses of `endpoints`, or `None` if there are none.
fn endpoints_node<'a>(endpoints: impl Iterator<Item = &'a Endpoint>) -> Option<ZoneNode> {
    let ips: Vec<_> = endpoints.map(|endpoint| endpoint.ip).collect();
    if ips.is_empty() { None } else { Some(ZoneNode::with_addresses(sorted_unique(ips))) }
}

/// Returns a node with the SRV records of the selected ports, or `None` if there are none. A headless Service has a
/// record for each ready endpoint, with the port that the endpoint listens on.
fn srv_node(
    snapshot: &Snapshot,
    service: &Service,
    svc: &Name,
    is_selected: &dyn Fn(&Port) -> bool,
) -> Option<ZoneNode> {
    let name = service_name(&service.key, svc);
    let mut targets = Vec::new();
    let mut addresses = Vec::new();
    if service.service_type == ServiceType::Headless {
        let slices = snapshot.slices_of(service.key.as_str());
        for slice in slices.iter().filter(|slice| slice.ports.iter().any(is_selected)) {
            for endpoint in ready_endpoints(slice).take(MAX_SRV_TARGETS.saturating_sub(addresses.len())) {
                let host = subdomain(&[&endpoint_label(endpoint)], &name);
                let ports = slice.ports.iter().filter(|port| is_selected(port));
                targets.extend(ports.map(|port| (host.clone(), port.number)));
                addresses.push((host, endpoint.ip));
            }
        }
    } else {
        let ports = service.ports.iter().filter(|port| is_selected(port));
        targets.extend(ports.map(|port| (name.clone(), port.number)));
        addresses.extend(service.cluster_ips().iter().map(|ip| (name.clone(), *ip)));
    }
    if targets.is_empty() {
        return None;
    }
    let records = sorted_unique(targets).into_iter().map(|(host, port)| RData::SRV(SRV::new(0, 100, port, host)));
    let additionals = sorted_unique(addresses).into_iter().map(|(host, ip)| Record::from_rdata(host, TTL, ip.into()));
    Some(ZoneNode { records: records.collect(), additionals: additionals.collect() })
}

/// Returns the node of the name that has `labels` below `pod.<domain>`, or `None` if it does not exist.
fn pod_node(labels: &[&str]) -> Option<ZoneNode> {
    match labels {
        [] | [_] => Some(ZoneNode::default()),
        [_namespace, dashed_ip] => {
            let ip = [".", ":"].iter().find_map(|separator| dashed_ip.replace('-', separator).parse().ok())?;
            Some(ZoneNode::with_addresses([ip]))
        }
        _ => None,
    }
}

/// Returns the address that a reverse name spells. A name with too few labels is a network, and gives `None`.
pub(crate) fn address_of_reverse_name(name: &Name) -> Option<IpAddr> {
    if !name.iter().next_back()?.eq_ignore_ascii_case(b"arpa") {
        return None;
    }
    let network = name.parse_arpa_name().ok()?;
    (network.prefix_len() == network.max_prefix_len()).then_some(network.addr())
}

fn ready_endpoints(slice: &Slice) -> impl Iterator<Item = &Endpoint> {
    slice.endpoints.iter().filter(|endpoint| endpoint.readiness == Readiness::Ready)
}

/// Returns the label of an endpoint below its Service: its hostname, or else its address with dashes.
fn endpoint_label(endpoint: &Endpoint) -> String {
    let label: String = match endpoint.hostname.as_deref() {
        Some(hostname) => hostname.into(),
        None => endpoint.ip.to_string().replace(['.', ':'], "-"),
    };
    // An IPv6 address can end in `::`, but a label may not end in a dash.
    if label.ends_with('-') { label + "0" } else { label }
}

fn protocol_label(protocol: Protocol) -> &'static str {
    match protocol {
        Protocol::Tcp => "_tcp",
        Protocol::Udp => "_udp",
        Protocol::Sctp => "_sctp",
    }
}

fn service_name(service: &Key, svc: &Name) -> Name {
    subdomain(&[service.name(), service.namespace()], svc)
}

/// Prepends `parts`, which may hold dots, to `parent`. If the name would be too long, this returns the root, which in
/// an SRV record means that there is no target.
fn subdomain(parts: &[&str], parent: &Name) -> Name {
    let labels = parts.iter().flat_map(|part| part.split('.')).map(str::as_bytes);
    Name::from_labels(labels.chain(parent.iter())).unwrap_or_else(|_| Name::root())
}

fn sorted_unique<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort_unstable();
    items.dedup();
    items
}

/// The most endpoints that get SRV records. It bounds the work for a query, and is more than fit in any message.
const MAX_SRV_TARGETS: usize = 2000;
