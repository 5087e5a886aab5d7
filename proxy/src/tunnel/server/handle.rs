//! The handle by which the rest of the gateway knows a tunnel.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use h2::RecvStream;
use h2::client::SendRequest;
use hookway_base::lock;
use hookway_certs::rotation::RotationProgress;
use hookway_cluster::Key;
use hookway_cluster::status::{ConnectedAgent, DialFailure, LimitStatus};
use hyper::{Response, StatusCode};
use k8s_openapi::jiff::Timestamp;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::dedicated::DedicatedPool;
use crate::io::copy::Urgency;
use crate::io::data_path::DataThread;
use crate::io::dial::{AgentDialError, FailureCause};
use crate::io::limiter::{FairLimiter, FairPermit, LimitKey, LimitKind};
use crate::tunnel::protocol::{DIAL_FAILURE_HEADER, REASON_HEADER};
use crate::tunnel::shield::{EndpointReport, REPORT_TIMEOUT, ShieldReport};

/// One tunnel, as the registry and the connections in it see it.
pub(crate) struct TunnelHandle {
    /// The node that the agent runs on.
    pub(crate) node: Key,
    /// The version that the agent says it has.
    pub(super) version: Option<String>,
    peer: SocketAddr,
    opened_at: Timestamp,
    thread: DataThread,
    pub(super) requests: SendRequest<Bytes>,
    /// It is `None` if the agent is of a release that opens no dedicated connections.
    pub(super) dedicated: Option<Arc<DedicatedPool>>,
    stream_limiter: Arc<FairLimiter>,
    /// How soon the session wants the connections closed. The drop of this receiver tells it that none is left.
    urgency: watch::Receiver<Urgency>,
    is_stopping: AtomicBool,
    /// How far the agent has come in a rotation of the CA.
    pub(super) progress: Mutex<RotationProgress>,
    /// Asks the session to send a probe now, with the latest order for the shield.
    pub(super) probe_request: Notify,
    /// The agent's latest report on the shield, and when it came. An agent of the first release sends none.
    pub(super) shield_report: Mutex<Option<(ShieldReport, Instant)>>,
}

/// What a tunnel's agent says about guarding one endpoint.
#[derive(Debug, PartialEq)]
pub(crate) enum ShieldAnswer {
    /// The agent is of a release that has no shield.
    CannotShield,
    /// It has said nothing about the endpoint lately.
    Silent,
    Reported(EndpointReport),
}

/// What a session knows about its tunnel when it puts that into use.
pub(super) struct TunnelFacts {
    pub(super) node: Key,
    pub(super) version: Option<String>,
    pub(super) peer: SocketAddr,
    pub(super) thread: DataThread,
    pub(super) max_streams: usize,
}

/// A connection's claim to one stream of a tunnel. The tunnel does not close by agreement while one exists.
#[derive(Clone)]
pub(crate) struct StreamPermit {
    tunnel: Arc<TunnelHandle>,
    _permit: Arc<FairPermit>,
}

impl StreamPermit {
    /// How soon the tunnel wants the connection closed.
    pub(crate) fn urgency(&self) -> &watch::Receiver<Urgency> {
        &self.tunnel.urgency
    }

    pub(super) fn tunnel_thread(&self) -> &DataThread {
        &self.tunnel.thread
    }
}

impl TunnelHandle {
    pub(super) fn new(
        TunnelFacts { node, version, peer, thread, max_streams }: TunnelFacts,
        requests: SendRequest<Bytes>,
        dedicated: Option<Arc<DedicatedPool>>,
        urgency: watch::Receiver<Urgency>,
    ) -> Self {
        Self {
            node,
            version,
            peer,
            opened_at: Timestamp::now(),
            thread,
            requests,
            dedicated,
            stream_limiter: FairLimiter::new(LimitKind::Streams, max_streams),
            urgency,
            is_stopping: AtomicBool::new(false),
            progress: Mutex::default(),
            probe_request: Notify::new(),
            shield_report: Mutex::default(),
        }
    }

    /// Takes one of the tunnel's streams for `key`, and waits until `deadline` if that has all that it may.
    pub(super) async fn acquire_permit(self: &Arc<Self>, key: LimitKey, deadline: Instant) -> io::Result<StreamPermit> {
        let permit = self.stream_limiter.acquire(key, deadline).await.map_err(io::Error::other)?;
        Ok(StreamPermit { tunnel: self.clone(), _permit: permit.into() })
    }

    /// What the agent has lately said about guarding `address`.
    pub(crate) fn shield_answer(&self, address: SocketAddr) -> ShieldAnswer {
        let Some((report, received_at)) = &*lock(&self.shield_report) else { return ShieldAnswer::CannotShield };
        let entry = report.get(&address).filter(|_| received_at.elapsed() < REPORT_TIMEOUT);
        entry.cloned().map_or(ShieldAnswer::Silent, ShieldAnswer::Reported)
    }

    /// Whether `address` would be refused another stream of this tunnel.
    pub(crate) fn is_full_for(&self, address: SocketAddr) -> bool {
        self.stream_limiter.status().iter().any(|limit| limit.endpoint == Some(address))
    }

    /// Whether the agent has been told to stop.
    pub(super) fn is_stopping(&self) -> bool {
        self.is_stopping.load(Relaxed)
    }

    pub(super) fn set_stopping(&self, is_stopping: bool) {
        self.is_stopping.store(is_stopping, Relaxed);
    }

    pub(super) fn status(&self) -> ConnectedAgent {
        ConnectedAgent {
            node: self.node.to_string(),
            version: self.version.clone(),
            address: self.peer.to_string(),
            since: format!("{:.0}", self.opened_at),
            streams: self.stream_limiter.in_use(),
        }
    }

    /// Lists the endpoints that would be refused another stream of this tunnel, for `/status`.
    pub(super) fn at_limit(&self) -> Vec<LimitStatus> {
        let mut limits = self.stream_limiter.status();
        for limit in &mut limits {
            limit.node = Some(self.node.to_string());
        }
        limits
    }
}

/// Reads from an agent's response why it refused a request.
pub(super) fn read_refusal(response: &Response<RecvStream>) -> AgentDialError {
    let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
    let cause = if response.status() == StatusCode::SERVICE_UNAVAILABLE {
        FailureCause::Limit(LimitKind::Connections)
    } else {
        FailureCause::Dial(header(DIAL_FAILURE_HEADER).map_or(DialFailure::Other, DialFailure::from_name))
    };
    AgentDialError { reason: header(REASON_HEADER).unwrap_or("refused").to_owned(), cause }
}
