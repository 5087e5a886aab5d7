//! The memory that reviews may take, which is 128 MiB in all.
//!
//! A review takes room at each stage before it takes the memory, and waits if there is none. No stage waits for an
//! earlier one, so they cannot deadlock. Small reviews have room of their own, and never wait behind large ones.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hookway_base::{Ledger, Share};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub(crate) struct ReviewMemory {
    /// Requests up to their first bytes, which are the whole of most. One that finds this full displaces the oldest.
    arrivals: Ledger,
    large_bodies: BytePool,
    small_parses: BytePool,
    large_parses: BytePool,
    large_replies: BytePool,
}

/// Room that has been taken, which is given back on drop.
pub(crate) struct MemoryPermit {
    _bytes: OwnedSemaphorePermit,
}

/// A request's room among the arrivals.
pub(crate) struct RequestReservation {
    share: Share,
    has_moved_on: AtomicBool,
}

impl ReviewMemory {
    pub(crate) fn new() -> Self {
        Self {
            arrivals: Ledger::of_bytes(32 << 20),
            large_bodies: BytePool::of_bytes(24 << 20),
            small_parses: BytePool::of_bytes(8 << 20),
            large_parses: BytePool::of_bytes(48 << 20),
            large_replies: BytePool::of_bytes(16 << 20),
        }
    }

    pub(crate) fn arrive(&self) -> RequestReservation {
        RequestReservation { share: self.arrivals.open(), has_moved_on: AtomicBool::new(false) }
    }

    /// Waits for room for a whole large body, which then takes the place of `arrival`.
    pub(crate) async fn for_large_body(&self, arrival: &RequestReservation, bytes: usize) -> MemoryPermit {
        let permit = self.large_bodies.acquire(bytes).await;
        arrival.has_moved_on.store(true, Ordering::Relaxed);
        arrival.holds(0);
        permit
    }

    /// Whether another large body would have to wait.
    pub(crate) fn is_full_of_large_bodies(&self) -> bool {
        self.large_bodies.free.available_permits() == 0
    }

    /// Waits for room to parse a review and decide on it. One that could need more than there is runs alone.
    pub(crate) async fn for_parsing(&self, bytes: usize) -> MemoryPermit {
        let pool = if bytes <= LARGEST_SMALL_PARSE { &self.small_parses } else { &self.large_parses };
        pool.acquire(bytes).await
    }

    /// Room for a large reply until its client has read it. It cannot wait, since the reply already exists.
    pub(crate) fn for_large_reply(&self, bytes: usize) -> Option<MemoryPermit> {
        let bytes = self.large_replies.free.clone().try_acquire_many_owned(bytes.try_into().ok()?).ok()?;
        Some(MemoryPermit { _bytes: bytes })
    }
}

impl RequestReservation {
    /// Records how much the request now holds.
    pub(crate) fn holds(&self, bytes: usize) {
        self.share.holds(bytes);
    }

    /// Completes when the request must give way to newer ones.
    pub(crate) async fn displaced(&self) {
        self.share.lost().await;
        if self.has_moved_on.load(Ordering::Relaxed) {
            pending().await
        }
    }
}

/// Bytes that are handed out in the order in which they were asked for.
struct BytePool {
    free: Arc<Semaphore>,
    size: u32,
}

impl BytePool {
    fn of_bytes(size: u32) -> Self {
        Self { free: Arc::new(Semaphore::new(size as usize)), size }
    }

    async fn acquire(&self, bytes: usize) -> MemoryPermit {
        let bytes = u32::try_from(bytes).unwrap_or(u32::MAX).min(self.size);
        MemoryPermit { _bytes: self.free.clone().acquire_many_owned(bytes).await.expect("a pool is never closed") }
    }
}

const LARGEST_SMALL_PARSE: usize = 1 << 20;
