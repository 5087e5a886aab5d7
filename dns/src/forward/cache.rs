//! The cache of upstreams' answers. An answer is fresh for its TTL, and is then kept as a stale fallback (RFC 8767).

use std::sync::Arc;

use hickory_proto::op::{Message, ResponseCode};
use hickory_proto::rr::{RData, Record, RecordType};
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use tokio::time::Instant;

use crate::question::Question;

/// A cache of positive and negative answers, bounded in bytes. When it is full, little-used entries are evicted.
pub(super) struct AnswerCache {
    entries: Cache<Question, CacheEntry, SizeWeighter>,
}

/// An answer that was found in the cache.
pub(super) enum CachedAnswer {
    Fresh(Message),
    /// It has expired, and may be served only when no upstream gives a better one.
    Stale(Message),
}

#[derive(Clone)]
struct CacheEntry {
    /// The message in wire format, whose size is small and known, unlike that of a parsed one.
    bytes: Arc<[u8]>,
    stored_at: Instant,
    /// The lowest TTL of its records, in seconds.
    ttl: u32,
}

#[derive(Clone)]
struct SizeWeighter;

impl Weighter<Question, CacheEntry> for SizeWeighter {
    fn weight(&self, _: &Question, entry: &CacheEntry) -> u64 {
        entry.bytes.len() as u64 + ENTRY_OVERHEAD
    }
}

impl Default for AnswerCache {
    fn default() -> Self {
        let max_entries = (MAX_BYTES / ENTRY_OVERHEAD) as usize;
        Self { entries: Cache::with_weighter(max_entries, MAX_BYTES, SizeWeighter) }
    }
}

impl AnswerCache {
    /// Returns the cached answer to `question`, with its TTLs reduced by the time that it has spent in the cache.
    pub(super) fn get(&self, question: &Question) -> Option<CachedAnswer> {
        let entry = self.entries.get(question)?;
        let age = u32::try_from(entry.stored_at.elapsed().as_secs()).ok()?;
        if age >= entry.ttl + MAX_STALE {
            return None;
        }
        let is_fresh = age < entry.ttl;
        let mut message = Message::from_vec(&entry.bytes).ok()?;
        for record in records(&mut message) {
            record.ttl = if is_fresh { record.ttl.saturating_sub(age) } else { STALE_TTL };
        }
        Some(if is_fresh { CachedAnswer::Fresh(message) } else { CachedAnswer::Stale(message) })
    }

    /// Stores an upstream's answer, or removes the previous one if this one may not be cached. Returns the message as
    /// clients should get it: with its TTLs capped, and without the upstream's OPT record.
    pub(super) fn put(&self, question: &Question, mut message: Message) -> Message {
        message.edns = None;
        let has_qtype = |record: &Record| [record.record_type(), RecordType::ANY].contains(&question.record_type);
        let is_negative =
            message.metadata.response_code == ResponseCode::NXDomain || !message.answers.iter().any(has_qtype);
        let mut has_soa = false;
        for record in &mut message.authorities {
            if let RData::SOA(soa) = &record.data {
                record.ttl = record.ttl.min(soa.minimum).min(MAX_NEGATIVE_TTL);
                has_soa = true;
            }
        }
        for record in records(&mut message) {
            // A TTL with its top bit set means zero (RFC 2181, section 8).
            record.ttl = if record.ttl >> 31 == 1 { 0 } else { record.ttl.min(MAX_TTL) };
        }
        let ttl = records(&mut message).map(|record| record.ttl).min().unwrap_or(0);
        // Only an SOA says how long a negative answer may be cached (RFC 2308).
        let is_cacheable = ttl > 0 && (!is_negative || has_soa);
        if is_cacheable && let Ok(bytes) = message.to_vec() {
            self.entries.insert(question.clone(), CacheEntry { bytes: bytes.into(), stored_at: Instant::now(), ttl });
        } else {
            self.entries.remove(question);
        }
        message
    }
}

fn records(message: &mut Message) -> impl Iterator<Item = &mut Record> {
    message.answers.iter_mut().chain(&mut message.authorities).chain(&mut message.additionals)
}

const MAX_BYTES: u64 = 8 << 20;
/// The bytes that are charged for each entry's key and bookkeeping.
const ENTRY_OVERHEAD: u64 = 256;
const MAX_TTL: u32 = 3600;
const MAX_NEGATIVE_TTL: u32 = 5;
/// For how many seconds after it expires an answer may still be served.
const MAX_STALE: u32 = 24 * 3600;
/// The TTL that clients see in a stale answer.
const STALE_TTL: u32 = 5;

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use hickory_proto::op::Query;
    use hickory_proto::rr::Name;
    use hickory_proto::rr::rdata::SOA;

    use super::*;

    fn question(name: &str) -> Question {
        Question::new(Query::query(Name::from_ascii(name).unwrap(), RecordType::A), &Message::query())
    }

    fn answer(ttl: u32) -> Message {
        let mut message = Message::query();
        message.add_answer(Record::from_rdata(Name::root(), ttl, std::net::IpAddr::from([192, 0, 2, 1]).into()));
        message
    }

    /// Returns whether the cached answer for `name` is fresh, and its TTL.
    fn state(cache: &AnswerCache, name: &str) -> Option<(bool, u32)> {
        let (is_fresh, mut message) = match cache.get(&question(name))? {
            CachedAnswer::Fresh(message) => (true, message),
            CachedAnswer::Stale(message) => (false, message),
        };
        Some((is_fresh, records(&mut message).next()?.ttl))
    }

    #[tokio::test(start_paused = true)]
    async fn an_answer_counts_down_then_goes_stale_and_then_is_dropped() {
        let cache = AnswerCache::default();
        cache.put(&question("a."), answer(60));
        for (seconds, expected) in [(20, Some((true, 40))), (40, Some((false, STALE_TTL))), (MAX_STALE.into(), None)] {
            tokio::time::advance(Duration::from_secs(seconds)).await;
            assert_eq!(state(&cache, "A."), expected);
        }
    }

    #[test]
    fn ttls_are_capped_and_uncacheable_answers_are_not_stored() {
        let cache = AnswerCache::default();
        let mut negative = Message::query();
        cache.put(&question("bare."), negative.clone());
        let soa = SOA::new(Name::root(), Name::root(), 1, 1, 1, 1, 900);
        negative.add_authority(Record::from_rdata(Name::root(), 900, RData::SOA(soa)));
        for (name, message) in
            [("denied.", negative), ("zero.", answer(60)), ("zero.", answer(0)), ("long.", answer(1 << 30))]
        {
            cache.put(&question(name), message);
        }
        let states = ["bare.", "denied.", "zero.", "long."].map(|name| state(&cache, name));
        assert_eq!(states, [None, Some((true, 5)), None, Some((true, MAX_TTL))]);
    }

    #[test]
    fn an_answer_stays_validated() {
        let cache = AnswerCache::default();
        let mut validated = answer(60);
        validated.metadata.authentic_data = true;
        assert!(cache.put(&question("a."), validated).metadata.authentic_data);
        let cached = cache.get(&question("a."));
        assert!(matches!(cached, Some(CachedAnswer::Fresh(kept)) if kept.metadata.authentic_data));
    }

    #[test]
    fn its_size_is_bounded() {
        let cache = AnswerCache::default();
        for number in 0..50_000 {
            cache.put(&question(&format!("n{number}.")), answer(60));
        }
        assert!((MAX_BYTES / 2..=MAX_BYTES).contains(&cache.entries.weight()));
    }
}
