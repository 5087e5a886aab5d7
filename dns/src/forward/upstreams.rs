//! Which upstreams there are, which to try first, and which only lead back here.

use std::collections::HashMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hickory_proto::rr::{Name, RecordType};
use hookway_base::files::{self, Listing};
use hookway_base::{host, lock};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};
use tracing::{info, warn};

use super::{Question, exchange};

/// `[ZONE=]IP[:PORT]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Upstream {
    zone: Name,
    address: SocketAddr,
}

pub struct Upstreams {
    pub given: Vec<Upstream>,
    /// Supplies the upstreams for the root, if none is given.
    pub resolv_conf: Option<PathBuf>,
}

#[derive(Default)]
pub(super) struct UpstreamTable(Vec<Arc<UpstreamServer>>);

pub(super) struct UpstreamServer {
    pub(super) address: SocketAddr,
    zone: Name,
    quota: ZoneLimiter,
    /// A name that nobody else would ask for. If it reaches us, this upstream forwards to us.
    probe: Name,
    state: Mutex<UpstreamHealth>,
}

/// Shared by a zone's upstreams, so that a zone whose upstreams are silent starves no other.
#[derive(Clone)]
pub(super) struct ZoneLimiter {
    pub(super) questions: Arc<Semaphore>,
    pub(super) waiters: Arc<Semaphore>,
}

#[derive(Default)]
struct UpstreamHealth {
    failed: Option<Instant>,
    probed: Option<Instant>,
    looped: Option<Instant>,
}

impl FromStr for Upstream {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected an address, such as 10.0.0.2, [fd00::2]:5353 or corp.example=10.0.0.2, or off";
        let (zone, server) = text.trim().split_once('=').unwrap_or(("", text.trim()));
        let zone = Name::from_ascii(format!("{}.", zone.trim_end_matches('.'))).map_err(|_| EXPECTED)?;
        let address =
            server.parse().or_else(|_| server.parse::<IpAddr>().map(|ip| (ip, 53).into())).map_err(|_| EXPECTED)?;
        Ok(Self { zone, address })
    }
}

impl Upstreams {
    /// Calls `changed` with the list now, and whenever resolv.conf changes it.
    pub(super) fn follow(self, changed: impl Fn(Vec<Upstream>) + Send + 'static) {
        let Some(path) = self.resolv_conf.filter(|_| !self.given.iter().any(|upstream| upstream.zone.is_root())) else {
            return changed(self.given);
        };
        let (roots, given) = (vec![path.clone()], self.given);
        let listing = Listing::of(&roots).unwrap_or_default();
        changed([given.clone(), nameservers(&path).unwrap_or_default()].concat());
        files::follow(roots, listing, move |_| {
            if let Some(found) = nameservers(&path) {
                changed([given.clone(), found].concat());
            }
        });
    }
}

impl UpstreamTable {
    pub(super) fn new(mut upstreams: Vec<Upstream>, own: &[SocketAddr]) -> Self {
        upstreams.retain(|Upstream { address, .. }| {
            let is_own = host::is_served_by(own, *address);
            if is_own {
                warn!("not forwarding to {address}, which is Hookway itself (see --dns-upstream)");
            }
            !is_own
        });
        let mut quotas = HashMap::<Name, ZoneLimiter>::new();
        let new_quota = || ZoneLimiter {
            questions: Semaphore::new(MAX_QUESTIONS).into(),
            waiters: Semaphore::new(MAX_WAITERS).into(),
        };
        let server = |Upstream { zone, address }| {
            let quota = quotas.entry(zone.clone()).or_insert_with(new_quota).clone();
            let probe = zone.prepend_label(format!("hookway-loop-{:016x}", fastrand::u64(..))).unwrap_or_default();
            Arc::new(UpstreamServer { address, zone, quota, probe, state: Mutex::default() })
        };
        let table = Self(upstreams.into_iter().map(server).collect());
        info!(
            "DNS upstreams: [{}]",
            Vec::from_iter(table.0.iter().map(|server| format!("{}={server}", server.zone))).join(", ")
        );
        table
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `None` if no zone holds `name`.
    pub(super) fn limiter_for(&self, name: &Name) -> Option<&ZoneLimiter> {
        self.closest(name).map(|server| &server.quota)
    }

    /// Those of the closest zone, in the order given but with recent failures last. A zone's names go nowhere else.
    pub(super) fn servers_for(&self, name: &Name) -> Vec<&UpstreamServer> {
        let closest = self.closest(name).map(|server| &server.zone);
        let usable = |server: &&UpstreamServer| Some(&server.zone) == closest && !is_recent(lock(&server.state).looped);
        let mut servers: Vec<_> = self.0.iter().map(Arc::as_ref).filter(usable).collect();
        servers.sort_by_cached_key(|server| is_recent(lock(&server.state).failed));
        servers
    }

    pub(super) fn has_loop(&self) -> bool {
        self.0.iter().any(|server| is_recent(lock(&server.state).looped))
    }

    /// Only a probe's return counts, so an upstream that is merely silent is never taken for a loop.
    pub(super) fn probe_for_loops(&self, runtime: &Handle) {
        for server in &self.0 {
            let mut state = lock(&server.state);
            if state.probed.is_some_and(|at| at.elapsed() < PENALTY_PERIOD / 2) {
                continue;
            }
            state.probed = Some(Instant::now());
            let question = Question {
                name: server.probe.clone(),
                record_type: RecordType::A,
                dnssec_ok: false,
                checking_disabled: false,
            };
            let address = server.address;
            runtime.spawn(async move { drop(timeout(exchange::TIMEOUT, exchange::ask(address, &question)).await) });
        }
    }

    /// Returns whether `name` is one of our own probes.
    pub(super) fn note_returned_probe(&self, name: &Name) -> bool {
        let Some(server) = self.0.iter().find(|server| server.probe == *name) else { return false };
        if lock(&server.state).looped.replace(Instant::now()).is_none_or(|at| at.elapsed() > PENALTY_PERIOD) {
            warn!("not forwarding to {server}, which forwards back to Hookway; give another --dns-upstream");
        }
        true
    }

    fn closest(&self, name: &Name) -> Option<&Arc<UpstreamServer>> {
        self.0.iter().filter(|server| server.zone.zone_of(name)).max_by_key(|server| server.zone.num_labels())
    }
}

impl UpstreamServer {
    pub(super) fn note_failure(&self) {
        lock(&self.state).failed = Some(Instant::now());
    }
}

impl fmt::Display for UpstreamServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}

fn is_recent(at: Option<Instant>) -> bool {
    at.is_some_and(|at| at.elapsed() < PENALTY_PERIOD)
}

/// `None` if the file cannot be read, which must not take away the upstreams in use.
fn nameservers(path: &Path) -> Option<Vec<Upstream>> {
    let text = std::fs::read(path).inspect_err(|error| warn!("cannot read {}: {error}", path.display())).ok()?;
    let server =
        |word: &str| word.parse().inspect_err(|_| warn!("{}: passing over the nameserver {word}", path.display())).ok();
    Some(host::nameserver_words(&String::from_utf8_lossy(&text)).filter_map(server).collect())
}

const MAX_QUESTIONS: usize = 1024;
const MAX_WAITERS: usize = 4096;
/// How long an upstream's failure, or its loop, counts against it.
const PENALTY_PERIOD: Duration = Duration::from_secs(30);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_closest_zone_is_asked_with_failures_last_and_loops_not_at_all() {
        let given =
            ["192.0.2.1", "192.0.2.2:5353", "Corp.Test.=192.0.2.3", "127.0.0.153"].map(|text| text.parse().unwrap());
        let table = UpstreamTable::new(given.into(), &["127.0.0.153:53".parse().unwrap()]);
        let order = |name: &str| {
            Vec::from_iter(table.servers_for(&Name::from_ascii(name).unwrap()).iter().map(ToString::to_string))
                .join(" ")
        };
        assert_eq!(
            (order("a.corp.test."), order("notcorp.test.")),
            ("192.0.2.3:53".into(), "192.0.2.1:53 192.0.2.2:5353".into())
        );
        table.0[0].note_failure();
        assert_eq!(order("a."), "192.0.2.2:5353 192.0.2.1:53");
        assert!(table.note_returned_probe(&table.0[2].probe));
        assert_eq!(order("a.corp.test."), "");
    }

    #[test]
    fn resolv_conf_is_read_as_people_save_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = b"\xef\xbb\xbfnameserver\t192.0.2.1 # caf\xe9\r\n#nameserver 192.0.2.9\nsearch a\n  nameserver fd00::1;x\nnameserver x";
        std::fs::write(&file, text).unwrap();
        assert_eq!(nameservers(file.path()).unwrap(), ["192.0.2.1", "fd00::1"].map(|text| text.parse().unwrap()));
        assert_eq!(nameservers(Path::new("/")), None);
    }
}
