//! Forwards queries for names outside the cluster to upstream resolvers, and caches their answers.

mod cache;
mod exchange;
mod reply;
mod table;
mod tls;
mod upstreams;

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use arc_swap::ArcSwap;
use hickory_proto::op::{Message, ResponseCode};
use hickory_proto::rr::RecordType;
use hookway_base::limits::LogThrottle;
use hookway_base::lock;
use hookway_base::net::happy_eyeballs::race;
use metrics::{Counter, counter};
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::time::{Instant, timeout};
use tracing::warn;

use self::cache::{AnswerCache, CachedAnswer};
use self::table::{UpstreamTable, ZoneLimiter};
pub use self::tls::TlsRoots;
pub use self::upstreams::{Upstream, Upstreams};
use crate::cluster_clients::ClusterClients;
use crate::fast_path::AddressQuery;
use crate::question::Question;

/// A caching forwarder, which all transports share.
pub struct Forwarder {
    table: ArcSwap<UpstreamTable>,
    cache: AnswerCache,
    /// The exchanges in progress. Clients that ask the same question wait for the same exchange, which also stops a
    /// forwarding loop the first time that it comes round.
    in_flight: Mutex<HashMap<Question, ExchangeReceiver>>,
    warning_throttle: LogThrottle,
    pub(crate) cluster_clients: Option<ClusterClients>,
    refusal_throttle: LogThrottle,
    cache_hits: Counter,
}

// These are part of the released interface. The counter and the API client hide their types, and keep no state that a
// panic could leave half changed.
impl UnwindSafe for Forwarder {}
impl RefUnwindSafe for Forwarder {}

/// The optional settings of a [`Forwarder`].
#[derive(Default)]
#[non_exhaustive]
pub struct ForwarderOptions {
    /// Without these, every query to an upstream over TLS fails.
    pub tls_roots: Option<TlsRoots>,
    /// Further clients whose queries are forwarded, unless the server has a list of its own.
    pub cluster_clients: Option<ClusterClients>,
}

/// The result of [`Forwarder::look_up`].
pub(crate) enum ForwardLookup {
    /// The cache has a fresh answer, or it has a stale one and the zone's limits allow no exchange.
    Cached(Message),
    /// There is no answer and no upstream will be asked, so the client gets SERVFAIL.
    Failed,
    /// An upstream is being asked.
    InFlight(ExchangeWaiter),
}

/// One client's wait for an exchange with the upstreams.
pub(crate) struct ExchangeWaiter {
    exchange: ExchangeReceiver,
    forwarder: Arc<Forwarder>,
    question: Question,
    /// Whether the cache has an expired answer with records. The answer itself stays in the cache until it is needed,
    /// because a parsed copy could take a megabyte for each client.
    has_stale_records: bool,
    _permit: OwnedSemaphorePermit,
}

/// Receives the answer of one exchange. It holds `None` until there is one, and is closed if the exchange fails.
type ExchangeReceiver = watch::Receiver<Option<Message>>;

impl Forwarder {
    /// Creates a forwarder, and keeps its upstreams up to date. `own_listeners` are this process's DNS listeners, which
    /// are never used as upstreams.
    pub fn start(upstreams: Upstreams, own_listeners: Vec<SocketAddr>) -> Arc<Self> {
        Self::start_with(upstreams, own_listeners, ForwarderOptions::default())
    }

    /// Like [`Self::start`], with further settings.
    pub fn start_with(upstreams: Upstreams, own_listeners: Vec<SocketAddr>, options: ForwarderOptions) -> Arc<Self> {
        let ForwarderOptions { tls_roots, cluster_clients } = options;
        for result in ["cached", "fetched", "stale", "failed", "overloaded", "refused"] {
            counter!(FORWARDS_METRIC, "result" => result).increment(0);
        }
        let forwarder = Arc::new(Self {
            table: ArcSwap::default(),
            cache: AnswerCache::default(),
            in_flight: Mutex::default(),
            warning_throttle: LogThrottle::once_in(Duration::from_secs(60)),
            cluster_clients,
            refusal_throttle: LogThrottle::once_in(Duration::from_secs(600)),
            cache_hits: counter!(FORWARDS_METRIC, "result" => "cached"),
        });
        let updated = forwarder.clone();
        let runtime = Handle::current();
        upstreams.watch(own_listeners.clone(), move |list| {
            let table = Arc::new(UpstreamTable::new(list, &own_listeners, tls_roots.as_ref()));
            updated.table.store(table.clone());
            table.probe_for_loops(&runtime);
        });
        forwarder
    }

    /// Whether any zone has an upstream.
    pub(crate) fn has_upstreams(&self) -> bool {
        !self.table.load().is_empty()
    }

    /// Whether the question's name is in a zone that has an upstream.
    pub(crate) fn has_upstream_for(&self, question: &Question) -> bool {
        self.table.load().limiter_for(&question.name).is_some()
    }

    /// Overwrites `reply` with the reply to `query`, if the cache has a fresh answer that needs no parsing.
    pub(crate) fn write_cached(&self, query: &AddressQuery<'_>, reply: &mut Vec<u8>) -> Option<ResponseCode> {
        self.cache.write_fresh(query, reply).inspect(|_| self.cache_hits.increment(1))
    }

    /// Counts and logs a query that is not forwarded because of where it came from.
    pub(crate) fn note_refusal(&self, client: IpAddr) {
        count_forward("refused");
        if self.refusal_throttle.allows(&client.to_string()) {
            warn!("refused to look up names outside the cluster for {client}; to allow it, give --dns-allow");
        }
    }

    /// Answers from the cache, or else starts or joins an exchange. It never blocks, so the UDP thread can call it in
    /// the middle of a batch.
    pub(crate) fn look_up(self: &Arc<Self>, question: &Question) -> ForwardLookup {
        if self.table.load().note_returned_probe(&question.name) {
            return ForwardLookup::Failed;
        }
        let stale = match self.cache.get(question) {
            Some(CachedAnswer::Fresh(message)) => {
                count_forward("cached");
                return ForwardLookup::Cached(message);
            }
            Some(CachedAnswer::Stale(message)) => Some(message),
            None => None,
        };
        if let Some(limiter) = self.table.load().limiter_for(&question.name)
            && let Ok(permit) = limiter.waiters.clone().try_acquire_owned()
            && let Some(exchange) = self.join_or_start_exchange(question, limiter)
        {
            return ForwardLookup::InFlight(ExchangeWaiter {
                exchange,
                forwarder: self.clone(),
                question: question.clone(),
                has_stale_records: stale.is_some_and(|stale| !stale.answers.is_empty()),
                _permit: permit,
            });
        }
        count_forward("overloaded");
        stale.map_or(ForwardLookup::Failed, ForwardLookup::Cached)
    }

    /// Returns `None` if a new exchange is needed and the zone already has too many in flight.
    fn join_or_start_exchange(
        self: &Arc<Self>,
        question: &Question,
        limiter: &ZoneLimiter,
    ) -> Option<ExchangeReceiver> {
        let mut in_flight = lock(&self.in_flight);
        if let Some(receiver) = in_flight.get(question) {
            return Some(receiver.clone());
        }
        let permit = limiter.exchanges.clone().try_acquire_owned().ok()?;
        let (sender, receiver) = watch::channel(None);
        in_flight.insert(question.clone(), receiver.clone());
        let forwarder = self.clone();
        let question = question.clone();
        tokio::spawn(async move {
            if let Some(message) = forwarder.query_upstreams(&question).await {
                sender.send_replace(Some(forwarder.cache.put(&question, message)));
            }
            lock(&forwarder.in_flight).remove(&question);
            drop(permit);
        });
        Some(receiver)
    }

    /// Asks the zone's upstreams with staggered starts, and returns the first answer.
    async fn query_upstreams(&self, question: &Question) -> Option<Message> {
        let table = self.table.load_full();
        let servers = table.servers_for(&question.name);
        let deadline = Instant::now() + exchange::TIMEOUT;
        // glibc moves on from a lame reply to the next server, and CoreDNS passes it on. So it is the last resort.
        let lame_reply = Mutex::new(None);
        let (servers, lame_reply) = (&servers, &lame_reply);
        let ask = |index: usize| async move {
            let reply = servers[index].query(question).await?;
            if !reply::is_conclusive(&reply) {
                return Err(io::Error::other(reply.metadata.response_code.to_string()));
            }
            if reply::is_lame(&reply) {
                *lock(lame_reply) = Some(reply);
                return Err(io::Error::other("it does not recurse"));
            }
            Ok(reply)
        };
        match race(servers, deadline, ask).await {
            Ok((winner, message)) => {
                for server in &servers[..winner] {
                    server.note_failure();
                }
                // Without a probe, a working upstream would hide a loop through one that is listed before it.
                if winner > 0 || table.has_loop() {
                    table.probe_for_loops(&Handle::current());
                }
                Some(message)
            }
            Err(attempts) => {
                // A referral's NS records are no answer, and a client would take them for "no such record".
                let is_referral =
                    |reply: &Message| reply.authorities.iter().any(|one| one.record_type() == RecordType::NS);
                if let Some(reply) = lock(lame_reply).take().filter(|reply| !is_referral(reply)) {
                    return Some(reply);
                }
                if !servers.is_empty() && self.warning_throttle.allows(&attempts.to_string()) {
                    warn!("no DNS upstream answered ({attempts})");
                }
                table.probe_for_loops(&Handle::current());
                None
            }
        }
    }
}

impl ExchangeWaiter {
    /// Waits for the exchange, and falls back on the cache if that fails or is slow. Returns `None` if neither has an
    /// answer. The exchange goes on in any case, and refreshes the cache.
    pub(crate) async fn answer(mut self) -> Option<Message> {
        // With stale records to serve, the client is kept waiting only briefly (RFC 8767). A stale negative answer
        // could hide a new name, so it is served only when the exchange has failed.
        let limit = if self.has_stale_records { STALE_ANSWER_TIMEOUT } else { exchange::TIMEOUT * 2 };
        if let Ok(Ok(fetched)) = timeout(limit, self.exchange.wait_for(Option::is_some)).await {
            count_forward("fetched");
            return fetched.clone();
        }
        let (result, message) = match self.forwarder.cache.get(&self.question) {
            Some(CachedAnswer::Fresh(message)) => ("cached", Some(message)),
            Some(CachedAnswer::Stale(message)) => ("stale", Some(message)),
            None => ("failed", None),
        };
        count_forward(result);
        message
    }
}

fn count_forward(result: &'static str) {
    counter!(FORWARDS_METRIC, "result" => result).increment(1);
}

const FORWARDS_METRIC: &str = "hookway_dns_forwards_total";
/// How long a client waits for an upstream before it gets stale records: the client response timer of RFC 8767.
const STALE_ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
