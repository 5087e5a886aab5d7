//! The life of one tunnel at the gateway: probing it, putting it into use, and ending it.

#[cfg(test)]
pub(crate) mod tests;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::future::OptionFuture;
use h2::client::SendRequest;
use hookway_base::lock;
use hookway_base::text::printable_ascii;
use hookway_certs::rotation::RotationProgress;
use hookway_certs::{CertState, TrustBundle, VerifiedAgent};
use hookway_cluster::Node;
use hyper::Request;
use rustls::pki_types::CertificateDer;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::{Instant, MissedTickBehavior, interval, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::info;

use super::context::{ServerContext, ServerState};
use super::dedicated::DedicatedPool;
use super::handle::{TunnelFacts, TunnelHandle};
use super::registry::RegistryEntry;
use crate::io::copy::Urgency;
use crate::io::data_path::ThreadAssignment;
use crate::tunnel::MAX_STREAMS;
use crate::tunnel::protocol::{CONTROL_URI, ControlStream, Echo, Probe};
use crate::tunnel::transport::{self, HANDSHAKE_TIMEOUT, PROBE_INTERVAL, READ_TIMEOUT, TunnelTransport};

/// The agent at the other end of a session. Its certificate has been verified.
pub(super) struct SessionPeer {
    pub(super) address: SocketAddr,
    pub(super) node: Arc<Node>,
    pub(super) chain: Vec<CertificateDer<'static>>,
    /// The padding that makes a probe fill a whole packet on the way to this agent.
    pub(super) padding: String,
    /// The thread with which the connection's socket is registered.
    pub(super) assignment: ThreadAssignment,
}

/// The gateway's end of one tunnel.
pub(super) struct ServerSession {
    server: Arc<ServerState>,
    peer: SessionPeer,
    /// The CA state against which the agent's certificate was last verified.
    certs: Arc<CertState>,
    certificate: AgentCertificate,
    /// The trust bundle that the agent was last sent. It is cleared to send the bundle again.
    sent_trust: Option<TrustBundle>,
    /// Since when the agent has lacked a root or has needed a new certificate.
    behind_since: Option<Instant>,
    /// The tunnel's entry in the registry. It is `Some` while the tunnel takes new connections.
    registration: Option<RegistryEntry>,
    /// Asks the tunnel's connections to close. The channel closes once the tunnel is unregistered and has none left.
    urgency: watch::Sender<Urgency>,
    dedicated: Option<Arc<DedicatedPool>>,
    /// Ends the tunnel's dedicated connections when the session is dropped.
    ended: DropGuard,
}

impl ServerSession {
    /// Makes the session for an `agent` that has been verified against `certs`.
    pub(super) fn new(
        server: Arc<ServerState>,
        peer: SessionPeer,
        certs: Arc<CertState>,
        agent: VerifiedAgent,
    ) -> Self {
        Self {
            server,
            peer,
            certs,
            certificate: AgentCertificate::Valid(agent),
            sent_trust: None,
            behind_since: None,
            registration: None,
            urgency: watch::Sender::default(),
            dedicated: None,
            ended: CancellationToken::new().drop_guard(),
        }
    }

    /// The runtime on which [`Self::run`] belongs.
    pub(super) fn runtime(&self) -> Handle {
        self.peer.assignment.thread.runtime.clone()
    }

    /// Runs the tunnel until it ends. An error means that the end was not agreed, and its connections are reset.
    pub(super) async fn run(mut self, stream: impl TunnelTransport) -> io::Result<()> {
        let (requests, mut connection) = transport::client_handshake(stream).await?;
        let control = tokio::select! {
            // The connection's own error says more than the error that it causes in the control stream.
            biased;
            result = &mut connection => {
                return Err(match result {
                    Ok(()) => io::ErrorKind::UnexpectedEof.into(),
                    Err(error) => io::Error::other(error),
                });
            }
            result = self.run_control_stream(requests) => result?,
        };
        // The agent closes the connection once it has read everything. Closing first could lose the end of a transfer.
        let _ = timeout(READ_TIMEOUT, connection).await;
        drop(control);
        Ok(())
    }

    /// Registers the tunnel, and exchanges probes and echoes until it is unregistered and has no connection left.
    ///
    /// It returns the finished control stream, which must be kept so that it is not reset.
    async fn run_control_stream(&mut self, mut requests: SendRequest<Bytes>) -> io::Result<ControlStream> {
        let (mut control, first_echo) = timeout(HANDSHAKE_TIMEOUT, self.open_control_stream(&mut requests)).await??;
        self.register(requests, first_echo);

        let server = self.server.clone();
        let ServerContext { tunnels, shutdown, .. } = &server.context;
        let mut ticks = interval(PROBE_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut cert_changes = server.certs.changes();
        let mut tunnel_changes = tunnels.changes();
        let mut has_announced_drain = false;
        loop {
            let probe_request = self.registration.as_ref().map(|entry| entry.tunnel.probe_request.notified());
            // Every branch that neither returns nor continues leads to a probe.
            tokio::select! {
                biased;
                () = self.urgency.closed() => {
                    control.finish().await?;
                    return Ok(control);
                }
                () = shutdown.aborted(), if self.registration.is_some() => self.registration = None,
                () = shutdown.draining(), if !has_announced_drain => has_announced_drain = true,
                _ = cert_changes.changed() => {}
                _ = ticks.tick() => self.dedicated.iter().for_each(|pool| pool.close_idle()),
                Some(()) = OptionFuture::from(probe_request) => {}
                _ = tunnel_changes.changed(), if self.awaits_successor() => {
                    self.retire_if_replaced();
                    continue;
                }
                echo = control.recv() => {
                    self.handle_echo(echo?.ok_or(io::ErrorKind::UnexpectedEof)?);
                    continue;
                }
            }
            if self.is_node_deleted() {
                return Err(io::Error::other("its Node was deleted"));
            }
            self.reverify_certificate().await?;
            if matches!(self.certificate, AgentCertificate::Invalid { since } if since.elapsed() > RENEWAL_GRACE) {
                self.registration = None;
            }
            control.send(&self.next_probe()).await?;
        }
    }

    /// Opens the control stream and awaits the first echo. No tunnel is used before a full packet has gone both ways.
    async fn open_control_stream(&mut self, requests: &mut SendRequest<Bytes>) -> io::Result<(ControlStream, Echo)> {
        let request = Request::post(CONTROL_URI).body(()).map_err(io::Error::other)?;
        let (response, send) = requests.send_request(request, false).map_err(io::Error::other)?;
        let frames = response.await.map_err(io::Error::other)?.into_body();
        let mut control = ControlStream::new(send, frames, &self.server.context.budget);
        control.send(&self.next_probe()).await?;
        let echo = control.recv().await?.ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok((control, echo))
    }

    fn register(&mut self, requests: SendRequest<Bytes>, first_echo: Echo) {
        let max_streams = first_echo.streams.clamp(1, MAX_STREAMS) as usize;
        let node = self.peer.node.name.clone();
        let version = first_echo.version.as_ref().map(|version| printable_ascii(version, MAX_VERSION_BYTES));
        let pool = || self.server.dedicated.pool(node.clone(), requests.clone(), self.ended.token().clone());
        let dedicated = first_echo.dedicated.then(pool);
        let thread = self.peer.assignment.thread.clone();
        let facts = TunnelFacts { node, version, peer: self.peer.address, thread, max_streams };
        let tunnel = TunnelHandle::new(facts, requests, dedicated.clone(), self.urgency.subscribe());
        self.dedicated = dedicated;
        self.registration = Some(self.server.context.tunnels.register(Arc::new(tunnel)));
        self.handle_echo(first_echo);
        info!(node = self.peer.node.name.as_str(), peer = %self.peer.address, "an agent connected");
    }

    fn handle_echo(&mut self, mut echo: Echo) {
        if let Some(registration) = &self.registration {
            *lock(&registration.tunnel.shield_report) = echo.shield.take().map(|report| (report, Instant::now()));
        }
        self.follow_agent_shutdown(&echo);
        self.follow_rotation(echo);
    }

    fn follow_agent_shutdown(&mut self, echo: &Echo) {
        let ServerContext { tunnels, shutdown, .. } = &self.server.context;
        if let Some(registration) = &self.registration {
            registration.tunnel.set_stopping(echo.stopping);
        }
        // An agent also drains a tunnel once it has one to this gateway's successor. Our last dials still need it.
        let has_moved_to_our_successor = shutdown.is_draining() && !echo.stopping;
        if echo.draining && !has_moved_to_our_successor && self.registration.is_some() {
            tunnels.expect_reconnect(&self.peer.node.name);
            self.registration = None;
        }
        self.retire_if_replaced();
        if echo.closing {
            self.urgency.send_replace(Urgency::AtNextPause);
        } else if echo.stopping && echo.draining {
            self.urgency.send_replace(Urgency::BetweenCalls);
        }
    }

    /// Whether the agent is stopping, and is still used only because its node has no other.
    fn awaits_successor(&self) -> bool {
        self.registration.as_ref().is_some_and(|registration| registration.tunnel.is_stopping())
    }

    /// Takes a stopping agent's tunnel out of use, if another agent has connected from its node.
    fn retire_if_replaced(&mut self) {
        if self.awaits_successor() && self.server.context.tunnels.has_running_agent(&self.peer.node.name) {
            self.registration = None;
            self.urgency.send_replace(Urgency::BetweenCalls);
        }
    }

    /// Records how far the agent has come in a rotation of the CA.
    fn follow_rotation(&mut self, echo: Echo) {
        let roots = self.certs.trust.fingerprints();
        let signer = self.certs.root.fingerprint.clone();
        let trusts_all_roots = roots.is_subset(&echo.trusts);
        if !trusts_all_roots {
            self.sent_trust = None;
        }
        if trusts_all_roots && !self.needs_renewal() {
            self.behind_since = None;
        } else {
            self.behind_since.get_or_insert_with(Instant::now);
        }

        let Some(registration) = &self.registration else { return };
        let progress = if self.behind_since.is_some_and(|since| since.elapsed() > ROTATION_TIMEOUT) {
            let warning = format!("the agent on {} is not following the CA's rotation", self.peer.node.name);
            self.server.warn_throttled(self.peer.address, &warning);
            // It counts as up to date, because one broken or hostile agent must not keep the cluster on the old CA.
            RotationProgress { trusts: roots, signs: Some(signer) }
        } else {
            RotationProgress { trusts: echo.trusts, signs: if self.needs_renewal() { None } else { Some(signer) } }
        };
        *lock(&registration.tunnel.progress) = progress;
    }

    fn next_probe(&mut self) -> Probe {
        let mut trust = None;
        if self.sent_trust.as_ref() != Some(&self.certs.trust) {
            trust = Some(self.certs.trust.clone());
            self.sent_trust = trust.clone();
        }
        let tunnels = &self.server.context.tunnels;
        Probe {
            shield: self.registration.as_ref().and_then(|_| tunnels.shield_order(&self.peer.node.name)),
            pad: self.peer.padding.clone(),
            in_use: self.registration.is_some(),
            draining: self.server.context.shutdown.is_draining(),
            renew: self.needs_renewal(),
            ends_connections: true,
            trust,
        }
    }

    /// Whether the agent's Node has gone, or has been replaced by another of the same name.
    fn is_node_deleted(&self) -> bool {
        let node = &self.peer.node;
        self.server.context.cluster.load().node(node.name.as_str()).is_none_or(|current| current.uid != node.uid)
    }

    fn needs_renewal(&self) -> bool {
        match &self.certificate {
            AgentCertificate::Valid(agent) => agent.is_outdated,
            AgentCertificate::Invalid { .. } => true,
        }
    }

    /// Verifies the agent's certificate again if it has expired or the CA has changed.
    ///
    /// Checking a signature costs too much to do at every probe.
    async fn reverify_certificate(&mut self) -> io::Result<()> {
        let Some(certs) = self.server.certs.state() else { return Ok(()) };
        let now = SystemTime::now();
        let has_just_expired = matches!(&self.certificate, AgentCertificate::Valid(agent) if agent.expires < now);
        if Arc::ptr_eq(&certs, &self.certs) && !has_just_expired {
            return Ok(());
        }
        let since = match self.certificate {
            AgentCertificate::Valid(_) => Instant::now(),
            AgentCertificate::Invalid { since } => since,
        };
        self.certs = certs.clone();
        let server = self.server.clone();
        let chain = self.peer.chain.clone();
        // Every session does this at the same moment, which on the data path would stall all connections.
        let verifying =
            self.server.context.background.spawn(async move { certs.verify_agent(&chain, server.trust_domain(), now) });
        self.certificate = match verifying.await? {
            Ok(agent) => AgentCertificate::Valid(agent),
            Err(_) => AgentCertificate::Invalid { since },
        };
        Ok(())
    }
}

/// The result of the latest verification of an agent's certificate.
enum AgentCertificate {
    Valid(VerifiedAgent),
    Invalid { since: Instant },
}

/// How long a tunnel takes new connections after its certificate has become invalid, while the agent gets another.
const RENEWAL_GRACE: Duration = Duration::from_secs(10);
const MAX_VERSION_BYTES: usize = 40;
/// How long a rotation of the CA waits for one agent.
const ROTATION_TIMEOUT: Duration = Duration::from_secs(60);
