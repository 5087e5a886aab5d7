//! Which records a name has.

use std::net::IpAddr;

use hickory_proto::rr::rdata::{CNAME, SOA};
use hickory_proto::rr::{Name, RData, Record, RecordType};
use hookway_cluster::{ClusterDomain, Kind, ServiceType, Snapshot};

/// The two zones that hold the same names: `svc.<cluster domain>` and bare `svc`.
pub(crate) struct Zones([Zone; 2]);

pub(crate) struct Zone {
    /// Goes with each negative answer, and tells caches how long to keep it.
    pub(crate) soa: Record,
}

pub(crate) enum Lookup {
    /// Empty if the name exists but has nothing of the type.
    Found(Vec<RData>),
    NoSuchName,
    /// The cluster has not been read yet. A denial now would be cached as the truth.
    Unknown,
}

/// Short, because a new Service must not stay missing for long in a cache.
pub(crate) const TTL: u32 = 5;

impl Zones {
    pub(crate) fn new(domain: &ClusterDomain) -> Self {
        Self([format!("svc.{domain}."), "svc.".into()].map(|apex| {
            let name = |prefix: &str| Name::from_ascii(format!("{prefix}{apex}")).unwrap_or_default();
            let soa = SOA::new(name("ns.dns."), name("hostmaster."), 1, 7200, 1800, 86400, TTL);
            Zone { soa: Record::from_rdata(name(""), TTL, RData::SOA(soa)) }
        }))
    }

    pub(crate) fn holding(&self, name: &Name) -> Option<&Zone> {
        self.0.iter().find(|zone| zone.soa.name.zone_of(name))
    }
}

impl Zone {
    pub(crate) fn lookup(&self, snapshot: &Snapshot, name: &Name, wanted: RecordType) -> Lookup {
        if !snapshot.knows(&Kind::SERVICES) {
            return Lookup::Unknown;
        }
        let text = |label: &[u8]| String::from_utf8_lossy(label).to_ascii_lowercase();
        let mut labels = name.iter().rev().skip(self.soa.name.iter().len());
        match (labels.next(), labels.next(), labels.next()) {
            (None, ..) if wanted == RecordType::SOA => Lookup::Found(vec![self.soa.data.clone()]),
            (None, ..) => Lookup::Found(Vec::new()),
            // Denying a namespace would deny every Service in it.
            (Some(namespace), None, _) if snapshot.has_services_in(&text(namespace)) => Lookup::Found(Vec::new()),
            (Some(namespace), Some(name), None) => {
                service(snapshot, &format!("{}/{}", text(namespace), text(name)), wanted)
            }
            _ => Lookup::NoSuchName,
        }
    }
}

fn service(snapshot: &Snapshot, key: &str, wanted: RecordType) -> Lookup {
    let Some(service) = snapshot.service(key) else { return Lookup::NoSuchName };
    match &service.service_type {
        ServiceType::ClusterIp(ips) => addresses(ips, wanted),
        ServiceType::Headless => match snapshot.ready_ips(&service.key).as_slice() {
            [] => Lookup::NoSuchName,
            ips => addresses(ips, wanted),
        },
        ServiceType::ExternalName(host) => {
            let target = Name::from_ascii(format!("{host}.")).ok();
            Lookup::Found(target.map(|target| RData::CNAME(CNAME(target))).into_iter().collect())
        }
    }
}

fn addresses(ips: &[IpAddr], wanted: RecordType) -> Lookup {
    let records = ips.iter().map(|ip| RData::from(*ip));
    Lookup::Found(records.filter(|data| wanted == RecordType::ANY || data.record_type() == wanted).collect())
}
