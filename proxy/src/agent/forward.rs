//! Serves a gateway's request for one connection: dials the endpoint, and copies bytes between it and the gateway.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use h2::RecvStream;
use h2::server::SendResponse;
use hookway_base::text::{describe_io_error, printable_ascii};
use hookway_cluster::Key;
use hookway_cluster::status::{DialFailure, PathKind, RefusalCode};
use hyper::{Method, Request, Response, StatusCode};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::debug;

use super::context::AgentContext;
use super::options::AgentOptions;
use crate::io::access_log::{AccessRecord, ConnectionOutcome, Traffic, UpstreamInfo};
use crate::io::copy::{CloseSignals, Copier, CopyOutcome, FirstBytes, Urgency};
use crate::io::dial::{self, AgentDialError, FailureCause};
use crate::io::limiter::{FairPermit, LimitKey};
use crate::io::stream::{BudgetAccount, Stream, TcpConnection, TunnelStream};
use crate::tunnel::protocol::{CHECK_HEADER, DIAL_FAILURE_HEADER, MAX_REASON_BYTES, REASON_HEADER};

/// A connection to an endpoint that has been made for a gateway. Dropping it writes its line in the access log.
pub(super) struct Upstream {
    socket: TcpConnection,
    /// An agent knows nothing of Services, so its limits are kept for each address.
    limit_group: Key,
    /// A gateway's health check is neither logged nor counted, so it has no record.
    record: Option<AccessRecord>,
    _permit: FairPermit,
}

/// Why there is no [`Upstream`].
pub(super) enum NotConnected {
    Refused(AgentDialError),
    /// The gateway stopped waiting.
    Abandoned,
}

/// Serves a CONNECT `request` in a tunnel until its connection ends.
///
/// `close_urgency` asks for the connection to be closed between two calls.
pub(super) async fn serve_connect(
    context: Arc<AgentContext>,
    request: Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
    close_urgency: watch::Receiver<Urgency>,
) {
    let Some(address) = requested_address(&request) else {
        let cause = FailureCause::Dial(DialFailure::Other);
        return refuse(respond, &AgentDialError { reason: "expected CONNECT ip:port".into(), cause });
    };
    let is_health_check = request.headers().contains_key(CHECK_HEADER);
    let abandoned = poll_fn(|cx| respond.poll_reset(cx).map(drop));
    let mut upstream = match connect(&context, address, is_health_check, abandoned).await {
        Ok(upstream) => upstream,
        Err(NotConnected::Refused(error)) => return refuse(respond, &error),
        Err(NotConnected::Abandoned) => return,
    };
    let Ok(send) = respond.send_response(Response::new(()), false) else { return };

    let mut client = TunnelStream::new(send, request.into_body(), upstream.budget_account(&context));
    let close_signals = CloseSignals { tunnel: Some(&close_urgency), ..CloseSignals::default() };
    let copied = upstream.copy(&context, &mut client, close_signals).await;
    upstream.finish(&copied);
    if copied.is_err() {
        sleep(RESET_DELAY).await;
    }
}

/// Connects to `address` within the agent's limits, unless `abandoned` completes first.
pub(super) async fn connect(
    context: &AgentContext,
    address: SocketAddr,
    is_health_check: bool,
    abandoned: impl Future<Output = ()>,
) -> Result<Upstream, NotConnected> {
    let mut record = (!is_health_check).then(|| context.connection_metrics.start_record("tunnel", address.into()));
    let limit_group = Key::new(&address.to_string());
    let permit = context.connection_limiter.try_acquire(LimitKey { group: limit_group.clone(), endpoint: None });
    let permit = permit.map_err(|limit| {
        set_outcome(&mut record, ConnectionOutcome::Refused(RefusalCode::Overloaded));
        NotConnected::Refused(AgentDialError { reason: limit.to_string(), cause: FailureCause::Limit(limit.kind) })
    })?;

    set_outcome(&mut record, ConnectionOutcome::Abandoned);
    let dialled = tokio::select! {
        dialled = dial_past_shield(context, address) => dialled,
        () = abandoned => return Err(NotConnected::Abandoned),
    };
    if !is_health_check {
        let dials = if dialled.is_ok() { &context.successful_dials } else { &context.failed_dials };
        dials.increment(1);
    }
    let socket = dialled.map_err(|error| {
        set_outcome(&mut record, ConnectionOutcome::DialFailed);
        NotConnected::Refused(error)
    })?;
    if let Some(record) = &mut record {
        record.set_upstream(UpstreamInfo { address, path: PathKind::Direct, node: None });
    }
    Ok(Upstream { socket, limit_group, record, _permit: permit })
}

impl Upstream {
    /// The account for the data that waits for this endpoint to read it.
    pub(super) fn budget_account(&self, context: &AgentContext) -> BudgetAccount {
        context.options.budget.account(self.limit_group.as_str())
    }

    /// Copies bytes between the gateway's `client` and the endpoint, until the connection ends.
    pub(super) async fn copy(
        &mut self,
        context: &AgentContext,
        client: &mut impl Stream,
        close_signals: CloseSignals<'_>,
    ) -> io::Result<CopyOutcome> {
        // Only a shutdown keeps `finish` from replacing this.
        set_outcome(&mut self.record, ConnectionOutcome::Terminated);
        let uncounted = Traffic::default();
        let traffic = self.record.as_ref().map_or(&uncounted, |record| &record.traffic);
        let copier =
            Copier { traffic, half_close_timeout: context.options.half_close_timeout, close_signals, observer: None };
        copier.run(client, FirstBytes::Unread, &mut self.socket).await
    }

    /// Closes the socket, and logs how the copying ended.
    pub(super) fn finish(mut self, copied: &io::Result<CopyOutcome>) {
        let outcome = match copied {
            Ok(CopyOutcome::Closed) => ConnectionOutcome::Closed,
            Ok(CopyOutcome::ClosedBetweenCalls) => ConnectionOutcome::Terminated,
            Err(error) => {
                debug!("a connection broke: {error}");
                ConnectionOutcome::Broken
            }
        };
        set_outcome(&mut self.record, outcome);
    }
}

/// Returns the address in `CONNECT ip:port`, or `None` for any other request.
fn requested_address(request: &Request<RecvStream>) -> Option<SocketAddr> {
    if request.method() != Method::CONNECT {
        return None;
    }
    request.uri().authority()?.as_str().parse().ok()
}

/// Connects to `address`, and tells the shield if that is slow or fails, since the gateway then needs another path.
async fn dial_past_shield(context: &AgentContext, address: SocketAddr) -> Result<TcpConnection, AgentDialError> {
    let mut dialling = pin!(dial_endpoint(&context.options, address));
    let prompt = timeout(SLOW_DIAL, &mut dialling).await;
    if !matches!(prompt, Ok(Ok(_))) {
        context.shield.doubt(address);
    }
    match prompt {
        Ok(dialled) => dialled,
        Err(_) => dialling.await,
    }
}

/// Connects to `address`, or returns the reason to give to the gateway.
///
/// The agent applies its own deny list, so that no gateway can reach this host's loopback or link-local addresses. The
/// kubelet's port is the one exception.
async fn dial_endpoint(options: &AgentOptions, address: SocketAddr) -> Result<TcpConnection, AgentDialError> {
    let dial_error = |failure, reason| AgentDialError { reason, cause: FailureCause::Dial(failure) };
    let is_local_kubelet = address.ip().is_loopback() && address.port() == options.kubelet_port;
    if !is_local_kubelet {
        options.guard.check(address, false).map_err(|reason| dial_error(DialFailure::Other, reason))?;
    }
    let Ok(connected) = timeout(dial::DIAL_TIMEOUT, dial::connect(address, options.mark)).await else {
        return Err(dial_error(DialFailure::Timeout, "no answer".into()));
    };
    connected.and_then(TcpConnection::new).map_err(|error| dial_error(error.kind().into(), describe_io_error(&error)))
}

/// Refuses a request in a tunnel. The status and the headers give the cause for programs, and the reason for people.
pub(super) fn refuse(mut respond: SendResponse<Bytes>, error: &AgentDialError) {
    let response = Response::builder().header(REASON_HEADER, printable_ascii(&error.reason, MAX_REASON_BYTES));
    let response = match error.cause {
        FailureCause::Limit(_) => response.status(StatusCode::SERVICE_UNAVAILABLE),
        FailureCause::Dial(failure) => {
            response.status(StatusCode::BAD_GATEWAY).header(DIAL_FAILURE_HEADER, failure.as_str())
        }
    };
    if let Ok(response) = response.body(()) {
        let _ = respond.send_response(response, true);
    }
}

fn set_outcome(record: &mut Option<AccessRecord>, outcome: ConnectionOutcome) {
    if let Some(record) = record {
        record.outcome = outcome;
    }
}

/// How long a broken connection's HTTP/2 stream is kept before it is reset. RST_STREAM discards the data that is still
/// queued, and that data may be the upstream's explanation, such as a TLS alert.
const RESET_DELAY: Duration = Duration::from_millis(20);
/// How long a dial takes before it counts as slow. A pod on this node answers far sooner.
const SLOW_DIAL: Duration = Duration::from_millis(100);
