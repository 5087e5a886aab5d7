//! The gateway's pools of dedicated connections, of which each tunnel has one.
//!
//! Only an agent can dial, so the gateway asks for each connection through the tunnel, and gives the request a token.
//! The connection then arrives at the listener with that token. A pool that has none to give returns `None`, and the
//! caller uses a stream of the tunnel instead.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use h2::client::SendRequest;
use hookway_base::limits::LogThrottle;
use hookway_base::{Shutdown, lock};
use hookway_cluster::Key;
use hyper::{Request, StatusCode};
use metrics::{Counter, Gauge, counter, gauge};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::handle::{StreamPermit, read_refusal};
use crate::io::data_path::{DataThread, ThreadAssignment, ThreadBalancer};
use crate::io::stream::{DedicatedConnection, DedicatedTransport};
use crate::tunnel::protocol::{DEDICATED_URI, MAX_DEDICATED_CONNECTIONS, TOKEN_HEADER};
use crate::tunnel::transport::HANDSHAKE_TIMEOUT;

/// What the pools of one gateway share.
pub(super) struct DedicatedPools {
    /// The connections that have been asked for, by the node that was asked and by the request's token.
    awaited: Mutex<HashMap<(Key, u64), AwaitedConnection>>,
    slots: Arc<Semaphore>,
    /// Counts the connections that are in use.
    threads: ThreadBalancer,
    /// How long an agent has to deliver the end of a transfer.
    delivery_timeout: Duration,
    shutdown: Shutdown,
    warnings: LogThrottle,
    open: Gauge,
    fallbacks: Counter,
}

/// A connection that a pool has asked for.
pub(super) struct AwaitedConnection {
    /// The thread to which its socket must be moved.
    pub(super) thread: DataThread,
    tunnel_ended: CancellationToken,
    arrival: oneshot::Sender<DedicatedConnection>,
}

/// The dedicated connections of one tunnel.
pub(super) struct DedicatedPool {
    shared: Arc<DedicatedPools>,
    node: Key,
    requests: SendRequest<Bytes>,
    tunnel_ended: CancellationToken,
    slots: Arc<Semaphore>,
    openings: Semaphore,
    /// The connections that are not in use, each with the time since which it has not been. The newest is last.
    spares: Mutex<Vec<(OpenConnection, Instant)>>,
    /// When a connection last failed to open.
    failed_at: Mutex<Option<Instant>>,
}

/// A dedicated connection that is in use. Dropping it ends its proxied connection, and returns it to its pool.
pub(crate) struct PooledConnection {
    /// It is `None` only during the drop.
    open: Option<OpenConnection>,
    pool: Arc<DedicatedPool>,
    /// Keeps the tunnel open until the agent has delivered all that it was sent.
    permit: StreamPermit,
    assignment: ThreadAssignment,
}

struct OpenConnection {
    connection: Box<DedicatedConnection>,
    thread: DataThread,
    _slot: Slot,
}

/// Counts a connection against the limits of its tunnel and of the gateway.
struct Slot {
    _permits: [OwnedSemaphorePermit; 2],
    open: Gauge,
}

impl DedicatedPools {
    pub(super) fn new(threads: ThreadBalancer, delivery_timeout: Duration, shutdown: Shutdown) -> Arc<Self> {
        Arc::new(Self {
            awaited: Mutex::default(),
            slots: Arc::new(Semaphore::new(MAX_FOR_ALL_TUNNELS)),
            threads,
            delivery_timeout,
            shutdown,
            warnings: LogThrottle::once_in(Duration::from_secs(300)),
            open: gauge!("hookway_tunnel_dedicated_connections"),
            fallbacks: counter!("hookway_tunnel_dedicated_fallbacks_total"),
        })
    }

    /// Makes the pool of a tunnel to `node`. It opens nothing until it is asked.
    pub(super) fn pool(
        self: &Arc<Self>,
        node: Key,
        requests: SendRequest<Bytes>,
        tunnel_ended: CancellationToken,
    ) -> Arc<DedicatedPool> {
        Arc::new(DedicatedPool {
            shared: self.clone(),
            node,
            requests,
            tunnel_ended,
            slots: Arc::new(Semaphore::new(MAX_DEDICATED_CONNECTIONS)),
            openings: Semaphore::new(MAX_CONCURRENT_OPENINGS),
            spares: Mutex::default(),
            failed_at: Mutex::default(),
        })
    }

    /// Takes the request that `node` was sent with `token`, if this gateway is still waiting for its connection.
    pub(super) fn claim(&self, node: &Key, token: u64) -> Option<AwaitedConnection> {
        lock(&self.awaited).remove(&(node.clone(), token))
    }
}

impl AwaitedConnection {
    /// Hands the connection to the pool that asked for it.
    pub(super) fn deliver(self, transport: impl DedicatedTransport) {
        let _ = self.arrival.send(DedicatedConnection::new(transport, self.tunnel_ended));
    }
}

impl DedicatedPool {
    /// Takes a spare connection, or waits until `deadline` for a new one.
    pub(super) async fn take(self: &Arc<Self>, permit: &StreamPermit, deadline: Instant) -> Option<PooledConnection> {
        let open = match self.take_spare() {
            Some(spare) => spare,
            None => self.wait_for_new(deadline).await?,
        };
        let assignment = self.shared.threads.assign_to(open.thread.clone());
        Some(PooledConnection { open: Some(open), pool: self.clone(), permit: permit.clone(), assignment })
    }

    /// Counts a connection that shares the tunnel although it should have had its own.
    pub(super) fn count_fallback(&self) {
        self.shared.fallbacks.increment(1);
    }

    /// Closes the connections that have been unused for too long.
    pub(super) fn close_idle(&self) {
        let mut spares = lock(&self.spares);
        spares.retain(|(_, since)| since.elapsed() < IDLE_TIMEOUT);
        spares.shrink_to_fit();
    }

    /// Takes the newest spare of the least busy thread, so that those which are not needed grow old.
    fn take_spare(&self) -> Option<OpenConnection> {
        let mut spares = lock(&self.spares);
        loop {
            let best =
                (0..spares.len()).rev().min_by_key(|index| self.shared.threads.rank(&spares[*index].0.thread))?;
            let (spare, _) = spares.remove(best);
            if spare.connection.is_usable() {
                return Some(spare);
            }
        }
    }

    async fn wait_for_new(self: &Arc<Self>, deadline: Instant) -> Option<OpenConnection> {
        // A draining gateway no longer listens.
        if self.shared.shutdown.is_draining() || self.has_failed_lately() {
            return None;
        }
        let permits =
            [self.slots.clone().try_acquire_owned().ok()?, self.shared.slots.clone().try_acquire_owned().ok()?];
        self.shared.open.increment(1);
        let slot = Slot { _permits: permits, open: self.shared.open.clone() };
        let (sender, opened) = oneshot::channel();
        // In a task of its own, a connection that comes too late for this dial is kept for the next.
        tokio::spawn(self.clone().open_for(sender, slot));
        timeout_at(deadline, opened).await.ok()?.ok()
    }

    async fn open_for(self: Arc<Self>, waiter: oneshot::Sender<OpenConnection>, slot: Slot) {
        let assignment = self.shared.threads.assign();
        let _opening = self.openings.acquire().await;
        if waiter.is_closed() || self.has_failed_lately() {
            return;
        }
        let thread = assignment.thread.clone();
        let token = fastrand::u64(..);
        let opened = timeout(HANDSHAKE_TIMEOUT, self.ask_agent(token, thread.clone())).await;
        self.shared.claim(&self.node, token);
        match opened.unwrap_or_else(|_| Err("none arrived in time".into())) {
            Ok(connection) => {
                if let Err(unwanted) =
                    waiter.send(OpenConnection { connection: connection.into(), thread, _slot: slot })
                {
                    self.add_spare(unwanted);
                }
            }
            Err(reason) => {
                *lock(&self.failed_at) = Some(Instant::now());
                let node = self.node.as_str();
                if !self.tunnel_ended.is_cancelled() && self.shared.warnings.allows(node) {
                    warn!(
                        node,
                        "transfers will share the tunnel with calls, for lack of a dedicated connection: {reason}"
                    );
                }
            }
        }
    }

    async fn ask_agent(&self, token: u64, thread: DataThread) -> Result<DedicatedConnection, String> {
        let (arrival, arrived) = oneshot::channel();
        let awaited = AwaitedConnection { thread, tunnel_ended: self.tunnel_ended.clone(), arrival };
        lock(&self.shared.awaited).insert((self.node.clone(), token), awaited);

        let request = Request::post(DEDICATED_URI).header(TOKEN_HEADER, token).body(());
        let request = request.map_err(|error| error.to_string())?;
        let broken = |_| "the tunnel broke".to_owned();
        let (response, _) =
            self.requests.clone().ready().await.map_err(broken)?.send_request(request, true).map_err(broken)?;
        // The agent responds once it has this gateway's verdict, so the connection is usually here first.
        let refusal = async {
            match response.await {
                Ok(response) if response.status() == StatusCode::OK => std::future::pending().await,
                Ok(response) => format!("the agent says of this gateway's address: {}", read_refusal(&response)),
                Err(error) => broken(error),
            }
        };
        tokio::select! {
            biased;
            connection = arrived => connection.map_err(|_| "it broke on arrival".into()),
            reason = refusal => Err(reason),
        }
    }

    fn has_failed_lately(&self) -> bool {
        lock(&self.failed_at).is_some_and(|at| at.elapsed() < RETRY_INTERVAL)
    }

    fn add_spare(&self, open: OpenConnection) {
        lock(&self.spares).push((open, Instant::now()));
    }
}

impl PooledConnection {
    pub(crate) fn connection(&self) -> &DedicatedConnection {
        &self.open.as_ref().expect("it is taken only by the drop").connection
    }

    /// The thread with which its socket is registered.
    pub(crate) fn thread(&self) -> &DataThread {
        &self.assignment.thread
    }
}

impl Drop for PooledConnection {
    fn drop(&mut self) {
        let Some(open) = self.open.take() else { return };
        let (pool, permit) = (self.pool.clone(), self.permit.clone());
        self.assignment.thread.runtime.spawn(async move {
            if open.connection.close(pool.shared.delivery_timeout).await {
                pool.add_spare(open);
            }
            drop(permit);
        });
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.open.decrement(1);
    }
}

const MAX_FOR_ALL_TUNNELS: usize = 4096;
/// This is far below the listener's limit on the handshakes from one address.
const MAX_CONCURRENT_OPENINGS: usize = 16;
/// How long an unused connection is kept. It sends no keep-alives, so this is less than the 30 s that proxies allow.
const IDLE_TIMEOUT: Duration = Duration::from_secs(20);
/// How long after a failure no further connection is asked for.
const RETRY_INTERVAL: Duration = Duration::from_secs(30);
