//! Serves one CONNECT request from a gateway: dials the endpoint, and copies bytes between it and the HTTP/2 stream.

use std::future::poll_fn;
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
use crate::io::copy::{CloseSignals, Copier, CopyOutcome, Urgency};
use crate::io::dial::{self, AgentDialError, FailureCause};
use crate::io::limiter::LimitKey;
use crate::io::stream::{TcpConnection, TunnelStream};
use crate::tunnel::protocol::{CHECK_HEADER, DIAL_FAILURE_HEADER, REASON_HEADER};

/// Serves `request` until its connection ends. `close_urgency` asks for the connection to be closed between two calls.
pub(super) async fn serve_connect(
    context: Arc<AgentContext>,
    request: Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
    close_urgency: watch::Receiver<Urgency>,
) {
    let Some(address) = requested_address(&request) else {
        return refuse(respond, FailureCause::Dial(DialFailure::Other), "expected CONNECT ip:port");
    };
    // A gateway's health check is neither logged nor counted, so it has no record.
    let is_health_check = request.headers().contains_key(CHECK_HEADER);
    let mut record =
        if is_health_check { None } else { Some(context.connection_metrics.start_record("tunnel", address.into())) };

    // An agent knows nothing of Services, so its limits are kept for each address.
    let key = Key::new(&address.to_string());
    let budget = context.options.budget.account(key.as_str());
    let _permit = match context.connection_limiter.try_acquire(LimitKey { group: key, endpoint: None }) {
        Ok(permit) => permit,
        Err(limit) => {
            refuse(respond, FailureCause::Limit(limit.kind), &limit.to_string());
            return finish_record(record, ConnectionOutcome::Refused(RefusalCode::Overloaded));
        }
    };

    let dialled = tokio::select! {
        dialled = dial_past_shield(&context, address) => dialled,
        _ = poll_fn(|cx| respond.poll_reset(cx)) => return finish_record(record, ConnectionOutcome::Abandoned),
    };
    if !is_health_check {
        let dials = if dialled.is_ok() { &context.successful_dials } else { &context.failed_dials };
        dials.increment(1);
    }
    let mut upstream = match dialled {
        Ok(upstream) => upstream,
        Err(error) => {
            refuse(respond, error.cause, &error.reason);
            return finish_record(record, ConnectionOutcome::DialFailed);
        }
    };
    let Ok(send) = respond.send_response(Response::new(()), false) else {
        return finish_record(record, ConnectionOutcome::Abandoned);
    };
    if let Some(record) = &mut record {
        record.set_upstream(UpstreamInfo { address, path: PathKind::Direct, node: None });
    }

    let mut client = TunnelStream::new(send, request.into_body(), budget);
    let uncounted = Traffic::default();
    let copier = Copier {
        traffic: record.as_ref().map_or(&uncounted, |record| &record.traffic),
        half_close_timeout: context.options.half_close_timeout,
        close_signals: CloseSignals { tunnel: Some(&close_urgency), ..CloseSignals::default() },
        observer: None,
    };
    match copier.run(&mut client, None, &mut upstream).await {
        Ok(CopyOutcome::Closed) => finish_record(record, ConnectionOutcome::Closed),
        Ok(CopyOutcome::ClosedBetweenCalls) => finish_record(record, ConnectionOutcome::Terminated),
        Err(error) => {
            finish_record(record, ConnectionOutcome::Broken);
            debug!("a connection broke: {error}");
            drop(upstream);
            sleep(RESET_DELAY).await;
        }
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

/// Refuses the CONNECT. The status and the headers give the `cause` for programs, and the `reason` for people.
fn refuse(mut respond: SendResponse<Bytes>, cause: FailureCause, reason: &str) {
    let response = Response::builder().header(REASON_HEADER, printable_ascii(reason, MAX_REASON_LENGTH));
    let response = match cause {
        FailureCause::Limit(_) => response.status(StatusCode::SERVICE_UNAVAILABLE),
        FailureCause::Dial(failure) => {
            response.status(StatusCode::BAD_GATEWAY).header(DIAL_FAILURE_HEADER, failure.as_str())
        }
    };
    if let Ok(response) = response.body(()) {
        let _ = respond.send_response(response, true);
    }
}

/// Writes the connection's line in the access log, which happens when its record is dropped.
fn finish_record(record: Option<AccessRecord>, outcome: ConnectionOutcome) {
    if let Some(mut record) = record {
        record.outcome = outcome;
    }
}

/// How long a broken connection's HTTP/2 stream is kept before it is reset. RST_STREAM discards the data that is still
/// queued, and that data may be the upstream's explanation, such as a TLS alert.
const RESET_DELAY: Duration = Duration::from_millis(20);
/// How long a dial takes before it counts as slow. A pod on this node answers far sooner.
const SLOW_DIAL: Duration = Duration::from_millis(100);
const MAX_REASON_LENGTH: usize = 200;
