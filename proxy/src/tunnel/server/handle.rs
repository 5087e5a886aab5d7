//! A tunnel as connections use it.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use h2::client::SendRequest;
use hookway_certs::rotation::Progress;
use hookway_cluster::Key;
use hyper::{Request, StatusCode};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::Instant;

use crate::io::copy::Urgency;
use crate::io::limiter::{AgentAtLimit, FairLimiter, FairPermit, LimitKey, LimitKind};
use crate::io::stream::{TunnelBudget, TunnelStream};
use crate::tunnel::protocol::{CHECK_HEADER, REASON_HEADER};

pub(crate) struct TunnelHandle {
    pub(crate) node: Key,
    /// How far its agent has come in a rotation.
    pub(super) progress: Mutex<Progress>,
    /// Its agent has been told to stop.
    pub(super) is_stopping: AtomicBool,
    peer: SocketAddr,
    since: Timestamp,
    requests: SendRequest<Bytes>,
    streams: Arc<FairLimiter>,
    /// How soon the session wants the connections to end. Dropping it tells the session that none is left.
    urgency: watch::Receiver<Urgency>,
}

/// What a connection asks of a tunnel.
pub(crate) struct StreamRequest {
    /// What the agent is to dial.
    pub(crate) address: SocketAddr,
    pub(crate) holder: LimitKey,
    pub(crate) is_check: bool,
    /// How long to wait while the holder has its share of the streams.
    pub(crate) wait_until: Instant,
}

/// A connection's place in a tunnel.
pub(crate) struct StreamPermit {
    link: Arc<TunnelHandle>,
    _stream: FairPermit,
}

impl TunnelHandle {
    pub(super) fn new(
        node: Key,
        peer: SocketAddr,
        requests: SendRequest<Bytes>,
        limit: usize,
        urgency: watch::Receiver<Urgency>,
    ) -> Self {
        Self {
            node,
            progress: Mutex::default(),
            is_stopping: false.into(),
            peer,
            since: Timestamp::now(),
            requests,
            streams: FairLimiter::new(LimitKind::Streams, limit),
            urgency,
        }
    }

    /// Has the agent dial. An agent that has frozen never answers, so the caller needs a deadline.
    pub(crate) async fn open(
        self: Arc<Self>,
        StreamRequest { address, holder, is_check, wait_until }: StreamRequest,
        budget: &Arc<TunnelBudget>,
    ) -> io::Result<(TunnelStream, StreamPermit)> {
        let budget = budget.account(holder.target.as_str());
        let permit = self.streams.acquire(holder, wait_until).await.map_err(io::Error::other)?;
        let request = Request::connect(address.to_string());
        let request = if is_check { request.header(CHECK_HEADER, "1") } else { request };
        let request = request.body(()).map_err(io::Error::other)?;
        let broke = |_| io::Error::other("the tunnel broke");
        let (response, send) =
            self.requests.clone().ready().await.map_err(broke)?.send_request(request, false).map_err(broke)?;
        let response = response.await.map_err(broke)?;
        let reason = || {
            let reason = response.headers().get(REASON_HEADER).and_then(|reason| reason.to_str().ok());
            reason.unwrap_or("refused").to_owned()
        };
        match response.status() {
            StatusCode::OK => Ok((
                TunnelStream::new(send, response.into_body(), budget),
                StreamPermit { link: self, _stream: permit },
            )),
            StatusCode::SERVICE_UNAVAILABLE => Err(io::Error::other(AgentAtLimit(reason()))),
            _ => Err(io::Error::other(reason())),
        }
    }

    pub(super) fn status(&self) -> Value {
        let since = format!("{:.0}", self.since);
        json!({"node": self.node, "address": self.peer, "since": since, "streams": self.streams.in_use()})
    }

    /// For `/status`: the targets that have their share of this tunnel's streams.
    pub(super) fn at_limit(&self) -> Vec<Value> {
        let mut holders = self.streams.status();
        for holder in &mut holders {
            holder["node"] = json!(self.node);
        }
        holders
    }
}

impl StreamPermit {
    pub(crate) fn urgency(&self) -> &watch::Receiver<Urgency> {
        &self.link.urgency
    }
}
