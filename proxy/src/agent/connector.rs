//! Keeps a tunnel open to one gateway, and renews the agent's certificate when that is needed.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use hookway_base::limits::Backoff;
use hookway_certs::{Identity, KeyAndCsr};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tracing::info;

use super::context::AgentContext;
use super::credentials::BootstrapCredential;
use super::dialer::GatewayDialer;
use super::error::TunnelError;
use super::session::AgentSession;
use crate::tunnel::protocol::Enrolment;
use crate::tunnel::transport;

/// Connects to the gateway at `address`, and reconnects with a backoff. It returns at the drain, or once the gateway
/// has left `known_gateways` and has no tunnel.
pub(super) async fn run(
    context: Arc<AgentContext>,
    address: String,
    dialer: impl GatewayDialer,
    known_gateways: watch::Receiver<BTreeSet<String>>,
) {
    let mut connector = Connector { context: &context, address: &address, dialer, session: None, rejected: None };
    let mut backoff = Backoff::up_to(MAX_BACKOFF);
    let shutdown = &context.options.shutdown;
    while !shutdown.is_stopping() {
        if let Some(ended) = connector.session.take_if(|session| session.has_ended()) {
            // Only a tunnel that lasted, or whose gateway drained it, shows that the network path works.
            if ended.started.elapsed() > transport::READ_TIMEOUT * 2 || ended.gateway_state().draining {
                backoff.reset();
            }
            backoff.wait().await;
        }
        if connector.session.is_none() && !known_gateways.borrow().contains(&address) {
            info!(gateway = address, "no longer dialling a gateway that has left");
            context.gateways.remove(&address);
            return;
        }
        let began = Instant::now();
        let problem = connector.reconcile().await.err().map(|error| error.to_string());
        let has_failed = problem.is_some();
        context.gateways.set_problem(&address, problem);
        match &connector.session {
            Some(session) if !has_failed => {
                let _ = timeout(RENEWAL_CHECK_INTERVAL, session.changed()).await;
            }
            // When thousands of agents enrol at once, the gateway shares its time among them and finishes none. They
            // must come back at different times. No call depends on an agent that has no certificate yet.
            None if context.credentials.identity().is_none() && began.elapsed() > transport::HANDSHAKE_TIMEOUT / 2 => {
                let _ = timeout(MAX_ENROLMENT_PAUSE.mul_f32(fastrand::f32()), shutdown.draining()).await;
            }
            _ => backoff.wait().await,
        }
    }
    // A stopping agent opens no new tunnel, but the current one serves until the drain. Returning would retire it.
    shutdown.draining().await;
}

struct Connector<'a, D> {
    context: &'a Arc<AgentContext>,
    address: &'a str,
    dialer: D,
    session: Option<AgentSession>,
    /// A certificate of this agent's that the gateway wants replaced.
    rejected: Option<Identity>,
}

impl<D: GatewayDialer> Connector<'_, D> {
    /// Renews the certificate if that is needed. Then it opens a tunnel if there is none, or if the current one has an
    /// old certificate or leads to a draining gateway. The old tunnel serves until the new one is in use.
    async fn reconcile(&mut self) -> Result<(), TunnelError> {
        let credentials = &self.context.credentials;
        if let Some(session) = &self.session
            && session.gateway_state().wants_renewal
        {
            self.rejected = Some(session.identity.clone());
        }
        // A failed renewal is reported at the end, because the current certificate may still be good for a tunnel.
        let renewal = if credentials.needs_renewal(self.rejected.as_ref()) { self.enrol().await } else { Ok(()) };
        let Some(identity) = credentials.identity() else { return renewal };
        let is_up_to_date = |session: &AgentSession| session.identity == identity && !session.gateway_state().draining;
        if self.session.as_ref().is_some_and(is_up_to_date) {
            return renewal;
        }
        match self.open_session(identity).await {
            Ok(session) => {
                self.session = Some(session);
                renewal
            }
            // If both failed, the renewal's error is the likelier cause.
            Err(error) => renewal.and(Err(error)),
        }
    }

    /// Sends the gateway a CSR for a new key, and installs the certificate that it issues.
    async fn enrol(&self) -> Result<(), TunnelError> {
        let credentials = &self.context.credentials;
        let previous = credentials.identity();
        let KeyAndCsr { key_pem, csr_pem } = KeyAndCsr::generate().map_err(TunnelError::credentials)?;
        let bootstrap = credentials.read_bootstrap_credential().await.map_err(TunnelError::credentials)?;
        let (client_identity, token) = match bootstrap {
            Some(BootstrapCredential::Certificate(identity)) => (Some(identity), None),
            Some(BootstrapCredential::Token(token)) => (None, Some(token)),
            None => return Ok(()),
        };
        let enrolment = Enrolment { request: csr_pem, token, node: self.context.options.node_name.clone() };
        let verdict = self.dialer.enrol(client_identity.as_ref(), &enrolment).await?;
        let Some(certificate) = verdict.certificate else {
            return Err(TunnelError::EnrolmentRefused(verdict.refusal.unwrap_or_default()));
        };
        credentials.install(previous.as_ref(), certificate, key_pem).map_err(TunnelError::credentials)
    }

    async fn open_session(&mut self, identity: Identity) -> Result<AgentSession, TunnelError> {
        let assignment = self.context.tunnel_threads.assign();
        let mut opened = self.dialer.open_tunnel(&identity, &assignment.thread.runtime).await?;
        if let Some(reason) = opened.verdict.refusal.take() {
            self.rejected = if opened.verdict.renew { Some(identity) } else { None };
            return Err(TunnelError::Refused(reason));
        }
        AgentSession::start(self.context, self.address, opened, identity, assignment).await
    }
}

/// The longest pause between two dials. A restarted gateway makes its clients wait a few seconds for the agents to
/// reconnect, and this pause together with the dial must fit in that time.
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// The longest pause after an enrolment that has stalled.
const MAX_ENROLMENT_PAUSE: Duration = Duration::from_secs(30);
/// How often a connector with a working tunnel checks whether the certificate is due, or has been replaced.
const RENEWAL_CHECK_INTERVAL: Duration = Duration::from_secs(1);
