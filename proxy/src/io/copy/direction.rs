//! The state of one direction of a connection, and the ways in which copying in that direction can end.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use hookway_base::lock;

use super::calls::CallTracker;
use super::signals::Urgency;
use crate::io::access_log::ByteCounter;
use crate::io::stream::StreamReader;

/// One direction of a connection.
///
/// Both directions run in one task. The lock and the atomics are only there to make that task `Send`.
pub(super) struct Direction<'a> {
    sender: Side,
    /// Counts the bytes that have been copied in this direction.
    pub(super) counter: &'a ByteCounter,
    calls: &'a Mutex<CallTracker>,
    observer: Option<&'a dyn TrafficObserver>,
    /// How long a receiver that has stopped reading is waited for, once the sender has left.
    stall_timeout: Duration,
    /// Whether the sender's FIN has been passed on to the receiver.
    pub(super) is_finished: AtomicBool,
    /// Whether the opposite direction has found that the sender reset the connection.
    ///
    /// A socket reports its error only once. If a write got it, then a read sees what looks like EOF.
    pub(super) sender_was_reset: AtomicBool,
}

/// One of the two peers of a proxied connection.
#[derive(Clone, Copy)]
pub(crate) enum Side {
    Client,
    Upstream,
}

/// Watches a connection whose client offers only HTTP/1.1 over TLS. It is told of no other connection's bytes.
pub(crate) trait TrafficObserver: Sync {
    /// `sender` has sent `data`, which is empty if the bytes were spliced.
    fn sent(&self, sender: Side, data: &[u8]);

    /// `side` is the first to have closed or reset the connection.
    fn closed(&self, side: Side);
}

impl<'a> Direction<'a> {
    pub(super) fn new(
        sender: Side,
        counter: &'a ByteCounter,
        calls: &'a Mutex<CallTracker>,
        observer: Option<&'a dyn TrafficObserver>,
        stall_timeout: Duration,
    ) -> Self {
        Self {
            sender,
            counter,
            calls,
            observer,
            stall_timeout,
            is_finished: false.into(),
            sender_was_reset: false.into(),
        }
    }

    /// The tracker that both directions share.
    pub(super) fn calls(&self) -> MutexGuard<'_, CallTracker> {
        lock(self.calls)
    }

    /// Tells the call tracker and the observer that the sender has sent bytes. `data` is empty if they were spliced.
    pub(super) fn record_read(&self, data: &[u8]) {
        let mut calls = self.calls();
        match self.sender {
            Side::Client => calls.client_sent(data),
            Side::Upstream => calls.upstream_sent(),
        }
        if let Some(observer) = self.observer.filter(|_| calls.is_http1()) {
            observer.sent(self.sender, data);
        }
    }

    /// Tells the observer that this direction has ended first: because of its sender, unless a write has failed.
    pub(super) fn record_end(&self, has_write_failed: bool) {
        let Some(observer) = self.observer else { return };
        observer.closed(match (self.sender, has_write_failed) {
            (Side::Client, false) | (Side::Upstream, true) => Side::Client,
            (Side::Upstream, false) | (Side::Client, true) => Side::Upstream,
        });
    }

    /// Runs `write` while watching `reader`, so that a blocked write does not hide the sender's reset.
    ///
    /// The outer error is the reader's, and the inner result is that of the write.
    pub(super) async fn deliver<T>(
        &self,
        reader: &mut impl StreamReader,
        write: impl Future<Output = io::Result<T>>,
    ) -> io::Result<io::Result<T>> {
        tokio::select! {
            biased;
            written = write => Ok(written),
            error = reader.monitor_while_blocked(self.stall_timeout) => Err(error),
        }
    }
}

/// Why a copy loop returned, if its reader did not fail.
pub(super) enum LoopExit {
    /// The sender has half-closed.
    Eof,
    WriteFailed(io::Error),
    /// The caller should choose a loop again, for this urgency. No byte has been lost.
    Interrupted(Urgency),
    /// The connection to the client has been reset between two calls.
    ClosedBetweenCalls,
}
