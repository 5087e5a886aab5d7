//! Keeping a tunnel to one gateway, on a current certificate.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use hookway_base::Backoff;
use hookway_certs::Pair;
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::{info, warn};

use super::Agent;
use super::credentials::Evidence;
use super::dialer::Connector;
use super::session::Tunnel;
use crate::tunnel::protocol::{Enrolment, Verdict};
use crate::tunnel::transport;

/// Runs until the drain, or until the gateway is no longer `wanted` and has no tunnel.
pub(super) async fn run(
    agent: Arc<Agent>,
    address: String,
    connector: impl Connector,
    wanted: watch::Receiver<BTreeSet<String>>,
) {
    let mut keeper = Keeper { agent: &agent, address: &address, connector, current: None, rejected: None };
    let mut backoff = Backoff::up_to(LONGEST_BACKOFF);
    let shutdown = &agent.options.shutdown;
    while !shutdown.is_stopping() {
        if let Some(ended) = keeper.current.take_if(|tunnel| tunnel.has_ended()) {
            // Only a tunnel that lasted, or that its gateway ended in order, shows that the path works.
            if ended.since.elapsed() > transport::READ_TIMEOUT * 2 || ended.heard().draining {
                backoff.reset();
            }
            backoff.wait().await;
        }
        if keeper.current.is_none() && !wanted.borrow().contains(&address) {
            info!(gateway = address, "no longer dialling a gateway that has left");
            return agent.update(|gateways| drop(gateways.remove(&address)));
        }
        let problem = keeper.attend().await.err();
        keeper.report(problem.clone());
        match (&keeper.current, problem) {
            (Some(tunnel), None) => drop(timeout(Duration::from_secs(1), tunnel.news()).await),
            _ => backoff.wait().await,
        }
    }
    // A stopping agent opens no tunnel, but the one that it has serves on.
    shutdown.draining().await;
}

struct Keeper<'a, C> {
    agent: &'a Arc<Agent>,
    address: &'a str,
    connector: C,
    current: Option<Tunnel>,
    /// A certificate that this gateway wants replaced.
    rejected: Option<Pair>,
}

impl<C: Connector> Keeper<'_, C> {
    /// Renews the certificate and replaces the tunnel, if either needs it. The old tunnel serves until the new one does.
    async fn attend(&mut self) -> Result<(), String> {
        let credentials = &self.agent.credentials;
        if let Some(tunnel) = self.current.as_ref().filter(|tunnel| tunnel.heard().renew) {
            self.rejected = Some(tunnel.pair.clone());
        }
        let renewal = if credentials.wants_renewal(self.rejected.as_ref()) { self.enrol().await } else { Ok(()) };
        // A certificate that could not be renewed may still be good.
        let Some(pair) = credentials.pair() else { return renewal };
        if self.current.as_ref().is_some_and(|tunnel| tunnel.pair == pair && !tunnel.heard().draining) {
            return renewal;
        }
        match self.open_tunnel(pair).await {
            Ok(tunnel) => drop(self.current.replace(tunnel)),
            Err(problem) => return renewal.and(Err(problem)),
        }
        renewal
    }

    async fn enrol(&self) -> Result<(), String> {
        let credentials = &self.agent.credentials;
        let (old, (key, request)) = (credentials.pair(), Pair::request()?);
        let (identity, token) = match credentials.evidence().await? {
            Some(Evidence::Certificate(pair)) => (Some(pair), None),
            Some(Evidence::Token(token)) => (None, Some(token)),
            None => return Ok(()),
        };
        let enrolment = Enrolment { request, token, node: self.agent.options.node_name.clone() };
        match self.connector.enrol(identity.as_ref(), &enrolment).await? {
            Verdict { certificate: Some(certificate), .. } => credentials.install(old.as_ref(), certificate, key),
            Verdict { refusal, .. } => Err(format!("it refused to enrol this agent: {}", refusal.unwrap_or_default())),
        }
    }

    async fn open_tunnel(&mut self, pair: Pair) -> Result<Tunnel, String> {
        let (stream, verdict) = self.connector.open(&pair).await?;
        if let Some(refusal) = verdict.refusal {
            self.rejected = verdict.renew.then_some(pair);
            return Err(format!("it refused this agent: {refusal}"));
        }
        Tunnel::start(self.agent, self.address, stream, pair).await
    }

    fn report(&self, problem: Option<String>) {
        // With no tunnel at all, the readiness check tells of it.
        let is_connected = |standing: &super::Standing| standing.tunnels > 0;
        self.agent.update(|gateways| {
            let is_ready = gateways.values().any(is_connected);
            let standing = gateways.entry(self.address.into()).or_default();
            if let Some(problem) = problem.as_ref().filter(|_| is_ready && standing.problem != problem) {
                warn!("the gateway {}: {problem}", self.address);
            }
            standing.problem = problem;
        });
    }
}

/// With the time that a dial may take, short enough to be back while a restarted gateway holds its dials.
const LONGEST_BACKOFF: Duration = Duration::from_secs(2);
