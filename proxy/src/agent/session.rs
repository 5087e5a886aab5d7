//! The agent's end of one tunnel. The agent is the HTTP/2 server: it echoes the gateway's probes on the first stream,
//! and serves a request for a connection on each further one.

use std::io;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::join;
use hookway_certs::Identity;
use hyper::Response;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::context::AgentContext;
use super::dedicated::DedicatedOpener;
use super::dialer::OpenedTunnel;
use super::error::TunnelError;
use super::forward::serve_connect;
use super::state::TrustSource;
use crate::io::copy::Urgency;
use crate::io::data_path::ThreadAssignment;
use crate::tunnel::protocol::{ControlStream, DEDICATED_URI, Echo, Probe};
use crate::tunnel::transport::{self, TunnelTransport};

/// A handle to a tunnel that its gateway has started to use.
///
/// Dropping the handle retires the tunnel: the gateway sends no new connections, and closes it after the open ones.
pub(super) struct AgentSession {
    /// The certificate with which the tunnel was opened.
    pub(super) identity: Identity,
    /// When the gateway started to use the tunnel.
    pub(super) started: Instant,
    gateway_state: watch::Receiver<GatewayState>,
    _retire_on_drop: DropGuard,
}

/// What the gateway said in its latest probe.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct GatewayState {
    /// The gateway sends connections through this tunnel. This also becomes false when the tunnel ends.
    in_use: bool,
    /// The gateway is stopping, so the agent should open a tunnel to its successor.
    pub(super) draining: bool,
    /// The gateway wants the agent to replace its certificate.
    pub(super) wants_renewal: bool,
}

impl AgentSession {
    /// Starts serving a tunnel on the thread of `assignment`, and returns once the gateway at `address` is using it.
    pub(super) async fn start(
        context: &Arc<AgentContext>,
        address: &str,
        OpenedTunnel { stream, dedicated_dialer, .. }: OpenedTunnel<impl TunnelTransport>,
        identity: Identity,
        assignment: ThreadAssignment,
    ) -> Result<Self, TunnelError> {
        let (state_sender, mut gateway_state) = watch::channel(GatewayState::default());
        let (end_sender, end) = oneshot::channel();
        let retired = CancellationToken::new();
        let retire_on_drop = retired.clone().drop_guard();
        let ended = CancellationToken::new();
        let task = SessionTask {
            dedicated: dedicated_dialer.map(|dialer| DedicatedOpener::new(context.clone(), dialer, ended.clone())),
            _end_on_drop: ended.drop_guard(),
            context: context.clone(),
            gateway_address: address.into(),
            gateway_state: state_sender,
            retired,
            bytes_received: Arc::default(),
            close_urgency: watch::Sender::default(),
        };
        {
            let runtime = assignment.thread.runtime.clone();
            let _entered = runtime.enter();
            context.options.shutdown.spawn_support(async move {
                let _ = end_sender.send(task.run(stream).await);
                drop(assignment);
            });
        }
        // The wait fails if the task ends first, and the task then says why.
        let becomes_used = gateway_state.wait_for(|state| state.in_use).map(|result| result.is_ok());
        match timeout(transport::HANDSHAKE_TIMEOUT * 2, becomes_used).await {
            Ok(true) => Ok(Self { identity, started: Instant::now(), gateway_state, _retire_on_drop: retire_on_drop }),
            Ok(false) => Err(end.await.unwrap_or(TunnelError::Closed)),
            Err(_) => Err(TunnelError::NeverUsed),
        }
    }

    pub(super) fn gateway_state(&self) -> GatewayState {
        *self.gateway_state.borrow()
    }

    /// Whether the tunnel has closed, or the gateway has stopped using it.
    pub(super) fn has_ended(&self) -> bool {
        !self.gateway_state().in_use
    }

    /// Completes when the gateway's state changes, or the tunnel has ended.
    pub(super) async fn changed(&self) {
        let before = self.gateway_state();
        let _ = self.gateway_state.clone().wait_for(|state| *state != before || !state.in_use).await;
    }
}

/// The task that serves a tunnel. It outlives the [`AgentSession`] for as long as connections are open.
struct SessionTask {
    context: Arc<AgentContext>,
    gateway_address: String,
    gateway_state: watch::Sender<GatewayState>,
    /// Cancelled when the [`AgentSession`] is dropped.
    retired: CancellationToken,
    /// Notified whenever bytes arrive from the gateway, on any stream.
    bytes_received: Arc<Notify>,
    /// Asks the tunnel's connections to close. It is used only with a gateway of a release that does not close them
    /// itself when the agent stops.
    close_urgency: watch::Sender<Urgency>,
    dedicated: Option<Arc<DedicatedOpener>>,
    /// Ends the tunnel's dedicated connections when the task ends.
    _end_on_drop: DropGuard,
}

impl SessionTask {
    /// Serves the tunnel until it ends, and returns why it did.
    async fn run(self, stream: impl TunnelTransport) -> TunnelError {
        let result = tokio::select! {
            result = self.serve(stream) => result,
            () = self.context.options.shutdown.aborted() => Ok(()),
        };
        let reason = match result {
            Ok(()) => TunnelError::Closed,
            Err(error) => TunnelError::Broken(error),
        };
        let last_state = *self.gateway_state.borrow();
        self.set_gateway_state(GatewayState { in_use: false, ..last_state }, &reason);
        reason
    }

    async fn serve(&self, stream: impl TunnelTransport) -> io::Result<()> {
        let options = &self.context.options;
        let mut connection = transport::server_handshake(stream, options.streams, self.bytes_received.clone()).await?;

        // The gateway's first request opens the control stream.
        let first = connection.accept().await.ok_or(io::ErrorKind::UnexpectedEof)?;
        let (request, mut respond) = first.map_err(io::Error::other)?;
        let send = respond.send_response(Response::new(()), false).map_err(io::Error::other)?;
        drop(respond);
        let control = ControlStream::new(send, request.into_body(), &options.budget);

        let mut echoing = Box::pin(self.echo_probes(control).fuse());
        loop {
            tokio::select! {
                biased;
                accepted = connection.accept() => {
                    let Some(accepted) = accepted else { return Ok(()) };
                    let (request, respond) = accepted.map_err(io::Error::other)?;
                    if let Some(opener) = self.dedicated.as_ref().filter(|_| request.uri() == DEDICATED_URI) {
                        opener.start(&request, respond);
                        continue;
                    }
                    let urgency = self.close_urgency.subscribe();
                    options.shutdown.spawn_connection(serve_connect(self.context.clone(), request, respond, urgency));
                }
                result = &mut echoing => {
                    result?;
                    connection.graceful_shutdown();
                }
            }
        }
    }

    /// Sends an echo for each probe, and one at each stage of the agent's shutdown. It returns when the gateway ends
    /// the control stream, which means that it has no connection left in this tunnel and will send no more.
    async fn echo_probes(&self, mut control: ControlStream) -> io::Result<()> {
        let AgentContext { options, credentials, shield, .. } = &*self.context;
        let version = Some(env!("CARGO_PKG_VERSION").into());
        let mut echo =
            Echo { streams: options.streams, version, dedicated: self.dedicated.is_some(), ..Echo::default() };
        let mut gateway_ends_connections = false;
        let shield_order = shield.order_slot();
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
                    if let Some(roots) = probe.trust {
                        credentials.update_trust(TrustSource::Gateway(&self.gateway_address), roots);
                    }
                    // The order is taken first, because the new state can make the connector retire an older tunnel.
                    shield_order.set(probe.shield.filter(|_| probe.in_use && !echo.draining));
                    let Probe { in_use, draining, renew: wants_renewal, .. } = probe;
                    let state = GatewayState { in_use, draining, wants_renewal };
                    self.set_gateway_state(state, &TunnelError::NoLongerUsed);
                    gateway_ends_connections = probe.ends_connections;
                    echo.pad = probe.pad;
                }
                // On a slow link a probe can be queued behind data. While one is overdue and bytes still arrive, send
                // an echo anyway, so that the gateway does not take the tunnel for dead.
                _ = join(sleep(transport::PROBE_INTERVAL * 3 / 2), self.bytes_received.notified()) => {}
            }
            if echo.closing && !gateway_ends_connections {
                self.close_urgency.send_replace(Urgency::AtNextPause);
            }
            if echo.draining {
                shield_order.set(None);
            }
            echo.shield = Some(shield.report());
            echo.trusts = credentials.trust_bundle().fingerprints();
            control.send(&echo).await?;
        }
    }

    /// Publishes `state` to the [`AgentSession`], and tells the table of gateways if the tunnel has come into use or
    /// gone out of it. In the second case, `reason_if_unused` is reported as the cause.
    fn set_gateway_state(&self, state: GatewayState, reason_if_unused: &TunnelError) {
        let previous = *self.gateway_state.borrow();
        if state == previous {
            return;
        }
        match (previous.in_use, state.in_use) {
            (false, true) => self.context.gateways.add_tunnel(&self.gateway_address),
            (true, false) => self.context.gateways.remove_tunnel(&self.gateway_address, reason_if_unused),
            _ => {}
        }
        // The connector is told last. It may then remove the gateway from the table, which this must not undo.
        self.gateway_state.send_replace(state);
    }
}
