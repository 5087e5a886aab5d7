//! A bounded queue between the threads that log and the one that writes.
//!
//! A write to standard error blocks once its reader, such as journald or a log shipper, stops reading. Only the
//! writing thread waits for that. When the queue is full, new lines are dropped and counted.

use std::io::{self, Write};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use hookway_base::{lock, supervisor};
use tracing::warn;

/// A writer that never blocks. Each write is queued whole or dropped whole, so give it one line at a time.
#[derive(Clone, Default)]
pub(super) struct LogQueue(Arc<SharedBuffer>);

#[derive(Default)]
struct SharedBuffer {
    state: Mutex<BufferState>,
    /// Signalled when a line is queued, and when a write has finished.
    changed: Condvar,
}

#[derive(Default)]
struct BufferState {
    /// The lines that the writing thread has not taken yet.
    waiting: Vec<u8>,
    /// Whether the writing thread has taken lines and not finished writing them.
    is_writing: bool,
    dropped_lines: u64,
}

impl LogQueue {
    /// Starts the thread that writes to `output`.
    pub(super) fn start(output: impl Write + Send + 'static) -> io::Result<Self> {
        let queue = Self::default();
        let shared = queue.0.clone();
        supervisor::spawn_thread("log", move || shared.write_forever(output))?;
        Ok(queue)
    }

    /// How many lines have been dropped since the start.
    pub(super) fn dropped_lines(&self) -> u64 {
        lock(&self.0.state).dropped_lines
    }

    /// Waits until everything has been written, but for no longer than `limit`.
    pub(super) fn wait_until_written(&self, limit: Duration) {
        let is_busy = |state: &mut BufferState| state.is_writing || !state.waiting.is_empty();
        drop(self.0.changed.wait_timeout_while(lock(&self.0.state), limit, is_busy));
    }
}

impl Write for LogQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut state = lock(&self.0.state);
        if state.waiting.len() + line.len() > CAPACITY {
            state.dropped_lines += 1;
        } else {
            state.waiting.extend_from_slice(line);
            self.0.changed.notify_all();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl SharedBuffer {
    fn write_forever(&self, mut output: impl Write) -> ! {
        let mut reported = 0;
        loop {
            // An error is ignored, because the log is the only place where it could be reported.
            let _ = output.write_all(&self.next_batch());
            let dropped = lock(&self.state).dropped_lines;
            if dropped > reported {
                warn!("dropped {} log lines, because standard error was not being read", dropped - reported);
                reported = dropped;
            }
        }
    }

    /// Marks the last batch as written, waits for more lines, and takes them all.
    fn next_batch(&self) -> Vec<u8> {
        let mut state = lock(&self.state);
        state.is_writing = false;
        self.changed.notify_all();
        let waited = self.changed.wait_while(state, |state| state.waiting.is_empty());
        let mut state = waited.unwrap_or_else(PoisonError::into_inner);
        state.is_writing = true;
        std::mem::take(&mut state.waiting)
    }
}

/// How many bytes may be queued. A write that is blocked can hold as many again.
const CAPACITY: usize = 1 << 20;

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn while_nobody_reads_whole_lines_are_dropped_and_counted() {
        let (reader, writer) = io::pipe().unwrap();
        let mut queue = LogQueue::start(writer).unwrap();
        let line = format!("{}\n", "x".repeat(999));
        for _ in 0..5000 {
            queue.write_all(line.as_bytes()).unwrap();
        }
        queue.wait_until_written(Duration::from_millis(10));
        let kept = 5000 - queue.dropped_lines() as usize;
        assert!((1000..2200).contains(&kept), "{kept}");

        let mut lines = BufReader::new(reader).lines().map(Result::unwrap);
        assert!(lines.by_ref().take(kept).all(|read| read == line.trim_end()));
        queue.write_all(b"after the stall\n").unwrap();
        assert_eq!(lines.next().unwrap(), "after the stall");
    }
}
