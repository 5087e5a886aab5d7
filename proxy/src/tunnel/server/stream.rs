//! Having an agent dial an endpoint, on a stream of its tunnel or on a dedicated connection.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::OptionFuture;
use hyper::{Request, StatusCode};
use tokio::sync::SetOnce;
use tokio::time::Instant;

use super::dedicated::PooledConnection;
use super::handle::{StreamPermit, TunnelHandle, read_refusal};
use crate::io::data_path::DataThread;
use crate::io::limiter::LimitKey;
use crate::io::stream::{BudgetAccount, TunnelBudget, TunnelStream};
use crate::tunnel::protocol::{CHECK_HEADER, ConnectReply, ConnectRequest};

/// What a dial asks of a tunnel.
pub(crate) struct StreamRequest<'a> {
    /// The address that the agent is to dial.
    pub(crate) address: SocketAddr,
    /// What the stream counts against.
    pub(crate) limit_key: LimitKey,
    pub(crate) traffic: TrafficKind,
    pub(crate) early_bytes: Option<EarlyBytes<'a>>,
    /// Until when to wait, if `limit_key` already has all the streams that it may.
    pub(crate) permit_deadline: Instant,
}

/// What a connection is for, which decides whether it may share the tunnel's own TCP connection.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum TrafficKind {
    /// Admission or conversion calls. They are small and urgent, so they use the tunnel, which is always open.
    Calls,
    /// A gateway's own check. It uses the tunnel too, and the agent neither counts nor logs it.
    HealthCheck,
    /// Anything else, such as logs or a copy. It may be large, so it gets a dedicated connection if one can be had.
    Transfer,
}

/// The client's first bytes, which can follow the request without waiting for the reply. That saves a round trip.
#[derive(Clone, Copy)]
pub(crate) struct EarlyBytes<'a> {
    /// It is set when the client has sent them.
    pub(crate) first: &'a SetOnce<Bytes>,
    /// Whether the dial has no other attempt, which could deliver the same bytes again.
    pub(crate) is_only_attempt: bool,
}

/// A connection to an endpoint, whose socket an agent has.
pub(crate) struct AgentStream {
    pub(crate) carrier: Carrier,
    pub(crate) permit: StreamPermit,
    /// Whether the [`EarlyBytes`] have been sent.
    pub(crate) has_sent_first: bool,
}

/// What an [`AgentStream`]'s bytes travel in.
pub(crate) enum Carrier {
    /// An HTTP/2 stream of the tunnel.
    Shared(Box<TunnelStream>),
    Dedicated(Box<PooledConnection>, BudgetAccount),
}

impl AgentStream {
    /// The thread that reads and writes the carrier's socket.
    pub(crate) fn thread(&self) -> &DataThread {
        match &self.carrier {
            Carrier::Shared(_) => self.permit.tunnel_thread(),
            Carrier::Dedicated(pooled, _) => pooled.thread(),
        }
    }
}

impl TunnelHandle {
    /// Asks the agent to dial, and returns the stream to the endpoint.
    ///
    /// An agent that has frozen never answers, so the caller needs a deadline.
    pub(crate) async fn open_stream(
        self: Arc<Self>,
        request: StreamRequest<'_>,
        budget: &Arc<TunnelBudget>,
    ) -> io::Result<AgentStream> {
        let account = budget.account(request.limit_key.group.as_str());
        let permit = self.acquire_permit(request.limit_key.clone(), request.permit_deadline).await?;

        if let Some(pool) = self.dedicated.as_ref().filter(|_| request.traffic == TrafficKind::Transfer) {
            // Half of the dial's time is left for the tunnel.
            let wait = (request.permit_deadline.saturating_duration_since(Instant::now()) / 2).min(MAX_OPENING_TIME);
            if let Some(pooled) = pool.take(&permit, Instant::now() + wait).await {
                let mut has_sent_first = false;
                match connect_dedicated(&pooled, &request, &mut has_sent_first).await {
                    Ok(reply) => {
                        reply.into_result().map_err(io::Error::other)?;
                        return Ok(AgentStream {
                            carrier: Carrier::Dedicated(pooled.into(), account),
                            permit,
                            has_sent_first,
                        });
                    }
                    Err(error) if has_sent_first && !request.early_bytes.is_some_and(EarlyBytes::can_be_repeated) => {
                        return Err(error);
                    }
                    Err(_) => {}
                }
            }
            pool.count_fallback();
        }
        let (stream, has_sent_first) = self.connect_shared(&request, account).await?;
        Ok(AgentStream { carrier: Carrier::Shared(stream.into()), permit, has_sent_first })
    }

    /// Opens an HTTP/2 stream. It also returns whether it has sent the early bytes.
    async fn connect_shared(
        &self,
        request: &StreamRequest<'_>,
        account: BudgetAccount,
    ) -> io::Result<(TunnelStream, bool)> {
        let mut connect = Request::connect(request.address.to_string());
        if request.traffic == TrafficKind::HealthCheck {
            connect = connect.header(CHECK_HEADER, "1");
        }
        let connect = connect.body(()).map_err(io::Error::other)?;
        let broken = |_| io::Error::other("the tunnel broke");
        let (response, mut send) =
            self.requests.clone().ready().await.map_err(broken)?.send_request(connect, false).map_err(broken)?;
        let mut response = pin!(response);
        let (response, has_sent_first) = tokio::select! {
            biased;
            Some(Some(first)) = OptionFuture::from(request.early_bytes.map(EarlyBytes::wait)) => {
                // This fails only on a stream that has ended, and the response says why.
                let _ = send.send_data(first, false);
                (response.await, true)
            }
            response = &mut response => (response, false),
        };
        let response = response.map_err(broken)?;
        if response.status() != StatusCode::OK {
            return Err(io::Error::other(read_refusal(&response)));
        }
        Ok((TunnelStream::new(send, response.into_body(), account), has_sent_first))
    }
}

impl EarlyBytes<'_> {
    /// Waits for the bytes. It returns `None` if they must not be sent before an attempt has won.
    async fn wait(self) -> Option<Bytes> {
        let first = self.first.wait().await;
        (self.is_only_attempt || self.can_be_repeated()).then(|| first.clone())
    }

    /// Whether the bytes begin a TLS handshake. A server that is sent those in vain has done nothing.
    fn can_be_repeated(self) -> bool {
        self.first.get().is_some_and(|first| first.starts_with(&TLS_HANDSHAKE_RECORD))
    }
}

/// Sends the request on a dedicated connection, and returns the agent's reply. An error means that the connection broke.
async fn connect_dedicated(
    pooled: &PooledConnection,
    request: &StreamRequest<'_>,
    has_sent_first: &mut bool,
) -> io::Result<ConnectReply> {
    let connection = pooled.connection();
    connection.send_message(&ConnectRequest { address: request.address }).await?;
    tokio::select! {
        biased;
        Some(Some(first)) = OptionFuture::from(request.early_bytes.map(EarlyBytes::wait)) => {
            *has_sent_first = true;
            connection.send_data(first).await?;
            connection.recv_message().await
        }
        reply = connection.recv_message() => reply,
    }
}

/// The longest wait for a dedicated connection. It allows for a link of 300 ms, or for one lost SYN.
const MAX_OPENING_TIME: Duration = Duration::from_millis(1500);
/// The content type of a handshake record, and the first byte of every version of TLS.
const TLS_HANDSHAKE_RECORD: [u8; 2] = [22, 3];
