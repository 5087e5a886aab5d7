//! One tunnel at the agent: echoing probes, and dialling what the gateway asks for.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::join;
use h2::RecvStream;
use h2::server::SendResponse;
use hookway_base::race::plain_words;
use hookway_base::text::printable_ascii;
use hookway_certs::Pair;
use hookway_cluster::Key;
use hookway_cluster::status::{DialFailure, PathKind, RefusalCode};
use hyper::{Method, Request, Response, StatusCode};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::{debug, info};

use super::Agent;
use super::state::Teller;
use crate::io::access_log::{AccessRecord, ConnectionOutcome, Traffic, UpstreamInfo};
use crate::io::copy::{CloseSignals, Copier, CopyOutcome, Urgency};
use crate::io::dial::{self, AgentDialError, FailureCause};
use crate::io::limiter::LimitKey;
use crate::io::stream::{TcpConnection, TunnelStream};
use crate::tunnel::protocol::{CHECK_HEADER, ControlStream, DIAL_FAILURE_HEADER, Echo, Probe, REASON_HEADER};
use crate::tunnel::transport::{self, TunnelTransport};

/// A tunnel that the gateway is using. Dropping this retires it: it takes nothing new, and ends with its connections.
pub(super) struct Tunnel {
    pub(super) pair: Pair,
    pub(super) since: Instant,
    heard: watch::Receiver<Heard>,
    _wanted: DropGuard,
}

/// What the gateway last said.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Heard {
    in_use: bool,
    pub(super) draining: bool,
    pub(super) renew: bool,
}

impl Tunnel {
    /// Returns once the gateway is sending connections this way.
    pub(super) async fn start(
        agent: &Arc<Agent>,
        address: &str,
        stream: impl TunnelTransport,
        pair: Pair,
    ) -> Result<Self, String> {
        let ((sender, mut heard), retired) = (watch::channel(Heard::default()), CancellationToken::new());
        let end = End {
            agent: agent.clone(),
            address: address.into(),
            heard: sender,
            retired: retired.clone(),
            arrivals: Arc::default(),
            urgency: watch::Sender::default(),
        };
        let wanted = retired.drop_guard();
        let (shutdown, (report, outcome)) = (agent.options.shutdown.clone(), tokio::sync::oneshot::channel());
        let serving = async move {
            let result = tokio::select! {
                result = end.serve(stream) => result,
                () = shutdown.cut() => Ok(()),
            };
            let problem =
                result.err().map_or("it closed the tunnel".into(), |error| format!("the tunnel broke: {error}"));
            end.note_use(false, Some(&problem));
            let _ = report.send(problem);
        };
        {
            let _entered = agent.data_path.enter();
            agent.options.shutdown.spawn_support(serving);
        }
        let in_use =
            timeout(transport::HANDSHAKE_TIMEOUT * 2, heard.wait_for(|heard| heard.in_use).map(|seen| seen.is_ok()))
                .await;
        match in_use {
            Ok(true) => Ok(Self { pair, since: Instant::now(), heard, _wanted: wanted }),
            Ok(false) => Err(outcome.await.unwrap_or_default()),
            Err(_) => Err("it did not start to use the tunnel".into()),
        }
    }

    pub(super) fn heard(&self) -> Heard {
        *self.heard.borrow()
    }

    pub(super) fn has_ended(&self) -> bool {
        !self.heard().in_use
    }

    /// Completes when the gateway says something new, or the tunnel ends.
    pub(super) async fn news(&self) {
        let (before, mut heard) = (self.heard(), self.heard.clone());
        let _ = heard.wait_for(|now| *now != before || !now.in_use).await;
    }
}

struct End {
    agent: Arc<Agent>,
    address: String,
    heard: watch::Sender<Heard>,
    retired: CancellationToken,
    arrivals: Arc<Notify>,
    /// Asks the tunnel's connections to end, for a gateway of a release that does not do so itself.
    urgency: watch::Sender<Urgency>,
}

impl End {
    async fn serve(&self, stream: impl TunnelTransport) -> io::Result<()> {
        let options = &self.agent.options;
        let mut connection = transport::server_handshake(stream, options.streams, self.arrivals.clone()).await?;
        let first = connection.accept().await.ok_or(io::ErrorKind::UnexpectedEof)?;
        let (request, mut respond) = first.map_err(io::Error::other)?;
        let send = respond.send_response(Response::new(()), false).map_err(io::Error::other)?;
        drop(respond);
        let mut echoing = Box::pin(self.echo(ControlStream::new(send, request.into_body(), &options.budget)).fuse());
        loop {
            tokio::select! {
                biased;
                accepted = connection.accept() => {
                    let Some((request, respond)) = accepted.transpose().map_err(io::Error::other)? else { return Ok(()) };
                    let carrying = carry(self.agent.clone(), request, respond, self.urgency.subscribe());
                    options.shutdown.spawn_until_cut(carrying);
                }
                result = &mut echoing => result.map(|()| connection.graceful_shutdown())?,
            }
        }
    }

    /// Returns when the gateway has no connection left here, and will send no more.
    async fn echo(&self, mut control: ControlStream) -> io::Result<()> {
        let Agent { options, credentials, .. } = &*self.agent;
        let mut echo = Echo { streams: options.streams, ..Echo::default() };
        let mut gateway_ends_connections = false;
        loop {
            echo.pad.clear();
            tokio::select! {
                biased;
                () = options.shutdown.stopping(), if !echo.stopping => echo.stopping = true,
                () = options.shutdown.draining(), if !echo.draining => echo.draining = true,
                () = options.shutdown.closing(), if !echo.closing => echo.closing = true,
                () = self.retired.cancelled(), if !echo.draining => echo.draining = true,
                probe = control.recv::<Probe>() => {
                    let Some(probe) = probe? else { return control.finish().await };
                    gateway_ends_connections = probe.ends_connections;
                    echo.pad = self.hear(probe);
                }
                // On a slow link a probe waits behind data, and the gateway would hear nothing meanwhile.
                _ = join(sleep(transport::PROBE_INTERVAL * 3 / 2), self.arrivals.notified()) => {}
            }
            if echo.closing && !gateway_ends_connections {
                self.urgency.send_replace(Urgency::AtNextPause);
            }
            echo.trusts = credentials.trust().fingerprints();
            control.send(&echo).await?;
        }
    }

    /// Returns the padding, to send back.
    fn hear(&self, Probe { pad, in_use, draining, renew, trust, .. }: Probe) -> String {
        if let Some(trust) = trust {
            self.agent.credentials.remember(|memory| memory.learn(Teller::Gateway(&self.address), trust));
        }
        self.note_use(in_use, None);
        self.heard.send_if_modified(|heard| std::mem::replace(heard, Heard { in_use, draining, renew }) != *heard);
        pad
    }

    fn note_use(&self, in_use: bool, problem: Option<&str>) {
        if !self.heard.send_if_modified(|heard| std::mem::replace(&mut heard.in_use, in_use) != in_use) {
            return;
        }
        self.agent.update(|gateways| {
            let standing = gateways.entry(self.address.clone()).or_default();
            standing.tunnels = if in_use { standing.tunnels + 1 } else { standing.tunnels.saturating_sub(1) };
            match (in_use, standing.tunnels) {
                (true, 1) => info!(gateway = self.address, "connected"),
                (false, 0) => {
                    let problem = standing.problem.insert(problem.unwrap_or("it stopped using the tunnel").into());
                    info!(gateway = self.address, "disconnected: {problem}");
                }
                _ => {}
            }
        });
    }
}

async fn carry(
    agent: Arc<Agent>,
    request: Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
    urgency: watch::Receiver<Urgency>,
) {
    let authority = request.uri().authority().filter(|_| request.method() == Method::CONNECT);
    let Some(address) = authority.and_then(|target| target.as_str().parse::<SocketAddr>().ok()) else {
        return refuse(respond, FailureCause::Dial(DialFailure::Other), "expected CONNECT ip:port");
    };
    let is_check = request.headers().contains_key(CHECK_HEADER);
    let mut access = (!is_check).then(|| agent.totals.start_record("tunnel", address.into()));
    let target = Key::global(&address.to_string());
    let budget = agent.options.budget.account(target.as_str());
    let _permit = match agent.connections.try_acquire(LimitKey { group: target, endpoint: None }) {
        Ok(permit) => permit,
        Err(reached) => {
            refuse(respond, FailureCause::Limit(reached.kind), &reached.to_string());
            return conclude(access, ConnectionOutcome::Refused(RefusalCode::Overloaded));
        }
    };
    let dialled = tokio::select! {
        dialled = connect(&agent, address) => dialled,
        _ = poll_fn(|cx| respond.poll_reset(cx)) => return conclude(access, ConnectionOutcome::Abandoned),
    };
    if !is_check {
        let dials = if dialled.is_ok() { &agent.connected } else { &agent.failed };
        dials.increment(1);
    }
    let mut backend = match dialled {
        Ok(backend) => backend,
        Err(error) => {
            refuse(respond, error.cause, &error.reason);
            return conclude(access, ConnectionOutcome::DialFailed);
        }
    };
    let Ok(send) = respond.send_response(Response::new(()), false) else {
        return conclude(access, ConnectionOutcome::Abandoned);
    };
    if let Some(access) = &mut access {
        access.set_upstream(UpstreamInfo { address, path: PathKind::Direct, node: None });
    }
    let mut client = TunnelStream::new(send, request.into_body(), budget);
    let uncounted = Traffic::default();
    let traffic = access.as_ref().map_or(&uncounted, |access| &access.traffic);
    let relay = Copier {
        traffic,
        half_close_timeout: agent.options.half_close_timeout,
        close_signals: CloseSignals { tunnel: Some(&urgency), ..CloseSignals::default() },
    };
    let relayed = relay.run(&mut client, None, &mut backend).await;
    let result = match relayed {
        Ok(CopyOutcome::Closed) => ConnectionOutcome::Closed,
        Ok(CopyOutcome::ClosedBetweenCalls) => ConnectionOutcome::Terminated,
        Err(_) => ConnectionOutcome::Broken,
    };
    conclude(access, result);
    if let Err(error) = relayed {
        debug!("a connection broke: {error}");
        drop(backend);
        // A reset discards what is still queued, and that may be the backend's explanation.
        sleep(Duration::from_millis(20)).await;
    }
}

fn conclude(access: Option<AccessRecord>, outcome: ConnectionOutcome) {
    if let Some(mut access) = access {
        access.outcome = outcome;
    }
}

fn refuse(mut respond: SendResponse<Bytes>, cause: FailureCause, reason: &str) {
    let refusal = Response::builder().header(REASON_HEADER, printable_ascii(reason, 200));
    let refusal = match cause {
        FailureCause::Limit(_) => refusal.status(StatusCode::SERVICE_UNAVAILABLE),
        FailureCause::Dial(failure) => {
            refusal.status(StatusCode::BAD_GATEWAY).header(DIAL_FAILURE_HEADER, failure.as_str())
        }
    };
    drop(refusal.body(()).map(|refusal| respond.send_response(refusal, true)));
}

/// The agent keeps its own guard: its host's loopback and link-local addresses are not the gateway's to give away.
async fn connect(agent: &Agent, address: SocketAddr) -> Result<TcpConnection, AgentDialError> {
    let failed = |failure, reason| AgentDialError { reason, cause: FailureCause::Dial(failure) };
    let options = &agent.options;
    if !(address.ip().is_loopback() && address.port() == options.kubelet_port) {
        options.guard.check(address, false).map_err(|reason| failed(DialFailure::Other, reason))?;
    }
    let connected = timeout(dial::DIAL_TIMEOUT, dial::connect(address, options.mark))
        .await
        .map_err(|_| failed(DialFailure::Timeout, "no answer".into()))?;
    connected.and_then(TcpConnection::new).map_err(|error| failed(error.kind().into(), plain_words(&error)))
}
