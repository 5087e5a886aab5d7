//! The cache of upstreams' answers. An answer is fresh for its TTL, and is then kept as a stale fallback (RFC 8767).

use std::ops::Range;
use std::sync::Arc;

use hickory_proto::op::{Header, Message, Query, ResponseCode};
use hickory_proto::rr::{Name, RData, Record, RecordType};
use hickory_proto::serialize::binary::{BinDecodable, BinDecoder};
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use tokio::time::Instant;

use super::reply;
use crate::answer::final_addresses;
use crate::fast_path::AddressQuery;
use crate::question::Question;

/// A cache of positive and negative answers, bounded in bytes. When it is full, little-used entries are evicted.
pub(super) struct AnswerCache {
    entries: Cache<Box<[u8]>, Arc<CacheEntry>, SizeWeighter>,
}

/// An answer that was found in the cache.
pub(super) enum CachedAnswer {
    Fresh(Message),
    /// It has expired, and may be served only when no upstream gives a better one.
    Stale(Message),
}

struct CacheEntry {
    /// The message in wire format, whose size is small and known, unlike that of a parsed one.
    bytes: Box<[u8]>,
    code: ResponseCode,
    /// Where in `bytes` the TTL of each record is.
    ttl_offsets: Box<[u16]>,
    /// Those of `ttl_offsets` that belong to the addresses which are rotated.
    addresses: Range<usize>,
    stored_at: Instant,
    /// The lowest TTL of its records, in seconds.
    ttl: u32,
}

#[derive(Clone)]
struct SizeWeighter;

impl Weighter<Box<[u8]>, Arc<CacheEntry>> for SizeWeighter {
    fn weight(&self, key: &Box<[u8]>, entry: &Arc<CacheEntry>) -> u64 {
        (key.len() + entry.bytes.len() + 2 * entry.ttl_offsets.len()) as u64 + ENTRY_OVERHEAD
    }
}

impl CacheEntry {
    fn new(message: &Message, ttl: u32) -> Option<Self> {
        let bytes = message.to_vec().ok()?;
        let mut decoder = BinDecoder::new(&bytes);
        let counts = Header::read(&mut decoder).ok()?.counts;
        Message::read_queries(&mut decoder, counts.queries.into()).ok()?;
        let mut ttl_offsets = Vec::new();
        for _ in message.all_sections() {
            // A record is its name, its type and class, its TTL, and then the length of its data.
            Name::read(&mut decoder).ok()?;
            ttl_offsets.push(u16::try_from(decoder.index() + 4).ok()?);
            decoder.read_slice(8).ok()?;
            let length = decoder.read_u16().ok()?.unverified();
            decoder.read_slice(length.into()).ok()?;
        }
        let answers = message.answers.len();
        Some(Self {
            bytes: bytes.into(),
            code: message.metadata.response_code,
            ttl_offsets: ttl_offsets.into(),
            addresses: answers - final_addresses(&message.answers)..answers,
            stored_at: Instant::now(),
            ttl,
        })
    }

    /// Where in `bytes` the data of the record with the TTL at `ttl_offset` is.
    fn data_range(&self, ttl_offset: u16) -> Range<usize> {
        let start = usize::from(ttl_offset) + 6;
        start..start + usize::from(u16::from_be_bytes([self.bytes[start - 2], self.bytes[start - 1]]))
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
        let entry = self.entries.get(&question.cache_key()[..])?;
        let age = u32::try_from(entry.stored_at.elapsed().as_secs()).ok()?;
        if age >= entry.ttl + MAX_STALE {
            return None;
        }
        let is_fresh = age < entry.ttl;
        let mut message = reply::parse(&entry.bytes)?;
        for record in records(&mut message) {
            record.ttl = if is_fresh { record.ttl.saturating_sub(age) } else { STALE_TTL };
        }
        Some(if is_fresh { CachedAnswer::Fresh(message) } else { CachedAnswer::Stale(message) })
    }

    /// Overwrites `reply` with the fresh answer to `query`, without parsing either. It gives the same records as
    /// [`Self::get`], and returns `None` if the query must take the slow path.
    pub(super) fn write_fresh(&self, query: &AddressQuery<'_>, reply: &mut Vec<u8>) -> Option<ResponseCode> {
        let entry = self.entries.get(&query.cache_key()[..])?;
        let age = u32::try_from(entry.stored_at.elapsed().as_secs()).ok().filter(|age| *age < entry.ttl)?;
        reply.clear();
        reply.extend_from_slice(&entry.bytes);
        for &offset in &entry.ttl_offsets {
            let ttl = reply[offset.into()..].first_chunk_mut()?;
            *ttl = u32::from_be_bytes(*ttl).saturating_sub(age).to_be_bytes();
        }
        let addresses = &entry.ttl_offsets[entry.addresses.clone()];
        for (index, &to) in addresses.iter().enumerate() {
            let from = addresses[(index + usize::from(query.id())) % addresses.len()];
            reply[entry.data_range(to)].copy_from_slice(&entry.bytes[entry.data_range(from)]);
        }
        query.adopt_as_reply(reply).then_some(entry.code)
    }

    /// Stores an upstream's answer, or removes the previous one if this one may not be cached. Returns the message as
    /// clients should get it: with its TTLs capped, and without the upstream's OPT record.
    pub(super) fn put(&self, question: &Question, mut message: Message) -> Message {
        message.edns = None;
        message.queries = vec![Query::query(question.name.clone(), question.record_type)];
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
        let is_cacheable = ttl > 0 && (!is_negative || has_soa) && !message.metadata.truncation;
        let key = question.cache_key();
        if is_cacheable && let Some(entry) = CacheEntry::new(&message, ttl) {
            self.entries.insert(key[..].into(), entry.into());
        } else {
            self.entries.remove(&key[..]);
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

    use hickory_proto::op::Edns;
    use hickory_proto::rr::rdata::{CNAME, SOA};
    use hookway_cluster::Snapshot;

    use super::*;
    use crate::{Answer, Client, Responder, Transport, ZoneOptions};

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

    #[tokio::test(start_paused = true)]
    async fn the_fast_path_gives_the_same_reply_as_the_slow_one_for_every_flag_and_rotation() {
        let name = |text| Name::from_ascii(text).unwrap();
        let mut upstream = Message::query().into_response();
        upstream.metadata.authentic_data = true;
        upstream.add_answer(Record::from_rdata(name("a.test."), 90, RData::CNAME(CNAME(name("b.test.")))));
        let address = |last| Record::from_rdata(name("b.test."), 60, std::net::IpAddr::from([192, 0, 2, last]).into());
        upstream.add_answers([1, 2, 3].map(address)).add_additional(address(9));

        let mut first_addresses = std::collections::BTreeSet::new();
        for id in 0..32 {
            let mut query = Message::query();
            query.add_query(Query::query(name("A.teSt."), RecordType::A));
            let metadata = &mut query.metadata;
            (metadata.id, metadata.recursion_desired) = (id, id & 1 != 0);
            (metadata.authentic_data, metadata.checking_disabled) = (id & 2 != 0, id & 4 != 0);
            if id & 8 != 0 {
                query.edns.insert(Edns::new()).set_dnssec_ok(id & 16 != 0);
            }
            let (query, mut fast, mut slow) = (query.to_vec().unwrap(), Vec::new(), Vec::new());
            let client = Client { transport: Transport::Udp, may_recurse: true };
            let answer = Responder::new(ZoneOptions::default()).answer(&Snapshot::default(), &query, client, &mut slow);
            let Answer::Forward(pending) = answer else { panic!("it is not forwarded") };

            let cache = AnswerCache::default();
            cache.put(&pending.question, upstream.clone());
            tokio::time::advance(Duration::from_secs(7)).await;
            cache.write_fresh(&AddressQuery::parse(&query).unwrap(), &mut fast).unwrap();
            let Some(CachedAnswer::Fresh(cached)) = cache.get(&pending.question) else { panic!("it is not fresh") };
            pending.finish(Some(cached), &mut slow);

            assert_eq!(fast[..query.len().min(24)], slow[..query.len().min(24)], "the header and the question");
            let [fast, slow] = [fast, slow].map(|bytes| Message::from_vec(&bytes).unwrap());
            assert_eq!(fast.to_string().to_lowercase(), slow.to_string().to_lowercase());
            first_addresses.insert(fast.answers[1].data.to_string());
        }
        assert_eq!(first_addresses.len(), 3);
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
