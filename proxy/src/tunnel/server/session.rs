//! The life of one tunnel at the gateway: probing it, putting it to use, and ending it.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use h2::client::SendRequest;
use hookway_base::lock;
use hookway_certs::rotation::Progress;
use hookway_certs::{Agent, CertState, Trust};
use hookway_cluster::Node;
use hyper::Request;
use rustls::pki_types::CertificateDer;
use tokio::sync::watch;
use tokio::time::{Instant, MissedTickBehavior, interval, timeout};
use tracing::info;

use super::handle::TunnelHandle;
use super::listener::TunnelServer;
use super::registry::RegistryEntry;
use crate::io::copy::Urgency;
use crate::tunnel::MAX_STREAMS;
use crate::tunnel::protocol::{CONTROL_URI, ControlStream, Echo, Probe};
use crate::tunnel::transport::{self, TunnelTransport};

/// An agent whose certificate has been verified.
pub(super) struct Peer {
    pub(super) address: SocketAddr,
    pub(super) node: Arc<Node>,
    pub(super) chain: Vec<CertificateDer<'static>>,
    /// What makes a probe fill a packet on the way to it.
    pub(super) padding: String,
}

pub(super) struct ServerSession {
    hub: Arc<TunnelServer>,
    peer: Peer,
    /// The state that the certificate was last checked against, and the result. `Err` is since when it has failed.
    checked: (Arc<CertState>, Result<Agent, Instant>),
    told: Option<Trust>,
    behind_since: Option<Instant>,
    /// Present while the tunnel takes new connections.
    listed: Option<RegistryEntry>,
    /// Asks the tunnel's connections to end. It is closed once the tunnel is unlisted and has none.
    urgency: watch::Sender<Urgency>,
}

impl ServerSession {
    pub(super) fn new(hub: Arc<TunnelServer>, peer: Peer, state: Arc<CertState>, agent: Agent) -> Self {
        Self {
            hub,
            peer,
            checked: (state, Ok(agent)),
            told: None,
            behind_since: None,
            listed: None,
            urgency: watch::Sender::default(),
        }
    }

    /// Runs until the tunnel ends. An error is an end that was not agreed, and resets its connections.
    pub(super) async fn run(mut self, stream: impl TunnelTransport) -> io::Result<()> {
        let (requests, mut connection) = transport::client_handshake(stream).await?;
        let control = tokio::select! {
            // The connection's own error says more than the one that it causes in a stream.
            biased;
            result = &mut connection => {
                return Err(result.err().map_or(io::ErrorKind::UnexpectedEof.into(), io::Error::other));
            }
            result = self.attend(requests) => result?,
        };
        // The agent closes once it has everything. Closing first could lose the end of a transfer.
        let _ = timeout(transport::READ_TIMEOUT, connection).await;
        drop(control);
        Ok(())
    }

    async fn attend(&mut self, mut requests: SendRequest<Bytes>) -> io::Result<ControlStream> {
        let (mut control, first) = timeout(transport::HANDSHAKE_TIMEOUT, self.greet(&mut requests)).await??;
        let gateway = self.hub.gateway.clone();
        let node = self.peer.node.clone();
        let limit = first.streams.clamp(1, MAX_STREAMS) as usize;
        let link = TunnelHandle::new(node.name.clone(), self.peer.address, requests, limit, self.urgency.subscribe());
        self.listed = Some(gateway.links.list(Arc::new(link)));
        self.hear(first);
        info!(node = node.name.as_str(), peer = %self.peer.address, "an agent connected");

        let mut ticks = interval(transport::PROBE_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut certificates = self.hub.certs.changes();
        let mut links = gateway.links.changes();
        let shutdown = &gateway.options.shutdown;
        let mut told_of_drain = false;
        loop {
            tokio::select! {
                biased;
                () = self.urgency.closed() => return control.finish().await.map(|()| control),
                () = shutdown.cut(), if self.listed.is_some() => self.listed = None,
                () = shutdown.draining(), if !told_of_drain => told_of_drain = true,
                _ = certificates.changed() => {}
                _ = ticks.tick() => {}
                _ = links.changed(), if self.awaits_successor() => {
                    self.give_way_to_successor();
                    continue;
                }
                echo = control.recv() => {
                    self.hear(echo?.ok_or(io::ErrorKind::UnexpectedEof)?);
                    continue;
                }
            }
            if gateway.options.cluster.load().node(node.name.as_str()).is_none_or(|now| now.uid != node.uid) {
                return Err(io::Error::other("its Node was deleted"));
            }
            self.recheck_certificate().await?;
            if self.checked.1.as_ref().is_err_and(|since| since.elapsed() > RENEWAL_GRACE) {
                self.listed = None;
            }
            control.send(&self.probe()).await?;
        }
    }

    /// A tunnel is used only after a full-sized probe has gone both ways.
    async fn greet(&mut self, requests: &mut SendRequest<Bytes>) -> io::Result<(ControlStream, Echo)> {
        let request = Request::post(CONTROL_URI).body(()).map_err(io::Error::other)?;
        let (response, send) = requests.send_request(request, false).map_err(io::Error::other)?;
        let frames = response.await.map_err(io::Error::other)?.into_body();
        let mut control = ControlStream::new(send, frames, &self.hub.gateway.options.budget);
        control.send(&self.probe()).await?;
        let echo = control.recv().await?.ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok((control, echo))
    }

    fn hear(&mut self, echo: Echo) {
        self.follow_stop(&echo);
        self.follow_rotation(echo);
    }

    fn follow_stop(&mut self, echo: &Echo) {
        let gateway = &self.hub.gateway;
        if let Some(RegistryEntry { link, .. }) = &self.listed {
            link.is_stopping.store(echo.stopping, Relaxed);
        }
        // An agent also retires a tunnel once it has one to this gateway's successor. Our last dials still need it.
        let has_moved_on = gateway.options.shutdown.is_draining() && !echo.stopping;
        if echo.draining && !has_moved_on && self.listed.is_some() {
            gateway.links.expect_back(&self.peer.node.name);
            self.listed = None;
        }
        self.give_way_to_successor();
        if echo.closing {
            self.urgency.send_replace(Urgency::AtNextPause);
        } else if echo.stopping && echo.draining {
            self.urgency.send_replace(Urgency::BetweenCalls);
        }
    }

    /// Whether the agent is stopping, and is used only because its node has no other.
    fn awaits_successor(&self) -> bool {
        self.listed.as_ref().is_some_and(|listed| listed.link.is_stopping.load(Relaxed))
    }

    fn give_way_to_successor(&mut self) {
        if self.awaits_successor() && self.hub.gateway.links.has_lasting_agent(&self.peer.node.name) {
            self.listed = None;
            self.urgency.send_replace(Urgency::BetweenCalls);
        }
    }

    fn follow_rotation(&mut self, echo: Echo) {
        let state = &self.checked.0;
        let (roots, signer) = (state.trust.fingerprints(), state.root.fingerprint.clone());
        let knows_roots = roots.is_subset(&echo.trusts);
        self.told.take_if(|_| !knows_roots);
        let is_behind = !knows_roots || self.needs_renewal();
        self.behind_since = self.behind_since.or(Some(Instant::now())).filter(|_| is_behind);

        let Some(RegistryEntry { link, .. }) = &self.listed else { return };
        // One broken or hostile agent must not keep the whole cluster on the old CA.
        *lock(&link.progress) = if self.behind_since.is_some_and(|since| since.elapsed() > ROTATION_PATIENCE) {
            let complaint = format!("the agent on {} is not following the CA's rotation", self.peer.node.name);
            self.hub.complain(self.peer.address, &complaint);
            Progress { trusts: roots, signs: Some(signer) }
        } else {
            Progress { trusts: echo.trusts, signs: (!self.needs_renewal()).then_some(signer) }
        };
    }

    fn probe(&mut self) -> Probe {
        let trust = &self.checked.0.trust;
        Probe {
            pad: self.peer.padding.clone(),
            in_use: self.listed.is_some(),
            draining: self.hub.gateway.options.shutdown.is_draining(),
            renew: self.needs_renewal(),
            ends_connections: true,
            trust: (self.told.as_ref() != Some(trust)).then(|| self.told.insert(trust.clone()).clone()),
        }
    }

    fn needs_renewal(&self) -> bool {
        self.checked.1.as_ref().ok().is_none_or(|agent| agent.is_outdated)
    }

    /// A signature costs too much to check at every probe, so only when the answer may have changed.
    async fn recheck_certificate(&mut self) -> io::Result<()> {
        let (Some(state), now) = (self.hub.certs.state(), SystemTime::now()) else { return Ok(()) };
        if Arc::ptr_eq(&state, &self.checked.0) && !self.checked.1.as_ref().is_ok_and(|agent| agent.expires < now) {
            return Ok(());
        }
        let failing_since = self.checked.1.as_ref().err().copied().unwrap_or_else(Instant::now);
        let hub = self.hub.clone();
        let chain = self.peer.chain.clone();
        // Every session does this in the same moment, which on the data path would stall all connections.
        let verifying = self.hub.gateway.background.spawn(async move {
            let result = state.verify_agent(&chain, hub.trust_domain(), now).map_err(|_| failing_since);
            (state, result)
        });
        self.checked = verifying.await?;
        Ok(())
    }
}

/// How long a tunnel takes new connections after its certificate has lapsed, while the agent gets another.
const RENEWAL_GRACE: Duration = Duration::from_secs(10);
const ROTATION_PATIENCE: Duration = Duration::from_secs(60);

#[cfg(test)]
pub(crate) mod tests;
