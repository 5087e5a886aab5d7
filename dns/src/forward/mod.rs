//! Asking upstreams for the names that are not the cluster's.

mod cache;
mod exchange;
mod upstreams;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use arc_swap::ArcSwap;
use hickory_proto::op::{Message, Query};
use hickory_proto::rr::{Name, RecordType};
use hookway_base::race::race;
use hookway_base::{Throttle, lock};
use metrics::counter;
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::time::{Instant, timeout};
use tracing::warn;

use self::cache::{Cache, Cached};
pub use self::upstreams::{Upstream, Upstreams};
use self::upstreams::{UpstreamTable, ZoneLimiter};

pub struct Forwarder {
    table: ArcSwap<UpstreamTable>,
    cache: Cache,
    /// All who ask one question wait for one exchange. That also ends a loop at its first turn.
    in_flight: Mutex<HashMap<Question, watch::Receiver<Outcome>>>,
    complaints: Throttle,
}

/// All that an upstream's answer depends on.
#[derive(Clone, Eq, Hash, PartialEq)]
pub(crate) struct Question {
    name: Name,
    record_type: RecordType,
    pub(crate) dnssec_ok: bool,
    checking_disabled: bool,
}

pub(crate) enum ForwardLookup {
    /// `None` is a failure.
    Now(Option<Message>),
    Later(Waiter),
}

pub(crate) struct Waiter {
    outcome: watch::Receiver<Outcome>,
    /// A stale answer stays in the cache until it is needed: parsed for each client, it could take a megabyte each.
    forwarder: Arc<Forwarder>,
    question: Question,
    has_stale_records: bool,
    _place: OwnedSemaphorePermit,
}

/// `None` until there is an answer. A failure closes the channel.
type Outcome = Option<Message>;

impl Question {
    pub(crate) fn new(query: Query, response: &Message) -> Self {
        Self {
            name: query.name.to_lowercase(),
            record_type: query.query_type,
            dnssec_ok: response.edns.as_ref().is_some_and(|edns| edns.flags().dnssec_ok),
            checking_disabled: response.metadata.checking_disabled,
        }
    }
}

impl Forwarder {
    /// `own` are this process's DNS listeners, which are dropped from the upstreams.
    pub fn start(upstreams: Upstreams, own: Vec<SocketAddr>) -> Arc<Self> {
        for result in ["cached", "fetched", "stale", "failed", "overloaded"] {
            counter!(FORWARDS, "result" => result).increment(0);
        }
        let forwarder = Arc::new(Self {
            table: ArcSwap::default(),
            cache: Cache::default(),
            in_flight: Mutex::default(),
            complaints: Throttle::once_in(Duration::from_secs(60)),
        });
        let (follower, runtime) = (forwarder.clone(), tokio::runtime::Handle::current());
        upstreams.follow(move |list| {
            let table = Arc::new(UpstreamTable::new(list, &own));
            follower.table.store(table.clone());
            table.probe_for_loops(&runtime);
        });
        forwarder
    }

    pub(crate) fn has_upstreams(&self) -> bool {
        !self.table.load().is_empty()
    }

    pub(crate) fn serves(&self, question: &Question) -> bool {
        self.table.load().limiter_for(&question.name).is_some()
    }

    /// Never waits, so that it can be called between other queries.
    pub(crate) fn look_up(self: &Arc<Self>, question: &Question) -> ForwardLookup {
        if self.table.load().note_returned_probe(&question.name) {
            return ForwardLookup::Now(None);
        }
        let stale = match self.cache.get(question) {
            Some(Cached::Fresh(message)) => return ForwardLookup::Now(counted("cached", Some(message))),
            Some(Cached::Stale(message)) => Some(message),
            None => None,
        };
        let admit =
            |quota: &ZoneLimiter| Some((quota.waiters.clone().try_acquire_owned().ok()?, self.join(question, quota)?));
        match self.table.load().limiter_for(&question.name).and_then(admit) {
            Some((place, outcome)) => ForwardLookup::Later(Waiter {
                outcome,
                forwarder: self.clone(),
                question: question.clone(),
                has_stale_records: stale.is_some_and(|stale| !stale.answers.is_empty()),
                _place: place,
            }),
            None => ForwardLookup::Now(counted("overloaded", stale)),
        }
    }

    /// `None` if too many other questions are out.
    fn join(self: &Arc<Self>, question: &Question, quota: &ZoneLimiter) -> Option<watch::Receiver<Outcome>> {
        let mut in_flight = lock(&self.in_flight);
        if let Some(outcome) = in_flight.get(question) {
            return Some(outcome.clone());
        }
        let place = quota.questions.clone().try_acquire_owned().ok()?;
        let ((sender, outcome), forwarder, question) = (watch::channel(None), self.clone(), question.clone());
        in_flight.insert(question.clone(), outcome.clone());
        tokio::spawn(async move {
            if let Some(message) = forwarder.ask(&question).await {
                sender.send_replace(Some(forwarder.cache.put(&question, message)));
            }
            lock(&forwarder.in_flight).remove(&question);
            drop(place);
        });
        Some(outcome)
    }

    async fn ask(&self, question: &Question) -> Option<Message> {
        let table = self.table.load_full();
        let servers = table.servers_for(&question.name);
        match race(&servers, Instant::now() + exchange::TIMEOUT, |index| {
            exchange::ask(servers[index].address, question)
        })
        .await
        {
            Ok((index, message)) => {
                servers[..index].iter().for_each(|server| server.note_failure());
                // A good upstream would otherwise hide a loop through one before it.
                if index > 0 || table.has_loop() {
                    table.probe_for_loops(&tokio::runtime::Handle::current());
                }
                Some(message)
            }
            Err(attempts) => {
                if !servers.is_empty() && self.complaints.allows(&attempts) {
                    warn!("no DNS upstream answered ({attempts})");
                }
                table.probe_for_loops(&tokio::runtime::Handle::current());
                None
            }
        }
    }
}

impl Waiter {
    /// With a stale answer in hand, the client is kept waiting only briefly (RFC 8767). The exchange goes on.
    pub(crate) async fn answer(mut self) -> Option<Message> {
        // A stale denial could hide a new name, so it is the last resort.
        let patience = if self.has_stale_records { STALE_ANSWER_TIMEOUT } else { exchange::TIMEOUT * 2 };
        let fresh =
            timeout(patience, self.outcome.wait_for(Option::is_some)).await.ok().and_then(|seen| seen.ok()?.clone());
        if fresh.is_some() {
            return counted("fetched", fresh);
        }
        match self.forwarder.cache.get(&self.question) {
            Some(Cached::Fresh(message)) => counted("cached", Some(message)),
            Some(Cached::Stale(message)) => counted("stale", Some(message)),
            None => counted("failed", None),
        }
    }
}

fn counted(result: &'static str, message: Option<Message>) -> Option<Message> {
    counter!(FORWARDS, "result" => result).increment(1);
    message
}

const FORWARDS: &str = "hookway_dns_forwards_total";
const STALE_ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
