//! Chooses the upstreams for a name, and tracks which of them have failed or forward back to this server.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fmt, io};

use hickory_proto::op::Message;
use hickory_proto::rr::{Name, RecordType};
use hookway_base::{host, lock};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};
use tracing::{info, warn};

use super::exchange::{self, PlainUpstream};
use super::tls::{TlsRoots, TlsUpstream};
use super::upstreams::Upstream;
use crate::question::Question;

/// The upstreams in use, in the configured order. A change of configuration replaces the whole table.
#[derive(Default)]
pub(super) struct UpstreamTable {
    servers: Vec<UpstreamServer>,
}

/// One upstream in use, with its recent history.
pub(super) struct UpstreamServer {
    address: SocketAddr,
    transport: Arc<UpstreamTransport>,
    zone: Name,
    limiter: ZoneLimiter,
    /// A random name that only this server's loop probe asks for. If a query for it arrives here, the upstream forwards
    /// back to us.
    probe_name: Name,
    health: Mutex<UpstreamHealth>,
}

enum UpstreamTransport {
    Plain(PlainUpstream),
    Tls(TlsUpstream),
}

impl UpstreamTransport {
    async fn query(&self, question: &Question) -> io::Result<Message> {
        match self {
            Self::Plain(upstream) => upstream.query(question).await,
            // The state of a TLS connection is large, and would be part of every exchange.
            Self::Tls(upstream) => Box::pin(upstream.query(question)).await,
        }
    }
}

/// The limits on forwarding for one zone. Each zone has its own, so that one with silent upstreams starves no other.
#[derive(Clone)]
pub(super) struct ZoneLimiter {
    /// One permit for each distinct question in flight.
    pub(super) exchanges: Arc<Semaphore>,
    /// One permit for each client query that waits for an exchange.
    pub(super) waiters: Arc<Semaphore>,
}

#[derive(Default)]
struct UpstreamHealth {
    failed_at: Option<Instant>,
    probed_at: Option<Instant>,
    looped_at: Option<Instant>,
}

impl UpstreamTable {
    /// Builds the table, leaving out any upstream that is one of `own_listeners`.
    pub(super) fn new(upstreams: Vec<Upstream>, own_listeners: &[SocketAddr], roots: Option<&TlsRoots>) -> Self {
        let mut limiters = HashMap::new();
        let mut servers = Vec::new();
        for Upstream { zone, address, tls_name } in upstreams {
            if host::is_served_by(own_listeners, address) {
                warn!("not forwarding to {address}, which is Hookway itself (see --dns-upstream)");
                continue;
            }
            let limiter = limiters.entry(zone.clone()).or_insert_with(ZoneLimiter::new).clone();
            let probe_label = format!("hookway-loop-{:016x}", fastrand::u64(..));
            let probe_name = zone.prepend_label(probe_label).unwrap_or_default();
            let transport = Arc::new(match tls_name {
                Some(name) => UpstreamTransport::Tls(TlsUpstream::new(address, name, roots.cloned())),
                None => UpstreamTransport::Plain(PlainUpstream::new(address)),
            });
            servers.push(UpstreamServer { address, transport, zone, limiter, probe_name, health: Mutex::default() });
        }
        let listed: Vec<_> = servers.iter().map(|server| format!("{}={server}", server.zone)).collect();
        info!("DNS upstreams: [{}]", listed.join(", "));
        Self { servers }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.servers.is_empty()
    }

    /// Returns the limiter of the closest zone that holds `name`, or `None` if no zone does.
    pub(super) fn limiter_for(&self, name: &Name) -> Option<&ZoneLimiter> {
        self.closest(name).map(|server| &server.limiter)
    }

    /// Returns the upstreams to try for `name`, in the configured order but with those that recently failed last, and
    /// without those that loop. Only the closest zone's are returned, so that its names never leak to other upstreams.
    pub(super) fn servers_for(&self, name: &Name) -> Vec<&UpstreamServer> {
        let Some(closest) = self.closest(name) else { return Vec::new() };
        let mut servers: Vec<_> =
            self.servers.iter().filter(|server| server.zone == closest.zone && !server.is_looping()).collect();
        servers.sort_by_cached_key(|server| is_recent(lock(&server.health).failed_at));
        servers
    }

    /// Whether any upstream was recently found to forward back to this server.
    pub(super) fn has_loop(&self) -> bool {
        self.servers.iter().any(UpstreamServer::is_looping)
    }

    /// Sends a loop probe to each upstream that has not had one lately. The reply is ignored: only the probe's arrival
    /// at this server counts, so an upstream that is merely silent is never taken for a loop.
    pub(super) fn probe_for_loops(&self, runtime: &Handle) {
        for server in &self.servers {
            let mut health = lock(&server.health);
            if health.probed_at.is_some_and(|at| at.elapsed() < PENALTY_PERIOD / 2) {
                continue;
            }
            health.probed_at = Some(Instant::now());
            let question = Question {
                name: server.probe_name.clone(),
                record_type: RecordType::A,
                dnssec_ok: false,
                checking_disabled: false,
            };
            let transport = server.transport.clone();
            runtime.spawn(async move {
                let _ = timeout(exchange::TIMEOUT, transport.query(&question)).await;
            });
        }
    }

    /// If `name` is one of our own loop probes, marks its upstream as looping and returns true.
    pub(super) fn note_returned_probe(&self, name: &Name) -> bool {
        let Some(server) = self.servers.iter().find(|server| server.probe_name == *name) else { return false };
        let previous = lock(&server.health).looped_at.replace(Instant::now());
        if !is_recent(previous) {
            warn!("not forwarding to {server}, which forwards back to Hookway; give another --dns-upstream");
        }
        true
    }

    /// Returns an upstream of the longest zone that holds `name`.
    fn closest(&self, name: &Name) -> Option<&UpstreamServer> {
        self.servers.iter().filter(|server| server.zone.zone_of(name)).max_by_key(|server| server.zone.num_labels())
    }
}

impl UpstreamServer {
    /// Returns the upstream's reply, whatever its code.
    pub(super) async fn query(&self, question: &Question) -> io::Result<Message> {
        self.transport.query(question).await
    }

    /// Records that the upstream failed or was slow, so that it is tried last for a while.
    pub(super) fn note_failure(&self) {
        lock(&self.health).failed_at = Some(Instant::now());
    }

    fn is_looping(&self) -> bool {
        is_recent(lock(&self.health).looped_at)
    }
}

impl fmt::Display for UpstreamServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}

impl ZoneLimiter {
    fn new() -> Self {
        Self { exchanges: Arc::new(Semaphore::new(MAX_EXCHANGES)), waiters: Arc::new(Semaphore::new(MAX_WAITERS)) }
    }
}

fn is_recent(at: Option<Instant>) -> bool {
    at.is_some_and(|at| at.elapsed() < PENALTY_PERIOD)
}

const MAX_EXCHANGES: usize = 1024;
const MAX_WAITERS: usize = 4096;
/// How long an upstream's failure, or its loop, counts against it.
const PENALTY_PERIOD: Duration = Duration::from_secs(30);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_closest_zone_is_asked_with_failures_last_and_loops_not_at_all() {
        let given = ["192.0.2.1", "192.0.2.2:5353", "Corp.Test.=192.0.2.3", "127.0.0.153"];
        let given = given.map(|text| text.parse().unwrap());
        let table = UpstreamTable::new(given.into(), &["127.0.0.153:53".parse().unwrap()], None);
        let order = |name: &str| {
            let servers = table.servers_for(&Name::from_ascii(name).unwrap());
            servers.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(order("a.corp.test."), "192.0.2.3:53");
        assert_eq!(order("notcorp.test."), "192.0.2.1:53 192.0.2.2:5353");
        table.servers[0].note_failure();
        assert_eq!(order("a."), "192.0.2.2:5353 192.0.2.1:53");
        assert!(table.note_returned_probe(&table.servers[2].probe_name));
        assert_eq!(order("a.corp.test."), "");
    }
}
