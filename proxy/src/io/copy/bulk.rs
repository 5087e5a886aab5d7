//! The ordinary copy loop, which runs until there is a reason to close the connection.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio::task::yield_now;

use super::direction::{Direction, LoopExit};
use super::signals::Urgency;
use crate::io::stream::{Pipe, StreamReader, StreamWriter};

/// Copies until EOF or an error. Large transfers between two TCP sockets are spliced.
///
/// `interrupt` is heeded only between two chunks, so that no byte is lost.
pub(super) async fn copy_until_eof(
    reader: &mut impl StreamReader,
    writer: &mut impl StreamWriter,
    direction: &Direction<'_>,
    mut interrupt: impl Future<Output = Urgency> + Unpin,
) -> io::Result<LoopExit> {
    let mut length = 0;
    let mut bytes_since_yield = 0;
    loop {
        let splice_to = if length >= SPLICE_THRESHOLD_BYTES { writer.socket() } else { None };
        let chunk = tokio::select! {
            biased;
            chunk = read_chunk(reader, splice_to) => chunk?,
            urgency = &mut interrupt => return Ok(LoopExit::Interrupted(urgency)),
        };
        let written = match chunk {
            None => return Ok(LoopExit::Eof),
            Some(Chunk::Spliced(pipe)) => {
                length = pipe.len();
                direction.record_read(&[]);
                let Some(socket) = splice_to else { unreachable!("bytes are spliced only towards a socket") };
                direction.deliver(reader, pipe.drain(socket)).await?
            }
            Some(Chunk::Buffered(data)) => {
                length = data.len();
                direction.record_read(&data);
                direction.deliver(reader, writer.send(data)).await?
            }
        };
        if let Err(error) = written {
            return Ok(LoopExit::WriteFailed(error));
        }
        direction.counter.add(length);
        bytes_since_yield += length;
        if bytes_since_yield >= YIELD_AFTER_BYTES {
            bytes_since_yield = 0;
            Box::pin(wait_for_turn()).await;
        }
    }
}

/// Lets the thread's other connections run.
///
/// If every large transfer simply yielded, all of them would run before the thread next looked for a ready socket, and
/// a call would wait for as many chunks as there are transfers. They queue instead, and one runs after each look.
async fn wait_for_turn() {
    thread_local! {
        static QUEUE: Arc<Mutex<()>> = Arc::default();
    }
    let _turn = QUEUE.with(Arc::clone).lock_owned().await;
    yield_now().await;
}

enum Chunk {
    Spliced(Pipe),
    Buffered(Bytes),
}

/// Reads the next bytes, into a pipe if they can be spliced to `splice_to`. It is cancel safe.
async fn read_chunk(reader: &mut impl StreamReader, splice_to: Option<&TcpStream>) -> io::Result<Option<Chunk>> {
    if splice_to.is_some()
        && let Some(socket) = reader.socket()
        && let Some(pipe) = Pipe::fill(socket).await?
    {
        return Ok(Some(Chunk::Spliced(pipe)));
    }
    Ok(reader.recv().await?.map(Chunk::Buffered))
}

/// After a read of this size, the next bytes are spliced. For less, copying is quicker.
const SPLICE_THRESHOLD_BYTES: usize = 16 << 10;
/// After this much, the task yields to other connections. Tokio's own budget counts reads, and so allows megabytes.
const YIELD_AFTER_BYTES: usize = 256 << 10;
