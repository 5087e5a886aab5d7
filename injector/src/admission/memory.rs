//! The limits on the memory that reviews use, which come to 128 MiB in all.
//!
//! A review passes through stages: receiving, parsing and replying. Each stage has a budget of its own, and a review
//! reserves from it before it allocates. No stage waits for an earlier one, so reviews cannot deadlock. Small reviews
//! have separate budgets, so they never wait behind large ones.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hookway_base::limits::{MemoryBudget, Reservation};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The memory budgets of one server.
pub(super) struct ReviewMemory {
    /// For each request and the first 64 KiB of its body, which for most is the whole body. When this budget is
    /// exceeded, the oldest request is evicted.
    requests: MemoryBudget,
    large_bodies: BytePool,
    small_parses: BytePool,
    large_parses: BytePool,
    large_replies: BytePool,
}

/// Bytes that have been taken from one of the budgets. They are returned when this is dropped.
pub(super) struct MemoryPermit {
    _bytes: OwnedSemaphorePermit,
}

/// One request's reservation in the budget for incoming requests.
pub(super) struct RequestReservation {
    reservation: Reservation,
    /// Whether the request is now counted among the large bodies, where it cannot be evicted.
    has_large_body_permit: AtomicBool,
}

impl ReviewMemory {
    pub(super) fn new() -> Self {
        Self {
            requests: MemoryBudget::new(32 << 20),
            large_bodies: BytePool::new(24 << 20),
            small_parses: BytePool::new(8 << 20),
            large_parses: BytePool::new(48 << 20),
            large_replies: BytePool::new(16 << 20),
        }
    }

    /// Opens an empty reservation for a request that has just arrived.
    pub(super) fn reserve_request(&self) -> RequestReservation {
        RequestReservation { reservation: self.requests.reserve(), has_large_body_permit: AtomicBool::new(false) }
    }

    /// Waits until there is memory for a whole large body. The permit replaces the request's own reservation.
    pub(super) async fn acquire_for_large_body(&self, request: &RequestReservation, bytes: usize) -> MemoryPermit {
        let permit = self.large_bodies.acquire(bytes).await;
        request.has_large_body_permit.store(true, Ordering::Relaxed);
        request.resize(0);
        permit
    }

    /// Whether the budget for large bodies is used up, as it is whenever another large body is waiting for it.
    pub(super) fn is_full_of_large_bodies(&self) -> bool {
        self.large_bodies.available.available_permits() == 0
    }

    /// Waits until there is memory to parse a review and decide on it.
    ///
    /// A review that could need more than the whole budget takes all of it, and so runs alone.
    pub(super) async fn acquire_for_parsing(&self, bytes: usize) -> MemoryPermit {
        let pool = if bytes <= LARGEST_SMALL_PARSE { &self.small_parses } else { &self.large_parses };
        pool.acquire(bytes).await
    }

    /// Takes memory for a large reply, to be held until the client has read the reply.
    ///
    /// This does not wait, because the reply has already been allocated.
    pub(super) fn try_acquire_for_large_reply(&self, bytes: usize) -> Option<MemoryPermit> {
        let permit = self.large_replies.available.clone().try_acquire_many_owned(bytes.try_into().ok()?).ok()?;
        Some(MemoryPermit { _bytes: permit })
    }
}

impl RequestReservation {
    /// Records how many bytes the request now uses.
    pub(super) fn resize(&self, bytes: usize) {
        self.reservation.resize(bytes);
    }

    /// Completes when the request must be dropped to free memory for newer ones.
    pub(super) async fn evicted(&self) {
        self.reservation.evicted().await;
        if self.has_large_body_permit.load(Ordering::Relaxed) {
            pending().await
        }
    }
}

/// A budget whose bytes are handed out in the order in which they were asked for.
struct BytePool {
    available: Arc<Semaphore>,
    capacity: u32,
}

impl BytePool {
    fn new(capacity: u32) -> Self {
        Self { available: Arc::new(Semaphore::new(capacity as usize)), capacity }
    }

    async fn acquire(&self, bytes: usize) -> MemoryPermit {
        let bytes = u32::try_from(bytes).unwrap_or(u32::MAX).min(self.capacity);
        let permit = self.available.clone().acquire_many_owned(bytes).await.expect("the semaphore is never closed");
        MemoryPermit { _bytes: permit }
    }
}

const LARGEST_SMALL_PARSE: usize = 1 << 20;
