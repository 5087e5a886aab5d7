//! The messages between an agent and a gateway.
//!
//! Each message is JSON. Unknown fields are ignored, and a field that is added to a message is optional, so that
//! different releases work together. The fields' names are part of the protocol.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use h2::{RecvStream, SendStream};
use hookway_base::text::printable_ascii;
use hookway_certs::TrustBundle;
use hookway_cluster::status::DialFailure;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use super::shield::{ShieldOrder, ShieldReport};
use super::transport::READ_TIMEOUT;
use crate::io::dial::{AgentDialError, FailureCause};
use crate::io::limiter::LimitKind;
use crate::io::stream::{Stream, StreamReader, StreamWriter, TunnelBudget, TunnelStream};

/// An agent's request for a certificate.
#[derive(Deserialize, Serialize)]
pub(crate) struct Enrolment {
    /// A CSR, as PEM. Only its public key is used.
    pub(crate) request: String,
    /// The ServiceAccount token of the agent's pod. Without one, the proof is the kubelet's TLS client certificate.
    pub(crate) token: Option<String>,
    /// The node that the agent believes it is on. A mismatch is refused, and this never changes the certificate.
    pub(crate) node: Option<String>,
}

/// An agent's first message on a dedicated connection.
#[derive(Deserialize, Serialize)]
pub(crate) struct Attachment {
    /// The [`TOKEN_HEADER`] of the request that the connection answers.
    pub(crate) token: u64,
}

/// The gateway's first message, which accepts or refuses an enrolment, a tunnel or a dedicated connection.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Verdict {
    /// Why the agent is refused, if it is.
    pub(crate) refusal: Option<String>,
    /// Whether it was the agent's certificate that was refused, so that a new one may help.
    pub(crate) renew: bool,
    /// The certificate that an enrolment has earned, as PEM.
    pub(crate) certificate: Option<String>,
}

/// The gateway's message on the control stream. It is sent every two seconds, at a drain or a change of the CA, and to
/// renew an order for the shield.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Probe {
    /// Padding that fills a whole packet, so that a network which loses only large packets counts as dead.
    pub(crate) pad: String,
    /// Whether the gateway sends new connections through this tunnel.
    pub(crate) in_use: bool,
    /// Whether the gateway is draining before it exits.
    pub(crate) draining: bool,
    /// Whether the agent should enrol again, because its certificate is invalid or outdated.
    pub(crate) renew: bool,
    /// Whether the gateway closes connections between calls when the agent stops, so that the agent need not.
    pub(crate) ends_connections: bool,
    /// The trust bundle. It is sent at first, at each change, and while the echoes show that the agent lacks a root.
    pub(crate) trust: Option<TrustBundle>,
    /// What the agent should guard. A probe without an order withdraws the previous one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) shield: Option<ShieldOrder>,
}

/// The agent's message on the control stream.
///
/// It is sent for each probe, at each stage of the agent's shutdown, and while a probe is overdue but other bytes still
/// arrive.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Echo {
    /// The padding of the probe that this answers.
    pub(crate) pad: String,
    /// The gateway should send no new connections, and end the control stream once the open ones have ended.
    pub(crate) draining: bool,
    /// The agent has been told to stop. The gateway should use it only until there is another agent on its node.
    pub(crate) stopping: bool,
    /// The agent is about to exit. The gateway should close each connection at its next pause.
    pub(crate) closing: bool,
    /// The fingerprints of the roots that the agent trusts.
    pub(crate) trusts: BTreeSet<String>,
    /// The most connections that the agent takes in this tunnel.
    pub(crate) streams: u32,
    /// The agent's version. The first release does not send it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) version: Option<String>,
    /// What the agent guards. An agent that knows of the shield always sends it, even if it is empty.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) shield: Option<ShieldReport>,
    /// Whether the agent opens dedicated connections on request. The first release does not.
    pub(crate) dedicated: bool,
}

/// The gateway's request for a proxied connection, on a dedicated connection.
#[derive(Deserialize, Serialize)]
pub(crate) struct ConnectRequest {
    pub(crate) address: SocketAddr,
}

/// The agent's reply to a [`ConnectRequest`]. The default says that it has connected.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct ConnectReply {
    /// Why the agent has not connected, in words.
    refusal: Option<String>,
    /// The name of the [`DialFailure`] behind a refusal. Without one, the cause is one of the agent's limits.
    dial_failure: Option<String>,
}

impl ConnectReply {
    pub(crate) fn refusing(error: &AgentDialError) -> Self {
        let dial_failure = match error.cause {
            FailureCause::Limit(_) => None,
            FailureCause::Dial(failure) => Some(failure.as_str().into()),
        };
        Self { refusal: Some(printable_ascii(&error.reason, MAX_REASON_BYTES)), dial_failure }
    }

    pub(crate) fn into_result(self) -> Result<(), AgentDialError> {
        let Some(reason) = self.refusal else { return Ok(()) };
        let cause = match self.dial_failure {
            Some(name) => FailureCause::Dial(DialFailure::from_name(&name)),
            None => FailureCause::Limit(LimitKind::Connections),
        };
        Err(AgentDialError { reason: printable_ascii(&reason, MAX_REASON_BYTES), cause })
    }
}

/// The URI of the request that opens the control stream.
pub(crate) const CONTROL_URI: &str = "https://agent/control";
/// The URI of a request for a dedicated connection. The response is 200 once the gateway has accepted that.
pub(crate) const DEDICATED_URI: &str = "https://agent/dedicated";
/// The header with the number by which the gateway will know the dedicated connection that it asks for.
pub(crate) const TOKEN_HEADER: &str = "hookway-token";
/// The most dedicated connections that belong to one tunnel.
pub(crate) const MAX_DEDICATED_CONNECTIONS: usize = 256;
/// The longest reason for a refusal.
pub(crate) const MAX_REASON_BYTES: usize = 200;
/// The header that says in words why an agent refused a CONNECT.
///
/// The status is 503 if one of the agent's limits is the cause, and otherwise 502.
pub(crate) const REASON_HEADER: &str = "hookway-reason";
/// The header that gives the [`DialFailure`] behind a 502.
///
/// It is optional. The first release neither sends nor reads it.
pub(crate) const DIAL_FAILURE_HEADER: &str = "hookway-dial-failure";
/// The header that marks a CONNECT as a gateway's health check, which the agent neither counts nor logs.
pub(crate) const CHECK_HEADER: &str = "hookway-check";

/// Splits a gateway's `[server-name@]host:port` into the name to send by SNI, if it has its own, and the address to dial.
pub(crate) fn split_server_name(gateway: &str) -> (Option<&str>, &str) {
    gateway.split_once('@').map_or((None, gateway), |(name, address)| (Some(name), address))
}

/// Reads a connection's first message, which is one line, and leaves whatever follows it in `stream`.
pub(crate) async fn read<T: DeserializeOwned>(stream: &mut (impl AsyncBufRead + Unpin)) -> io::Result<T> {
    let mut line = Vec::new();
    stream.take(MAX_FIRST_MESSAGE_BYTES).read_until(b'\n', &mut line).await?;
    decode(&line)
}

/// Writes a connection's first message, and flushes it.
pub(crate) async fn write(stream: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&encode(message)?).await?;
    stream.flush().await
}

/// The tunnel's first HTTP/2 stream, on which the gateway sends [`Probe`]s and the agent sends [`Echo`]es.
pub(crate) struct ControlStream {
    stream: TunnelStream,
    /// The bytes that have been read but not yet decoded.
    received: BytesMut,
}

impl ControlStream {
    pub(crate) fn new(send: SendStream<Bytes>, frames: RecvStream, budget: &Arc<TunnelBudget>) -> Self {
        Self { stream: TunnelStream::new(send, frames, budget.account(CONTROL_URI)), received: BytesMut::new() }
    }

    /// Receives the next message, or `None` at END_STREAM. It is cancel safe.
    pub(crate) async fn recv<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let (mut reader, _) = self.stream.split();
        loop {
            if let Some(end) = self.received.iter().position(|byte| *byte == b'\n') {
                return decode(&self.received.split_to(end + 1)).map(Some);
            }
            if self.received.len() >= MAX_CONTROL_MESSAGE_BYTES {
                return Err(incomplete_message());
            }
            let Some(data) = reader.recv().await? else { return Ok(None) };
            self.received.extend_from_slice(&data);
        }
    }

    /// Sends a message. It times out, because a peer that has left a whole flow-control window unread is broken.
    pub(crate) async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let (_, mut writer) = self.stream.split();
        timeout(READ_TIMEOUT, writer.send(encode(message)?.into())).await?
    }

    /// Sends END_STREAM.
    pub(crate) async fn finish(&mut self) -> io::Result<()> {
        let (_, mut writer) = self.stream.split();
        writer.finish().await
    }
}

fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}

fn decode<T: DeserializeOwned>(line: &[u8]) -> io::Result<T> {
    if !line.ends_with(b"\n") {
        return Err(incomplete_message());
    }
    // The parser's own error is dropped, because it can quote a token.
    serde_json::from_slice(line).map_err(|_| io::Error::other("a message was malformed"))
}

fn incomplete_message() -> io::Error {
    io::Error::other("a message was cut short, or was too large")
}

/// The limit on a connection's first message. It is small, because an unauthenticated peer may send an enrolment.
const MAX_FIRST_MESSAGE_BYTES: u64 = 16 << 10;
const MAX_CONTROL_MESSAGE_BYTES: usize = 128 << 10;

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
