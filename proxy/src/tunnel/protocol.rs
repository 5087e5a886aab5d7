//! What the two ends say to each other: JSON, one message to a line. Unknown fields are ignored, so that releases mix.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use h2::{RecvStream, SendStream};
use hookway_certs::Trust;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::io::stream::{Stream, StreamReader, StreamWriter, TunnelBudget, TunnelStream};

#[derive(Deserialize, Serialize)]
pub(crate) struct Enrolment {
    /// A PEM certificate request. Only its key is used.
    pub(crate) request: String,
    pub(crate) token: Option<String>,
    /// Who the agent believes it is. It can cause a refusal, and never changes the certificate.
    pub(crate) node: Option<String>,
}

/// The gateway's first message.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Verdict {
    pub(crate) refusal: Option<String>,
    /// The refusal was of the agent's certificate, so a new one may help.
    pub(crate) renew: bool,
    /// The answer to an enrolment, as PEM.
    pub(crate) certificate: Option<String>,
}

/// From the gateway, every two seconds and whenever it has news.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Probe {
    /// Fills a whole packet, so that a path which loses only large ones counts as dead.
    pub(crate) pad: String,
    /// The gateway now sends connections this way.
    pub(crate) in_use: bool,
    pub(crate) draining: bool,
    pub(crate) renew: bool,
    /// The gateway ends connections between calls when the agent stops, so the agent need not.
    pub(crate) ends_connections: bool,
    /// Sent at first, on each change, and while echoes show that the agent lacks a root.
    pub(crate) trust: Option<Trust>,
}

/// From the agent, for each probe, while one is overdue and bytes still arrive, and at each stage of its stop.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Echo {
    pub(crate) pad: String,
    /// Send no new connections, and end this stream once the open ones are done.
    pub(crate) draining: bool,
    /// The agent has been told to stop. Use another on its node if there is one, and this one until then.
    pub(crate) stopping: bool,
    /// The agent is about to exit. End each connection at its next pause.
    pub(crate) closing: bool,
    pub(crate) trusts: BTreeSet<String>,
    pub(crate) streams: u32,
}

pub(crate) const CONTROL_URI: &str = "https://agent/control";
/// On a CONNECT's refusal: why. The status is 503 if one of the agent's limits is the cause, and otherwise 502.
pub(crate) const REASON_HEADER: &str = "hookway-reason";
/// On a CONNECT that is a gateway's own check, which the agent then neither counts nor logs.
pub(crate) const CHECK_HEADER: &str = "hookway-check";

/// Reads one message, and nothing after it.
pub(crate) async fn read<T: DeserializeOwned>(stream: &mut (impl AsyncBufRead + Unpin)) -> io::Result<T> {
    let mut line = Vec::new();
    stream.take(MAX_OPENING_BYTES).read_until(b'\n', &mut line).await?;
    decode(&line)
}

pub(crate) async fn write(stream: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&encode(message)?).await?;
    stream.flush().await
}

/// The tunnel's first stream.
pub(crate) struct ControlStream {
    stream: TunnelStream,
    received: BytesMut,
}

impl ControlStream {
    pub(crate) fn new(send: SendStream<Bytes>, frames: RecvStream, budget: &Arc<TunnelBudget>) -> Self {
        Self { stream: TunnelStream::new(send, frames, budget.account(CONTROL_URI)), received: BytesMut::new() }
    }

    /// `None` at a clean end. Cancelling it loses nothing.
    pub(crate) async fn recv<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        loop {
            if let Some(end) = self.received.iter().position(|byte| *byte == b'\n') {
                return decode(&self.received.split_to(end + 1)).map(Some);
            }
            if self.received.len() >= MAX_BYTES {
                return decode(&self.received);
            }
            let Some(data) = self.stream.split().0.recv().await? else { return Ok(None) };
            self.received.extend_from_slice(&data);
        }
    }

    /// A peer that has left a whole window of messages unread is broken, so this does not wait for long.
    pub(crate) async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        tokio::time::timeout(super::transport::READ_TIMEOUT, self.stream.split().1.send(encode(message)?.into()))
            .await?
    }

    pub(crate) async fn finish(&mut self) -> io::Result<()> {
        self.stream.split().1.finish().await
    }
}

fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}

/// The parser's own error is dropped, since it can quote a token.
fn decode<T: DeserializeOwned>(line: &[u8]) -> io::Result<T> {
    if !line.ends_with(b"\n") {
        return Err(io::Error::other("a message was cut short, or was too large"));
    }
    serde_json::from_slice(line).map_err(|_| io::Error::other("a message was malformed"))
}

/// Small, because a stranger may send an enrolment.
const MAX_OPENING_BYTES: u64 = 16 << 10;
const MAX_BYTES: usize = 128 << 10;

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_message_from_a_later_release_is_read_and_what_follows_is_left() {
        let mut stream = &b"{\"renew\": true, \"later\": 1}\nPRI *"[..];
        assert!(read::<Verdict>(&mut stream).await.unwrap().renew);
        assert_eq!(stream, b"PRI *");
    }

    #[tokio::test]
    async fn an_endless_message_is_refused() {
        let mut endless = tokio::io::BufReader::new(tokio::io::repeat(b' '));
        assert!(read::<Verdict>(&mut endless).await.err().unwrap().to_string().contains("too large"));
    }
}
